"""The findings and statistics of tables, as the report spells them. `docs/table.md` lists the fields.

Rows are numbered from 1, and a header is no row.
"""

import itertools
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import UNSET, UnsetType
from pyarrow import types

from json_regress.plugin import FindingGroup, UnusedRule
from json_regress_table.model.arrays import TEXT, Cells, numbers_of
from json_regress_tensor.api import Names, spell

_TEXT_SHOWN = 200
_ELEMENTS_SHOWN = 8


class Location(msgspec.Struct):
    column: str | UnsetType = UNSET
    metadata: str | UnsetType = UNSET
    """The name of a key, as in `__metadata__.unit`."""


class Cell(msgspec.Struct):
    side: str
    row: int


class Dtypes(msgspec.Struct, kw_only=True):
    """The details of any finding about a column. A side that lacks the column is left out."""

    expected_dtype: str | UnsetType = UNSET
    actual_dtype: str | UnsetType = UNSET
    convertible: bool | UnsetType = UNSET
    """For a `dtype_mismatch`: whether `allow_dtype_change` would let the values be compared."""
    stray: Cell | UnsetType = UNSET
    """The first cell that keeps a column of text from being read as numbers, or as the other side's type."""


class Sample(msgspec.Struct, kw_only=True):
    """The first difference in one row of a column."""

    row: int
    actual_row: int
    key: dict[str, Any] | UnsetType = UNSET
    at: str
    """Where in a list or a struct, as in `[3].score`. Empty for the cell itself."""
    expected: Any
    actual: Any
    absolute_error: Any
    """None unless both are finite numbers or times."""


class ColumnMismatch(Dtypes, kw_only=True):
    total: int
    mismatched: int
    samples: list[Sample]
    samples_truncated: bool
    worst: Sample | None
    """The failing pair with the largest error, if any has one."""
    passing_absolute: float | None
    passing_relative: float | None
    relative_l2: float | UnsetType | None = UNSET
    """That of the worst list, if a norm was in force."""
    allowed: dict[str, dict[str, float]]
    """The tolerances of the column, or of each of its fields that has some."""


class LoneRow(msgspec.Struct):
    row: int
    values: dict[str, Any]
    """Its key, or without keys its cells in the columns that were compared."""


class LoneRows(msgspec.Struct):
    """The details of `missing_rows` and `unexpected_rows`."""

    count: int
    samples: list[LoneRow]
    samples_truncated: bool


class MetadataMismatch(msgspec.Struct):
    """The two values of a key, as JSON unless they are text. A side that lacks the key is left out."""

    expected: str | UnsetType = UNSET
    actual: str | UnsetType = UNSET


class Statistics(msgspec.Struct, kw_only=True):
    expected_rows: int
    actual_rows: int
    paired_rows: int
    columns: int
    """On either side, without the ignored ones."""
    compared_columns: int
    differing_columns: int
    ignored_columns: int
    max_absolute_error: Any
    """Over the floating columns, passing cells included."""
    respelled_cells: int
    empty_rows: dict[str, int] | UnsetType = UNSET
    """By side, the rows of a CSV file that were skipped as empty. Given if there are any."""
    null_rows: dict[str, int] | UnsetType = UNSET
    """By side, the empty rows that were kept since other rows follow them. Given if there are any."""
    ignored_parts: dict[str, int] | UnsetType = UNSET
    """By side, the files of a partitioned folder that `ignore_files` lists. Given if there are any."""
    suggested_rename: dict[str, str] | UnsetType = UNSET
    finding_groups: list[FindingGroup] | UnsetType = UNSET
    """By code. Given if the report does not list every finding."""
    unused_rules: list[UnusedRule] | UnsetType = UNSET


class Secrets(msgspec.Struct, frozen=True):
    """Finds the text in a column that holds JSON of which the rules ignore a part."""

    names: Names
    column: str
    stored_name: str
    """The column's name in `actual`, before `rename`."""

    def showable(self, text: str, leaf: str) -> str:
        text = self.names.showable(leaf, text)
        return str(self.names.showable(self.stored_name + leaf.removeprefix(self.column), text))


def shown(cell: Cells, leaf: str, secrets: Secrets | None, start: int = 0) -> Any:
    """An array of one cell as a JSON value. Long text is given from `start` on, and says what is cut."""
    kind = cell.type
    if cell.null_count:
        return None
    if types.is_struct(kind):
        fields = zip(kind.names, cell.flatten(), strict=True)
        return {name: shown(field, f"{leaf}.{name}", secrets) for name, field in fields}
    if types.is_large_list(kind):
        elements = cell.flatten()
        more = [f"({len(elements) - _ELEMENTS_SHOWN:,} more)"] if len(elements) > _ELEMENTS_SHOWN else []
        first = range(len(elements))[:_ELEMENTS_SHOWN]
        return [shown(elements[at : at + 1], leaf, secrets) for at in first] + more
    if kind in (TEXT, pa.large_binary()):
        text = _text(cell)
        if secrets:
            spelled = text if kind == TEXT else cell[0].as_py().decode(errors="surrogateescape")
            if (placeholder := secrets.showable(spelled, leaf)) != spelled:
                return placeholder
        left_out = len(text) - start - _TEXT_SHOWN
        before = f"({start:,} characters)..." if start else ""
        after = f"...({left_out:,} more characters)" if left_out > 0 else ""
        return before + text[start : start + _TEXT_SHOWN] + after
    if types.is_floating(kind):
        return spell(float(numbers_of(cell)[0]))
    if types.is_duration(kind):
        return f"{numbers_of(cell)[0]} {kind.unit}"
    if types.is_timestamp(kind) and kind.tz:
        # In UTC, since the machine need not know the zone.
        return shown(cell.view(pa.timestamp(kind.unit)), leaf, None) + "Z"
    return (cell.cast(TEXT) if types.is_temporal(kind) or types.is_decimal(kind) else cell)[0].as_py()


def shown_pair(expected: Cells, actual: Cells, leaf: str, secrets: Secrets | None) -> tuple[Any, Any]:
    """Two cells that differ. Long texts start a little before the place where they part."""
    start = 0
    if expected.type in (TEXT, pa.large_binary()) and not (expected.null_count or actual.null_count):
        letters = zip(_text(expected), _text(actual), strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], letters))
        start = same - 20 if same > _TEXT_SHOWN - 20 else 0
    return shown(expected, leaf, secrets, start), shown(actual, leaf, secrets, start)


def written(value: Any) -> str:
    """What `shown` gave, as a summary writes it."""
    return msgspec.json.Encoder(decimal_format="number").encode(value).decode()


def described(values: dict[str, Any]) -> str:
    """`id=7, city="Oslo"`."""
    return ", ".join(f"{name}={written(value)}" for name, value in values.items())


def _text(cell: Cells) -> str:
    data: bytes = cell.view(pa.large_binary())[0].as_py()
    return data.decode(errors="backslashreplace") if cell.type == TEXT else "0x" + data.hex()
