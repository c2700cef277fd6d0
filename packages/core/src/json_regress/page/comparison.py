"""The page of a comparison: the summary, the mode's own view, the findings and the rules."""

from typing import Any

import msgspec

from json_regress import canonical
from json_regress.blocks import MAX_ROWS, Block, Panels, Row, Table, Text
from json_regress.engine.comparison import Comparison
from json_regress.inputs import Source
from json_regress.page.document import render_page
from json_regress.plugins.manager import Blame
from json_regress.reporting.result import Result
from json_regress.reporting.shares import left_out_note, shares
from json_regress.reporting.summary import (
    LINES_FOR_A_FILE,
    as_stored,
    describe_file,
    diff_of_file,
    is_about_whole_file,
    key_values,
    safe_line,
)

_FILES_DRAWN = 50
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
    """A table of the files that differ, and then what their modes draw of each."""
    differing = result.differing_files()
    rows = []
    reports = {}
    for name, file in list(differing.items())[:MAX_ROWS]:
        report = as_stored(file.fields())
        summary = describe_file(report)
        what = summary.lines[0] if file.status == "error" and summary.lines else summary.headline
        is_whole = is_about_whole_file(report["first_difference"])
        diff = diff_of_file(report["first_difference"]["details"]) if is_whole else []
        rows.append(Row([name, file.status, f"{file.findings.total:,}", what], diff=diff))
        if file.status != "error" and not is_whole:
            reports[name] = report
    if not rows:
        return []
    note = "--junit names them all." if len(rows) < len(differing) else ""
    table = Table("Files that differ", ["File", "Status", "Findings", "What"], rows, len(differing), note)
    if not (comparison and reports):
        return [table]
    panels = ((name, _file(comparison, name, reports[name])) for name in list(reports)[:_FILES_DRAWN])
    return [table, Panels("Each file", panels, len(reports), "For another, compare that file alone.")]


def _file(comparison: Comparison, name: str, report: dict[str, Any]) -> list[Block]:
    blocks = _view(comparison, *comparison.sides_of(name), report)
    if not _lists_findings(blocks):
        blocks.append(_findings(report))
    # The directory's summary may cut a long one, whose advice comes last.
    lines = describe_file(report).lines
    if len(lines) > LINES_FOR_A_FILE:
        blocks.append(Text(list(map(safe_line, lines)), "Summary", preformatted=True))
    with Blame(report["mode"]):
        return [
            msgspec.structs.replace(block, title=f"{name}: {block.title}".rstrip(": ")) for block in blocks
        ]


def _lists_findings(blocks: list[Block]) -> bool:
    return any(isinstance(block, Table) and block.lists_findings for block in blocks)


def _view(comparison: Comparison, expected: Source, actual: Source, report: dict[str, Any]) -> list[Block]:
    resolution = comparison.resolution_of(expected, actual)
    if resolution is None:
        return []
    mode, rules = resolution.mode, resolution.rules
    return mode.call("view", list, expected=expected, actual=actual, rules=rules, report=report) or []


def _findings(report: dict[str, Any]) -> Table:
    rows: list[Row] = []
    for share in shares(report, MAX_ROWS):
        for finding in share.findings:
            cells = [finding["code"], key_values(finding["location"]), key_values(finding["details"])]
            rows.append(Row(cells, marked=not rows))
    total, note = report["findings_total"], left_out_note(report, len(rows))
    return Table("Findings", ["Code", "Where", "Details"], rows, total, note, lists_findings=True)
