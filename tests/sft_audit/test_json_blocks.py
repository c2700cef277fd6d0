"""Lines that are read a column at a time give what they give one by one, without simdjson."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from json_regress_sft import audit_jsonl
from json_regress_sft.data import json_lines, json_rows

ROW = '{"input_ids": [7, 8], "labels": [-100, 8], "attention_mask": [1, 1]}'
DAMAGE = ["[", "]", "[]", "[1]", ",", "1", "1,", " ", "\n", '"', ".0", "true", "null", "{", "}", "],[", ""]


def outcome(text, max_block_bytes=150):
    """The document and the report, or the error. Only the usual way has simdjson."""
    with mock.patch.object(json_lines, "_BLOCK_BYTES", max_block_bytes):
        usual = audit_jsonl(text, '["all"]', "default")
    with mock.patch.object(json_rows, "simdjson", None):
        assert usual == audit_jsonl(text, '["all"]', "default")
    return usual


@st.composite
def texts(draw):
    columns = draw(
        st.permutations([draw(st.sampled_from(["input_ids", "tokens"])), "labels", "attention_mask"])
    )
    separators = draw(st.sampled_from([(", ", ": "), (",", ":"), (" , ", " : ")]))
    values = st.sampled_from([1, 1, 1, 1, 0, 11, -100, 2**31 - 1, 2**31, -(2**31) - 1])
    extras = [{}, {"id": 3}, {"seq_idx": [0]}, {}, {}, {"a": 1}, {"a": "[1]"}, {"other": [1]}, {"spans": []}]
    usual = draw(st.sampled_from(extras))
    lines = []
    for length in draw(st.lists(st.integers(0, 3), min_size=1, max_size=6)):
        row = {name: draw(st.lists(values, min_size=length, max_size=length)) for name in columns}
        if draw(st.booleans()):
            row["attention_mask"] = [1] * length
        lines.append(json.dumps(row | draw(st.sampled_from([usual] * 4 + extras[:3])), separators=separators))
    text = "\n".join(lines)
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.sampled_from(DAMAGE)) + text[at + draw(st.integers(0, 1)) :]
    return text


@settings(max_examples=200, deadline=None)
@given(texts(), st.sampled_from([1, 150, 1000]))
def test_any_lines(text, max_block_bytes):
    outcome(text, max_block_bytes)


@pytest.mark.parametrize(
    "damaged",
    [
        ROW.replace("[7, 8]", "[7,\n8]"),
        ROW.replace("[7, 8]", "[7, [8]"),
        ROW.replace("[7, 8]", "[[7, 8]]"),
        ROW.replace("[7, 8]", "[7, 8,]"),
        ROW.replace("[7, 8]", '[7, "]') + "\n" + ROW.replace("[7, 8]", '[", 8]'),
        ROW.replace("[1, 1]", "[1, 1, ]"),
        ROW.replace("[1, 1]", "[1 1]"),
        ROW + " " + ROW,
    ],
)
def test_a_bad_line_among_good_ones(damaged):
    assert "line 2" in outcome(f"{ROW}\n{damaged}\n{ROW}\n", 1000)["error"]


def test_a_list_belongs_to_its_own_key():
    swapped = '{"labels": [-100, 9], "input_ids": [7, 9], "attention_mask": [1, 1]}'
    inner = '{"meta": {"attention_mask": [1, 1]}, "input_ids": [7, 8], "labels": [-100, 8]}'
    for other in (swapped, inner):
        report = outcome(f"{ROW}\n{other}\n", 1000)["report"]
        assert report["finding_counts"].keys() == {"SOURCE_PROVENANCE_MISSING"}


def test_regular_lines_are_not_decoded_one_by_one():
    pytest.importorskip("simdjson")
    with mock.patch.object(json_rows.RowDecoder, "decode", side_effect=AssertionError):
        assert len(audit_jsonl(f"{ROW}\n" * 3, '["all"]')["document"]["samples"]) == 3
