"""The columns that trainers leave, with no tokenizer."""

import pytest

from json_regress_sft import Failure, audit
from tests.sft_audit.helpers import X, found, segments, spans

IDS = [5, 6, 7, 8, 9]
MASKED = [X, 6, 7, X, 9]
CROSSING = [X, 6, 7, 8, 9]
SHIFTED = "causal-lm-shifted-v1"
NO_SOURCE = "SOURCE_PROVENANCE_MISSING"
COLUMNS = [
    {"position_ids": [0, 1, 2, 0, 1]},
    {"seq_idx": [4, 4, 4, 5, 5]},
    {"cu_seq_lens_q": [0, 3, 3, 5, 5, 5]},
    {"attention_mask": [1, 1, 1, 2, 2], "position_ids": [0, 1, 2, 0, 1]},
    {"position_ids": [0, 1, 2, 0, 1], "seq_idx": [0, 0, 0, 1, 1], "cu_seq_lens_q": [0, 3, 5]},
]


def run(*rows, **options):
    return audit([{"input_ids": IDS} | row for row in rows], **{"roles": "all"} | options)


@pytest.mark.parametrize("columns", COLUMNS)
def test_boundaries_after_the_collator(columns):
    assert found(run({"labels": MASKED} | columns)) == []
    assert found(run({"labels": CROSSING} | columns)) == [("PACKING_CROSS_SOURCE_TARGET", 3)]
    assert found(run({"labels": [X, 6, 7, X, X]} | columns)) == [("SOURCE_NOT_SUPERVISED", 3)]


def test_lengths_before_the_collator():
    report = run({"labels": IDS, "seq_lengths": [3, 0, 2]})
    assert (report.status, report["supervised_tokens"], report["prediction_targets"]) == ("pass", 3, 3)
    assert "mask the first label of each source" in report.summary()


@pytest.mark.parametrize(
    "columns",
    [
        {"position_ids": [0, 1, 2, 0, 1, 0, 0, 0]},
        {"position_ids": [0, 1, 2, 0, 1, 0, 1, 2], "cu_seq_lens_q": [0, 3, 5, 8, 8]},
        {
            "position_ids": [0, 1, 2, 0, 1, 0, 0, 0],
            "cu_seq_lens_q": [0, 3, 5],
            "seq_idx": [0, 0, 0, 1, 1, 1, 1, 1],
        },
        {"position_ids": [0, 1, 2, 0, 1, 0, 0, 0], "attention_mask": [1, 1, 1, 2, 2, 0, 0, 0]},
        {"seq_lengths": [3, 2], "attention_mask": [1] * 5 + [0] * 3},
    ],
)
def test_padding_is_no_source(columns):
    assert found(run({"input_ids": [*IDS, 0, 0, 0], "labels": [*MASKED, X, X, X]} | columns)) == []


def test_a_masked_last_source_is_not_padding_because_it_starts_as_it_ends():
    row = {"input_ids": [5, 6, 1, 7, 1], "labels": [X, 6, X, X, X], "seq_lengths": [2, 3]}
    assert found(run(row)) == [("SOURCE_NOT_SUPERVISED", 2)]


def test_left_padding_does_not_start_a_second_source():
    row = {"labels": [X, X, 7, 8, 9], "attention_mask": [0, 0, 1, 1, 1], "position_ids": [1, 1, 0, 1, 2]}
    assert found(run(row | {"input_ids": [0, 0, 7, 8, 9]})) == []
    assert found(run(row)) == [("ATTENTION_HIDES_TEXT", 0), ("ATTENTION_HIDES_TEXT", 1)]


@pytest.mark.parametrize(
    "columns",
    [
        {"position_ids": [0, 1, 2, 0, 1], "seq_idx": [0, 0, 1, 1, 1]},
        {"position_ids": [0, 1, 2, 3, 4], "cu_seq_lens_q": [0, 3, 5]},
        {"position_ids": [0, 1, 2]},
        {"cu_seq_lens_q": [3, 5]},
        {"cu_seq_lens_q": [0, 4, 3, 5]},
        {"cu_seq_lens_q": [0, 3, 6]},
        {"cu_seq_lens_q": []},
        {"seq_lengths": [3, 1]},
        {"seq_lengths": [3, 3]},
        {"seq_lengths": [6, -1]},
        {"seq_lengths": [2**63 - 1, 2**63 - 1, 7]},
    ],
)
def test_boundaries_that_do_not_hold(columns):
    healthy = {"labels": MASKED, "seq_lengths": [3, 2]}
    assert found(run(healthy, {"labels": MASKED} | columns, healthy, unpacked=True)) == [
        "SEGMENT_INVALID",
        NO_SOURCE,
    ]


