"""Each check of the contract on the smallest sample that shows it, and the report around them."""

import json

import pytest

from json_regress_sft import Failure, audit
from tests.sft_audit.helpers import EXAMPLES, X, document, found, sample, segments, spans

NO_ROLE, NO_SOURCE = "ROLE_PROVENANCE_MISSING", "SOURCE_PROVENANCE_MISSING"
ALL_ANSWER = spans((0, 4, "assistant"))


@pytest.mark.parametrize(
    ("changes", "status", "findings", "targets"),
    [
        ({}, "pass", [], 2),
        ({"labels": [X, X, X, 2]}, "pass", [], 1),
        ({"id": ""}, "fail", ["INVALID_SAMPLE_ID"], 2),
        ({"input_ids": [], "labels": [], "attention_mask": []}, "fail", ["EMPTY_SAMPLE"], None),
        ({"labels": [X, 9, 2]}, "fail", ["LENGTH_MISMATCH"], None),
        ({"attention_mask": [1, 1]}, "fail", ["LENGTH_MISMATCH"], None),
        ({"input_ids": [-1, 8, 9, 2]}, "fail", [("INVALID_TOKEN_ID", 0)], None),
        ({"input_ids": [0, 2**63 - 1, 9, 2]}, "pass", [], 2),
        (
            {"attention_mask": [1, 2, -1, 1]},
            "fail",
            [("INVALID_ATTENTION", 1), ("INVALID_ATTENTION", 2)],
            None,
        ),
        ({"labels": [X, X, 9, 3]}, "fail", [("LABEL_TOKEN_MISMATCH", 3)], None),
        ({"labels": [X, X, 2, X]}, "fail", ["LABELS_PRESHIFTED", ("LABEL_TOKEN_MISMATCH", 2)], None),
        ({"attention_mask": [1, 1, 1, 0]}, "fail", [("PADDING_SUPERVISED", 3)], 2),
        ({"spans": spans((0, 2, "user"), (2, 5, "assistant"))}, "fail", ["SPAN_OUT_OF_BOUNDS", NO_ROLE], 2),
        (
            {"spans": [*ALL_ANSWER, *spans((2, 2, "user"), (-1, 1, "user"))]},
            "fail",
            ["SPAN_OUT_OF_BOUNDS"] * 2,
            2,
        ),
        (
            {"spans": spans((0, 1, "user"), (1, 2, "User"), (2, 4, "assistant"))},
            "fail",
            [("UNKNOWN_ROLE", 1)],
            2,
        ),
        ({"spans": spans((0, 3, "user"), (2, 4, "assistant"))}, "fail", [("ROLE_OVERLAP", 2)], 2),
        ({"labels": [X, 8, 9, 2]}, "fail", [("ROLE_POLICY_VIOLATION", 1)], 3),
        ({"segments": segments((0, 4, ""))}, "fail", ["SEGMENT_INVALID", NO_SOURCE], 2),
        ({"segments": segments((0, 2, "a"), (1, 4, "b"))}, "fail", [("SOURCE_OVERLAP", 1)], 2),
        ({"segments": segments((0, 2, "a"), (2, 4, "b"))}, "fail", [("PACKING_CROSS_SOURCE_TARGET", 2)], 2),
        ({"original_supervised_tokens": 2}, "pass", [], 2),
        ({"original_supervised_tokens": 1}, "fail", ["INVALID_BASELINE"], 2),
        ({"original_supervised_tokens": -1}, "fail", ["INVALID_BASELINE"], 2),
        ({"original_supervised_tokens": 3}, "review", ["SUPERVISION_REDUCED"], 2),
        ({"labels": [X] * 4}, "review", ["NO_SUPERVISION"], 0),
        ({"labels": [7, X, X, 2], "spans": ALL_ANSWER}, "review", [("FIRST_TOKEN_NOT_PREDICTED", 0)], 1),
        (
            {"labels": [7, X, X, X], "spans": ALL_ANSWER},
            "review",
            ["NO_PREDICTION_TARGETS", ("FIRST_TOKEN_NOT_PREDICTED", 0)],
            0,
        ),
        ({"spans": spans((1, 4, "assistant"))}, "review", [NO_ROLE], 2),
        ({"spans": None, "segments": []}, "review", [NO_ROLE, NO_SOURCE], 2),
    ],
)
def test_one_sample(changes, status, findings, targets):
    report = audit(document(sample(**changes)))
    assert (report.status, found(report)) == (status, findings)
    assert bool(report) == (status == "pass")
    assert report.get("prediction_targets") == report["samples"][0].get("prediction_targets") == targets
    assert ("prediction targets: cannot be computed" in report.summary()) == (targets is None)


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (document(sample(labels=[1]), contract="masked-lm"), "UNSUPPORTED_CONTRACT"),
        (document(sample(labels=[X] * 4), roles=[]), "EMPTY_POLICY"),
        (document(sample(), roles=["assistant", "bot"]), "INVALID_POLICY_ROLE"),
        (document(sample(), roles=["all"]), "INVALID_POLICY_ROLE"),
        (document(), "EMPTY_DATASET"),
    ],
)
def test_the_whole_document(source, code):
    report = audit(source)
    first = report["findings"][0]
    assert (report.status, first["code"], first["sample_id"], "token_index" in first) == (
        "fail",
        code,
        "",
        False,
    )
    assert report["finding_counts"][code] == {"findings": 1, "samples": 0}
    assert ("prediction_targets" in report) == ("POLICY" in code)
    if code == "UNSUPPORTED_CONTRACT":
        assert (len(report["findings"]), report["samples"]) == (1, [])


