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
from json_regress_json.values.sides import has_types, needs_array_rules, needs_document

if TYPE_CHECKING:
    from json_regress.blocks import Block
    from json_regress_json.compare.findings import Statistics
    from json_regress_json.rules import JsonRules


@hookimpl
def json_regress_rules() -> "type[JsonRules]":
    from json_regress_json.rules import JsonRules

    return JsonRules


@hookimpl
def json_regress_claim(source: Source, other: Source | None, rule_names: frozenset[str]) -> Claim | None:
    return None if needs_array_rules(source, other, rule_names) else Claim.FALLBACK


@hookimpl
def json_regress_takes(source: Source) -> bool:
    return source.has_text_suffix(".json", *JSON_LINES) and not source.is_folder


@hookimpl
def json_regress_compare(
    expected: Source, actual: Source, rules: "JsonRules", findings: Findings, executor: Executor
) -> "Statistics":
    statistics = _compare(expected, actual, rules, findings, executor)
    if rules.ignores_values and not findings.total:
        from json_regress_json.rules import JsonRules
        from json_regress_json.rules.scopes import refuse_ignoring_everything
        from json_regress_json.values.kernel import restricted_to

        refuse_ignoring_everything(rules if type(rules) is JsonRules else restricted_to(rules, JsonRules))
    return statistics


def _compare(
    expected: Source, actual: Source, rules: "JsonRules", findings: Findings, executor: Executor
) -> "Statistics":
    expected, actual = _without_ignored_refusals(expected, rules), _without_ignored_refusals(actual, rules)
    both_have_scalars = all(side.in_memory and side.tree.has_scalars for side in (expected, actual))
    if rules.mode == "values" or both_have_scalars or has_types(expected) or has_types(actual):
        from json_regress_json.values.compare import compare_values

        return compare_values(expected, actual, rules, findings)
    from json_regress_json.compare.run import compare

    return compare(expected, actual, rules, findings, executor)


@hookimpl
def json_regress_summary(report: dict[str, Any], in_full: bool) -> Summary:
    from json_regress_json.render.summary import summarise

    return summarise(report, in_full)


@hookimpl
def json_regress_view(report: dict[str, Any]) -> "list[Block]":
    from json_regress_json.render.view import view

    return view(report)


@hookimpl
def json_regress_volatile_fields() -> list[str]:
    # This advice comes from a sample of the records, and a bundle's placeholders may change the sample.
    return ["scrambled"]


@hookimpl
def json_regress_calibrate(
    pairs: list[tuple[Source, Source]], rules: "JsonRules", margin: float
) -> Calibration:
    from json_regress_json.calibrate.run import calibrate

    return calibrate(pairs, rules, margin)


@hookimpl
def json_regress_store(source: Source, rules: "JsonRules") -> Stored | None:
    if not (needs_document(source.tree) or source.tree.has_refusals):
        return None
    from json_regress_json.values.stored import store

    return store(_without_ignored_refusals(source, rules), rules)


@hookimpl
def json_regress_update(expected: Source, actual: Source, rules: "JsonRules") -> Stored | None:
    if rules.mode == "values":
        return None
    if has_types(expected) or has_types(actual):
        from json_regress_json.values import stored

        return stored.update(expected, actual, rules)
    from json_regress_json.update import update

    return update(expected, actual, rules)


@hookimpl
def json_regress_redact(
    source: Source, other: Source | None, matching: Source | None, rules: "JsonRules"
) -> Stored | None:
    if rules.mode == "values" or any(has_types(side) for side in (source, other, matching) if side):
        from json_regress_json.values import stored

        return stored.redact(source, other, matching, rules)
    from json_regress_json.redact.files import redact

    return redact(source, other, rules)


def _without_ignored_refusals(source: Source, rules: "JsonRules") -> Source:
    if not (rules.ignores_values and source.in_memory and source.tree.has_refusals):
        return source
    from json_regress_json.values.ignored import without_ignored_refusals

    return without_ignored_refusals(source, rules)
