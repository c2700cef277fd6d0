"""Parquet files. Opening one reads only its footer, and any INT96 timestamps."""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from json_regress.arrowfiles import blaming, checked_footer, chunk_start, codec_of, opened, parquet_file
from json_regress.inputs import Snapshot
from json_regress.plugin import Source
from json_regress_table.formats.metadata import category_orders, has_order, of_schema
from json_regress_table.formats.pandas_index import index_column, refuse_lost_index, stated_index
from json_regress_table.model.arrays import TEXT, Cells, in_step, numbers_of, repeated
from json_regress_table.model.metadata import Metadata
from json_regress_table.model.table import (
    BATCH_ROWS,
    Column,
    Ignores,
    Table,
    batch_rows,
    columns_of,
    counting,
)
from json_regress_table.model.types import convert, leaf_cells

_BLOCK = 1 << 18
_TRIAL_ROWS = 256
_MOST_MICROSECONDS = 2**63 // 1000
"""How far from 1970 a time in nanoseconds can be."""


class _Reader:
    """A file that is open, for one thread at a time."""

    def __init__(self, file: "File") -> None:
        self.file = file
        self.native = pa.OSFile(str(file.snapshot.source.path))
        self.parquet = parquet_file(self.native, metadata=file.footer, int96_unit=file.int96_unit).reader
        self._closed: Any = None

    def codec(self, group: int, leaf: int) -> str | None:
        if self._closed is None:
            with pa.OSFile(str(self.file.snapshot.source.path)) as native:
                self._closed = parquet_file(native, metadata=self.file.footer)
        return codec_of(self._closed, group, leaf)


class Readers:
    """The open files of one table that no thread is using. Opening one costs time for each of its columns."""

    def __init__(self) -> None:
        self._idle: collections.deque[_Reader] = collections.deque(maxlen=8)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self, file: "File") -> Iterator[_Reader]:
        with self._lock:
            if reader := next((reader for reader in self._idle if reader.file is file), None):
                self._idle.remove(reader)
        reader = reader or _Reader(file)
        yield reader
        with self._lock:
            self._idle.append(reader)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Readers, ()


class File:
    """The footer of one file, and the values of the partitions that it lies in."""

    def __init__(self, source: Source, partitions: dict[str, str | None], int96_unit: str = "ns") -> None:
        self.snapshot = Snapshot(source)
        self.partitions = partitions
        self.int96_unit = int96_unit
        self.int96_columns: set[str] = set()
        self.leaves: dict[str, list[int]] = {}
        """For each column, the Parquet columns that store it. A struct has one for each field."""
        with opened(self.snapshot, "Parquet") as native:
            closed = checked_footer(native)
            self.footer, self.schema = closed.metadata, closed.schema_arrow
            if int96_unit != "ns":
                self.schema = _Reader(self).parquet.schema_arrow
            self.types = {field.name: field.type for field in self.schema}
            for leaf, path in enumerate(closed.reader.column_paths):
                self.leaves.setdefault(path[0], []).append(leaf)
                if closed.schema.column(leaf).physical_type == "INT96":
                    self.int96_columns.add(path[0])
        self.stated_index = stated_index(self.schema)
        self.index_column = index_column(self.stated_index, self.footer.num_rows)
        """The name and the values of that index, if it is a column."""

    def columns(self, ignores: Ignores) -> dict[str, Column]:
        columns = columns_of(self.snapshot.source, self.schema, ignores)
        for name in self.index_column:
            columns.setdefault(name, Column(name, pa.int64(), is_ignored=ignores(name)))
        for name in self.partitions:
            columns.setdefault(name, Column(name, TEXT, is_ignored=ignores(name), is_untyped=True))
        return columns

    def read_metadata(self, ignores: Ignores) -> Metadata:
        """The keys of the footer, and the order of categories, which only the rows can show."""
        metadata = of_schema(self.schema, self.footer.metadata)
        for name, kind in self.types.items():
            if has_order(kind) and not ignores(name):
                # Without a dictionary in the file, pyarrow would list the categories as it meets them.
                unlisted = [at for at, leaf in enumerate(self.leaves[name]) if not self._has_dictionary(leaf)]
                batches = (cells for group in self.row_groups(Readers()) for cells in group.read(name))
                metadata = metadata.with_entries(category_orders(name, batches, unlisted))
        return metadata

    def _has_dictionary(self, leaf: int) -> bool:
        groups = map(self.footer.row_group, range(self.footer.num_row_groups))
        return any(group.num_rows and group.column(leaf).has_dictionary_page for group in groups)

    def row_groups(self, readers: Readers) -> list["RowGroup"]:
        counts = (self.footer.row_group(index).num_rows for index in range(self.footer.num_row_groups))
        groups, start = [], 0
        for index, rows in enumerate(counts):
            groups.append(RowGroup(self, readers, index, start, rows))
            start += rows
        return groups


