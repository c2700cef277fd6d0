"""The page of a comparison: the summary, the mode's own view, the findings and the rules."""

from typing import Any

import msgspec

from json_regress import canonical
from json_regress.blocks import Block, Row, Table, Text
from json_regress.engine.comparison import Comparison
from json_regress.inputs import Source
from json_regress.page.document import render_page
from json_regress.plugins.manager import Blame
from json_regress.reporting.findings import listed_findings
from json_regress.reporting.report import Report
from json_regress.reporting.summary import is_about_whole_file, key_values, report_of_file, summarise

_FILES_DRAWN = 4
_SUMMARY_FIRST_UP_TO = 12


def comparison_page(report: Report, title: str, comparison: Comparison | None) -> str:
    """The HTML of a report. Without the `comparison` that gave it, the page has no charts."""
    fields = report.to_exact_dict()
    views = _views(fields, comparison) if comparison and report.status != "error" else []
    head, *lines = summarise(report)
    summary = [Text([line.removeprefix("  ") for line in lines], preformatted=True)] if lines else []
    blocks: list[Block] = [Text([head.partition("  ")[2].replace("  ", ": ", 1)])]
    if len(lines) <= _SUMMARY_FIRST_UP_TO or not views:
        blocks += [*summary, *views]
    else:
        # A long summary would push the pictures off the first screen, and mostly repeats them.
        blocks += [*views, msgspec.structs.replace(summary[0], title="Summary")]
    listed = any(isinstance(block, Table) and block.lists_findings for block in views)
    if fields["findings_total"] and (not listed or (comparison and comparison.by_file)):
        blocks.append(_findings(fields))
    if fields["rules"] is not None:
        blocks.append(Text(canonical.dumps(fields["rules"]).splitlines(), "Rules", preformatted=True))
    # Only a mode's own blocks can be malformed.
    with Blame(report["mode"]):
        return render_page(report.status, title, blocks)


def _views(fields: dict[str, Any], comparison: Comparison) -> list[Block]:
    """The blocks that the mode draws, or for directories those of the first few files that differ."""
    if not comparison.by_file:
        return _view(comparison, comparison.expected, comparison.actual, fields)
    blocks: list[Block] = []
    for entry in fields["statistics"]["files"][:_FILES_DRAWN]:
        name, report = entry["file"], report_of_file(fields, entry)
        if report["first_difference"] and not is_about_whole_file(report["first_difference"]):
            drawn = _view(comparison, *comparison.sides_of(name), report)
            with Blame(report["mode"]):
                for block in drawn:
                    blocks.append(msgspec.structs.replace(block, title=f"{name}: {block.title}".rstrip(": ")))
    return blocks


def _view(comparison: Comparison, expected: Source, actual: Source, report: dict[str, Any]) -> list[Block]:
    resolution = comparison.resolution_of(expected, actual)
    if resolution is None:
        return []
    mode, rules = resolution.mode, resolution.rules
    return mode.call("view", list, expected=expected, actual=actual, rules=rules, report=report) or []


def _findings(fields: dict[str, Any]) -> Table:
    rows: list[Row] = []
    for finding in listed_findings(fields):
        place = dict(finding["location"])
        file = str(place.pop("file", ""))
        cells = [finding["code"], key_values(place), key_values(finding["details"])]
        rows.append(Row(cells, group=file, marked=not rows))
    return Table(
        "Findings", ["Code", "Where", "Details"], rows, fields["findings_total"], lists_findings=True
    )
