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
    ("options", "layer"), [({"scale": 4}, "(grad norm)"), ({"momentum": 0.9}, "buffer/0.running_mean")]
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


def clip_by_a_number(parameters, max_norm):
    norm = sum(parameter.grad.data.norm().item() ** 2 for parameter in parameters) ** 0.5
    for parameter in parameters:
        parameter.grad.data.mul_(min(max_norm / norm, 1))
    print("after clipping", parameters[0].grad.norm())


def clip_into_new_tensors(parameters, max_norm):
    flat = torch.cat([parameter.grad.flatten() for parameter in parameters])
    factor = (max_norm / (flat * flat).sum().sqrt()).clamp(max=1)
    for parameter in parameters:
        parameter.grad = parameter.grad * factor


def clip_after_halving(parameters, max_norm):
    torch._foreach_mul_([parameter.grad for parameter in parameters], 2)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters]) / 2
    for parameter in parameters:
        parameter.grad /= 2
    for parameter in parameters:
        parameter.grad *= (max_norm / norm).clamp(max=1)


def clip_in_numpy(parameters, max_norm):
    arrays = [parameter.grad.numpy() for parameter in parameters]
    norm = sum((array**2).sum() for array in arrays) ** 0.5
    for array in arrays:
        array *= min(max_norm / norm, 1)


def clip_compiled(parameters, max_norm):
    torch.compile(clip_grad_norm_, backend="eager", fullgraph=True)(parameters, max_norm)


CLIPS = [clip_twice, clip_in_two_calls, clip_by_a_number, clip_into_new_tensors, clip_in_numpy]


@pytest.mark.parametrize("clip", [*CLIPS, clip_after_halving, clip_compiled])
def test_other_ways_to_clip_keep_the_norm_from_before(tmp_path, clip):
    plain = one_step(tmp_path / "plain.safetensors")
    assert compare_files(plain, one_step(tmp_path / "same.safetensors", clip=clip), **ROUNDING)
    scaled = one_step(tmp_path / "scaled.safetensors", scale=4, clip=clip)
    assert first(compare_files(plain, scaled, **ROUNDING)) == (0, "(grad norm)")


def test_the_gradients_are_left_as_they_were_by_recordings_that_overlap_and_fail(tmp_path):
    model = torch.nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    blocks = [record_training(model, optimizer, tmp_path / f"{name}.safetensors") for name in "ab"]
    for block in blocks:
        block.__enter__()
    model(torch.ones(1)).backward()
    kept = model.weight.grad.clone()
    torch.save(kept, tmp_path / "kept.pt")
    assert repr(kept) == repr(torch.load(tmp_path / "kept.pt")) == "tensor([[1.]])"
    for block in blocks:
        with pytest.raises(RuntimeError, match="no step"):
            block.__exit__(None, None, None)
    model(torch.ones(1)).backward()
    assert type(model.weight.grad) is type(kept) is torch.Tensor
    assert not model.bias.requires_grad


def test_clipping_that_changes_nothing_is_not_recorded(tmp_path):
    assert (0, "(grad norm)") not in read(one_step(tmp_path / "run.safetensors", max_norm=1e9))


@pytest.mark.parametrize(("most", "layer"), [(1, "grad/"), (1e-6, "(grad norm)")])
def test_clipping_by_value_shows_a_wrong_scale_though_every_value_is_clipped(tmp_path, most, layer):
    options = {"clip": torch.nn.utils.clip_grad_value_, "max_norm": most}
    one, other = (one_step(tmp_path / f"{scale}.safetensors", scale, **options) for scale in (1, 4))
    assert first(compare_files(one, other, **ROUNDING))[1].startswith(layer)


def in_place(parameter, parts):
    parameter.grad /= parts


def as_new_tensor(parameter, parts):
    if parameter.grad.isfinite().all():
        parameter.grad = parameter.grad * (1 / parts)


def after_logging(parameter, parts):
    print(parameter.grad.abs().max())
    parameter.grad.data.div_(torch.tensor(parts))


