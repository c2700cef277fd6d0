"""Proving for many long decimals at once that each spells its double, as `canonical_number` defines it.

`0.10000000000000001` has 17 decimals, and its double is 0.10000000000000000555... That double times 10^17
rounds to 10000000000000001, which are the token's own digits, so the token spells it. The token is known
to parse to that double, which puts it within 12 of the product, so the last two digits are enough to check.
"""

import struct

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

# A double holds each power of ten up to this one exactly.
_MAX_DECIMALS = 22
_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(_MAX_DECIMALS + 1)])
_SPLITTER = 2.0**27 + 1


def doubtful_spellings(text: bytes, doubles: list[float]) -> list[int]:
    """The positions in a compact JSON array of numbers for which there is no such proof.

    `doubles` are its values. At every other position, a token equals any other such token of its double.
    """
    characters = np.frombuffer(text, np.uint8)
    # In the text of numbers, only the comma, the signs and the point sort before the digits.
    marks = np.flatnonzero(characters < ord("0"))
    marked = characters[marks]
    commas = np.flatnonzero(marked == ord(","))
    ends = np.append(marks[commas], len(text) - 1)
    # A token has decimals and no signed exponent if the last mark before its end is a point.
    last_marks = np.append(commas, len(marks)) - 1
    decimals = np.where(marked[last_marks] == ord("."), ends - marks[last_marks] - 1, 0)

    magnitudes = np.abs(np.frombuffer(struct.pack(f"{len(doubles)}d", *doubles)))
    provable = (decimals >= 2) & (decimals <= _MAX_DECIMALS) & (magnitudes < 1e15)
    product, error = _exact_product(
        np.where(provable, magnitudes, 0), _POWERS_OF_TEN[np.where(provable, decimals, 0)]
    )
    provable &= product < 1e17
    whole = np.rint(np.where(provable, product, 0))
    rest = np.where(provable, (product - whole) + error, 0)
    provable &= np.abs(rest - np.rint(rest)) < 0.499  # a tie is left to the exact test
    rounded = whole.astype(np.int64) + np.rint(rest).astype(np.int64)
    last_digits = 10 * (characters[ends - 2] - ord("0")) + (characters[ends - 1] - ord("0"))

    is_short = np.diff(ends, prepend=0) <= 16
    proven = is_short | (provable & (rounded % 100 == last_digits))
    if b"e" in text or b"E" in text:
        exponents = np.flatnonzero(characters[1:-1] > ord("9")) + 1
        with_exponent = np.searchsorted(ends, exponents)
        proven[with_exponent] = is_short[with_exponent] & (magnitudes[with_exponent] > 1e-300)
    positions: list[int] = np.flatnonzero(~proven).tolist()
    return positions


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
