"""Summaries, pages and calibration, through the command line."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from json_regress.blocks import Bars, HeatMap, Panels
from json_regress.plugin import Source
from json_regress_tensor.plugin import json_regress_view
from json_regress_tensor.rules import TensorRules
from tests.conftest import ROOT
from tests.mode_tensor.support import compare, compare_files

EXAMPLES = ROOT / "examples/files/tensor"
ARCHIVES = [Path(__file__).with_name("data") / name for name in ("expected.npz", "actual.npz")]


def test_the_examples(cli):
    runs = [
        cli("compare", "expected.json", name, "rules.json", cwd=EXAMPLES)
        for name in ("match.json", "regression.json")
    ]

    assert [run.code for run in runs] == [0, 1]
    assert "1 of 8 values outside absolute 0.0001 or relative 1e-05" in runs[1].out
    assert "[1, 2]  expected 0.8125  actual 0.8371  error 0.0246" in runs[1].out


def test_the_summary_names_each_tensor_and_the_page_is_written(cli, tmp_path):
    run = cli("compare", *ARCHIVES, "--rule", "absolute=1e-4", "--html", "page.html")

    assert run.out.startswith("MISMATCH  tensor  5 of 9 tensors differ")
    assert re.findall(r"^  tensor (\w+)", run.out, re.MULTILINE) == [
        "half",
        "ids",
        "mask",
        "pixels",
        "special",
    ]
    assert "expected 9007199254740992  actual 9007199254740993" in run.out
    assert "override" in run.out
    assert "Where the failures lie: half" in (tmp_path / "page.html").read_text()


def test_the_tolerances_in_a_summary_pass_as_they_are_printed(cli, tmp_path):
    np.save(tmp_path / "e.npy", [1.0])
    np.save(tmp_path / "a.npy", [1.0012341])

    advice = re.search(
        r"would pass at absolute (\S+) or relative (\S+);", cli("compare", "e.npy", "a.npy").out
    )

    assert advice.groups() == ("0.00124", "0.00124")


def test_a_norm_that_fails_is_shown_beside_its_limit(cli, tmp_path):
    np.save(tmp_path / "e.npy", [1e-9, 4.0])
    np.save(tmp_path / "a.npy", [2e-9, 3.0])

    assert cli("compare", "e.npy", "a.npy", "--rule", "relative_l2=0.1").out.splitlines()[1:3] == [
        "    relative_l2 0.25 is over the limit of 0.1 (2 of 2 values not equal)",
        "    worst [1]  expected 4  actual 3  error 1",
    ]


def test_the_summary_names_the_rule_for_new_names_and_dtypes(cli, tmp_path):
    np.savez(tmp_path / "e.npz", w=np.ones(1), old=np.ones(1))
    np.savez(tmp_path / "a.npz", w=np.ones(1, "f2"), new=np.ones(1))

    summary = cli("compare", "e.npz", "a.npz").out

    assert "tensor w: dtype differs: expected float64 [1], actual float16 [1]" in summary
    assert '"rename"' in summary
    assert "--rule allow_dtype_change=true" in summary


def test_a_binary_file_is_read_from_a_pipe(cli, tmp_path):
    np.save(tmp_path / "e.npy", [1.0])

    assert cli("compare", "e.npy", "-", stdin=(tmp_path / "e.npy").read_bytes()).code == 0


def test_common_dtypes_need_neither_torch_nor_ml_dtypes():
    code = "import sys, json_regress; json_regress.compare_files(*sys.argv[1:]); print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", code, *ARCHIVES], text=True).split()

    assert "numpy" in modules
    assert not {"torch", "ml_dtypes"} & set(modules)


def charts(expected, actual, **rules):
    sources = Source.from_value("expected", expected), Source.from_value("actual", actual)
    blocks = json_regress_view(
        *sources, TensorRules(schema_version=1, mode="tensor", **rules), compare(expected, actual, **rules)
    )
    panels = [panel for block in blocks if isinstance(block, Panels) for _, panel in block.panels]
    return {type(block): block for part in (blocks, *panels) for block in part}


def test_the_charts_count_every_value_on_its_side_of_the_tolerance():
    expected = np.zeros((2, 100, 1280))
    actual = expected.copy()
    actual[0, 0, :3], actual[1, 99, -20:], actual[0, 0, 5] = (0.5, 0.5, 0.004), 0.51, np.nan

    drawn = charts(expected, actual, absolute=0.5)

    bars, cells = drawn[Bars], np.array(drawn[HeatMap].cells)
    assert dict(zip(bars.labels, bars.values, strict=True)) == {
        "equal": expected.size - 24, "≤ 0.01": 1, "≤ 0.1": 0, "≤ 1": 2, "≤ 10": 20, "NaN, inf": 1,
    }  # fmt: skip
    assert bars.labels[bars.limit[0]] == "≤ 10"
    assert charts(expected, actual)[Bars].limit == (1, "exact")
    assert (cells[0, 0], cells[-1, -1], cells.sum()) == (1, 20, 21)


@pytest.mark.parametrize("values", [np.ones(()), np.ones(0), np.ones(3, bool), np.ones((2, 1), complex)])
def test_any_tensor_can_be_drawn(values):
    assert HeatMap not in charts(values, values, relative=0.1)
    assert (HeatMap in charts(values, np.zeros_like(values))) == bool(values.size)


def good_pairs(folder, errors):
    paths = []
    for index, error in enumerate(errors):
        for side, shift in (("e", 0), ("a", error)):
            paths.append(folder / f"{side}{index}.npz")
            np.savez(paths[-1], **{"h[0]": [1.0 * shift], "h.1": [8.0 * shift], "still": [1.0], "ids": [3]})
    return paths


def test_calibration_sets_a_limit_for_each_name(cli, tmp_path):
    base = {
        "schema_version": 1,
        "mode": "tensor",
        "overrides": [{"match": "x*", "relative": 1}, {"match": "h.1"}],
    }
    (tmp_path / "base.json").write_text(json.dumps(base))

    run = cli(
        "calibrate",
        *good_pairs(tmp_path, [0.25, 0.125, 1]),
        "--rules",
        "base.json",
        "--margin",
        3,
        "--out",
        "new.json",
    )

    assert json.loads((tmp_path / "new.json").read_text())["overrides"] == [
        {"match": "x*", "relative": 1},
        {"match": "h.1", "absolute": 24},
        {"match": "h[[]0]", "absolute": 3},
        {"match": "still", "absolute": 0},
    ]
    assert "3 pairs; 1 would raise a false alarm when left out" in run.out


def test_equal_errors_raise_no_false_alarm(cli, tmp_path):
    run = cli("calibrate", *good_pairs(tmp_path, [0.5, 0.5]), "--margin", 1, "--out", "new.json")

    assert "2 pairs; 0 would raise" in run.out


def test_calibrating_a_lone_tensor_sets_the_top_level_tolerance(cli, tmp_path):
    np.save(tmp_path / "e.npy", [1.0])
    np.save(tmp_path / "a.npy", [1.25])

    assert cli("calibrate", "e.npy", "a.npy", "--out", "new.json").code == 0
    assert json.loads((tmp_path / "new.json").read_text()) == {
        "schema_version": 1,
        "mode": "tensor",
        "absolute": 0.5,
    }


def test_a_pair_that_no_tolerance_passes_is_not_calibrated(cli, tmp_path):
    assert cli("calibrate", *ARCHIVES, "--out", "new.json").code == 2
    assert not (tmp_path / "new.json").exists()


def calibrated(cli, folder, expected, actual):
    np.savez(folder / "e.npz", scores=expected)
    np.savez(folder / "a.npz", scores=actual)
    run = cli("calibrate", "e.npz", "a.npz", "--rule", "allow_dtype_change=true", "--out", "new.json")
    return json.loads((folder / "new.json").read_text())["overrides"][0] if run.code == 0 else run.out


@pytest.mark.parametrize("mask", [np.finfo(np.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("real", [1, 1.001])
def test_calibration_does_not_let_a_mask_set_the_limit(cli, tmp_path, mask, real):
    expected = np.array([mask, 1], np.float32)
    actual = np.array([mask * 0.999, real], np.float32)
    assert 0 < calibrated(cli, tmp_path, expected, actual)["row_relative_l2"] < 0.003


def test_calibration_refuses_masks_that_differ_beside_nothing_but_noise(cli, tmp_path):
    sides = (
        np.array([np.finfo(kind).min, real], kind) for kind, real in ((np.float32, 1e-3), (np.float16, 0))
    )
    assert "any limit for scores would pass nearly anything" in calibrated(cli, tmp_path, *sides)


@pytest.mark.parametrize("first", [20000, np.finfo(np.float16).min])
def test_a_large_error_away_from_masks_keeps_an_absolute_limit(cli, tmp_path, first):
    sides = (np.array([first, value], np.float16) for value in (20000, 20016))
    assert calibrated(cli, tmp_path, *sides) == {"match": "scores", "absolute": 32}


def folder_of(path, logits, ids):
    path.mkdir()
    np.save(path / "logits.npy", [logits])
    np.save(path / "ids.npy", [ids])
    return path


def test_in_a_directory_a_lone_tensor_is_one_of_several(tmp_path):
    sides = folder_of(tmp_path / "e", 300.0, 500), folder_of(tmp_path / "a", 301.0, 501)

    report = compare_files(*sides, relative=0.01)

    assert [finding["location"]["file"] for finding in report["findings"]] == ["ids.npy"]
    named = [{"match": "ids.npy", "absolute": 1}]
    assert compare_files(*sides, relative=0.01, overrides=named)["status"] == "match"


def test_calibrating_directories_gives_each_lone_tensor_its_own_limit(cli, tmp_path):
    folders = [folder_of(tmp_path / str(n), 300.0 + noise, 5) for n, noise in enumerate([0, 1, 0, 1.5])]

    for folder in folders:
        np.savez(folder / "a.npz", step=1)
        np.savez(folder / "b.npz", step=2)

    run = cli("calibrate", *folders, "--out", "new.json")

    assert json.loads((tmp_path / "new.json").read_text())["files"] == [
        {"match": ["./logits.npy"], "overrides": [{"match": "logits.npy", "absolute": 3}]}
    ]
    assert "2 pairs; 0 would raise" in run.out


@pytest.mark.parametrize(
    ("second", "limit"),
    [
        (([4.0, 0], [4.0, 1]), {"absolute": 2}),
        (([4.0, -1.7e308], [4.0, -1.6e308]), {"row_relative_l2": 0.25}),
    ],
)
def test_the_worst_of_several_pairs_sets_a_lone_limit(cli, tmp_path, second, limit):
    names = [f"{index}.npy" for index in range(4)]
    for name, values in zip(names, ([3.5, 0], [4.0, 0], *second), strict=True):
        np.save(tmp_path / name, values)
    run = cli("calibrate", *names, "--out", "new.json")
    assert json.loads((tmp_path / "new.json").read_text()) == {"schema_version": 1, "mode": "tensor", **limit}
    assert "2 pairs" in run.out and "before you rely" in run.out
