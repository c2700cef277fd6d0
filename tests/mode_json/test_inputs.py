"""Bad text is never a match, wherever it lies; large and streamed inputs give what small ones do."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import json_regress
from json_regress_json.compare import raw as raw_texts
from tests.mode_json import reference, strategies
from tests.mode_json.conftest import found, message, quick

LINES = (".jsonl", ".jsonl")
FAULTS = {
    "overflow": (b"1e999", "invalid_input"),
    "underflow": (b"1e-999", "invalid_input"),
    "long integer": (b"9" * 400, "invalid_input"),
    "huge integer": (b"9" * 5000, "invalid_input"),
    "deep": (b"[" * 127 + b"]" * 127, "invalid_input"),
    "very deep": (b"[" * 9000 + b"]" * 9000, "invalid_input"),
    "not UTF-8": (b'"\xff"', "invalid_json"),
    "nan": (b"nan", "invalid_json"),
}
PLACES = {
    "plain": {},
    "ignored": {"ignore_paths": ["$..v"]},
    "root ignored": {"ignore_paths": [""]},
    "matcher": {"matchers": [{"path": "$[*]", "type": "object"}]},
    "root matcher": {"matchers": [{"path": "", "type": "array"}]},
    "extra": {"allow_extra": ["$[*]"]},
    "tolerance": {"tolerances": [{"path": "$..v", "relative": 2}]},
    "unordered": {"arrays": [{"path": "", "match": "unordered"}], "ignore_paths": ["$..v"]},
    "aligned": {"arrays": [{"path": "", "match": "aligned"}], "ignore_paths": ["$..v"]},
    "key": {"arrays": [{"path": "", "match": "key", "keys": ["id"]}], "ignore_paths": ["$..v"]},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_under_every_rule(run, fault, place):
    value, code = FAULTS[fault]
    bad = b'[{"id":1,\n"v":%b}]' % value
    for good in (b'[{"id":1,"v":0}]', b'[{"id":1,"v":""}]', b'[{"id":1}]', b"[]", b"7"):
        for texts, side in [((good, bad), "actual"), ((bad, good), "expected"), ((bad, bad), "expected")]:
            first = run(*texts, **PLACES[place])["first_difference"]
            assert (first["code"], first["location"]["side"], first["location"]["line"]) == (code, side, 2)


@pytest.mark.parametrize("place", ["plain", "root ignored", "root matcher"])
@pytest.mark.parametrize("text", ["", " \n", "[1] x", "[1],[2]", "[1", "[1,]", "\f[1]", "{}{}", "1 1"])
def test_bad_syntax_at_the_root(run, text, place):
    for good in ("[2]", "{}", "1", text):
        assert run(good, text, **PLACES[place])["first_difference"]["code"] == "invalid_json"
        assert run(text, good, **PLACES[place])["first_difference"]["code"] == "invalid_json"


def test_the_depth_limit_is_128(run):
    for suffixes in [(".json", ".json"), LINES]:
        assert run("[" * 128 + "1" + "]" * 128, "[" * 128 + "2" + "]" * 128, suffixes)["status"] == "mismatch"
        assert run("[[1]]", "[" * 128 + "]" * 128, suffixes)["status"] == "mismatch"
        assert run("[[1]]", "[" * 129 + "]" * 129, suffixes)["status"] == "error"


@pytest.mark.parametrize("place", ["plain", "extra", "unordered", "aligned", "key"])
@pytest.mark.parametrize(
    "repeat", ['"a":2,"a":1', '"a":1,"a":2', '"a":2, "\\u0061":1', '"a":1,"a":1,"\\u003a":0']
)
def test_a_repeated_key_hides_nothing(run, place, repeat):
    others = [f'{{"id":{n},"a":1}}' for n in range(10)]
    good = "[" + ",".join([*others, '{"id":10,"a":1}']) + "]"
    bad = "[" + ",".join([*(f'{{"a":1,"id":{n}}}' for n in range(10)), f'{{"id":10,{repeat}}}']) + "]"
    for texts, side in [((good, bad), "actual"), ((bad, good), "expected")]:
        report = run(*texts, **PLACES[place])
        assert "repeated" in message(report)
        assert report["first_difference"]["location"]["side"] == side


@quick(200)
@given(document=strategies.documents(), style=strategies.styles, data=st.data())
def test_damaged_files_give_the_right_verdict_or_a_clear_error(run, document, style, data):
    def strictly(text):
        def unique(pairs):
            return {}[0] if len(dict(pairs)) < len(pairs) else pairs

        json.loads(text.decode(), object_pairs_hook=unique, parse_constant={}.__getitem__)

    good = strategies.spell([document], style).encode()
    damaged = bytearray(good)
    for _ in range(data.draw(st.integers(1, 2))):
        at, removed = data.draw(st.integers(0, len(damaged))), data.draw(st.integers(0, 1))
        damaged[at : at + removed] = data.draw(st.lists(st.sampled_from(b'[]{}",:\\ 019.-a\xff'), max_size=1))
    texts = data.draw(st.permutations([good, bytes(damaged)]))
    report = run(*texts)
    try:
        strictly(damaged)
    except (ValueError, KeyError):
        assert report["first_difference"]["code"] in ("invalid_json", "invalid_input")
    else:
        if report["status"] == "error":
            assert "double" in message(report) or "surrogate" in message(report)
        else:
            assert found(report) == reference.compare(*texts, {})


def records(count):
    return [{"id": n, "name": f'"user" {n}]', "at": {"x": n / 7, "y": [n, None]}} for n in range(count)]


@pytest.mark.parametrize("style", [{}, {"indent": 2}, {"sort_keys": True}])
def test_large_documents_agree_with_the_reference(run, style):
    def wrapped(items, version):
        return {
            "z": version,
            "pages": [[], {"tail": "}", "items": items, "n": version}, version],
            "a": [version],
        }

    old, new = records(4500), records(4499)
    for record in new[::97]:
        record["at"]["y"][0] = "changed"
    texts = json.dumps(wrapped(old, 1), separators=(",", ":")), json.dumps(wrapped(new, 2), **style)
    wanted = reference.compare(*texts, {})
    assert found(run(*texts)) == wanted
    assert found(run(*texts, max_findings=5)) == wanted[:5]


@pytest.mark.parametrize(
    ("template", "status"),
    [
        ('{"a":[X],"b":[X],"c":2}', "mismatch"),
        ('{"a":{"b":[X]},"c":"\\u0000large"}', "mismatch"),
        ('{"a":{"b":1,"b":[X]},"c":1}', "error"),
        ('{"a":{"b":[X],"b":[X]},"c":1}', "error"),
        ('{"a":{"b":[X]},"c":2,"c":1}', "error"),
        ('{"a":{"b":[X]},"c":1,}', "error"),
        ('{"a":{"b":[X}],"c":1}', "error"),
        ('{"a":{"b":[X]},"c":1}]', "error"),
        ('{"c":1,"a":{"b":[X]}}', "match"),
    ],
)
def test_the_wrappers_of_a_large_value_are_read_as_strictly(run, template, status):
    payload = ",".join(['"' + "x" * 999 + '"'] * 300)
    assert (
        run('{"a":{"b":[X]},"c":1}'.replace("X", payload), template.replace("X", payload))["status"] == status
    )


def test_a_wrapped_payload_is_not_scanned_once_for_each_wrapper(run, monkeypatch):
    scanned = []

    def counting(decode):
        return lambda text: scanned.append(len(text)) or decode(text)

    for name in ("open_object", "open_array"):
        monkeypatch.setattr(raw_texts, name, counting(getattr(raw_texts, name)))
    sides = ['{"a":0,"b":[0,' * 50 + json.dumps(["x" * 999] * 300 + [n]) + "]}" * 50 for n in (1, 2)]
    assert found(run(*sides)) == [("/b/1" * 50 + "/300", "value_mismatch")]
    assert sum(scanned) < 10 * sum(map(len, sides))


def test_a_map_with_many_keys(run):
    old = [
        {f"k{n}": {"v": n} for n in range(start, start + 80)} | {"common": 0} for start in range(0, 500, 50)
    ]
    new = [dict(reversed(record.items())) | {"k55": {"v": -1}, "common": 1} for record in old]
    del new[0]["k3"]
    rules = {"ignore_paths": ["/1/k55", '$[4]["k55"]'], "tolerances": [{"path": "/0/k55/v", "absolute": 1}]}
    assert found(run(old, new, **rules)) == reference.compare(json.dumps(old), json.dumps(new), rules)
    assert found(run(old[0], old[0] | {"k7": {}})) == [("/k7/v", "missing")]


def test_lines_are_located_on_the_side_of_the_path(run):
    report = run('\n{"a":1}\n\n{"a":2}\n', '{"a":1,"b":1}\r\n{"a":3}\r\n \r\n5', LINES)
    assert [finding["location"] for finding in report["findings"]] == [
        {"path": "/0/b", "line": 1},
        {"path": "/1/a", "line": 4},
        {"path": "/2", "line": 4},
    ]


@pytest.mark.parametrize("bad", ["1,2", "[1", "1e999", '{"a":1,"a":2}', "1 2"])
def test_a_bad_line_is_named(run, bad):
    assert run('0\n{"a":1}\n', f"0\n\n{bad}\n", LINES)["first_difference"]["location"]["line"] == 3
    assert run(f"0\n\n{bad}\n", '0\n{"a":1}\n', LINES)["first_difference"]["location"]["line"] == 3


@pytest.mark.parametrize("fault", ["overflow", "not UTF-8", "nan"])
def test_a_fault_in_a_stream_is_found_where_it_is_equal_or_ignored(run, fault):
    value, code = FAULTS[fault]
    good, bad = b'1\n{"v":0}', b'1\n{"v":%b}' % value
    for texts in [(bad, bad), (bad, good), (good, bad)]:
        assert found(run(*texts, LINES, ignore_paths=["$..v"])) == [(None, code)]


def test_a_record_without_its_key_is_named_by_line(run):
    report = run('{"id":1}', '{"id":1}\n\n{}', LINES, arrays=[{"path": "", "match": "key", "keys": ["id"]}])
    assert report["first_difference"]["location"] == {"side": "actual", "path": "/1", "line": 3}


def test_lines_against_an_array(run):
    assert found(run("1\n2\n", [1, 3], (".jsonl", ".json"))) == [("/1", "value_mismatch")]
    assert found(run("1\n", "[1, 1e999]", (".jsonl", ".json"), ignore_paths=["/1"])) == [
        (None, "invalid_input")
    ]
    assert json_regress.compare((1, 2), [1.0, 2]).status == "match"


def test_a_pipe_is_read_like_the_other_side(cli, tmp_path):
    (tmp_path / "e.jsonl").write_text("1\n2\n")
    assert cli("compare", "e.jsonl", "-", stdin="1\n2.0\n").code == 0


def test_long_streams_give_one_report_however_they_are_split(cli, tmp_path):
    old, new = records(40_000), records(39_998)
    for record in new[::1000]:
        record["id"] = -1.5
    (tmp_path / "e.jsonl").write_text("".join(json.dumps(record) + "\n" for record in old))
    (tmp_path / "a.jsonl").write_text(
        "\n\n".join(json.dumps(record, separators=(",", ":")) for record in new)
    )
    arguments = ["compare", "e.jsonl", "a.jsonl", "--format", "json", "--rule", 'ignore_paths=["/30000/id"]']
    one, two = (cli(*arguments, "--jobs", jobs) for jobs in (1, 2))
    assert one.out == two.out
    changed = [f"/{n}/id" for n in range(0, 40_000, 1000) if n != 30_000]
    assert [path for path, _ in found(one.json)] == sorted([*changed, "/39998", "/39999"])
    assert all(
        each["location"]["line"] == int(each["location"]["path"].split("/")[1]) + 1
        for each in one.json["findings"]
    )
