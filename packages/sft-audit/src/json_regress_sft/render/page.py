"""The blocks of the audit's page and of the comparison's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from json_regress.blocks import MAX_TOKENS, Bars, Block, Facts, Row, Sample, Table, Text, Tokens
from json_regress.page import render_page
from json_regress.terminal import counted
from json_regress_sft.auditing.comparison import Comparison
from json_regress_sft.auditing.engine import Audit
from json_regress_sft.auditing.report import describe
from json_regress_sft.auditing.summary import MAX_RUNS, Finding, FindingRun, first_runs
from json_regress_sft.checks import CODES
from json_regress_sft.checks.hits import DOCUMENT, NO_TOKEN
from json_regress_sft.render import wording
from json_regress_sft.render.selection import HeldSamples, Link, by_sample, listed_runs

Listed = Mapping[str, Sequence[FindingRun]]
_ALWAYS_VIEWED = 5
_MAX_CHANGED_VIEWED = 50
_SEVERITIES = (("Errors", "error"), ("Warnings", "warning"), ("Missing evidence", "unknown"))
_SAMPLE_COUNTS = ("before_supervised", "after_supervised", "supervised_delta")
_ACCEPTED = "Nothing: it is accepted, and does not count towards the status."
_SERVE = "json-regress sft serve leads to every finding."


def audit_page(audit: Audit, report: Mapping[str, Any], title: str) -> str:
    """The page that works offline, and so holds its own tokens."""
    listed = listed_runs(audit.summary.runs, report["accepted"])
    runs = by_sample(listed)
    leading = range(min(audit.summary.sample_count, _ALWAYS_VIEWED))
    for ordinal in leading:
        runs.setdefault(ordinal, [])
    held = HeldSamples(audit, runs, {*leading, *_first_samples(listed)}, MAX_TOKENS)
    samples = [held.samples[ordinal] for ordinal in runs if ordinal in held.samples]
    viewer = Tokens("Tokens", samples, _held_note(samples, len(samples), report["sample_count"]))
    return render_page(
        report["status"], title, audit_blocks(audit, report, listed, held.links, viewer, _SERVE)
    )


def audit_blocks(
    audit: Audit,
    report: Mapping[str, Any],
    listed: Listed,
    links: Mapping[Finding, Link],
    viewer: Tokens,
    advice: str,
) -> list[Block]:
    """An audit's page around this `viewer`. The `advice` says how to see the findings not `listed`."""
    facts = [
        ("Samples", f"{report['sample_count']:,}"),
        ("Tokens", f"{report['token_count']:,}"),
        ("Declared labels", f"{report['supervised_tokens']:,}"),
        ("Prediction targets", wording.targets(report)),
        *((label, f"{report[f'{kind}_count']:,}") for label, kind in _SEVERITIES),
    ]
    blocks: list[Block] = [Facts(facts), viewer]
    counts = report["finding_counts"]
    if causes := wording.causes(counts, report["sample_count"], report["accepted"]):
        details = {code: examples[0].get("detail") for code, examples in report["examples"].items()}
        blocks.insert(1, _causes("Causes", audit, causes, listed, links, details))
        blocks.append(_findings("Findings", audit, causes, counts, listed, links, advice))
    notes = [(fact["topic"], fact["text"]) for fact in report["facts"]] + list(wording.reading(report))
    reading = Text([f"{label.capitalize()}: {text}." for label, text in notes], "How the input was read")
    return [*blocks, *_not_run(report), *_figures(report), reading]


def comparison_page(comparison: Comparison, report: Mapping[str, Any], title: str) -> str:
    return render_page(report["status"], title, comparison_blocks(comparison, report))