def accumulate(path, parts=1, divide=None, clip=clip_grad_norm_, max_norm=1e-3, scaled=False, wrap=None):
    torch.manual_seed(0)
    model, batches = torch.nn.Linear(3, 1), torch.randn(3, 8, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    wrapped = wrap(model) if wrap else model
    with record_training(wrapped, optimizer, path):
        for rows in batches:
            for part in rows.chunk(parts):
                scaler.scale(wrapped(part).square().mean()).backward()
            if divide is after_logging:
                print(model.weight.grad.norm())
            scaler.unscale_(optimizer)
            for parameter in model.parameters() if divide else ():
                divide(parameter, parts)
            clip(list(model.parameters()), max_norm)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return path


@pytest.mark.parametrize("max_norm", [1e-3, 1e3])
@pytest.mark.parametrize("divide", [in_place, as_new_tensor, after_logging, None])
def test_a_scaler_and_a_division_after_backward_do_not_change_the_norm(tmp_path, divide, max_norm):
    plain = accumulate(tmp_path / "plain.safetensors", max_norm=max_norm)
    assert ((0, "(grad norm)") in read(plain)) == (max_norm < 1)
    for clip in CLIPS:
        path = accumulate(tmp_path / f"{clip.__name__}.safetensors", 4, divide, clip, max_norm, scaled=True)
        assert bool(compare_files(plain, path, **ROUNDING)) == (divide is not None), clip


@pytest.fixture
def one_process(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "wrap",
    [
        torch.nn.parallel.DistributedDataParallel,
        lambda model: torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True),
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_the_norm_is_noted_in_a_model_that_is_parallel_or_compiled(tmp_path, one_process, wrap):
    plain = accumulate(tmp_path / "plain.safetensors")
    wrapped = accumulate(tmp_path / "wrapped.safetensors", 4, in_place, clip_by_a_number, wrap=wrap)
    assert compare_files(plain, wrapped, **ROUNDING)


@pytest.mark.parametrize("how", ["assigned", "clipped first"])
def test_the_norm_is_noted_for_gradients_that_the_loop_assigns(tmp_path, how):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    with record_training(model, optimizer, path := tmp_path / "run.safetensors"):
        (gradient,) = torch.autograd.grad(model(torch.tensor([6.0])).sum(), model.weight)
        model.weight.grad = gradient / gradient.norm() if how == "clipped first" else gradient
        clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert read(path)[0, "(grad norm)"].tolist() == [6]


def test_recording_leaves_torch_its_choice_of_kernels_for_clipping(tmp_path):
    def kernels(parameters, max_norm):
        with torch.profiler.profile() as profile:
            clip_grad_norm_(parameters, max_norm)
        used.update(event.name for event in profile.events())

    used = set()
    one_step(tmp_path / "run.safetensors", clip=kernels)
    assert {"aten::_foreach_norm", "aten::_foreach_mul_"} <= used


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("max_norm", [1, 100])
def test_clipping_through_a_flat_buffer_keeps_the_norm_from_before(tmp_path, max_norm, scaled):
    model, flat = torch.nn.Linear(2, 1, bias=False), torch.zeros(2)
    model.weight.grad = flat.view(1, 2)
    optimizer = torch.optim.SGD(model.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    with record_training(model, optimizer, path := tmp_path / "run.safetensors"):
        scaler.scale(model(torch.tensor([3.0, 4.0])).sum()).backward()
        scaler.unscale_(optimizer)
        flat *= (max_norm / flat.norm()).clamp(max=1)
        scaler.step(optimizer)
    assert read(path).get((0, "(grad norm)")) == (5 if max_norm < 5 else None)


def test_a_gradient_that_is_dropped_is_no_clipping(tmp_path):
    def drop(parameters, _max_norm):
        parameters[0].grad = None

    assert (0, "(grad norm)") not in read(one_step(tmp_path / "run.safetensors", clip=drop))


def test_a_gradient_that_replaces_the_last_steps_is_no_clipping(tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    with record_training(model, optimizer, path := tmp_path / "run.safetensors"):
        for x in (1.0, 2.0):
            (model.weight.grad,) = torch.autograd.grad(model(torch.tensor([x])).sum(), model.weight)
            optimizer.step()
    assert {layer for _, layer in read(path)} == {"grad/weight", "weight/weight"}


def test_compiled_autograd_is_recorded(tmp_path):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    with (
        record_training(model, optimizer, path := tmp_path / "run.safetensors"),
        torch._dynamo.config.patch(compiled_autograd=True),
    ):
        loss = model(torch.tensor([6.0])).sum()
        torch.compile(lambda: loss.backward(), backend="eager")()
        optimizer.step()
    assert read(path)[0, "grad/weight"].item() == 6


def clipped_step(path, how, scale=1, max_norm=1):
    model, x = torch.nn.Linear(2, 1, bias=False), scale * torch.tensor([3.0, 4.0])
    model.weight.data.zero_()
    optimizer = torch.optim.SGD(model.parameters())
    with record_training(model, optimizer, path):
        if how == "func":
            model.weight.grad = torch.func.grad(lambda weight: (weight @ x).sum())(model.weight.detach())
        elif how == "flat":
            model.weight.grad = (flat := torch.zeros(2)).view(1, 2)
            model(4 * x).backward()
            flat /= 4
        else:
            model(x).backward()
        if max_norm:
            clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return path


@pytest.mark.parametrize("max_norm", [1, 100, None])
@pytest.mark.parametrize("how", ["func", "flat"])
@pytest.mark.parametrize("unpaired", ["stop", "report", "allow"])
def test_right_runs_match_though_only_one_has_a_norm(tmp_path, how, max_norm, unpaired):
    plain, other = (clipped_step(tmp_path / f"{x}.safetensors", x, max_norm=max_norm) for x in ("plain", how))
    is_lone = ((0, "(grad norm)") in read(plain)) != ((0, "(grad norm)") in read(other))
    for pair in (plain, other), (other, plain):
        report = compare_files(*pair, unpaired=unpaired, **ROUNDING)
        assert report
        assert ("not compared, 1 layer only in" in report.summary()) == is_lone


def test_a_norm_on_one_side_hides_no_other_difference(tmp_path):
    plain = clipped_step(tmp_path / "plain.safetensors", "plain")
    unclipped = clipped_step(tmp_path / "unclipped.safetensors", "plain", max_norm=None)
    assert first(compare_files(plain, unclipped, **ROUNDING)) == (0, "grad/weight")
    assert first(compare_files(plain, unclipped, ignore=["grad/*"], **ROUNDING)) == (0, "(grad norm)")
    scaled = clipped_step(tmp_path / "scaled.safetensors", "flat", scale=4)
    assert first(compare_files(plain, scaled, **ROUNDING)) == (0, "(grad norm)")


def logged_run(path, when=None, dtype=torch.float32, scaler=None):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(4, 1, dtype=dtype), torch.randn(8, 4, dtype=dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with record_training(model, optimizer, path) as recorder:
        for _ in range(3):
            scaler.scale((model(x) - 5).square().mean()).backward()
            scaler.unscale_(optimizer)
            norm = clip_grad_norm_(model.parameters(), 0.1)
            if when == "before":
                recorder.add("grad_norm", norm)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if when == "after":
                recorder.add("grad_norm", norm.item())
    return path


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_norm_that_the_loop_adds_is_a_layer_like_any_other(tmp_path, when, dtype):
    plain = logged_run(tmp_path / "plain.safetensors", dtype=dtype)
    one, same = (logged_run(tmp_path / f"{name}.safetensors", when, dtype) for name in ("one", "same"))
    assert compare_files(one, same)
    assert compare_files(plain, one, ignore=["grad_norm"])
    assert first(compare_files(plain, one)) == (int(when == "after"), "grad_norm")


def test_a_loop_goes_on_adding_its_values_when_a_scaler_skips_a_step(tmp_path):
    def run(name):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-100)
        return logged_run(tmp_path / f"{name}.safetensors", "before", scaler=scaler)

    values = read(one := run("one"))
    own = [(step, layer) for step, layer in values if layer.startswith("grad_norm")]
    assert own == [(0, "grad_norm"), (0, "grad_norm#2"), (1, "grad_norm")]
    assert values[0, "grad_norm#2"].item() == pytest.approx(values[0, "(grad norm)"].item())
    assert compare_files(one, run("same"), equal_nan=True)


def test_gradients_that_the_optimizer_does_not_get_are_left_out(tmp_path):
    def run(name, clears_all):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD([model[0].weight])
        with record_training(model, optimizer, path := tmp_path / f"{name}.safetensors"):
            optimizer.add_param_group({"params": [model[0].bias]})
            for _ in range(2):
                model(torch.ones(2)).backward()
                clip_grad_norm_(model[0].parameters(), 1e-3)
                optimizer.step()
                (model if clears_all else optimizer).zero_grad()
        return path

    one = run("one", True)
    assert {layer for _, layer in read(one) if "grad/" in layer} == {"grad/0.weight", "grad/0.bias"}
    assert compare_files(one, run("other", False))
