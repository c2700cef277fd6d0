"""A table: columns with plain types, over chunks of rows that are read one column at a time."""

import bisect
import itertools
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, Protocol, Self

import msgspec
import numpy as np
import pyarrow as pa

from json_regress.plugin import Source
from json_regress_table.model.arrays import Cells, from_numpy
from json_regress_table.model.metadata import Metadata
from json_regress_table.model.types import Type, Unsupported, extensions_of, label, plain_type

INDEX = "__index_level_0__"
"""What pyarrow, and so every Parquet file, calls a pandas index that has no name."""
BATCH_ROWS = 1 << 16
_BATCH_BYTES = 2 << 20
Ignores = Callable[[str], bool]


class Column(msgspec.Struct, frozen=True):
    stored_name: str
    """Its name in the input, before any `rename`."""
    type: Type
    extensions: str = ""
    is_ignored: bool = False
    is_untyped: bool = False
    """Whether it is text that may stand for any type: a column of CSV, or the name of a partition."""
    range_index: range | None = None
    """Its values, if it is a pandas `RangeIndex`, which no chunk holds."""

    @property
    def dtype(self) -> str:
        """Its type as findings and messages name it."""
        if self.is_untyped:
            return "text"
        return label(self.type) + (f" ({self.extensions})" if self.extensions else "")


class Chunk(Protocol):
    """Some consecutive rows, such as a row group."""

    @property
    def rows(self) -> int: ...

    def read(self, name: str) -> Iterator[Cells]:
        """The cells of one column as they are stored, a few MB at a time."""

    def has_same_bytes(self, name: str, other: Any, other_name: str) -> bool:
        """Whether a column is known, without decoding it, to be stored just as one is in another chunk."""


class Table:
    """One side of a comparison. Any number of threads may read it at once."""

    def __init__(
        self,
        source: Source,
        columns: dict[str, Column],
        chunks: Iterable[Chunk],
        empty_rows: int = 0,
        null_rows: int = 0,
        ignored_parts: int = 0,
        metadata: Metadata | None = None,
    ) -> None:
        self.source = source
        self.columns = columns
        self.metadata = metadata or Metadata()
        self.chunks = [chunk for chunk in chunks if chunk.rows]
        self.starts = [0, *itertools.accumulate(chunk.rows for chunk in self.chunks)]
        self.rows = self.starts[-1]
        self.empty_rows = empty_rows
        """How many rows of a CSV file were skipped, since they have only empty cells."""
        self.null_rows = null_rows
        """How many such rows were kept, since other rows follow them."""
        self.ignored_parts = ignored_parts
        """How many files of a partitioned folder `ignore_files` left out."""

    def chunk_at(self, row: int) -> int:
        return bisect.bisect_right(self.starts, row) - 1

    def read(self, name: str, rows: range | None = None) -> Iterator[Cells]:
        """The cells of a column as they are stored, in all the rows or in some."""
        rows = range(self.rows) if rows is None else rows
        column = self.columns[name]
        if column.range_index is not None:
            yield from counting(column.range_index[rows.start : rows.stop])
            return
        for index in range(self.chunk_at(rows.start), self.chunk_at(rows.stop - 1) + 1) if rows else ():
            start = self.starts[index]
            for cells in self.chunks[index].read(column.stored_name):
                if start >= rows.stop:
                    return
                if start + len(cells) > rows.start:
                    yield cells[max(rows.start - start, 0) : rows.stop - start]
                start += len(cells)

    def only(self, rows: range) -> "Table":
        """The table with only the chunks of these rows, to send to a worker. Rows keep their numbers."""
        first, last = self.chunk_at(rows.start), self.chunk_at(rows.stop - 1)
        table = Table(self.source, self.columns, self.chunks[first : last + 1])
        table.starts = self.starts[first : last + 2]
        return table


def common_spans(expected: Table, actual: Table) -> list[range]:
    """The rows that both tables have, cut wherever both start a new chunk."""
    cuts = {*expected.starts} & {*actual.starts} | {min(expected.rows, actual.rows)}
    return [range(*span) for span in itertools.pairwise(sorted(cuts))]


