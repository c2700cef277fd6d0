"""The mode's lines of the text summary."""

from typing import Any

from json_regress.plugin import Summary
from json_regress_json.advice import advise
from json_regress_json.wording import describe_difference, describe_values

_FINDINGS_SHOWN = 10
_FINDINGS_SHOWN_WITH_ADVICE = 5
_ADVICE_SHOWN = 5
_VALUE_WIDTH = 60
_REMARKS = {
    "type_mismatch": "another type",
    "outside_tolerance": "outside the tolerance",
    "matcher_mismatch": "refused by the matcher",
}


def summarise(report: dict[str, Any]) -> Summary:
    total = report["findings_total"]
    if not total:
        return Summary("no differences")
    advice = advise(report["statistics"])[:_ADVICE_SHOWN]
    findings = report["findings"] or [report["first_difference"]]
    crowded = advice and total > _FINDINGS_SHOWN
    lines = list(map(_line, findings[: _FINDINGS_SHOWN_WITH_ADVICE if crowded else _FINDINGS_SHOWN]))
    if total > len(lines):
        lines.append(f"and {total - len(lines):,} more")
    for observation, condition, rule in advice:
        lines += [observation, f"  {condition}: {rule}"] if rule else [observation]
    return Summary(f"{total:,} difference" + "s" * (total > 1), lines)


def describe_place(location: dict[str, Any]) -> str:
    notes = [f"line {location['line']}"] if "line" in location else []
    if location.get("actual_path", location["path"]) != location["path"]:
        notes.append(f"{location['actual_path']} in actual")
    return (location["path"] or "(root)") + (f" ({', '.join(notes)})" if notes else "")


def _line(finding: dict[str, Any]) -> str:
    code, details = finding["code"], finding["details"]
    expected, actual = describe_values(details, _VALUE_WIDTH)
    place = describe_place(finding["location"])
    if code in ("missing", "unexpected"):
        return f"{place}  {code} {expected if code == 'missing' else actual}"
    remarks = [describe_difference(details) if code != "matcher_mismatch" else "", _REMARKS.get(code, "")]
    return f"{place}  expected {expected}  actual {actual}  {', '.join(filter(None, remarks))}"
