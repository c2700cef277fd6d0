"""Which of many pairs of numbers differ, or are outside a tolerance, as they were written.

Doubles settle nearly all pairs at once. What is left are the close calls, which are settled exactly:

    1.5 against 1.6                              different doubles, so they differ
    90071992547409.93 against 90071992547409.94  one double: a close call, and they differ
    1.0 against 1.1, within 0.1                  0.1000...009 apart as doubles: a close call, and they pass
"""

import functools
import importlib.util
import math
from collections.abc import Iterable, Iterator
from decimal import ROUND_CEILING, Context, Decimal
from itertools import compress, count
from operator import ne, sub

import msgspec

from json_regress.jsontext import EXACT, canonical_number, exact_value
from json_regress_json.rules import MatcherRule, ToleranceRule, TopLevelTolerance

# More than all the rounding in an error or a limit computed in doubles, as a share of the numbers' size.
ROUNDING = 1e-15
UNDERFLOW = 1e-300

# With this many long numbers in a batch, there are likely to be enough in all to pay for importing numpy.
_MANY = 200
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789.E", b"0000000000e")

decode_doubles = msgspec.json.Decoder(list[float]).decode


def failing(
    expected: bytes,
    actual: bytes,
    rule: ToleranceRule | None,
    doubles: tuple[list[float], list[float]] | None = None,
) -> list[int]:
    """The positions at which two JSON arrays of numbers, of one length and without white space, fail.

    A caller that has decoded the arrays passes their `doubles`.
    """
    doubles = doubles or (decode_doubles(expected), decode_doubles(actual))
    failed, close = _by_tolerance(*doubles, rule) if rule else _by_equality(*doubles, (expected, actual))
    if rule and rule.better:
        # Those that fail are far enough apart for their doubles to be in the right order.
        failed = [i for i in failed if not _is_better(doubles[0][i], doubles[1][i], rule)]
    if isinstance(rule, TopLevelTolerance) and (
        integers := unequal_integers(expected, actual, len(doubles[0]))
    ):
        failed, close = sorted(integers.union(failed)), [i for i in close if i not in integers]
    if not close:
        return failed
    expected_tokens, actual_tokens = expected[1:-1].split(b","), actual[1:-1].split(b",")
    return sorted(failed + [i for i in close if not _passes(expected_tokens[i], actual_tokens[i], rule)])


def unequal_integers(expected: bytes, actual: bytes, length: int) -> set[int]:
    """The positions in two such arrays at which both numbers are written as integers, and differ."""
    if length in (expected.count(b"."), actual.count(b".")):
        return set()
    pairs = enumerate(zip(msgspec.json.decode(expected), msgspec.json.decode(actual), strict=True))
    return {i for i, (x, y) in pairs if type(x) is int and type(y) is int and x != y}


def is_within(token: bytes, rule: MatcherRule) -> bool:
    """Whether a number, as it is written, keeps to a matcher's bounds. NaN keeps to none."""
    if token == b"NaN":
        return False
    value = Decimal(str(canonical_number(token.decode()) if token[-1:].isdigit() else token.decode()))
    is_too_low = rule.minimum is not None and value < Decimal(str(rule.minimum))
    return not is_too_low and (rule.maximum is None or value <= Decimal(str(rule.maximum)))


def round_up(error: float) -> float:
    """A tolerance of two significant digits that is a little above the error."""
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal_from_float(error * (1 + 1e-5)))


def _by_equality(
    expected: list[float], actual: list[float], texts: tuple[bytes, bytes]
) -> tuple[list[int], list[int]]:
    """The positions that fail, and the close calls: the same double, which may yet be two numbers."""
    failed = [] if expected == actual else list(_positions(map(ne, expected, actual)))
    if len(failed) == len(expected):
        return failed, []
    suspects: set[int] = set()
    if _may_share_a_double(texts[0]) or _may_share_a_double(texts[1]):
        # Where the doubles of actual are not those of expected, the pair has failed already.
        suspects.update(_doubtful_spellings(texts, expected))
    return failed, list(suspects.difference(failed))


def _may_share_a_double(text: bytes) -> bool:
    """Two different numbers do so only if one has over 15 digits, or they are as tiny as 1e-308."""
    shapes = (part.translate(_DIGITS_AS_ZEROS) for part in (text[:100], text))  # the start often settles it
    return any(b"0" * 16 in shape or b"e-000" in shape for shape in shapes)


def _doubtful_spellings(texts: tuple[bytes, bytes], doubles: list[float]) -> Iterable[int]:
    """The positions of all tokens that may not spell their doubles, and perhaps of a few more."""
    if len(doubles) >= _MANY and _has_numpy():
        from json_regress_json.compare.fastpaths.spellings import doubtful_spellings

        return doubtful_spellings(texts, doubles)
    # Programs nearly always print a double in its shortest form, or with 17 digits.
    shortest = msgspec.json.encode(doubles)[1:-1].split(b",")
    others = []
    for tokens in (text[1:-1].split(b",") for text in texts):
        others += [i for i in _positions(map(ne, tokens, shortest)) if tokens[i] != b"%.17g" % doubles[i]]
    # Whole numbers are exact, and from 2^53 on, neither form need have the double's value.
    return others + list(_positions(map((2.0**53).__le__, map(abs, doubles))))


@functools.cache
def _has_numpy() -> bool:
    """The mode does not depend on numpy, which only makes it quicker."""
    return importlib.util.find_spec("numpy") is not None


def _by_tolerance(
    expected: list[float], actual: list[float], rule: ToleranceRule
) -> tuple[list[int], list[int]]:
    """The positions that fail, and the close calls: those that rounding could put on either side."""
    absolute, relative = float(rule.absolute), float(rule.relative)
    # A vector's length is at least that of any of its parts, and is the quickest bound to get.
    largest = max(math.hypot(*expected), math.hypot(*actual))
    surely_within = absolute - (largest + absolute) * ROUNDING - UNDERFLOW
    if math.dist(expected, actual) < surely_within:
        return [], []
    errors = list(map(abs, map(sub, expected, actual)))
    least_doubt = UNDERFLOW * (1 + relative)
    failed: list[int] = []
    close: list[int] = []
    for i in _positions(map(surely_within.__le__, errors)):
        # This loop may run for every number, and a call to `max` would double its time.
        error, x, y = errors[i], abs(expected[i]), abs(actual[i])
        size = x if x > y else y
        limit = absolute if absolute > relative * size else relative * size
        doubt = (size + limit) * ROUNDING + least_doubt
        if error - doubt > limit:
            failed.append(i)
        elif not error + doubt < limit:
            close.append(i)
    return failed, close


def _positions(chosen: Iterable[bool]) -> Iterator[int]:
    return compress(count(), chosen)


def _is_better(expected: float | Decimal, actual: float | Decimal, rule: ToleranceRule) -> bool:
    return (rule.better == "higher" and actual > expected) or (rule.better == "lower" and actual < expected)


def _passes(expected: bytes, actual: bytes, rule: ToleranceRule | None) -> bool:
    """The exact verdict on one pair."""
    if expected == actual:
        return True
    tokens = expected.decode(), actual.decode()
    x, y = map(canonical_number, tokens)
    if type(x) is type(y) and x == y:
        return True
    if rule is None:
        return False
    values = exact_value(tokens[0]), exact_value(tokens[1])
    if _is_better(*values, rule):
        return True
    error = EXACT.subtract(*values).copy_abs()
    size = max(value.copy_abs() for value in values)
    return error <= rule.absolute or error <= EXACT.multiply(rule.relative, size)
