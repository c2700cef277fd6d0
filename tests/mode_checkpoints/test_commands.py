"""The mode as a person meets it: examples, summaries, calibration, pages, directories and replay."""

import json
import lzma
import shutil
import subprocess
import sys

import numpy as np
import pytest

import json_regress
from tests.mode_checkpoints.helpers import EXAMPLES, HERE, bundle, checkpoint, compare, layers, write

DATA = HERE / "data"


def summary(expected, actual, **rules):
    with pytest.raises(json_regress.RegressionError) as raised:
        json_regress.assert_matches(expected, actual, mode="checkpoints", **rules)
    return raised.value.summary


def scaled(*errors, step=0):
    """Checkpoints whose relative error against `scaled(0, 0, ...)` is as given."""
    return [
        checkpoint(f"h.{index}", [1 - error], step, dtype="float64") for index, error in enumerate(errors)
    ]


def test_the_examples(cli):
    assert cli("compare", "expected.json", "match.json", "rules.json", cwd=EXAMPLES).code == 0
    failed = cli("compare", "expected.json", "regression.json", "rules.json", cwd=EXAMPLES)
    assert failed.code == 1
    assert failed.out.splitlines()[:2] == [
        "MISMATCH  checkpoints  5 of 9 differ",
        "  first at step 1, layer relu (the 4 before it match)",
    ]


def test_distilgpt2_with_harmless_noise_and_with_a_wrong_epsilon(tmp_path):
    reference, noise, bug = paths = [tmp_path / f"{name}.json" for name in ("reference", "noise", "bug_eps")]
    for path in paths:
        path.write_bytes(lzma.decompress((DATA / f"distilgpt2_{path.name}.xz").read_bytes()))
    rules = {"absolute": 1e-4, "relative": 1e-5}
    assert compare(reference, noise, **rules)["first_difference"]["code"] == "source_mismatch"
    assert compare(reference, noise, **rules, variable_metadata=["backend"])["status"] == "match"
    report = compare(reference, bug, **rules, variable_metadata=["backend"])
    location, details = report["first_difference"]["location"], report["first_difference"]["details"]
    assert (report["findings_total"], location["step"], location["layer"]) == (16, 0, "transformer.h.3.ln_1")
    assert (details["mismatched"], details["samples"][0]["coordinate"]) == (8, [0, 1, 64])


def test_the_table_is_of_the_first_step_to_differ_and_shows_a_jump_far_from_the_first_layer_to():
    errors = [0, 2e-7, *[3e-7] * 18, *[6e-3] * 10]
    expected = bundle(*scaled(*[0] * 30), *scaled(*[0] * 30, step=1))
    actual = bundle(*scaled(*errors), *scaled(*[0.5] * 30, step=1))
    text = summary(expected, actual, relative_l2=1e-7)
    assert [" ".join(line.split()) for line in text[text.index("error by layer") :].splitlines()] == [
        "error by layer at step 0, in execution order:",
        "layer max error relative_l2 its limit log scale",
        "h.0 0 0 1e-07",
        "h.1 2e-07 2e-07 1e-07 ##### first to differ",
        *(f"h.{index} 3e-07 3e-07 1e-07 ##### differs" for index in range(2, 6)),
        "... 13 more",
        "h.19 3e-07 3e-07 1e-07 ##### differs",
        "h.20 0.006 0.006 1e-07 ############## differs, jumps 20,000x",
        "h.21 0.006 0.006 1e-07 ############## differs",
        "... 7 more",
        "h.29 0.006 0.006 1e-07 ############## differs",
        "10 of 30 layers are shown: --html or --report has the rest",
    ]


AWKWARD = {
    "shape": (np.ones(2), np.ones(3), "shape differs"),
    "dtype": (np.ones(2), np.ones(2, np.float32), "dtype differs"),
    "nan": (np.ones(2), np.array([1, np.nan]), "NaN"),
    "overflow": (np.array([1.7e308]), np.array([-1.7e308]), "Infinity"),
    "integers": (np.array([0], np.uint64), np.array([2**64 - 1], np.uint64), str(2**64 - 1)),
    "flags": (np.array([True]), np.array([False]), "expected true"),
}


@pytest.mark.parametrize(("ours", "theirs", "words"), AWKWARD.values(), ids=AWKWARD)
def test_any_tensor_finding_has_a_summary_and_a_page(cli, tmp_path, ours, theirs, words):
    for name, array in (("a", ours), ("b", theirs)):
        tensor = {"shape": array.shape, "dtype": array.dtype.name, "data": array.tolist()}
        run = bundle(checkpoint("empty", []), checkpoint("x", episode="f", tensor=tensor))
        write(tmp_path / f"{name}.safetensors", run)
    done = cli("compare", "a.safetensors", "b.safetensors", "--html", "page.html")
    assert done.code == 1 and words in done.out
    assert "first at episode f, step 0, layer x (the one before it matches)" in done.out
    assert "Error by layer" in (tmp_path / "page.html").read_text()


