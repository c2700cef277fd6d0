"""Parquet files and partitioned folders. Opening one reads only the footers, and any INT96 timestamps."""

import collections
import contextlib
import itertools
import json
import re
import threading
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from json_regress.arrowfiles import blaming, checked_footer, chunk_start, codec_of, opened, parquet_file
from json_regress.inputs import Snapshot
from json_regress.ordering import natural_order
from json_regress.plugin import Source
from json_regress_table.formats.signs import part_files
from json_regress_table.model.arrays import TEXT, Cells, in_step, numbers_of, repeated
from json_regress_table.model.metadata import (
    Metadata,
    is_ordered,
    of_parts,
    of_schema,
    with_orders,
    without_ignored,
)
from json_regress_table.model.table import (
    BATCH_ROWS,
    INDEX,
    Column,
    Ignores,
    Table,
    batch_rows,
    columns_of,
    counting,
)
from json_regress_table.model.types import Type, convert, label
from json_regress_table.rules import TableRules

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_BLOCK = 1 << 18
_TRIAL_ROWS = 256
_MOST_MICROSECONDS = 2**63 // 1000
"""How far from 1970 a time in nanoseconds can be."""


class _Reader:
    """A file that is open, for one thread at a time."""

    def __init__(self, file: "File") -> None:
        self.file = file
        self.native = pa.OSFile(str(file.snapshot.source.path))
        self.parquet = parquet_file(self.native, metadata=file.metadata, int96_unit=file.int96_unit).reader
        self._closed: Any = None

    def codec(self, group: int, leaf: int) -> str | None:
        if self._closed is None:
            with pa.OSFile(str(self.file.snapshot.source.path)) as native:
                self._closed = parquet_file(native, metadata=self.file.metadata)
        return codec_of(self._closed, group, leaf)


class _Readers:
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
        return _Readers, ()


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
            footer = checked_footer(native)
            self.metadata, self.schema = footer.metadata, footer.schema_arrow
            if int96_unit != "ns":
                self.schema = _Reader(self).parquet.schema_arrow
            self.types = {field.name: field.type for field in self.schema}
            for leaf, path in enumerate(footer.reader.column_paths):
                self.leaves.setdefault(path[0], []).append(leaf)
                if footer.schema.column(leaf).physical_type == "INT96":
                    self.int96_columns.add(path[0])
        self.counts = range_index(self.schema, self.metadata.num_rows)

    def columns(self, ignores: Ignores) -> dict[str, Column]:
        columns = columns_of(self.snapshot.source, self.schema, ignores)
        for name in self.counts:
            columns.setdefault(name, Column(name, pa.int64(), is_ignored=ignores(name)))
        for name in self.partitions:
            columns.setdefault(name, Column(name, TEXT, is_ignored=ignores(name), is_untyped=True))
        return columns

    def key_values(self) -> Metadata:
        """The keys of the footer, and the order of categories, which only the first rows can show."""
        ordered = [name for name, kind in self.types.items() if is_ordered(kind)]
        groups = [group for group in self.row_groups(_Readers()) if group.rows] if ordered else []
        cells = {}
        for name, group in itertools.product(ordered, groups[:1]):
            # Without a dictionary in the file, pyarrow would list the categories as it meets them.
            if self.metadata.row_group(group.index).column(self.leaves[name][0]).has_dictionary_page:
                cells[name] = next(group.read(name))
        return with_orders(of_schema(self.schema, self.metadata.metadata), cells)

    def row_groups(self, readers: _Readers) -> list["RowGroup"]:
        counts = (self.metadata.row_group(index).num_rows for index in range(self.metadata.num_row_groups))
        groups, start = [], 0
        for index, rows in enumerate(counts):
            groups.append(RowGroup(self, readers, index, start, rows))
            start += rows
        return groups


class RowGroup(msgspec.Struct, frozen=True):
    file: File
    readers: _Readers
    index: int
    start: int
    rows: int

    def read(self, name: str) -> Iterator[Cells]:
        if name in self.file.leaves:
            yield from self._decode(name)
        elif name in self.file.counts:
            yield from counting(self.file.counts[name][self.start : self.start + self.rows])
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
                return all(
                    _same_chunk(
                        _Chunk(reader, self.index, leaf), _Chunk(other_reader, other.index, other_leaf)
                    )
                    for leaf, other_leaf in zip(leaves, other_leaves, strict=True)
                )
        except (OSError, UnicodeError, pa.ArrowException):
            # Decoding the column then says what is wrong, and where.
            return False


