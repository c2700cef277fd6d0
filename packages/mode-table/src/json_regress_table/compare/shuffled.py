"""Pairing rows by key, or as a multiset, and comparing them.

Only the pairing is held whole, with one column of `actual` at a time. `expected` streams past it:

    expected keys  [7, 3, 9]
    actual keys    [3, 5, 7]     ->  partners [2, 0, -1]: key 9 is missing, and key 5 is unexpected

If that would take more than `memory_mb`, both tables are first shared among buckets on disk, by a hash of
the key. Partners land in the same bucket, and each pair of buckets is then compared as above.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from json_regress.executor import on_threads
from json_regress.plugin import Executor, Failure
from json_regress.progress import progress
from json_regress_table.compare.cells import RowNumbers, Tally, compare_cells
from json_regress_table.compare.codes import Codes, codes_of, combined, hashes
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
from json_regress_table.compare.numbers import canonical
from json_regress_table.model.arrays import (
    Cells,
    Joiner,
    from_numpy,
    in_step,
    joined,
    numbers_of,
)
from json_regress_table.model.table import Column, Held, Spool, Table, counting
from json_regress_table.rules import TableRules
from json_regress_tensor.api import Array

_PAIRING_BYTES = 40
"""About what pairing takes for each row of either side, apart from the key itself."""
_MAX_BUCKETS = 64
_MAX_DEPTH = 3
_MAX_THREADS = 4


class _TooLarge(Exception):
    def __init__(self, times: float) -> None:
        self.times = times


class _Side(msgspec.Struct, frozen=True):
    """A table, or a bucket of one, with the number that each of its rows has in the whole."""

    table: Table
    row_numbers: Callable[[], Iterator[Cells]] | None = None

    def numbers(self) -> RowNumbers:
        if self.row_numbers is None:
            return range(self.table.rows)
        return numbers_of(joined(list(self.row_numbers()), pa.int64()))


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
        compared = [pair for pair in pairs if pair.in_force() or _is_numeric_text(pair)]
    return _Shuffled(keys, compared, rules, blank, executor).compare(_Side(expected), _Side(actual), depth=0)


def _is_numeric_text(pair: ColumnPair) -> bool:
    return pair.numbers is not None and pair.numbers.dtype() != "string"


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

    def compare(self, expected: _Side, actual: _Side, depth: int) -> Outcome:
        # Rows that are all alike cannot be shared among buckets, so the splitting must end.
        memory = self._memory if depth < _MAX_DEPTH and self._keys else math.inf
        try:
            return self._compare_whole(expected, actual, memory, depth)
        except _TooLarge as error:
            count = min(math.ceil(1.5 * error.times), _MAX_BUCKETS)
        outcome = Outcome(self._blank)
        with Spool(0) as spool, progress("comparing tables on disk", count) as bar:
            buckets = (self._split(side, count, depth, spool) for side in (expected, actual))
            for expected_bucket, actual_bucket in zip(*buckets, strict=True):
                outcome.add(self.compare(expected_bucket, actual_bucket, depth + 1))
                bar.advance()
        return outcome

    def _compare_whole(self, expected: _Side, actual: _Side, memory: float, depth: int) -> Outcome:
        rows = expected.table.rows + actual.table.rows
        if rows * _PAIRING_BYTES > memory:
            raise _TooLarge(rows * _PAIRING_BYTES / memory)
        threads = min(threads_for(rows * len(self._compared), self._executor), _MAX_THREADS)
        # Each thread holds a column, and holds it twice while it joins the pieces.
        room = memory / (2 * max(threads, 2))
        if self._rules.keys:
            partners = self._partners_by_key(expected, actual, room)
        else:
            partners = self._partners_as_multiset(expected.table, actual.table, room)
        if not depth and expected.table.rows == actual.table.rows and _is_identity(partners):
            return compare_in_order(expected.table, actual.table, self._compared, self._blank, self._executor)

        numbers, actual_numbers = expected.numbers(), actual.numbers()
        joiner = Joiner()

        def compare_column(pair: ColumnPair) -> Tally:
            tally = self._blank.fresh()
            whole = _load(pair, [actual.table], room, joiner)
            for here, cells, actual_cells in _paired_cells(pair, expected.table, whole, partners):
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

    def _partners_by_key(self, expected: _Side, actual: _Side, room: float) -> Array:
        """For each row of `expected`, its row of `actual`, or -1."""
        tables = expected.table, actual.table
        codes = functools.reduce(combined, (_codes(key, tables, room) for key in self._keys))
        both = np.split(codes.values, [expected.table.rows])
        for side, values in zip((expected, actual), both, strict=True):
            if not _are_unique(values, codes.size):
                raise self._repeated_key(side, values)
        return _partners_of_unique(both[0], both[1], codes.size)

    def _repeated_key(self, side: _Side, values: Array) -> Failure:
        is_first = np.zeros(len(values), bool)
        is_first[np.unique(values, return_index=True)[1]] = True
        again = int(is_first.argmin())
        key = {pair.name: shown(next(pair.read(side.table, range(again, again + 1)))) for pair in self._keys}
        first, second = (
            int(side.numbers()[row]) + 1 for row in (int((values == values[again]).argmax()), again)
        )
        cause = f"the key {described(key)} is repeated, in rows {first:,} and {second:,}"
        advice = "add a column to `keys`, or use `unordered`"
        return side.table.source.failure("invalid_input", f"{cause}; {advice}", row=second)

    def _partners_as_multiset(self, expected: Table, actual: Table, room: float) -> Array:
        """Rows pair if their exact columns are equal. Among several such, the other columns choose."""
        tables = expected, actual
        codes = codes_of(pa.nulls(expected.rows + actual.rows))
        for done, key in enumerate(self._keys, start=1):
            codes = combined(codes, _codes(key, tables, room))
            both = np.split(codes.values, [expected.rows])
            if all(_are_unique(values, codes.size) for values in both):
                # Each row has one candidate at most. Checking it is far quicker than coding more columns.
                partners = _partners_of_unique(both[0], both[1], codes.size)
                for other in self._keys[done:]:
                    _unpair_unequal(other, expected, actual, partners, room)
                return partners
        tolerant = [pair for pair in self._compared if pair.in_force()]
        columns = [Tolerant(pair, _load(pair, tables, 2 * room / max(len(tolerant), 2))) for pair in tolerant]
        return partners_in_groups(codes, columns, expected.rows, calibrating=self._blank.measures_size)

    def _split(self, side: _Side, count: int, depth: int, spool: Spool) -> list[_Side]:
        """Share a table's rows among `count` buckets, a column at a time. The rows keep their order."""
        table = side.table
        kept_buckets, sizes = [], np.zeros(count, int)
        for cells in in_step(*(key.read(table) for key in self._keys)):
            cells = [_by_value(key, each) for key, each in zip(self._keys, cells, strict=True)]
            # Each depth goes by other bits, or a bucket's rows would all stay together.
            buckets = (hashes(cells, len(cells[0])) >> np.uint64(12 * depth)) % np.uint64(count)
            kept_buckets.append(spool.put(from_numpy(buckets.astype(np.uint8))))
            sizes += np.bincount(buckets.astype(np.uint8), minlength=count)

        def share(stream: Iterator[Cells]) -> list[Callable[[], Iterator[Cells]]]:
            shares: list[list[Callable[[], Sequence[Cells]]]] = [[] for _ in range(count)]
            for cells, buckets in in_step(stream, _fetched(kept_buckets)):
                cells = cells.take(from_numpy(np.argsort(numbers_of(buckets), kind="stable")))
                ends = np.bincount(numbers_of(buckets), minlength=count).cumsum().tolist()
                for kept, (start, end) in zip(shares, itertools.pairwise([0, *ends]), strict=True):
                    if start < end:
                        kept.append(spool.put(cells[start:end]))
            return [functools.partial(_fetched, kept) for kept in shares]

        pairs = {pair.name: pair for pair in (*self._keys, *self._compared)}
        threads = min(self._executor.threads, _MAX_THREADS)
        shared = dict(
            zip(pairs, on_threads(share, (pair.read(table) for pair in pairs.values()), threads), strict=True)
        )
        numbers = share(side.row_numbers() if side.row_numbers else counting(range(table.rows)))
        columns = {name: Column(name, pair.type) for name, pair in pairs.items()}
        chunks = (Held(int(sizes[at]), {name: shared[name][at] for name in pairs}) for at in range(count))
        return [
            _Side(Table(table.source, columns, [chunk]), rows)
            for chunk, rows in zip(chunks, numbers, strict=True)
        ]


