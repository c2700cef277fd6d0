"""The `sft` commands, their pages, and comparisons of two datasets."""

import json
import re
import signal
import subprocess
import sys

import pytest

from json_regress_sft import Failure, audit, compare
from tests.conftest import COMMAND
from tests.sft_audit.helpers import EXAMPLES, X, document, lines, sample, save, segments, spans

LEAK = [X, 8, 9, 2]


@pytest.mark.parametrize(
    ("name", "code", "word"),
    [("healthy.json", 0, "PASS"), ("role-leak.json", 1, "FAIL"), ("missing-evidence.jsonl", 3, "REVIEW")],
)
def test_exit_codes_and_outputs(name, code, word, cli, tmp_path):
    run = cli("sft", "audit", EXAMPLES / name, "--report", "report.json")
    report = audit(EXAMPLES / name)
    assert (run.code, run.out.split()[0]) == (code, word)
    assert run.out.startswith(report.summary())
    assert (tmp_path / "report.json").read_text() == report.to_json()
    assert json.loads(report.to_json()) == {"ok": True, "report": report.to_dict()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.jsonl"], "absent.jsonl"),
        (["cut.jsonl"], "cut.jsonl: line 2"),
        (["cut.jsonl", "--unpacked", "--unpacked"], "more than once"),
        (["cut.jsonl", "--html", "cut.jsonl"], "already exists"),
        (["cut.jsonl", "--jobs", "0"], "--jobs"),
        ([EXAMPLES / "healthy.json", "--roles", "assistant"], "carries its own"),
    ],
)
def test_errors_have_their_own_envelope_and_no_report(arguments, message, cli, tmp_path):
    (tmp_path / "cut.jsonl").write_text(lines([sample()] * 2)[:-9])
    run = cli("sft", "audit", *arguments, "--format", "json", "--report", "report.json")
    assert (run.code, run.json.keys(), run.json["ok"]) == (2, {"ok", "error"}, False)
    assert message in run.json["error"]
    assert not (tmp_path / "report.json").exists()


