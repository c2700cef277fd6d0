"""Sharing the rows of a table among buckets on disk, by a hash of their key.

    keys     [7, 3, 9, 4]
    buckets  [1, 0, 1, 0]     ->  bucket 0 holds rows 1 and 3, and bucket 1 holds rows 0 and 2

Equal keys land in the same bucket in any table, and the rows of a bucket keep their order.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from json_regress.executor import batched, on_threads
from json_regress_table.compare.cells import RowNumbers
from json_regress_table.compare.codes import hashes
from json_regress_table.compare.columns import ColumnPair
from json_regress_table.model.arrays import Cells, from_numpy, in_step, joined, numbers_of
from json_regress_table.model.table import Column, Held, Spool, Table, counting

MAX_BUCKETS = 256
"""The number of a row's bucket is kept in one byte."""
_Stream = Callable[[], Iterator[Cells]]


class Bucket(msgspec.Struct, frozen=True):
    """Some rows of a table, with the number that each has there. Without numbers, it is the whole table."""

    table: Table
    row_numbers: _Stream | None = None

    def numbers(self) -> RowNumbers:
        if self.row_numbers is None:
            return range(self.table.rows)
        return numbers_of(joined(list(self.row_numbers()), pa.int64()))


class Splitter(msgspec.Struct, frozen=True):
    """Splits both sides of a comparison in the same way."""

    keys: list[ColumnPair]
    others: list[ColumnPair]
    count: int
    depth: int
    """How often these rows have been split already."""
    spool: Spool
    threads: int
    room: int
    """How many bytes of cells each thread gathers before it writes them."""

    def split(self, whole: Bucket) -> list[Bucket]:
        """It reads a column at a time, so a wide table takes no more memory than a narrow one."""
        table = whole.table
        buckets, sizes = self._assign(table)
        pairs = {pair.name: pair for pair in (*self.keys, *self.others)}
        streams = [pair.read(table) for pair in pairs.values()]
        streams.append(whole.row_numbers() if whole.row_numbers else counting(range(table.rows)))
        shares = on_threads(functools.partial(self._share, buckets), streams, self.threads)
        columns = {name: Column(name, pair.type) for name, pair in pairs.items()}
        found = []
        for size, *cells, numbers in zip(sizes, *shares, strict=True):
            chunk = Held(size, dict(zip(pairs, cells, strict=True)))
            found.append(Bucket(Table(table.source, columns, [chunk]), numbers))
        return found

    def _assign(self, table: Table) -> tuple[_Stream, list[int]]:
        """A column that gives each row's bucket, and the size of each bucket."""
        kept, sizes = [], np.zeros(self.count, int)
        for batch in in_step(*(key.read(table) for key in self.keys)):
            values = [key.by_value(cells) for key, cells in zip(self.keys, batch, strict=True)]
            # Each depth goes by other bits, or a bucket's rows would all stay together.
            bits = hashes(values, len(batch[0])) >> np.uint64(12 * self.depth)
            buckets = (bits % np.uint64(self.count)).astype(np.uint8)
            kept.append(self.spool.put(from_numpy(buckets)))
            sizes += np.bincount(buckets, minlength=self.count)
        return functools.partial(_fetched, kept), sizes.tolist()

    def _share(self, buckets: _Stream, column: Iterator[Cells]) -> list[_Stream]:
        """Each bucket's part of one column."""
        kept: list[list[Callable[[], Sequence[Cells]]]] = [[] for _ in range(self.count)]
        batches = itertools.starmap(self._sorted, in_step(column, buckets()))
        # One batch gives each bucket only a few rows, and every piece on disk takes time to write and read.
        for group in batched(batches, self.room, lambda batch: batch[0].nbytes):
            for at, pieces in enumerate(kept):
                slices = [cells.slice(starts[at], starts[at + 1] - starts[at]) for cells, starts in group]
                if any(map(len, slices)):
                    pieces.append(self.spool.put(pa.concat_arrays(slices)))
        return [functools.partial(_fetched, pieces) for pieces in kept]

    def _sorted(self, cells: Cells, buckets: Cells) -> tuple[Cells, list[int]]:
        """A batch in the order of its buckets, and where each bucket starts and the last one ends."""
        numbers = numbers_of(buckets)
        order = np.argsort(numbers, kind="stable")
        starts = np.searchsorted(numbers, np.arange(self.count, dtype=np.uint8), sorter=order)
        return pc.take(cells, from_numpy(order), boundscheck=False), [*starts.tolist(), len(cells)]


def _fetched(kept: list[Callable[[], Sequence[Cells]]]) -> Iterator[Cells]:
    for fetch in kept:
        yield from fetch()
