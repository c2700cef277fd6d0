"""A cheap first look at a block, in the narrowest type that holds its values.

The screen decides nothing. It sets aside the pairs that `errors` would pass and that cannot hold the
largest error. It can do so in float32 because rounding keeps order: if the rounded difference is
strictly below a rounded limit, the true difference is below the true limit.
"""

import numpy as np

from json_regress_tensor.model.dtypes import Array, dtype_of, holds_whole_numbers, widen
from json_regress_tensor.rules import Tolerances


class Screen:
    """For the consecutive blocks of one pair of tensors, the first of which is the longest."""

    def __init__(self, expected: Array, actual: Array, limits: Tolerances) -> None:
        self._by_equality = holds_whole_numbers(expected) or "c" in (expected.dtype.kind, actual.dtype.kind)
        self._dtype = dtype_of("float32" if max(expected.itemsize, actual.itemsize) <= 4 else "float64")
        number = self._dtype.type
        self._absolute = number(limits.absolute)
        self._relative = np.nextafter(number(limits.relative), number(0))
        self._tiny = np.finfo(self._dtype).smallest_subnormal
        self._largest = number(0)
        self._gap = np.empty(expected.size, self._dtype)
        self._limit = np.empty(expected.size, self._dtype)

    def suspects(self, expected: Array, actual: Array) -> Array | None:
        """A mask of the pairs that need the exact test, or None if there are none."""
        if self._by_equality:
            return _unequal(expected, actual)
        if (few := _few_that_differ(expected, actual)) is not None:
            return few
        expected, actual = widen(expected, self._dtype), widen(actual, self._dtype)
        gap = np.subtract(expected, actual, out=self._gap[: expected.size])
        peak = np.abs(gap, out=gap).max()
        has_nan = np.isnan(peak)
        if self._largest < (largest := np.fmax.reduce(gap) if has_nan else peak) < np.inf:
            self._largest = largest
        limit = max(min(self._absolute, self._largest), self._tiny)
        if peak < limit:
            return None
        suspects: Array = ~(gap < limit)
        if self._relative and not peak < self._absolute:
            allowed = np.abs(expected, out=self._limit[: expected.size])
            allowed *= self._relative
            suspects &= ~((gap < allowed) & (gap < self._largest))
        if has_nan:  # equal infinities, as in a mask, leave a NaN too
            suspects &= expected != actual
        return suspects


def _unequal(expected: Array, actual: Array) -> Array | None:
    unequal: Array = expected != actual
    return unequal if unequal.any() else None


def _few_that_differ(expected: Array, actual: Array) -> Array | None:
    """For 16-bit floats, the pairs whose bits differ, if they are few: that spares widening the rest."""
    if expected.itemsize != 2 or expected.dtype != actual.dtype:
        return None
    bits = expected.view(np.uint16)
    differ: Array = bits != actual.view(np.uint16)
    if np.count_nonzero(differ) > differ.size // 32:
        return None
    # Equal bits pass unless they are a NaN, whose magnitude is above that of infinity.
    has_nan = (bits & 0x7FFF).max() > np.array(np.inf, expected.dtype).view(np.uint16)
    return None if has_nan else differ
