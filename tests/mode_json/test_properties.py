"""Generated documents and rules, against the brute-force reference."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from json_regress import compare
from tests.mode_json import reference, strategies
from tests.mode_json.conftest import found, quick
from tests.mode_json.strategies import cases, spell


def reference_findings(texts, rules):
    """None if the comparison should be refused."""
    try:
        return reference.compare(*texts, rules)
    except reference.Refused:
        return None


def is_refusal(report):
    codes = "invalid_rules", "invalid_input"
    return report["status"] == "error" and report["first_difference"]["code"] in codes


def assert_agrees(run, texts, rules, bound=1000):
    report, wanted = run(*texts, max_findings=bound, **rules), reference_findings(texts, rules)
    if wanted is None:
        assert is_refusal(report)
    else:
        assert (report["findings_total"], found(report)) == (len(wanted), wanted[:bound])


@pytest.mark.parametrize("matches", [None, (), ("key",)], ids=["no rules", "by index", "by key"])
@quick(150)
@given(data=st.data(), bound=st.sampled_from([1, 3, 1000]))
def test_findings_agree_in_count_and_order(run, matches, data, bound):
    texts, rules = data.draw(cases(matches or (), width=4 if matches else 12))
    assert_agrees(run, texts, {} if matches is None else rules, bound)


@quick(100)
@given(expected=strategies.documents(12), actual=strategies.documents(12), bound=st.integers(1, 4))
def test_the_first_of_many_findings_agree(run, expected, actual, bound):
    assert_agrees(
        run, [spell(dict.fromkeys(strategies.KEYS * 2, side)) for side in (expected, actual)], {}, bound
    )


@quick(60)
@given(data=st.data(), style=st.integers(1, 6))
def test_many_records_in_another_spelling_agree_too(run, data, style):
    names = st.sampled_from([*strategies.KEYS, '"'])
    like = data.draw(st.dictionaries(names, strategies.small_values, min_size=2, max_size=3))
    expected = [
        like,
        like,
        *data.draw(strategies.edited([like] * 10).filter(lambda each: type(each) is list)),
    ]
    assert_agrees(run, [spell(expected), spell(data.draw(strategies.edited(expected)), style)], {})


@quick(400)
@given(case=cases(("unordered", "unordered", "key")))
def test_unordered_pairing_leaves_as_little_as_any_pairing(run, case):
    texts, rules = case
    # The reference also meets ties and bad keys in pairs that need not be tried.
    if (wanted := reference_findings(texts, rules)) is not None:
        report = run(*texts, **rules)
        assert report["status"] != "error" and report["findings_total"] == len(wanted)


@quick(200)
@given(case=cases(("aligned", "aligned", "unordered")))
def test_aligning_never_changes_the_verdict(run, case):
    texts, rules = case
    report, wanted = run(*texts, **rules), reference_findings(texts, rules)
    if wanted is not None and not (wanted and is_refusal(report)):
        assert report["status"] == ("mismatch" if wanted else "match")


@quick(80)
@given(case=cases(("aligned", "unordered", "key")), data=st.data())
def test_the_order_of_rules_never_matters(run, case, data):
    texts, rules = case
    shuffled = {field: data.draw(st.permutations(entries)) for field, entries in reversed(rules.items())}
    assert run(*texts, **rules) | {"rules": None} == run(*texts, **shuffled) | {"rules": None}


@quick(100)
@given(case=cases(("unordered", "key")))
def test_json_lines_compare_as_an_array_does(run, case):
    texts, rules = case
    sides = list(map(reference.parse, texts))
    if all(isinstance(side, list) and side for side in sides):
        lines = ["\n".join(map(spell, side)) for side in sides]
        assert found(run(*lines, (".jsonl", ".ndjson"), **rules)) == found(run(*map(spell, sides), **rules))


@quick(60)
@given(data=st.data())
def test_a_value_against_its_copy_gets_the_report_that_their_files_get(tmp_path_factory, data):
    texts, rules = data.draw(cases(("key",), width=4))
    path = tmp_path_factory.mktemp("same") / "value.json"
    path.write_text(json.dumps(json.loads(texts[0])))
    sides = [json.loads(path.read_text()) for _ in range(2)]

    for given_rules in (rules, {"absolute": 0.5}, {}):
        in_memory = compare(*sides, given_rules, mode="json")
        from_files = compare(path, path, given_rules, mode="json")

        assert in_memory.status == from_files.status
        assert in_memory["statistics"] == from_files["statistics"]


@pytest.mark.parametrize(("value", "status"), [([10**400], "error"), ([10**30], "match"), ([], "match")])
def test_equal_values_are_still_held_to_the_limits(value, status):
    assert compare(value, value).status == status
