"""What a verdict and its details are, on cases with known answers."""

from pathlib import Path

import numpy as np
import pytest

from json_regress.plugin import Executor
from json_regress_tensor.api import ArrayTensor, Pair, Tolerances, compare_pairs
from json_regress_tensor.rules import TensorRules
from tests.mode_tensor.support import compare, compare_files, dtype, found, tensor

DATA = Path(__file__).with_name("data")
LARGEST = np.finfo(np.float64).max


def status(expected, actual, label="float64", **rules):
    return compare(np.array(expected, dtype(label)), np.array(actual, dtype(label)), **rules)["status"]


@pytest.mark.parametrize(("equal_nan", "special"), [(False, 4), (True, 3)])
def test_the_recorded_archives(equal_nan, special):
    report = compare_files(DATA / "expected.npz", DATA / "actual.npz", absolute=1e-4, equal_nan=equal_nan)

    counts = {f["location"]["tensor"]: f["details"]["mismatched"] for f in report["findings"]}
    assert counts == {"half": 1, "ids": 2, "mask": 1, "pixels": 2, "special": special}
    assert report["statistics"]["max_absolute_error"] == 2**64 - 1
    assert (report["statistics"]["compared_tensors"], report["statistics"]["total"]) == (9, 11537)


def test_the_details_of_a_mismatch():
    expected, actual = (tensor(data, shape=[2, 2]) for data in ([1, 2, 3, 4], [1.25, 2, 4, 6]))

    report = compare(expected, actual, absolute=0.5, max_samples=1)

    assert report["first_difference"] == {
        "code": "numeric_mismatch",
        "location": {"path": ""},
        "details": report["statistics"],
    }
    assert report["statistics"] == {
        "expected_shape": [2, 2],
        "actual_shape": [2, 2],
        "expected_dtype": "float32",
        "actual_dtype": "float32",
        "total": 4,
        "mismatched": 2,
        "max_absolute_error": 2,
        "samples": [{"index": 2, "coordinate": [1, 0], "expected": 3, "actual": 4, "absolute_error": 1}],
        "samples_truncated": True,
        "worst": {"index": 3, "coordinate": [1, 1], "expected": 4, "actual": 6, "absolute_error": 2},
        "relative_l2": 0.29656,
        "cosine": 0.992644,
        "passing_absolute": 2,
        "passing_relative": 1 / 3,
        "allowed": {"absolute": 0.5},
    }


def test_a_match_has_statistics_too():
    statistics = compare(tensor([1, 2]), tensor([1, 2.25]), absolute=0.25)["statistics"]

    assert (statistics["total"], statistics["mismatched"], statistics["max_absolute_error"]) == (2, 0, 0.25)
    assert (statistics["samples"], statistics["samples_truncated"]) == ([], False)


def test_the_worst_is_a_failure_even_where_a_larger_error_passes():
    details = compare(tensor([1000, 1, 1]), tensor([1005, 2, 2]), relative=0.01, max_samples=0)["statistics"]

    assert (details["worst"]["index"], details["max_absolute_error"], details["samples"]) == (1, 5, [])


def test_shape_comes_before_dtype_and_nothing_is_broadcast_or_cast():
    ones = np.ones(1, np.float32)

    assert found(compare(ones, np.ones((1, 1)))) == [("shape_mismatch", None)]
    assert found(compare(ones, np.ones((), np.float32))) == [("shape_mismatch", None)]
    assert found(compare(np.ones((0, 2)), np.ones((2, 0)))) == [("shape_mismatch", None)]
    assert found(compare(ones, np.ones(1), absolute=1)) == [("dtype_mismatch", None)]
    assert "total" not in compare(ones, np.ones(1))["statistics"]


@pytest.mark.parametrize(
    ("labels", "verdict"),
    [
        (("float32", "bfloat16"), "match"),
        (("complex64", "complex128"), "match"),
        (("float32", "int32"), "mismatch"),
        (("int32", "float32"), "mismatch"),
        (("int32", "int64"), "mismatch"),
        (("float32", "complex64"), "mismatch"),
    ],
)
def test_allow_dtype_change_covers_floating_dtypes_only(labels, verdict):
    assert (
        compare(*(np.ones(2, dtype(label)) for label in labels), allow_dtype_change=True)["status"] == verdict
    )


def test_the_tolerances_are_alternatives_and_not_a_sum():
    assert status([100], [100.75], absolute=0.5, relative=0.005) == "mismatch"
    assert status([100], [100.5], absolute=0.5) == status([100.5], [100], relative=0.005) == "match"
    assert status([0.0], [-0.0]) == "match"


def test_whole_numbers_are_exact():
    assert status([2**60], [2**60 + 10], "int64", absolute=1) == "mismatch"
    assert status([2**60], [2**60 + 10], "int64", absolute=10) == "match"
    assert status([1], [254], "uint8", absolute=252.9) == "mismatch"
    assert status([70], [100], "int8", relative=0.3) == "match"
    assert status([7 * 10**17 - 1], [10**18], "int64", relative=0.3) == "mismatch"


def test_a_difference_that_overflows_is_still_judged():
    assert status([LARGEST], [-LARGEST], relative=1.5, absolute=LARGEST) == "mismatch"
    assert status([LARGEST], [-LARGEST], relative=2) == "match"
    details = compare(np.array([LARGEST]), np.array([-LARGEST]))["statistics"]
    assert (details["max_absolute_error"], details["passing_absolute"]) == ("Infinity", None)
    assert (details["relative_l2"], details["cosine"], details["passing_relative"]) == (2, -1, 2)


