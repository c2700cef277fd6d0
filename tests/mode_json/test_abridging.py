"""Large documents, of which the records that both sides have are left out. The report must not show it."""

import json
import math
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from json_regress_json.compare import run as running
from json_regress_json.compare.fastpaths import abridging
from tests.mode_json.conftest import found, message, quick

COMPACT = {"separators": (",", ":")}


def records(count, first=0):
    return [
        {
            "id": n,
            "x": n / 7,
            "text": 'é},{"a' * (n % 3),
            "in": [{"id": 1}, {"id": n % 5 or math.nan}],
        }
        for n in range(first, first + count)
    ]


@pytest.fixture
def both_ways(run, monkeypatch):
    """Compare with small pieces, and without the shortcut. Gives the one report, and whether it was taken."""
    monkeypatch.setattr(abridging, "PIECE_BYTES", 600)
    results = []
    abridged = abridging.abridged
    monkeypatch.setattr(abridging, "abridged", lambda *given: results.append(abridged(*given)) or results[-1])

    def compare(expected, actual, **rules):
        results.clear()
        monkeypatch.setattr(running, "WORTH_ABRIDGING", math.inf)
        plain = run(expected, actual, **rules)
        monkeypatch.setattr(running, "WORTH_ABRIDGING", 0)
        assert run(expected, actual, **rules) == plain
        return plain, any(results)

    return compare


@pytest.mark.parametrize("style", [COMPACT, {}, {"indent": 1}, {"ensure_ascii": False}])
@pytest.mark.parametrize("rules", [{}, {"ignore_paths": ["/at"]}, {"ignore": ["*.text"], "absolute": 0.5}])
def test_changes_among_records_that_are_left_out_have_their_indices(both_ways, style, rules):
    expected = {"at": "now", "a": records(300), "b": [{"c": records(300)}]}
    actual = {"at": "much later", "a": records(300), "b": [{"c": records(300)}]}
    actual["a"][150]["x"] = -1
    del actual["b"][0]["c"][207]["in"]
    report, was_taken = both_ways(json.dumps(expected, **style), json.dumps(actual, **style), **rules)
    assert was_taken
    assert {"/a/150/x", "/b/0/c/207/in"} <= {path for path, _ in found(report)}


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ({"a": records(400)}, {"b": records(400)}),
        ({"a": records(400)}, {"a": [records(400)]}),
        (records(400), records(399, first=1)),
        (records(400), records(402)),
        ([records(200), records(200, 200)], [records(400), []]),
        ([records(400)], [json.dumps(records(400))]),
        (records(400), [*records(100), *records(2, 100)[::-1], *records(298, 102)]),
    ],
)
def test_the_same_records_in_another_place_differ(both_ways, expected, actual):
    assert both_ways(expected, actual)[0]["status"] == "mismatch"


@pytest.mark.parametrize(
    "fault",
    [b"1e999", b"1e-999", b"1" * 400, b"01", b'"\xff"', b'"\\ud800"', b"-NaN", b"[" * 127 + b"]" * 127],
)
def test_a_fault_in_a_record_that_both_have_is_refused(both_ways, fault):
    text = json.dumps(records(400)).encode().replace(b'"id": 201,', b'"id": %b,' % fault)
    assert "line 1, column" in message(both_ways(text, text)[0])


@pytest.mark.parametrize(("wrappers", "inner", "status"), [(6, 120, "match"), (7, 120, "error")])
@pytest.mark.parametrize("indent", [None, 0])
def test_what_lies_around_the_records_counts_towards_their_depth(both_ways, wrappers, inner, status, indent):
    text = json.dumps(records(400), indent=indent).replace('"id": 201,', f'"id": {"[" * inner}{"]" * inner},')
    text = "[" * wrappers + text + "]" * wrappers
    assert both_ways(text, text)[0]["status"] == status


@pytest.mark.parametrize(
    "rules",
    [
        {"ignore_paths": ["/200/x", "/20/none"]},
        {"ignore_paths": ["$[200].x"]},
        {"matchers": [{"path": "$[*].x", "type": "string"}]},
        {"arrays": [{"path": "$[*].in", "match": "key", "keys": ["id"]}]},
    ],
)
def test_rules_still_reach_equal_records(both_ways, rules):
    actual = records(400)
    actual[200]["x"] = actual[300]["x"] = 0
    assert both_ways(records(400), actual, **rules)[0]["status"] != "match"


SPLICES = ["", "0", ",", '"', "\\", "]", "[", "],[", '{"id":1},', '"id":1,', '],"b":[', "e400", " ", "NaN"]


@settings(quick(100), suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.sampled_from([[0], [1], [0, 1]]),
            st.integers(0, 199),
            st.integers(0, 30),
            st.sampled_from([0, 0, 1, 70]),
            st.sampled_from(SPLICES),
        ),
        max_size=3,
    )
)
def test_any_edit_gives_the_report_of_the_plain_walk(both_ways, edits):
    texts = [json.dumps({"a": records(200)}, **COMPACT)] * 2
    for sides, record, offset, length, splice in edits:
        for side in sides:
            at = texts[side].find(f'{{"id":{record},"x"') + offset
            texts[side] = texts[side][:at] + splice + texts[side][at + length :]
    report, was_taken = both_ways(*texts)
    assert edits or (was_taken and report["status"] == "match")


def test_forked_copies_share_the_checks_at_full_size(tmp_path):
    text = json.dumps([{"id": n, "text": "word " * 20} for n in range(42_000)])
    assert len(text) > running.WORTH_ABRIDGING
    paths = tmp_path / "expected.json", tmp_path / "actual.json"

    def output(expected, actual):
        paths[0].write_text(expected)
        paths[1].write_text(actual)
        command = [sys.executable, "-m", "json_regress", "compare", *paths, "--jobs", "3"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    assert "/41234/id  expected 41234  actual 7" in output(text, text.replace('"id": 41234,', '"id": 7,'))
    assert "invalid_input" in output(*[text.replace('"id": 41234,', '"id": 1e999,')] * 2)


@pytest.mark.parametrize(("encoding", "is_taken"), [("utf-8-sig", True), ("utf-16", False)])
def test_files_as_windows_saves_them_give_the_same_report(both_ways, encoding, is_taken):
    text = json.dumps(records(400), indent=1).replace("\n", "\r\n")
    changed = text.replace('"id": 201,', '"id": 7,')
    report, was_taken = both_ways(text.encode(encoding), changed.encode(encoding))
    assert (found(report), was_taken) == ([("/201/id", "value_mismatch")], is_taken)
