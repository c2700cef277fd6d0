"""The hooks of mode `values`, which is mode `json` with the rules of mode `tensor` for its arrays."""

from typing import cast

from json_regress.plugin import Claim, Rules, Source, hookimpl
from json_regress_json.plugin import (
    json_regress_compare,
    json_regress_redact,
    json_regress_store,
    json_regress_summary,
    json_regress_takes,
    json_regress_view,
)
from json_regress_json.values.sides import needs_array_rules

__all__ = [
    "json_regress_claim",
    "json_regress_compare",
    "json_regress_redact",
    "json_regress_rules",
    "json_regress_store",
    "json_regress_summary",
    "json_regress_takes",
    "json_regress_view",
]


@hookimpl
def json_regress_rules() -> type[Rules]:
    from json_regress_json.values.rules import ValueRules

    return cast(type[Rules], ValueRules)


@hookimpl
def json_regress_claim(source: Source, other: Source | None, rule_names: frozenset[str]) -> Claim | None:
    """Mode `tensor` bids higher for what it can take alone."""
    return Claim.FALLBACK if needs_array_rules(source, other, rule_names) else None


@hookimpl
def json_regress_volatile_fields() -> list[str]:
    return ["relative_l2", "row_relative_l2", "cosine", "scrambled"]
