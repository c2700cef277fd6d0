"""Top-level and one-sided tolerances, bounds, and the notices about rules that select nothing."""

import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import json_regress
from tests.mode_json.conftest import found, message, quick

LINES = (".jsonl", ".jsonl")


def test_a_top_level_tolerance_reaches_every_number_but_two_integers(run):
    json_regress.assert_matches(0.5, 0.5000001, absolute=1e-6)
    expected, actual = {"n": 7, "x": [1.0, 2, 3], "y": 1.0}, {"n": 8, "x": [1.5, 2.5, 4], "y": 9}
    wanted = [("/n", "value_mismatch"), ("/x/2", "value_mismatch"), ("/y", "outside_tolerance")]
    assert found(run(expected, actual, absolute=2)) == wanted
    assert found(run(expected, actual, absolute=2, tolerances=[{"path": "/n", "absolute": 1}])) == wanted[1:]
    assert "integers stay exact" in json_regress.compare(expected, actual, absolute=2).summary()


def test_an_entry_replaces_the_top_level_tolerance(run):
    assert found(run({"a": 1.0}, {"a": 1.1}, absolute=1, tolerances=[{"path": "$.*"}]))


def test_the_settings_of_an_optimizer_stay_exact(run):
    expected, actual = ({"param_groups": [{"lr": lr}]} for lr in (1e-5, 2e-5))
    assert found(run(expected, actual, absolute=1e-3)) == [("/param_groups/0/lr", "value_mismatch")]


TOKENS = st.sampled_from(["0", "1", "-1", "1.0", "1.1", "0.9", "1e0", "2", str(2**70), str(2**70 + 1)])


@quick(150)
@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1), st.sampled_from([None, "higher", "lower"]))
def test_tolerances_agree_with_exact_arithmetic(tmp_path_factory, pairs, better):
    def passes(x, y):
        change = Fraction(y) - Fraction(x)
        if better is None and (x + y).replace("-", "").isdigit():
            return not change
        return abs(change) <= Fraction("0.1") or better == ("higher" if change > 0 else "lower")

    folder = tmp_path_factory.mktemp("numbers")
    for name, tokens in zip("ab", zip(*pairs, strict=True), strict=True):
        (folder / name).write_text('{"x":[%s]}' % ",".join(tokens))  # noqa: UP031
    entries = [{"path": "$.x[*]", "absolute": 0.1, "better": better}] if better else []
    report = json_regress.compare_files(folder / "a", folder / "b", absolute=0.1, tolerances=entries)
    failing = {f"/x/{index}" for index, pair in enumerate(pairs) if not passes(*pair)}
    assert {path for path, _ in found(report.to_dict())} == failing


def test_a_better_number_is_paired_in_an_unordered_array(run):
    rules = {
        "arrays": [{"path": "", "match": "unordered"}],
        "tolerances": [{"path": "$[*]", "better": "higher"}],
    }
    assert not found(run([1, 5, 9], [9.5, 2, 6], **rules))
    assert found(run([1, 5, 9], [8.5, 2, 6], **rules))


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("0", True),
        ("0.1", True),
        ("0.10000000000000001", True),
        ("0.1000000000000000001", False),
        ("-1e-300", False),
        ("null", True),
        ('"0.05"', False),
        ("true", False),
    ],
)
def test_a_matcher_takes_bounds_and_several_types(run, text, passes):
    matcher = {"path": "/0", "type": ["number", "null"], "minimum": 0, "maximum": 0.1}
    assert (run("[0.05]", f"[{text}]", matchers=[matcher])["status"] == "match") is passes


@pytest.mark.parametrize(
    ("matcher", "cause"),
    [
        ({"type": "string", "minimum": 0}, "apply to a number"),
        ({"type": "number", "minimum": 2, "maximum": 1}, "no number could pass"),
        ({"type": []}, "length"),
    ],
)
def test_a_matcher_that_cannot_be_meant_is_refused(run, matcher, cause):
    assert cause in message(run(1, 1, matchers=[{"path": "", **matcher}]))


@pytest.mark.parametrize("suffixes", [(".json", ".json"), LINES])
@pytest.mark.parametrize("changed", [1, 2])
def test_rules_that_select_nothing_are_listed_though_equal_text_is_not_opened(run, suffixes, changed):
    records = [{"a": {"id": "x", "t": 0}}, {"n": 1}], [{"a": {"id": "x", "t": 0}}, {"n": changed}]
    texts = ["\n".join(map(json.dumps, side)) for side in records] if suffixes == LINES else records
    report = run(
        *texts,
        suffixes,
        ignore_paths=["/0/a/t", "/1/a/t", "$..anywhere"],
        matchers=[{"path": path, "type": "string"} for path in ("$..id", "$[*].id", "/2")],
        allow_extra=["", "/0/a"],
    )
    listed = [(each["rule"], each["entry"]) for each in report["statistics"]["unused_rules"]]
    assert listed == [("ignore_paths", "/1/a/t"), ("matchers", "$[*].id"), ("matchers", "/2")]


def test_a_rule_that_selects_something_on_one_side_is_used(run):
    assert run({}, {"a": {"b": 1}}, ignore_paths=["/a", "/a/b"])["statistics"] == {}


@pytest.mark.parametrize(("path", "meant"), [("/m/x", "$.m.x[*]"), ("/m", "$.m..*"), ("", "$..*")])
def test_a_tolerance_on_a_container_gets_the_pattern_that_was_meant(path, meant):
    sides = {"m": {"x": [1.0, 2.0]}}, {"m": {"x": [1.0, 2.01]}}
    summary = json_regress.compare(*sides, tolerances=[{"path": path, "absolute": 0.1}]).summary()
    assert f'write "{meant}"' in summary
    assert json_regress.compare(*sides, tolerances=[{"path": meant, "absolute": 0.1}])