def test_every_option_reaches_the_audit(cli, tmp_path):
    rows = [{"input_ids": [5, 6, 7, 8], "labels": [6, X, 8, X], "attention_mask": [1, 1, 2, 2]}] * 2
    evaluation = save(tmp_path / "eval.jsonl", [{"input_ids": [5, 6]}])
    options = {"roles": "all", "contract": "causal-lm-shifted-v1", "vocab_size": 8, "overlap": evaluation}
    options |= {"accept": "EVAL_OVERLAP", "limits": "interactive", "max_findings": 2, "jobs": 2}
    words = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    run = cli(
        "sft", "audit", "-", *words, "--mask-segments", "--duplicates", "--format", "json", stdin=lines(rows)
    )
    assert (
        run.out
        == audit(
            save(tmp_path / "data.jsonl", rows), mask_segments=True, duplicates=True, **options
        ).to_json()
    )
    assert list(run.json["report"]["finding_counts"]) == [
        "DUPLICATE_SAMPLE",
        "EVAL_OVERLAP",
        "SOURCE_PROVENANCE_MISSING",
        "TOKEN_OUT_OF_VOCAB",
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_an_interrupt_is_no_pass(tmp_path):
    command = [*COMMAND, "sft", "audit", "-", "--format", "json", "--report", "report.json"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        # More than a pipe holds, so that the command is reading when this returns.
        process.stdin.write(lines([sample(None)] * 10_000).encode())
        process.send_signal(signal.SIGTERM)
        out, _ = process.communicate()
    assert (process.returncode, json.loads(out)["ok"]) == (2, False)
    assert not (tmp_path / "report.json").exists()


def test_the_next_command_shows_the_sample(cli):
    run = cli(
        "sft", "audit", "chats-pad-is-eos.jsonl", "--tokenizer", "tokenizer", "--unpacked", cwd=EXAMPLES
    )
    shown = cli(*run.out.splitlines()[-1].removeprefix("look closer: json-regress ").split(), cwd=EXAMPLES)
    assert shown.code == 0
    assert re.search(
        r'25 +1 +masked +assistant +source-1 +"<\|im_end\|>" +END_OF_TURN_NOT_SUPERVISED', shown.out
    )
    assert "\x1b" not in shown.out


def test_show_gives_each_tokens_state(cli, tmp_path):
    odd = {
        "input_ids": [1, 2, 3, 4, 0],
        "labels": [1, X, 3, 9, X],
        "attention_mask": [1, 1, 1, 1, 0],
        "spans": spans((0, 2, "user"), (1, 3, "assistant")),
        "segments": segments((0, 3, "chat")),
    }
    save(tmp_path / "data.jsonl", [sample(), odd])
    tokens = cli("sft", "show", "data.jsonl", "row-2", "--format", "json").json["sample"]["tokens"]
    assert [(token["label"], token["role"], token["source"]) for token in tokens] == [
        ("dropped", "user", "chat"),
        ("masked", "several", "chat"),
        ("target", "assistant", "chat"),
        ("wrong", None, None),
        ("padding", "padding", None),
    ]
    run = cli("sft", "show", "data.jsonl", "row-1")
    assert run.code == 2
    assert "no sample has the id 'row-1'; the first is 'a'" in run.out


def viewer_of(page):
    return json.loads(re.search(r'<script type="application/json">(.*?)</script>', page)[1])["samples"]


def test_hostile_text_stays_text(cli, tmp_path):
    name = "</script><b>\n::error::\x1b[31m##vso[x]"
    save(tmp_path / "data.jsonl", [sample(name, labels=LEAK, segments=segments((0, 4, name)))])
    save(tmp_path / "old.jsonl", [sample("old")])
    for arguments in (
        ["audit", "data.jsonl", "--html", "a.html"],
        ["show", "data.jsonl", name],
        ["compare", "old.jsonl", "data.jsonl"],
    ):
        out = cli("sft", *arguments).out
        assert "</script><b>\\n::error::" in out
        assert not re.search(r"\x1b|^\s*::|##vso", out, re.MULTILINE)
    assert "</script><b>" not in (tmp_path / "a.html").read_text("utf-8")


def test_a_page_is_bounded_and_holds_a_late_finding(cli, tmp_path):
    size = 20_000
    rows = [{"input_ids": [5] * size, "labels": [X] + [6] * (size - 1)}] * 60
    rows.append({"input_ids": [5] * size + [-3], "labels": [X] * size + [X]})
    save(tmp_path / "data.parquet", rows, 30)
    run = cli("sft", "audit", "data.parquet", "--html", "page.html", "--format", "json")
    assert run.out == audit(tmp_path / "data.parquet").to_json()
    page = (tmp_path / "page.html").read_text("utf-8")
    assert len(page) < 2 << 20
    assert "cannot be computed" in page
    last = next(shown for shown in viewer_of(page) if shown["id"] == "row-61")
    assert [size, "-3"] in [token[:2] for token in last["tokens"]]


def test_compare_command_and_page(cli, tmp_path):
    save(tmp_path / "old.json", document(sample("a", labels=LEAK), sample("b"), sample("gone")))
    save(tmp_path / "new.json", document(sample("b", labels=[X] * 4), sample("a"), sample("more")))
    run = cli("sft", "compare", "old.json", "new.json", "--format", "json", "--html", "page.html")
    report = run.json["comparison"]
    assert (run.code, report["schema_version"]) == (1, "supervision-audit/comparison/v1")
    assert (report["before_status"], report["after_status"]) == ("fail", "review")
    assert [(f["sample_id"], f["code"]) for f in report["new_findings"]] == [("b", "NO_SUPERVISION")]
    assert [(f["sample_id"], f["token_index"]) for f in report["resolved_findings"]] == [("a", 1)]
    fields = ("sample_id", "change", "before_supervised", "after_supervised", "supervised_delta")
    assert [tuple(row[field] for field in fields) for row in report["samples"]] == [
        ("a", "changed", 3, 2, -1),
        ("b", "changed", 2, 0, -2),
        ("gone", "removed", 2, 0, -2),
        ("more", "added", 0, 2, 2),
    ]
    assert [shown["id"] for shown in viewer_of((tmp_path / "page.html").read_text("utf-8"))] == [
        "b",
        "b (before)",
        "a",
        "a (before)",
        "gone (before)",
        "more",
    ]


def test_comparison_exit_codes():
    leaky, quiet = sample("a", labels=LEAK), sample("a", labels=[X] * 4)
    assert compare([leaky], [leaky, sample("b")]).exit_code == 0
    assert compare([leaky], [sample("a")]).exit_code == 0
    assert compare([sample("a"), sample("b")], [sample("a")]).exit_code == 3
    assert compare([sample("a")], []).exit_code == 1
    assert compare([], []).exit_code == 0
    assert compare([leaky], [quiet]).exit_code == 1
    assert compare([leaky], [quiet], accept=["NO_SUPERVISION"]).exit_code == 0
    assert compare([sample()], [sample(input_ids=[1, 1, 9, 2])])["samples"][0]["change"] == "stable"
    assert compare([sample()], [sample(input_ids=[7, 8, 9, 2, 0])])["samples"][0]["change"] == "changed"
    assert "ids were generated" in compare([sample(None)], [sample(None)]).summary()


def test_a_comparison_counts_past_what_it_lists():
    before = [sample(f"s{number}") for number in range(1300)]
    after = before[:100] + [row | {"labels": LEAK} for row in before[100:]]
    report = compare(before, after)
    assert (len(report["new_findings"]), report["new_findings_total"], report["new_findings_truncated"]) == (
        1000,
        1200,
        True,
    )
    assert report["sample_counts"] == {"stable": 100, "changed": 1200, "added": 0, "removed": 0}
    assert ({row["change"] for row in report["samples"]}, report["samples_truncated"]) == ({"changed"}, True)
    assert compare(after, before[:1299] + after[1299:])["new_findings_total"] == 0


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (document(sample(), roles=["tool", "assistant"]), "allowed_roles"),
        (document(sample(), roles=["assistant", "tool"], contract="causal-lm-shifted-v1"), "contract"),
        (document(sample(), contract="other"), "UNSUPPORTED_CONTRACT"),
        (document(sample(), sample(), roles=["assistant", "tool"]), "INVALID_SAMPLE_ID in sample 'a'"),
    ],
)
def test_what_cannot_be_compared(after, message):
    with pytest.raises(Failure, match=message):
        compare(document(sample(), roles=["assistant", "tool"]), after)
