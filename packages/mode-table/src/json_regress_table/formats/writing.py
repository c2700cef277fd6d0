"""Writing a table without what the rules ignore, as a baseline or for a bundle.

An ignored column keeps its name, so that a replay counts it as before. It holds nulls, or in CSV `<ignored>`.
"""

import csv
import io
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from json_regress.arrowfiles import arrow_reader, opened
from json_regress.inputs import Snapshot
from json_regress.plugin import Failure, Source, Stored
from json_regress_table.formats import metadata, signs
from json_regress_table.formats.folders import partitions_of
from json_regress_table.formats.ignoring import (
    ignores_under,
    mentions_ignored,
    names_of_keys,
    refuse_lost_header,
)
from json_regress_table.formats.parquet import File
from json_regress_table.formats.reading import format_of, read_table
from json_regress_table.model.arrays import TEXT, Cells, in_step, joined
from json_regress_table.model.table import BATCH_ROWS, Ignores, Spool, Table
from json_regress_table.model.types import EXTENSIONS_KEY, convert, leaf_cells, leaves
from json_regress_table.rules import TableRules
from json_regress_tensor.api import Names

_SPOOL_BYTES = 32 << 20
_TEXTS = (TEXT, pa.large_binary())


def store(value: Source, rules: TableRules) -> Stored:
    """A table in memory as Parquet."""
    table = read_table(value, rules, ignores_under(rules, "actual"), Spool(_SPOOL_BYTES))
    if table.rows and not table.columns:
        raise value.failure("invalid_input", "Parquet cannot store rows that have no columns")
    return Stored(".parquet", _binary(table, ".parquet"))


def redact(file: Source, other: Source | None, rules: TableRules) -> Stored | None:
    """The file again in its own format, or None if the rules ignore nothing in it."""
    assert file.path is not None
    if signs.is_marker(file.path.name):
        # `_metadata` holds the least and the greatest value of every column.
        return Stored(file.path.suffix, [])
    ignores = _ignores_in(file, other, rules)
    if partition := next(filter(ignores, partitions_of(file.member)), None):
        # The file's name would show a value of that column.
        raise Failure(
            "invalid_input", f"the ignored column {partition!r} is in the names of a table's folders"
        )
    spool = Spool(_SPOOL_BYTES)
    table = read_table(file, rules, ignores, spool)
    if rules.ignores_values:
        _refuse_ignored_in_text(table, Names(rules))
    names = (leaf for name, column in table.columns.items() for leaf, _ in leaves(column.type, name))
    if not any(map(ignores, names)) and not _has_ignored_metadata(file, table, rules):
        with spool:
            if other is not None and format_of(file) == ".csv":
                partner = read_table(other, rules, ignores_under(rules, other.side), spool)
                refuse_lost_header(table, partner, Names(rules))
        return None
    suffix = format_of(file)
    is_tsv = file.has_text_suffix(".tsv")

    def chunks() -> Iterator[bytes]:
        with spool:
            if suffix == ".csv":
                yield from _delimited(table, rules.delimiter or ("\t" if is_tsv else ","))
            else:
                yield from _binary(table, suffix, as_int96=suffix == ".parquet" and _uses_int96(file, table))

    return Stored(".tsv" if is_tsv else suffix, chunks())


def _uses_int96(file: Source, table: Table) -> bool:
    """Whether all its timestamps are INT96. A copy keeps that, since other parts may decide the unit."""
    int96_columns = File(file, {}).int96_columns
    return all(
        name in int96_columns
        for name, column in table.columns.items()
        if any(pa.types.is_timestamp(kind) for _, kind in leaves(column.type, name))
    )


def _refuse_ignored_in_text(table: Table, names: Names) -> None:
    """A cell that holds JSON is compared whole, so a copy without a part of it would not match the table."""

    def search(cells: Cells, leaf: str) -> None:
        if cells.type in _TEXTS and not names.ignores(leaf):
            for cell in cells.filter(pc.match_substring(cells, "{")).to_pylist():
                text = cell if isinstance(cell, str) else cell.decode(errors="replace")
                if any(names.showable(name, text) != text for name in {leaf, names.renamed(leaf)}):
                    cause = (
                        f"the text of {leaf!r} holds JSON of which the rules ignore a part, so it is not "
                        "stored; make it a struct, ignore all of it, or narrow the rule"
                    )
                    raise table.source.failure("invalid_rules", cause, column=leaf)

    for name, column in table.columns.items():
        if not column.is_ignored and any(kind in _TEXTS for _, kind in leaves(column.type, name)):
            for cells in table.read(name):
                for leaf, values in leaf_cells(convert(cells, column.type), name):
                    search(values, leaf)


