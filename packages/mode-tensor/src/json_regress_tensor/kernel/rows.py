"""`row_relative_l2`: the root mean square of the rows' errors, such that padding and masks dilute nothing.

A row that is zero on both sides has no error, and is not counted. A row of a mask has one, but it is next
to nothing. So the rows are taken in the order of their lowest band (see `norms`), and the result is the worst
that any of these growing sets gives:

    expected        actual          error   band   root mean square so far
    [3, 4]          [3, 0]          0.8     0      0.8
    [0, 0]          [0, 0]          none
    [-1e9, -1e9]    [-1e9, -1e9]    0       30     0.57

Here that is 0.8. Rows that all lie in one band, however high, are judged as one set.
"""

import numpy as np

from json_regress_tensor.kernel.norms import Norms
from json_regress_tensor.model.dtypes import Array


class RowErrors:
    """The errors of the rows of `tensors` tensors, which all have the same number of rows."""

    def __init__(self, tensors: int = 1) -> None:
        self._tensors = tensors
        self._totals: dict[int, Array] = {0: np.zeros((2, tensors))}
        """By band: for each tensor, the sum of its rows' squared errors, and how many rows have an error."""

    def add(self, rows: Norms) -> None:
        for band in np.flatnonzero(np.bincount(rows.lowest_band.astype(np.intp))).tolist():
            self.add_in_band(np.where(rows.lowest_band == band, rows.relative_l2, np.nan), band)

    def add_in_band(self, errors: Array, band: int) -> None:
        """Take in the errors of rows of one band, with NaN for a row that has none."""
        errors = errors.reshape(self._tensors, -1)
        totals = np.array([(np.fmax(errors, 0) ** 2).sum(axis=1), (errors >= 0).sum(axis=1)])
        self._totals[band] = self._totals.get(band, 0) + totals

    def extend(self, following: "RowErrors") -> None:
        for band, totals in following._totals.items():
            self._totals[band] = self._totals.get(band, 0) + totals

    def row_relative_l2(self) -> Array:
        """One entry for each tensor."""
        by_band = np.stack([self._totals[band] for band in sorted(self._totals)], axis=1)
        squares, rows = by_band.cumsum(axis=1)
        worst: Array = np.sqrt(squares / np.maximum(rows, 1)).max(axis=0)
        return worst
