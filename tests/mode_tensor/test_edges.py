"""Values at the edges of the kernel's and the readers' shortcuts."""

import sys

import numpy as np
import pytest

from tests.mode_tensor.support import compare, found, refusal, tensor

LARGE = 20_000


@pytest.mark.parametrize(("old", "new"), [([-1, 5], [255, 5]), ([2**53, 0], [2**53 + 1, 0])])
def test_json_integers_are_neither_wrapped_nor_rounded(old, new):
    assert compare(tensor(old, "int64"), tensor(new, "int64"))["status"] == "mismatch"


def test_a_complex_value_whose_modulus_overflows_still_has_a_relative_error():
    huge = sys.float_info.max * 0.9
    expected, actual = np.array([huge + huge * 1j, 1]), np.array([huge + huge * 0.5j, 1])
    assert [compare(expected, actual, relative=limit)["status"] for limit in (0.3, 0.4)] == [
        "mismatch",
        "match",
    ]


def test_a_mask_in_one_small_tensor_drowns_nothing_whatever_shares_its_batch():
    mask = np.finfo(np.float32).min
    expected = {"masked": np.array([mask, 1], "f4"), "plain": np.ones(2, "f4")}
    actual = expected | {"masked": np.array([mask, 9], "f4")}
    assert found(compare(expected, actual, relative_l2=0.01)) == [("numeric_mismatch", "masked")]


def test_the_worst_value_is_the_first_that_is_not_finite():
    expected, actual = np.zeros(300_000), np.zeros(300_000)
    actual[0], expected[150_000], actual[290_000] = 9, np.nan, np.inf
    assert compare(expected, actual)["statistics"]["worst"]["index"] == 150_000


def test_equal_infinities_are_not_the_worst_value():
    expected, actual = np.array([np.inf, 1, 1]), np.array([np.inf, 2, 5])
    assert compare(expected, actual)["statistics"]["worst"]["index"] == 2


def test_an_infinite_error_does_not_hide_the_largest_finite_one():
    expected, actual = np.zeros(LARGE, "f4"), np.zeros(LARGE, "f4")
    actual[:2] = np.inf, 0.5
    assert compare({"a": expected}, {"a": actual}, absolute=1)["statistics"]["max_absolute_error"] == 0.5


@pytest.mark.parametrize("label", [">f2", ">i4"])
def test_the_other_byte_order_is_compared_by_value(label):
    swapped = np.full(LARGE, 3, label)
    native = swapped.astype(label[1:])
    assert compare(swapped, native + 1, absolute=1)["statistics"]["max_absolute_error"] == 1
    assert compare(swapped, swapped + np.ones(1, label), absolute=0.5)["statistics"]["mismatched"] == LARGE


def test_a_label_that_numpy_lacks_is_compared_as_written_against_an_array():
    assert compare(tensor([0.5], "half"), np.array([0.5], "f4"), allow_dtype_change=True)["status"] == "match"


def test_members_named_like_a_json_tensors_are_all_compared():
    for other in ({"dtype": np.ones(1), "data": np.ones(1)}, {"dtype": "float32"}):
        assert found(compare(other | {"w": np.ones(1)}, other | {"w": np.zeros(1)})) == [
            ("numeric_mismatch", "w")
        ]


def test_a_pointer_does_not_apply_to_a_lone_array():
    assert compare({"out": np.ones(1)}, np.ones(1), pointer="/out")["status"] == "match"


def test_the_limit_on_nesting():
    def nested(depth):
        return {"a": nested(depth - 1) if depth > 1 else np.ones(1)}

    assert compare(nested(128), nested(128))["status"] == "match"
    assert "deep" in refusal(compare(nested(129), nested(129)))
