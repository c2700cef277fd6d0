"""The page for two tables: a row for each finding, a chart of the columns, and the sample rows."""

from typing import Any

import msgspec

from json_regress.blocks import MAX_CELLS, MAX_ROWS, Bars, Block, Facts, Row, Table
from json_regress.plugin import shares
from json_regress.textdiff import diff_lines, differing_part
from json_regress_table.compare.findings import ColumnMismatch, LoneRows, Sample, Statistics
from json_regress_table.render import summary

_MORE_SAMPLES = "The rule max_samples sets how many are listed, up to 1,000 for each finding."
_VALUES_SHOWN = 20


def view(report: dict[str, Any]) -> list[Block]:
    statistics = msgspec.convert(report["statistics"], Statistics)
    facts = {
        "expected rows": statistics.expected_rows,
        "actual rows": statistics.actual_rows,
        "paired rows": statistics.paired_rows,
        "columns": statistics.columns,
        "columns that differ": statistics.differing_columns,
    }
    seldom = {"ignored columns": statistics.ignored_columns, "respelled cells": statistics.respelled_cells}
    facts |= {label: count for label, count in seldom.items() if count}
    blocks: list[Block] = [Facts([(label, f"{count:,}") for label, count in facts.items()])]
    findings = [finding for share in shares(report) for finding in share.findings]
    if not findings:
        return blocks
    mismatches = {
        finding["location"]["column"]: msgspec.convert(finding["details"], ColumnMismatch)
        for finding in findings
        if finding["code"] == "column_mismatch"
    }
    blocks.append(_findings(findings, report["findings_total"], mismatches))
    if len(mismatches) > 1:
        blocks.append(_chart(mismatches))
    if mismatches:
        blocks.append(_cells(mismatches))
    return blocks + [_lone_rows(finding) for finding in findings if finding["code"] in summary.LONE_CODES]


def _findings(findings: list[dict[str, Any]], total: int, mismatches: dict[str, ColumnMismatch]) -> Table:
    rows = []
    for finding in findings:
        mismatch = mismatches[finding["location"]["column"]] if finding["code"] == "column_mismatch" else None
        remedy = summary.remedy_of(finding["location"]["column"], mismatch) if mismatch else ""
        rows.append(Row([summary.subject(finding), summary.in_one_line(finding), remedy]))
    note = "The rule max_findings sets how many are listed." if total > len(rows) else ""
    return Table("Findings", ["Where", "What", "Tolerance"], rows, total, note, lists_findings=True)


def _chart(mismatches: dict[str, ColumnMismatch]) -> Bars:
    """It counts rows and not errors, so that a NaN or a null weighs as much as any other difference."""
    names = sorted(mismatches, key=lambda name: -mismatches[name].mismatched)[:MAX_CELLS]
    more = len(mismatches) - len(names)
    note = f"{more:,} columns with fewer are left out here, and listed under Findings." if more else ""
    counts = [mismatches[name].mismatched for name in names]
    return Bars("Rows that differ, by column", names, counts, y_label="rows", note=note)


def _cells(mismatches: dict[str, ColumnMismatch]) -> Table:
    rows = []
    # Each column gets its share of the table, so that the first cannot crowd out the rest.
    share = max(MAX_ROWS // len(mismatches) - 1, 0)
    for name, mismatch in mismatches.items():
        samples = mismatch.samples[:share]
        if mismatch.worst and all(sample.row != mismatch.worst.row for sample in samples):
            samples.append(mismatch.worst)
        samples = [
            mismatch.worst if mismatch.worst and each.row == mismatch.worst.row else each for each in samples
        ]
        group = f"{name}: {len(samples):,} of {mismatch.mismatched:,} differing rows"
        for sample in samples:
            error = (
                "cannot be measured" if sample.absolute_error is None else summary.error_of(sample, mismatch)
            )
            cells = [summary.place_of(sample), *summary.sides_of(sample, mismatch), error]
            rows.append(Row(cells, group, marked=sample is mismatch.worst, diff=_diff(sample)))
    total = sum(mismatch.mismatched for mismatch in mismatches.values())
    note = f"The worst error of each column is marked. {_MORE_SAMPLES if total > len(rows) else ''}".strip()
    return Table("Cells that differ", ["Row", "Expected", "Actual", "Error"], rows, total, note, sides=(1, 2))


def _diff(sample: Sample) -> list[str]:
    """For two cells of text with several lines."""
    texts = sample.expected, sample.actual
    if all(isinstance(text, str) and "\n" in text for text in texts):
        return diff_lines(differing_part(*texts))
    return []


def _lone_rows(finding: dict[str, Any]) -> Table:
    lone = msgspec.convert(finding["details"], LoneRows)
    rows = [Row([f"{row.row:,}", summary.values_of(row, _VALUES_SHOWN)]) for row in lone.samples]
    note = _MORE_SAMPLES if lone.samples_truncated else ""
    if any(len(row.values) > _VALUES_SHOWN for row in lone.samples):
        note += " The JSON report has every column of these rows."
    return Table(
        f"Rows {summary.LONE_CODES[finding['code']]}", ["Row", "Values"], rows, lone.count, note.strip()
    )