class RowGroup(msgspec.Struct, frozen=True):
    file: File
    readers: Readers
    index: int
    start: int
    rows: int

    def read(self, name: str) -> Iterator[Cells]:
        if name in self.file.leaves:
            yield from self._decode(name)
        elif name in self.file.index_column:
            yield from counting(self.file.index_column[name][self.start : self.start + self.rows])
        else:
            for start in range(0, self.rows, BATCH_ROWS):
                yield repeated(self.file.partitions[name], min(self.rows - start, BATCH_ROWS))

    def _decode(self, name: str) -> Iterator[Cells]:
        done = 0

        def place() -> str:
            return f"in column {name!r} after row {self.start + done}"

        with blaming(self.file.snapshot, "Parquet", place), self.readers.borrow(self.file) as borrowed:
            reader = borrowed.parquet
            # The footer does not say how large the values of a dictionary are, so a first batch finds out.
            first_rows = BATCH_ROWS if pa.types.is_primitive(self.file.types[name]) else _TRIAL_ROWS
            for batch in reader.iter_batches(first_rows, [self.index], self.file.leaves[name], False):
                reader.set_batch_size(batch_rows(batch.column(0)))
                if done + len(batch) > self.rows:
                    raise OSError("it holds more rows than it lists")
                yield batch.column(0)
                done += len(batch)
            if done < self.rows:
                raise OSError("it holds fewer rows than it lists")

    def has_same_bytes(self, name: str, other: Any, other_name: str) -> bool:
        """The types and the codec must be the same too. Then both decode alike, if they decode at all."""
        if not isinstance(other, RowGroup) or self.rows != other.rows:
            return False
        leaves, other_leaves = self.file.leaves.get(name, []), other.file.leaves.get(other_name, [])
        if (
            not leaves
            or len(leaves) != len(other_leaves)
            or self.file.types[name] != other.file.types[other_name]
        ):
            return False
        try:
            with self.readers.borrow(self.file) as reader, other.readers.borrow(other.file) as other_reader:
                chunks = (_ColumnChunk(reader, self.index, leaf) for leaf in leaves)
                other_chunks = (_ColumnChunk(other_reader, other.index, leaf) for leaf in other_leaves)
                return all(map(_same_chunk, chunks, other_chunks))
        except (OSError, UnicodeError, pa.ArrowException):
            # Decoding the column then says what is wrong, and where.
            return False


class _ColumnChunk:
    """One Parquet column of one row group."""

    def __init__(self, reader: _Reader, group: int, leaf: int) -> None:
        footer = reader.file.footer
        entry = footer.row_group(group).column(leaf)
        self.start = chunk_start(entry)
        self.size: int = entry.total_compressed_size
        self.native = reader.native
        self.codec = reader.codec(group, leaf)
        column = footer.schema.column(leaf)
        self.layout = column, entry.physical_type, self.codec, entry.num_values, self.size, entry.file_path
        """All that decides what its bytes decode to."""
        self.is_sound = (
            self.codec is not None and 0 < self.start < self.start + self.size <= reader.file.snapshot.size
        )


def _same_chunk(expected: _ColumnChunk, actual: _ColumnChunk) -> bool:
    if not (expected.is_sound and actual.is_sound and expected.layout == actual.layout):
        return False
    for at in range(0, expected.size, _BLOCK):
        length = min(_BLOCK, expected.size - at)
        if expected.native.read_at(length, expected.start + at) != actual.native.read_at(
            length, actual.start + at
        ):
            return False
    return True


def read_file(source: Source, ignores: Ignores) -> Table:
    (file,) = with_fitting_int96_unit([File(source, {})], ignores)
    refuse_lost_index(source, file.stated_index, file.index_column, ignores)
    return Table(
        source, file.columns(ignores), file.row_groups(Readers()), metadata=file.read_metadata(ignores)
    )


def with_fitting_int96_unit(files: list[File], ignores: Ignores) -> list[File]:
    """The files of one table, set to read their INT96 timestamps in microseconds if they need to.

    Spark writes that type, which has no unit. pyarrow reads it in nanoseconds, which reach only from 1677
    to 2262, and turns 9999-12-31 into a day in 1816 without a word.
    """
    if not any(file.int96_columns for file in files):
        return files
    coarse = [File(file.snapshot.source, file.partitions, "us") for file in files]
    found = (numbers_of(times) for file in coarse for times in _int96_times(file, ignores))
    if all(np.all(np.abs(microseconds) <= _MOST_MICROSECONDS) for microseconds in found):
        return files
    for file, coarse_file in zip(files, coarse, strict=True):
        for fine, times in in_step(_int96_times(file, ignores), _int96_times(coarse_file, ignores)):
            # For a distant time, both of these wrap around alike.
            if fine.type != times.type and np.any(numbers_of(fine) != numbers_of(times) * 1000):
                cause = "the table's INT96 timestamps have nanoseconds, and years outside 1677 to 2262"
                raise file.snapshot.source.failure("invalid_input", f"{cause}; no one unit holds both")
    return coarse


def _int96_times(file: File, ignores: Ignores) -> Iterator[Cells]:
    """The timestamps in the columns that use INT96, without the nulls."""
    groups = file.row_groups(Readers())
    for name, column in file.columns(ignores).items():
        if name in file.int96_columns and not column.is_ignored:
            for group in groups:
                for cells in group.read(name):
                    for _, leaf in leaf_cells(convert(cells, column.type), name):
                        if pa.types.is_timestamp(leaf.type):
                            yield leaf.drop_null()
