"""Equality, tolerances, paths and what a finding shows."""

import json
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import json_regress
from tests.conftest import ROOT
from tests.mode_json.conftest import found, full_rules, quick

REPORTED = json.loads(Path(__file__).with_name("reported_cases.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case["name"])
def test_cases_reported_against_other_comparers(run, case):
    report = run(case["expected_text"], case["actual_text"], **case["rules"])
    first = report["first_difference"] or {"location": {}}
    seen = {
        "exit": report["exit_code"],
        "findings_total": report["findings_total"],
        **first,
        **first["location"],
    }
    wanted = case.keys() & {"exit", "code", "path", "findings_total"}
    assert {field: seen[field] for field in wanted} == {field: case[field] for field in wanted}


def test_the_examples(cli):
    folder = ROOT / "examples/files/json"
    assert cli("compare", "expected.json", "match.json", "rules.json", cwd=folder).code == 0
    result = cli("compare", "expected.json", "regression.json", "rules.json", "--format", "json", cwd=folder)
    assert found(result.json) == [
        ("/results/0/in_stock", "type_mismatch"),
        ("/results/1/score", "outside_tolerance"),
        ("/results/2/title", "missing"),
    ]


@pytest.mark.parametrize(
    ("expected", "actual", "code"),
    [
        ("1", " 1.0\n", None),
        ("-0.0", "0", None),
        ("0e99999999999999999999", "0", None),
        ("0.1", "0.10000000000000001", None),
        ("0.1", "0.100000000000000010000", None),
        ("0.00012345678901234567", "1.2345678901234567e-4", None),
        ("0.1000000000000000055", "1.0000000000000000550e-1", None),
        ("1e23", "100000000000000000000000", None),
        ('"\\u00e9\\/"', '"é/"', None),
        ("0.1", "0.100000000000000005", "value_mismatch"),
        ("0.1", str(Decimal.from_float(0.1)), "value_mismatch"),
        ("1", "1.0000000000000001", "value_mismatch"),
        ("1e23", "9.999999999999999e22", "value_mismatch"),
        ("9007199254740992", "9007199254740992.5", "value_mismatch"),
        ("9007199254740992.0", "9007199254740993.0", "value_mismatch"),
        ('"é"', '"e\\u0301"', "value_mismatch"),
        ("true", "false", "value_mismatch"),
        ("true", "1", "type_mismatch"),
        ('"1"', "1", "type_mismatch"),
        ("null", "false", "type_mismatch"),
        ("[]", "{}", "type_mismatch"),
    ],
)
def test_equality(run, expected, actual, code):
    assert found(run(expected, actual)) == ([("", code)] if code else [])
    moved = run(f"[[{expected}], 7]", f"[7, [{actual}]]", arrays=[{"path": "", "match": "unordered"}])
    assert moved["findings_total"] == (2 if code else 0)


@pytest.mark.parametrize(
    ("expected", "actual", "limits", "passes"),
    [
        ("100", "100.75", {"absolute": 0.5, "relative": 0.005}, False),
        ("100", "100.75", {"absolute": 0.5, "relative": 0.0075}, True),
        ("0.1", "0.10000000000000001", {}, True),
        ("1", "1.0000000000000000001", {}, False),
        ("1152921504606846976", "1152921504606846986", {"absolute": 9}, False),
        ("1152921504606846976", "1152921504606846986", {"absolute": 10}, True),
        ("1.7e308", "-1.7e308", {"relative": 1.9}, False),
        ("1.7e308", "-1.7e308", {"relative": 2}, True),
        ("0", "5e-324", {"absolute": 5e-324}, True),
        ("0", "6e-324", {"absolute": 5e-324}, False),
    ],
)
def test_tolerances(run, expected, actual, limits, passes):
    report = run(expected, actual, tolerances=[{"path": "", **limits}])
    assert found(report) == ([] if passes else [("", "outside_tolerance")])


def decimals(digits, exponents):
    return st.builds(Decimal.scaleb, digits.map(Decimal), exponents)


@quick(60)
@given(
    field=st.sampled_from(["absolute", "relative"]),
    limit=decimals(st.integers(1, 999), st.integers(-9, -3)),
    values=st.lists(decimals(st.integers(-(10**6), 10**6), st.integers(-8, 6)), min_size=5, max_size=20),
    nudges=st.lists(decimals(st.integers(-1, 1), st.integers(-19, -13)), min_size=20, max_size=20),
)
def test_tolerances_agree_with_fractions_at_the_edge(field, limit, values, nudges):
    edges = [x - (limit if field == "absolute" else limit * x) for x in values]
    actual = [edge + abs(edge) * nudge for edge, nudge in zip(edges, nudges, strict=False)]
    failing = {
        f"/{index}"
        for index, (x, y) in enumerate(zip(map(Fraction, values), map(Fraction, actual), strict=True))
        if abs(x - y) > Fraction(limit) * (1 if field == "absolute" else max(abs(x), abs(y)))
    }
    rules = full_rules({"tolerances": [{"path": "$[*]", field: limit}]})
    assert {path for path, _ in found(json_regress.compare(values, actual, rules).to_dict())} == failing


def test_a_tolerance_is_not_inherited(run):
    assert found(run({"a": [1]}, {"a": [2]}, tolerances=[{"path": "/a", "absolute": 5}])) == [
        ("/a/0", "value_mismatch")
    ]


def test_findings_are_ordered_by_utf16_units_of_the_whole_path(run):
    def document(n):
        return {"\uff5e": n, "\U0001f600": n, "a": {"b": n}, "a-": n, "list": [n] * 11}

    paths = [path for path, _ in found(run(document(0), document(1)))]
    assert paths[:6] == ["/a-", "/a/b", "/list/0", "/list/1", "/list/10", "/list/2"]
    assert paths[-2:] == ["/\U0001f600", "/\uff5e"]


def test_the_bound_changes_no_count(run):
    report = run([0] * 500, [1] * 500, max_findings=0)
    assert (report["findings_total"], report["findings"]) == (500, [])
    assert report["first_difference"]["location"] == {"path": "/0"}


def test_absent_is_not_null(run):
    assert run({"a": None}, {})["findings"] == [
        {
            "code": "missing",
            "location": {"path": "/a"},
            "details": {"expected": {"present": True, "value": None}, "actual": {"present": False}},
        }
    ]


def test_shown_numbers_keep_every_digit(tmp_path):
    text = json_regress.compare([2**70, Decimal("0.12345678901234567890123")], None).to_json()
    assert f"[{2**70}, 0.12345678901234567890123]" in text


def test_a_value_over_4_kib_is_a_preview(run):
    details = run('"' + "x" * 4094 + '"', '"' + "é" * 2048 + '"')["first_difference"]["details"]
    assert details["expected"] == {"present": True, "value": "x" * 4094}
    assert details["actual"] == {"present": True, "truncated": True, "preview": '"' + "é" * 511}


def test_a_redacted_value_just_over_4_kib_is_a_preview(run):
    details = run(["x" * 4093], None, ignore_paths=["/1"])["first_difference"]["details"]
    assert details["expected"]["truncated"]


def test_a_failure_that_shows_the_deepest_value_replays(cli, tmp_path):
    (tmp_path / "e.json").write_text("[" * 128 + "]" * 128)
    (tmp_path / "a.json").write_text("1")
    assert cli("compare", "e.json", "a.json", "--repro", "failure.json").code == 1
    assert cli("replay", "failure.json").code == 1
