"""JSON numbers as they were written, and when two of them are the same number."""

from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from math import isinf

EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
"""Arithmetic on written numbers that never rounds."""

# This many significant digits tell any two doubles apart, so no program prints more to spell one.
_DOUBLE_DIGITS = 17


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


def exact_value(token: str) -> Decimal:
    """The written value of a number in a double's range."""
    # The exponent of a zero may be beyond even a Decimal.
    return Decimal(token) if float(token) else Decimal(0)


def canonical_number(token: str) -> int | float | Decimal:
    """The same type and value for numbers that are equal, and only for those. Fit for `float_hook`.

    A whole number is an int. A fraction is a float if it spells that double: if it is the double's `repr`,
    or the double correctly rounded to at most 17 digits. Any other is a Decimal, equal only to itself.

    >>> canonical_number("1.0"), canonical_number("0.10000000000000001")
    (1, 0.1)
    >>> canonical_number("90071992547409.93"), canonical_number("90071992547409.94")
    (Decimal('90071992547409.93'), 90071992547409.94)
    """
    double = float(token)
    if double.is_integer():
        written = exact_value(token)
        return int(written) if written == written.to_integral_value() else EXACT.normalize(written)
    # Up to 15 digits, every decimal has a double of its own, except among the tiniest.
    if (len(token) <= 16 and abs(double) > 1e-300) or repr(double) == token:
        return double
    written = EXACT.normalize(Decimal(token))
    digits = len(written.as_tuple().digits)
    if digits <= _DOUBLE_DIGITS and written in (Decimal(f"{double:.{digits - 1}e}"), Decimal(repr(double))):
        return double
    return written