def same_cells(expected: Table, actual: Table, name: str, span: range) -> bool:
    """Whether one of the `common_spans` is a single chunk on each side, with the same bytes in a column."""
    chunks, names = [], []
    for table in (expected, actual):
        chunks.append(table.chunks[table.chunk_at(span.start)])
        names.append(table.columns[name].stored_name)
        if chunks[-1].rows != len(span) or table.columns[name].range_index is not None:
            return False
    return chunks[0].has_same_bytes(names[0], chunks[1], names[1])


def counting(numbers: range) -> Iterator[Cells]:
    """A column of these numbers."""
    for start in range(0, len(numbers), BATCH_ROWS):
        part = numbers[start : start + BATCH_ROWS]
        yield from_numpy(np.arange(len(part), dtype=np.int64) * part.step + part.start)


def columns_of(source: Source, fields: Iterable[Any], ignores: Ignores) -> dict[str, Column]:
    """The columns for the fields of an Arrow schema. It refuses a repeated name and an unsupported type."""
    columns = {}
    for position, field in enumerate(fields, start=1):
        name = field.name
        if name in columns:
            cause = f"the column name {name!r} is repeated, in column {position}"
            raise source.failure("invalid_input", cause, column=name)
        if ignores(name):
            columns[name] = Column(name, pa.null(), is_ignored=True)
            continue
        extensions = extensions_of(field)
        try:
            kind = plain_type(field.type, name, ignores, extensions)
        except Unsupported as error:
            cause = f"column {name!r} has a type that cannot be compared: {error}; convert it or `ignore` it"
            raise source.failure("invalid_input", cause, column=name) from None
        columns[name] = Column(name, kind, ", ".join(extensions))
    return columns


class Held(msgspec.Struct, frozen=True):
    """A chunk whose columns are in memory, or in a `Spool`."""

    rows: int
    cells: dict[str, Callable[[], Iterable[Cells]]]

    def read(self, name: str) -> Iterator[Cells]:
        for cells in self.cells[name]():
            step = batch_rows(cells)
            for start in range(0, len(cells), step):
                yield cells.slice(start, step)

    def has_same_bytes(self, name: str, other: Any, other_name: str) -> bool:
        return isinstance(other, Held) and self.cells[name] == other.cells[other_name]


def batch_rows(cells: Cells) -> int:
    """How many rows to take at a time of a column whose cells are like these."""
    return max(min(int(_BATCH_BYTES * len(cells) / max(_decoded_size(cells), 1)), BATCH_ROWS), 1)


def _decoded_size(cells: Cells) -> float:
    """About how many bytes the cells take once any dictionary in them is spelled out."""
    kind = cells.type
    if pa.types.is_dictionary(kind):
        return len(cells) * _decoded_size(cells.dictionary) / max(len(cells.dictionary), 1)
    if pa.types.is_struct(kind):
        return sum(_decoded_size(cells.field(index)) for index in range(kind.num_fields))
    if isinstance(kind, pa.ListType | pa.LargeListType) and not pa.types.is_map(kind):
        return _decoded_size(cells.flatten())
    return float(cells.nbytes)


class Spool:
    """Keeps cells for later: in memory up to `room` bytes, and after that in a temporary file.

    It gives the formats that can only be read from start to end, such as CSV, columns that can be read alone.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def hold(self, rows: int, columns: dict[str, Cells]) -> Held:
        return Held(rows, {name: self.put(cells) for name, cells in columns.items()})

    def put(self, cells: Cells) -> Callable[[], Sequence[Cells]]:
        """Keep the cells, and give the function that fetches them."""
        with self._lock:
            self._room -= cells.nbytes
            if self._room >= 0:
                return lambda: [cells]
        batch = pa.RecordBatch.from_arrays([cells], [""])
        message, schema = batch.serialize(), batch.schema
        with self._lock:
            # The file has no name, so nothing is left of it however the process ends.
            file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            offset = file.seek(0, 2)
            size = file.write(message)

        def get() -> Sequence[Cells]:
            buffer = pa.allocate_buffer(size)
            with self._lock:
                file.seek(offset)
                file.readinto(buffer)  # type: ignore[attr-defined]
            return [pa.ipc.read_record_batch(buffer, schema).column(0)]

        return get

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