def test_a_numbered_mask_needs_a_reason_to_be_believed():
    row = {"labels": MASKED, "attention_mask": [1, 1, 1, 2, 2]}
    invalid = [("INVALID_ATTENTION", 3), ("INVALID_ATTENTION", 4)]
    assert found(run(row, unpacked=True)) == invalid
    assert found(run(row | {"position_ids": [0, 1, 2, 3, 4]})) == invalid
    assert found(run(row, {"labels": MASKED, "attention_mask": [1] * 5}, mask_segments=True)) == []
    assert found(run(row | {"position_ids": [0, 1, 2, 3, 4]}, mask_segments=True)) == [
        "SEGMENT_INVALID",
        NO_SOURCE,
    ]
    for mask in ([1, 1, 1, 3, 3], [2, 2, 2, 3, 3], [1, 2, 2, 1, 1], [1, 2, 2, 0, 1]):
        assert (
            "INVALID_ATTENTION" in run(row | {"attention_mask": mask}, mask_segments=True)["finding_counts"]
        )


def test_declared_segments_win():
    row = {
        "labels": CROSSING,
        "position_ids": [0, 1, 2, 0, 1],
        "seq_idx": [0],
        "segments": segments((0, 5, "a")),
    }
    assert found(run(row)) == []


def test_labels_from_masks():
    rows = [
        {"assistant_masks": [0, 0, 1, 1, 1]},
        {"completion_mask": [False, False, False, True, True]},
        {"assistant_masks": [0, 1, 1, 1, 0], "completion_mask": [0, 0, 0, 1, 1]},
        {"assistant_masks": [0, 0, 0, 0, 1], "labels": CROSSING},
    ]
    assert found(run(*rows, unpacked=True)) == ["LOSS_MASK_UNDECLARED"] * 2
    report = run(*rows, unpacked=True, accept="LOSS_MASK_UNDECLARED")
    assert (report.status, [row["prediction_targets"] for row in report["samples"]]) == ("pass", [3, 2, 1, 4])
    assert report["layout"]["labels"] == {"assistant_masks": 2, "completion_mask": 2, "labels": 1}
    assert found(run({"assistant_masks": [0, 1]})) == ["LENGTH_MISMATCH"]


def test_roles_all_needs_no_spans_and_roles_text_supplies_none():
    assert found(run({"labels": MASKED})) == [NO_SOURCE]
    assert found(run({"labels": MASKED}, roles="text", unpacked=True)) == ["ROLE_PROVENANCE_MISSING"]
    assert (
        found(run({"labels": MASKED, "spans": spans((0, 5, "text"))}, roles="user, text", unpacked=True))
        == []
    )


def test_the_shifted_contract():
    def shifted(labels, **more):
        report = run({"labels": labels} | more, contract=SHIFTED, unpacked=True)
        return found(report), report["supervised_tokens"], report.get("prediction_targets")

    assert shifted([X, 7, 8, 9, X]) == ([], 3, 3)
    assert shifted([6, 7, 8, 9, 1234]) == ([], 5, 5)
    assert shifted([X, X, X, X, 1234]) == ([], 1, 1)
    assert shifted([X, 6, X, X, X]) == ([("LABEL_TOKEN_MISMATCH", 2)], 1, None)
    assert shifted([X, 7, 1234, X, X], attention_mask=[1, 1, 1, 0, 0]) == ([], 2, 2)
    assert shifted([X, 7, 8, X, X], attention_mask=[1, 1, 1, 0, 0]) == ([("PADDING_SUPERVISED", 3)], 2, 2)
    assert shifted([6, 7, 8, 9, X], position_ids=[0, 1, 2, 0, 1])[0] == [("PACKING_CROSS_SOURCE_TARGET", 3)]
    rows = ({"labels": [6, X, X, X, 5]}, {"assistant_masks": [0, 1, 0, 0, 1]}, {"labels": [X, X, X, 9, X]})
    report = run(*rows, contract=SHIFTED, unpacked=True)
    assert (report.status, [row["prediction_targets"] for row in report["samples"]]) == ("pass", [2, 2, 1])


def test_duplicates_are_unpadded_sources(split):
    split(1)
    rows = [
        {"input_ids": [8, 9], "labels": [X, 9]},
        {"input_ids": [0, 8, 9, 0], "labels": [X, X, 9, X], "attention_mask": [0, 1, 1, 0]},
        {"labels": MASKED, "seq_lengths": [3, 2]},
        {"labels": MASKED},
    ]
    assert found(run(*rows, unpacked=True)) == []
    report = run(*rows, unpacked=True, duplicates=True)
    assert [(f["sample_id"], f.get("token_index")) for f in report["findings"]] == [
        ("row-2", None),
        ("row-3", 3),
    ]


