"""A cheap first look at a block, in the narrowest type that holds its values, and where they lie.

The screen sets aside the pairs whose fate is plain and that cannot hold the largest error. It can do so
in float32 because rounding keeps order: if the rounded difference is strictly below a rounded limit, the
true difference is below the true limit. Every other pair is a suspect, which `elementwise` decides.

It also estimates each row's sums for the norms, while the block is in the processor's cache. An estimate
decides only when it is far from the limit: see `Scan.is_doubtful`.

The blocks are numpy arrays, or torch tensors on a GPU, of which only the suspects are then copied.
"""

import math
from typing import NamedTuple

import numpy as np

from json_regress_tensor.kernel.measures import Task
from json_regress_tensor.kernel.norms import HUGE
from json_regress_tensor.kernel.places import Host, Values
from json_regress_tensor.model.dtypes import Array, dtype_of

RUN = 1024
"""Squares are summed in float32 over runs of this many values. That loses little, and takes one thread."""
_LEAST_SUM = 1e-25
"""Above this, the squares that float32 rounds to zero do not matter to their sum."""
_MOST_SUM = 1e38
_TINY_ERROR = 1e-5
"""A relative error below this proves that the two sides' norms agree to five digits, so one will do."""

Pairs = tuple[Array, Array]


class Look(NamedTuple):
    """What the screen leaves of one block, on the host."""

    suspects: Pairs | None
    """The pairs that need the exact test."""
    sums: Array | None = None
    """A column for each ordinary row, with estimates of its sums of e², a² and (e-a)²."""
    unsummed: Pairs | None = None
    """The other rows, one after the other, whose sums must be exact."""


