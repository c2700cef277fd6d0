"""The findings and statistics of the `sft` mode, and its lines of the text summary."""

from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from json_regress.plugin import Summary
from json_regress.terminal import counted
from json_regress_sft.render import wording

_MAX_LISTED = 10
_WORDS = {"sample_changed": "changed", "missing": "missing", "unexpected": "unexpected"}


class Location(msgspec.Struct):
    sample_id: str
    token_index: int | UnsetType = UNSET


class SampleSize(msgspec.Struct):
    tokens: int
    supervised_tokens: int


class SampleDifference(msgspec.Struct):
    """The details of `missing`, `unexpected` and `sample_changed`."""

    expected: SampleSize | UnsetType = UNSET
    actual: SampleSize | UnsetType = UNSET
    other_columns: list[str] | UnsetType = UNSET
    """The columns that differ, apart from `input_ids` and `labels`."""


class DocumentDifference(msgspec.Struct):
    """The details of `document_changed`."""

    fields: list[str]


class NewFinding(msgspec.Struct):
    """The details of `new_finding`: what the audit says of the actual side alone."""

    code: str
    severity: str
    message: str


class Statistics(msgspec.Struct, kw_only=True):
    differences: dict[str, int]
    """The complete count of each of the mode's codes."""
    expected_samples: int
    actual_samples: int
    expected_status: str
    actual_status: str
    resolved_findings: int
    ids_generated: bool
    ignored: list[str] | UnsetType = UNSET
    """The entries of `ignore` and `ignore_paths`."""


def summarise(report: dict[str, Any]) -> Summary | None:
    if "differences" not in report["statistics"]:
        return None
    statistics = msgspec.convert(report["statistics"], Statistics)
    counts = statistics.differences
    parts = [f"{counted(counts[code], 'sample')} {word}" for code, word in _WORDS.items() if counts[code]]
    if "document_changed" in counts:
        parts.append("the document's own fields changed")
    if counts["new_finding"]:
        parts.append(counted(counts["new_finding"], "new finding"))
    lines = [_line(finding) for finding in report["findings"][:_MAX_LISTED]]
    lines.append(f"audit: expected is {statistics.expected_status}, actual is {statistics.actual_status}")
    if statistics.ignored is not UNSET:
        lines.append(f"ignored: {', '.join(statistics.ignored)}")
    if parts and statistics.ids_generated:
        lines.append(wording.GENERATED_IDS)
    same = f"{counted(statistics.actual_samples, 'sample')}, the same in every column"
    if statistics.ignored is not UNSET:
        same += " that is not ignored"
    return Summary(", ".join(parts) or same, lines)


def _line(finding: dict[str, Any]) -> str:
    if finding["code"] == "document_changed":
        return f"the documents differ in {', '.join(finding['details']['fields'])}"
    place = wording.place(finding["location"])
    if finding["code"] == "new_finding":
        new = msgspec.convert(finding["details"], NewFinding)
        return f"new {new.code} in {place}: {new.message}"
    difference = msgspec.convert(finding["details"], SampleDifference)
    sizes = ", ".join(
        f"{side} has {size.tokens:,} tokens ({size.supervised_tokens:,} labelled)"
        for side, size in (("expected", difference.expected), ("actual", difference.actual))
        if size is not UNSET
    )
    line = f"{_WORDS[finding['code']]} {place}: {sizes}"
    if difference.other_columns is not UNSET:
        line += f"; they differ in {', '.join(difference.other_columns)}"
    return line
