"""The mode's part of the page: the findings with both values, grouped by the container that holds them."""

from typing import Any

from json_regress.blocks import MAX_TEXT, Block, Row, Table
from json_regress_json.compare.findings import Group
from json_regress_json.render.findings import Describe, describe, describe_place, read_mismatch

_VALUE_WIDTH = MAX_TEXT // 2


def view(report: dict[str, Any], describe: Describe = describe) -> list[Block]:
    """The tables for one pair's report. A mode with findings of other kinds passes its own `describe`."""
    total = report["findings_total"]
    if not total:
        return []
    findings, groups, _ = read_mismatch(report)
    by_container: dict[str, list[Row]] = {}
    for finding in findings:
        container = finding.location.path.rpartition("/")[0] or "(root)"
        cells = [describe_place(finding.location), finding.code, *describe(finding, _VALUE_WIDTH)]
        by_container.setdefault(container, []).append(Row(cells, container, finding is findings[0]))
    rows = [row for group in by_container.values() for row in group]
    columns = ["Path", "Finding", "Expected", "Actual", "Difference"]
    blocks: list[Block] = [Table("Findings", columns, rows, total, lists_findings=True)]
    if len(groups) < total:
        note = "These count every finding, also those past max_findings."
        columns = ["Pattern", "Finding", "Count", "Largest error"]
        blocks.insert(0, Table("By pattern", columns, list(map(_group_row, groups)), note=note))
    return blocks


def _group_row(group: Group) -> Row:
    error = "" if group.max_absolute_error is None else f"{group.max_absolute_error:g}"
    return Row([group.pattern, group.code, f"{group.count:,}", error])
