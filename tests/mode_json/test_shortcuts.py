"""The edges of the shortcuts, where text is passed over unopened or elements are ruled out untried."""

import gc
import json

import pytest

from tests.mode_json.conftest import found, message

LINES = (".jsonl", ".jsonl")
UNORDERED = {"path": "", "match": "unordered"}


def arrays(match, path):
    return {"arrays": [{"path": path, "match": match}]}


@pytest.mark.parametrize(
    ("old", "new", "rules"),
    [
        ({"a": {"k": 1}}, {"a": {"k": 1, "new": 2}}, {"allow_extra": ["$[*].a"]}),
        ({"a": [{"k": 1}]}, {"a": [{"k": 1, "new": 2}]}, {"allow_extra": ["$[*].a[*]"]}),
        ({"a": "x"}, {"a": "y"}, {"matchers": [{"path": "$[*].*", "type": "string", "pattern": "[xy]"}]}),
        ({"a": 1}, {"a": 2}, {"matchers": [{"path": "$[*].a", "type": "number"}]}),
        ({"a": {"t": 1}}, {"a": {"t": 2}}, {"ignore_paths": ["$[*].*.t"]}),
        ({"a": [1, 2]}, {"a": [2, 1]}, arrays("unordered", "$[*].*")),
        ({"a": [1, 2]}, {"a": [2, 9]}, arrays("unordered", "$[*].a") | {"ignore_paths": ["$[*].a[0]"]}),
        ({"a": [1, 2]}, {"a": [3]}, arrays("unordered", "$[*].a") | {"ignore_paths": ["$[*].a[*]"]}),
        ({"a": [1, 2]}, {"a": [3]}, arrays("aligned", "$[*].a") | {"ignore_paths": ["$[*].a[*]"]}),
        ([1, 5], [1, 5.5], {"tolerances": [{"path": "$[*][1]", "absolute": 0.5}]}),
    ],
)
def test_elements_that_match_under_inner_rules_find_each_other(run, old, new, rules):
    rules = rules | {"arrays": [UNORDERED, *rules.get("arrays", [])]}
    # The two others are spelled differently too, so that nothing pairs by its text or its place.
    assert found(run([old, 1.0, 2.0], [2, 1, new], **rules)) == []


@pytest.mark.parametrize(
    ("old", "new", "ignored", "findings"),
    [
        ([1, 2], [2, 1, 9], "/2", []),
        ([1, 2], [9, 2, 1], "/2", [("/0", "unexpected")]),
        ([1, 2], [9, 1, 2.0], "/2", [("/0", "unexpected")]),
        ([1, 2], [2, 9], "/2", [("/0", "missing"), ("/1", "unexpected")]),
        ([1, 2], [2, 1, 8, 9], "/2", [("/3", "unexpected")]),
        ([1, 2], [9], "$[*]", [(None, "invalid_rules")]),
    ],
)
def test_an_ignored_index_past_the_end_spares_only_the_element_there(run, old, new, ignored, findings):
    assert found(run(old, new, arrays=[UNORDERED], ignore_paths=[ignored])) == findings


def test_an_ignored_record_stands_for_the_one_with_its_key(run):
    rules = {"arrays": [{"path": "", "match": "key", "keys": ["id"]}], "ignore_paths": ["/0"]}
    assert found(run([{"id": 1, "v": 0}, {"id": 2}], [{"id": 2}, {"id": 1, "v": 9}], **rules)) == []


def test_aligning_does_not_move_a_difference_onto_an_ignored_index(run):
    assert run([1, 2, 3], [2, 3], ignore_paths=["/0"], **arrays("aligned", ""))["status"] == "mismatch"


def test_an_inserted_element_goes_by_its_own_index_only_where_expected_has_none(run):
    rules = {"arrays": [{"path": "", "match": "key", "keys": ["id"]}], "ignore_paths": ["/1"]}
    assert found(run([{"id": 1}], [{"id": 1}, {"id": 2}], **rules)) == []
    moved = [{"id": 1}, {"id": 3}, {"id": 2}]
    assert found(run([{"id": 1}, {"id": 2}], moved, **rules)) == [("/1", "unexpected")]


@pytest.mark.parametrize(
    "rules",
    [
        arrays("unordered", "/a"),
        {"arrays": [{"path": "$.a", "match": "unordered"}, {"path": "$..a", "match": "aligned"}]},
    ],
)
def test_a_repeated_key_is_refused_in_an_element_that_is_judged_whole(run, rules):
    texts = ['{"a":[{"k":1},0]}', '{"a":[{"k":1,"k":2},5]}']
    assert "repeated" in message(run(*texts, **rules)) and "repeated" in message(run(*texts[::-1], **rules))


@pytest.mark.parametrize("text", ['{"a":{"id":1}}', '{"a":{"\\u0069d":1}}', '{"a":{"x\\/y":1}}', '{"a":[1]}'])
def test_a_matcher_holds_in_equal_text_however_its_key_is_spelled(run, text):
    paths = ["$..id", "$..['x/y']", "$..other"] if "[" not in text else ["/a/0"]
    report = run(text, text, matchers=[{"path": path, "type": "string"} for path in paths])
    assert [code for _, code in found(report)] == ["matcher_mismatch"]


def test_tied_rules_with_one_setting_are_no_tie(run):
    keyed = [
        {"path": path, "match": "key", "keys": keys}
        for path, keys in (("$.a", ["i", "j"]), ("$..a", ["j", "i"]))
    ]
    records = [{"i": 1, "j": 1}, {"i": 1, "j": 2}]
    assert found(run({"a": records}, {"a": records[::-1]}, arrays=keyed, ignore_paths=["/b", "/b"])) == []


