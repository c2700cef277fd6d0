"""The text summary of a report. The mode says what broke; core frames, bounds and escapes it."""

import json
from collections.abc import Mapping
from typing import Any

from json_regress.canonical import dumps_line
from json_regress.config.modes import load_mode
from json_regress.jsontext import parse_number
from json_regress.plugins.hooks import Summary
from json_regress.reporting.findings import UnusedRule, listed_statistic
from json_regress.reporting.shares import left_out_lines, shares
from json_regress.terminal import counted, paint, printable

NO_MODE = "unknown"
"""The `mode` of a report whose run failed before one was found."""
MIXED_MODES = "mixed"
"""The `mode` of a report on directories in which several ran."""
UNUSED_RULES = "unused_rules"
"""The statistic in which a mode lists the entries of its rules that selected nothing."""
MAX_LINES = 120
MAX_LINE_LENGTH = 1000
LINES_FOR_A_FILE = 8
"""A file's summary of up to this many lines is never cut in that of its directory."""
_FINDINGS_SHOWN = 10
_FILES_DESCRIBED = 10
_FILES_NAMED = 20
_LINES_FOR_ALL_FILES = _FILES_DESCRIBED * LINES_FOR_A_FILE
_COLOURS = {"match": "green", "mismatch": "red", "error": "yellow"}
_FILE_KINDS = {"missing_file": "missing from ACTUAL", "unexpected_file": "only in ACTUAL"}

Fields = Mapping[str, Any]


def summarise(
    report: Fields, files: Mapping[str, Fields] | None, colour: bool = False, in_full: bool = False
) -> list[str]:
    """The lines of a comparison's summary, safe to print, with terminal colours if `colour` is true.

    The first starts with the status, as in `MISMATCH  json  1 difference`. The rest are indented.
    For directories, `files` has the report of each file that differs, as if it had been compared alone.
    For any other inputs it is None.
    `in_full` asks for every finding that the report has, as `--all` does.
    """
    fields = as_stored(report)
    summary = _describe(fields, in_full) if files is None else _describe_directories(fields, files, in_full)
    status = report["status"].upper()
    head = [paint(status, "bold", _COLOURS[report["status"]]) if colour else status]
    if report["mode"] != NO_MODE:
        head.append(safe_line(report["mode"]))
    lines = ["  ".join([*head, safe_line(summary.headline)]).rstrip()]
    shown = summary.lines if in_full else summary.lines[:MAX_LINES]
    lines += [f"  {safe_line(line)}".rstrip() for line in shown]
    if len(summary.lines) > len(shown):
        lines.append(f"  and {len(summary.lines) - len(shown):,} more lines: --all prints them")
    unused = _unused_rules(listed_statistic(fields["statistics"], UNUSED_RULES, UnusedRule), in_full)
    return lines + [f"  {safe_line(line)}" for line in unused]


def as_stored(report: Fields) -> dict[str, Any]:
    """A copy for a mode's hooks, with the same types and order of keys as in a report read from a file."""
    fields: dict[str, Any] = json.loads(dumps_line(report), parse_float=parse_number)
    return fields


def is_about_whole_file(finding: dict[str, Any]) -> bool:
    """Whether core made this finding, and not the file's mode."""
    return finding["code"] in (*_FILE_KINDS, "file_mismatch", "ignored_difference")


def key_values(fields: dict[str, Any]) -> str:
    """A location or details on one line: `row 3, column "accuracy"`."""
    return ", ".join(f"{key} {dumps_line(value)}" for key, value in fields.items())


def safe_line(line: str) -> str:
    """Bounded, and safe to print."""
    return printable(line if len(line) <= MAX_LINE_LENGTH else line[:MAX_LINE_LENGTH] + "...")


def _unused_rules(notices: list[dict[str, Any]], in_full: bool) -> list[str]:
    lines = []
    for notice in notices if in_full else notices[:_FINDINGS_SHOWN]:
        hint = f"; {notice['hint']}" if notice.get("hint") else ""
        lines.append(f"{notice['rule']}: {dumps_line(notice['entry'])} selected nothing{hint}")
    if len(notices) > len(lines):
        lines.append(f"and {len(notices) - len(lines):,} more that selected nothing: --all names them")
    return lines


def _is_failure(report: dict[str, Any]) -> bool:
    return report["status"] == "error" and "message" in report["first_difference"]["details"]


