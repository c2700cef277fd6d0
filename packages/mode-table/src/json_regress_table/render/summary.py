"""The lines that say which columns and rows differ, by how much, and what to try next."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from json_regress.plugin import Summary, left_out_lines, shares
from json_regress.terminal import counted
from json_regress_table.compare.findings import (
    ColumnMismatch,
    Dtypes,
    LoneRow,
    LoneRows,
    MetadataMismatch,
    Sample,
    Statistics,
    described,
    written,
)
from json_regress_table.model.metadata import PREFIX
from json_regress_table.model.table import INDEX
from json_regress_tensor.api import Tolerances, figure, format_distinct, upwards, where_to_set

_FINDINGS_SHOWN = 12
_FINDINGS_IN_FULL = 5
_SAMPLES_SHOWN = 3
_VALUES_SHOWN = 6
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_EXACT_DTYPE = re.compile(r"\b(u?int\d|decimal|time|date|duration)")
LONE_CODES = {"missing_rows": "missing from actual", "unexpected_rows": "only in actual"}


def summarise(report: dict[str, Any], in_full: bool) -> Summary:
    statistics = msgspec.convert(report["statistics"], Statistics)
    ignored = f", {statistics.ignored_columns:,} ignored" if statistics.ignored_columns else ""
    columns = counted(statistics.columns, "column")
    notes = [*_respelled(statistics), *_skipped(statistics)]
    if not report["findings_total"]:
        error = statistics.max_absolute_error
        largest = f", largest error {figure(error)}" if error else ""
        return Summary(f"{counted(statistics.paired_rows, 'row')}, {columns}{ignored}{largest}", notes)
    groups = shares(report, None if in_full else _FINDINGS_SHOWN)
    findings = [finding for share in groups for finding in share.findings]
    lines, with_samples, is_cut = [], 0, False
    for finding in findings:
        lines.append(f"{subject(finding)}: {in_one_line(finding)}")
        if "samples" in finding["details"]:
            with_samples += 1
            shown = _SAMPLES_SHOWN if with_samples <= _FINDINGS_IN_FULL else 0
            if in_full:
                shown = max(len(finding["details"]["samples"]), 1)
            if shown:
                lines += ["  " + line for line in _details(finding, shown)]
            is_cut |= finding["details"].get("mismatched", finding["details"].get("count")) > shown
    lines += left_out_lines(report, groups, in_full)
    if is_cut:
        lines.append("--all or --html lists more rows, up to the rule max_samples")
    parts = []
    if differing := statistics.differing_columns:
        parts.append(f"{differing:,} of {columns} {'differs' if differing == 1 else 'differ'}{ignored}")
    if any(finding["code"] == "metadata_mismatch" for finding in report["findings"]):
        parts.append("the metadata differs")
    if statistics.paired_rows == statistics.expected_rows == statistics.actual_rows:
        parts.append(counted(statistics.paired_rows, "row"))
    else:
        rows = f"expected {counted(statistics.expected_rows, 'row')}, actual {statistics.actual_rows:,}"
        parts.append(f"{rows}, paired {statistics.paired_rows:,}")
    return Summary("; ".join(parts), [*lines, *notes, *_advice(report, statistics)])


def _respelled(statistics: Statistics) -> Iterator[str]:
    if statistics.respelled_cells:
        cells = counted(statistics.respelled_cells, "cell")
        yield f"the same number is spelled another way in {cells}; text_columns makes that a difference"


def _skipped(statistics: Statistics) -> Iterator[str]:
    for side, count in (statistics.empty_rows or {}).items():
        if count:
            skipped = f"skipped {counted(count, 'row')} of empty cells in {side}"
            yield f"{skipped}; skip_empty_rows=false makes them rows of nulls"
    for side, count in (statistics.ignored_parts or {}).items():
        if count:
            yield f"skipped {counted(count, 'part')} in {side} that ignore_files lists"


def subject(finding: dict[str, Any]) -> str:
    if finding["code"] in LONE_CODES:
        return counted(finding["details"]["count"], "row")
    if finding["code"] == "metadata_mismatch":
        return str(finding["location"]["metadata"])
    name = finding["location"]["column"]
    return "the pandas index" if name == INDEX else f"column {name or written(name)}"


def in_one_line(finding: dict[str, Any]) -> str:
    """A finding in a few words, without its column."""
    code = finding["code"]
    if code in LONE_CODES:
        return LONE_CODES[code]
    if code == "column_mismatch":
        mismatch = msgspec.convert(finding["details"], ColumnMismatch)
        allowed = {str(Tolerances(**each)) for each in mismatch.allowed.values()}
        outside = f"outside {' and '.join(sorted(allowed))}" if allowed else "not equal"
        worst = f", worst error {error_of(mismatch.worst, mismatch)}" if mismatch.worst else ""
        return f"{mismatch.mismatched:,} of {counted(mismatch.total, 'row')} {outside}{worst}"
    if code == "metadata_mismatch":
        values = msgspec.convert(finding["details"], MetadataMismatch)
        if values.expected is msgspec.UNSET:
            return f"only in actual, {written(values.actual)}"
        if values.actual is msgspec.UNSET:
            return f"missing from actual, {written(values.expected)}"
        return f"expected {written(values.expected)}, actual {written(values.actual)}"
    dtypes = msgspec.convert(finding["details"], Dtypes)
    if code == "missing_column":
        return f"missing from actual, {dtypes.expected_dtype}"
    if code == "unexpected_column":
        return f"only in actual, {dtypes.actual_dtype}"
    line = f"dtype differs: expected {dtypes.expected_dtype}, actual {dtypes.actual_dtype}"
    if dtypes.stray:
        line += f"; row {dtypes.stray.row:,} of {dtypes.stray.side} is not of the other side's type"
    return line


def _details(finding: dict[str, Any], shown: int) -> Iterator[str]:
    if finding["code"] in LONE_CODES:
        lone = msgspec.convert(finding["details"], LoneRows)
        yield from (f"row {row.row:,}  {values_of(row, _VALUES_SHOWN)}" for row in lone.samples[:shown])
        return
    mismatch = msgspec.convert(finding["details"], ColumnMismatch)
    samples = [("", sample) for sample in mismatch.samples[:shown]]
    if mismatch.worst and mismatch.worst not in mismatch.samples[:shown]:
        samples.append(("worst ", mismatch.worst))
    for prefix, sample in samples:
        expected, actual = sides_of(sample, mismatch)
        error = "" if sample.absolute_error is None else f"  error {error_of(sample, mismatch)}"
        yield f"{prefix}{place_of(sample)}  expected {expected}  actual {actual}{error}"
    if remedy := remedy_of(finding["location"]["column"], mismatch):
        yield remedy


def place_of(sample: Sample) -> str:
    """`id=7`, or `row 3`, and the place within the cell."""
    row = described(sample.key) if sample.key else f"row {sample.row:,}"
    return f"{row} {sample.at}" if sample.at else row


def values_of(row: LoneRow, most: int) -> str:
    more = len(row.values) - most
    return described(dict(list(row.values.items())[:most])) + (
        f" and {counted(more, 'more column')}" if more > 0 else ""
    )


def sides_of(sample: Sample, mismatch: ColumnMismatch) -> tuple[str, str]:
    """The two values. Text is quoted, and numbers have the digits that tell them apart."""
    if sample.absolute_error is not None:
        return format_distinct(sample.expected, sample.actual)
    is_floating = "float" in f"{mismatch.expected_dtype} {mismatch.actual_dtype}"
    expected, actual = (
        value if is_floating and value in _NOT_FINITE else written(value)
        for value in (sample.expected, sample.actual)
    )
    return expected, actual


def error_of(sample: Sample, mismatch: ColumnMismatch) -> str:
    dtypes = str(mismatch.expected_dtype), str(mismatch.actual_dtype)
    is_time = any(dtype.startswith(("time", "date", "duration")) for dtype in dtypes)
    return figure(sample.absolute_error) + (" s" if is_time else "")


def remedy_of(column: str, mismatch: ColumnMismatch) -> str:
    """What would pass, or why nothing would. Empty for a column of text."""
    passing = ("absolute", mismatch.passing_absolute), ("relative", mismatch.passing_relative)
    if ways := " or ".join(f"{name} {upwards(value)}" for name, value in passing if value is not None):
        norm = f"; relative_l2 is up to {figure(mismatch.relative_l2)}" if mismatch.relative_l2 else ""
        return f"would pass at {ways}{_where_to_set(column, mismatch)}{norm}"
    if stray := mismatch.stray:
        return f"compared as text, since row {stray.row:,} of {stray.side} is not a plain number"
    if mismatch.worst or mismatch.allowed or "float" in str(mismatch.expected_dtype):
        return "no tolerance passes: what differs includes a null, a NaN, an infinity, a length or text"
    return ""


def _where_to_set(column: str, mismatch: ColumnMismatch) -> str:
    """An override reaches any column, so it is named unless all that may differ are plain floats."""
    worst = mismatch.worst
    dtypes = f"{mismatch.expected_dtype} {mismatch.actual_dtype}"
    is_exact = bool(_EXACT_DTYPE.search(dtypes))
    if "float" not in dtypes:
        # A column of a CSV file has no dtype, so only a value that is not whole shows that it has floats.
        is_exact |= not worst or not re.search("[.eE]", f"{worst.expected} {worst.actual}")
    leaf = column + (worst.at if worst else "")
    return where_to_set(leaf or None, "int64" if is_exact else "float64")


def _advice(report: dict[str, Any], statistics: Statistics) -> Iterator[str]:
    rules, findings = report["rules"], report["findings"]
    codes = {finding["code"] for finding in findings}
    for side, count in (statistics.null_rows or {}).items():
        if count and codes & LONE_CODES.keys():
            kept = f"{side} has {counted(count, 'row')} of empty cells between other rows"
            yield f"{kept}; skip_empty_rows=true leaves such rows out"
    if statistics.suggested_rename:
        yield f'if only the names changed, pair them: "rename": {written(statistics.suggested_rename)}'
    elif {"missing_column", "unexpected_column"} <= codes:
        yield 'if only the names changed, pair them: "rename": {"ACTUAL NAME": "EXPECTED NAME"}'
    if any(finding["details"].get("convertible") for finding in findings):
        yield "to compare the values across dtypes, add --rule allow_dtype_change=true"
    if any(finding["location"].get("column") == INDEX for finding in findings):
        yield f'to leave the index out, add "ignore": ["{INDEX}"]'
    if "metadata_mismatch" in codes:
        yield f'to leave a key out, add its name to "ignore"; for all of them, "ignore": ["{PREFIX}"]'
    mismatches = [finding["details"] for finding in findings if finding["code"] == "column_mismatch"]
    is_tolerant = rules.get("absolute") or rules.get("relative")
    if is_tolerant and any(each["worst"] and not each["allowed"] for each in mismatches):
        yield "integers, decimals and times stay exact unless an override names them"
    if rules.get("unordered"):
        if mismatches or len(codes & LONE_CODES.keys()) == 2:
            yield 'to see what changed in each row, name the columns that identify it: "keys": ["id"]'
    elif not rules.get("keys") and len(mismatches) > 1:
        is_mostly_wrong = any(2 * each["mismatched"] > each["total"] for each in mismatches)
        if codes & LONE_CODES.keys() or (is_mostly_wrong and len(mismatches) == statistics.compared_columns):
            yield 'rows were paired by position; if they moved, add "keys": ["id"] or "unordered": true'
