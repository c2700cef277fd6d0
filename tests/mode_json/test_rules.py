"""Paths, precedence, and each rule but `unordered`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.mode_json.conftest import found, message, quick

KEYS = ["", "*", "0", "00", "-", "a/b", "~", "é", "it's", 'say "hi"', "a.b"]


def document(n):
    return {"keys": dict.fromkeys(KEYS, n), "list": [n, {"id": n}], "id": n}


@pytest.mark.parametrize(
    ("path", "selected"),
    [
        ("/keys/", ["/keys/"]),
        ("/keys/*", ["/keys/*"]),
        ("/keys/0", ["/keys/0"]),
        ("/keys/a~1b", ["/keys/a~1b"]),
        ("/keys/~0", ["/keys/~0"]),
        ("/list/0", ["/list/0"]),
        ("/list/00", []),
        ("/list/-", []),
        ("/nothing/here", []),
        ("$.list[0]", ["/list/0"]),
        ("$.list['0']", []),
        ("$.keys[0]", []),
        ("$.keys.é", ["/keys/é"]),
        ("$.keys['it\\'s']", ["/keys/it's"]),
        ("$.keys['say \"hi\"']", ['/keys/say "hi"']),
        ('$["keys"] [ "\\u00e9" ]', ["/keys/é"]),
        ("$.keys['*']", ["/keys/*"]),
        ("$.list.*", ["/list/0", "/list/1/id"]),
        ("$..id", ["/id", "/list/1/id"]),
        ("$.list..id", ["/list/1/id"]),
        ("$..[0]", ["/list/0"]),
        ("$.*.*.id", ["/list/1/id"]),
    ],
)
def test_what_a_path_selects(run, path, selected):
    everything, rest = (
        set(found(run(document(0), document(1), ignore_paths=paths))) for paths in ([], [path])
    )
    assert sorted(path for path, _ in everything - rest) == selected


@pytest.mark.parametrize(
    ("path", "position"),
    [
        ("a", 1),
        ("/a~2", 3),
        ("/a~", 3),
        ("$a", 2),
        ("$.", 2),
        ("$..", 2),
        ("$...a", 2),
        ("$.a ", 4),
        ("$.1a", 2),
        ("$.first-name", 8),
        ("$.a[-1]", 4),
        ("$[01]", 2),
        ("$[0:2]", 2),
        ("$[0,1]", 2),
        ("$[?@.a]", 2),
        ("$.['a']", 2),
        ("$['a", 2),
        ("$['\\q']", 3),
        ("$['\\\"']", 3),
    ],
)
def test_a_bad_path_is_refused_with_its_position(run, path, position):
    report = run("not even", "JSON", ignore_paths=["", path])
    assert report["first_difference"]["code"] == "invalid_rules"
    assert f"position {position}:" in message(report)


PIECES = ["$", ".", "..", "[", "]", "*", "'", '"', "\\", "a", "0", "/", "~", " ", "\\u", "d800", "\n"]


@quick(200)
@given(start=st.sampled_from("$/"), rest=st.lists(st.sampled_from(PIECES), max_size=6))
def test_any_path_is_understood_or_refused(run, start, rest):
    path = start + "".join(rest)
    report = run({"z": 1}, [], ignore_paths=[path])
    assert found(report)[:1] in ([("", "type_mismatch")], [(None, "invalid_rules")]) or path == "$"


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"tolerances": [{"path": "$.a"}, {"path": "$['a']", "absolute": 1}]}, "twice"),
        ({"allow_extra": ["/a", "/a"]}, "twice"),
        ({"arrays": [{"path": "", "match": "aligned"}] * 2}, "twice"),
        ({"matchers": [{"path": "", "type": "null"}] * 2}, "twice"),
        ({"tolerances": [{"absolute": 1}]}, "path"),
        ({"tolerances": [{"path": "", "absolute": -1}]}, "absolute"),
        ({"arrays": [{"path": "", "match": "key"}]}, "keys"),
        ({"arrays": [{"path": "", "match": "key", "keys": ["a", "a"]}]}, "twice"),
        ({"arrays": [{"path": "", "match": "unordered", "keys": ["a"]}]}, "keys"),
        ({"matchers": [{"path": "", "type": "string", "pattern": "ab("}]}, "position 3"),
        ({"matchers": [{"path": "", "type": "array", "pattern": "a"}]}, "pattern"),
        ({"matchers": [{"path": "", "type": "uuid"}]}, "type"),
    ],
)
def test_bad_rules(run, rules, words):
    report = run("1", "1", ignore_paths=["", ""], **rules)
    assert report["first_difference"]["code"] == "invalid_rules"
    assert words in message(report)


def test_the_most_specific_rule_wins(run):
    def passes(*tolerances):
        rules = [{"path": path, "absolute": absolute} for path, absolute in tolerances]
        return run({"a": {"b": 1}}, {"a": {"b": 2}}, tolerances=rules)["status"] == "match"

    assert passes(("/a/b", 1), ("$.a.b", 0)) and not passes(("/a/b", 0), ("$.a.b", 1))
    assert passes(("$.a.b", 1), ("$..b", 0)) and not passes(("$.a.b", 0), ("$..b", 1))
    assert passes(("$.a.*", 1), ("$..b", 1.0))


@pytest.mark.parametrize(
    ("field", "settings", "same", "different"),
    [
        ("tolerances", [{"absolute": 1}, {"absolute": 2}], ("1", "1.0"), ("1", "1.5")),
        ("arrays", [{"match": "aligned"}, {"match": "unordered"}], ("[1]", "[1.0]"), ("[1,2]", "[2,1]")),
        ("matchers", [{"type": "string"}, {"type": "number"}], ("1", "1.0"), ("1", "2")),
    ],
)
def test_a_tie_is_an_error_only_where_it_decides(run, field, settings, same, different):
    rules = {field: [{"path": "$.a.*", **settings[0]}, {"path": "$..b", **settings[1]}]}
    assert found(run(*(f'{{"a":{{"b":{text}}}}}' for text in same), **rules)) == []
    assert found(run(*(f'{{"a":{{"b":{text}}}}}' for text in different), **rules)) == [
        ("/a/b", "invalid_rules")
    ]


def test_ignoring_shifts_no_element(run):
    assert found(run([1, 2, 3], [1, 3], ignore_paths=["/1"])) == [("/2", "missing")]


def test_allow_extra_is_for_that_object_alone(run):
    report = run(
        {"a": {}, "b": 1, "list": []}, {"a": {"x": 1}, "c": 1, "list": [1]}, allow_extra=["", "/list"]
    )
    assert found(report) == [("/a/x", "unexpected"), ("/b", "missing"), ("/list/0", "unexpected")]


@pytest.mark.parametrize(
    ("expected", "actual", "code"),
    [
        ({"t": "abc"}, {"t": "xy"}, None),
        ({"t": None}, {"t": "xy"}, None),
        ({}, {}, None),
        ({"t": "abc"}, {"t": "xy1"}, "matcher_mismatch"),
        ({"t": "abc"}, {"t": "xy\n"}, "matcher_mismatch"),
        ({"t": "abc"}, {"t": 5}, "matcher_mismatch"),
        ({"t": "1"}, {"t": "1"}, "matcher_mismatch"),
        ('{"\\u0074": 1}', '{"\\u0074": 1}', "matcher_mismatch"),
        ({"t": "abc"}, {}, "missing"),
        ({}, {"t": "abc"}, "unexpected"),
    ],
)
def test_matchers(run, expected, actual, code):
    report = run(expected, actual, matchers=[{"path": "$..t", "type": "string", "pattern": "[a-z]+"}])
    assert found(report) == ([("/t", code)] if code else [])


def test_inside_a_matcher_only_matchers_count(run):
    matchers = [
        {"path": "/meta", "type": "object"},
        {"path": "$.meta.run.id", "type": "number", "pattern": "[0-9]+"},
    ]
    old = {"meta": {"run": {"id": 1, "host": "a"}, "x": 1}}
    assert found(run(old, {"meta": {"run": {"id": 2}, "y": 1}}, matchers=matchers)) == []
    assert found(run(old, {"meta": {"run": {"id": 2.5}}}, matchers=matchers)) == [
        ("/meta/run/id", "matcher_mismatch")
    ]
    assert found(run(old, {"meta": {}}, matchers=matchers)) == [("/meta/run/id", "missing")]


BY_ID = [{"path": "", "match": "key", "keys": ["id"]}]


def test_keyed_findings_name_both_paths(run):
    old = [{"id": 1, "v": 1}, {"id": True}, {"id": "gone"}]
    new = [{"id": "new"}, {"id": True, "w": 1}, {"id": "1"}, {"id": 1.0, "v": 2}]
    assert [
        (finding["code"], finding["location"]) for finding in run(old, new, arrays=BY_ID)["findings"]
    ] == [
        ("unexpected", {"path": "/0", "actual_path": "/0"}),
        ("value_mismatch", {"path": "/0/v", "actual_path": "/3/v"}),
        ("unexpected", {"path": "/1/w", "actual_path": "/1/w"}),
        ("missing", {"path": "/2"}),
        ("unexpected", {"path": "/2", "actual_path": "/2"}),
    ]


@pytest.mark.parametrize("second", [{"id": 1.0}, {"other": 2}, 7])
def test_a_repeated_or_absent_key_is_an_error_even_in_equal_files(run, second):
    bad = [{"id": 1}, second]
    assert run([], bad, arrays=BY_ID)["first_difference"]["location"] == {"side": "actual", "path": "/1"}
    assert found(run(bad, bad, arrays=BY_ID)) == [("/1", "invalid_input")]


ALIGNED = [{"path": "", "match": "aligned"}]


@pytest.mark.parametrize(
    ("expected", "actual", "findings"),
    [
        ("abcdef", "abXcdef", [("/2", "unexpected")]),
        ("abcdef", "bcdefX", [("/0", "missing"), ("/5", "unexpected")]),
        ("abcdef", "abXdf", [("/2", "value_mismatch"), ("/4", "missing")]),
        ("aaaba", "aabba", [("/2", "value_mismatch")]),
        ("", "a", [("/0", "unexpected")]),
    ],
)
def test_aligned(run, expected, actual, findings):
    assert found(run(list(expected), list(actual), arrays=ALIGNED)) == findings


def test_aligned_sees_through_inner_rules(run):
    old = [{"at": n, "v": float(n)} for n in range(50)]
    new = [{"at": -1, "v": n + 0.01} for n in range(50) if n != 7]
    report = run(
        old, new, arrays=ALIGNED, ignore_paths=["$..at"], tolerances=[{"path": "$..v", "absolute": 0.1}]
    )
    assert found(report) == [("/7", "missing")]


def test_a_changed_record_beside_a_removed_one_keeps_its_partner(run):
    old = [{"id": n, "name": f"n{n}", "v": 0} for n in range(4)]
    new = [old[0], old[2] | {"v": 1}, old[3]]
    assert found(run(old, new, arrays=ALIGNED)) == [("/1", "missing"), ("/2/v", "value_mismatch")]


def test_aligning_stays_useful_past_its_work_limit(run):
    old = list(range(6000))
    new = [-n if n % 3 == 0 else n for n in old[2:]]
    assert run(old, new, arrays=ALIGNED)["findings_total"] == 2 + 1999


def test_ignored_values_appear_nowhere(cli, tmp_path):
    def user(name):
        return {"id": name, "auth": {"SECRET-key": "SECRET"}, "pins": [1, "SECRET"]}

    sides = {
        "e.json": {"users": [user("a"), user("b")], "big": [user("x")] * 200, "one": user("c")},
        "a.json": {"users": [user("b") | {"pins": "none"}, user("z")], "one": 1},
    }
    for name, value in sides.items():
        (tmp_path / name).write_text(json.dumps(value))
    rules = [
        'ignore_paths=["$..auth", "$..pins[1]"]',
        'arrays=[{"path":"/users","match":"key","keys":["id"]}]',
    ]
    outputs = ["--report", "r.json", "--html", "r.html", "--junit", "r.xml"]
    result = cli("compare", *sides, "--rule", rules[0], "--rule", rules[1], *outputs)
    assert result.code == 1
    for text in [result.out, *((tmp_path / name).read_text() for name in outputs[1::2])]:
        assert "ignored" in text and "SECRET" not in text


def test_a_repaired_value_is_redacted_by_its_own_path_too(run):
    old, new = [{"id": 1}, {"id": 2, "pin": "x"}], [{"id": 2, "pin": "SECRET"}, {"id": 1}]
    report = run(old, new, arrays=BY_ID, ignore_paths=["/0/pin"])
    assert report["first_difference"]["details"]["actual"] == {"present": True, "value": "<ignored>"}


@pytest.mark.parametrize("match", ["unordered", "aligned", "key"])
@pytest.mark.parametrize("path", ["/0/t", "/0"])
def test_a_left_over_element_is_redacted_by_every_index(run, match, path):
    old = [{"id": 1, "t": "SECRET"}, {"id": 2}]
    new = [{"id": 1}, {"id": 2}, {"id": 4}, {"id": 3, "t": "SECRET"}]
    arrays = BY_ID if match == "key" else [{"path": "", "match": match}]
    report = run(old, new, arrays=arrays, ignore_paths=[path])
    assert ("/3", "unexpected") in found(report)
    assert "SECRET" not in str(report)


@pytest.mark.parametrize("arrays", [BY_ID, [{"path": "", "match": "unordered"}]])
def test_an_ignored_index_excuses_one_record_not_two(run, arrays):
    old, rules = [{"id": 1}, {"id": 2}], {"arrays": arrays, "ignore_paths": ["/1"]}
    for added in ({"id": 3}, {"id": 2}, "no record"):
        assert [code for _, code in found(run(old, [{"id": 2}, added, {"id": 1}], **rules))] == ["unexpected"]
        assert found(run(old, [{"id": 1}, added], **rules)) == []


def test_errors_quote_nothing_that_is_ignored(run):
    text = '{"auth": {"SECRET": 1, "SECRET": 2}, "a": 1, "a": 2}'
    assert "SECRET" not in message(run("{}", text, ignore_paths=["/auth"]))