def test_a_zero_with_a_huge_exponent_is_a_key_like_any_zero(run):
    keyed = [{"path": "", "match": "key", "keys": ["id"]}]
    assert found(run('[{"id":0}]', '[{"id":0e99999999999999999999}]', arrays=keyed)) == []


def test_tied_matchers_each_see_the_value(run):
    tied = [{"path": "$.a", "type": "string", "pattern": "x"}, {"path": "$..a", "type": "number"}]
    assert found(run({"a": "x"}, {"a": "x"}, matchers=tied)) == []
    assert "line 1" in message(run('{"a":"x"}', '{"a":[1e999]}', matchers=tied))


@pytest.mark.parametrize(
    ("old", "new", "rules", "status"),
    [
        ("[[1],[],[2]]", "[[1.0],[],[2]]", {}, "match"),
        ("[[1,2],[3,4]]", "[[1,2],[3,9]]", {"ignore_paths": ["$.a[*][*]"]}, "match"),
        (
            "[0,1]",
            "[0e99999999999999999999,1.1]",
            {"tolerances": [{"path": "$..*", "absolute": 0.1}]},
            "match",
        ),
        ("[1,1e17]", "[1,100000000000000005]", {"tolerances": [{"path": "$..*", "absolute": 1}]}, "mismatch"),
        ("[1234567890123456.78]", "[1234567890123456.77]", {}, "mismatch"),
    ],
)
def test_arrays_of_numbers_at_their_edges(run, old, new, rules, status):
    assert run(f'{{"a":{old}}}', f'{{"a":{new}}}', **rules)["status"] == status


def test_a_repeated_key_is_not_lost_in_respelling_expected(run):
    old = ['{"b":1,"a":[{"y":1}]}', '{"b":2,"a":1}'] * 5
    new = ['{"a":[{"y":1}],"b":1}', '{"a":1,"b":2}'] * 5
    for at in (0, 5):
        bad = [*old[:at], '{"b":9,' + old[at][1:], *old[at + 1 :]]
        assert "repeated" in message(run(f"[{','.join(bad)}]", f"[{','.join(new)}]"))


def test_members_of_maps_are_reported_once(run):
    old = [{"shared": 0, f"own{n}": 0} for n in range(80)]
    report = run(old, [dict.fromkeys(record, 1) for record in old])
    assert report["findings_total"] == 160
    assert {group["pattern"] for group in report["statistics"]["patterns"]} == {"$[*].shared", "$[*].*"}


def test_large_values_side_by_side_are_each_opened(run):
    old = [{"n": [n], "text": "x" * 300_000} for n in range(2)] + [{"n": [0], "text": ""}] * 20
    new = [record | {"n": [7]} for record in old]
    assert run(old, new)["findings_total"] == 22


@pytest.mark.parametrize("wrap", [lambda x: {"a": "\0large", "b": x}, lambda x: ["\0large", x]])
def test_a_value_like_the_stand_in_for_a_large_child_is_itself(run, wrap):
    old, new = (wrap({"inner": ["x" * 300_000, last]}) for last in (1, 2))
    assert run(old, new)["findings_total"] == 1


def test_text_after_a_large_root_is_refused(run):
    old, new = (json.dumps({"a": {"b": ["x" * 300_000, last]}}, separators=(",", ":")) for last in (1, 1.0))
    assert "text follows" in message(run(old, new + "0"))


def test_the_first_findings_are_by_utf16_order_across_batches(run):
    old = {"\uffff": 1, "\U00010000": "a", "\ufffe": "a", **{f"k{n}": None for n in range(70)}}
    new = old | {"\uffff": 2, "\U00010000": "b", "\ufffe": "b"}
    for first in (old, old | {"\ufffd": {"x": 1}}):
        second = new | {"\ufffd": {"x": 2}} if "\ufffd" in first else new
        assert found(run(first, second, max_findings=1)) == [("/\U00010000", "value_mismatch")]


@pytest.mark.parametrize(
    "rules",
    [{"ignore_paths": [""]}, {"matchers": [{"path": "", "type": "array"}]}],
    ids=["ignored", "matcher"],
)
def test_a_rule_on_the_root_of_json_lines_holds_and_every_line_is_still_checked(run, rules):
    refusals = [(None, "invalid_rules")] if "ignore_paths" in rules else []
    assert found(run("1\n", "2\n3\n", LINES, **rules)) == refusals
    assert found(run("1\n", "1\n", LINES, matchers=[{"path": "", "type": "object"}])) == [
        ("", "matcher_mismatch")
    ]
    for bad in ("1,2", "1e999"):
        assert "line 2" in message(run("1\n", f"1\n{bad}\n", LINES, **rules))


def test_a_document_against_json_lines(run):
    assert found(run("[1, 2]", "1\n2\n", (".json", ".jsonl"))) == []
    assert (
        found(run("1\n2\n", "1\n2\n", ("", ".jsonl"))) == found(run("[1,\n2]", "[1,2]", ("", ".json"))) == []
    )
    deep = "[" * 128 + "]" * 128
    assert "128" in message(run(f"{deep}\n", f"[{deep}]", (".jsonl", ".json")))


def test_the_garbage_collector_runs_again_afterwards(run):
    run([1], [2])
    assert gc.isenabled()
