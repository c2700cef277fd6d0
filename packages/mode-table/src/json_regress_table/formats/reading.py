"""Any input as a `Table`."""

from typing import Literal

import pyarrow as pa
from msgspec.structs import replace

from json_regress.arrowfiles import arrow_batches, arrow_reader, opened
from json_regress.inputs import Snapshot
from json_regress.plugin import Source
from json_regress_table.formats import metadata, parquet, signs
from json_regress_table.formats.frames import read_frame
from json_regress_table.formats.ignoring import ignores_under, refuse_ignored_map_keys, without_ignored_keys
from json_regress_table.formats.pandas_index import index_column, refuse_lost_index, stated_index
from json_regress_table.model.table import Column, Ignores, Spool, Table, columns_of
from json_regress_table.model.types import convert
from json_regress_table.rules import TableRules

Format = Literal[".parquet", ".arrow", ".csv"]


def read_table(source: Source, rules: TableRules, ignores: Ignores, spool: Spool) -> Table:
    """Open a file, a folder or a value. The values of the columns that are ignored are not kept."""
    if source.is_folder:
        from json_regress_table.formats.folders import read_folder

        # It takes the ignored keys out of each part, so that the parts may disagree on those.
        table = read_folder(source, rules, ignores)
    else:
        table = _read_value_or_file(source, rules, ignores, spool)
        table.metadata = without_ignored_keys(table.metadata, rules, ignores)
    if rules.ignores_values:
        refuse_ignored_map_keys(table, ignores)
    return table


def _read_value_or_file(source: Source, rules: TableRules, ignores: Ignores, spool: Spool) -> Table:
    if source.in_memory:
        return read_frame(source, rules, ignores)
    match format_of(source):
        case ".parquet":
            return parquet.read_file(source, ignores)
        case ".arrow":
            return _read_arrow(source, ignores, spool)
    from json_regress_table.formats.delimited import read_delimited

    return read_delimited([(source, ignores)], rules, spool, threads=1)[0]


def read_both(expected: Source, actual: Source, rules: TableRules, spool: Spool, threads: int) -> list[Table]:
    """The two tables. The empty rows that end a CSV file are rows of nulls if the other side has as many."""
    tables = _read_sides(expected, actual, rules, spool, threads)
    lengths = {table.rows for table in tables}
    lengths_with_empty = {table.rows + table.empty_rows for table in tables}
    if rules.skip_empty_rows == "trailing" and len(lengths_with_empty) < len(lengths):
        return _read_sides(expected, actual, replace(rules, skip_empty_rows=False), spool, threads)
    return tables


def _read_sides(
    expected: Source, actual: Source, rules: TableRules, spool: Spool, threads: int
) -> list[Table]:
    sides = [(expected, ignores_under(rules, "expected")), (actual, ignores_under(rules, "actual"))]
    if any(source.in_memory or source.is_folder or format_of(source) != ".csv" for source, _ in sides):
        return [read_table(source, rules, ignores, spool) for source, ignores in sides]
    from json_regress_table.formats.delimited import read_delimited

    return read_delimited(sides, rules, spool, threads)


def format_of(file: Source) -> Format:
    """By its suffix, or by its first bytes if it has another name, as a pipe does."""
    if file.has_text_suffix(*signs.DELIMITED):
        return ".csv"
    head = file.head()
    if file.has_suffix(*signs.PARQUET) or head.startswith(b"PAR1"):
        return ".parquet"
    if file.has_suffix(*signs.ARROW) or head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return ".arrow"
    if file.path and file.path.suffix.lower() not in ("", ".txt", ".tab", ".psv", ".dat", ".gz"):
        raise file.failure(
            "invalid_input", "this is not a table: mode 'table' reads Parquet, Arrow, CSV and TSV"
        )
    return ".csv"


def _read_arrow(source: Source, ignores: Ignores, spool: Spool) -> Table:
    chunks = []
    done = 0
    with opened(Snapshot(source), "Arrow", lambda: done) as native:
        schema = arrow_reader(native).schema
        columns = columns_of(source, schema, ignores)
        kept = {name: column.type for name, column in columns.items() if not column.is_ignored}
        ordered = [name for name in kept if metadata.has_order(schema.field(name).type)]
        last_cells = {}
        for batch in arrow_batches(native):
            # pyarrow trusts the offsets in a file, and a damaged one would be followed out of bounds.
            batch.validate(full=True)
            cells = {name: convert(batch.column(name), kind) for name, kind in kept.items()}
            chunks.append(spool.hold(len(batch), cells))
            last_cells = {name: batch.column(name) for name in ordered}
            done += len(batch)
    index = stated_index(schema)
    for name, ids in index_column(index, done).items():
        columns.setdefault(name, Column(name, pa.int64(), is_ignored=ignores(name), range_index=ids))
    refuse_lost_index(source, index, columns, ignores)
    stated = metadata.of_schema(schema)
    # A stream may add to a dictionary with each batch, so the last has all the categories.
    for name, last in last_cells.items():
        stated = stated.with_entries(metadata.category_orders(name, [last]))
    return Table(source, columns, chunks, metadata=stated)
