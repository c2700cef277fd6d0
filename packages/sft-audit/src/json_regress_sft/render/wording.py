"""Phrases that the text summary and the page share."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from json_regress.terminal import counted
from json_regress_sft.checks import CODES, RANK

UNCOMPUTABLE = "cannot be computed"
GENERATED_IDS = (
    "ids were generated from row numbers: they pair the right samples only if no row was added, "
    "removed or moved"
)
_MAX_NAMED = 4
_WAYS = {
    ("roles", "declared"): "declared spans",
    ("roles", "template"): "the chat template",
    ("sources", "declared"): "declared segments",
    ("sources", "unpacked"): "whole rows",
    ("sources", "opening"): "whole conversations",
}


class Cause(NamedTuple):
    code: str
    severity: str
    """With `accepted` in place of the severity, if it is."""
    extent: str


def share(part: float, whole: float) -> str:
    """A percentage that is 0% or 100% only if that is exact."""
    percent = 100 * part / whole
    return "<1%" if 0 < percent < 1 else ">99%" if 99 < percent < 100 else f"{percent:.0f}%"


def targets(report: Mapping[str, Any]) -> str:
    return f"{report['prediction_targets']:,}" if "prediction_targets" in report else UNCOMPUTABLE


def causes(counts: Mapping[str, Mapping[str, int]], sample_count: int, accepted: list[str]) -> list[Cause]:
    """The gravest first."""

    def cause(code: str) -> Cause:
        extent, samples = counted(counts[code]["findings"], "finding"), counts[code]["samples"]
        if samples:
            extent += f" in {samples:,} of {counted(sample_count, 'sample')} ({share(samples, sample_count)})"
        return Cause(code, "accepted" if code in accepted else CODES[code].severity, extent)

    order = sorted(counts, key=lambda code: (code in accepted, RANK[code]))
    return [cause(code) for code in order]


def place(finding: Mapping[str, Any], length: int = 1) -> str:
    """The sample, and the `length` tokens from the finding's on."""
    name = finding["sample_id"] or '""'
    name = name if len(name) <= 80 else name[:77] + "..."
    if "token_index" not in finding:
        return str(name)
    first = finding["token_index"]
    return (
        f"{name}, token {first:,}" if length == 1 else f"{name}, tokens {first:,} to {first + length - 1:,}"
    )


def reading(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """How the input was read and what was assumed, as (label, text)."""
    layout = report["layout"]
    parts = [", ".join(layout["formats"])]
    if "rows" in layout:
        parts.append(layout["rows"])
    else:
        parts.append(f"policy {','.join(report['allowed_roles'])}")
        parts += _roles_and_sources(layout)
    yield "read as", "; ".join(filter(None, parts))
    if "template_problem" in layout:
        yield "template", layout["template_problem"]
    yield from (("assumed", assumption) for assumption in layout["assumptions"])


def _roles_and_sources(layout: Mapping[str, Any]) -> Iterator[str]:
    """Where tokenized rows got their roles and their sources from."""
    for topic in ("roles", "sources"):
        if ways := [_WAYS.get((topic, way), way) for way in layout[topic] if way != "none"]:
            yield f"{topic} from {', '.join(ways)}"
        if "none" in layout[topic]:
            yield f"no {topic} in {counted(layout[topic]['none'], 'row')}"
    if "role_coverage" in layout and layout["roles"].keys() - {"none"}:
        yield f"{share(layout['role_coverage'], 1)} of tokens have a role"


def facts(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """What was not checked, and what is worth knowing although it is no fault, as (label, text)."""
    for group in report["not_run_because"]:
        codes = group["codes"]
        named = ", ".join(codes[:_MAX_NAMED])
        if len(codes) > _MAX_NAMED:
            named += f" and {len(codes) - _MAX_NAMED} more in --report"
        yield "not run", f"{named} ({group['reason']})"
    yield from ((fact["topic"], fact["text"]) for fact in report.get("facts", ()))


def changes(report: Mapping[str, Any]) -> str:
    return ", ".join(f"{count:,} {change}" for change, count in report["sample_counts"].items())
