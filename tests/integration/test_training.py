"""`record_training` and its callback, on a tiny Llama."""

import copy
import json

import pytest
import torch
import transformers
from safetensors import safe_open
from torch.nn.utils import clip_grad_norm_

from json_regress import compare_files
from json_regress_checkpoints.torch import record_training
from json_regress_checkpoints.transformers import RecordTraining

ROWS = torch.randint(64, (24, 10), generator=torch.Generator().manual_seed(0))
LABELS = torch.where(torch.arange(10) < 3 + torch.arange(24)[:, None] % 7, ROWS, -100)
"""Rows differ in how many tokens count, so the mean of four means is not the mean."""
ROUNDING = {"relative_l2": 1e-5}


@pytest.fixture
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))


def train(model, path, parts=1, eps=1e-8, mean_of_means=False, checkpointing=False, **options):
    model = copy.deepcopy(model)
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=eps)
    with record_training(model, optimizer, path, **options):
        for rows, labels in zip(ROWS.split(8), LABELS.split(8), strict=True):
            tokens = (labels[:, 1:] != -100).sum()
            for part, wanted in zip(rows.chunk(parts), labels.chunk(parts), strict=True):
                if mean_of_means:
                    (model(part, labels=wanted).loss / parts).backward()
                else:
                    model(part, labels=wanted, num_items_in_batch=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not optimizer._optimizer_step_pre_hooks
    return path


def read(path):
    with safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["json-regress-checkpoints"])
        return {(c["step"], c["layer"]): file.get_tensor(c["id"]) for c in manifest["checkpoints"]}


def first(report):
    assert report.status == "mismatch"
    location = report["first_difference"]["location"]
    return location["step"], location["layer"]


@pytest.mark.parametrize("options", [{"parts": 4}, {"checkpointing": True}])
def test_accumulation_and_gradient_checkpointing_match_one_batch(model, tmp_path, options):
    one = train(model, tmp_path / "one.safetensors")
    report = compare_files(one, train(model, tmp_path / "other.safetensors", **options), **ROUNDING)
    assert report.status == "match"
    assert report["statistics"]["compared_checkpoints"] == 3 * 2 * len(list(model.parameters()))


@pytest.mark.parametrize(
    ("options", "kind"), [({"parts": 4, "mean_of_means": True}, "grad"), ({"eps": 1e-6}, "weight")]
)
def test_a_wrong_normalisation_shows_in_a_gradient_and_an_epsilon_in_a_weight(model, tmp_path, options, kind):
    one = train(model, tmp_path / "one.safetensors")
    report = compare_files(one, train(model, tmp_path / "other.safetensors", **options), **ROUNDING)
    assert first(report) == (0, f"{kind}/model.embed_tokens.weight")


def test_globs_choose_the_parameters(model, tmp_path):
    layers = {layer for _, layer in read(train(model, tmp_path / "a.safetensors", parameters="lm_head.*"))}
    assert layers == {"grad/lm_head.weight", "weight/lm_head.weight"}
    with pytest.raises(ValueError, match="no parameter matches 'head'"):
        train(model, tmp_path / "b.safetensors", parameters="head")


@pytest.mark.parametrize("how", ["plain", "closure", "scaled"])
def test_the_gradient_is_from_before_the_step_and_the_weight_from_after(tmp_path, how):
    model = torch.nn.Linear(1, 1)
    model.weight.data.fill_(3)
    model.bias.requires_grad_(False)
    optimizer = torch.optim.SGD([model.weight], lr=0.25, fused=how == "scaled")
    scaler = torch.amp.GradScaler("cpu", enabled=how == "scaled")

    def backward():
        scaler.scale((model.weight**2).sum()).backward()

    with record_training(model, optimizer, tmp_path / "run.safetensors"):
        if how == "closure":
            optimizer.step(backward)
        else:
            backward()
            scaler.step(optimizer)
    values = {layer: tensor.item() for (_, layer), tensor in read(tmp_path / "run.safetensors").items()}
    assert values == {"grad/weight": 6, "weight/weight": 1.5}


def test_what_would_go_unrecorded_is_refused(model, tmp_path):
    path = tmp_path / "run.safetensors"
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="not the model's"), record_training(model.model, optimizer, path):
        pass
    with pytest.raises(RuntimeError, match="took no step"), record_training(model, optimizer, path):
        pass
    assert not path.exists()


