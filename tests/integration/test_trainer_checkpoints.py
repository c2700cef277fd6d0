"""Folders that transformers really writes: Trainer checkpoints, and `save_pretrained`."""

import os
import shutil

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from json_regress import compare_files
from tests.core.support import error_of


def tiny_model():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2))


class UndefinedMetric(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            state.log_history.append({"eval_recall": float("nan")})


def train(folder, nudge):
    """Two steps, from weights that differ by `nudge`, as those of two machines do after a while."""
    model = tiny_model()
    with torch.no_grad():
        model.transformer.wte.weight.mul_(1 + nudge)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (8, 8))]
    arguments = TrainingArguments(
        str(folder), max_steps=2, save_steps=2, logging_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    Trainer(model, arguments, train_dataset=rows, callbacks=[UndefinedMetric()]).train()
    return folder / "checkpoint-2"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return train(folder / "first", 0), train(folder / "second", 1e-3)


def test_a_checkpoint_matches_a_copy_of_itself(runs, tmp_path):
    assert "NaN" in (runs[0] / "trainer_state.json").read_text()
    report = compare_files(runs[0], shutil.copytree(runs[0], tmp_path / "copy"))
    assert (report.status, report.mode) == ("match", "mixed")
    assert 'compared byte for byte: "training_args.bin" (a pickle' in report.summary()


def test_another_run_is_reported_by_name_and_passes_under_a_tolerance(runs):
    report = compare_files(*runs, max_findings=1000)
    places = {
        (place["file"], place.get("tensor") or place.get("path"))
        for place in (finding["location"] for finding in report["findings"])
    }
    assert places >= {
        ("model.safetensors", "transformer.wte.weight"),
        ("optimizer.pt", "state.0.exp_avg"),
        ("trainer_state.json", "/log_history/0/loss"),
        ("training_args.bin", None),
    }
    # The arguments hold the output folder, which differs.
    loose = {"absolute": 1e-2, "ignore_files": ["training_args.bin"]}
    assert compare_files(*runs, loose).summary().startswith("MATCH  mixed")
    assert not compare_files(*runs, loose, absolute=1e-9)


def test_calibration_and_a_bundle_of_two_runs(cli, runs):
    skip = ["--rule", 'ignore_files=["training_args.bin"]']
    assert cli("calibrate", *runs, *skip, "--out", "rules.json").code == 0
    assert cli("compare", *runs, "rules.json").code == 0
    failed = cli("compare", *runs, "--repro", "b", "--html", "h", "--jobs", 2, "--format=json")
    assert (failed.code, cli("replay", "b", "--format=json").out) == (1, failed.out)


def test_one_weights_file_matches_the_same_weights_in_shards(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "one")
    model.save_pretrained(tmp_path / "shards", max_shard_size="2KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 1
    assert compare_files(tmp_path / "one", tmp_path / "shards")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "last.ckpt", "model.pth.tar"])
def test_a_torch_file_under_a_usual_name(tmp_path, name):
    for side, value in (("e", 1.0), ("a", 1.25)):
        (tmp_path / side).mkdir()
        torch.save({"w": torch.tensor([value])}, tmp_path / side / name)
    assert compare_files(tmp_path / "e" / name, tmp_path / "a" / name).status == "mismatch"
    assert compare_files(tmp_path / "e", tmp_path / "a", absolute=0.5)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_torch_file_that_would_run_code_is_refused_when_it_is_named(cli, runs, tmp_path):
    torch.save({"w": MakesFolder(tmp_path / "ran")}, tmp_path / "model.pt")
    (tmp_path / "scratch").mkdir()
    for file in ("model.pt", runs[0] / "training_args.bin"):
        done = cli("compare", file, file, "--format=json", env={"TMPDIR": str(tmp_path / "scratch")})
        code, message = error_of(done)
        assert (code, "never loaded" in message) == ("invalid_input", True), message
    assert not (tmp_path / "ran").exists()
    assert not list((tmp_path / "scratch").iterdir())
