"""Pairing the columns of two tables by name, and choosing the type and tolerances of each pair."""

import posixpath
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from json_regress.errors import suggestion
from json_regress.plugin import Failure, UnusedRule
from json_regress_table.compare.findings import Cell, Dtypes, Secrets
from json_regress_table.compare.numbers import TextNumbers, canonical, first_unparsed, is_below_one, parse
from json_regress_table.formats.ignoring import ignores_under, refuse_lost_header
from json_regress_table.model import types
from json_regress_table.model.arrays import TEXT, Cells, repeated
from json_regress_table.model.metadata import Key
from json_regress_table.model.table import INDEX, Column, Ignores, Table
from json_regress_table.rules import TableRules
from json_regress_tensor.api import Names, Tolerances


class ColumnPair(msgspec.Struct, frozen=True):
    """A column that both sides have, and that can be compared."""

    name: str
    type: types.Type
    """Both sides are read as this."""
    dtypes: Dtypes
    tolerances: dict[str, Tolerances]
    """For each of its leaves."""
    numbers: TextNumbers | None = None
    """Set if it is untyped on both sides, and may be numeric."""
    blank_is_null: bool = False
    """Set if one side is CSV, which has one way to write both."""
    is_zero_padded: bool = False
    """Set if one side is a partition such as `month=01`, which is read as the other side's integers."""
    secrets: Secrets | None = None
    """Set if the rules ignore values."""

    def read(self, table: Table, rows: range | None = None) -> Iterator[Cells]:
        """One side's cells, in the type in which they are compared."""
        is_untyped = table.columns[self.name].is_untyped
        is_parsed = is_untyped and not self.is_zero_padded
        for cells in table.read(self.name, rows):
            try:
                cells = parse(cells, self.type) if is_parsed else types.convert(cells, self.type)
            except pa.ArrowException as error:
                if isinstance(error, MemoryError):
                    raise
                cause = (
                    f"column {self.name!r} cannot be read as {types.label(self.type)} without loss: {error}"
                )
                raise table.source.failure("invalid_input", cause, column=self.name) from None
            if self.blank_is_null and (not is_untyped or table.source.is_folder):
                cells = pc.if_else(pc.equal(cells, repeated("", 1)[0]), repeated(None, 1)[0], cells)
            yield cells

    def is_numeric_text(self) -> bool:
        """Whether it is text on both sides, and every cell is a number. Finding out may take a pass."""
        return self.numbers is not None and self.numbers.dtype() != "string"

    def by_value(self, cells: Cells) -> Cells:
        """The cells in a form in which equal values are stored alike: in CSV, `1.50` becomes `1.5`."""
        return canonical(cells) if self.is_numeric_text() else cells

    def in_force(self) -> dict[str, Tolerances]:
        """The tolerances of the leaves that have any. For CSV, that means finding out if it is numeric."""
        found = {self.name: self.numbers.tolerances()} if self.numbers else self.tolerances
        return {leaf: tolerances for leaf, tolerances in found.items() if tolerances.stated()}


class Columns(msgspec.Struct):
    """What became of every column."""

    names: list[str]
    """Those of `expected` and then the rest, without the ignored ones."""
    pairs: dict[str, ColumnPair]
    problems: dict[str, tuple[str, Dtypes]]
    """The code and details of each finding that needs no look at the values."""
    ignored: int
    unused_rules: list[UnusedRule]


def pair_columns(expected: Table, actual: Table, rules: TableRules, threads: int) -> Columns:
    """It also renames the columns of `actual`, and gives a default index to a table that needs one."""
    names = Names(rules)
    written_names = list(actual.columns)
    refuse_lost_header(expected, actual, names)
    refuse_lost_header(actual, expected, names)
    _rename(actual, names)
    for table, other in ((expected, actual), (actual, expected)):
        index = other.columns.get(INDEX)
        if index and index.type == pa.int64() and INDEX not in table.columns:
            table.columns[INDEX] = Column(INDEX, pa.int64(), range_index=range(table.rows))
    every = [*expected.columns.items(), *actual.columns.items()]
    ignored = {name for name, column in every if column.is_ignored}
    kept = [name for name in dict(every) if name not in ignored]
    if ignored and not kept:
        raise Failure("invalid_rules", "ignore: every column is left out, so nothing would be compared")
    _check_keys(expected, actual, rules, ignored)
    pairer = _Pairer(expected, actual, rules, names, threads)
    for name in kept:
        pairer.add(name)
        if rules.ignores_values and name in pairer.pairs:
            secrets = Secrets(names, name, actual.columns[name].stored_name)
            pairer.pairs[name] = replace(pairer.pairs[name], secrets=secrets)
    leaves = (leaf for name, column in every for leaf, _ in types.leaves(column.type, name))
    unused = names.unused({part for leaf in leaves for part in _with_parents(leaf)}, written_names)
    unused += [
        UnusedRule("text_columns", glob)
        for glob in rules.text_columns
        if not any(map(_selector(rules, glob), [*dict(every), *written_names]))
    ]
    # A part that is compared alone shows that its folder was not read as one table.
    file = expected.source
    if file.member and not file.is_folder:
        hint = "set it at the top level, and list anything else in that folder in `ignore_files`"
        globs = (each for each in rules.parts if fnmatchcase(posixpath.basename(file.member), each))
        unused += [UnusedRule("parts", each, hint) for each in globs]
    return Columns(kept, pairer.pairs, pairer.problems, len(ignored), unused)


