"""Pairing the rows of a multiset that only their columns with a tolerance tell apart.

Rows that are equal in every exact column form a group. Within it they first pair in sorted order, but noise
can swap two of them:

    expected  (1.000, 5)  (1.001, 9)
    actual    (1.000, 9)  (1.001, 5)      at absolute 0.01 both pairs fail, though the crossed ones pass

The rows that fail are set free, and try the free rows that lie near them. A row that is still free then gets
a full search for an augmenting path: a chain of rows that each give up their partner for another. If there is
no such path, no pairing passes, so the mismatch is certain. Only the tolerances decide that a pair passes.
"""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from json_regress.plugin import Failure
from json_regress_table.compare.cells import failing_rows
from json_regress_table.compare.codes import Codes, codes_of
from json_regress_table.compare.columns import ColumnPair
from json_regress_table.model.arrays import Cells, from_numpy, lengths_of, mask_of, numbers_of, offsets_of
from json_regress_table.model.table import batch_rows
from json_regress_tensor.api import Array

_MAX_ROUNDS = 16
_MAX_SEARCHED_BYTES = 2 << 30
_BYTES_PER_STEP = 1 << 17
"""A step of the search takes about as long as comparing this much, however small its group is."""


class Tolerant(NamedTuple):
    """A column that has a tolerance: the cells of `expected`, and then those of `actual`."""

    pair: ColumnPair
    cells: Cells


def partners_in_groups(
    groups: Codes, columns: list[Tolerant], expected_rows: int, calibrating: bool
) -> Array:
    """For each row of `expected`, its row of `actual`, or -1. Every pair passes, if that is possible."""
    pairing = _Pairing(groups, columns, expected_rows)
    in_order = pairing.by_rank(*pairing.free(), pairing.sort_keys)
    if columns:
        pairing.propose(*in_order)
        if not calibrating:
            pairing.try_near_rows()
            pairing.search()
        elif pairing.is_in_doubt():
            # The errors between the wrong rows would be proposed as tolerances.
            raise _too_alike("their errors cannot be measured")
        in_order = pairing.by_rank(*pairing.free(), pairing.sort_keys)
    pairing.join(*in_order)
    partners = pairing.partners[:expected_rows]
    return np.where(partners < 0, -1, partners - expected_rows)


def _too_alike(consequence: str) -> Failure:
    cause = f"some rows differ only in columns that have a tolerance, and {consequence}"
    return Failure("invalid_rules", f"unordered: {cause}; use `keys`, or add a column that tells them apart")