def comparison_blocks(comparison: Comparison, report: Mapping[str, Any]) -> list[Block]:
    facts = [
        ("New findings", f"{report['new_findings_total']:,}"),
        ("Resolved findings", f"{report['resolved_findings_total']:,}"),
        ("Audit", f"{report['before_status']} → {report['after_status']}"),
        ("Declared labels", f"{report['before_supervised']:,} → {report['after_supervised']:,}"),
    ]
    new, resolved = (
        listed_runs({code: first_runs(code, hits[code]) for code in hits}, report["accepted"], MAX_RUNS // 2)
        for hits in (comparison.new, comparison.resolved)
    )
    pairs = _ViewedVersions(comparison, new, resolved)
    blocks: list[Block] = [Facts(facts)]
    lists: list[Block] = []
    for kind, side, listed, held in (
        ("new", comparison.after, new, pairs.after),
        ("resolved", comparison.before, resolved, pairs.before),
    ):
        counts, title = report[f"{kind}_finding_counts"], f"{kind.capitalize()} findings"
        if causes := wording.causes(counts, len(side.lengths), report["accepted"]):
            blocks.append(_causes(f"{title} by cause", side.audit, causes, listed, held.links, {}))
            advice = "--report lists as many as --max-findings allows."
            lists.append(_findings(title, side.audit, causes, counts, listed, held.links, advice))
    total = sum(report["sample_counts"].values())
    if pairs.samples:
        note = _held_note(pairs.samples, pairs.count, total)
        blocks.append(Tokens("Tokens, before and after", pairs.samples, note))
    return [*blocks, *lists, _changes(report, pairs.links), *_not_run(report)]


class _ViewedVersions:
    """Both versions of each sample that has a listed finding, and of the first others that differ."""

    def __init__(self, comparison: Comparison, new: Listed, resolved: Listed) -> None:
        in_after, in_before = comparison.in_after, comparison.in_before
        new_runs, resolved_runs = by_sample(new), by_sample(resolved)
        wanted = [(int(in_before[after]), after) for after in new_runs if after != DOCUMENT]
        wanted += [(before, int(in_after[before])) for before in resolved_runs if before != DOCUMENT]
        wanted += comparison.differing()[:_MAX_CHANGED_VIEWED]
        # An ordinal of -1 stands for a version that is not there.
        pairs = list(dict.fromkeys((max(before, -1), max(after, -1)) for before, after in wanted))
        new_runs[-1], resolved_runs[-1] = [], []
        # Both versions hold the tokens around the findings of either, so that they can be set side by side.
        runs = {(before, after): resolved_runs[before] + new_runs[after] for before, after in pairs}
        favoured = pairs[:_ALWAYS_VIEWED]
        self.before, self.after = (
            HeldSamples(
                side.audit,
                {pair[at]: runs[pair] for pair in pairs},
                {pair[at] for pair in favoured},
                MAX_TOKENS // 2,
                suffix,
            )
            for at, (side, suffix) in enumerate([(comparison.before, " (before)"), (comparison.after, "")])
        )
        self.count = len(pairs)
        self.samples: list[Sample] = []
        self.links: dict[str, Link] = {}
        """By the sample's id in the report."""
        for before, after in pairs:
            earlier, later = self.before.samples.get(before), self.after.samples.get(after)
            if later:
                self.samples.append(msgspec.structs.replace(later, before=earlier.id if earlier else None))
                self.links[comparison.after.audit.name(after)] = (later.id, None)
            if earlier:
                self.samples.append(earlier)
                self.links.setdefault(comparison.before.audit.name(before), (earlier.id, None))


def _first_samples(listed: Listed) -> list[int]:
    return [runs[0].first.sample for runs in listed.values()]


def _held_note(samples: Sequence[Sample], count: int, total: int) -> str:
    cut = sum(len(sample.tokens) < sample.length for sample in samples)
    if count == total and not cut:
        return ""
    note = f"This page holds {count:,} of {counted(total, 'sample')}"
    if cut:
        note += f", and only parts of {cut:,}"
    return f"{note}. json-regress sft serve opens any sample whole, and sft show prints one."


def _causes(
    title: str,
    audit: Audit,
    causes: Sequence[wording.Cause],
    listed: Listed,
    links: Mapping[Finding, Link],
    details: Mapping[str, str | None],
) -> Table:
    rows = []
    for code, severity, extent in causes:
        first = listed[code][0].first
        found = describe(audit, first)
        message = found["message"]
        if detail := details.get(code) or found.get("detail"):
            message += f". In {wording.place(found, listed[code][0].length)}: {detail}"
        fix = _ACCEPTED if severity == "accepted" else CODES[code].fix
        rows.append(Row([message, fix], group=f"{severity}: {code}, {extent}", token=links.get(first)))
    return Table(title, ("What is wrong", "The usual fix"), rows)


def _findings(
    title: str,
    audit: Audit,
    causes: Sequence[wording.Cause],
    counts: Mapping[str, Mapping[str, int]],
    listed: Listed,
    links: Mapping[Finding, Link],
    advice: str,
) -> Table:
    """One row for each run of consecutive tokens, under its code."""
    rows = []
    left_out = 0
    for code, severity, extent in causes:
        shown, total = sum(run.length for run in listed[code]), counts[code]["findings"]
        left_out += total - shown
        group = f"{severity}: {code}, {extent}"
        if shown < total:
            group += f"; the first {shown:,} are listed"
        for first, length in listed[code]:
            name = "the whole dataset" if first.sample == DOCUMENT else audit.name(first.sample)
            if first.sample == DOCUMENT:
                place = ["", ""]
            elif first.token == NO_TOKEN:
                place = ["the whole sample", ""]
            else:
                tokens = str(first.token) if length == 1 else f"{first.token} to {first.token + length - 1}"
                place = [tokens, f"{length:,}"]
            rows.append(Row([name, *place], group=group, token=links.get(first)))
    note = f"This list leaves out {counted(left_out, 'finding')}. {advice}" if left_out else ""
    return Table(title, ("Sample", "Tokens", "How many"), rows, note=note)


def _changes(report: Mapping[str, Any], links: Mapping[str, Link]) -> Table:
    rows = [
        Row(
            [sample["sample_id"], sample["change"], *(f"{sample[key]:,}" for key in _SAMPLE_COUNTS)],
            marked=sample["change"] == "removed",
            token=links.get(sample["sample_id"]),
        )
        for sample in sorted(report["samples"], key=lambda sample: sample["change"] == "stable")
    ]
    note = wording.changes(report)
    if report["ids_generated"]:
        note += f"; {wording.GENERATED_IDS}"
    if report["samples_truncated"]:
        note += ". Those that differ come first, and sft show prints any other"
    columns = ("Sample", "Change", "Labels before", "Labels after", "Difference")
    return Table("Samples", columns, rows, sum(report["sample_counts"].values()), note)


def _not_run(report: Mapping[str, Any]) -> Iterator[Block]:
    # A cell holds a limited length of text, so a long list of codes takes several rows.
    rows = [
        Row([", ".join(group["codes"][start : start + 12]), group["reason"]])
        for group in report["not_run_because"]
        for start in range(0, len(group["codes"]), 12)
    ]
    if rows:
        yield Table(f"{counted(len(report['checks_not_run']), 'check')} did not run", ("Checks", "Why"), rows)


def _figures(report: Mapping[str, Any]) -> Iterator[Block]:
    if roles := report.get("targets_by_role"):
        yield Facts([(role, f"{count:,}") for role, count in roles.items()], "Prediction targets by role")
    if bins := report["length_histogram"]:
        labels = [
            f"{bin['from']:,} to {bin['to']:,}" if bin["from"] < bin["to"] else str(bin["to"]) for bin in bins
        ]
        yield Bars("Sample lengths", labels, [bin["samples"] for bin in bins], "tokens", "samples")