def _selector(rules: TableRules, *globs: str) -> Ignores:
    """Whether any of the globs selects a name, by the matcher that `ignore` has."""
    return Names(replace(rules, ignore=globs, ignore_paths=(), overrides=(), rename={})).ignores


def _with_parents(leaf: str) -> list[str]:
    """`a.b.c`, `a.b` and `a`."""
    steps = leaf.split(".")
    return [".".join(steps[:count]) for count in range(len(steps), 0, -1)]


def _rename(actual: Table, names: Names) -> None:
    columns: dict[str, Column] = {}
    for old_name, column in actual.columns.items():
        name = names.renamed(old_name)
        if name in columns and not (column.is_ignored or columns[name].is_ignored):
            raise Failure(
                "invalid_rules", f"rename: two columns of {actual.source.name} would be named {name!r}"
            )
        if name not in columns or not column.is_ignored:
            columns[name] = column
    actual.columns = columns


def _check_keys(expected: Table, actual: Table, rules: TableRules, ignored: set[str]) -> None:
    for key in rules.keys:
        if key in ignored:
            raise Failure(
                "invalid_rules", f"keys: the column {key!r} is ignored, but rows are named by their keys"
            )
        for table in (expected, actual):
            if key not in table.columns:
                cause = f"there is no key column {key!r}{suggestion(key, list(table.columns))}"
                raise table.source.failure("invalid_input", cause, column=key)


def _is_zero_padded_partition(table: Table, name: str) -> bool:
    """Whether a column of text is from the names of folders, which are all digits, some as in `01`."""
    if not table.source.is_folder:
        return False
    # All the rows of a chunk lie in one folder.
    firsts = (next(table.read(name, range(start, start + 1))) for start in table.starts[:-1])
    texts = {cells[0].as_py() for cells in firsts} - {None}
    return all(re.fullmatch("[0-9]+", text) for text in texts) and any(re.match("0.", text) for text in texts)


