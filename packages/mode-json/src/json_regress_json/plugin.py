"""The `json` mode's hooks. Each imports its own work, since every rule-less run loads this module."""

from typing import TYPE_CHECKING, Any

from json_regress.plugin import (
    JSON_LINES,
    Calibration,
    Claim,
    Executor,
    Findings,
    Source,
    Stored,
    Summary,
    hookimpl,
)

if TYPE_CHECKING:
    from json_regress.blocks import Block
    from json_regress_json.compare.findings import Statistics
    from json_regress_json.rules import JsonRules


@hookimpl
def json_regress_rules() -> "type[JsonRules]":
    from json_regress_json.rules import JsonRules

    return JsonRules


@hookimpl
def json_regress_claim() -> Claim:
    return Claim.FALLBACK


@hookimpl
def json_regress_takes(source: Source) -> bool:
    return source.has_suffix(".json", *JSON_LINES) and not source.is_folder


@hookimpl
def json_regress_compare(
    expected: Source, actual: Source, rules: "JsonRules", findings: Findings, executor: Executor
) -> "Statistics | None":
    from json_regress_json.compare.run import compare

    return compare(expected, actual, rules, findings, executor)


@hookimpl
def json_regress_summary(report: dict[str, Any]) -> Summary:
    from json_regress_json.render.summary import summarise

    return summarise(report)


@hookimpl
def json_regress_view(report: dict[str, Any]) -> "list[Block]":
    from json_regress_json.render.view import view

    return view(report)


@hookimpl
def json_regress_calibrate(
    pairs: list[tuple[Source, Source]], rules: "JsonRules", margin: float
) -> Calibration:
    from json_regress_json.calibrate.propose import calibrate

    return calibrate(pairs, rules, margin)


@hookimpl
def json_regress_redact(source: Source, other: Source | None, rules: "JsonRules") -> Stored | None:
    from json_regress_json.redact.files import redact

    return redact(source, other, rules)
