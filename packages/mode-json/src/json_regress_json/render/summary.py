"""The mode's lines of the text summary."""

from typing import Any

from json_regress.plugin import Summary, listed_findings
from json_regress.terminal import counted
from json_regress_json.render.advice import advise
from json_regress_json.render.wording import describe_difference, describe_values
from json_regress_json.rules.paths import parse_path

_FINDINGS_SHOWN = 10
_FINDINGS_SHOWN_WITH_ADVICE = 5
_ADVICE_SHOWN = 5
_VALUE_WIDTH = 60
_REMARKS = {
    "type_mismatch": "another type",
    "matcher_mismatch": "refused by the matcher",
}


def summarise(report: dict[str, Any]) -> Summary:
    total = report["findings_total"]
    if not total:
        return Summary("no differences")
    advice = advise(report["statistics"])[:_ADVICE_SHOWN]
    findings = listed_findings(report)
    crowded = advice and total > _FINDINGS_SHOWN
    shown = findings[: _FINDINGS_SHOWN_WITH_ADVICE if crowded else _FINDINGS_SHOWN]
    lines = [_line(finding, report["statistics"]["patterns"]) for finding in shown]
    if total > len(lines):
        lines.append(f"and {total - len(lines):,} more")
    for observation, condition, rule in advice:
        lines += [observation, f"  {condition}: {rule}"] if rule else [observation]
    return Summary(counted(total, "difference"), lines)


def describe_place(location: dict[str, Any]) -> str:
    notes = [f"line {location['line']}"] if "line" in location else []
    if location.get("actual_path", location["path"]) != location["path"]:
        notes.append(f"{location['actual_path']} in actual")
    return (location["path"] or "(root)") + (f" ({', '.join(notes)})" if notes else "")


def _line(finding: dict[str, Any], groups: list[dict[str, Any]]) -> str:
    code, details = finding["code"], finding["details"]
    expected, actual = describe_values(details, _VALUE_WIDTH)
    place = describe_place(finding["location"])
    if code in ("missing", "unexpected"):
        return f"{place}  {code} {expected if code == 'missing' else actual}"
    remarks = [describe_difference(details) if code != "matcher_mismatch" else "", _REMARKS.get(code, "")]
    if code == "outside_tolerance":
        remarks[1] = f"outside {_limits(finding['location']['path'], groups) or 'the tolerance'}"
    return f"{place}  expected {expected}  actual {actual}  {', '.join(filter(None, remarks))}"


def _limits(path: str, groups: list[dict[str, Any]]) -> str:
    """What was allowed at a path, if the findings of its pattern all had the same tolerance."""
    names = [segment.name for segment in parse_path(path)]
    fitting = [
        group.get("tolerance", {})
        for group in groups
        if group["code"] == "outside_tolerance"
        and len(pattern := parse_path(group["pattern"])) == len(names)
        and all(segment.name in (None, name) for segment, name in zip(pattern, names, strict=True))
    ]
    limits = fitting[0] if len(fitting) == 1 else {}
    return " or ".join(f"{field} {limit:g}" for field, limit in limits.items() if limit)