class _Pairer:
    def __init__(self, expected: Table, actual: Table, rules: TableRules, names: Names, threads: int) -> None:
        self.pairs: dict[str, ColumnPair] = {}
        self.problems: dict[str, tuple[str, Dtypes]] = {}
        self._tables = expected, actual
        self._rules, self._names, self._threads = rules, names, threads
        self._is_text_name = _selector(rules, *rules.text_columns)
        self._is_overridden = _selector(
            rules, *(each.match for each in rules.overrides if each.match.strip("*?"))
        )
        self._ignores = ignores_under(rules, "expected"), ignores_under(rules, "actual")

    def add(self, name: str) -> None:
        expected, actual = (table.columns.get(name) for table in self._tables)
        if expected is None:
            assert actual is not None
            self.problems[name] = "unexpected_column", Dtypes(actual_dtype=actual.dtype)
        elif actual is None:
            self.problems[name] = "missing_column", Dtypes(expected_dtype=expected.dtype)
        else:
            dtypes = Dtypes(expected_dtype=expected.dtype, actual_dtype=actual.dtype)
            if expected.is_untyped and actual.is_untyped:
                self._add_untyped(name, dtypes)
            elif expected.is_untyped:
                self._add_half_typed(name, dtypes, self._tables[0], actual)
            elif actual.is_untyped:
                self._add_half_typed(name, dtypes, self._tables[1], expected)
            else:
                self._add_typed(name, dtypes, expected, actual)

    def _is_text(self, name: str) -> bool:
        """A column that is renamed is text if `text_columns` has either name."""
        return self._is_text_name(name) or self._is_text_name(self._tables[1].columns[name].stored_name)

    def _add_untyped(self, name: str, dtypes: Dtypes) -> None:
        # The name of a partition is a label, as a key is.
        is_text = (
            name in self._rules.keys or self._is_text(name) or any(t.source.is_folder for t in self._tables)
        )
        whole, floating = self._names.tolerances(name, "int64"), self._names.tolerances(name, "float64")
        numbers = None if is_text else TextNumbers(self._tables, name, whole, floating, self._threads)
        has_csv = not all(table.source.is_folder for table in self._tables)
        self.pairs[name] = ColumnPair(
            name, TEXT, dtypes, {name: Tolerances()}, numbers, blank_is_null=has_csv
        )

    def _add_half_typed(self, name: str, dtypes: Dtypes, untyped: Table, typed: Column) -> None:
        """Text is read as the type of the other side."""
        kind = typed.type
        is_integer = pa.types.is_integer(kind) and not typed.extensions and not self._is_text(name)
        if is_integer and _is_zero_padded_partition(untyped, name):
            # `month=01` may be a number, or a code whose zero was lost. Only the user knows which.
            if self._accepts_dtype_change(name, dtypes):
                tolerances = self._tolerances(name, kind, kind)
                self.pairs[name] = ColumnPair(name, kind, dtypes, tolerances, is_zero_padded=True)
            return
        is_integer_key = name in self._rules.keys and pa.types.is_integer(kind)
        if (
            kind in (TEXT, pa.null())
            or is_integer_key
            or (self._is_text(name) and not pa.types.is_nested(kind))
        ):
            is_csv = not untyped.source.is_folder
            self.pairs[name] = ColumnPair(name, TEXT, dtypes, {name: Tolerances()}, blank_is_null=is_csv)
            return
        row = first_unparsed(untyped, name, kind)
        if row is not None and pa.types.is_floating(kind) and is_below_one(untyped, name, row):
            # A float32 would make 0 of `1e-60`. As doubles the two differ, and `absolute` can pass them.
            kind = pa.float64()
            row = first_unparsed(untyped, name, kind)
        if row is not None or typed.extensions:
            stray = msgspec.UNSET if row is None else Cell(untyped.source.side, row + 1)
            self.problems[name] = "dtype_mismatch", replace(dtypes, convertible=False, stray=stray)
        else:
            self.pairs[name] = ColumnPair(name, kind, dtypes, self._tolerances(name, kind, kind))

    def _add_typed(self, name: str, dtypes: Dtypes, expected: Column, actual: Column) -> None:
        def ignores(field: str) -> bool:
            return self._ignores[0](field) or self._ignores[1](actual.stored_name + field.removeprefix(name))

        both = [types.without_ignored(column.type, name, ignores) for column in (expected, actual)]
        kind = types.common_type(*both) if self._have_same_extensions(expected, actual) else None
        if kind is None:
            self.problems[name] = "dtype_mismatch", replace(dtypes, convertible=False)
        elif both[0] == both[1] or self._accepts_dtype_change(name, dtypes):
            self.pairs[name] = ColumnPair(name, kind, dtypes, self._tolerances(name, kind, *both))

    def _accepts_dtype_change(self, name: str, dtypes: Dtypes) -> bool:
        """Whether to pair a column whose types differ but convert. Unless allowed, it adds the finding."""
        if self._rules.allow_dtype_change:
            return True
        self.problems[name] = "dtype_mismatch", replace(dtypes, convertible=True)
        # A key still pairs the rows, so that the other columns can be compared.
        return name in self._rules.keys

    def _have_same_extensions(self, expected: Column, actual: Column) -> bool:
        """geopandas repeats GeoParquet's `geo` key as an extension type, and DuckDB writes only the key.

        That key is compared as metadata, so where both sides have it, one may lack the extension.
        """
        if expected.extensions and actual.extensions:
            return expected.extensions == actual.extensions
        extension = expected.extensions or actual.extensions
        if not extension.startswith("geoarrow.wkb"):
            return not extension
        return all(
            Key("keys", column.stored_name, "geometry") in table.metadata.entries
            for table, column in zip(self._tables, (expected, actual), strict=True)
        )

    def _tolerances(self, name: str, kind: types.Type, *sides: types.Type) -> dict[str, Tolerances]:
        """A leaf is floating if no side has integers there. An override of a struct reaches its fields."""
        integers = {
            leaf for side in sides for leaf, each in types.leaves(side, name) if pa.types.is_integer(each)
        }
        found = {}
        for leaf, each in types.leaves(kind, name):
            found[leaf] = Tolerances()
            if name not in self._rules.keys and (types.is_number(each) or pa.types.is_temporal(each)):
                enclosing = (part for part in _with_parents(leaf) if len(part) >= len(name))
                named = next(filter(self._is_overridden, enclosing), leaf)
                is_floating = pa.types.is_floating(each) and leaf not in integers
                found[leaf] = self._names.tolerances(named, "float64" if is_floating else "int64")
            if pa.types.is_temporal(each) and not pa.types.is_duration(each):
                # A share of the time since 1970 means nothing.
                found[leaf] = Tolerances(found[leaf].absolute)
        return found