class _Pairing:
    """The rows of both sides are numbered together, those of `expected` first."""

    def __init__(self, groups: Codes, columns: list[Tolerant], expected_rows: int) -> None:
        self._groups, self._columns, self._expected_rows = groups, columns, expected_rows
        self._sizes = [
            np.bincount(side, minlength=groups.size) for side in np.split(groups.values, [expected_rows])
        ]
        self.partners = np.full(len(groups.values), -1)
        self._numbers = [cells.cast(pa.float64()) if pair.numbers else cells for pair, cells in columns]
        # With ties broken by the exact values, the same rows in another order always pair alike.
        ties = [codes_of(pair.by_value(cells)).values for pair, cells in columns]
        self.sort_keys = [*map(_sort_values, self._numbers), *ties][::-1]

    def free(self) -> tuple[Array, Array]:
        """The rows of each side that have no partner."""
        rows = np.flatnonzero(self.partners < 0)
        return rows[rows < self._expected_rows], rows[rows >= self._expected_rows]

    def join(self, expected: Array | int, actual: Array | int) -> None:
        self.partners[expected], self.partners[actual] = actual, expected

    def propose(self, expected: Array, actual: Array) -> None:
        passes = self._passing(expected, actual)
        self.join(expected[passes], actual[passes])

    def _passing(self, expected: Array, actual: Array) -> Array:
        """The positions of the pairs that pass in every column."""
        passing = np.arange(len(expected))
        for pair, cells in self._columns:
            step = batch_rows(cells)
            for start in range(0, len(passing), step):
                batch = passing[start : start + step]
                both = (cells.take(from_numpy(rows[batch])) for rows in (expected, actual))
                batch[failing_rows(pair, *both)] = -1
            passing = passing[passing >= 0]
        return passing

    def _sorted(self, rows: Array, keys: list[Array]) -> Array:
        ordered: Array = rows[np.lexsort([key[rows] for key in (*keys, self._groups.values)])]
        return ordered

    def by_rank(self, expected: Array, actual: Array, keys: list[Array]) -> tuple[Array, Array]:
        """Within each group, the first of each side's rows, then the second, and so on."""
        expected, actual = self._sorted(expected, keys), self._sorted(actual, keys)
        group = self._groups.values[expected]
        counts, actual_counts = (
            np.bincount(self._groups.values[rows], minlength=self._groups.size) for rows in (expected, actual)
        )
        rank = np.arange(len(expected)) - offsets_of(counts)[group]
        has_partner = rank < actual_counts[group]
        return expected[has_partner], actual[(offsets_of(actual_counts)[group] + rank)[has_partner]]

    def try_near_rows(self) -> None:
        """Rows that are near in every column are near in any mix of the columns. Each round tries others."""
        random = np.random.default_rng(0)
        for _ in range(_MAX_ROUNDS):
            before = self.free()
            if not all(map(len, before)):
                return
            free = np.concatenate(before)
            # Strips of one mix spread the rows out, so that in the other a row's neighbour is its partner.
            keys = list(np.zeros((2, len(self.partners))))
            keys[0][free] = self._mix(free, random)
            keys[1][free] = np.floor(self._mix(free, random) * len(free) ** 0.5 / 8 + random.random())
            self.propose(*self.by_rank(*before, keys))
            # A row that has changed shifts the ranks of the others, but they keep their neighbours.
            ordered = self._sorted(free[self.partners[free] < 0], keys)
            for direction in (1, -1):
                rows = ordered[self.partners[ordered] < 0][::direction]
                is_expected, group = rows < self._expected_rows, self._groups.values[rows]
                meets = is_expected[:-1] & ~is_expected[1:] & (group[:-1] == group[1:])
                self.propose(rows[:-1][meets], rows[1:][meets])
            if (self.partners[free] < 0).all():
                return

    def _mix(self, rows: Array, random: "np.random.Generator") -> Array:
        """A sum of the numbers in each row, under weights that are drawn anew."""
        mix = np.zeros(len(rows))
        for cells in self._numbers:
            values = _sort_values(cells.take(from_numpy(rows)), turn=random.uniform(1, 3))
            mix += random.uniform(0.1, 1) * _scaled(values)
        return mix

    def is_in_doubt(self) -> bool:
        """Whether a free row has several candidates, and more than one number by which to choose."""
        if len(self._columns) == 1 and not pa.types.is_nested(self._columns[0].cells.type):
            return False
        return bool((self._sizes[1][self._groups.values[self.free()[0]]] > 1).any())

    def search(self) -> None:
        """Find a partner for every free row, or stop as soon as it is certain that one can have none."""
        free = self.free()[0]
        if not len(free) or (self._sizes[0] != self._sizes[1]).any():
            return
        groups, sizes = self._groups.values, self._sizes[1]
        members = np.argsort(groups[self._expected_rows :], kind="stable") + self._expected_rows
        starts = offsets_of(sizes)
        row_bytes = sum(column.cells.nbytes for column in self._columns) / len(groups)
        searched = 0.0
        for row in free[np.argsort(sizes[groups[free]], kind="stable")].tolist():
            for tried in self._augment(row, members[starts[groups[row]] : starts[groups[row] + 1]]):
                searched += tried * row_bytes + _BYTES_PER_STEP
                if searched > _MAX_SEARCHED_BYTES:
                    raise _too_alike("too many are near each other to try every pairing")
            if self.partners[row] < 0:
                return

    def _augment(self, start: int, unseen: Array) -> Iterator[int]:
        """Search breadth first for a path to a free row of `actual`. Yield the pairs that each step tries."""
        reached_from: dict[int, int] = {}
        queue = collections.deque([start])
        while queue and len(unseen):
            row = queue.popleft()
            yield len(unseen)
            passing = self._passing(np.full(len(unseen), row), unseen)
            reached, unseen = unseen[passing], np.delete(unseen, passing)
            reached_from.update(dict.fromkeys(reached.tolist(), row))
            if len(ends := reached[self.partners[reached] < 0]):
                actual = int(ends[0])
                while actual >= 0:
                    expected = reached_from[actual]
                    given_up = int(self.partners[expected])
                    self.join(expected, actual)
                    actual = given_up
                return
            queue.extend(self.partners[reached].tolist())


@np.errstate(all="ignore")
def _scaled(numbers: Array) -> Array:
    """Finite numbers of about unit spread, so that no column drowns the others."""
    is_finite = np.abs(numbers) < 1e150
    spread = numbers[is_finite].std() if is_finite.any() else 0.0
    return np.where(is_finite, numbers / (spread or 1.0), np.nan_to_num(np.sign(numbers), nan=2.0) * np.pi)


def _sort_values(cells: Cells, turn: float = 1.0) -> Array:
    """A double for each cell, which is near that of a cell within a tolerance. It only orders the rows.

    The parts of a list or a struct are summed, each under its own weight, which `turn` chooses. A plain sum
    would be the same for all probabilities and one-hot vectors.
    """
    kind = cells.type
    values: Any = np.zeros(len(cells))
    with np.errstate(all="ignore"):
        if pa.types.is_struct(kind):
            for position, field in enumerate(cells.flatten()):
                values += np.cos(turn * position) * np.clip(
                    np.nan_to_num(_sort_values(field, turn)), -1e300, 1e300
                )
        elif pa.types.is_large_list(kind):
            lengths = lengths_of(cells)
            rows = np.repeat(np.arange(len(cells)), lengths)
            positions = np.arange(len(rows)) - offsets_of(lengths)[rows]
            weights = np.cos(turn * np.arange(lengths.max(initial=0)))
            elements = np.nan_to_num(_sort_values(cells.flatten(), turn))
            values = np.bincount(rows, weights[positions] * elements, len(cells))
        elif pa.types.is_decimal(kind):
            values = numbers_of(cells.cast(pa.float64(), safe=False))
        elif pa.types.is_primitive(kind) and not pa.types.is_boolean(kind):
            values = numbers_of(cells).astype(np.float64)
    # Nulls go first, before even minus infinity, and NaN goes last.
    return np.where(mask_of(cells.is_valid()), np.maximum(values, -np.finfo(float).max), -np.inf)
