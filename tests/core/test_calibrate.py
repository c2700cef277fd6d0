import json

import numpy as np
import pytest

from tests.core.support import rules, write


def test_directories_are_calibrated_file_by_file_over_the_base_rules(cli, tmp_path):
    files = {"e/run.json": {"loss": 1.0}, "a/run.json": {"loss": 1.01}, "e/note.txt": "x", "a/note.txt": "x"}
    write(tmp_path, files | {"base.json": rules(max_findings=7)})
    run = cli("calibrate", "e", "a", "--rules", "base.json", "--out", "new.json")
    assert (run.code, run.out.split()[:2]) == (0, ["CALIBRATED", "json"])
    assert json.loads((tmp_path / "new.json").read_text())["max_findings"] == 7
    assert cli("compare", "e", "a", "new.json").code == 0
    assert cli("compare", "e", "a").code == 1


@pytest.mark.parametrize(
    "arguments",
    [
        "a.json --out new.json",
        "a.json b.json",
        "a.json b.json --out same.json",
        "a.json b.json --out new.json --margin 0.5",
        "a.json b.json --out new.json --margin nan",
        "a.json gone.json --out new.json",
    ],
)
def test_a_bad_call_writes_nothing(cli, pair, arguments):
    before = {path: path.read_bytes() for path in pair.iterdir()}
    run = cli("calibrate", *arguments.split())
    assert (run.code, run.out.split()[0]) == (2, "ERROR")
    assert {path: path.read_bytes() for path in pair.iterdir()} == before


def test_one_files_noise_loosens_no_other(cli, tmp_path):
    for side, noise in (("e", 0), ("a", 0.125), ("broken", 0.125)):
        write(tmp_path / side, {"train.json": {"loss": 2 + noise}, "eval.json": {"loss": 1.5}})
        np.save(tmp_path / side / "model.npy", np.full(3, 100.0 + noise))
        np.save(tmp_path / side / "head.npy", np.full(3, 0.01))
    write(tmp_path, {"broken/eval.json": {"loss": 1.625}})
    np.save(tmp_path / "broken/head.npy", np.zeros(3))
    assert cli("calibrate", "e", "a", "--out", "new.json").code == 0
    report = cli("compare", "e", "broken", "new.json", "--format", "json").json
    assert [file["file"] for file in report["statistics"]["files"]] == ["eval.json", "head.npy"]


def test_files_that_need_the_same_rules_share_an_entry(cli, tmp_path):
    for side, loss in (("e", 2), ("a", 2.125)):
        write(tmp_path / side, {"1.json": {"loss": loss}, "2.json": {"loss": loss}, "3.json": {"loss": 2}})
    run = cli("calibrate", "e", "a", "--out", "new.json")
    (entry,) = json.loads((tmp_path / "new.json").read_text())["files"]
    assert entry["match"] == ["./1.json", "./2.json"] and "1.json and 1 more file: " in run.out


def test_a_refusal_names_the_file(cli, tmp_path):
    write(tmp_path, {"e/run/times.json": {"ms": 12}, "a/run/times.json": {"ms": 31}})
    run = cli("calibrate", "e", "a", "--out", "new.json")
    assert run.code == 2 and "run/times.json: any tolerance for $.ms would pass zeros" in run.out
