"""Both sets of limits, and the call for uploads."""

import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from json_regress_sft import Failure, audit, audit_jsonl, compare, input_limit_utf16
from json_regress_sft.auditing import engine
from tests.sft_audit.helpers import X, found, lines, sample, save, segments, spans

UPLOAD = {"limits": "interactive", "roles": "all", "unpacked": True}
POLICY = '["assistant"]'


def row(size=2, **more):
    return {"input_ids": [1] * size, "labels": [X] + [1] * (size - 1), **more}


@pytest.mark.parametrize("suffix", [None, ".jsonl", ".parquet"])
@pytest.mark.parametrize(("size", "count"), [(2, 200), (10_000, 10)])
def test_budgets_hold_across_shards(size, count, suffix, tmp_path):
    def run(rows):
        halves = (rows[:5], rows[5:])
        shards = suffix and [save(tmp_path / f"{n}{suffix}", half, 50) for n, half in enumerate(halves)]
        return audit(shards or iter(rows), **UPLOAD)

    assert run([row(size)] * count).status == "pass"
    report = run([row(size)] * count + [row()] * 5)
    assert [(f["code"], f["sample_id"]) for f in report["findings"]] == [("RESOURCE_LIMIT", "")]
    assert (report.status, report["sample_count"], report["samples"]) == ("fail", count + 1, [])
    assert "prediction_targets" not in report


def test_the_reader_stops_just_past_the_budget():
    result = audit_jsonl(lines([row()] * 201) + "never read", POLICY)
    assert found(result["report"]) == ["RESOURCE_LIMIT"]
    assert (result["document"]["samples"], result["report"]["supervised_tokens"]) == ([], 201)


def test_a_parquet_block_that_unpacks_to_too_much_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "_MAX_UNTRUSTED_VALUES", 10)
    assert found(audit(save(tmp_path / "data.parquet", [row(11)]), **UPLOAD)) == ["RESOURCE_LIMIT"]


@pytest.mark.parametrize(
    ("within", "past"),
    [
        (row(10_000), row(10_001)),
        (row(spans=spans((0, 1, "user")) * 10_000), row(spans=spans((0, 1, "user")) * 10_001)),
        (row(segments=segments((0, 1, "a")) * 10_000), row(segments=segments((0, 1, "a")) * 10_001)),
        (
            row(101, spans=spans((1, 101, "user")) * 1000),
            row(100, spans=spans((0, 100, "user")) * 1000, segments=segments((0, 1, "a"))),
        ),
    ],
    ids=["tokens", "spans", "segments", "summed"],
)
def test_limits_of_one_sample(within, past):
    assert "RESOURCE_LIMIT" not in audit([within], **UPLOAD)["finding_counts"]
    assert "RESOURCE_LIMIT" not in audit([past])["finding_counts"]
    report = audit([row(), past], **UPLOAD)
    assert [(f["code"], f["sample_id"]) for f in report["findings"]] == [("RESOURCE_LIMIT", "row-2")]
    assert "prediction_targets" not in report
    with pytest.raises(Failure, match="RESOURCE_LIMIT"):
        compare([row()], [past], **UPLOAD)


def test_the_default_limit_on_a_sample():
    values = np.zeros((16 << 20) + 1, np.int8)
    column = pa.ListArray.from_arrays([0, len(values)], values)
    assert found(audit(pa.table({"input_ids": column, "labels": column}))) == ["RESOURCE_LIMIT"]


def test_text_is_measured_in_utf16_units(tmp_path):
    assert input_limit_utf16() == 1_048_576
    start = json.dumps(sample(note="😀é"), ensure_ascii=False)
    text = start + " " * (input_limit_utf16() - len(start) - 1)
    path = tmp_path / "data.jsonl"
    path.write_bytes(text.encode())
    assert audit_jsonl(text, POLICY)["report"]["status"] == audit(path, limits="interactive").status == "pass"
    assert audit_jsonl(text + " ", POLICY) == {
        "ok": False,
        "error": "the text: the input exceeds the limit of 1,048,576 UTF-16 code units",
    }
    (tmp_path / "more.jsonl").write_text("\n")
    with pytest.raises(Failure, match=r"more\.jsonl: .*UTF-16"):
        audit([path, tmp_path / "more.jsonl"], limits="interactive")


def test_an_upload_comes_back_normalised():
    packed = {"tokens": [5, 6, 7, 8], "completion_mask": [1, 1, 1, 1], "seq_lengths": [2, 2]}
    result = audit_jsonl("\ufeff" + lines([sample()]) + "\n" + lines([row(), packed]), POLICY)
    absent = {"spans": [], "original_supervised_tokens": None}
    assert result["document"] == {
        "contract": "causal-lm-unshifted-v1",
        "allowed_roles": ["assistant"],
        "samples": [
            sample(original_supervised_tokens=None),
            row(id="row-3", attention_mask=[1, 1], segments=[], **absent),
            {
                "id": "row-4",
                "input_ids": [5, 6, 7, 8],
                "labels": [X, 6, X, 8],
                "attention_mask": [1] * 4,
                "segments": segments((0, 2, "source-1"), (2, 4, "source-2")),
                **absent,
            },
        ],
    }
    assert audit(result["document"])["findings"] == result["report"]["findings"]


@pytest.mark.parametrize(
    ("text", "policy", "message"),
    [
        ("{", POLICY, "line 1"),
        ('\n"\ud800"', POLICY, "line 2"),
        ("", "assistant", "policy"),
        ("", "[1]", "policy"),
    ],
)
def test_a_bad_upload_is_an_answer_and_not_an_exception(text, policy, message):
    result = audit_jsonl(text, policy)
    assert (result.keys(), result["ok"]) == ({"ok", "error"}, False)
    assert message in result["error"]


def test_memory_does_not_grow_with_tokens_that_are_all_findings(split):
    split(20_000)
    ids = np.arange(5000)

    def peak(count):
        tracemalloc.start()
        report = audit(
            {"input_ids": ids, "labels": ids + ids % 2 * 9, "attention_mask": ids % 2 * 7}
            for _ in range(count)
        )
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        # Each zero in the mask but the first also hides text.
        assert report["error_count"] == count * (7500 + 2499)
        return most

    assert peak(60) < 1.2 * peak(12)
