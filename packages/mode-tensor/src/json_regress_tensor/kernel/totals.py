"""The sums behind the norms of one large tensor, gathered a block at a time.

A block is either whole rows or a part of one row. Its sums come as the screen's estimates, as exact errors,
or some of each. With rows of 2 values, the blocks [3, 4, 1, 0] against [3, 0, 1, 0] and [0, 0] against [0, 0]
have the row errors 0.8, 0 and none, so `row_relative_l2` is sqrt(0.64 / 2).
"""

import numpy as np

from json_regress_tensor.kernel.elementwise import Errors
from json_regress_tensor.kernel.norms import Bands, Norms, add_up, row_norms, sum_all
from json_regress_tensor.kernel.rows import RowErrors
from json_regress_tensor.model.dtypes import Array

_MAX_HELD_ROWS = 1 << 14


class Totals:
    """`row_length` is zero if rows do not matter."""

    def __init__(self, row_length: int) -> None:
        self._row_length = row_length
        self.is_estimate = False
        self._sums: list[Bands] = []
        self._rows = RowErrors()
        self._row_start = 0
        """Where in `_sums` the row begins that is longer than a block."""
        self._held: list[Array] = []
        """Estimates wait here, since adding them up for each block would take as long as making them."""
        self._held_rows = self._held_length = 0
        self._holds_rows = False

    def __bool__(self) -> bool:
        return bool(self._sums)

    def add_exact(self, errors: Errors, are_rows: bool, with_cosine: bool = False) -> None:
        if are_rows:
            self._rows.add(row_norms(errors, self._row_length, self._sums))
        else:
            self._sums.append(sum_all(errors, with_cosine))

    def add_estimates(self, sums: Array, length: int, are_rows: bool) -> None:
        """Take in `Look.sums` for runs of `length` pairs. Call `flush` after the last."""
        self._held.append(sums)
        self._held_rows += sums.shape[1]
        self._held_length, self._holds_rows = length, are_rows
        if self._held_rows > _MAX_HELD_ROWS:
            self.flush()

    def flush(self) -> None:
        if self._held_rows:
            sums = np.concatenate(self._held, axis=1)
            expected, actual, error = sums
            if self._holds_rows:
                self._rows.add_in_band(np.sqrt(error / np.maximum(expected, actual)), band=0)
            # No cosine is asked of an estimate.
            terms = np.append(sums.sum(axis=1), np.nan)
            self._sums.append(Bands.ordinary(terms[:, None], self._held_rows * self._held_length))
            self.is_estimate = True
        self._held, self._held_rows = [], 0

    def end_long_row(self) -> None:
        """Say that the parts since the last such call make one row."""
        self.flush()
        row = add_up(self._sums[self._row_start :])
        self._sums[self._row_start :] = [row]
        self._row_start += 1
        self._rows.add(row.norms())

    def extend(self, following: "Totals") -> None:
        self._sums += following._sums
        self._rows.extend(following._rows)
        self.is_estimate |= following.is_estimate

    def norms(self) -> Norms:
        """Of the whole tensor."""
        self._sums = [add_up(self._sums)]
        return self._sums[0].norms()

    def row_relative_l2(self) -> Array:
        return self._rows.row_relative_l2()
