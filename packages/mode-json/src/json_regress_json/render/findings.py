"""A finding in words. The summary and the page both take their wording from here."""

import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from json_regress.jsontext import EXACT, REDACTED, shown_apart
from json_regress.ordering import natural_order
from json_regress.plugin import Share, shares
from json_regress.textdiff import TextPart, diff_lines, shared_ends
from json_regress_json.compare.findings import Finding, Group, Values
from json_regress_json.compare.raw import encode, type_name
from json_regress_json.rules.paths import Segment, parse_path
from json_regress_json.values.kernel import load_kernel

_SHOWN_CODE_POINTS = 3


class Described(NamedTuple):
    expected: str
    actual: str
    remark: str
    """What the two values do not show at a glance: the size of an error, or characters that look alike."""
    diff: Sequence[str] = ()
    """For texts, the lines of `diff_lines`, if the two values do not show all that differs."""


def shares_by_pattern(report: dict[str, Any], most: int | None) -> list[Share]:
    """Give each pattern and code its share of `most` findings."""
    statistics = report["statistics"]
    known = [(group["code"], group["place"]) for group in statistics.get("finding_groups", ())]
    known = known or [(group["code"], group["pattern"]) for group in statistics.get("patterns", ())]
    # A name is a better fit than a wildcard that also selects it.
    known.sort(key=lambda group: group[1].count("*"))
    parsed = [(code, pattern, parse_path(pattern)) for code, pattern in known]

    def pattern_of(finding: dict[str, Any]) -> str:
        steps = parse_path(finding["location"]["path"])
        fitting = (
            pattern
            for code, pattern, segments in parsed
            if code == finding["code"] and _selects(segments, steps)
        )
        return next(fitting, "")

    return shares(report, most, pattern_of)


def in_natural_order(findings: Iterable[dict[str, Any]]) -> list[Finding]:
    """In the order in which people count: `/2` before `/10`."""
    return sorted(
        msgspec.convert(list(findings), list[Finding]),
        key=lambda finding: natural_order(finding.location.path),
    )


def describe(finding: Finding, width: int) -> Described:
    """Word a finding, in about `width` characters for each value, from where long ones start to differ."""
    if "expected_dtype" in finding.details:
        return _describe_typed(finding)
    values = msgspec.convert(finding.details, Values)
    if values.differing_part is not msgspec.UNSET:
        return _describe_texts(values.differing_part, width)
    sides = shown_apart(values.expected, values.actual, width)
    if "text" in values.expected or "text" in values.actual:  # it has NaN or infinity
        return Described(*sides, "")
    expected, actual = values.expected.get("value"), values.actual.get("value")
    if isinstance(expected, str) and isinstance(actual, str):
        described = _describe_texts(TextPart(0, 1, expected, actual, 0, False), width)
        # A matcher's refusal is not about expected, and a placeholder is not the text that was compared.
        is_compared = finding.code == "value_mismatch" and REDACTED not in (expected, actual)
        return described if is_compared else Described(described.expected, described.actual, "")
    remark = ""
    if type_name(expected) == type_name(actual) == "number":
        error = EXACT.subtract(Decimal(str(expected)), Decimal(str(actual)))
        remark = f"error {abs(float(error)):.6g}"
    return Described(*sides, remark)


def _describe_typed(finding: Finding) -> Described:
    """For a finding about an array, or about another value with a type that JSON lacks."""
    details = finding.details
    expected, actual = (
        f"{details[f'{side}_dtype']} {details.get(f'{side}_shape', '')}".strip()
        for side in ("expected", "actual")
    )
    remark = "another shape" if finding.code == "shape_mismatch" else "another type"
    if finding.code == "numeric_mismatch" and (kernel := load_kernel()):
        remark = kernel.call("describe_arrays", str, code=finding.code, details=details)
    return Described(expected, actual, remark)


def _describe_texts(part: TextPart, width: int) -> Described:
    expected, actual = part.expected, part.actual
    same, tail = shared_ends(expected, actual)
    is_long = bool(part.start or part.after) or max(len(expected), len(actual)) > width
    start = same - width // 4 if is_long and same > width // 2 else 0
    quoted = _excerpt(part, expected, start, width), _excerpt(part, actual, start, width)
    remark = _lookalikes(part)
    if not remark and is_long:
        remark = f"from character {part.start + same + 1:,}"
    has_lines = part.line > 1 or "\n" in expected.strip() or "\n" in actual.strip()
    # One line needs a diff only if the excerpts end before its differences do.
    goes_on = is_long and (part.differs_after or max(len(expected), len(actual)) - tail > start + width)
    return Described(*quoted, remark, diff_lines(part) if has_lines or goes_on else ())


def describe_place(finding: Finding) -> str:
    """Such as `/1/score (id=7, line 2, /0/score in actual)`."""
    location = finding.location
    notes = [finding.details["key"]] if "key" in finding.details else []
    if location.line is not msgspec.UNSET:
        notes.append(f"line {location.line}")
    if location.actual_path not in (msgspec.UNSET, location.path):
        notes.append(f"{location.actual_path} in actual")
    place = location.path or "(root)"
    return f"{place} ({', '.join(notes)})" if notes else place


def summary_line(finding: Finding, groups: list[Group], described: Described) -> str:
    """Such as `/score  expected 0.8  actual 0.7  error 0.1, outside absolute 0.001`."""
    expected, actual, remark, _ = described
    place = describe_place(finding)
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
        group
        for group in groups
        if group.code == "outside_tolerance" and _selects(parse_path(group.pattern), parse_path(path))
    ]
    tolerance = fitting[0].tolerance if len(fitting) == 1 else None
    if tolerance is None:
        return "the tolerance"
    limits = {"absolute": tolerance.absolute, "relative": tolerance.relative}
    text = " or ".join(f"{name} {limit:g}" for name, limit in limits.items() if limit) or "the tolerance"
    return f"{text} ({tolerance.better} is better)" if tolerance.better else text


def _selects(segments: Sequence[Segment], steps: Sequence[Segment]) -> bool:
    """For a group's pattern, which has only names and wildcards."""
    return len(segments) == len(steps) and all(
        segment.name in (None, step.name) for segment, step in zip(segments, steps, strict=True)
    )


def _excerpt(part: TextPart, text: str, start: int, width: int) -> str:
    quoted = encode(text[start : start + width]).decode()
    return (
        ("..." if start or part.start else "")
        + quoted
        + ("..." if part.after or start + width < len(text) else "")
    )


def _lookalikes(part: TextPart) -> str:
    """Name the characters that differ, if a reader could take them for the same."""
    expected, actual = part.expected, part.actual
    start, end = shared_ends(expected, actual)
    parts = expected[start : len(expected) - end], actual[start : len(actual) - end]
    both = "".join(parts)
    same_to_read = unicodedata.normalize("NFKC", expected) == unicodedata.normalize("NFKC", actual)
    if same_to_read or both.isspace() or (len(both) <= _SHOWN_CODE_POINTS and not both.isascii()):
        position = part.start + start + 1
        return f"at character {position:,}: {_code_points(parts[0])} against {_code_points(parts[1])}"
    return ""


def _code_points(text: str) -> str:
    return " ".join(f"U+{ord(character):04X}" for character in text[:_SHOWN_CODE_POINTS]) or "nothing"