def test_values_that_are_not_finite():
    generous = {"absolute": LARGEST, "relative": 10, "relative_l2": 10, "equal_nan": True}
    for other in (-np.inf, np.nan, LARGEST):
        assert status([np.inf, 1], [other, 1], **generous) == "mismatch"
    assert status([np.nan], [np.nan]) == "mismatch"
    assert status([np.nan, -np.inf], [np.nan, -np.inf], equal_nan=True) == "match"

    details = compare(np.array([1, np.inf, np.nan]), np.array([9, -np.inf, 1]))["statistics"]
    spelled = [(s["expected"], s["actual"], s["absolute_error"]) for s in details["samples"]]
    assert spelled == [(1, 9, 8), ("Infinity", "-Infinity", "Infinity"), ("NaN", 1, "NaN")]
    assert (details["worst"]["index"], details["max_absolute_error"]) == (1, 8)
    assert (details["passing_absolute"], details["passing_relative"]) == (None, None)


def test_complex_values_differ_by_their_modulus():
    details = compare(np.array([1 + 1j]), np.array([4 + 5j]))["statistics"]

    assert details["worst"]["expected"] == {"real": 1, "imag": 1}
    assert (details["worst"]["absolute_error"], details["relative_l2"]) == (5, 0.780869)


def test_relative_l2_passes_a_tensor_as_a_whole():
    report = compare(np.array([100.0, 0]), np.array([100.0, 1]), relative_l2=0.01)

    assert (report["status"], report["statistics"]["relative_l2"]) == ("match", 0.0099995)
    assert status([100], [99], relative_l2=0.01) == "match"
    assert status([100], [98], relative_l2=0.01) == status([0], [1e-300], relative_l2=0.99) == "mismatch"
    assert status([1e300, 0], [1e300, 1e-300]) == "mismatch"
    assert status([0, 1], [0.5, 1], relative_l2=1e-9, absolute=0.5) == "match"
    assert status([], [], relative_l2=0.1) == "match"


def test_blocks_of_very_different_sizes_add_up():
    expected = np.zeros(300_000)
    expected[[0, 140_000]] = 1e-200, 3e-199
    actual = expected.copy()
    actual[0] = 4e-200

    assert compare(expected, actual)["statistics"]["relative_l2"] == pytest.approx(3 / 916**0.5, rel=1e-5)


@pytest.mark.parametrize("label", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("padding", [0, 9000])
def test_mask_values_do_not_drown_an_error(label, padding):
    lowest = float(np.nextafter(dtype(label).type(-np.inf), dtype(label).type(0)))
    zeros = [0] * padding
    for mask in (lowest, lowest / 2, -lowest, -np.inf):
        assert status([mask, 1, *zeros], [mask, 2, *zeros], label, relative_l2=0.4) == "mismatch"
        assert status([mask, 1, *zeros], [mask * 0.99, 2, *zeros], label, relative_l2=0.5) == "match"
    for other in (-lowest, lowest * 0.6, 1):
        assert status([lowest, 1, *zeros], [other, 1, *zeros], label, relative_l2=0.1) == "mismatch"


def test_the_lowest_values_of_two_dtypes_are_different_numbers():
    expected = np.array([np.finfo(np.float32).min, 1], np.float32)
    actual = np.array([np.finfo(np.float16).min, 1.001], np.float16)

    assert compare(expected, actual, allow_dtype_change=True, relative_l2=0.01)["status"] == "mismatch"


def test_numbers_beyond_their_label_are_no_masks():
    assert compare(tensor([1e39, 1]), tensor([1.02e39, 1]), relative_l2=0.001)["status"] == "mismatch"


def test_each_tensor_of_a_batch_is_scaled_by_itself():
    sizes = {"tiny": 1e-300, "plain": 1.0, "huge": 1e300, "zero": 0.0}
    expected = {name: np.array([size, 0]) for name, size in sizes.items()} | {"flip": np.array([LARGEST, 0])}
    actual = {name: values * (-1 if name == "flip" else 0.75) for name, values in expected.items()}

    def failing(relative_l2):
        return [name for _, name in found(compare(expected, actual, relative_l2=relative_l2))]

    assert failing(0.24) == ["flip", "huge", "plain", "tiny"]
    assert (failing(0.26), failing(1.99), failing(2)) == (["flip"], ["flip"], [])


def test_the_worst_across_blocks_is_the_first_of_its_kind():
    expected, actual = np.zeros((2, 400_000))
    actual[[5, 140_000, 270_000]] = 1, 7, 7

    assert compare(expected, actual)["statistics"]["worst"]["index"] == 140_000
    actual[[280_000, 399_999]] = np.nan
    assert compare(expected, actual)["statistics"]["worst"]["index"] == 280_000


def test_a_norm_that_is_only_reported_passes_nothing():
    pair = Pair(*(ArrayTensor(np.array([100.0, small])) for small in (0, 1e-300)), Tolerances())

    (outcome,) = compare_pairs(
        [pair], TensorRules(schema_version=1, mode="tensor"), Executor(1), detailed=0, norms=True
    )

    assert (outcome.code, outcome.relative_l2) == ("numeric_mismatch", 0)
