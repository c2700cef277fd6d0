"""Which inputs are tables. Every run without rules asks, so nothing heavy is imported here."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from json_regress.ordering import natural_order
from json_regress.plugin import Source

PARQUET = (".parquet", ".pq")
ARROW = (".arrow", ".arrows", ".feather", ".ipc")
DELIMITED = (".csv", ".tsv")
_CLASSES = {
    "pandas": ("DataFrame",),
    "polars": ("DataFrame", "LazyFrame"),
    "pyarrow": ("Table", "RecordBatch"),
}
# What Spark, Dask, DuckDB, polars and pyarrow call the files of one table, and what they leave beside them.
_PART = r"(part[-._]?\d.*|[0-9a-f]{32}-\d+)\.parquet"
_HEXADECIMAL = r"0[0-9a-f]{7}"
# These count from 0, polars in hexadecimal.
# Without the first, `data_2026.parquet` and `07.parquet` are a year and a month.
_COUNTED = rf"(data_\d+|0\d+|{_HEXADECIMAL})\.parquet"
_FIRST = r"(data_0|00+)\.parquet"
# A write that appends to a partition names its files by a UUID, so as to replace none.
_APPENDED = r"(data_|[-\d]*)[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}[-_\d]*(\.\w+)?\.parquet"
_NAMELESS = r"(data|part)(\.snappy|\.gz|\.zstd)?\.parquet"
_MARKER = r"_SUCCESS|_metadata|_common_metadata|_(started|committed)_\d+|\..*\.crc|\.DS_Store"
_MAX_DEPTH = 16
Ignored = Callable[[Source, str], bool]
"""Whether the rules leave out the file that has this relative path in this folder."""


def is_table(source: Source, is_ignored: Ignored, globs: Sequence[str]) -> bool:
    if source.in_memory:
        return library_of(source.value) is not None
    if source.is_folder:
        return bool(part_files(source, is_ignored, globs))
    return source.has_suffix(*PARQUET, *ARROW) or source.has_text_suffix(*DELIMITED)


def library_of(value: object) -> str | None:
    """`pandas`, `polars` or `pyarrow` for a table of that library, which can only be one that is loaded."""
    for library, names in _CLASSES.items():
        module = sys.modules.get(library)
        if module and isinstance(value, tuple(getattr(module, name, ()) for name in names)):
            return library
    return None


def is_marker(name: str) -> bool:
    """Whether a file of this name is a writer's bookkeeping, and holds none of the table's rows."""
    return re.fullmatch(_MARKER, name) is not None


def _parts_among(names: list[str], is_partition: bool, globs: Sequence[str]) -> set[str]:
    """Which Parquet files of one folder are parts of a table, going by their names and the user's `globs`."""
    patterns = [_PART]
    if any(re.fullmatch(_FIRST, name) for name in names):
        patterns.append(_COUNTED)
    if is_partition:
        patterns.append(_APPENDED)
        if len(names) == 1:
            patterns.append(_NAMELESS)
        # With a gap, as in `0.parquet` and `500.parquet`, the numbers say something, such as a step.
        if set(names) == {f"{number}.parquet" for number in range(len(names))}:
            return set(names)
    pattern = re.compile("|".join(patterns))
    return {
        name for name in names if pattern.fullmatch(name) or any(fnmatchcase(name, glob) for glob in globs)
    }


def part_order(relative: str) -> tuple[str, str]:
    """A sort key for the order in which parts were written: `part-10` after `part-9`, and `0a` after `09`."""
    in_decimal = re.sub(
        rf"(?<![^/]){_HEXADECIMAL}(?=\.parquet$)", lambda name: str(int(name[0], 16)), relative
    )
    return natural_order(in_decimal)


def part_files(folder: Source, is_ignored: Ignored, globs: Sequence[str]) -> list[str]:
    """The relative paths of the files of a folder that is one table. For any other folder, none.

    `year=2026/data.parquet` and `part-0.parquet` are parts of a table, and so is every Parquet file in a
    folder called `sales.parquet`, or that fits the `globs` of the rule `parts`. `train.parquet` is not, even
    in `fold=0`. A folder that holds anything else that is not ignored is no table, since that would go
    uncompared.
    """
    assert folder.path is not None
    parts: list[str] = []

    def holds_only_parts(path: str, prefix: str) -> bool:
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
        names = [entry.name for entry in entries if entry.name.endswith(PARQUET) and not entry.is_dir()]
        part_names = _parts_among(names, bool(prefix), ["*"] if folder.has_suffix(*PARQUET) else globs)
        for entry in entries:
            relative = prefix + entry.name
            if entry.is_dir():
                is_partition = "=" in entry.name[1:] and prefix.count("/") < _MAX_DEPTH
                belongs = is_partition and holds_only_parts(entry.path, f"{relative}/")
            elif entry.name in part_names:
                parts.append(relative)
                belongs = True
            else:
                belongs = is_marker(entry.name)
            if not (belongs or is_ignored(folder, relative)):
                return False
        return True

    try:
        return parts if holds_only_parts(str(folder.path), "") else []
    except OSError:
        # The comparison of it as a directory says what cannot be read.
        return []
