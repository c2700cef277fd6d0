"""A folder of Parquet files as one table.

    sales/year=2025/part-0.parquet     id: 1, 2
    sales/year=2026/part-0.parquet     id: 3          ->  id: 1, 2, 3 and year: "2025", "2025", "2026"

The parts must agree on their columns. `signs.py` decides which folders are such tables.
"""

import collections
import itertools
import re
from urllib.parse import unquote

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from json_regress.plugin import Source
from json_regress_table.formats.ignoring import ignored_folders, without_ignored_keys
from json_regress_table.formats.pandas_index import RangeIndex, refuse_lost_index
from json_regress_table.formats.parquet import File, Readers, RowGroup, with_fitting_int96_unit
from json_regress_table.formats.signs import part_files, part_order
from json_regress_table.model.arrays import TEXT, Cells, repeated
from json_regress_table.model.metadata import of_parts
from json_regress_table.model.table import INDEX, Column, Ignores, Table
from json_regress_table.model.types import Type, convert
from json_regress_table.rules import TableRules

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def partitions_of(relative: str) -> dict[str, str | None]:
    """`year=2026/city=S%C3%A8te/part-0.parquet` gives `{"year": "2026", "city": "Sète"}`."""
    pairs = (folder.partition("=") for folder in relative.split("/")[:-1] if "=" in folder)
    return {unquote(key): None if value == _NULL_PARTITION else unquote(value) for key, _, value in pairs}


def _shown(relative: str, ignores: Ignores) -> str:
    """A part's path for messages. With `token` ignored, `token=sk-1/0.parquet` is `token=*/0.parquet`."""
    hidden = ignored_folders(relative, ignores)
    return "/".join(f"{step.partition('=')[0]}=*" if step in hidden else step for step in relative.split("/"))


def read_folder(folder: Source, rules: TableRules, ignores: Ignores) -> Table:
    """The files in the natural order of their paths, with a column for each level of partitions."""
    parts = sorted(part_files(folder, rules.ignores_file, rules.parts), key=part_order)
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
    files = with_fitting_int96_unit(files, ignores)
    _assign_indexes(files, ignores)
    columns = files[0].columns(ignores)
    for file in files[1:]:
        columns = _united(columns, file.columns(ignores), file.snapshot.source, _shown(paths[0], ignores))
    readers = Readers()
    groups = [group for file in files for group in file.row_groups(readers)]
    for group in groups:
        for name in group.file.partitions:
            if not columns[name].is_ignored and not columns[name].is_untyped:
                _check_partition(group, name, columns[name].type)
    by_part = [without_ignored_keys(file.read_metadata(ignores), rules, ignores) for file in files]
    metadata = of_parts([(file.footer.num_rows, each) for file, each in zip(files, by_part, strict=True)])
    return Table(folder, columns, groups, ignored_parts=len(parts) - len(paths), metadata=metadata)


def _assign_indexes(files: list[File], ignores: Ignores) -> None:
    """Give each part its rows of the `RangeIndex` that pandas stored.

    Under `partition_cols`, each part states the index of the whole frame. pandas reads it back over the rows
    in the order of the parts, and so does this: of the ids 101 to 104, the first part of two rows gets 101
    and 102.
    """
    frames: dict[RangeIndex, list[File]] = collections.defaultdict(list)
    for file in files:
        if file.stated_index:
            frames[file.stated_index].append(file)
    for index, parts in frames.items():
        sizes = [part.footer.num_rows for part in parts]
        if sum(sizes) == len(index.ids):
            for part, end, size in zip(parts, itertools.accumulate(sizes), sizes, strict=True):
                part.index_column = {index.name: index.ids[end - size : end]}
    for file in files:
        refuse_lost_index(file.snapshot.source, file.stated_index, file.index_column, ignores)

    unnamed = {index.ids: parts for index, parts in frames.items() if index.name == INDEX}
    is_cut = any(
        not part.index_column and part.footer.num_rows != len(ids)
        for ids, parts in unnamed.items()
        for part in parts
    )
    is_stored = any(INDEX in file.leaves for file in files)
    if not is_stored and (is_cut or _are_default_index(list(unnamed))):
        for file in files:
            file.index_column.pop(INDEX, None)
    elif is_stored or any(INDEX in file.index_column for file in files):
        # One part has the column, so the others get theirs, which is the default index.
        for file in files:
            file.index_column.setdefault(INDEX, range(file.footer.num_rows))


def _are_default_index(ranges: list[range]) -> bool:
    """Whether each counts from 0, or they do so together, as 0 to 5 and 6 to 11 do for a frame in chunks."""
    ranges = sorted(ranges, key=lambda ids: ids.start)
    starts = [ids.start for ids in ranges]
    are_chunks = starts == [0, *itertools.accumulate(map(len, ranges))][:-1]
    return (are_chunks or not any(starts)) and all(ids.step == 1 for ids in ranges)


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
        here, there = (column.dtype if column else "absent" for column in (now, before))
        cause = f"column {name!r} is {here} here, but {there} in {first}, which is part of the same table"
        raise source.failure("invalid_input", cause, column=name)
    return columns
