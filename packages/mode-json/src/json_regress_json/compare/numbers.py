"""When two numbers are equal, and when they are within a tolerance, as they were written."""

import math
import re
from collections.abc import Iterable, Iterator
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from itertools import compress, count
from operator import ne, sub

import msgspec

from json_regress_json.rules import ToleranceRule

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
# More than all the rounding in an error or a limit computed in doubles, as a share of the numbers' size.
ROUNDING = 1e-15
UNDERFLOW = 1e-300

decode_doubles = msgspec.json.Decoder(list[float]).decode
_BRACKET_AS_COMMA = bytes.maketrans(b"[", b",")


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


def failing(expected: bytes, actual: bytes, rule: ToleranceRule | None) -> list[int]:
    """The positions at which two compact JSON arrays of numbers fail. Doubles settle all but close calls."""
    xs, ys = decode_doubles(expected), decode_doubles(actual)
    failed, close = _by_tolerance(xs, ys, rule) if rule else _by_equality(xs, ys, expected + actual)
    if not close:
        return failed
    old, new = expected[1:-1].split(b","), actual[1:-1].split(b",")
    return sorted(failed + [i for i in close if old[i] != new[i] and not _passes(old[i], new[i], rule)])


def _by_equality(xs: list[float], ys: list[float], text: bytes) -> tuple[list[int], list[int]]:
    """The positions that fail, and the close calls: the same double, which may yet be two numbers."""
    failed = [] if xs == ys else list(_positions(map(ne, xs, ys)))
    if len(failed) == len(xs):
        return failed, []
    digits = text.translate(_BRACKET_AS_COMMA, b"-.")
    if not re.search(rb",0*+\d{16}", digits):
        return failed, []  # up to 15 digits, no two whole numbers or neighbours of one share a double
    suspects = range(len(xs)) if re.search(rb",0*+\d{18}", digits) else _positions(map(float.is_integer, xs))
    return failed, [i for i in suspects if xs[i] == ys[i]]


def _by_tolerance(xs: list[float], ys: list[float], rule: ToleranceRule) -> tuple[list[int], list[int]]:
    """The positions that fail, and the close calls: those that rounding could put on either side."""
    absolute, relative = float(rule.absolute), float(rule.relative)
    # A vector's length is at least that of any of its parts, and is the quickest bound to get.
    largest = max(math.hypot(*xs), math.hypot(*ys))
    surely_within = absolute - (largest + absolute) * ROUNDING - UNDERFLOW
    if math.dist(xs, ys) < surely_within:
        return [], []
    errors = list(map(abs, map(sub, xs, ys)))
    least_doubt = UNDERFLOW * (1 + relative)
    failed: list[int] = []
    close: list[int] = []
    for i in _positions(map(surely_within.__le__, errors)):
        error, x, y = errors[i], abs(xs[i]), abs(ys[i])
        size = x if x > y else y
        limit = absolute if absolute > relative * size else relative * size
        doubt = (size + limit) * ROUNDING + least_doubt
        if not error + doubt < limit:
            (failed if error - doubt > limit else close).append(i)
    return failed, close


def _positions(chosen: Iterable[bool]) -> Iterator[int]:
    return compress(count(), chosen)


def _passes(expected: bytes, actual: bytes, rule: ToleranceRule | None) -> bool:
    old, new = expected.decode(), actual.decode()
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
