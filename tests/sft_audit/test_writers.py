"""Rows as different writers lay them out, in tables, documents and lines."""

import pyarrow as pa
import pytest

from json_regress_sft import Failure, audit, compare
from json_regress_sft.data import document as documents
from tests.sft_audit.helpers import X, document, found, lines, sample, save, table

BARE = {"input_ids": [7, 8], "labels": [X, 8]}
NO_EVIDENCE = {"roles": "all", "unpacked": True}


@pytest.mark.parametrize(
    "rows",
    [
        [{"tokens": [7, 8], "labels": [X, 8], "note": "passed over"}],
        [BARE | {"tokens": ["a", "b"]}],
        [{"input_ids": [7, 8], "completion_mask": [False, True]}],
        [{"input_ids": [7, 8], "completion_mask": [0, 1]}, BARE],
        [BARE | {"seq_lengths": []}, BARE | {"seq_lengths": []}],
    ],
)
@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_a_table_reads_as_its_rows_do(rows, suffix, tmp_path):
    reports = [audit(source, **NO_EVIDENCE) for source in (rows, save(tmp_path / f"data{suffix}", rows))]
    assert (found(reports[1]), reports[1]["samples"]) == (found(reports[0]), reports[0]["samples"])


def test_the_values_under_a_null_list_are_not_read():
    masks = pa.ListArray.from_arrays([0, 2, 4], [0, 0, 1, 1], mask=pa.array([True, False]))
    assert audit(table([BARE] * 2).append_column("attention_mask", masks), **NO_EVIDENCE).status == "pass"


def test_offsets_that_run_backwards_are_refused(tmp_path):
    path = save(
        tmp_path / "data.arrow", [{"input_ids": [7] * size, "labels": [7] * size} for size in (3, 4, 2)]
    )
    offsets = [b"".join(n.to_bytes(4, "little") for n in order) for order in ((0, 3, 7, 9), (0, 7, 3, 9))]
    path.write_bytes(path.read_bytes().replace(*offsets))
    with pytest.raises(Failure, match="damaged"):
        audit(path)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (table([{"input_ids": [7]}]), r"no labels .*\(columns found: input_ids\)"),
        (table([BARE]).append_column("labels", [[[X, X]]]), "appears twice"),
        (table([{"input_ids": [7], "completion_mask": [1.0]}]), "not an integer type"),
        (table([BARE | {"spans": [{"start": 0, "end": 2, "role": 2}]}]), "role is not text"),
        (
            table([BARE | {"spans": [{"start": 0, "end": 1, "role": role} for role in ("user", None)]}]),
            "role is not text",
        ),
        (table([BARE] * 4 + [BARE | {"input_ids": [7, None]}]), "row 5"),
    ],
)
def test_a_table_that_cannot_be_audited_says_why(rows, cause, split):
    split(1)
    with pytest.raises(Failure, match=cause):
        audit(rows)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"samples"', '"samples": [], "samples"', "repeated"),
        ('"contract"', '"size": 1e999, "contract"', "too large"),
    ],
)
def test_a_document_is_checked_outside_its_samples_too(old, new, cause, tmp_path):
    path = save(tmp_path / "data.json", document(sample()))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(Failure, match=cause):
        audit(path)


def test_a_document_past_the_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_DOCUMENT_BYTES", 10)
    with pytest.raises(Failure, match="a document may have"):
        audit(save(tmp_path / "data.json", document(sample())))


def test_a_null_id_in_a_document_is_refused(tmp_path):
    with pytest.raises(Failure, match="sample 1: there is no id"):
        audit(save(tmp_path / "data.json", document(sample(None))))


def test_blank_lines_count_in_ids_and_messages_across_batches(tmp_path, split):
    path = tmp_path / "data.jsonl"
    path.write_text("\n" + lines([BARE]) + "\n" + lines([BARE]))
    assert [row["id"] for row in audit(path)["samples"]] == ["row-2", "row-4"]
    split(1)
    path.write_text(lines([BARE] * 3) + "{7")
    with pytest.raises(Failure, match="line 4,"):
        audit(path)


def test_lists_stay_within_their_bounds_across_batches_and_pieces(tmp_path, split):
    split(100, 3000)
    report = audit(save(tmp_path / "data.jsonl", [BARE] * 300), max_findings=150)
    assert (len(report["samples"]), len(report["findings"])) == (200, 150)
    split(100)
    assert len(audit([BARE] * 300)["samples"]) == 200


def test_a_comparison_counts_its_first_sample():
    report = compare([sample("row-1")], [sample(None, labels=[X, 8, 9, 2])])
    assert report["new_finding_counts"] == {"ROLE_POLICY_VIOLATION": {"findings": 1, "samples": 1}}
    assert (report["samples"][0]["after_supervised"], report["samples_truncated"]) == (3, False)
    assert report["ids_generated"]


def test_shifted_labels_that_are_wrong_are_not_called_preshifted():
    row = {"input_ids": [5, 6, 7, 8], "labels": [7, 8, X, X]}
    report = audit([row], contract="causal-lm-shifted-v1", **NO_EVIDENCE)
    assert list(report["finding_counts"]) == ["LABEL_TOKEN_MISMATCH"]


def test_rows_that_are_not_one_to_a_line_say_so(tmp_path):
    (tmp_path / "data.jsonl").write_text(f"[\n{lines([BARE])}]")
    with pytest.raises(Failure, match="a whole value on each line"):
        audit(tmp_path / "data.jsonl")
