"""The `sft` comparison mode's lines of the text summary."""

from typing import Any

from json_regress.plugin import Summary
from json_regress.terminal import counted
from json_regress_sft.render import wording

_MAX_LISTED = 10
_KINDS = {"sample_changed": "changed", "missing": "missing", "unexpected": "unexpected"}


def summarise(report: dict[str, Any]) -> Summary | None:
    statistics = report["statistics"]
    if "differences" not in statistics:
        return None
    counts = statistics["differences"]
    parts = [f"{counted(counts[code], 'sample')} {word}" for code, word in _KINDS.items() if counts[code]]
    parts += [counted(counts["new_finding"], "new finding")] * bool(counts["new_finding"])
    lines = [_line(finding) for finding in report["findings"][:_MAX_LISTED]]
    lines.append(
        f"audit: expected is {statistics['expected_status']}, actual is {statistics['actual_status']}"
    )
    lines += [wording.GENERATED_IDS] * bool(parts and statistics["ids_generated"])
    same = f"{counted(statistics['actual_samples'], 'sample')} with the same tokens and labels"
    return Summary(", ".join(parts) or same, lines)


def _line(finding: dict[str, Any]) -> str:
    details, place = finding["details"], wording.place(finding["location"])
    if finding["code"] == "new_finding":
        return f"new {details['code']} in {place}: {details['message']}"
    sizes = (
        f"{side} has {size['tokens']:,} tokens ({size['supervised_tokens']:,} labelled)"
        for side in ("expected", "actual")
        if (size := details.get(side))
    )
    return f"{_KINDS[finding['code']]} {place}: {', '.join(sizes)}"
