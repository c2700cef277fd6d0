"""Arrow's rows as Python objects, as they were before they were put in columns.

A column of messages has every field that any message has, so a question gets `tool_calls: null`, and one
tool's call gets the arguments of all the others. Those nulls are taken out again.

A trainer keeps the ones in a call's arguments and in a tool's parameters, and a template writes those as they
are. So a row that has one is marked, and gets a finding.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import pyarrow as pa

from json_regress.arrowfiles import arrow_batches, arrow_reader, checked_footer, opened, parquet_file
from json_regress.executor import batched
from json_regress.inputs import Snapshot
from json_regress_sft.data.arrow_rows import is_list
from json_regress_sft.data.layouts import (
    COLUMNS,
    FILLED_WITH_NULL,
    MEDIA_COLUMNS,
    Layout,
    layout_of,
    may_have_layout,
)
from json_regress_sft.data.objects import ObjectPiece, Objects, Shard, batch_rows

_MAX_SHARES = 32
"""Each piece that shares a row group decodes the rows before its own, which is quick beside tokenizing."""
_MEDIA_TYPE = re.compile(r"(^|: )(large_)?binary|sampling_rate: |Array[2-5]D|fixed_shape_tensor")
_OTHER_TYPE = re.compile(r"(^|: )(time|date|duration|extension)\w*[\[<]")
_WRITTEN_WHOLE = ("arguments", "parameters")
"""The members of a call and of a tool that templates write with all that is in them."""


def open_shard(snapshot: Snapshot, kind: str) -> Shard:
    return Shard(kind, _first_rows(snapshot, kind), functools.partial(_pieces, snapshot, kind))


def _first_rows(snapshot: Snapshot, kind: str) -> list[Any]:
    """A Parquet or Arrow file's first row, if it has one. None stands for a row that can have no layout."""
    with opened(snapshot, kind.capitalize()) as native:
        if kind == "arrow":
            # The first batch of a file of tokens may be all of it, and is not worth reading twice.
            is_raw = may_have_layout(arrow_reader(native).schema.names)
            return _first_of(arrow_batches(native)) if is_raw else [None]
        file = parquet_file(native)
        if not may_have_layout(file.schema_arrow.names):
            return [None]
        return _first_of(file.iter_batches(1, columns=_wanted(file.schema_arrow), use_threads=False))


def layout_of_batches(batches: Iterable[Any]) -> Layout | None:
    return next(map(layout_of, _first_of(batches)), None)


def _first_of(batches: Iterable[Any]) -> list[Any]:
    first = next((batch for batch in batches if batch.num_rows), None)
    if first is None:
        return []
    return _to_objects(first.slice(0, 1)) if may_have_layout(first.schema.names) else [None]


