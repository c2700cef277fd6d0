"""The tightest rule that covers a variation."""

import math
import re
from typing import Any, NamedTuple

from json_regress_json.calibrate.evidence import VALUE_CODES, Variation
from json_regress_json.compare.numbers import ROUNDING, round_up
from json_regress_json.compare.raw import type_name

# Numbers this large are clocks and ids, whose drift so far says nothing about the next run's.
_CLOCK_OR_ID = 1e9
_NOISE = 1e-12
# UUIDs, ISO times and dates, digests, and digits.
_SHAPES = (
    "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}([.,][0-9]+)?(Z|[+-][0-9]{2}:?[0-9]{2})?",
    "[0-9]{4}-[0-9]{2}-[0-9]{2}",
    *(f"[0-9a-f]{{{length}}}" for length in (16, 24, 32, 40, 64)),
    "[0-9]+",
)


class ProposedRule(NamedTuple):
    """A rule without its path."""

    field: str
    """`tolerances`, `matchers` or `ignore_paths`."""
    settings: dict[str, Any]


IGNORE = ProposedRule("ignore_paths", {})


def covering_rule(variation: Variation, covered: list[Any], margin: float) -> ProposedRule:
    """`covered` is every value of expected that the rule would apply to, varying or not."""
    values = variation.expected + variation.actual
    if variation.codes <= VALUE_CODES:
        are_numbers = set(map(type_name, values)) == {"number"}
        if are_numbers and ("outside_tolerance" in variation.codes or not _are_clocks_or_ids(variation)):
            return ProposedRule("tolerances", _tolerance(variation, margin))
    elif variation.codes != {"resized"}:
        return IGNORE  # no other rule lets a member come and go, or change its type
    kind, *others = set(map(type_name, values + covered))
    if others:
        return IGNORE
    if kind == "string":
        for shape in _SHAPES:
            if all(map(re.compile(shape).fullmatch, values + covered)):
                return ProposedRule("matchers", {"type": kind, "pattern": shape})
    return ProposedRule("matchers", {"type": kind})


def _are_clocks_or_ids(variation: Variation) -> bool:
    pairs = list(zip(variation.expected, variation.actual, strict=True))
    return all(abs(x) >= _CLOCK_OR_ID for x, _ in pairs) and any(
        isinstance(x, int) or abs(x - y) > abs(x) * _NOISE for x, y in pairs
    )


def _tolerance(variation: Variation, margin: float) -> dict[str, float]:
    """Absolute or relative, whichever gives away less over the values that were seen."""
    pairs = [(float(x), float(y)) for x, y in zip(variation.expected, variation.actual, strict=True)]
    sizes = [max(abs(x), abs(y)) for x, y in pairs]
    errors = [abs(x - y) + size * ROUNDING for (x, y), size in zip(pairs, sizes, strict=True)]
    absolute = margin * max(errors)
    relative = margin * max(error / size for error, size in zip(errors, sizes, strict=True))
    if not math.isfinite(absolute * 2):
        return {"relative": 2.0}
    if relative < 1 and relative * sum(sizes) < 0.9 * absolute * len(sizes):
        return {"relative": round_up(relative)}
    return {"absolute": round_up(absolute)}
