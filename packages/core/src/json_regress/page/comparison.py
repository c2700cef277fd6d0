"""The page of a comparison: the summary, the mode's own view, the findings and the rules."""

from typing import Any

import msgspec

from json_regress import canonical
from json_regress.blocks import Block, Row, Table, Text
from json_regress.engine.comparison import Comparison
from json_regress.inputs import Source
from json_regress.page.document import render_page
from json_regress.reporting.findings import listed_findings
from json_regress.reporting.report import Report
from json_regress.reporting.summary import is_about_whole_file, key_values, report_of_file, summarise

_FILES_DRAWN = 4
_SUMMARY_FIRST_UP_TO = 12


def comparison_page(report: Report, title: str, comparison: Comparison | None) -> str:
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
    if comparison and comparison.setup.plugin:
        with comparison.setup.plugin.guard():
            return render_page(report.status, title, blocks)
    return render_page(report.status, title, blocks)


def _views(fields: dict[str, Any], comparison: Comparison) -> list[Block]:
    plugin, rules = comparison.setup.plugin, comparison.setup.rules
    assert plugin is not None

    def view(expected: Source, actual: Source, report: dict[str, Any]) -> list[Block]:
        return plugin.call("view", list, expected=expected, actual=actual, rules=rules, report=report) or []

    if not comparison.by_file:
        return view(comparison.expected, comparison.actual, fields)
    blocks: list[Block] = []
    for entry in fields["statistics"]["files"][:_FILES_DRAWN]:
        name, own = entry["file"], report_of_file(fields, entry)
        if own["first_difference"] and not is_about_whole_file(own["first_difference"]):
            drawn = view(comparison.expected.child(name), comparison.actual.child(name), own)
            with plugin.guard():
                blocks += [msgspec.structs.replace(b, title=f"{name}: {b.title}".rstrip(": ")) for b in drawn]
    return blocks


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
