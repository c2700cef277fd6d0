"""Numbers that share a double are equal only if they spell it, wherever numbers are equated."""

import sys
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import json_regress
from json_regress_json.compare import numbers
from tests.mode_json import reference
from tests.mode_json.conftest import found, quick

DIFFERENT = [
    ("90071992547409.93", "90071992547409.94"),
    ("90071992547409.931", "90071992547409.938"),
    ("0.3", "0.30000000000000001"),
    ("0.10000000000000001", "0.10000000000000000999"),
    ("4503599627370497.5", "4503599627370498.4"),
    ("1.0000000000000001", "0.99999999999999999"),
    ("1.0", "1.0000000000000001"),
    ("1e23", "9.9999999999999992e22"),
    ("4e-324", "5e-324"),
]
EQUAL = [
    ("0.1", "0.10000000000000001"),
    ("9.95", "9.949999999999999"),
    ("9.949999999999999", "9.9499999999999993"),
    ("90071992547409.94", "90071992547409.938"),
    ("5e-324", "4.9406564584124654e-324"),
]
PLACES = {
    "alone": ("X", {}),
    "grid": ('{"a":[[X,1.5],[2,X]]}', {}),
    "long array": ("[" + "X," * 300 + "X]", {}),
    "records": ("[" + '{"a":X,"b":1},' * 40 + "0]", {}),
    "no tolerance": ("[X]", {"tolerances": [{"path": "/0", "absolute": 0}]}),
    "unordered": ('[{"a":X},{"a":7}]', {"arrays": [{"path": "", "match": "unordered"}]}),
    "aligned": ("[X,7]", {"arrays": [{"path": "", "match": "aligned"}]}),
    "key": ('[{"id":X}]', {"arrays": [{"path": "", "match": "key", "keys": ["id"]}]}),
}


@pytest.mark.parametrize("place", PLACES)
def test_two_decimals_of_one_double_are_equal_only_if_both_spell_it(run, place):
    template, rules = PLACES[place]
    for pairs, status in ((DIFFERENT, "mismatch"), (EQUAL, "match")):
        for expected, actual in pairs:
            texts = template.replace("X", expected), template.replace("X", actual)
            respelled = texts[1].replace('"a":' + actual + ',"b":1', '"b":1,"a":' + actual)
            assert run(texts[0], respelled, **rules)["status"] == status, (expected, actual)
            assert run(*texts[::-1], **rules)["status"] == status, (actual, expected)


def test_decimals_in_memory_differ_by_a_cent():
    report = json_regress.compare(Decimal("90071992547409.93"), Decimal("90071992547409.94"))
    assert "expected 90071992547409.93  actual 90071992547409.94  error 0.01" in report.summary()


def test_two_keys_that_share_a_double_are_two_keys(run):
    records = '[{"id":90071992547409.93},{"id":90071992547409.94}]'
    assert found(run(records, records, **PLACES["key"][1])) == []


@st.composite
def spellings(draw):
    """Two ways to print one double, either of which may have its last digit changed."""
    scale = draw(st.sampled_from([1e-320, 1e-5, 0.01, 1, 1e3, 1e14, 1e16, 1e23]))
    double = draw(st.integers(-(2**53), 2**53)) / 2**50 * scale
    texts = []
    for _ in range(2):
        text = draw(st.sampled_from(["%r", "%.16g", "%.17g", "%.18g", "%.16E"])) % double
        digits, mark, exponent = text.upper().partition("E")
        last = draw(st.sampled_from(digits[-1] * 9 + "123456789"))
        texts.append(digits[:-1] + last + mark + exponent if double else text)
    return texts


@pytest.mark.parametrize("has_numpy", [True, False])
@quick(60)
@given(pairs=st.lists(spellings(), min_size=10, max_size=25))
def test_long_arrays_agree_with_the_reference(run, has_numpy, pairs):
    texts = ["[" + "1.5," * 200 + ",".join(side) + "]" for side in zip(*pairs, strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        if not has_numpy:
            patch.setitem(sys.modules, "numpy", None)
        numbers._has_numpy.cache_clear()
        report = run(texts[0], texts[1].replace("1.5,", "1.50,", 200))
    numbers._has_numpy.cache_clear()
    assert found(report) == reference.compare(*texts, {})
