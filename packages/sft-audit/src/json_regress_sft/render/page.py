"""The blocks of the audit's page and of the comparison's."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from json_regress.blocks import MAX_ROWS, MAX_TOKENS, Bars, Block, Facts, Row, Sample, Table, Text, Tokens
from json_regress.page import render_page
from json_regress_sft.auditing.comparison import Comparison, examples, first_findings
from json_regress_sft.auditing.engine import Audit
from json_regress_sft.auditing.report import describe
from json_regress_sft.auditing.summary import Finding
from json_regress_sft.checks import CODES
from json_regress_sft.checks.hits import NO_TOKEN
from json_regress_sft.render import wording
from json_regress_sft.render.views import revisit

_MAX_VIEWED = 50
"""Samples in the token viewer, beside each cause's first."""
_ALWAYS_VIEWED = 5
_REACH = 64
_BEFORE = " (before)"
_SEVERITIES = (("Errors", "error"), ("Warnings", "warning"), ("Missing evidence", "unknown"))
_SAMPLE_COUNTS = ("before_supervised", "after_supervised", "supervised_delta")


def audit_page(audit: Audit, report: Mapping[str, Any], title: str) -> str:
    summary = audit.summary
    firsts = summary.first_examples
    findings = sorted({*summary.findings[: MAX_ROWS - len(firsts)], *firsts.values()})
    shown = _ShownSamples(
        audit, [*firsts.values(), *findings], range(min(summary.sample_count, _ALWAYS_VIEWED))
    )
    facts = [
        ("Samples", f"{report['sample_count']:,}"),
        ("Tokens", f"{report['token_count']:,}"),
        ("Declared labels", f"{report['supervised_tokens']:,}"),
        ("Prediction targets", wording.targets(report)),
        *((label, f"{report[f'{kind}_count']:,}") for label, kind in _SEVERITIES),
    ]
    causes = wording.causes(report["finding_counts"], report["sample_count"], report["accepted"])
    total = sum(counts["findings"] for counts in report["finding_counts"].values())
    blocks: list[Block] = [Facts(facts)]
    if causes:
        blocks.append(_causes("Causes", causes, firsts, shown))
    blocks.append(_tokens(shown.samples))
    if causes:
        blocks.append(_findings("Findings", findings, total, shown))
    blocks += _figures(report)
    blocks.append(
        Text(
            [
                f"{label.capitalize()}: {text}."
                for label, text in (*wording.facts(report), *wording.reading(report))
            ],
            "How the input was read",
        )
    )
    return render_page(report["status"], title, blocks)


def comparison_page(comparison: Comparison, report: Mapping[str, Any], title: str) -> str:
    return render_page(report["status"], title, comparison_blocks(comparison, report))


def comparison_blocks(comparison: Comparison, report: Mapping[str, Any]) -> list[Block]:
    facts = [
        ("New findings", f"{report['new_findings_total']:,}"),
        ("Resolved findings", f"{report['resolved_findings_total']:,}"),
        ("Audit", f"{report['before_status']} → {report['after_status']}"),
        ("Declared labels", f"{report['before_supervised']:,} → {report['after_supervised']:,}"),
    ]
    blocks: list[Block] = [Facts(facts)]
    samples: list[Sample] = []
    lists: list[Block] = []
    for kind, side, hits in (
        ("new", comparison.after, comparison.new),
        ("resolved", comparison.before, comparison.resolved),
    ):
        if not hits:
            continue
        firsts = examples(hits)
        findings = sorted({*first_findings(hits, MAX_ROWS - len(firsts)), *firsts.values()})
        suffix = _BEFORE if kind == "resolved" else ""
        shown = _ShownSamples(side.audit, [*firsts.values(), *findings], (), suffix)
        causes = wording.causes(report[f"{kind}_finding_counts"], len(side.lengths), report["accepted"])
        blocks.append(_causes(f"{kind.capitalize()} findings by cause", causes, firsts, shown))
        lists.append(
            _findings(f"{kind.capitalize()} findings", findings, report[f"{kind}_findings_total"], shown)
        )
        samples += shown.samples
    rows = [
        Row(
            [sample["sample_id"], sample["change"], *(f"{sample[key]:,}" for key in _SAMPLE_COUNTS)],
            marked=sample["change"] == "removed",
        )
        for sample in sorted(report["samples"], key=lambda sample: sample["change"] == "stable")
    ]
    note = wording.changes(report)
    if report["ids_generated"]:
        note += f"; {wording.GENERATED_IDS}"
    columns = ("Sample", "Change", "Labels before", "Labels after", "Difference")
    table = Table("Samples", columns, rows, sum(report["sample_counts"].values()), note)
    if samples:
        blocks.append(_tokens(samples))
    return [*blocks, *lists, table]


