"""When two numbers are equal, and when they are within a tolerance, as they were written."""

from collections.abc import Sequence
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from itertools import compress
from operator import sub

from msgspec import Raw

from json_regress_json.rules import ToleranceRule

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
# More than all the rounding in an error or a limit computed in doubles, as a share of the numbers' size.
ROUNDING = 1e-15
UNDERFLOW = 1e-300


def canonical_number(text: str) -> int | float | Decimal:
    """The same type and value for numbers that are equal, and only for those.

    A whole number is an int. Any other is its double if it has at most 17 significant digits.
    """
    double = float(text)
    if double.is_integer():
        written = _written(text)
        if written == written.to_integral_value():
            return int(written)
    # The first test is the quick one: a point or an exponent takes up one of the 18 characters.
    if len(text.lstrip("-0")) <= 18 or len(text.lower().partition("e")[0].replace(".", "").strip("-0")) <= 17:
        return double
    return _EXACT.normalize(Decimal(text))


def failing(
    expected: Sequence[Raw],
    actual: Sequence[Raw],
    xs: list[float],
    ys: list[float],
    rule: ToleranceRule | None,
) -> list[int]:
    """The positions of the pairs that fail. Their doubles, `xs` and `ys`, settle all but the close calls."""
    if rule is None:
        doubles = enumerate(zip(xs, ys, strict=True))
        return [i for i, (x, y) in doubles if x != y or not _passes(expected[i], actual[i], None)]
    absolute, relative = float(rule.absolute), float(rule.relative)
    errors = list(map(abs, map(sub, xs, ys)))
    largest = max(max(xs), max(ys), -min(xs), -min(ys))
    surely_within = absolute - (largest + absolute) * ROUNDING - UNDERFLOW
    failed = []
    for i in compress(range(len(errors)), map(surely_within.__le__, errors)):
        error, x, y = errors[i], abs(xs[i]), abs(ys[i])
        size = x if x > y else y
        limit = absolute if absolute > relative * size else relative * size
        doubt = (size + limit) * ROUNDING + UNDERFLOW * (1 + relative)
        if error + doubt < limit:
            continue
        if error - doubt > limit or not _passes(expected[i], actual[i], rule):
            failed.append(i)
    return failed


def _passes(expected: Raw, actual: Raw, rule: ToleranceRule | None) -> bool:
    old, new = str(expected, "ascii"), str(actual, "ascii")
    first, second = canonical_number(old), canonical_number(new)
    if type(first) is type(second) and first == second:
        return True
    if rule is None:
        return False
    x, y = _written(old), _written(new)
    error = _EXACT.subtract(x, y).copy_abs()
    return error <= rule.absolute or error <= _EXACT.multiply(rule.relative, max(x.copy_abs(), y.copy_abs()))


def _written(text: str) -> Decimal:
    # A zero's exponent may be beyond even a Decimal's.
    return Decimal(text) if float(text) else Decimal(0)
