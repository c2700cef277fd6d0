import json
import os
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from json_regress import jsontext
from json_regress.jsontext import reading, scanning
from json_regress.plugin import Failure, Source

SOURCE = Source.from_path("actual", "a.json")
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "a.json").write_bytes(data)
        return Source.from_path("actual", tmp_path / "a.json")

    return save


def failure(call, *arguments):
    with pytest.raises(Failure) as caught:
        call(*arguments)
    return caught.value


def all_records(source, size=1 << 20):
    found = []
    for batch in jsontext.read_lines(source, size):
        jsontext.check_lines(batch, source)
        found += zip(*batch.records(), strict=True)
    return found


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_utf8(saved, encoding):
    text = '{"é": "\U0001f600"}'
    assert jsontext.read_json(saved(text.encode(encoding))) == text.encode()
    assert jsontext.parse_strict(text.encode(encoding), SOURCE) == {"é": "\U0001f600"}


@pytest.mark.parametrize(
    ("text", "code", "line", "column", "cause"),
    [
        (b"", "invalid_json", 1, 1, "empty"),
        (b"1 2", "invalid_json", 1, 3, "text follows"),
        (b"{}\n{}", "invalid_json", 2, 1, ".jsonl"),
        ('["é",\r\n "é", NaN]'.encode(), "invalid_json", 2, 7, "NaN"),
        (b"[-Infinity]", "invalid_json", 1, 3, "Infinity"),
        (b'{"a": 1 // one\n}', "invalid_json", 1, 9, "comments"),
        (b"{'a': 1}", "invalid_json", 1, 2, "double quotes"),
        (b"[None]", "invalid_json", 1, 2, "null"),
        (b"[1,]", "invalid_json", 1, 4, "trailing comma"),
        (b'["a\tb"]', "invalid_json", 1, 4, "control character"),
        (b'{"a": [1', "invalid_json", 1, 9, "ends before"),
        (b'["caf\xe9"]', "invalid_json", 1, 6, "UTF-8"),
        (b'["\\ud83d\\ude00\\\\ud800", "\\ud800"]', "invalid_json", 1, 26, "surrogate"),
        (b"```json\n1\n```", "invalid_json", 1, 1, "Markdown"),
        (b'"\\ud83dx\\ude00 and more"', "invalid_json", 1, 2, "surrogate"),
        (b"version https://git-lfs", "invalid_json", 1, 1, "git lfs pull"),
        (b'["1e999, ", "\\"",\n -1E+999]', "invalid_input", 2, 2, "too large"),
        (b"[0.0e-999, 1e-999]", "invalid_input", 1, 12, "too small"),
        (b"2" + b"0" * 209 + b"e99", "invalid_input", 1, 1, "too large"),
        (b"0." + b"0" * 230 + b"1e-99", "invalid_input", 1, 1, "too small"),
        (b'{"a":' * 128 + b"[]" + b"}" * 128, "invalid_input", 1, 641, "128"),
        (b"[" * 200, "invalid_input", 1, 129, "128"),
        (b"[" * 5000, "invalid_input", 1, 129, "128"),
        (b'[{"a": {"a": 1}, "b": "a",\n "\\u0061": 2}]', "invalid_input", 2, 2, '"a" is repeated'),
        (b'{"a": [%b0], "a": 1}' % (b"0," * 500), "invalid_input", 1, 1012, '"a" is repeated'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_located_and_explained(text, code, line, column, cause):
    error = failure(jsontext.parse_strict, text, SOURCE)
    assert (error.code, error.location) == (code, {"side": "actual", "line": line, "column": column})
    assert cause in error.message


def test_numbers_lose_nothing():
    text = b"[1.10, 0.10000000000000001, 123456789012345678901, 1.7e308, 5e-324, 0e99999999999999999999]"
    values = jsontext.parse_strict(text, SOURCE)
    assert values == [
        1.1,
        Decimal("0.10000000000000001"),
        123456789012345678901,
        1.7e308,
        5e-324,
        0,
    ]
    assert list(map(type, values)) == [float, Decimal, int, float, float, float]


def test_a_count_of_members_settles_nothing_unless_it_is_all_of_them():
    text = b'{"a": "x:y", "a": 1}'
    assert jsontext.count_members(text) == 2
    assert "repeated" in failure(lambda: jsontext.check_unique_keys(text, SOURCE, members=1)).message


NUMBERS = ["0", "-1.5", "1e308", "1e309", "1E-0400", "5e-324", "0e999", "1" * 310, "1" * 250]
STRINGS = ["a", "b", "\\u0061", "é", "[{,", ":}]", '\\"', "\\\\", "1e999,", " " * 3000]
STRING_TEXTS = st.lists(st.sampled_from(STRINGS), max_size=2).map(lambda parts: f'"{"".join(parts)}"')
JSON_TEXTS = st.recursive(
    st.sampled_from([*NUMBERS, "null", "true"]) | STRING_TEXTS,
    lambda inner: (
        st.lists(inner, max_size=4).map(lambda items: "[" + ",".join(items) + "]")
        | st.lists(st.tuples(STRING_TEXTS, inner).map(" :".join), max_size=4).map(
            lambda members: "{" + ",\n ".join(members) + "}"
        )
    ),
)


@settings(max_examples=400)
@given(text=JSON_TEXTS.map(str.encode), chunk_bytes=st.sampled_from([1, 9, 1000]))
def test_the_scanners_agree_with_a_parser(monkeypatch, text, chunk_bytes):
    def inspect(node):
        """(depth, members, whether a key repeats, whether a number is out of range)"""
        if isinstance(node, Decimal):
            return 0, 0, False, abs(float(node)) == float("inf") or (node != 0 and float(node) == 0)
        if not isinstance(node, list | tuple):
            return 0, 0, False, False
        keys = [key for key, _ in node] if isinstance(node, tuple) else []
        children = [value for _, value in node] if keys else node
        depths, members, repeats, faults = zip((0, 0, False, False), *map(inspect, children), strict=True)
        return (
            1 + max(depths),
            len(keys) + sum(members),
            len(set(keys)) < len(keys) or any(repeats),
            any(faults),
        )

    def refuses(check, text):
        try:
            check(text, SOURCE)
        except Failure:
            return True
        return False

    monkeypatch.setattr(scanning, "_CHUNK_BYTES", chunk_bytes)
    node = json.loads(text, object_pairs_hook=tuple, parse_int=Decimal, parse_float=Decimal)
    depth, members, repeats, out_of_range = inspect(node)
    assert (jsontext.nesting(text), jsontext.count_members(text)) == (depth, members)
    assert refuses(jsontext.check_json, text) == out_of_range
    assert out_of_range or refuses(jsontext.check_unique_keys, text) == repeats


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_lines_keep_their_physical_numbers(saved, encoding, ending):
    text = ending.join(['"é\u2028"', "", " \t", "[1, 2]", "3", "", ""])
    for size in (1, 7, 1000):
        assert all_records(saved(text.encode(encoding)), size) == [
            (1, '"é\u2028"'.encode()),
            (4, b"[1, 2]"),
            (5, b"3"),
        ]


@pytest.mark.parametrize(
    ("data", "line"),
    [(b"", 1), (b"\n \n", 1), (b"1\n\n[\n]", 3), (b'1\n"\xff"', 2), (b"1\n\f\n", 2), (b"1\n2 3", 2)],
)
def test_a_bad_line_is_located(saved, data, line):
    for size in (1, 1000):
        error = failure(all_records, saved(data), size)
        assert (error.code, error.location["line"]) == ("invalid_json", line)


def test_an_indented_document_is_told_from_json_lines(saved):
    assert "name an indented document .json" in failure(all_records, saved(b"[\n  1\n]")).message


def test_cut_utf16_is_refused(saved):
    source = saved("[1]\n[2]".encode("utf-16")[:-1])
    assert failure(jsontext.read_json, source).code == failure(all_records, source).code == "invalid_json"


def test_size_limits(saved, monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE_BYTES", 10)
    monkeypatch.setattr(reading, "MAX_DOCUMENT_BYTES", 20)
    assert len(all_records(saved(b"1\n1234567890\n1234567890"), 4)) == 3
    for end in (b"", b"\n2\n", b"2345678\n"):
        assert failure(all_records, saved(b"1\n12345678901" + end), 4).location["line"] == 2
    assert failure(jsontext.read_json, saved(b"1" * 21)).code == "invalid_input"


def test_a_file_that_shrinks_is_an_error(saved):
    source = saved(b"1\n" * 100_000)
    batches = jsontext.read_lines(source, 100)
    next(batches)
    os.truncate(source.path, 50_000)
    assert failure(list, batches).code == "io_error"


def test_marks_inside_a_string_that_spans_chunks_are_not_counted(monkeypatch):
    monkeypatch.setattr(scanning, "_CHUNK_BYTES", 4)
    assert jsontext.nesting(b'["aaaa,[[[[[[,[[[[,bbbb"]') == 1


def test_json_lines_with_half_a_surrogate_pair_in_utf16_are_refused(saved):
    source = saved('"a"\n"\udc80"\n'.encode("utf-16", "surrogatepass"))
    with pytest.raises(Failure, match="not valid utf-16"):
        list(jsontext.read_lines(source))