def test_the_callback_records_a_trainer(model, tmp_path):
    def run(name, batch, **options):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=8 // batch,
            max_steps=2,
            learning_rate=1e-3,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            **options,
        )
        rows = [{"input_ids": row, "labels": labels} for row, labels in zip(ROWS, LABELS, strict=True)]
        callbacks = [RecordTraining(path := tmp_path / f"{name}.safetensors")]
        transformers.Trainer(copy.deepcopy(model), arguments, train_dataset=rows, callbacks=callbacks).train()
        return path

    one = run("one", 8)
    assert {step for step, _ in read(one)} == {0, 1}
    assert compare_files(one, run("four", 2), **ROUNDING).status == "match"
    report = compare_files(one, run("epsilon", 8, adam_epsilon=1e-6), **ROUNDING)
    assert first(report) == (0, "weight/model.embed_tokens.weight")


def one_step(path, scale=1, momentum=0.1, max_norm=1e-3, clip=clip_grad_norm_):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3, momentum=momentum), torch.nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with record_training(model, optimizer, path):
        (scale * model(torch.randn(4, 3)).square().sum()).backward()
        clip(list(model.parameters()), max_norm)
        optimizer.step()
    return path


@pytest.mark.parametrize(
    ("options", "layer"), [({"scale": 4}, "grad_norm"), ({"momentum": 0.9}, "buffer/0.running_mean")]
)
def test_a_fault_that_no_gradient_or_weight_shows_is_found(tmp_path, options, layer):
    one, other = one_step(tmp_path / "one.safetensors"), one_step(tmp_path / "other.safetensors", **options)
    assert first(compare_files(one, other, **ROUNDING)) == (0, layer)


def clip_twice(parameters, max_norm):
    clip_grad_norm_(parameters, 1000 * max_norm)
    clip_grad_norm_(parameters, max_norm)


def clip_in_two_calls(parameters, max_norm):
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
    torch.nn.utils.clip_grads_with_norm_(iter(parameters), max_norm, norm, foreach=True)


@pytest.mark.parametrize("clip", [clip_twice, clip_in_two_calls])
def test_other_ways_to_clip_keep_the_norm_from_before(tmp_path, clip):
    plain = one_step(tmp_path / "plain.safetensors")
    assert compare_files(plain, one_step(tmp_path / "same.safetensors", clip=clip), **ROUNDING)
    scaled = one_step(tmp_path / "scaled.safetensors", scale=4, clip=clip)
    assert first(compare_files(plain, scaled, **ROUNDING)) == (0, "grad_norm")


def test_torch_is_left_as_it_was_by_recordings_that_overlap_and_fail(tmp_path):
    own, model = torch.nn.utils.clip_grads_with_norm_, torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    blocks = [record_training(model, optimizer, tmp_path / f"{name}.safetensors") for name in "ab"]
    for block in blocks:
        block.__enter__()
    for block in blocks:
        with pytest.raises(RuntimeError, match="no step"):
            block.__exit__(None, None, None)
    assert torch.nn.utils.clip_grad._clip_grads_with_norm_ is torch.nn.utils.clip_grads_with_norm_ is own


def test_clipping_that_changes_nothing_is_not_recorded(tmp_path):
    assert (0, "grad_norm") not in read(one_step(tmp_path / "run.safetensors", max_norm=1e9))


def test_clipping_by_value_shows_a_wrong_scale_in_each_value_that_it_leaves(tmp_path):
    options = {"clip": torch.nn.utils.clip_grad_value_, "max_norm": 1}
    one, other = (one_step(tmp_path / f"{scale}.safetensors", scale, **options) for scale in (1, 4))
    assert first(compare_files(one, other, **ROUNDING))[1].startswith("grad/")


def test_a_scaler_and_a_division_after_backward_do_not_change_the_norm(tmp_path):
    def run(name, parts, is_scaled):
        torch.manual_seed(0)
        model, rows = torch.nn.Linear(3, 1), torch.randn(8, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
        with record_training(model, optimizer, path := tmp_path / f"{name}.safetensors"):
            for part in rows.chunk(parts):
                scaler.scale(model(part).square().mean()).backward()
            scaler.unscale_(optimizer)
            for parameter in model.parameters():
                parameter.grad /= parts
            clip_grad_norm_(model.parameters(), 1e-3)
            scaler.step(optimizer)
        return path

    plain = run("plain", 1, False)
    assert (0, "grad_norm") in read(plain)
    assert compare_files(plain, run("scaled", 4, True), **ROUNDING)