def test_one_uncountable_sample_hides_the_total():
    report = audit(document(sample("a"), sample("b", labels=[X, 9, 2])))
    assert [row.get("prediction_targets") for row in report["samples"]] == [2, None]
    assert "prediction_targets" not in report
    assert "targets_by_role" not in report
    assert report["supervised_tokens"] == 4


def test_lists_are_bounded_and_counts_are_not():
    size = 3000
    rows = [{"input_ids": [5] * size, "labels": [X] + [6] * (size - 1)}] * 250
    report = audit(rows, roles="all", unpacked=True)
    assert (len(report["findings"]), report["findings_truncated"]) == (1000, True)
    assert (len(report["samples"]), report["samples_truncated"]) == (200, True)
    assert report["finding_counts"] == {
        "LABEL_TOKEN_MISMATCH": {"findings": 250 * (size - 1), "samples": 250}
    }
    assert report["error_count"] == 250 * (size - 1)
    assert [example["sample_id"] for example in report["examples"]["LABEL_TOKEN_MISMATCH"]] == [
        "row-1",
        "row-2",
        "row-3",
    ]
    assert report["length_histogram"] == [{"from": 2048, "to": 4095, "samples": 250}]
    assert audit(rows, roles="all", unpacked=True, max_findings=0).status == "fail"


def test_accepted_codes_are_counted_but_leave_the_status():
    source = document(sample(labels=[X] * 4, spans=[]))
    assert audit(source, accept=["NO_SUPERVISION"]).status == "review"
    report = audit(source, accept=["NO_SUPERVISION", NO_ROLE])
    assert (report.status, report["warning_count"], report["unknown_count"]) == ("pass", 1, 1)
    assert "accepted  NO_SUPERVISION" in report.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accept": ["PADDING_SUPERVISED"]}, "errors cannot be accepted"),
        ({"accept": ["NO_SUPERVISON"]}, "is not a code"),
        ({"roles": "assistant"}, "carries its own"),
        ({"contract": "causal-lm-shifted-v1"}, "carries its own"),
        ({"max_findings": -1}, "--max-findings"),
        ({"vocab_size": 0}, "--vocab-size"),
        ({"limits": "none"}, "--limits"),
        ({"chat_template": "a.jinja"}, "needs --tokenizer"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Failure, match=message):
        audit(document(sample()), **options)


def test_a_pass_names_the_checks_that_did_not_run():
    report = audit(document(sample()), vocab_size=10)
    assert report.status == "pass"
    assert "TOKEN_OUT_OF_VOCAB" not in report["checks_not_run"]
    headline, _, skipped = report.summary().splitlines()[:3]
    assert headline.endswith(f"no findings; {len(report['checks_not_run'])} checks not run")
    assert skipped.startswith("  not run: DOUBLE_BOS, ")
    assert skipped.endswith("(no --tokenizer was given)")
    assert found(audit(document(sample()), vocab_size=9)) == [("TOKEN_OUT_OF_VOCAB", 2)]


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("healthy.json", []),
        ("pretraining.json", []),
        ("role-leak.json", ["ROLE_POLICY_VIOLATION"]),
        ("supervised-padding.json", ["PADDING_SUPERVISED"]),
        ("packing-boundary.json", ["PACKING_CROSS_SOURCE_TARGET"]),
        ("missing-evidence.jsonl", [NO_ROLE, NO_SOURCE]),
        ("chats.jsonl", []),
        ("chats-pad-is-eos.jsonl", ["END_OF_TURN_NOT_SUPERVISED"]),
    ],
)
def test_examples(name, codes):
    tokenizer = EXAMPLES / "tokenizer" if name.startswith("chats") else None
    assert list(audit(EXAMPLES / name, tokenizer=tokenizer)["finding_counts"]) == codes


def test_the_first_release_report_is_still_made(request):
    """Later releases may add fields and reword, but not change what the first one reported."""

    def holds(old, new):
        if isinstance(old, dict):
            if "checks_not_run" in old:
                # A later release has more checks, so more of them may lack their evidence.
                known = [code for code in new["checks_not_run"] if code in old["checks_not_run"]]
                new = new | {"checks_not_run": known}
            return all(key in ("message", "assumptions") or holds(old[key], new[key]) for key in old)
        return len(old) == len(new) and all(map(holds, old, new)) if isinstance(old, list) else old == new

    frozen = request.path.parent / "frozen"
    report = audit(frozen / "rows.jsonl", duplicates=True, vocab_size=100)
    assert holds(json.loads((frozen / "report.json").read_text()), json.loads(report.to_json()))
