"""The mode's part of the page: the findings with both values, with a share for each pattern."""

from typing import Any

import msgspec

from json_regress.blocks import MAX_ROWS, Block, Row, Table
from json_regress.plugin import left_out_note
from json_regress_json.compare.findings import Group, Statistics
from json_regress_json.render.findings import describe, describe_place, in_natural_order, shares_by_pattern

_VALUE_WIDTH = 200


def view(report: dict[str, Any]) -> list[Block]:
    """The tables for one pair's report."""
    total = report["findings_total"]
    if not total:
        return []
    shares = shares_by_pattern(report, MAX_ROWS)
    rows: list[Row] = []
    # A pattern with one finding says no more than its path, so those stand together under their code.
    by_heading: dict[str, list[dict[str, Any]]] = {}
    for share in shares:
        by_heading.setdefault(share.heading if share.total > 1 else share.code, []).extend(share.findings)
    for heading, findings in by_heading.items():
        for finding in in_natural_order(findings):
            expected, actual, remark, diff = describe(finding, _VALUE_WIDTH)
            cells = [describe_place(finding), expected, actual, remark]
            rows.append(Row(cells, heading, diff=diff))
    columns = ["Path", "Expected", "Actual", "Difference"]
    note = left_out_note(report, len(rows))
    blocks: list[Block] = [Table("Findings", columns, rows, total, note, lists_findings=True, sides=(1, 2))]
    groups = msgspec.convert(report["statistics"], Statistics).patterns or []
    if total > len(rows) or any(share.total > 1 for share in shares):
        note = "These count every finding, listed or not."
        if others := total - sum(group.count for group in groups):
            note += f" Another {others:,} are in smaller groups, as under Findings."
        columns = ["Pattern", "Finding", "Count", "Largest error"]
        blocks.insert(0, Table("By pattern", columns, list(map(_group_row, groups)), note=note))
    return blocks


def _group_row(group: Group) -> Row:
    error = "" if group.max_absolute_error is None else f"{group.max_absolute_error:g}"
    return Row([group.pattern, group.code, f"{group.count:,}", error])
