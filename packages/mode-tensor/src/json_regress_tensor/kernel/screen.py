"""A cheap first look at a block, in the narrowest type that holds its values.

The screen sets aside the pairs whose fate is plain and that cannot hold the largest error. It can do so
in float32 because rounding keeps order: if the rounded difference is strictly below a rounded limit, the
true difference is below the true limit. Every other pair is a suspect, which `elementwise` decides.

It also estimates the sums for `relative_l2`, while the block is in the processor's cache. An estimate
decides only when it is far from the limit: see `Scan.is_doubtful`.
"""

import numpy as np

from json_regress_tensor.kernel.norms import HUGE, holds_huge
from json_regress_tensor.model.dtypes import Array, dtype_of, holds_whole_numbers, widen
from json_regress_tensor.rules import Tolerances

_RUN = 1024
"""Squares are summed in float32 over this many values. That loses little, and BLAS uses one thread."""
_LEAST_SUM = 1e-25
"""Above this, the squares that float32 rounds to zero do not matter to their sum."""


class Screen:
    """For the consecutive blocks of one pair of tensors, the first of which is the longest."""

    def __init__(self, expected: Array, actual: Array, tolerances: Tolerances) -> None:
        self._by_equality = holds_whole_numbers(expected) or "c" in (expected.dtype.kind, actual.dtype.kind)
        self._dtype = dtype_of("float32" if max(expected.itemsize, actual.itemsize) <= 4 else "float64")
        self._estimates = tolerances.relative_l2 > 0 and not self._by_equality and self._dtype.itemsize == 4
        self._is_exact = not (tolerances.absolute or tolerances.relative)
        number = self._dtype.type
        # With no tolerance every difference fails, so only the largest ones need a closer look.
        self._absolute = number(np.inf if self._is_exact else tolerances.absolute)
        self._relative = np.nextafter(number(tolerances.relative), number(0))
        self._tiny = np.finfo(self._dtype).smallest_subnormal
        self._largest = number(0)
        self._gap, self._limit = np.empty((2, expected.size), self._dtype)
        self.failures = 0
        """How many of the pairs that were set aside so far fail."""
        self.sums: Array | None = None
        """Estimates of the last block's sums, for `Bands.ordinary`, or None if it needs the exact ones."""

    def suspects(self, expected: Array, actual: Array) -> Array | None:
        """A mask of the pairs that need the exact test, or None if there are none."""
        if self._by_equality:
            return _unequal(expected, actual)
        if not self._estimates and (few := _few_that_differ(expected, actual)) is not None:
            return few
        expected, actual = widen(expected, self._dtype), widen(actual, self._dtype)
        gap = np.subtract(expected, actual, out=self._gap[: expected.size])
        peak = np.abs(gap, out=gap).max()
        if self._estimates:
            self.sums = _estimate_sums(expected, actual, gap, peak)
        suspects = self._near_a_limit(expected, actual, gap, peak)
        if self._is_exact and peak != 0:
            differ = gap > 0
            self.failures += int(np.count_nonzero(differ if suspects is None else differ & ~suspects))
        return suspects

    def _near_a_limit(self, expected: Array, actual: Array, gap: Array, peak: float) -> Array | None:
        has_nan = np.isnan(peak)
        if self._largest < (largest := np.fmax.reduce(gap) if has_nan else peak) < np.inf:
            self._largest = largest
        limit = max(min(self._absolute, self._largest), self._tiny)
        if peak < limit:
            return None
        suspects: Array = ~(gap < limit) if has_nan else gap >= limit
        if self._relative and not peak < self._absolute:
            allowed = np.abs(expected, out=self._limit[: expected.size])
            allowed *= self._relative
            suspects &= ~((gap < allowed) & (gap < self._largest))
        if has_nan:  # Equal infinities, as in a mask, leave a NaN too.
            suspects &= expected != actual
        return suspects


def _estimate_sums(expected: Array, actual: Array, gap: Array, peak: float) -> Array | None:
    if expected.size % _RUN:
        return None
    runs = np.empty((3, expected.size // _RUN), np.float32)
    for values, out in zip((expected, actual, gap), runs, strict=True):
        matrix = values.reshape(-1, _RUN)
        np.vecdot(matrix, matrix, out=out)
    expected_sum, actual_sum, error_sum = runs.sum(axis=1, dtype=np.float64).tolist()
    total = expected_sum + actual_sum
    if not _LEAST_SUM < total + error_sum < np.inf or (peak > 0 and error_sum < _LEAST_SUM):
        return None
    if expected_sum >= HUGE**2 and runs[0].max() >= HUGE**2 and holds_huge(expected):
        return None
    return np.array([expected_sum, actual_sum, error_sum, (total - error_sum) / 2])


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
