"""The text summary of a report. The mode says what broke; core frames, bounds and escapes it."""

import json
from collections.abc import Mapping
from typing import Any

from json_regress.canonical import dumps_line
from json_regress.config.modes import load_mode
from json_regress.jsontext import parse_number
from json_regress.plugins.hooks import Summary
from json_regress.reporting.findings import listed_findings
from json_regress.terminal import counted, paint, printable

NO_MODE = "unknown"
"""The `mode` of a report whose run failed before one was found."""
MIXED_MODES = "mixed"
"""The `mode` of a report on directories in which several ran."""
BYTES = "bytes"
"""The `mode` of a report on directories in which none ran."""
UNUSED_RULES = "unused_rules"
"""The statistic in which a mode lists the entries of its rules that selected nothing."""
MAX_LINES = 120
MAX_LINE_LENGTH = 1000
_FINDINGS_SHOWN = 10
_LINES_FOR_A_FILE = 8
_COLOURS = {"match": "green", "mismatch": "red", "error": "yellow"}
_FILE_CODES = {"missing_file": "is missing from ACTUAL", "unexpected_file": "is only in ACTUAL"}


def summarise(report: Mapping[str, Any], colour: bool = False) -> list[str]:
    """The lines of a comparison's summary, safe to print, with terminal colours if `colour` is true.

    The first starts with the status, as in `MISMATCH  json  1 difference`. The rest are indented.
    """
    # A mode gets its own copy, with the same types and order of keys as in a report read from a file.
    fields = json.loads(dumps_line(report), parse_float=parse_number)
    summary = _describe_directories(fields) if is_by_file(fields) else _describe(fields)
    status = report["status"].upper()
    head = [paint(status, "bold", _COLOURS[report["status"]]) if colour else status]
    if report["mode"] != NO_MODE:
        head.append(_safe(report["mode"]))
    lines = ["  ".join([*head, _safe(summary.headline)]).rstrip()]
    lines += [f"  {_safe(line)}".rstrip() for line in summary.lines[:MAX_LINES]]
    if len(summary.lines) > MAX_LINES:
        lines.append(f"  and {len(summary.lines) - MAX_LINES:,} more lines")
    return lines + [f"  {_safe(line)}" for line in _unused_rules(fields["statistics"].get(UNUSED_RULES, []))]


def is_by_file(report: dict[str, Any]) -> bool:
    """Whether this is the report of two directories."""
    return {"total_files", "differing_files", "files"} <= set(report["statistics"])


def report_of_file(report: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """One file's share of the report of two directories, as if it had been compared alone."""
    findings = [
        {**finding, "location": {key: value for key, value in finding["location"].items() if key != "file"}}
        for finding in listed_findings(report)
        if finding["location"].get("file") == entry["file"]
    ]
    return report | {
        "mode": entry.get("mode", report["mode"]),
        "rules": entry.get("rules", report["rules"]),
        "status": entry["status"],
        "exit_code": 2 if entry["status"] == "error" else 1,
        "findings": findings,
        "findings_total": entry["findings_total"],
        "findings_truncated": len(findings) < entry["findings_total"],
        "first_difference": findings[0] if findings else None,
        "statistics": entry["statistics"],
    }


def is_about_whole_file(finding: dict[str, Any]) -> bool:
    """Whether core made this finding, for a file that is on one side only or that no mode takes."""
    return finding["code"] in (*_FILE_CODES, "file_mismatch")


def key_values(fields: dict[str, Any]) -> str:
    """A location or details on one line: `row 3, column "accuracy"`."""
    return ", ".join(f"{key} {dumps_line(value)}" for key, value in fields.items())


def _safe(line: str) -> str:
    return printable(line if len(line) <= MAX_LINE_LENGTH else line[:MAX_LINE_LENGTH] + "...")


def _unused_rules(notices: list[dict[str, Any]]) -> list[str]:
    lines = []
    for notice in notices[:_FINDINGS_SHOWN]:
        hint = f"; {notice['hint']}" if notice.get("hint") else ""
        lines.append(f"{notice['rule']}: {dumps_line(notice['entry'])} selected nothing{hint}")
    if len(notices) > len(lines):
        lines.append(f"and {len(notices) - len(lines):,} more that selected nothing")
    return lines


def _is_failure(report: dict[str, Any]) -> bool:
    return report["status"] == "error" and "message" in report["first_difference"]["details"]


def _describe(report: dict[str, Any]) -> Summary:
    total = report["findings_total"]
    if _is_failure(report):
        first, *rest = listed_findings(report)
        return Summary(first["code"], [str(first["details"]["message"]), *_list(rest, total - 1)])
    plugin = load_mode(report["mode"])
    own: Summary | None = plugin.call("summary", Summary, report=report)
    if own is not None:
        with plugin.guard():
            return Summary(str(own.headline), [str(line) for line in own.lines])
    return Summary(counted(total, "finding") if total else "", _list(listed_findings(report), total))


def _list(findings: list[dict[str, Any]], total: int) -> list[str]:
    lines = []
    for finding in findings[:_FINDINGS_SHOWN]:
        place = f" at {key_values(finding['location'])}" if finding["location"] else ""
        details = f": {key_values(finding['details'])}" if finding["details"] else ""
        lines.append(finding["code"] + place + details)
    if total > len(lines):
        lines.append(f"and {total - len(lines):,} more")
    return lines


def _describe_directories(report: dict[str, Any]) -> Summary:
    statistics = report["statistics"]
    if _is_failure(report) and "file" not in report["first_difference"]["location"]:
        return _describe(report)
    total, differing = statistics["total_files"], statistics["differing_files"]
    headline = counted(total, "file")
    if differing:
        headline = f"{differing:,} of {headline} {'failed' if report['status'] == 'error' else 'differ'}"
    if statistics["ignored_files"]:
        headline += f", {statistics['ignored_files']:,} ignored"
    lines = []
    for entry in statistics["files"]:
        summary = _describe_file(report_of_file(report, entry))
        lines.append(f"file {dumps_line(entry['file'])}: {summary.headline}")
        lines += [f"  {line}" for line in summary.lines[:_LINES_FOR_A_FILE]]
        if len(summary.lines) > _LINES_FOR_A_FILE:
            lines.append("  ... (compare this file alone for the rest)")
    if differing > len(statistics["files"]):
        lines.append(f"and {counted(differing - len(statistics['files']), 'more file')}")
    if as_bytes := statistics.get("compared_as_bytes"):
        names = [
            dumps_line(file["file"]) + (f" ({file['format']})" if "format" in file else "")
            for file in as_bytes["files"]
        ]
        if as_bytes["total"] > len(names):
            names.append(f"and {as_bytes['total'] - len(names):,} more")
        lines.append(f"compared byte for byte: {', '.join(names)}")
    return Summary(headline, lines)


def _describe_file(report: dict[str, Any]) -> Summary:
    first = report["first_difference"]
    if first is None:
        return Summary(counted(report["findings_total"], "finding"))
    if not is_about_whole_file(first):
        return _describe(report)
    if first["code"] in _FILE_CODES:
        return Summary(_FILE_CODES[first["code"]])
    details = first["details"]
    if "line" not in details:
        template = "differs from byte {offset:,} ({expected_size:,} bytes expected, {actual_size:,} actual)"
        return Summary(template.format(**details))
    lines = [
        f"{side:8} {dumps_line(text)}"
        for side in ("expected", "actual")
        for text in details.get(f"{side}_lines", ())
    ]
    headline = f"differs from line {details['line']:,}"
    return Summary(headline, lines or ["the text is not shown, since it may hold what the rules ignore"])
