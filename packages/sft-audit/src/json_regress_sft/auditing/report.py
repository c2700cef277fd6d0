"""An audit's report, as JSON values."""

from collections.abc import Iterator, Sequence
from typing import Any

from json_regress_sft.auditing.engine import Audit
from json_regress_sft.auditing.summary import Finding, SampleCounts
from json_regress_sft.checks import CODES, not_run, running
from json_regress_sft.checks.base import SEVERITIES
from json_regress_sft.checks.conversations import remark_on
from json_regress_sft.checks.hits import DOCUMENT, NO_TOKEN
from json_regress_sft.contract import CONTRACTS, ROLES, SHIFTED

SCHEMA = "supervision-audit/report/v1"
EXIT_CODES = {"pass": 0, "fail": 1, "review": 3}

_ASSUMPTIONS = {
    ("ids", "generated"): "ids were generated from line or row numbers",
    ("labels", "assistant_masks"): "labels were built from assistant_masks, as TRL builds them",
    ("labels", "completion_mask"): (
        "labels were built from completion_mask, as under TRL's completion_only_loss"
    ),
    ("labels", "loss_mask"): "a token is trained only where loss_mask is not 0",
    ("attention", "assumed"): "rows with no attention_mask attend to every token but their trailing pad ids",
    ("attention", "padded_by_boundaries"): "a last source that repeats one id, with no label, is padding",
    ("sources", "seq_lengths"): "the collator will mask the first label of each source in seq_lengths",
    ("sources", "attention_mask"): "the attention mask numbers the packed sources",
    ("sources", "unpacked"): "a row with no boundaries is one source",
    ("sources", "opening"): "a row that starts with a turn, and starts no second conversation, is one source",
}


def status_of(codes: Sequence[str], accepted: Sequence[str]) -> str:
    severities = {CODES[code].severity for code in codes if code not in accepted}
    return "fail" if "error" in severities else "review" if severities else "pass"


def build_report(audit: Audit) -> dict[str, Any]:
    summary, plan = audit.summary, audit.plan
    totals, counts = summary.counts, summary.topic("findings")
    is_audited = plan.contract in CONTRACTS and not audit.over_budget
    listed = summary.samples if is_audited else []
    report = {
        "schema_version": SCHEMA,
        "contract": plan.contract,
        "allowed_roles": list(plan.roles),
        "status": status_of(list(counts), audit.plan.options.accept),
        "accepted": sorted(set(audit.plan.options.accept)),
        "sample_count": summary.sample_count,
        "token_count": totals["total", "tokens"],
        "supervised_tokens": totals["total", "labels"],
        **{
            f"{severity}_count": sum(
                count for code, count in counts.items() if CODES[code].severity == severity
            )
            for severity in SEVERITIES
        },
        "findings": [describe(audit, finding) for finding in summary.findings],
        "findings_truncated": sum(counts.values()) > len(summary.findings),
        "finding_counts": {
            code: {"findings": counts[code], "samples": totals["samples", code]} for code in counts
        },
        "examples": {
            code: [describe(audit, example) for example in summary.examples[code]] for code in counts
        },
        "samples": [_sample(audit.name(ordinal), sample) for ordinal, sample in enumerate(listed)],
        "samples_truncated": summary.sample_count > len(listed),
        "length_histogram": _histogram(summary.topic("length")),
        "layout": _layout(audit),
        "checks_not_run": list(not_run(audit.overview)),
        "not_run_because": not_run_because(audit),
        "facts": [
            {"topic": topic, "text": text}
            for check in (running(plan) if is_audited else ())
            for topic, text in check.facts(audit.overview)
        ],
    }
    if is_audited and summary.sample_count and not totals["total", "uncounted"]:
        report["prediction_targets"] = totals["total", "targets"]
        report["targets_by_role"] = summary.topic("targets")
    return report


def describe(audit: Audit, finding: Finding) -> dict[str, Any]:
    code = CODES[finding.code]
    described: dict[str, Any] = {
        "code": code.name,
        "severity": code.severity,
        "sample_id": audit.name(finding.sample),
        "message": code.check().message(code, audit.overview, finding.sample == DOCUMENT),
    }
    if finding.token != NO_TOKEN:
        described["token_index"] = finding.token
    if audit.plan.layout is not None and finding.sample != DOCUMENT:
        if side := audit.index.side(finding.sample):
            described["side"] = side
        if remark := remark_on(code, audit.overview, finding.sample):
            described["detail"] = remark
    return described


def _sample(name: str, sample: SampleCounts) -> dict[str, Any]:
    fields = {
        "id": name,
        "tokens": sample.tokens,
        "supervised_tokens": sample.labels,
        "supervised_ratio": sample.labels / sample.tokens if sample.tokens else 0.0,
    }
    if sample.targets >= 0:
        fields["prediction_targets"] = sample.targets
    return fields


def _histogram(by_bits: dict[str, int]) -> list[dict[str, int]]:
    """Lengths were counted by their number of bits: 3 bits are the lengths from 4 to 7."""
    bins = sorted((2 ** int(bits), count) for bits, count in by_bits.items())
    return [{"from": end // 2, "to": end - 1, "samples": count} for end, count in bins]


def _layout(audit: Audit) -> dict[str, Any]:
    totals = audit.summary.counts
    layout: dict[str, Any] = {
        topic: audit.summary.topic(topic) for topic in ("ids", "labels", "attention", "roles", "sources")
    }
    layout |= {"formats": list(audit.dataset.formats), "assumptions": list(_assumptions(audit))}
    if audit.plan.layout is not None:
        layout["rows"] = audit.plan.layout.name
    if text := totals["total", "text"]:
        # Rounded down, so that 1.0 means every token.
        layout["role_coverage"] = (text - totals["total", "roleless"]) * 10_000 // text / 10_000
    if problem := audit.template_problem:
        layout["template_problem"] = problem
    return layout


def _assumptions(audit: Audit) -> Iterator[str]:
    plan = audit.plan
    yield from audit.dataset.assumptions
    if plan.contract == SHIFTED:
        yield "labels were moved one place right, so token indices name the predicted token"
    if plan.is_raw:
        # The rest is about reading a trainer's columns, which raw rows do not have.
        return
    yield from (text for reading, text in _ASSUMPTIONS.items() if audit.summary.counts[reading])
    if plan.special_ids.pad is None and plan.special_ids.eos is None:
        yield "no pad id is known, so labels on padding are found only where the mask is 0"
    for role in sorted(plan.grammar.inside_user if plan.grammar else ()):
        yield f"the template puts {ROLES[role]} text in user turns, where it counts as user"


def not_run_because(audit: Audit) -> list[dict[str, Any]]:
    """The codes of `checks_not_run`, grouped by the reason."""
    codes: dict[str, list[str]] = {}
    for code, reason in not_run(audit.overview).items():
        codes.setdefault(reason, []).append(code)
    return [{"reason": reason, "codes": names} for reason, names in codes.items()]
