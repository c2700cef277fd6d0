"""The mode's part of the page: the findings with both values, grouped by the container that holds them."""

from typing import Any

from json_regress.blocks import MAX_TEXT, Block, Row, Table
from json_regress.plugin import listed_findings
from json_regress_json.render.summary import describe_place
from json_regress_json.render.wording import describe_difference, describe_values

_VALUE_WIDTH = MAX_TEXT // 2


def view(report: dict[str, Any]) -> list[Block]:
    total = report["findings_total"]
    if not total:
        return []
    findings = listed_findings(report)
    by_container: dict[str, list[Row]] = {}
    for finding in findings:
        container = finding["location"]["path"].rpartition("/")[0] or "(root)"
        by_container.setdefault(container, []).append(_row(finding, container, finding is findings[0]))
    rows = [row for group in by_container.values() for row in group]
    columns = ["Path", "Finding", "Expected", "Actual", "Difference"]
    blocks: list[Block] = [Table("Findings", columns, rows, total, lists_findings=True)]
    groups = report["statistics"]["patterns"]
    if len(groups) < total:
        note = "These count every finding, also those past max_findings."
        columns = ["Pattern", "Finding", "Count", "Largest error"]
        blocks.insert(0, Table("By pattern", columns, list(map(_group_row, groups)), note=note))
    return blocks


def _row(finding: dict[str, Any], container: str, is_first: bool) -> Row:
    details = finding["details"]
    values = describe_values(details, _VALUE_WIDTH)
    cells = [describe_place(finding["location"]), finding["code"], *values, describe_difference(details)]
    return Row(cells, container, is_first)


def _group_row(group: dict[str, Any]) -> Row:
    error = f"{group['max_absolute_error']:g}" if "max_absolute_error" in group else ""
    return Row([group["pattern"], group["code"], f"{group['count']:,}", error])
