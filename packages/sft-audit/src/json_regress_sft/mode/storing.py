"""Opening a dataset without what the rules ignore, and writing it so for a baseline or a bundle."""

import dataclasses
import functools
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from json_regress.inputs import Snapshot
from json_regress.plugin import Executor, Failure, Source, Stored
from json_regress_sft.auditing.export import as_read
from json_regress_sft.contract import LIMITS
from json_regress_sft.data import Dataset, open_dataset
from json_regress_sft.data.files import format_of
from json_regress_sft.data.ignored import Ignored
from json_regress_sft.data.rows import ARRAYS, EVERY_COLUMN, INTERVALS, NAME, Rows
from json_regress_sft.plan import BATCH_TOKENS
from json_regress_sft.suffixes import DOCUMENT, ROW_FILES, STATE

_PLACEHOLDER = "<ignored>"
_ROWS_AT_ONCE = 256


def open_rows(source: Source, ignored: Ignored, executor: Executor | None = None) -> Dataset:
    """Every column of the dataset that is not ignored."""
    if source.in_memory and isinstance(source.value, str):
        raise source.failure("invalid_input", "text is not a dataset; for paths, use compare_files")
    data = source.value if source.in_memory else source
    dataset = open_dataset(data, LIMITS["default"], EVERY_COLUMN._replace(ignored=ignored), executor)
    if dataset.layout is not None:
        cause = f"mode sft compares rows of input_ids, and these are {dataset.layout.name}"
        raise source.failure("invalid_input", f"{cause}; compare them in mode json")
    if not ignored:
        return dataset
    pieces = [
        dataclasses.replace(piece, read=functools.partial(_read, piece.read, ignored))
        for piece in dataset.pieces
    ]
    return dataclasses.replace(dataset, pieces=pieces)


def _read(read: Callable[[int], Iterator[Rows]], ignored: Ignored, batch_tokens: int) -> Iterator[Rows]:
    """The readers leave out the columns that no check reads. Of the rest, only the id can go."""
    for rows in read(batch_tokens):
        needed: list[tuple[str | None, ...]] = [(name, None) for name in rows.arrays]
        for (name, tag), intervals in zip(INTERVALS.items(), (rows.spans, rows.segments), strict=True):
            if len(intervals.rows):
                needed += [(name, None), *((name, None, field) for field in ("start", "end", tag))]
        for steps in needed:
            if ignored.selects(*steps):
                name = ".".join(filter(None, steps))
                raise Failure("invalid_rules", f"the rules ignore {name!r}, which the audit has to read")
        yield dataclasses.replace(rows, names=None) if ignored.selects(NAME) else rows


def store(source: Source, ignored: Ignored) -> Stored:
    """Rows as JSON Lines, and a document as a document."""
    dataset = open_rows(source, ignored)
    batches = (rows for piece in dataset.pieces for rows in piece.read(BATCH_TOKENS))
    if dataset.header is None:
        return Stored(".jsonl", map(_lines, batches))
    further = {name: msgspec.Raw(text) for name, text in sorted(dataset.header.others.items())}
    fields = {"contract": dataset.header.contract, "allowed_roles": dataset.header.roles}
    head = msgspec.json.encode(fields | further)
    # A document's samples must have ids, even ignored ones.
    samples = (msgspec.json.encode({NAME: _PLACEHOLDER} | row) for rows in batches for row in as_read(rows))
    return Stored(".json", [head[:-1], b',"samples":[\n', b",\n".join(samples), b"\n]}\n"])


def _lines(rows: Rows) -> bytes:
    """Blank lines stay, since a row with no id is named after its line."""
    lines = [b"\n"] * rows.line_count
    numbers = range(len(rows)) if rows.lines is None else rows.lines.tolist()
    for number, row in zip(numbers, as_read(rows), strict=True):
        lines[number] = msgspec.json.encode(row) + b"\n"
    return b"".join(lines)


def redact(file: Source, ignored: Ignored) -> Stored | None:
    """The file again in its own format. It keeps only what is compared, so it loses its metadata too."""
    if not ignored:
        return None
    if file.path is not None and file.path.name == STATE:
        state = msgspec.json.decode(file.read_bytes())
        return Stored(".json", [msgspec.json.encode({"_data_files": state["_data_files"]})])
    is_part = bool(file.member) and not file.has_suffix(*ROW_FILES)
    if is_part and not (file.has_suffix(*DOCUMENT) and b'"allowed_roles"' in file.read_bytes()):
        # A dataset's folder may hold a description, which is never read.
        return Stored("", [])
    kind = format_of(file)
    if kind in ("parquet", "arrow"):
        return Stored(f".{kind}", _table(file, kind, ignored))
    return store(file, ignored)


def _table(file: Source, kind: str, ignored: Ignored) -> Iterator[bytes]:
    import pyarrow as pa
    import pyarrow.parquet

    from json_regress.arrowfiles import arrow_batches, arrow_reader, opened, parquet_file

    def cleared(batch: Any, field: Any) -> Any:
        column = batch.column(field.name)
        may_hold_members = pa.types.is_nested(field.type) or re.search("string|binary", str(field.type))
        if field.name in ARRAYS or not may_hold_members:
            return column
        return pa.array([ignored.redacted(cell, field.name) for cell in column.to_pylist()], field.type)

    with tempfile.TemporaryFile() as copy:
        with opened(Snapshot(file), kind.capitalize()) as native:
            if kind == "parquet":
                table = parquet_file(native)
                fields, batches = table.schema_arrow, table.iter_batches(_ROWS_AT_ONCE)
            else:
                fields, batches = arrow_reader(native).schema, arrow_batches(native)
            schema = pa.schema((each.name, each.type) for each in fields if not ignored.selects(each.name))
            writer = pa.parquet.ParquetWriter if kind == "parquet" else pa.ipc.new_stream
            with writer(copy, schema) as written:
                for batch in batches:
                    columns = [cleared(batch, field) for field in schema]
                    written.write_batch(pa.record_batch(columns, schema=schema))
        copy.seek(0)
        yield from iter(functools.partial(copy.read, 1 << 20), b"")
