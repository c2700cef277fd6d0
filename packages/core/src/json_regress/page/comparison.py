"""The page of a comparison: the summary, the mode's own view, the findings and the rules."""

from typing import Any

import msgspec

from json_regress import canonical
from json_regress.blocks import MAX_ROWS, Block, Row, Table, Text
from json_regress.engine.comparison import Comparison
from json_regress.inputs import Source
from json_regress.page.document import render_page
from json_regress.plugins.manager import Blame
from json_regress.reporting.findings import listed_findings
from json_regress.reporting.result import Result
from json_regress.reporting.summary import as_stored, describe_file, is_about_whole_file, key_values

_FILES_DRAWN = 10
_SUMMARY_FIRST_UP_TO = 12


def comparison_page(result: Result, title: str, comparison: Comparison | None) -> str:
    """The HTML of a result. Without the `comparison` that gave it, the page has no charts."""
    fields = as_stored(result.fields())
    views: list[Block] = []
    if result.files:
        views = _files(result, comparison)
    elif comparison and result.status != "error":
        views = _view(comparison, comparison.expected, comparison.actual, fields)
    head, *lines = result.summary().splitlines()
    summary = [Text([line.removeprefix("  ") for line in lines], preformatted=True)] if lines else []
    blocks: list[Block] = [Text([head.partition("  ")[2].replace("  ", ": ", 1)])]
    if len(lines) <= _SUMMARY_FIRST_UP_TO or not views:
        blocks += [*summary, *views]
    else:
        # A long summary would push the pictures off the first screen, and mostly repeats them.
        blocks += [*views, msgspec.structs.replace(summary[0], title="Summary")]
    if fields["findings_total"] and not _lists_findings(views) and not result.files:
        blocks.append(_findings(fields))
    if fields["rules"] is not None:
        blocks.append(Text(canonical.dumps(fields["rules"]).splitlines(), "Rules", preformatted=True))
    # Only a mode's own blocks can be malformed.
    with Blame(result.mode):
        return render_page(result.status, title, blocks)


def _files(result: Result, comparison: Comparison | None) -> list[Block]:
    """A table of the files that differ, and then what their modes draw of the first few."""
    differing = result.differing_files()
    rows = []
    drawn: list[Block] = []
    files_drawn = 0
    for name, file in list(differing.items())[:MAX_ROWS]:
        report = as_stored(file.fields())
        summary = describe_file(report)
        what = summary.lines[0] if file.status == "error" and summary.lines else summary.headline
        rows.append(Row([name, file.status, f"{file.findings.total:,}", what]))
        if file.status == "error" or is_about_whole_file(report["first_difference"]):
            continue
        if comparison and (files_drawn := files_drawn + 1) <= _FILES_DRAWN:
            blocks = _view(comparison, *comparison.sides_of(name), report)
            if not _lists_findings(blocks):
                blocks.append(_findings(report))
            with Blame(file.mode):
                drawn += [msgspec.structs.replace(b, title=f"{name}: {b.title}".rstrip(": ")) for b in blocks]
    if not rows:
        return []
    note = ""
    if files_drawn > _FILES_DRAWN:
        note = f"The first {_FILES_DRAWN} are shown in detail below. For another, compare that file alone."
    return [
        Table("Files that differ", ["File", "Status", "Findings", "What"], rows, len(differing), note),
        *drawn,
    ]


def _lists_findings(blocks: list[Block]) -> bool:
    return any(isinstance(block, Table) and block.lists_findings for block in blocks)


def _view(comparison: Comparison, expected: Source, actual: Source, report: dict[str, Any]) -> list[Block]:
    resolution = comparison.resolution_of(expected, actual)
    if resolution is None:
        return []
    mode, rules = resolution.mode, resolution.rules
    return mode.call("view", list, expected=expected, actual=actual, rules=rules, report=report) or []


def _findings(fields: dict[str, Any]) -> Table:
    rows: list[Row] = []
    for finding in listed_findings(fields):
        cells = [finding["code"], key_values(finding["location"]), key_values(finding["details"])]
        rows.append(Row(cells, marked=not rows))
    return Table(
        "Findings", ["Code", "Where", "Details"], rows, fields["findings_total"], lists_findings=True
    )
