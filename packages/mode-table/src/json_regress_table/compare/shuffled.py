"""Pairing rows by key, or as a multiset, and comparing them.

Only the pairing is held whole, with one column of `actual` at a time. `expected` streams past it:

    expected keys  [7, 3, 9]
    actual keys    [3, 5, 7]     ->  partners [2, 0, -1]: key 9 is missing, and key 5 is unexpected

If that would take more than `memory_mb`, both tables are first shared among buckets on disk, by a hash of
the key. Partners land in the same bucket, and each pair of buckets is then compared as above.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from json_regress.executor import on_threads
from json_regress.plugin import Executor, Failure
from json_regress.progress import progress
from json_regress_table.compare.buckets import MAX_BUCKETS, Bucket, Splitter
from json_regress_table.compare.cells import RowNumbers, Tally, compare_cells
from json_regress_table.compare.codes import Codes, TooLarge, codes_of, combined
from json_regress_table.compare.columns import ColumnPair
from json_regress_table.compare.findings import described, shown
from json_regress_table.compare.in_order import (
    Lone,
    Outcome,
    are_sorted_alike,
    compare_in_order,
    threads_for,
)
from json_regress_table.compare.multiset import Tolerant, partners_in_groups
from json_regress_table.model.arrays import Cells, Joiner, from_numpy
from json_regress_table.model.table import Spool, Table
from json_regress_table.rules import TableRules
from json_regress_tensor.api import Array

_PAIRING_BYTES = 40
"""About what pairing takes for each row of either side, apart from the key itself."""
_BUCKET_BYTES = 320
"""What each row is allowed in a bucket. The keys there lie far apart, so they need a hash table."""
_MAX_DEPTH = 3
_MAX_THREADS = 4


def compare_shuffled(
    expected: Table,
    actual: Table,
    pairs: list[ColumnPair],
    rules: TableRules,
    blank: Tally,
    executor: Executor,
) -> Outcome:
    """Compare under `keys` or `unordered`. A repeated key raises a `Failure`."""
    if rules.keys:
        by_name = {pair.name: pair for pair in pairs}
        keys = [by_name[name] for name in rules.keys]
        compared = [pair for pair in pairs if pair.name not in rules.keys]
        if are_sorted_alike(expected, actual, keys, executor):
            return compare_in_order(expected, actual, compared, blank, executor)
    else:
        keys = [pair for pair in pairs if not pair.in_force()]
        # Numbers in CSV pair by their values, and are then compared to count the respelled ones.
        compared = [pair for pair in pairs if pair.in_force() or pair.is_numeric_text()]
    shuffled = _Shuffled(keys, compared, rules, blank, executor)
    return shuffled.compare(Bucket(expected), Bucket(actual), depth=0)


class _Limits(NamedTuple):
    """In bytes. Past either, the work raises `TooLarge`."""

    memory: float
    column: float


class _Shuffled:
    def __init__(
        self,
        keys: list[ColumnPair],
        compared: list[ColumnPair],
        rules: TableRules,
        blank: Tally,
        executor: Executor,
    ) -> None:
        self._keys, self._compared = keys, compared
        self._rules, self._blank, self._executor = rules, blank, executor
        self._memory = rules.memory_mb << 20

    def compare(self, expected: Bucket, actual: Bucket, depth: int) -> Outcome:
        # Rows that are all alike cannot be shared among buckets, so the splitting must end.
        memory = self._memory if depth < _MAX_DEPTH and self._keys else math.inf
        try:
            return self._compare_whole(expected, actual, memory, depth)
        except TooLarge as error:
            for_pairing = (expected.table.rows + actual.table.rows) * _BUCKET_BYTES / memory
            count = min(math.ceil(max(1.5 * error.times, for_pairing)), MAX_BUCKETS)
        outcome = Outcome(self._blank)
        with Spool(0) as spool, progress("comparing tables on disk", count) as bar:
            threads = min(self._executor.threads, _MAX_THREADS)
            room = self._memory // (16 * _MAX_THREADS)
            splitter = Splitter(self._keys, self._compared, count, depth, spool, threads, room)
            for both in zip(splitter.split(expected), splitter.split(actual), strict=True):
                outcome.add(self.compare(*both, depth + 1))
                bar.advance()
        return outcome

    def _compare_whole(self, expected: Bucket, actual: Bucket, memory: float, depth: int) -> Outcome:
        rows = expected.table.rows + actual.table.rows
        if rows * _PAIRING_BYTES > memory:
            raise TooLarge(rows * _PAIRING_BYTES / memory)
        threads = min(threads_for(rows * len(self._compared), self._executor), _MAX_THREADS)
        # Each thread holds a column, and holds it twice while it joins the pieces.
        limits = _Limits(memory, column=memory / (2 * max(threads, 2)))
        if self._rules.keys:
            partners = self._partners_by_key(expected, actual, limits)
        else:
            partners = self._partners_as_multiset(expected.table, actual.table, limits)
        if not depth and expected.table.rows == actual.table.rows and _is_identity(partners):
            return compare_in_order(expected.table, actual.table, self._compared, self._blank, self._executor)

        numbers, actual_numbers = expected.numbers(), actual.numbers()
        joiner = Joiner()

        def compare_column(pair: ColumnPair) -> Tally:
            tally = self._blank.fresh()
            whole = _load(pair, [actual.table], limits.column, joiner)
            for here, cells, actual_cells in _paired_cells(pair, expected.table, whole, partners):
                if not cells.equals(actual_cells):
                    both_rows = _picked(numbers, here), _picked(actual_numbers, partners[here])
                    compare_cells(pair, cells, actual_cells, *both_rows, tally)
            return tally

        outcome = Outcome(self._blank)
        with progress("comparing tables", len(self._compared)) as bar:
            for pair, tally in zip(
                self._compared, on_threads(compare_column, self._compared, threads), strict=True
            ):
                outcome.tallies[pair.name] = tally
                bar.advance()
        # The slot at the end takes the rows that have no partner.
        is_taken = np.zeros(actual.table.rows + 1, bool)
        is_taken[partners] = True
        outcome.missing = self._lone(numbers, partners < 0)
        outcome.unexpected = self._lone(actual_numbers, ~is_taken[:-1])
        outcome.paired = expected.table.rows - outcome.missing.total
        return outcome

    def _lone(self, numbers: RowNumbers, mask: Array) -> Lone:
        rows = np.flatnonzero(mask)
        return Lone(len(rows), tuple(_picked(numbers, rows[: self._blank.max_samples]).tolist()))

    def _partners_by_key(self, expected: Bucket, actual: Bucket, limits: _Limits) -> Array:
        """For each row of `expected`, its row of `actual`, or -1."""
        tables = expected.table, actual.table
        codes = _codes(self._keys[0], tables, limits)
        for key in self._keys[1:]:
            codes = combined(codes, _codes(key, tables, limits), limits.memory)
        both = np.split(codes.values, [expected.table.rows])
        for side, values in zip((expected, actual), both, strict=True):
            if not _are_unique(values, codes.size):
                raise self._repeated_key(side, values)
        return _partners_of_unique(both[0], both[1], codes.size)

    def _repeated_key(self, side: Bucket, values: Array) -> Failure:
        is_first = np.zeros(len(values), bool)
        is_first[np.unique(values, return_index=True)[1]] = True
        again = int(is_first.argmin())
        key = {
            pair.name: shown(next(pair.read(side.table, range(again, again + 1))), pair.name, pair.secrets)
            for pair in self._keys
        }
        first, second = (
            int(side.numbers()[row]) + 1 for row in (int((values == values[again]).argmax()), again)
        )
        cause = f"the key {described(key)} is repeated, in rows {first:,} and {second:,}"
        advice = "add a column to `keys`, or use `unordered`"
        if side.table.null_rows and all(value is None for value in key.values()):
            advice = "skip_empty_rows=true leaves out the rows of empty cells"
        return side.table.source.failure("invalid_input", f"{cause}; {advice}", row=second)

    def _partners_as_multiset(self, expected: Table, actual: Table, limits: _Limits) -> Array:
        """Rows pair if their exact columns are equal. Among several such, the other columns choose."""
        tables = expected, actual
        codes = codes_of(pa.nulls(expected.rows + actual.rows))
        for done, key in enumerate(self._keys, start=1):
            codes = combined(codes, _codes(key, tables, limits), limits.memory)
            both = np.split(codes.values, [expected.rows])
            if all(_are_unique(values, codes.size) for values in both):
                # Each row has one candidate at most. Checking it is far quicker than coding more columns.
                partners = _partners_of_unique(both[0], both[1], codes.size)
                for other in self._keys[done:]:
                    _unpair_unequal(other, expected, actual, partners, limits.column)
                return partners
        tolerant = [pair for pair in self._compared if pair.in_force()]
        room = 2 * limits.column / max(len(tolerant), 2)
        columns = [Tolerant(pair, _load(pair, tables, room)) for pair in tolerant]
        return partners_in_groups(codes, columns, expected.rows, calibrating=self._blank.measures_size)


def _load(pair: ColumnPair, tables: Sequence[Table], room: float, joiner: Joiner | None = None) -> Cells:
    """A whole column, of one table or of both in turn."""
    total = sum(table.rows for table in tables)

    def pieces() -> Iterator[Cells]:
        rows = size = 0
        for table in tables:
            for cells in pair.read(table):
                rows, size = rows + len(cells), size + cells.nbytes
                if size > room:
                    raise TooLarge(size / rows * total / room)
                yield cells

    return (joiner or Joiner()).join(pieces(), pair.type, total)


def _codes(pair: ColumnPair, tables: Sequence[Table], limits: _Limits) -> Codes:
    """For the rows of `expected`, and then those of `actual`."""
    return codes_of(pair.by_value(_load(pair, tables, limits.column)), limits.memory)


def _are_unique(values: Array, size: int) -> bool:
    is_seen = np.zeros(size, bool)
    is_seen[values] = True
    return int(np.count_nonzero(is_seen)) == len(values)


def _partners_of_unique(expected: Array, actual: Array, size: int) -> Array:
    row_of = np.full(size, -1, np.int32 if len(actual) < 2**31 else np.int64)
    row_of[actual] = np.arange(len(actual), dtype=row_of.dtype)
    partners: Array = row_of[expected]
    return partners


def _is_identity(partners: Array) -> bool:
    return bool(np.array_equal(partners, np.arange(len(partners), dtype=partners.dtype)))


def _picked(numbers: RowNumbers, rows: Array) -> Array:
    return rows if isinstance(numbers, range) else numbers[rows]


def _paired_cells(
    pair: ColumnPair, expected: Table, whole: Cells, partners: Array
) -> Iterator[tuple[Array, Cells, Cells]]:
    """Batches of the rows of `expected` that have a partner, with their cells and those in `whole`."""
    start = 0
    for cells in pair.read(expected):
        rows, actual_rows = np.arange(start, start + len(cells)), partners[start : start + len(cells)]
        start += len(cells)
        if actual_rows.min() < 0:
            is_paired = actual_rows >= 0
            rows, actual_rows = rows[is_paired], actual_rows[is_paired]
            cells = cells.filter(from_numpy(is_paired))
        yield rows, cells, pc.take(whole, from_numpy(actual_rows), boundscheck=False)


def _unpair_unequal(pair: ColumnPair, expected: Table, actual: Table, partners: Array, room: float) -> None:
    for rows, cells, actual_cells in _paired_cells(pair, expected, _load(pair, [actual], room), partners):
        if not cells.equals(actual_cells):
            codes = codes_of(pair.by_value(pa.concat_arrays([cells, actual_cells]))).values
            partners[rows[codes[: len(rows)] != codes[len(rows) :]]] = -1
