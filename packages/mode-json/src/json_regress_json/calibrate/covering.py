"""The tightest rule that covers a variation.

With a margin of 2:

    expected        a rerun         the rule
    10.0            10.25           a tolerance of absolute 0.51
    "2026-03-01"    "2026-03-02"    a matcher for a string that is a date
    7               "7"             none but ignoring it
    12              31              none: absolute 39 would pass a 0 too, so calibration fails
"""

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
    """The list of rules that it goes into: `tolerances`, `matchers` or `ignore_paths`."""
    settings: dict[str, Any]


IGNORE = ProposedRule("ignore_paths", {})
TOO_NOISY = ProposedRule("too_noisy", {})
"""In place of a tolerance so wide that it would pass zeros. It is never written."""


def covering_rule(variation: Variation, covered: list[Any], size: float, margin: float) -> ProposedRule:
    """The rule that lets the variation pass, with `margin` to spare.

    `covered` is every value of expected that the rule would apply to, varying or not. `size` is the least
    absolute tolerance at which zeros would pass in their place.
    """
    values = variation.expected + variation.actual
    if variation.codes <= VALUE_CODES:
        are_numbers = set(map(type_name, values)) == {"number"}
        if are_numbers and ("outside_tolerance" in variation.codes or not _are_clocks_or_ids(variation)):
            return _tolerance(variation, size, margin)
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


def _tolerance(variation: Variation, size: float, margin: float) -> ProposedRule:
    """Absolute or relative, whichever gives away less over the values that were seen, and fails zeros."""
    pairs = [(float(x), float(y)) for x, y in zip(variation.expected, variation.actual, strict=True)]
    scales = [max(abs(x), abs(y)) for x, y in pairs]
    errors = [abs(x - y) + scale * ROUNDING for (x, y), scale in zip(pairs, scales, strict=True)]
    absolute = margin * max(errors)
    relative = margin * max(error / scale for error, scale in zip(errors, scales, strict=True))
    # Each value counts alike, so that a clock beside an accuracy does not decide alone.
    absolute_share = sum(min(absolute / scale, 1) for scale in scales) / len(scales)
    is_relative_tighter = relative < 0.9 * absolute_share
    absolute, relative = round_up(absolute), round_up(relative)
    # Zeros have a relative error of 1, and an absolute error of the values' own size.
    if relative < 1 and (is_relative_tighter or absolute >= size):
        return ProposedRule("tolerances", {"relative": relative})
    if absolute < size:
        return ProposedRule("tolerances", {"absolute": absolute})
    return TOO_NOISY
