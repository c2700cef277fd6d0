import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import json_regress
from json_regress_json.compare import context
from tests.mode_json.conftest import found, full_rules, message, quick

UNORDERED = [{"path": "", "match": "unordered"}]


def within(**limits):
    return {"arrays": UNORDERED, "tolerances": [{"path": "$..*", **limits}]}


def largest_pairing(fits, count):
    """Kuhn's algorithm on a full table."""
    partners = {}

    def place(i, seen):
        for j in range(count):
            if fits[i][j] and j not in seen:
                seen.add(j)
                if j not in partners or place(partners[j], seen):
                    partners[j] = i
                    return True
        return False

    return sum(place(i, set()) for i in range(len(fits)))


@pytest.mark.parametrize("kind", ["absolute", "relative", "allow_extra", "nested"])
@quick(50)
@given(data=st.data())
def test_crowded_arrays_are_paired_as_fully_as_a_full_table_allows(kind, data):
    def close(x, y):
        return 4 * abs(x - y) <= max(abs(x), abs(y)) if kind == "relative" else abs(x - y) <= 2

    def fit(x, y):
        if kind == "allow_extra":
            return x.items() <= y.items()
        return all(map(close, sorted(x), sorted(y)) if kind == "nested" else map(close, x, y))

    rules = {
        "absolute": within(absolute=2),
        "relative": within(relative=0.25),
        "allow_extra": {"arrays": UNORDERED, "allow_extra": ["$[*]"]},
        "nested": within(absolute=2) | {"arrays": [*UNORDERED, {"path": "$[*]", "match": "unordered"}]},
    }[kind]
    size, spread = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([4, 9, 30]))
    elements = st.lists(st.integers(-spread, spread), min_size=size, max_size=size)
    if kind == "allow_extra":
        elements = st.dictionaries(st.sampled_from("abcd"), st.integers(0, 1), min_size=1, max_size=size + 1)
    counts = data.draw(st.tuples(st.integers(1, 30), st.integers(1, 30)))
    expected, actual = (data.draw(st.lists(elements, min_size=count, max_size=count)) for count in counts)
    paired = largest_pairing([[fit(x, y) for y in actual] for x in expected], len(actual))
    report = json_regress.compare(expected, actual, full_rules(rules)).to_dict()
    assert report["findings_total"] == len(expected) + len(actual) - 2 * paired


def test_equal_elements_give_way_when_that_pairs_the_rest(run):
    assert run(list(range(3000)), list(range(1, 3001)), **within(absolute=1))["status"] == "match"


@pytest.mark.parametrize(
    ("expected", "actual", "limits"),
    [
        ("[1.0, 7]", "[7, 1.1]", {"absolute": 0.1}),
        ("[90, -90]", "[-100, 100]", {"relative": 0.1}),
        ("[100, -100]", "[-90, 90]", {"relative": 0.1}),
        ("[1e-320, 7]", "[7, 3e-320]", {"absolute": 2e-320}),
        ("[5, 7]", "[-900, 900]", {"relative": 2}),
        ("[1152921504606846976, 0]", "[0, 1152921504606847105]", {"absolute": 129}),
    ],
)
def test_a_partner_at_the_very_edge_is_found(run, expected, actual, limits):
    assert run(expected, actual, **within(**limits))["status"] == "match"


def test_a_sample_that_suggests_an_unchanged_order_may_be_wrong(run):
    actual = [n + 0.25 for n in range(100)]
    actual[1], actual[2], actual[3] = actual[2], actual[1], 3.75
    assert found(run(list(range(100)), actual, **within(absolute=0.25))) == [
        ("/3", "missing"),
        ("/3", "unexpected"),
    ]


def test_leftovers_point_into_their_own_sides(run):
    report = run(["oak", "elm", "oak"], ["ash", "elm", "oak"], arrays=UNORDERED)
    assert [(finding["code"], finding["location"]) for finding in report["findings"]] == [
        ("unexpected", {"path": "/0", "actual_path": "/0"}),
        ("missing", {"path": "/2"}),
    ]


def test_an_ignored_element_stands_for_any_one_or_none(run):
    rules = {"arrays": UNORDERED, "ignore_paths": ["/1"]}
    assert found(run([1, "any"], ["other", 1], **rules)) == []
    assert found(run([1, "any"], [1], **rules)) == []
    assert found(run([1, "any"], ["x", 1, "y"], **rules)) == [("/2", "unexpected")]


def test_a_matcher_holds_for_elements_that_only_moved(run):
    report = run(
        [{"t": 1}, {"t": "a"}],
        [{"t": "a"}, {"t": 1}],
        arrays=UNORDERED,
        matchers=[{"path": "$..t", "type": "string"}],
    )
    assert report["status"] == "mismatch"


def test_a_tie_inside_the_elements_is_reported(run):
    tied = [{"path": "$..a", "match": "aligned"}, {"path": "$[*].a", "match": "unordered"}]
    for first, second in (tied, tied[::-1]):
        arrays = [*UNORDERED, tied[0] | {"match": first["match"]}, tied[1] | {"match": second["match"]}]
        report = run([{"a": [1, 2]}, 1], [2, {"a": [2, 1]}], arrays=arrays)
        assert "disagree at /0/a" in message(report)


def test_arrays_nested_to_the_depth_limit(run):
    def nested(leaf):
        return "[" * 128 + leaf + ",5]" * 128

    rules = within(absolute=0.1) | {"arrays": [*UNORDERED, {"path": "$..*", "match": "unordered"}]}
    assert run(nested("1"), nested("1.1"), **rules)["status"] == "match"
    assert run(nested("1"), nested("1.1000000000000001"), **rules)["status"] == "mismatch"


def test_past_the_work_limit_is_an_error_not_a_guess(run, monkeypatch):
    old = [{f"key{n}": 1} for n in range(200)]
    new = [record | {"extra": 1} for record in reversed(old)]
    rules = {"arrays": UNORDERED, "allow_extra": ["$[*]"]}
    assert run(old, new, **rules)["status"] == "match"
    monkeypatch.setattr(context, "BASE_STEPS", 10_000)
    report = run(old, new, **rules)
    assert found(report) == [("", "invalid_input")]
    assert "work limit" in message(report)


@pytest.mark.parametrize("rule", ["ignore_paths", "allow_extra", "matchers", "tolerances"])
def test_ordinary_records_need_no_search(run, monkeypatch, rule):
    monkeypatch.setattr(context, "BASE_STEPS", 0)
    old = [{"x": n // 40, "y": n % 40, "t": 0} for n in range(1600)]
    change = {"more": 1} if rule == "allow_extra" else {"t": 0.25}
    new = random.Random(0).sample([record | change for record in old], len(old))
    entry = {
        "ignore_paths": "$..t",
        "allow_extra": "$[*]",
        "matchers": {"path": "$..t", "type": "number"},
        "tolerances": {"path": "$..*", "absolute": 0.3},
    }[rule]
    assert run(old, new, arrays=UNORDERED, **{rule: [entry]})["status"] == "match"