def _describe(report: dict[str, Any], in_full: bool) -> Summary:
    total = report["findings_total"]
    if _is_failure(report):
        first = report["first_difference"]
        return Summary(first["code"], [str(first["details"]["message"]), *_list(report, in_full)[1:]])
    plugin = load_mode(report["mode"])
    own: Summary | None = plugin.call("summary", Summary, report=report, in_full=in_full)
    if own is not None:
        with plugin.guard():
            return Summary(str(own.headline), [str(line) for line in own.lines])
    return Summary(counted(total, "finding") if total else "", _list(report, in_full))


def _list(report: dict[str, Any], in_full: bool) -> list[str]:
    dealt = shares(report, None if in_full else _FINDINGS_SHOWN)
    lines = []
    for share in dealt:
        for finding in share.findings:
            place = f" at {key_values(finding['location'])}" if finding["location"] else ""
            details = f": {key_values(finding['details'])}" if finding["details"] else ""
            lines.append(finding["code"] + place + details)
    return lines + left_out_lines(report, dealt, in_full)


def _describe_directories(report: dict[str, Any], files: Mapping[str, Fields], in_full: bool) -> Summary:
    statistics = report["statistics"]
    if _is_failure(report) and "file" not in report["first_difference"]["location"]:
        return _describe(report, in_full)
    total, differing = statistics["total_files"], statistics["differing_files"]
    headline = counted(total, "file")
    if differing:
        headline = f"{differing:,} of {headline} {'failed' if report['status'] == 'error' else 'differ'}"
    if statistics["ignored_files"]:
        headline += f", {statistics['ignored_files']:,} ignored"
    lines = []
    described = len(files) if in_full else _FILES_DESCRIBED
    summaries = {name: describe_file(files[name], in_full) for name in list(files)[:described]}
    room = _room_for_each([len(summary.lines) for summary in summaries.values()])
    for name, summary in summaries.items():
        shown = summary.lines if in_full else summary.lines[:room]
        lines.append(f"file {dumps_line(name)}: {summary.headline}")
        lines += [f"  {line}" for line in shown]
        if left_out := len(summary.lines) - len(shown):
            lines.append(f"  and {counted(left_out, 'more line')}: --all or --html shows them")
    lines += _name_files(dict(list(files.items())[described:]))
    if len(files) > described:
        lines.append("--all shows how they differ")
    if as_bytes := statistics.get("compared_as_bytes"):
        names = [
            dumps_line(file["file"]) + (f" ({file['format']})" if "format" in file else "")
            for file in as_bytes["files"]
        ]
        if as_bytes["total"] > len(names):
            names.append(f"and {as_bytes['total'] - len(names):,} more")
        lines.append(f"compared byte for byte: {', '.join(names)}")
    return Summary(headline, lines)


def _room_for_each(lengths: list[int]) -> int:
    """The most lines that one file may show. What the short summaries do not use goes to the long ones."""
    room = _LINES_FOR_ALL_FILES
    while room > 1 and sum(min(length, room) for length in lengths) > _LINES_FOR_ALL_FILES:
        room -= 1
    return room


def _name_files(files: Mapping[str, Fields]) -> list[str]:
    """A line for each kind of difference, so that many files of one kind hide none of another."""
    kinds: dict[str, list[str]] = {}
    for name, report in files.items():
        kind = _FILE_KINDS.get(report["first_difference"]["code"], "differing")
        kinds.setdefault("failed" if report["status"] == "error" else kind, []).append(name)
    lines = []
    for kind, names in kinds.items():
        line = (
            f"{counted(len(names), 'more file')}, {kind}: {', '.join(map(dumps_line, names[:_FILES_NAMED]))}"
        )
        if len(names) > _FILES_NAMED:
            line += f" and {len(names) - _FILES_NAMED:,} others, which --all names"
        lines.append(line)
    return lines


def describe_file(fields: Fields, in_full: bool = False) -> Summary:
    """What differs in one file of a directory. The text is not yet safe to print."""
    report = as_stored(fields)
    first = report["first_difference"]
    if not is_about_whole_file(first):
        return _describe(report, in_full)
    if first["code"] in _FILE_KINDS:
        return Summary(f"is {_FILE_KINDS[first['code']]}")
    details = first["details"]
    if first["code"] == "ignored_difference":
        advice = 'to let that pass, move the rule to a `files` entry for this file, or for "**"'
        cause = f"{key_values(details['rules'])} may be meant only for mode '{details['mode']}'"
        return Summary("differs only in what the rules ignore", [cause, advice])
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


def diff_of_file(details: dict[str, Any]) -> list[str]:
    """The lines at which two text files first differ, as the `diff` of a page's row."""
    signs = {"expected_lines": "-", "actual_lines": "+"}
    return [
        f"{sign} {text}".removesuffix("\n") for side, sign in signs.items() for text in details.get(side, ())
    ]
