"""Pairing rows by position. Each column streams through on its own, so memory does not grow with the rows.

The rows are cut wherever both tables start a new chunk, so that no row group is decoded twice:

    expected  |0      |100    |200    |300
    actual    |0  |50 |100       |250 |300        the spans are 0-100 and 100-300

A span that is one Parquet row group on each side, with the same bytes in a column, is equal there. It may
still be damaged in the same way on both sides. So it is set aside, and `check_skipped` decodes it unless
the verdict is a mismatch anyway.
"""

import functools
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from json_regress.executor import batched, on_threads
from json_regress.plugin import Executor
from json_regress.progress import progress
from json_regress_table.compare.cells import Tally, compare_cells
from json_regress_table.compare.columns import ColumnPair
from json_regress_table.formats.parquet import RowGroup
from json_regress_table.model.arrays import Cells, from_numpy, in_step, mask_of
from json_regress_table.model.table import Table, common_spans, same_cells

_TASK_CELLS = 1 << 19
_WORKER_CELLS = 1 << 22
_FEW_CELLS = 1 << 17


class Lone(NamedTuple):
    """The rows of one side that have no partner: how many, and the first few, counted from 0."""

    total: int = 0
    first: tuple[int, ...] = ()

    def merged(self, other: "Lone", max_samples: int) -> "Lone":
        return Lone(self.total + other.total, tuple(sorted(self.first + other.first)[:max_samples]))


class Piece(NamedTuple):
    """Some rows of one column."""

    pair: ColumnPair
    rows: range


class Outcome(msgspec.Struct):
    """What comparing the rows of two tables, or some of them, found."""

    blank: Tally
    """Each column's tally starts as a copy of this."""
    tallies: dict[str, Tally] = msgspec.field(default_factory=dict)
    paired: int = 0
    missing: Lone = Lone()
    unexpected: Lone = Lone()
    skipped: list[Piece] = msgspec.field(default_factory=list)

    def tally(self, name: str) -> Tally:
        return self.tallies.setdefault(name, self.blank.fresh())

    def add(self, other: "Outcome") -> None:
        for name, tally in other.tallies.items():
            self.tally(name).add(tally)
        self.paired += other.paired
        self.skipped += other.skipped
        self.missing = self.missing.merged(other.missing, self.blank.max_samples)
        self.unexpected = self.unexpected.merged(other.unexpected, self.blank.max_samples)


def threads_for(cells: int, executor: Executor) -> int:
    return executor.threads if cells > _FEW_CELLS else 1


def compare_in_order(
    expected: Table, actual: Table, pairs: list[ColumnPair], blank: Tally, executor: Executor
) -> Outcome:
    """Compare the first row with the first, and so on. The rows by which one table is longer are lone."""
    paired = min(expected.rows, actual.rows)

    def lone(table: Table) -> Lone:
        rows = range(paired, table.rows)
        return Lone(len(rows), tuple(rows[: blank.max_samples]))

    outcome = Outcome(blank, paired=paired, missing=lone(expected), unexpected=lone(actual))
    pieces = [Piece(pair, span) for span in common_spans(expected, actual) for pair in pairs]
    tables, cells = (expected, actual), paired * len(pairs)
    if _has_workers(tables, executor):
        tasks = list(batched(pieces, _WORKER_CELLS, _cells))
        spans = (range(task[0].rows.start, task[-1].rows.stop) for task in tasks)
        parts = (
            (expected.only(rows), actual.only(rows), task) for rows, task in zip(spans, tasks, strict=True)
        )
        results = executor.map(functools.partial(_compare_pieces, blank), parts, size=8 * cells)
    else:
        tasks = list(batched(pieces, _TASK_CELLS, _cells))
        parts = ((expected, actual, task) for task in tasks)
        results = on_threads(functools.partial(_compare_pieces, blank), parts, threads_for(cells, executor))
    with progress("comparing tables", cells) as bar:
        for task, result in zip(tasks, results, strict=True):
            outcome.add(result)
            bar.advance(sum(map(_cells, task)))
    return outcome