def _fetched(kept: list[Callable[[], Sequence[Cells]]]) -> Iterator[Cells]:
    for fetch in kept:
        yield from fetch()


def _load(pair: ColumnPair, tables: Sequence[Table], room: float, joiner: Joiner | None = None) -> Cells:
    """A whole column, of one table or of both in turn."""
    total = sum(table.rows for table in tables)

    def pieces() -> Iterator[Cells]:
        rows = size = 0
        for table in tables:
            for cells in pair.read(table):
                rows, size = rows + len(cells), size + cells.nbytes
                if size > room:
                    raise _TooLarge(size / rows * total / room)
                yield cells

    return (joiner or Joiner()).join(pieces(), pair.type, total)


def _by_value(pair: ColumnPair, cells: Cells) -> Cells:
    return canonical(cells) if _is_numeric_text(pair) else cells


def _codes(pair: ColumnPair, tables: Sequence[Table], room: float) -> Codes:
    """For the rows of `expected`, and then those of `actual`."""
    return codes_of(_by_value(pair, _load(pair, tables, room)))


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
        rows, theirs = np.arange(start, start + len(cells)), partners[start : start + len(cells)]
        start += len(cells)
        if theirs.min() < 0:
            is_paired = theirs >= 0
            rows, theirs, cells = rows[is_paired], theirs[is_paired], cells.filter(from_numpy(is_paired))
        yield rows, cells, pc.take(whole, from_numpy(theirs), boundscheck=False)


def _unpair_unequal(pair: ColumnPair, expected: Table, actual: Table, partners: Array, room: float) -> None:
    for rows, cells, actual_cells in _paired_cells(pair, expected, _load(pair, [actual], room), partners):
        if not cells.equals(actual_cells):
            codes = codes_of(_by_value(pair, pa.concat_arrays([cells, actual_cells]))).values
            partners[rows[codes[: len(rows)] != codes[len(rows) :]]] = -1