def test_the_summary_names_the_rule_that_would_express_the_intent():
    weights = [f"h.{index}.attn:1" for index in range(12)]
    assert '"ignore": ["h.*.attn:1"]' in summary(layers("a", *weights), layers("a"))
    assert '"ignore": ["x[[]0]"]' in summary(layers("a"), layers("a", "x[0]"), max_findings=0)
    assert '"rename"' in summary(layers("a"), layers("b"))
    other = bundle(checkpoint("a"), **{"a/b": 2, "new": 1})
    text = summary(bundle(checkpoint("a"), **{"a/b": 1}), other, variable_metadata=["dtype"])
    assert '"variable_metadata": ["dtype", "a/b"]' in text and "expected (absent), actual 1" in text


def test_a_layer_that_is_missing_in_only_one_step_is_not_offered_for_ignoring():
    text = summary(bundle(checkpoint("a"), checkpoint("a", step=1)), layers("a"))
    assert "step 1, layer a: id e/1/a is missing from actual" in text and "ignore" not in text


def test_names_stay_plain_text(cli, tmp_path):
    name = "</script><b>\n::error::\x1b[2J"
    for value in (1, 2):
        write(tmp_path / f"{value}.safetensors", bundle(checkpoint(name, [value], episode=name)))
    done = cli("compare", "1.safetensors", "2.safetensors", "--html", "page.html")
    assert done.code == 1 and "\x1b" not in done.out and "\n::" not in done.out
    assert "</script><b>" not in (tmp_path / "page.html").read_text()


def test_a_recording_is_known_without_rules_and_replays_after_it_is_deleted(cli, tmp_path):
    paths = [write(tmp_path / f"{value}.safetensors", bundle(checkpoint("a", [value]))) for value in (1, 2)]
    done = cli("compare", *paths, "--format", "json", "--repro", "failure.json")
    assert (done.code, done.json["mode"]) == (1, "checkpoints")
    for path in paths:
        path.unlink()
    assert cli("replay", "failure.json", "--format", "json").out == done.out


def test_a_recording_is_known_through_a_pipe(cli, tmp_path):
    first, second = (write(tmp_path / f"{n}.safetensors", bundle(checkpoint("a", [n]))) for n in (1, 2))
    done = cli("compare", first, "/dev/stdin", stdin=second.read_bytes())
    assert done.code == 1 and "first at step 0, layer a" in done.out


@pytest.mark.parametrize("actual", ["regression.json", "rules.json"])
def test_the_report_is_the_same_from_worker_processes(cli, actual):
    arguments = ["compare", "expected.json", actual, "rules.json", "--format", "json"]
    alone, shared = (cli(*arguments, "--jobs", jobs, cwd=EXAMPLES) for jobs in (1, 2))
    assert alone.json["first_difference"]["code"] in ("numeric_mismatch", "invalid_input")
    assert shared.out == alone.out


def test_a_bundle_of_arrays_is_known_without_rules_and_one_of_json_is_left_to_mode_json():
    arrays = bundle(checkpoint("a", tensor=np.ones(2)))
    assert json_regress.compare(arrays, arrays).mode == "checkpoints"
    assert json_regress.compare(layers("a"), layers("a")).mode == "json"


def test_a_claim_imports_no_numpy(tmp_path):
    code = """
import sys
from json_regress.plugin import Claim, Source
from json_regress_checkpoints.plugin import json_regress_claim
assert json_regress_claim(Source.from_path("expected", sys.argv[1])) is Claim.CONTENT
assert "numpy" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code, DATA / "frozen-0.1.0.safetensors"]).returncode == 0


def test_in_directories_bundles_get_the_tolerance_and_other_files_do_not(tmp_path):
    for side, value in (("expected", 1), ("actual", 1.25)):
        (tmp_path / side).mkdir()
        for name in ("run.json", "run.safetensors"):
            write(tmp_path / side / name, bundle(checkpoint("a", [value])))
        (tmp_path / side / "config.json").write_text(json.dumps({"checkpoints": value}))
    report = compare(tmp_path / "expected", tmp_path / "actual", absolute=0.5)
    assert [(f["code"], f["location"]["file"]) for f in report["findings"]] == [
        ("value_mismatch", "config.json")
    ]


def pairs(folder, *runs, **metadata):
    paths = []
    for index, steps in enumerate(runs):
        for side, scale, more in (("e", 0, {}), ("a", 1, metadata)):
            run = [
                c for step, errors in enumerate(steps) for c in scaled(*np.multiply(errors, scale), step=step)
            ]
            paths.append(write(folder / f"{side}{index}.safetensors", bundle(*run, **more)))
    return paths


def test_calibration_takes_each_layers_worst_over_steps_and_pairs(cli, tmp_path):
    runs = [(0, 1 / 64, 1 / 8), (0, 1 / 16, 1 / 8)], [(0, 1 / 64, 1 / 4)]
    done = cli("calibrate", *pairs(tmp_path, *runs, backend="other"), "--margin", 3, "--out", "rules.json")
    assert done.code == 0 and "2 pairs; 1 would raise a false alarm" in done.out
    assert json.loads((tmp_path / "rules.json").read_text()) == {
        "schema_version": 1,
        "mode": "checkpoints",
        "variable_metadata": ["backend"],
        "overrides": [
            {"match": f"h.{index}", "row_relative_l2": pytest.approx(limit)}
            for index, limit in enumerate([0, 3 / 16, 3 / 4])
        ],
    }


@pytest.mark.parametrize(
    "metadata", [{"input_sha256": "c" * 64}, {"weights_sha256": "c" * 64}, {"model_id": "x"}]
)
def test_calibration_refuses_runs_of_another_model_or_input(cli, tmp_path, metadata):
    done = cli("calibrate", *pairs(tmp_path, [(0.5,)], **metadata), "--out", "rules.json")
    assert done.code == 2 and f"/metadata/{next(iter(metadata))}" in done.out
    assert not (tmp_path / "rules.json").exists()


USER_TEST = """
import numpy as np
def test(regress):
    run = {run}
    for one in run["checkpoints"][:{arrays}]:
        one["tensor"] = np.array(one["tensor"]["data"], one["tensor"]["dtype"])
    regress(run, mode="checkpoints", absolute=0.3)