def test_overlap_with_an_evaluation_set():
    rows = [{"labels": MASKED, "seq_lengths": [3, 2]}, {"labels": MASKED}, {"labels": MASKED}]
    report = run(*rows, unpacked=True, overlap=[{"input_ids": [5, 6]}, {"input_ids": [5, 6, 7]}])
    assert (report.status, found(report)) == ("review", [("EVAL_OVERLAP", 0)])
    for evaluation, message in (
        ([], "no tokens"),
        ([{"input_ids": IDS, "labels": [1]}], "LENGTH_MISMATCH in row-1"),
    ):
        with pytest.raises(Failure, match=message):
            run(*rows, overlap=evaluation)


def test_the_last_shifted_label_belongs_to_the_last_source():
    packed = {"position_ids": [0, 1, 2, 0, 1]}
    assert found(run({"labels": [6, X, X, X, 1]} | packed, contract=SHIFTED)) == []
    report = run({"labels": [X, X, X, 9, 1]} | packed, contract=SHIFTED)
    assert (found(report), report["targets_by_role"]) == ([("SOURCE_NOT_SUPERVISED", 0)], {"unknown": 2})


def test_only_the_last_shifted_label_goes_unchecked():
    rows = [
        {"labels": [X, X, X, 1234, X]},
        {"labels": [X, X, 1234, X, 1], "attention_mask": [1, 1, 1, 0, 0]},
        {"input_ids": [], "labels": []},
        {"labels": [1]},
    ]
    wrong = [("LABEL_TOKEN_MISMATCH", 4), ("LABEL_TOKEN_MISMATCH", 3), ("PADDING_SUPERVISED", 3)]
    assert found(run(*rows, contract=SHIFTED, unpacked=True)) == [*wrong, "EMPTY_SAMPLE", "LENGTH_MISMATCH"]


def test_one_token_at_the_end_is_padding_unless_it_is_listed():
    row = {"labels": [X, 6, 7, 8, X]}
    report = run(
        row | {"seq_lengths": [4]}, row | {"position_ids": [0, 1, 2, 3, 0]}, row | {"seq_lengths": [4, 1]}
    )
    assert [(f["sample_id"], f["code"]) for f in report["findings"]] == [("row-3", "SOURCE_NOT_SUPERVISED")]
    assert report["layout"]["attention"] == {"assumed": 3, "padded_by_boundaries": 2}


def test_the_layout_counts_the_rows_that_were_read_each_way():
    declared = {"segments": segments((0, 5, "a")), "spans": spans((0, 5, "text")), "id": "a"}
    rows = [{}, COLUMNS[0], COLUMNS[0] | declared, {"seq_lengths": [5]}]
    layout = run(*({"labels": MASKED} | row for row in rows))["layout"]
    assert layout["sources"] == {"declared": 1, "none": 1, "position_ids": 1, "seq_lengths": 1}
    assert (layout["roles"], layout["ids"]) == ({"declared": 1, "none": 3}, {"given": 1, "generated": 3})
    assert layout["role_coverage"] == 0.25


def test_totals_that_index_a_whole_batch_are_passed_over():
    row = {"labels": MASKED, "position_ids": [0, 1, 2, 0, 1]}
    assert found(run(row | {"cu_seq_lens_q": [0, 3, 5, 7, 10, 10]})) == []
    for totals in ([0, 3, 10], [0, 3, 5, 9]):
        assert found(run(row | {"cu_seq_lens_q": totals})) == ["SEGMENT_INVALID", NO_SOURCE]
    assert found(run({"labels": MASKED, "cu_seq_lens_q": [0, 3, 5, 10]})) == ["SEGMENT_INVALID", NO_SOURCE]


@pytest.mark.parametrize("pads", [0, 1, 3])
def test_torchtune_packs(pads):
    """Its padding is a last length, through which the positions count on. No collator masks a label."""
    row = {
        "tokens": [1, 7, 2, 1, 8, 9, 2] + [0] * pads,
        "labels": [X, 7, 2, X, X, 9, 2] + [X] * pads,
        "input_pos": [0, 1, 2, *range(4 + pads)],
        "seq_lens": [3, 4, pads] if pads else [3, 4],
    }
    report = audit([row], roles="all")
    assert (report.status, report["layout"]["sources"]) == ("pass", {"input_pos": 1, "seq_lens": 1})
    assert found(audit([row | {"seq_lens": [4, 3 + pads]}], roles="all"))[0] == "SEGMENT_INVALID"
    row["labels"][3] = 1
    for absent in ("input_pos", "seq_lens"):
        assert found(audit([row | {absent: None}], roles="all")) == [("PACKING_CROSS_SOURCE_TARGET", 3)]