def _pieces(snapshot: Snapshot, kind: str, shard: int, piece_bytes: int) -> list[ObjectPiece]:
    """A piece for every few row groups or record batches. A large one is shared among several pieces."""
    with opened(snapshot, kind.capitalize()) as native:
        if kind == "arrow":
            groups = [(batch.num_rows, batch.nbytes) for batch in arrow_batches(native)]
        else:
            metadata = checked_footer(native, _wanted).metadata
            entries = map(metadata.row_group, range(metadata.num_row_groups))
            groups = [(entry.num_rows, entry.total_byte_size) for entry in entries]
    firsts = [0, *itertools.accumulate(count for count, _ in groups)]
    # Arrow's batches can be reached only by reading those before them, so the whole file is one run.
    run_bytes = snapshot.size + 1 if kind == "arrow" else piece_bytes
    pieces = []
    for run in batched(range(len(groups)), run_bytes, lambda group: groups[group][1]):
        rows, size = range(firsts[run[0]], firsts[run[-1] + 1]), sum(groups[group][1] for group in run)
        step = math.ceil(len(rows) / min(max(size // piece_bytes, 1), _MAX_SHARES)) or 1
        for start in range(0, len(rows), step):
            own = rows[start : start + step]
            read = functools.partial(_read, snapshot, kind, run, rows.start, own)
            pieces.append(ObjectPiece(shard, size * len(own) // len(rows), read))
    return pieces


def _read(
    snapshot: Snapshot, kind: str, groups: list[int], first: int, rows: range, batch_bytes: int
) -> Iterator[Objects]:
    """Read these rows of the groups, whose own first row is `first`."""
    done = rows.start
    with opened(snapshot, kind.capitalize(), lambda: done) as native:
        if kind == "arrow":
            batches, schema = arrow_batches(native), None
        else:
            file = parquet_file(native)
            schema = file.schema_arrow
            batches = file.iter_batches(batch_rows(batch_bytes), groups, _wanted(schema), use_threads=False)
        prefix = f"{snapshot.source.name}: "
        for objects in read_batches(_within(batches, first, rows), batch_bytes, prefix, done, schema):
            done += len(objects.rows)
            yield objects
    if done != rows.stop:
        cause = f"row {done + 1}: the {kind.capitalize()} file does not hold the rows that it lists"
        raise snapshot.source.failure("invalid_input", cause)


def _within(batches: Iterable[Any], first: int, rows: range) -> Iterator[Any]:
    for batch in batches:
        start, stop = max(rows.start - first, 0), min(rows.stop - first, batch.num_rows)
        if start < stop:
            yield batch.slice(start, stop - start)
        if (first := first + batch.num_rows) >= rows.stop:
            return


def read_batches(
    batches: Iterable[Any], batch_bytes: int, prefix: str = "", done: int = 0, schema: Any = None
) -> Iterator[Objects]:
    """`done` is the number of rows before these, and `prefix` names their file.

    `schema` is the file's, where the batches hold only some of its columns.
    """
    for batch in batches:
        step = batch_rows(batch_bytes, batch.nbytes // max(batch.num_rows, 1))
        batch.validate(full=True)
        # Images are too large to read, so every row of a table that has their column is taken to have one.
        media = {field.name: b"" for field in schema or batch.schema if _is_for_media(field)}
        for start in range(0, batch.num_rows, step):
            rows = _to_objects(batch.slice(start, step))
            if media:
                rows = [row | media for row in rows]
            yield Objects.numbered(rows, done, prefix)
            done += len(rows)


def _is_for_media(field: Any) -> bool:
    return field.name in MEDIA_COLUMNS or (
        field.name not in COLUMNS and bool(_MEDIA_TYPE.search(str(field.type)))
    )


def _is_wanted(field: Any) -> bool:
    """Beside the layouts' own columns, any with plain text in it may name a media file."""
    kind = str(field.type)
    has_text = "string" in kind and not _OTHER_TYPE.search(kind) and not _is_for_media(field)
    return field.name in COLUMNS or has_text


def _wanted(schema: Any) -> list[str]:
    return [field.name for field in schema if _is_wanted(field)]


def _to_objects(batch: Any) -> list[Any]:
    batch = batch.select([at for at, field in enumerate(batch.schema) if _is_wanted(field)])
    if not batch.num_columns:
        return [{}] * batch.num_rows
    kind, stored = pa.struct(list(batch.schema)), batch.to_pylist()
    rows = list(map(_restorer(kind), stored))
    if any(f"{name}: struct" in str(kind) for name in _WRITTEN_WHOLE):
        for row, as_stored in zip(rows, stored, strict=True):
            read = [value for column, value in as_stored.items() if column in COLUMNS]
            if (name := next(_written_nulls(read), None)) is not None:
                row[FILLED_WITH_NULL] = name
    return rows


def _written_nulls(value: Any, is_written: bool = False) -> Iterator[str]:
    """The names of the null members in arguments and parameters.

    `{"id": None, "arguments": {"city": "Lima", "zone": None}}` gives `zone`.
    """
    if isinstance(value, list):
        for item in value:
            yield from _written_nulls(item, is_written)
    elif isinstance(value, dict):
        for name, member in value.items():
            if member is None and is_written:
                yield name
            elif isinstance(member, list | dict):
                yield from _written_nulls(member, is_written or name in _WRITTEN_WHOLE)


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """The function that gives a value of this type back as it was written."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        # This is how `datasets` stores messages and tools whose fields differ.
        return _parsed
    if pa.types.is_struct(kind):
        fields = [(field.name, _restorer(field.type)) for field in kind]

        def restore_struct(value: Any) -> Any:
            if value is None:
                return None
            # A tool call's message has a null content in the first place.
            return {
                name: restore(value[name])
                for name, restore in fields
                if value[name] is not None or name == "content"
            }

        return restore_struct
    if is_list(kind):
        restore_item = _restorer(kind.value_type)
        if restore_item is not _unchanged:
            return lambda value: None if value is None else list(map(restore_item, value))
    return _unchanged


def _unchanged(value: Any) -> Any:
    return value


def _parsed(text: str | None) -> Any:
    try:
        return text and msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text