"""


@pytest.mark.parametrize(("arrays", "suffix"), [(2, ".safetensors"), (0, ".json")])
def test_the_pytest_fixture_keeps_a_bundle_as_a_baseline(pytester, arrays, suffix):
    good, bad = (bundle(checkpoint("ids", [1], dtype="int8"), checkpoint("a", [x])) for x in (1, 1.75))
    pytester.makepyfile(test_run=USER_TEST.format(run=good, arrays=arrays))
    pytester.runpytest_subprocess("--regress-update").assert_outcomes(passed=1)
    (baseline,) = (pytester.path / "__regress__").rglob(f"*{suffix}")
    assert compare(baseline, good)["status"] == "match"
    pytester.makepyfile(test_run=USER_TEST.format(run=bad, arrays=arrays))
    pytester.runpytest_subprocess().stdout.fnmatch_lines(["*first at step 0, layer a*"])


def test_the_pytest_fixture_drops_no_json_tensor_that_stands_among_arrays(pytester):
    pytester.makepyfile(test_run=USER_TEST.format(run=layers("a", "b"), arrays=1))
    pytester.runpytest_subprocess("--regress-update").stdout.fnmatch_lines(
        ["*arrays or JSON tensors, not both*"]
    )


def test_files_of_the_first_release_still_open(cli, tmp_path):
    recording, text = DATA / "frozen-0.1.0.safetensors", DATA / "frozen-0.1.0.json"
    done = cli("compare", recording, text, "--format", "json")
    assert (done.code, done.json["statistics"]["compared_checkpoints"]) == (0, 4)
    assert (
        cli("compare", recording, write(tmp_path / "new.safetensors", json.loads(text.read_text()))).code == 0
    )
    replayed = cli("replay", shutil.copy(DATA / "frozen-0.1.0-failure.json", tmp_path), "--format", "json")
    assert (replayed.code, replayed.json["first_difference"]["location"]["layer"]) == (1, "logits")


def test_calibration_gives_a_layer_of_zeros_an_absolute_limit(cli, tmp_path):
    for name, value in (("e", 0.0), ("a", 2**-30), ("bug", 1e6)):
        write(tmp_path / f"{name}.safetensors", bundle(checkpoint("residual", [value])))
    assert cli("calibrate", "e.safetensors", "a.safetensors", "--out", "new.json").code == 0
    assert json.loads((tmp_path / "new.json").read_text())["overrides"] == [
        {"match": "residual", "absolute": 2**-29}
    ]
    assert cli("compare", "e.safetensors", "bug.safetensors", "new.json").code == 1


def tokens(path, error):
    """Nine tokens, of which the first is a thousand times as large as the rest and has a steady error."""
    values = np.ones((9, 4)) * (1 + error)
    values[0] = 1000 * (1 + min(error, 0.01))
    return write(path, bundle(checkpoint("h", tensor={"shape": [9, 4], "dtype": "float64", "data": values})))


def test_calibrated_rules_see_past_one_huge_token(cli, tmp_path):
    expected, good, bad = (tokens(tmp_path / f"{error}.safetensors", error) for error in (0, 0.01, 0.3))
    assert cli("calibrate", expected, good, "--out", "rules.json").code == 0
    assert cli("compare", expected, good, "rules.json").code == 0
    done = cli("compare", expected, bad, "rules.json", "--html", "page.html")
    assert done.code == 1 and "layer  max error  row_relative_l2  its limit" in done.out
    assert "relative L2 error by row" in (tmp_path / "page.html").read_text()


def test_calibration_names_the_layers_whose_limit_would_pass_zeros_unless_they_are_ignored(cli, tmp_path):
    paths = pairs(tmp_path, [(0.01, 0.7, 0.9)])
    done = cli("calibrate", *paths, "--out", "rules.json")
    assert done.code == 2 and "h.1" in done.out and "h.2" in done.out and "h.0" not in done.out
    assert not (tmp_path / "rules.json").exists()
    (tmp_path / "base.json").write_text('{"schema_version": 1, "mode": "checkpoints", "ignore": ["h.[12]"]}')
    assert cli("calibrate", *paths, "--rules", "base.json", "--out", "rules.json").code == 0