class _ShownSamples:
    """The samples of one audit that the viewer holds, and the token to which each finding leads."""

    def __init__(
        self, audit: Audit, findings: Sequence[Finding], more: Sequence[int], suffix: str = ""
    ) -> None:
        """Findings that come earlier get the viewer's room first."""
        self.audit = audit
        samples: dict[int, Sample] = {}
        self.links: dict[Finding, tuple[str, int | None]] = {}
        by_sample = defaultdict(list)
        for finding in dict.fromkeys(findings):
            by_sample[finding.sample].append(finding)
        ordinals = list(dict.fromkeys([*by_sample, *more]))[: _MAX_VIEWED + len(audit.summary.examples)]
        # Half of the viewer is left for the other side of a comparison.
        room = MAX_TOKENS // 2 // max(len(ordinals), 1)
        for ordinal, viewer in revisit(audit, ordinals):
            centres = {finding: viewer.focus(finding) for finding in by_sample[ordinal]}
            sample = viewer.sample([0, viewer.length - 1], room // 2)
            if centres and viewer.length > room:
                distinct = list(
                    dict.fromkeys(centre // _REACH * _REACH + _REACH // 2 for centre in centres.values())
                )
                sample = viewer.sample(distinct[: room // (2 * _REACH + 1)], _REACH)
            name = sample.id + suffix
            if any(name == other.id for other in samples.values()):
                name += f" (sample {ordinal + 1})"
            samples[ordinal] = msgspec.structs.replace(sample, id=name)
            indices = {token.index for token in sample.tokens}
            self.links |= {
                finding: (name, centre if sample.length else None)
                for finding, centre in centres.items()
                if centre in indices or not sample.length
            }
        self.samples = [samples[ordinal] for ordinal in ordinals if ordinal in samples]


def _causes(
    title: str, causes: Sequence[wording.Cause], firsts: Mapping[str, Finding], shown: _ShownSamples
) -> Table:
    rows = [
        Row(
            [describe(shown.audit, firsts[code])["message"], CODES[code].fix],
            group=f"{severity}: {code}, {extent}",
            token=shown.links.get(firsts[code]),
        )
        for code, severity, extent in causes
    ]
    return Table(title, ("What is wrong", "The usual fix"), rows)


def _findings(title: str, findings: Sequence[Finding], total: int, shown: _ShownSamples) -> Table:
    """One row for each run of consecutive tokens with one code."""
    listed = set(findings)
    rows = []
    for first in findings:
        if first.token > 0 and first._replace(token=first.token - 1) in listed:
            continue
        last = first.token
        while last != NO_TOKEN and first._replace(token=last + 1) in listed:
            last += 1
        found = describe(shown.audit, first)
        tokens = str(found.get("token_index", ""))
        if last > first.token:
            tokens += f" to {last}"
        rows.append(
            Row([found["code"], found["severity"], found["sample_id"], tokens], token=shown.links.get(first))
        )
    note = f"These are {len(findings):,} of {total:,} findings." if total > len(findings) else ""
    return Table(title, ("Code", "Severity", "Sample", "Tokens"), rows, note=note)


def _tokens(samples: Sequence[Sample]) -> Tokens:
    return Tokens(
        "Tokens", samples, "A few samples, and of long ones only parts: sft show prints any sample whole."
    )


def _figures(report: Mapping[str, Any]) -> Iterator[Block]:
    if roles := report.get("targets_by_role"):
        yield Facts([(role, f"{count:,}") for role, count in roles.items()], "Prediction targets by role")
    if bins := report["length_histogram"]:
        labels = [
            f"{bin['from']:,} to {bin['to']:,}" if bin["from"] < bin["to"] else str(bin["to"]) for bin in bins
        ]
        yield Bars("Sample lengths", labels, [bin["samples"] for bin in bins], "tokens", "samples")