def check_skipped(expected: Table, skipped: list[Piece], executor: Executor) -> None:
    """Decode what had the same bytes on both sides, which raises a `Failure` if it is damaged."""

    def decode(pieces: list[Piece]) -> None:
        for pair, rows in pieces:
            for _ in expected.read(pair.name, rows):
                pass

    # The cells of any other format were decoded when the file was opened.
    skipped = [
        each for each in skipped if isinstance(expected.chunks[expected.chunk_at(each.rows.start)], RowGroup)
    ]
    threads = threads_for(sum(map(_cells, skipped)), executor)
    list(on_threads(decode, batched(skipped, _TASK_CELLS, _cells), threads))


def are_sorted_alike(expected: Table, actual: Table, keys: list[ColumnPair], executor: Executor) -> bool:
    """Whether both tables have the same keys in strictly rising order, which takes no memory to check."""
    if expected.rows != actual.rows or any(pa.types.is_nested(key.type) for key in keys):
        return False

    def ends(span: range) -> list[list[Cells]] | None:
        """The first and the last key of each batch, if the keys are the same and rise within each."""
        unsure = [key for key in keys if not same_cells(expected, actual, key.name, span)]
        found = []
        for cells in in_step(
            *(key.read(expected, span) for key in keys), *(key.read(actual, span) for key in unsure)
        ):
            batch, actual_keys = cells[: len(keys)], cells[len(keys) :]
            expected_keys = (batch[keys.index(key)] for key in unsure)
            if not all(map(pa.Array.equals, expected_keys, actual_keys)) or not _is_rising(batch):
                return None
            rows = from_numpy(np.array(sorted({0, len(batch[0]) - 1})))
            found.append([column.take(rows) for column in batch])
        return found

    every = []
    for found in on_threads(ends, common_spans(expected, actual), threads_for(expected.rows, executor)):
        if found is None:
            return False
        every += found
    return not every or _is_rising([pa.concat_arrays(column) for column in zip(*every, strict=True)])


def _is_rising(columns: list[Cells]) -> bool:
    """Any strict order shows that no key repeats. Here shorter text comes first, as `9` before `10`."""
    rises, ties = np.zeros(len(columns[0]) - 1, bool), np.ones(len(columns[0]) - 1, bool)
    for cells in columns:
        if cells.null_count or cells.type == pa.float16():
            return False
        for terms in (pc.binary_length(cells), cells) if cells.type == pa.large_string() else (cells,):
            rises |= ties & mask_of(pc.less(terms[:-1], terms[1:]))
            if rises.all():
                return True
            ties &= mask_of(pc.equal(terms[:-1], terms[1:]))
    return False


def _cells(piece: Piece) -> int:
    return len(piece.rows)


def _has_workers(tables: tuple[Table, Table], executor: Executor) -> bool:
    """Whether `--jobs` or `--dask` gave workers, and there is a folder of files to share among them."""
    in_files = all(isinstance(chunk, RowGroup) for table in tables for chunk in table.chunks)
    return in_files and any(table.source.is_folder for table in tables) and executor.workers(0) > 1


def _compare_pieces(blank: Tally, part: tuple[Table, Table, list[Piece]]) -> Outcome:
    expected, actual, pieces = part
    outcome = Outcome(blank)
    for piece in pieces:
        if same_cells(expected, actual, piece.pair.name, piece.rows):
            outcome.skipped.append(piece)
            continue
        pair, rows = piece
        for expected_cells, actual_cells in in_step(pair.read(expected, rows), pair.read(actual, rows)):
            here, rows = rows[: len(expected_cells)], rows[len(expected_cells) :]
            compare_cells(pair, expected_cells, actual_cells, here, here, outcome.tally(pair.name))
    return outcome
