"""A finding in words. The summary and the page both take their wording from here."""

import unicodedata
from collections.abc import Callable
from decimal import Decimal
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import msgspec

from json_regress.jsontext import EXACT, shown_briefly
from json_regress.plugin import listed_findings
from json_regress_json.compare.findings import Finding, Group, Location, MovedArray, Statistics, Values
from json_regress_json.compare.raw import encode, type_name
from json_regress_json.rules.paths import parse_path

_LINE_VALUE_WIDTH = 60
_SHOWN_CODE_POINTS = 3


class Described(NamedTuple):
    expected: str
    actual: str
    remark: str
    """What the two values do not show at a glance: the size of an error, or characters that look alike."""


Describe = Callable[[Finding, int], Described]
"""Words a finding, in about so many characters for each value."""


def read_mismatch(report: dict[str, Any]) -> tuple[list[Finding], list[Group], list[MovedArray]]:
    """The findings that a report lists, the groups of all its findings, and the arrays that moved."""
    findings = msgspec.convert(listed_findings(report), list[Finding])
    statistics = msgspec.convert(report["statistics"], Statistics)
    return findings, statistics.patterns or [], statistics.moved or []


def describe(finding: Finding, width: int) -> Described:
    """Word a finding whose details are `Values`. Of long strings it shows where they start to differ."""
    values = msgspec.convert(finding.details, Values)
    if "text" in values.expected or "text" in values.actual:  # it has NaN or infinity
        return Described(shown_briefly(values.expected, width), shown_briefly(values.actual, width), "")
    expected, actual = values.expected.get("value"), values.actual.get("value")
    if isinstance(expected, str) and isinstance(actual, str):
        same = _shared_start(expected, actual)
        start = same - width // 4 if same > width // 2 and max(len(expected), len(actual)) > width else 0
        excerpts = _excerpt(expected, start, width), _excerpt(actual, start, width)
        return Described(*excerpts, _lookalikes(expected, actual))
    remark = ""
    if type_name(expected) == type_name(actual) == "number":
        error = EXACT.subtract(Decimal(str(expected)), Decimal(str(actual)))
        remark = f"error {abs(float(error)):.6g}"
    return Described(shown_briefly(values.expected, width), shown_briefly(values.actual, width), remark)


def describe_place(location: Location) -> str:
    """Such as `/1/score (line 2, /0/score in actual)`."""
    notes = []
    if location.line is not msgspec.UNSET:
        notes.append(f"line {location.line}")
    if location.actual_path not in (msgspec.UNSET, location.path):
        notes.append(f"{location.actual_path} in actual")
    place = location.path or "(root)"
    return f"{place} ({', '.join(notes)})" if notes else place


def summary_line(finding: Finding, groups: list[Group], describe: Describe) -> str:
    """Such as `/score  expected 0.8  actual 0.7  error 0.1, outside absolute 0.001`."""
    expected, actual, remark = describe(finding, _LINE_VALUE_WIDTH)
    place = describe_place(finding.location)
    remarks = [remark]
    match finding.code:
        case "missing":
            return f"{place}  missing {expected}"
        case "unexpected":
            return f"{place}  unexpected {actual}"
        case "matcher_mismatch":
            remarks = ["refused by the matcher"]  # how far it is from expected does not matter
        case "type_mismatch":
            remarks.append("another type")
        case "outside_tolerance":
            remarks.append(f"outside {_tolerance_at(finding.location.path, groups)}")
    return f"{place}  expected {expected}  actual {actual}  {', '.join(filter(None, remarks))}"


def _tolerance_at(path: str, groups: list[Group]) -> str:
    """The limits that applied at a path, if the findings of its pattern all had the same."""
    fitting = [
        group for group in groups if group.code == "outside_tolerance" and _selects(group.pattern, path)
    ]
    tolerance = fitting[0].tolerance if len(fitting) == 1 else None
    if tolerance is None:
        return "the tolerance"
    limits = {"absolute": tolerance.absolute, "relative": tolerance.relative}
    text = " or ".join(f"{name} {limit:g}" for name, limit in limits.items() if limit) or "the tolerance"
    return f"{text} ({tolerance.better} is better)" if tolerance.better else text


def _selects(pattern: str, path: str) -> bool:
    """For a group's pattern, which has only names and wildcards."""
    segments, steps = parse_path(pattern), parse_path(path)
    return len(segments) == len(steps) and all(
        segment.name in (None, step.name) for segment, step in zip(segments, steps, strict=True)
    )


def _shared_start(expected: str, actual: str) -> int:
    return sum(takewhile(bool, map(eq, expected, actual)))


def _excerpt(text: str, start: int, width: int) -> str:
    quoted = encode(text[start : start + width]).decode()
    return ("..." if start else "") + quoted + ("..." if start + width < len(text) else "")


def _lookalikes(expected: str, actual: str) -> str:
    """Name the characters that differ, if a reader could take them for the same."""
    start = _shared_start(expected, actual)
    end = _shared_start(expected[start:][::-1], actual[start:][::-1])
    parts = expected[start : len(expected) - end], actual[start : len(actual) - end]
    both = "".join(parts)
    same_to_read = unicodedata.normalize("NFKC", expected) == unicodedata.normalize("NFKC", actual)
    if same_to_read or both.isspace() or (len(both) <= _SHOWN_CODE_POINTS and not both.isascii()):
        return f"at character {start + 1}: {_code_points(parts[0])} against {_code_points(parts[1])}"
    return ""


def _code_points(text: str) -> str:
    return " ".join(f"U+{ord(character):04X}" for character in text[:_SHOWN_CODE_POINTS]) or "nothing"
