"""A `Recorder` that follows a port, with numpy as the framework."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from json_regress import compare_files
from json_regress_checkpoints.recorder import Recorder
from tests.mode_checkpoints.helpers import METADATA

RNG = np.random.default_rng(0)
X = RNG.standard_normal((8, 32)).astype(np.float32)
WEIGHTS = (RNG.standard_normal((5, 32, 32)) / 32**0.5).astype(np.float32)
YARDSTICKS = {np.float32: np.float64, np.float16: np.float16, ml_dtypes.bfloat16: ml_dtypes.bfloat16}


def run(recorder, dtype, wrong=(), prefix="h"):
    x = X.astype(dtype)
    for index, weight in enumerate(WEIGHTS):
        weight = weight * 1.03 if index in wrong else weight
        x = recorder.add(f"{prefix}.{index}", (x @ weight.astype(dtype)).astype(dtype))
    return recorder.add("(output)", x)


def check(folder, dtype, wrong=(), prefix="h", **rules):
    expected, actual = folder / "expected.safetensors", folder / "actual.safetensors"
    with Recorder(actual, **METADATA | {"dtype": np.dtype(dtype).name}) as recorder:
        output = run(recorder, dtype, wrong, prefix)
    rules_file = {"schema_version": 1, **rules}
    with Recorder(expected, follow=actual, rules=rules_file, **METADATA) as recorder:
        followed = run(recorder, np.float32)
        with recorder.yardstick():
            run(recorder, YARDSTICKS[dtype])
    assert followed.dtype == np.float32
    assert np.array_equal(followed, output)
    return compare_files(expected, actual, **rules)


@settings(max_examples=25)
@given(st.sampled_from(list(YARDSTICKS)), st.sets(st.integers(0, 4)))
def test_just_the_wrong_layers_are_named(tmp_path_factory, dtype, wrong):
    report = check(tmp_path_factory.mktemp("run"), dtype, wrong)
    assert report["statistics"]["faulty_layers"] == [f"h.{index}" for index in sorted(wrong)]
    assert report.status == ("mismatch" if wrong else "match")


@pytest.mark.parametrize("scale", [1e-25, 1, 1e6, 1e25])
def test_a_port_that_errs_just_as_the_yardstick_does_uses_half_of_its_limit(tmp_path, scale):
    """The limit and the verdict measure the error in two ways, which must agree on values of any size."""
    exact = X * np.float32(scale)
    exact[0], exact[1, 0] = 0, 5000 * scale
    noisy = (exact * RNG.uniform(0.9, 1.1, X.shape)).astype(ml_dtypes.bfloat16)
    expected, actual = tmp_path / "expected.safetensors", tmp_path / "actual.safetensors"
    with Recorder(actual, **METADATA) as recorder:
        recorder.add("(output)", noisy)
    with Recorder(expected, follow=actual, **METADATA) as recorder:
        recorder.add("(output)", exact)
        with recorder.yardstick():
            recorder.add("(output)", noisy)
    assert compare_files(expected, actual)["statistics"]["largest_passing_multiple"] == pytest.approx(
        0.5, 1e-3
    )


@pytest.mark.parametrize("scale", [1, 3e4, 1e6, 1e12])
@pytest.mark.parametrize("seed", range(4))
def test_a_few_values_near_zero_do_not_widen_the_limit_of_huge_ones(tmp_path, scale, seed):
    rng = np.random.default_rng(seed)
    exact, rounding, bug = (scale * rng.standard_normal((3, 64, 64))).astype(np.float32)
    honest, wrong = (np.maximum(exact + 0.004 * rounding + share * bug, 0) for share in (0, 0.03))
    expected, actual = tmp_path / "expected.safetensors", tmp_path / "actual.safetensors"
    with Recorder(actual, **METADATA) as recorder:
        recorder.add("(output)", wrong.astype(ml_dtypes.bfloat16))
    with Recorder(expected, follow=actual, **METADATA) as recorder:
        recorder.add("(output)", np.maximum(exact, 0))
        with recorder.yardstick():
            recorder.add("(output)", honest.astype(ml_dtypes.bfloat16))
    assert compare_files(expected, actual).status == "mismatch"


def test_renamed_layers_are_followed(tmp_path):
    rename = {f"block.{index}": f"h.{index}" for index in range(5)}
    assert check(tmp_path, np.float16, {2}, "block", rename=rename)["statistics"]["faulty_layers"] == ["h.2"]


@pytest.mark.parametrize(("at_mask", "status"), [(-65504, "match"), (0, "mismatch"), (-100, "mismatch")])
def test_each_dtype_may_fill_a_mask_with_its_own_lowest_number(tmp_path, at_mask, status):
    expected, actual = tmp_path / "expected.safetensors", tmp_path / "actual.safetensors"
    with Recorder(actual, **METADATA) as recorder:
        recorder.add("(output)", np.array([1, at_mask], np.float16))
    with Recorder(expected, follow=actual, **METADATA) as recorder:
        recorder.add("(output)", np.array([1, np.finfo(np.float32).min], np.float32))
    assert compare_files(expected, actual).status == status


def test_what_cannot_be_followed_is_refused_before_the_run(tmp_path):
    (tmp_path / "port.json").write_text("[]")
    with pytest.raises(ValueError, match=r"cannot be followed.*port\.json"):
        Recorder(tmp_path / "run.safetensors", follow=tmp_path / "port.json", **METADATA)
    recorder = Recorder(tmp_path / "run.safetensors", **METADATA)
    with pytest.raises(RuntimeError, match="only a recorder that follows"), recorder.yardstick():
        pass


def test_the_result_is_shown_and_replayed_from_the_two_files_alone(cli, tmp_path):
    check(tmp_path, ml_dtypes.bfloat16, {1, 3})
    files = [tmp_path / f"{side}.safetensors" for side in ("expected", "actual")]
    page, archive = tmp_path / "page.html", tmp_path / "failure.json"
    compared = cli("compare", *files, "--html", page, "--repro", archive)
    assert compared.code == 1
    assert "2 faulty layers" in compared.out
    assert "h.3" in page.read_text()
    for file in files:
        file.unlink()
    replayed = cli("replay", archive)
    assert replayed.code == 1
    assert "2 faulty layers" in replayed.out