class Screen:
    """For the consecutive blocks of one pair of tensors, the first two of which are given here."""

    def __init__(self, expected: Values, actual: Values, task: Task, place: Host) -> None:
        self._place = place
        dtypes = place.dtype(expected), place.dtype(actual)
        self._by_equality = any(dtype.kind in "biuOc" for dtype in dtypes)
        self._dtype = dtype_of("float32" if max(expected.itemsize, actual.itemsize) <= 4 else "float64")
        self._needs_sums = task.needs_norms
        absolute, relative = task.tolerances.absolute, task.tolerances.relative
        self._is_exact = not (absolute or relative)
        number = self._dtype.type
        # With no tolerance every difference fails, so only the largest ones need a closer look.
        self._absolute = math.inf if self._is_exact else float(number(absolute))
        self._relative = float(np.nextafter(number(relative), number(0)))
        self._tiny = float(np.finfo(self._dtype).smallest_subnormal)
        self._largest = 0.0
        self._gap = self._size = place.empty(0, self._dtype)
        self.failures = 0
        """How many of the pairs that were set aside so far fail."""

    def look(self, expected: Values, actual: Values, row_length: int) -> Look:
        """Screen the next block. Any sums are those of its rows, and what is left over is unsummed."""
        if self._by_equality:
            suspects = self._picked(expected, actual, self._where(expected != actual))
            return Look(suspects, None, self._picked(expected, actual, ... if self._needs_sums else None))
        if not self._needs_sums and (few := self._few_that_differ(expected, actual)) is not None:
            return Look(self._picked(expected, actual, self._where(few)))
        place, library, count = self._place, self._place.library, len(expected)
        if len(self._gap) < count:
            self._gap, self._size = place.empty(count, self._dtype), place.empty(count, self._dtype)
        wide = place.widen(expected, self._dtype), place.widen(actual, self._dtype)
        gap = library.subtract(*wide, out=self._gap[:count])
        peak = float(library.abs(gap, out=gap).max())
        where = self._where(self._near_a_limit(*wide, gap, peak))
        if self._is_exact and peak != 0 and where is not ...:
            self.failures += int(library.count_nonzero(gap > 0))
            if where is not None:
                # Every suspect was counted just now, unless its gap is NaN.
                counted = library.count_nonzero(gap[where] > 0) if math.isnan(peak) else len(where)
                self.failures -= int(counted)
        suspects = self._picked(expected, actual, where)
        if not self._needs_sums:
            return Look(suspects)
        end = count - count % row_length
        rows = [values[:end].reshape(-1, row_length) for values in (*wide, gap)]
        sums = self._sums(*rows)
        odd = self._odd_rows(sums, rows[0], rows[2], peak) if end else None
        if odd is None:
            left_over = slice(end, None) if end < count else None
            return Look(suspects, sums, self._picked(expected, actual, left_over))
        unsummed_expected, unsummed_actual = (
            np.append(place.fetch(values[:end].reshape(-1, row_length), odd), place.fetch(values[end:]))
            for values in (expected, actual)
        )
        return Look(suspects, np.delete(sums, odd, axis=1), (unsummed_expected, unsummed_actual))

    def _near_a_limit(self, expected: Values, actual: Values, gap: Values, peak: float) -> Values | None:
        """A mask of the suspects, or None if there are none."""
        has_nan = math.isnan(peak)
        if self._largest < (largest := self._place.largest_number(gap) if has_nan else peak) < math.inf:
            self._largest = largest
        limit = max(min(self._absolute, self._largest), self._tiny)
        if peak < limit:
            return None
        suspects = ~(gap < limit) if has_nan else gap >= limit
        if self._relative and not peak < self._absolute:
            allowed = self._magnitudes(expected)
            allowed *= self._relative
            suspects &= ~((gap < allowed) & (gap < self._largest))
        if has_nan:  # Equal infinities, as in a mask, leave a NaN too.
            suspects &= expected != actual
        return suspects

    def _few_that_differ(self, expected: Values, actual: Values) -> Values | None:
        """For 16-bit floats, the pairs whose bits differ, if they are few: that spares widening the rest."""
        if expected.itemsize != 2 or expected.dtype != actual.dtype:
            return None
        bits = self._place.bits(expected)
        differ = bits != self._place.bits(actual)
        if int(self._place.library.count_nonzero(differ)) > len(differ) // 32:
            return None
        # Equal bits pass unless they are a NaN, whose magnitude is above that of infinity.
        infinity = np.array(np.inf, self._place.dtype(expected)).view(np.int16)
        return None if int((bits & 0x7FFF).max()) > infinity else differ

    def _where(self, mask: Values | None) -> Values | None:
        """The indices that a mask selects, None for none, or `...` if testing all is quicker than picking."""
        if mask is None:
            return None
        where = self._place.indices(mask, most=len(mask) // 4)
        if where is None:
            return ...
        return where if len(where) else None

    def _picked(self, expected: Values, actual: Values, where: Values | None) -> Pairs | None:
        if where is None:
            return None
        return self._place.fetch(expected, where), self._place.fetch(actual, where)

    def _sums(self, expected: Values, actual: Values, gap: Values) -> Array:
        """The three sums of each row. Where every error is tiny, that of e² stands for that of a² too."""
        expected_sums, error_sums = self._sums_of_squares(expected), self._sums_of_squares(gap)
        are_alike = (error_sums <= _TINY_ERROR**2 * expected_sums).all()
        actual_sums = expected_sums if are_alike else self._sums_of_squares(actual)
        return np.array([expected_sums, actual_sums, error_sums], np.float64)

    def _sums_of_squares(self, rows: Values) -> Array:
        place, (count, length) = self._place, rows.shape
        if length < 2 * RUN:
            return place.fetch(place.squares(rows))
        end = length - length % RUN
        runs = place.fetch(place.squares(rows[:, :end].reshape(count, -1, RUN)))
        sums: Array = runs.sum(axis=1, dtype=np.float64) + place.fetch(place.squares(rows[:, end:]))
        return sums

    def _odd_rows(self, sums: Array, expected: Values, gap: Values, peak: float) -> Array | None:
        """The rows with a huge value, one that is not finite, or squares too small for float32."""
        if sums.min() >= _LEAST_SUM and sums.max() < HUGE**2:
            return None
        expected_sums, _, error_sums = sums
        odd = ~(sums.max(axis=0) < _MOST_SUM)
        is_tiny = expected_sums < _LEAST_SUM
        if is_tiny.any() or (expected_sums >= HUGE**2).any():
            sizes = self._row_peaks(self._magnitudes(expected))
            odd |= (sizes >= HUGE) | (is_tiny & (sizes > 0))
        if peak != 0 and (is_close := error_sums < _LEAST_SUM).any():
            odd |= is_close & (self._row_peaks(gap) > 0)
        return np.flatnonzero(odd) if odd.any() else None

    def _row_peaks(self, rows: Values) -> Array:
        return self._place.fetch(self._place.library.amax(rows, 1))

    def _magnitudes(self, values: Values) -> Values:
        """In a buffer that the next call reuses."""
        out = self._size[: math.prod(values.shape)].reshape(values.shape)
        return self._place.library.abs(values, out=out)
