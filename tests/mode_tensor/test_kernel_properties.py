"""The kernel against the reference, for every dtype, at the tolerance's edge and the ends of each range."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.mode_tensor import reference
from tests.mode_tensor.support import COMPLEX, FLOATING, WHOLE, compare, dtype

pytestmark = pytest.mark.filterwarnings("error")


@st.composite
def pairs(draw, label):
    """Any bit patterns, the ends of the range among them, each beside itself, a neighbour or a stranger."""
    size = draw(st.sampled_from([1, 3, 12]))
    if label == "bool":
        return tuple(draw(arrays(bool, (2, size))))
    width = dtype(label).itemsize // (2 if label in COMPLEX else 1)
    bits, count = np.dtype(f"u{width}"), size * dtype(label).itemsize // width
    top = 2 ** (8 * width)
    ends = [0, 1, 2, top // 2 - 1, top // 2, top // 2 + 1, top - 1]
    if label not in WHOLE and width > 1:
        real = dtype(label) if label in FLOATING else np.dtype(f"f{width}")
        infinities = np.array([np.inf, -np.inf], real).view(bits).tolist()
        ends += [value - below for value in infinities for below in (0, 1, 2)]
    any_bits = st.binary(min_size=width, max_size=width).map(int.from_bytes) | st.sampled_from(ends)
    expected = draw(arrays(bits, count, elements=any_bits))
    actual = expected + draw(arrays(bits, count, elements=st.integers(0, 2) | any_bits))
    return expected.view(dtype(label)), actual.view(dtype(label))


@st.composite
def edge_rules(draw, expected, actual):
    """Tolerances on, just under and just over what one of the pairs needs."""
    pick = draw(st.integers(0, len(expected) - 1))
    error = reference.magnitude(expected[pick] - actual[pick])
    size = max(reference.magnitude(expected[pick]), reference.magnitude(actual[pick]))
    rules = {}
    for name, edge in (("absolute", float(error)), ("relative", error / size if size else 0)):
        edge = draw(st.sampled_from([edge, 0, math.nextafter(edge, 0), math.nextafter(edge, math.inf), 1.5]))
        rules[name] = float(edge) if math.isfinite(edge) else 0
    return rules | {"equal_nan": draw(st.booleans())}


@pytest.mark.parametrize("label", WHOLE + FLOATING + COMPLEX)
@pytest.mark.parametrize("padding", [0, 9000], ids=["batched", "screened"])
@settings(max_examples=40)
@given(data=st.data())
def test_every_dtype_agrees_with_the_reference(label, padding, data):
    sides = data.draw(pairs(label))
    expected, actual = map(reference.values_of, sides)
    rules = data.draw(edge_rules(expected, actual))
    failing = [i for i, e in enumerate(expected) if not reference.passes(e, actual[i], **rules)]
    padded = [np.concatenate([side, np.ones(padding, side.dtype)]) for side in sides]
    if padding and label in ("float16", "bfloat16") and data.draw(st.booleans()):
        padded[0][-padding:], padded[1][-padding:] = 0.0, -0.0  # equal values, whose bits differ

    report = compare(*padded, **rules, max_samples=1000)

    details = report["statistics"]
    assert report["status"] == ("mismatch" if failing else "match")
    assert [sample["index"] for sample in details["samples"]] == failing
    assert details["mismatched"] == len(failing)
    assert details["max_absolute_error"] == reference.max_error(expected, actual)


@pytest.mark.parametrize("label", ["bool", "int8", "uint64", "bfloat16", "float32", "float64", "complex64"])
@settings(max_examples=25)
@given(data=st.data())
def test_small_arrays_get_the_same_statistics_whether_or_not_they_are_paired_by_name(label, data):
    sides = data.draw(pairs(label))
    rules = data.draw(edge_rules(*map(reference.values_of, sides)))
    expected, actual = np.stack([sides[0]] * 2, axis=1), np.stack([sides[1]] * 2).T

    direct, paired = compare(expected, actual, **rules), compare(expected, actual, **rules, ignore=["other"])

    assert json.dumps(direct | {"rules": None}) == json.dumps(paired | {"rules": None})


@pytest.mark.parametrize("label", [*WHOLE, "float16", "bfloat16", "float32", "float64", "complex64"])
@settings(max_examples=15)
@given(data=st.data())
def test_the_passing_tolerances_pass_and_nothing_smaller_does(label, data):
    if label in WHOLE:
        pair = data.draw(pairs(label))
    else:
        pair = data.draw(arrays(float, (2, 12), elements=st.floats(-9, 9, width=32))).astype(dtype(label))
    if (report := compare(*pair))["status"] == "match":
        return
    for name in ("absolute", "relative"):
        passing = report["statistics"][f"passing_{name}"]
        assert compare(*pair, **{name: passing})["status"] == "match"
        assert compare(*pair, **{name: math.nextafter(passing, 0)})["status"] == "mismatch"


@pytest.mark.parametrize("scale", [1, 1e-320, 1e-200, 1e-125, 1e125, 1e200, 1e307])
def test_norms_neither_overflow_nor_underflow(scale):
    expected, noise = np.random.default_rng(1).uniform(-1, 1, (2, 400))
    expected, actual = expected * scale, (expected + noise / 8) * scale
    relative_l2, cosine = reference.norms(expected.tolist(), actual.tolist())

    details = compare(expected, actual)["statistics"]

    assert (details["relative_l2"], details["cosine"]) == pytest.approx((relative_l2, cosine), rel=1e-5)
    assert compare(expected, actual, relative_l2=relative_l2 * (1 + 1e-9))["status"] == "match"
    assert compare(expected, actual, relative_l2=relative_l2 * (1 - 1e-9))["status"] == "mismatch"


@pytest.mark.parametrize("labels", [("float32", "bfloat16"), ("float16", "float64"), ("float64", "float32")])
@pytest.mark.parametrize("size", [50, 20_000])
def test_values_compare_across_dtypes_without_rounding_either(labels, size):
    values = np.random.default_rng(2).standard_normal(size)
    sides = [values.astype(dtype(label)) for label in labels]
    expected, actual = map(reference.values_of, sides)
    largest = reference.max_error(expected, actual)

    def run(absolute):
        return compare(*sides, absolute=absolute, allow_dtype_change=True)

    assert (run(largest)["status"], run(largest)["statistics"]["max_absolute_error"]) == ("match", largest)
    assert run(math.nextafter(largest, 0))["status"] == "mismatch"


@pytest.mark.parametrize(
    "rules", [{"absolute": 3e-5}, {"relative": 1e-2}, {"absolute": 2e-5, "relative": 2e-5}, {}]
)
def test_blocks_and_threads_give_what_one_pass_over_everything_gives(rules):
    random = np.random.default_rng(3)
    expected = random.standard_normal(4_400_000, np.float32)
    actual = expected + random.standard_normal(expected.size, np.float32) * np.float32(1e-5)
    actual[-7] += 1
    e, a = expected.astype(float), actual.astype(float)
    error, size = abs(e - a), np.maximum(abs(e), abs(a))
    failing = np.flatnonzero((error > rules.get("absolute", 0)) & (error > rules.get("relative", 0) * size))

    details = compare(expected.reshape(1100, 4000), actual.reshape(1100, 4000), **rules, max_samples=1000)[
        "statistics"
    ]

    assert details["mismatched"] == len(failing)
    assert [sample["index"] for sample in details["samples"]] == failing[:1000].tolist()
    assert (details["worst"]["coordinate"], details["max_absolute_error"]) == ([1099, 3993], error.max())
    assert details["relative_l2"] == pytest.approx(np.linalg.norm(e - a) / np.linalg.norm(a), rel=1e-5)
    assert details["passing_relative"] == pytest.approx((error / size).max(), rel=1e-15)


@pytest.mark.parametrize("position", [0, 131_071, 131_072, 524_287, 524_288, 4_194_303, 4_194_304, 4_199_999])
def test_one_wrong_value_is_found_at_any_seam(position):
    expected = np.ones(4_200_000, np.float32)
    for wrong in (1.5, np.nan):
        actual = expected.copy()
        actual[position] = wrong
        for rules in ({"absolute": 0.4}, {"relative": 0.3}, {"relative_l2": 1e-4}):
            assert compare(expected, actual, **rules)["statistics"]["worst"]["index"] == position


@pytest.mark.parametrize("rules", [{"absolute": 1}, {"relative": 1e-3}, {"relative_l2": 1}])
@pytest.mark.parametrize("position", [5, 200_000, 4_250_000])
def test_a_match_reports_the_exact_largest_error_wherever_it_lies(rules, position):
    expected = np.full(4_300_000, 1000, np.float32)
    actual = expected + np.float32(0.25)
    expected[position - 1] = actual[position - 1] = -np.inf
    actual[position] = 1000.5

    report = compare(expected, actual, **rules)

    assert (report["status"], report["statistics"]["max_absolute_error"]) == ("match", 0.5)


@pytest.mark.parametrize("label", ["float16", "bfloat16"])
@pytest.mark.parametrize("size", [9000, 140_000])
def test_equal_bits_pass_unless_they_are_a_nan(label, size):
    values = np.full(size, -np.inf, dtype(label))
    assert compare(values, values)["status"] == "match"

    values.view(np.uint16)[-1] += 1

    assert compare(values, values)["statistics"]["mismatched"] == 1
    assert compare(values, values, equal_nan=True)["status"] == "match"


def test_the_screen_does_not_pass_a_difference_that_rounds_down_to_the_tolerance():
    expected, actual = np.zeros((2, 10_000), np.float32)
    expected[:2], actual[:2] = (1, 4e6), (-1e-9, 4e6 + 2)

    assert compare(expected, actual, absolute=1, relative=1e-6)["statistics"]["mismatched"] == 1
    assert compare(expected, actual, relative=1)["statistics"]["mismatched"] == 1


@pytest.mark.parametrize("gain", [0, -9e-6, 9e-6, 2e-5, 0.1])
@pytest.mark.parametrize("shape", [(600_001,), (600, 1000)])
def test_a_match_on_a_norm_keeps_its_figures_among_many_ties(gain, shape):
    random = np.random.default_rng(0)
    expected = random.standard_normal(shape, np.float32)
    actual = expected * np.float32(1 + gain) + (random.random(shape, np.float32) - 0.5) * 2e-6
    wide = expected.astype(float), actual.astype(float)
    errors = np.abs(wide[0] - wide[1])
    norm = float(np.linalg.norm(errors) / max(map(np.linalg.norm, wide)))

    details = compare(expected, actual, relative_l2=2 * norm)["statistics"]

    assert (details["mismatched"], details["max_absolute_error"]) == (np.count_nonzero(errors), errors.max())
    assert details["relative_l2"] == pytest.approx(norm, rel=1.2e-5)
    assert compare(expected, actual, relative_l2=norm * (1 + 1e-9))["status"] == "match"
    assert compare(expected, actual, relative_l2=norm * (1 - 1e-9))["status"] == "mismatch"
