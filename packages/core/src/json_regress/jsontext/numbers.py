"""JSON numbers as they were written."""

from decimal import Decimal
from math import isinf


def range_fault(token: bytes) -> str | None:
    """Why a double cannot stand for this number, if it cannot."""
    value = float(token)
    if isinf(value):
        return "a number is too large for a double"
    if value == 0 and token.lower().partition(b"e")[0].strip(b"-0."):
        return "a non-zero number is too small for a double"
    return None


def parse_number(token: str) -> float | Decimal:
    """A number with a fraction or an exponent: a float if its `repr` has the written value.

    The number must be in a double's range. Fit for msgspec's `float_hook`.
    """
    value = float(token)
    shortest = repr(value)
    if shortest == token or value == 0:  # the exponent of a zero may be beyond even a Decimal
        return value
    written = Decimal(token)
    return value if written == Decimal(shortest) else written
