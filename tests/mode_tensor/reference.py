"""The verdict for each pair of values, in plain Python: exact for whole numbers, float64 otherwise."""

import cmath
import math
from decimal import Context, Decimal
from fractions import Fraction

import numpy as np

WIDE = Context(prec=60, Emin=-9999, Emax=9999)


def values_of(array):
    with np.errstate(invalid="ignore"):
        wide = array if array.dtype.kind in "biuc" else array.astype(np.float64)
    return wide.ravel().tolist()


def magnitude(value):
    return float(np.abs(np.complex128(value))) if isinstance(value, complex) else abs(value)


def is_finite(expected, actual):
    return cmath.isfinite(expected) and cmath.isfinite(actual)


def passes(expected, actual, absolute=0, relative=0, equal_nan=False):
    if isinstance(expected, int):
        error = abs(expected - actual)
        return error <= absolute or error <= Fraction(str(relative)) * max(abs(expected), abs(actual))
    if not is_finite(expected, actual):
        parts = ((expected.real, actual.real), (expected.imag, actual.imag))
        return all(e == a or (equal_nan and math.isnan(e) and math.isnan(a)) for e, a in parts)
    error, size = magnitude(expected - actual), max(magnitude(expected), magnitude(actual))
    if error <= absolute:
        return True
    if math.isinf(error) or math.isinf(size):
        return relative > 0 and passes(expected / 16, actual / 16, 0, relative)
    return error <= relative * size


def max_error(expected, actual):
    errors = (magnitude(e - a) for e, a in zip(expected, actual, strict=True) if is_finite(e, a))
    largest = max(errors, default=0)
    return "Infinity" if largest == math.inf else largest


def norms(expected, actual):
    """relative_l2 and the cosine of finite real values, from exact sums."""
    expected, actual = [list(map(Fraction, side)) for side in (expected, actual)]
    errors = [e - a for e, a in zip(expected, actual, strict=True)]

    def dot(left, right):
        total = sum(x * y for x, y in zip(left, right, strict=True))
        return WIDE.divide(Decimal(total.numerator), Decimal(total.denominator))

    e, a, d = (WIDE.sqrt(dot(side, side)) for side in (expected, actual, errors))
    return float(d / max(e, a)), float(dot(expected, actual) / e / a) if e and a else None


def row_relative_l2(expected, actual):
    """Of two matrices that hold no huge value, from exact sums. Rows of zeros on both sides do not count."""
    rows = zip(map(values_of, expected), map(values_of, actual), strict=True)
    errors = [norms(e, a)[0] for e, a in rows if any(e) or any(a)]
    return math.sqrt(sum(error**2 for error in errors) / len(errors))