class _Chunk:
    """One Parquet column of one row group."""

    def __init__(self, reader: _Reader, group: int, leaf: int) -> None:
        metadata = reader.file.metadata
        entry = metadata.row_group(group).column(leaf)
        self.start = chunk_start(entry)
        self.size: int = entry.total_compressed_size
        self.native = reader.native
        self.codec = reader.codec(group, leaf)
        column = metadata.schema.column(leaf)
        self.layout = column, entry.physical_type, self.codec, entry.num_values, self.size, entry.file_path
        """All that decides what its bytes decode to."""
        self.is_sound = (
            self.codec is not None and 0 < self.start < self.start + self.size <= reader.file.snapshot.size
        )


def _same_chunk(expected: _Chunk, actual: _Chunk) -> bool:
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
    (file,) = _in_a_unit_that_fits([File(source, {})], ignores)
    refuse_lost_index(source, file.schema, file.counts, ignores)
    return Table(source, file.columns(ignores), file.row_groups(_Readers()), metadata=file.key_values())


def _in_a_unit_that_fits(files: list[File], ignores: Ignores) -> list[File]:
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

    def within(cells: Cells) -> Iterator[Cells]:
        if pa.types.is_large_list(cells.type):
            yield from within(cells.flatten())
        elif pa.types.is_struct(cells.type):
            for field in cells.flatten():
                yield from within(field)
        elif pa.types.is_timestamp(cells.type):
            yield cells.drop_null()

    groups = file.row_groups(_Readers())
    for name, column in file.columns(ignores).items():
        if name in file.int96_columns and not column.is_ignored:
            for group in groups:
                for cells in group.read(name):
                    yield from within(convert(cells, column.type))


def range_index(schema: Any, rows: int) -> dict[str, range]:
    """pandas stores a `RangeIndex` as three numbers in the metadata. Any but the default one is a column."""
    name, counts = _stated_index(schema)
    # Like pandas, pass over an index of another length. It was left behind when the table was cut.
    return {name: counts} if name and len(counts) == rows and (name, counts) != (INDEX, range(rows)) else {}


def _stated_index(schema: Any) -> tuple[str | None, range]:
    try:
        (index,) = json.loads(schema.metadata[b"pandas"])["index_columns"]
        name, counts = index["name"], range(index["start"], index["stop"], index["step"])
    except (TypeError, KeyError, ValueError):
        return None, range(0)
    return INDEX if name is None or str(name) in schema.names else str(name), counts


def refuse_lost_index(source: Source, schema: Any, found: Collection[str], ignores: Ignores) -> None:
    """An index with a name is data, such as ids that happen to be consecutive, so it is not passed over."""
    name, counts = _stated_index(schema)
    if name and name != INDEX and name not in found and not ignores(name):
        cause = (
            f"pandas stored the index {name!r} only as a range, whose {len(counts):,} rows are not those here"
        )
        raise source.failure("invalid_input", f"{cause}; write with index=True, or `ignore` it", column=name)


def partitions_of(relative: str) -> dict[str, str | None]:
    """`year=2026/city=S%C3%A8te/part-0.parquet` gives `{"year": "2026", "city": "Sète"}`."""
    pairs = (folder.partition("=") for folder in relative.split("/")[:-1] if "=" in folder)
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, _, value in pairs}


def ignored_folders(relative: str, ignores: Ignores) -> list[str]:
    """The folders above a file whose names spell a value of an ignored column."""
    folders = relative.split("/")[:-1]
    return [folder for folder in folders if "=" in folder and ignores(unquote(folder.partition("=")[0]))]


def _shown(relative: str, ignores: Ignores) -> str:
    """A part's path for messages. With `token` ignored, `token=sk-1/0.parquet` is `token=*/0.parquet`."""
    hidden = ignored_folders(relative, ignores)
    return "/".join(f"{step.partition('=')[0]}=*" if step in hidden else step for step in relative.split("/"))


def read_folder(folder: Source, rules: TableRules, ignores: Ignores) -> Table:
    """The files in the natural order of their paths, with a column for each level of partitions."""
    parts = sorted(part_files(folder, rules.ignores_file), key=natural_order)
    if not parts:
        raise folder.failure("invalid_input", "this folder is not one table in Parquet files")
    paths = [path for path in parts if not rules.ignores_file(folder, path)]
    if not paths:
        raise folder.failure("invalid_input", "nothing to compare: `ignore_files` lists all its parts")
    files = []
    for path in paths:
        part = msgspec.structs.replace(folder.child(path), name=folder.child(_shown(path, ignores)).name)
        if len(partitions := partitions_of(path)) < path.count("/"):
            raise part.failure("invalid_input", "two of its folders are named by one column")
        files.append(File(part, partitions))
    files = _in_a_unit_that_fits(files, ignores)
    _share_out_indexes(files)
    for file in files:
        refuse_lost_index(file.snapshot.source, file.schema, file.counts, ignores)
    if any(INDEX in file.counts or INDEX in file.leaves for file in files):
        for file in files:
            file.counts.setdefault(INDEX, range(file.metadata.num_rows))
    columns = files[0].columns(ignores)
    for file in files[1:]:
        columns = _united(columns, file.columns(ignores), file.snapshot.source, _shown(paths[0], ignores))
    readers = _Readers()
    groups = [group for file in files for group in file.row_groups(readers)]
    for group in groups:
        for name in group.file.partitions:
            if not columns[name].is_ignored and not columns[name].is_untyped:
                _check_partition(group, name, columns[name].type)
    metadata = of_parts(
        [(file.metadata.num_rows, without_ignored(file.key_values(), rules, ignores)) for file in files]
    )
    return Table(folder, columns, groups, ignored_parts=len(parts) - len(paths), metadata=metadata)


