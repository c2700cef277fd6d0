"""Proving for many long decimals at once that each spells its double, as `canonical_number` defines it.

`0.10000000000000001` has 17 decimals, and its double is 0.10000000000000000555... That double times 10^17
rounds to 10000000000000001, which are the token's own digits, so the token spells it. The token is known
to parse to that double, which puts it within 12 of the product, so the last two digits are enough to check.
"""

import struct
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

# A double holds each power of ten up to this one exactly.
_MAX_DECIMALS = 22
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(_MAX_DECIMALS + 1)])
_TOO_LARGE = 1e17
_SPLITTER = 2.0**27 + 1


def doubtful_spellings(texts: Iterable[bytes], doubles: list[float]) -> list[int]:
    """The positions at which any of these compact JSON arrays of numbers has no such proof.

    `doubles` are the values of each. At every other position, all their tokens are the same number.
    """
    magnitudes = np.abs(np.frombuffer(struct.pack(f"{len(doubles)}d", *doubles)))
    # A larger number cannot be proven, and would overflow on the way.
    np.minimum(magnitudes, _TOO_LARGE, out=magnitudes)
    proven = np.logical_and.reduce([_proven(text, magnitudes) for text in texts])
    positions: list[int] = np.flatnonzero(~proven).tolist()
    return positions


def _proven(text: bytes, magnitudes: Doubles) -> NDArray[np.bool_]:
    characters = np.frombuffer(text, np.uint8)
    # In the text of numbers, only the comma, the signs and the point sort before the digits.
    marks = np.flatnonzero(characters < ord("0"))
    marked = characters.take(marks)
    commas = np.flatnonzero(marked == ord(","))
    ends = np.append(marks.take(commas), len(text) - 1)
    # A token has decimals and no signed exponent if the last mark before its end is a point.
    last_marks = np.append(commas, len(marks)) - 1
    decimals = ends - marks.take(last_marks) - 1
    provable = (marked.take(last_marks) == ord(".")) & (decimals >= 2) & (decimals <= _MAX_DECIMALS)

    product, error = _exact_product(magnitudes, _POWERS_OF_TEN.take(decimals, mode="clip"))
    provable &= product < _TOO_LARGE
    whole = np.rint(product)
    rest = (product - whole) + error
    nearest = np.rint(rest)
    provable &= np.abs(rest - nearest) < 0.499999  # a tie is left to the exact test
    last_digits = 10 * (characters.take(ends - 2) - ord("0")) + (characters.take(ends - 1) - ord("0"))
    with np.errstate(invalid="ignore"):  # a product that is too large has been ruled out
        surplus = whole.astype(np.int64) + nearest.astype(np.int64) - last_digits
    provable &= surplus // 100 * 100 == surplus  # several times quicker than a remainder

    is_short = np.diff(ends, prepend=0) <= 16
    proven: NDArray[np.bool_] = is_short | provable
    if b"e" in text or b"E" in text:
        exponents = np.flatnonzero(characters[1:-1] > ord("9")) + 1
        with_exponent = np.searchsorted(ends, exponents)
        proven[with_exponent] = is_short[with_exponent] & (magnitudes[with_exponent] > 1e-300)
    return proven


def _exact_product(x: Doubles, y: Doubles) -> tuple[Doubles, Doubles]:
    """The rounded products, and what rounding took from each, by Dekker's algorithm."""
    product = x * y
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    return product, ((x_high * y_high - product) + x_high * y_low + x_low * y_high) + x_low * y_low


def _halves(x: Doubles) -> tuple[Doubles, Doubles]:
    """Two doubles of at most 26 bits that add up to each number, so that their products are exact."""
    scaled = x * _SPLITTER
    high = scaled - (scaled - x)
    return high, x - high
