"""`relative_l2` and `row_relative_l2`: nothing is left out, and nothing is drowned."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import json_regress
from tests.mode_tensor import reference
from tests.mode_tensor.support import compare, found

pytestmark = pytest.mark.filterwarnings("error")


def noisy(shape, scale=1.0, dtype=np.float32):
    expected, noise = np.random.default_rng(0).standard_normal((2, *shape)) * scale
    return expected.astype(dtype), (expected + noise * 1e-3).astype(dtype)


def test_a_large_value_is_no_mask():
    expected, actual = np.array([[40000, 1, 2], [46000, 1, 2]], np.float16)

    assert compare(expected, actual, relative_l2=1e-6)["status"] == "mismatch"
    assert compare(expected, actual, row_relative_l2=1e-6)["status"] == "mismatch"


@pytest.mark.parametrize("rule", ["relative_l2", "row_relative_l2"])
@pytest.mark.parametrize("masks", [[-1e4], [-1e9], [-3e38], [-1e4, 1e9, -1e30]])
@pytest.mark.parametrize("rows", [8, 2100])
def test_huge_values_neither_drown_the_rest_nor_escape(rule, masks, rows):
    expected, actual = noisy((rows, 64))
    expected[:, 32:] = actual[:, 32:] = np.resize(masks, 32)
    wrong_scores, wrong_masks = actual.copy(), actual.copy()
    wrong_scores[:, :32] *= 1.1
    wrong_masks[:, 32 :: len(masks)] *= 0.9

    verdicts = [
        compare(expected, side, **{rule: 0.01})["status"] for side in (actual, wrong_scores, wrong_masks)
    ]

    assert verdicts == ["match", "mismatch", "mismatch"]


def test_a_mask_in_the_wrong_place_is_not_drowned_by_the_other_masks():
    expected = np.full(50_000, -1e4, np.float32)
    expected[:5] = 1

    assert compare(expected, np.roll(expected, 1), relative_l2=0.1)["status"] == "mismatch"


@pytest.mark.parametrize("rows", [4, 40])
def test_spikes_that_moved_are_not_drowned_by_huge_values_in_other_rows(rows):
    expected = np.full((rows, 1024), 2000, np.float32)
    expected[0] = np.resize([100, 0], 1024)
    actual = expected.copy()
    actual[0] = expected[0, ::-1]

    assert compare(expected, actual, relative_l2=0.1)["status"] == "mismatch"


@pytest.mark.parametrize("scale", [1e-20, 1, 1e3, 1e6, 1e20])
def test_an_ordinary_tensor_of_any_scale_gets_the_plain_formula(scale):
    expected, actual = noisy((140, 1024), scale)
    e, a = expected.astype(float), actual.astype(float)
    plain = np.linalg.norm(e - a) / max(np.linalg.norm(e), np.linalg.norm(a))

    assert compare(expected, actual, relative_l2=0.01)["statistics"]["relative_l2"] == pytest.approx(
        plain, 1e-5
    )
    assert compare(expected, actual, relative_l2=plain * (1 + 1e-12))["status"] == "match"
    assert compare(expected, actual, relative_l2=plain * (1 - 1e-12))["status"] == "mismatch"


def test_noise_around_an_identity_matrix_passes():
    assert compare(np.eye(9), np.eye(9) + 1e-9, relative_l2=1e-6)["status"] == "match"


def test_one_huge_row_hides_the_others_only_from_the_norm_of_the_whole():
    expected, actual = noisy((20, 64))
    expected[0] = actual[0] = 900
    actual[1:] *= 1.25

    assert compare(expected, actual, relative_l2=0.01)["status"] == "match"
    details = compare(expected, actual, row_relative_l2=0.01)["first_difference"]["details"]
    assert details["row_relative_l2"] == pytest.approx(0.2 * (19 / 20) ** 0.5, rel=0.01)


@pytest.mark.parametrize(
    "shape", [(), (9000,), (3, 5, 7), (4400, 1000), (3, 140_001), (2, 600_001), (9000, 1)]
)
def test_rows_lie_along_the_last_axis_however_the_blocks_fall(shape):
    expected, actual = map(np.array, noisy(shape))
    e, a = (np.atleast_1d(side).astype(float) for side in (expected, actual))
    e_norm, a_norm, error = (np.linalg.norm(side, axis=-1) for side in (e, a, e - a))
    plain = math.sqrt(np.mean((error / np.maximum(e_norm, a_norm)) ** 2))

    assert compare(expected, actual, row_relative_l2=plain * (1 + 1e-9))["status"] == "match"
    assert compare(expected, actual, row_relative_l2=plain * (1 - 1e-9))["status"] == "mismatch"


@pytest.mark.parametrize("label", [np.float32, np.float64])
@pytest.mark.parametrize("scale", [0, 1e-40, 1e-22, 1e-12, 100])
def test_rows_whose_squares_float32_cannot_hold_count_in_full(label, scale):
    expected, actual = noisy((90, 100), dtype=label)
    expected[::3] *= scale
    actual[::3] *= scale / 2
    actual[1::9] = expected[1::9]
    expected[2], actual[2] = 0, scale

    statistics = compare(expected, actual, row_relative_l2=0.9)["statistics"]

    assert statistics["row_relative_l2"] == pytest.approx(reference.row_relative_l2(expected, actual), 1e-5)


@pytest.mark.parametrize("shape", [(64, 64), (4096, 257), (16, 600_000)])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -np.inf])
def test_rows_that_are_only_a_mask_dilute_nothing(shape, mask):
    real = shape[0] // 16
    expected = np.full(shape, mask, np.float32)
    expected[real::2, :3] = 0
    expected[:real] = 1
    actual = expected.copy()
    actual[:real] = 0.96875
    report = json_regress.compare(expected, actual, row_relative_l2=0.01)
    assert (report.status, report["statistics"]["row_relative_l2"]) == ("mismatch", 0.03125)


@pytest.mark.parametrize("shape", [(64, 64), (4096, 257), (16, 600_000)])
@pytest.mark.parametrize("value", [1, 4096])
def test_a_mask_that_was_rounded_dilutes_nothing(shape, value):
    real = shape[0] // 16
    expected = np.full(shape, -1e9, np.float32)
    actual = np.full(shape, -998244352, np.float32)  # -1e9 in bfloat16
    expected[:real], actual[:real] = value, value * 0.96875
    report = json_regress.compare(expected, actual, row_relative_l2=0.01)
    assert (report.status, report["statistics"]["row_relative_l2"]) == ("mismatch", 0.03125)


@pytest.mark.parametrize("length", [16, 40_000])
def test_equal_rows_of_large_values_count_as_any_others(length):
    expected = np.random.default_rng(0).uniform(1200, 2000, (100, length)).astype(np.float32)
    actual = expected.copy()
    actual[7] *= 0.95
    report = json_regress.compare(expected, actual, row_relative_l2=0.01)
    assert report.status == "match"
    assert report["statistics"]["row_relative_l2"] == pytest.approx(0.005, 1e-4)


def test_rows_of_zeros_dilute_nothing_and_a_nan_always_fails():
    expected = np.zeros((5000, 2))
    expected[7] = 1

    assert compare(expected, expected * 0, row_relative_l2=0.9)["status"] == "mismatch"
    assert compare(expected, np.where(expected, np.nan, 0), row_relative_l2=9)["status"] == "mismatch"


@given(arrays(np.float64, (2, 3, 4), elements=st.floats(allow_nan=False, allow_infinity=False)))
def test_grouping_never_passes_what_the_plain_formula_fails(sides):
    expected, actual = sides
    if (expected == actual).all():
        return
    plain, _ = reference.norms(expected.ravel().tolist(), actual.ravel().tolist())

    assert compare(expected, actual, relative_l2=plain * (1 - 1e-9))["status"] == "mismatch"
    assert compare(expected, actual, relative_l2=2.001, row_relative_l2=2.001)["status"] == "match"


@pytest.mark.parametrize(
    ("match", "verdict"),
    [
        ("*", False),
        ("optimizer.*", False),
        ("*.lr", True),
        ("*param_groups*", True),
        ("optimizer.param_groups.0.lr", True),
    ],
)
def test_an_optimizers_settings_are_exact_unless_an_override_names_them(match, verdict):
    def state(lr):
        return {"optimizer": {"state": {"m": np.full(2, lr)}, "param_groups": [{"lr": lr}]}}

    sides = state(1e-5), state(5e-5)

    assert found(compare(*sides, absolute=1e-4)) == [("numeric_mismatch", "optimizer.param_groups.0.lr")]
    overrides = [{"match": match, "absolute": 1e-4}]
    assert (compare(*sides, absolute=1e-4, overrides=overrides)["status"] == "match") == verdict


@pytest.mark.parametrize("key", ["base_lrs", "min_lrs", "max_lrs", "eta_min", "_last_lr"])
@pytest.mark.parametrize("beside", [{}, {"w": np.ones(2)}], ids=["json", "tensor"])
def test_a_schedulers_learning_rates_are_exact_too(key, beside):
    sides = ({"scheduler": {key: [lr]}, **beside} for lr in (1e-5, 5e-5))
    assert json_regress.compare(*sides, absolute=1e-4).status == "mismatch"


def test_calibration_names_what_it_cannot_check_unless_the_rules_ignore_it(cli, tmp_path):
    good, near = noisy((4, 8))
    np.savez(tmp_path / "e.npz", good=good, logits=good, flags=[True, False])
    np.savez(tmp_path / "a.npz", good=near, logits=good[::-1], flags=[True, True])

    refused = cli("calibrate", "e.npz", "a.npz", "--out", "new.json")

    assert (refused.code, (tmp_path / "new.json").exists()) == (2, False)
    assert "any limit for flags, logits would pass nearly anything" in refused.out
    assert (
        cli("calibrate", "e.npz", "a.npz", "--rule", 'ignore=["flags","logits"]', "--out", "new.json").code
        == 0
    )
    rules = json.loads((tmp_path / "new.json").read_text())
    assert found(compare({"good": good}, {"good": good * 0}, **rules)) == [("numeric_mismatch", "good")]


def test_importing_the_kernel_allocates_no_large_block():
    code = "import numpy, tracemalloc; tracemalloc.start(); import json_regress_tensor.kernel; "
    code += "print(tracemalloc.get_traced_memory()[1])"

    assert int(subprocess.check_output([sys.executable, "-c", code])) < 4 << 20