def _share_out_indexes(files: list[File]) -> None:
    """Under `partition_cols`, each part states the `RangeIndex` of the whole frame.

    pandas reads it back over the rows in the order of the parts, and so does this: of the ids 101 to 104,
    the first part of two rows gets 101 and 102. Without a name, the ranges of a frame that was written in
    chunks, 0 to 5 and 6 to 11, are together the default index, which is no column. So are ranges that each
    start at 0.
    """
    frames = collections.defaultdict(list)
    for file in files:
        frames[_stated_index(file.schema)].append(file)
    for (name, counts), parts in frames.items():
        rows = [part.metadata.num_rows for part in parts]
        if name and sum(rows) == len(counts):
            for part, end, size in zip(parts, itertools.accumulate(rows), rows, strict=True):
                part.counts = {name: counts[end - size : end]}
    unnamed = sorted((counts for name, counts in frames if name == INDEX), key=lambda counts: counts.start)
    starts = [counts.start for counts in unnamed]
    are_chunks = starts == [0, *itertools.accumulate(map(len, unnamed))][:-1]
    is_default = (are_chunks or not any(starts)) and all(counts.step == 1 for counts in unnamed)
    is_cut = any(
        name == INDEX and not part.counts and part.metadata.num_rows != len(counts)
        for (name, counts), parts in frames.items()
        for part in parts
    )
    if (is_default or is_cut) and not any(INDEX in file.leaves for file in files):
        for file in files:
            file.counts.pop(INDEX, None)


def _check_partition(group: RowGroup, name: str, kind: Type) -> None:
    """polars stores a partition's column in the file too. Readers may go by either, so both must agree."""
    text = group.file.partitions[name]
    for cells in group.read(name):
        if not _all_equal(convert(cells, kind), text):
            cause = f"its folder gives the column {name!r} one value, but the file holds another"
            advice = "move the rows to their partition, or `ignore` the column"
            raise group.file.snapshot.source.failure("invalid_input", f"{cause}; {advice}", column=name)


def _all_equal(cells: Cells, text: str | None) -> bool:
    """Whether every cell is what the name of a folder spells. Some writers give a null and "" one name."""
    if not text:
        present = cells.drop_null()
        return not len(present) or (cells.type == TEXT and present.equals(repeated("", len(present))))
    try:
        named = repeated(text, 1)
        if pa.types.is_time(cells.type):
            named = repeated(f"1970-01-01 {text}", 1).cast(pa.timestamp("ns"))
        elif pa.types.is_timestamp(cells.type) and not re.search(r"[T ].*[Z+-]", text):
            # No zone follows the time of day, so it is read as UTC.
            named = named.cast(pa.timestamp(cells.type.unit))
        # As text, each value has one spelling, and a NaN equals a NaN.
        return bool(pc.unique(cells).cast(TEXT).equals(named.cast(cells.type).cast(TEXT)))
    except pa.ArrowException:
        return False


def _united(
    columns: dict[str, Column], found: dict[str, Column], source: Source, first: str
) -> dict[str, Column]:
    """The columns of the files so far and of one more. One that is all null in a file may lack a type."""
    for name in [*columns, *found]:
        before, now = columns.get(name), found.get(name)
        if before == now or all(column is None or column.is_ignored for column in (before, now)):
            continue
        if before and now and before.is_untyped != now.is_untyped:
            cause = f"only one of this file and {first} stores the column {name!r} that their folders name"
            raise source.failure("invalid_input", cause, column=name)
        if before and now and pa.null() in (before.type, now.type):
            columns[name] = now if before.type == pa.null() else before
            continue
        here, there = (label(column.type) if column else "absent" for column in (now, before))
        cause = f"column {name!r} is {here} here, but {there} in {first}, which is part of the same table"
        raise source.failure("invalid_input", cause, column=name)
    return columns
