"""Comparing and showing datasets for the `sft` mode."""

import msgspec
import numpy as np

from json_regress.blocks import Block
from json_regress.plugin import Executor, Failure, Findings, Source
from json_regress_sft.auditing.comparison import AuditedVersion, Comparison, first_findings, run_comparison
from json_regress_sft.auditing.report import describe
from json_regress_sft.data.rows import IDS, LABELS
from json_regress_sft.mode.findings import (
    DocumentDifference,
    Location,
    NewFinding,
    SampleDifference,
    SampleSize,
    Statistics,
)
from json_regress_sft.mode.rules import SftRules
from json_regress_sft.mode.storing import open_rows


def _run(expected: Source, actual: Source, rules: SftRules, executor: Executor) -> Comparison:
    sources = {"expected": expected, "actual": actual}
    datasets = {side: open_rows(source, rules.ignored, executor) for side, source in sources.items()}
    return run_comparison(datasets, rules.to_options(), executor, keep="columns")


def compare(
    expected: Source, actual: Source, rules: SftRules, findings: Findings, executor: Executor
) -> Statistics:
    comparison = _run(expected, actual, rules, executor)
    return _add_findings(comparison, rules, findings)


def _add_findings(comparison: Comparison, rules: SftRules, findings: Findings) -> Statistics:
    expected, actual, partners = comparison.before, comparison.after, comparison.in_after
    if not len(expected.lengths) and not len(actual.lengths):
        raise Failure("invalid_input", "neither dataset has a sample, so there is nothing to compare")
    missing = partners < 0
    changed_in = comparison.changed_columns()
    changed = np.any(list(changed_in.values()), axis=0)
    new = {code: hits for code, hits in comparison.new.items() if code not in rules.accept}

    fields = _changed_fields(expected, actual)
    if fields:
        findings.add("document_changed", Location(""), DocumentDifference(fields))
    for ordinal in np.flatnonzero(missing | changed)[: findings.room].tolist():
        location, details = Location(expected.audit.name(ordinal)), SampleDifference(_size(expected, ordinal))
        if missing[ordinal]:
            findings.add("missing", location, details)
            continue
        details.actual = _size(actual, int(partners[ordinal]))
        others = [name for name, rows in changed_in.items() if rows[ordinal] and name not in (IDS, LABELS)]
        if others:
            details.other_columns = others
        findings.add("sample_changed", location, details)
    for ordinal in comparison.added[: findings.room].tolist():
        location = Location(actual.audit.name(ordinal))
        findings.add("unexpected", location, SampleDifference(actual=_size(actual, ordinal)))
    for finding in first_findings(new, findings.room):
        described = describe(actual.audit, finding)
        findings.add(
            "new_finding", msgspec.convert(described, Location), msgspec.convert(described, NewFinding)
        )

    counts = {
        "missing": int(missing.sum()),
        "sample_changed": int(changed.sum()),
        "unexpected": len(comparison.added),
        "new_finding": sum(hits.total for hits in new.values()),
    }
    if fields:
        counts["document_changed"] = 1
    findings.count(sum(counts.values()) - findings.total)
    return Statistics(
        differences=counts,
        expected_samples=len(expected.lengths),
        actual_samples=len(actual.lengths),
        expected_status=expected.status,
        actual_status=actual.status,
        resolved_findings=sum(hits.total for hits in comparison.resolved.values()),
        ids_generated=comparison.ids_generated,
        ignored=[*rules.ignore, *rules.ignore_paths] or msgspec.UNSET,
    )


def _changed_fields(expected: AuditedVersion, actual: AuditedVersion) -> list[str]:
    """Those beside the samples, which only a document has."""
    headers = (side.audit.dataset.header for side in (expected, actual))
    expected_fields, actual_fields = (header.others if header else {} for header in headers)
    names = expected_fields.keys() | actual_fields.keys()
    return sorted(name for name in names if expected_fields.get(name) != actual_fields.get(name))


def _size(side: AuditedVersion, ordinal: int) -> SampleSize:
    return SampleSize(int(side.lengths[ordinal]), int(side.labels[ordinal]))


def view(expected: Source, actual: Source, rules: SftRules) -> list[Block]:
    from json_regress_sft.render.page import comparison_blocks

    with Executor() as executor:
        comparison = _run(expected, actual, rules, executor)
    return comparison_blocks(comparison, comparison.to_report())