def _has_ignored_metadata(file: Source, table: Table, rules: TableRules) -> bool:
    """Whether the rules changed the table's metadata, or the writer's own keys mention an ignored name."""
    kind = format_of(file)
    if kind == ".csv":
        return False
    with opened(Snapshot(file), kind, lambda: 0) as native:
        if kind == ".parquet":
            stored = pyarrow.parquet.read_metadata(native)
            schema, footer = stored.schema.to_arrow_schema(), stored.metadata
        else:
            schema, footer = arrow_reader(native).schema, None
    stated = metadata.of_schema(schema, footer).entries
    if any(table.metadata.entries.get(key, ...) != value for key, value in stated.items()):
        return True
    sections = [footer, schema.metadata, *(field.metadata for field in schema)]
    texts = (text for section in sections for pair in (section or {}).items() for text in pair)
    text = b" ".join(texts).decode(errors="replace")
    return mentions_ignored(text, Names(rules), names_of_keys(rules))


def _ignores_in(file: Source, other: Source | None, rules: TableRules) -> Ignores:
    """A column of `expected` is also ignored if its partner is, under its name before `rename`."""
    # A file with no other side is a baseline, which may have been written from either.
    ignores = ignores_under(rules, file.side if other else "actual")
    if file.side != "expected" or not rules.rename:
        return ignores
    names, ignored_in_actual = Names(rules), ignores_under(rules, "actual")
    parts = [(name, name) for name in rules.rename]
    if other is not None:
        with Spool(0) as spool:
            columns = read_table(other, rules, ignored_in_actual, spool).columns
        parts = [(name, leaf) for name, column in columns.items() for leaf, _ in leaves(column.type, name)]
    partners = {names.renamed(name) + leaf[len(name) :] for name, leaf in parts if ignored_in_actual(leaf)}
    return lambda name: name in partners or ignores(name)


def _batches(table: Table) -> Iterator[list[Any]]:
    """Every column in its plain type, with nulls for all that is ignored."""
    kept = [name for name, column in table.columns.items() if not column.is_ignored]
    if not kept:
        for start in range(0, table.rows, BATCH_ROWS):
            yield [pa.nulls(min(BATCH_ROWS, table.rows - start))] * len(table.columns)
    for pieces in in_step(*map(table.read, kept)):
        cells = dict(zip(kept, pieces, strict=True))
        yield [
            convert(cells[name], column.type) if name in cells else pa.nulls(len(pieces[0]))
            for name, column in table.columns.items()
        ]


def _binary(table: Table, suffix: str, as_int96: bool = False) -> Iterator[bytes]:
    keys = metadata.to_write(table.metadata)
    fields = []
    for name, column in table.columns.items():
        extensions = {EXTENSIONS_KEY.decode(): column.extensions} if column.extensions else {}
        kind = pa.null() if column.is_ignored else column.type
        fields.append(pa.field(name, kind, metadata={**keys.get(name, {}), **extensions} or None))
    schema = pa.schema(fields, keys[None] or None)
    with tempfile.TemporaryFile() as file:
        try:
            if suffix == ".parquet":
                writer = pyarrow.parquet.ParquetWriter(
                    file,
                    schema,
                    compression="zstd",
                    write_page_checksum=True,
                    use_deprecated_int96_timestamps=as_int96,
                )
            else:
                writer = pa.ipc.new_file(file, schema)
            with writer:
                for group in _row_groups(table, schema):
                    writer.write_batch(group)
        except pa.ArrowException as error:
            raise table.source.failure(
                "invalid_input", f"it cannot be written as {suffix}: {error}"
            ) from None
        file.seek(0)
        yield from iter(lambda: file.read(1 << 20), b"")


def _row_groups(table: Table, schema: Any) -> Iterator[Any]:
    """Small batches are joined, so that a frame that was built row by row makes no group of each row."""
    held: list[list[Any]] = []
    rows = size = 0
    for batch in _batches(table):
        held.append(batch)
        rows += len(batch[0])
        size += sum(cells.nbytes for cells in batch)
        if size >= _SPOOL_BYTES or rows == table.rows:
            columns = zip(zip(*held, strict=True), schema.types, strict=True)
            yield pa.RecordBatch.from_arrays(
                [joined(list(each), kind) for each, kind in columns], schema=schema
            )
            held, size = [], 0


def _delimited(table: Table, delimiter: str) -> Iterator[bytes]:
    def lines(rows: Any, quoting: Any = csv.QUOTE_MINIMAL) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
        return text.getvalue().encode()

    # In quotation marks, a name that holds a semicolon cannot be taken for two.
    yield lines([list(table.columns)], csv.QUOTE_ALL)
    for batch in _batches(table):
        columns = (
            ["<ignored>"] * len(cells) if column.is_ignored else cells.to_pylist()
            for column, cells in zip(table.columns.values(), batch, strict=True)
        )
        yield lines(zip(*columns, strict=True))
