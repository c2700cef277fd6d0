"""Any input as a `Table`."""

from typing import Literal

import pyarrow as pa

from json_regress.arrowfiles import arrow_batches, arrow_reader, opened
from json_regress.inputs import Snapshot
from json_regress.plugin import Failure, Source
from json_regress_table.formats import parquet, signs
from json_regress_table.formats.frames import read_frame
from json_regress_table.model import metadata
from json_regress_table.model.arrays import TEXT, Cells
from json_regress_table.model.table import Column, Ignores, Spool, Table, columns_of
from json_regress_table.model.types import convert, leaves
from json_regress_table.rules import TableRules
from json_regress_tensor.api import Names

Format = Literal[".parquet", ".arrow", ".csv"]


def read_table(source: Source, rules: TableRules, ignores: Ignores, spool: Spool) -> Table:
    """Open a file, a folder or a value. The values of the columns that are ignored are not kept."""
    table = _open(source, rules, ignores, spool)
    if rules.ignores_values:
        table.metadata = metadata.without_ignored(table.metadata, rules, ignores)
        for name, column in table.columns.items():
            if any(leaf.endswith(".key") and kind == TEXT for leaf, kind in leaves(column.type, name)):
                for cells in table.read(name):
                    _refuse_ignored_keys(convert(cells, column.type), name, ignores)
    return table


def _refuse_ignored_keys(cells: Cells, name: str, ignores: Ignores) -> None:
    """A map's keys are values and not fields, so the entry of an ignored key would be compared and shown."""
    if pa.types.is_large_list(cells.type):
        _refuse_ignored_keys(cells.flatten(), name, ignores)
    elif pa.types.is_struct(cells.type):
        fields = dict(zip(cells.type.names, cells.flatten(), strict=True))
        if list(fields) == ["key", "value"] and fields["key"].type == TEXT and not ignores(f"{name}.value"):
            for key in fields["key"].drop_null().unique().to_pylist():
                if ignores(f"{name}.{key}"):
                    raise Failure(
                        "invalid_rules",
                        f"the rules ignore the key {key!r} of the map {name!r}, which can only be left out "
                        f"whole; ignore {name!r}, or make it a struct",
                    )
        for field, values in fields.items():
            _refuse_ignored_keys(values, f"{name}.{field}", ignores)


def _open(source: Source, rules: TableRules, ignores: Ignores, spool: Spool) -> Table:
    if source.in_memory:
        return read_frame(source, rules, ignores)
    if source.is_folder:
        return parquet.read_folder(source, rules, ignores)
    match format_of(source):
        case ".parquet":
            return parquet.read_file(source, ignores)
        case ".arrow":
            return _read_arrow(source, ignores, spool)
    from json_regress_table.formats.delimited import read_delimited

    return read_delimited([(source, ignores)], rules, spool, threads=1)[0]


def read_both(expected: Source, actual: Source, rules: TableRules, spool: Spool, threads: int) -> list[Table]:
    sides = [(expected, ignores_under(rules, "expected")), (actual, ignores_under(rules, "actual"))]
    if any(source.in_memory or source.is_folder or format_of(source) != ".csv" for source, _ in sides):
        return [read_table(source, rules, ignores, spool) for source, ignores in sides]
    from json_regress_table.formats.delimited import read_delimited

    return read_delimited(sides, rules, spool, threads)


def ignores_under(rules: TableRules, side: str) -> Ignores:
    """Whether a column or a field is ignored. In `actual`, one that is renamed is if either name is."""
    names = Names(rules)
    if not rules.ignores_values:
        return names.ignores

    def ignores(name: str) -> bool:
        # Headers are also written `id, token`, `"id", "token"` and, by numpy, `# token,id`.
        if any(map(names.ignores, {name, name.strip(' \t"#')})):
            return True
        if side == "expected" or not rules.rename:
            return False
        # The name of a field starts with that of its column, which may hold dots itself.
        ends = [len(name), *(at for at, letter in enumerate(name) if letter == ".")]
        return any(names.ignores(names.renamed(name[:end]) + name[end:]) for end in ends)

    return ignores


def refuse_lost_header(table: Table, other: Table, names: Names) -> None:
    """A first row of CSV that is taken for the header would be shown and stored, with its ignored cell."""
    hidden = next((name for name, column in other.columns.items() if column.is_ignored), None)
    if hidden is None or not all(each.is_untyped and not each.is_ignored for each in table.columns.values()):
        return
    own, others = ({*side.columns, *map(names.renamed, side.columns)} for side in (table, other))
    # A cell may happen to spell a column's name, as the role `user` does.
    shared = len(own & others)
    is_as_wide = len(table.columns) == len(other.columns)
    if own and hidden not in own and (not shared or (is_as_wide and 2 * shared < len(table.columns))):
        cause = f"its first row is unlike the other side's header, so it may hold a value of {hidden!r}"
        raise table.source.failure("invalid_input", f"{cause}; add the header, or a `rename`", line=1)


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
        ordered = [name for name in kept if metadata.is_ordered(schema.field(name).type)]
        last_cells = {}
        for batch in arrow_batches(native):
            # pyarrow trusts the offsets in a file, and a damaged one would be followed out of bounds.
            batch.validate(full=True)
            cells = {name: convert(batch.column(name), kind) for name, kind in kept.items()}
            chunks.append(spool.hold(len(batch), cells))
            last_cells = {name: batch.column(name) for name in ordered}
            done += len(batch)
    for name, counts in parquet.range_index(schema, done).items():
        columns.setdefault(name, Column(name, pa.int64(), is_ignored=ignores(name), counts=counts))
    parquet.refuse_lost_index(source, schema, columns, ignores)
    return Table(
        source, columns, chunks, metadata=metadata.with_orders(metadata.of_schema(schema), last_cells)
    )
