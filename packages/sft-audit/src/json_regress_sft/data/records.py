"""Rows that come one at a time, from JSON or from memory, gathered into columns.

{"input_ids": [7, 8]}, {"input_ids": [9]}    the rows
{"input_ids": 16 bytes}, {"input_ids": 8}    to_record checks each row, and packs its arrays
values [7, 8, 9], offsets [0, 2, 3]          RowsBuilder appends them to their columns
"""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from json_regress.executor import batched
from json_regress.plugin import Failure
from json_regress_sft.contract import IGNORE, LIMITS
from json_regress_sft.data.others import other_names, other_texts
from json_regress_sft.data.rows import (
    ARRAYS,
    BASELINE,
    IDS,
    IDS_ALIAS,
    INTERVALS,
    LABELS,
    LOSS_MASK,
    LOSS_MASKS,
    MASK,
    NAME,
    NO_INTERVALS,
    Intervals,
    Needs,
    Ragged,
    Rows,
    missing_column,
)
from json_regress_sft.runs import NO_INTS, Ints, offsets_of

Record = dict[str, Any]
"""The columns that a row has, checked. An array is a buffer of its int64 values."""
OTHERS = "others"
"""The key under which a record has the columns that no check reads, if they were asked for."""
_Int64 = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
MAX_ROW_TOKENS = LIMITS["default"].sample_tokens
MAX_ROW_INTERVALS = LIMITS["default"].sample_intervals
"""No choice of limits lets a row have more than these, so a reader need not build one that has."""
_PACKED = frozenset((*ARRAYS, BASELINE))
_ROW_COST = 16
"""What a row weighs beside its tokens, so that a batch of empty rows is bounded too."""


class BadRow(Exception):
    """What is wrong with a row. The reader that catches it knows which row that is."""


class _Span(msgspec.Struct, gc=False):
    start: _Int64
    end: _Int64
    name: str = msgspec.field(name=INTERVALS["spans"])


class _Segment(msgspec.Struct, gc=False):
    start: _Int64
    end: _Int64
    name: str = msgspec.field(name=INTERVALS["segments"])


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def shown(value: object) -> str:
    """The value as an error message quotes it."""
    if value is None or isinstance(value, bool):
        return msgspec.json.encode(value).decode()
    return f"{value!r:.40}"


def _packed_array(values: Any) -> bytes | None:
    """The int64 bytes of a numpy array or a CPU tensor of signed integers, which need no look at each."""
    if str(getattr(values, "dtype", "")).startswith("torch.int") and values.is_cpu:
        values = values.numpy()
    # A subclass may hide values, as a masked array does.
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind == "i":
        return values.astype(np.int64, copy=False).tobytes()
    return None


def _integers(column: str, values: Any) -> bytes:
    if hasattr(values, "tolist"):
        if (packed := _packed_array(values)) is not None:
            return packed
        values = values.tolist()
    if not isinstance(values, list | tuple):
        raise BadRow(f"{column} must be a list of integers, not {shown(values)}")
    if column == LOSS_MASK and float in map(type, values):
        # Trainers multiply the loss by this mask, and so often save it as 0.0 and 1.0.
        values = [int(value) if type(value) is float and value in (0, 1) else value for value in values]
    allowed: set[type] = {int}
    if column in LOSS_MASKS or (column == MASK and all(type(value) is bool for value in values)):
        allowed.add(bool)
    if allowed.issuperset(map(type, values)) or all(map(_is_integer, values)):
        try:
            return array("q", values).tobytes()
        except OverflowError:
            pass
    index = next(
        index
        for index, value in enumerate(values)
        if not ((type(value) in allowed or _is_integer(value)) and -(1 << 63) <= value < 1 << 63)
    )
    raise BadRow(f"{column}[{index}] is {shown(values[index])}, not an integer that fits int64")


def _baseline(column: str, value: Any) -> bytes:
    if not (_is_integer(value) and -(1 << 63) <= value < 1 << 63):
        raise BadRow(f"{column} is {shown(value)}, not an integer that fits int64")
    return array("q", [value]).tobytes()


def _name(column: str, value: object) -> str:
    if not (isinstance(value, str) or _is_integer(value)):
        raise BadRow(f"{column} must be text or an integer, not {shown(value)}")
    return str(value)


def _intervals(column: str, value: object) -> list[_Span] | list[_Segment]:
    try:
        if column == "spans":
            return msgspec.convert(value, list[_Span])
        return msgspec.convert(value, list[_Segment])
    except msgspec.ValidationError as error:
        raise BadRow(f"{column}: {error}") from None


CONVERTERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(ARRAYS, _integers),
    **dict.fromkeys(INTERVALS, _intervals),
    BASELINE: _baseline,
    NAME: _name,
}


def to_record(row: object, needs: Needs) -> Record:
    """Check one row. A null column is an absent one, as it is when Arrow tables are joined."""
    if not isinstance(row, Mapping):
        raise BadRow(f"a row must be an object with {IDS}, not {shown(row)}")
    given = {column: value for column, value in row.items() if value is not None}
    if cause := missing_column(needs, list(given)):
        raise BadRow(cause)
    if needs.others and needs.ignored.selects(NAME):
        # An error about its value would show it.
        given.pop(NAME, None)
    elif needs.ignored and NAME in given:
        given[NAME] = needs.ignored.redacted(given[NAME], NAME)
    record = {name: CONVERTERS[name](name, value) for name, value in given.items() if name in CONVERTERS}
    if IDS not in record:
        record[IDS] = _integers(IDS_ALIAS, given[IDS_ALIAS])
    if needs.others and (names := other_names(given, needs.ignored)):
        record[OTHERS] = checked_others({name: given[name] for name in names}, needs)
    return record


def checked_others(columns: Mapping[str, Any], needs: Needs) -> dict[str, bytes]:
    try:
        return other_texts(columns, needs.ignored)
    except ValueError as error:
        raise BadRow(f"one of the columns {', '.join(map(shown, columns))}: {error}") from None


class Column(NamedTuple):
    """One array of several rows: its values end to end, and how many each row has."""

    values: Ints
    lengths: list[int]


class _Array:
    """One column of integers, while its rows are gathered."""

    def __init__(self) -> None:
        self._lengths: list[int] = []
        """For each row so far, with -1 for one that lacks the column."""
        self._parts: list[Ints] = []
        self._latest = bytearray()
        """The values after the parts, which came a row at a time."""

    def add(self, row: int, values: bytes) -> None:
        if len(self._lengths) < row:
            self._skip_to(row)
        before = len(self._latest)
        self._latest += values
        self._lengths.append((len(self._latest) - before) // 8)

    def add_many(self, first_row: int, column: Column) -> None:
        self._skip_to(first_row)
        self._close_part()
        self._parts.append(column.values)
        self._lengths += column.lengths

    def build(self, row_count: int) -> Ragged:
        self._skip_to(row_count)
        self._close_part()
        values = self._parts[0] if len(self._parts) == 1 else np.concatenate(self._parts or [NO_INTS])
        values.flags.writeable = False
        lengths = np.array(self._lengths, np.int64)
        return Ragged(values, offsets_of(np.maximum(lengths, 0)), lengths >= 0)

    def _skip_to(self, row: int) -> None:
        self._lengths += [-1] * (row - len(self._lengths))

    def _close_part(self) -> None:
        if self._latest:
            self._parts.append(np.frombuffer(self._latest, np.int64))
            self._latest = bytearray()


class RowsBuilder:
    """Gathers records into columns. An array is appended as it comes, while it is still in the cache."""

    def __init__(self) -> None:
        self.count = 0
        self._arrays: dict[str, _Array] = defaultdict(_Array, {IDS: _Array()})
        self._entries: dict[str, dict[int, Any]] = defaultdict(dict)
        """The values of the other columns, by row."""

    def add(self, record: Record) -> None:
        for name, value in record.items():
            if name in _PACKED:
                self._arrays[name].add(self.count, value)
            else:
                self._entries[name][self.count] = value
        self.count += 1

    def add_many(self, count: int, columns: Mapping[str, Column]) -> None:
        """Add `count` rows that have only these arrays."""
        for name, column in columns.items():
            self._arrays[name].add_many(self.count, column)
        self.count += count

    def build(self, blank_lines: Sequence[int] = ()) -> Rows:
        """`blank_lines` are the indices, among all the lines that were read, of those that hold no row."""
        seen = self._entries
        given = (name for name in (*ARRAYS, BASELINE) if name in self._arrays)
        arrays = {name: self._arrays[name].build(self.count) for name in given}
        spans, segments = (_flat(self._column(name)) if name in seen else NO_INTERVALS for name in INTERVALS)
        names = self._column(NAME) if NAME in seen else None
        others = [own or {} for own in self._column(OTHERS)] if OTHERS in seen else ()
        line_count = self.count + len(blank_lines)
        lines = np.delete(np.arange(line_count), blank_lines) if blank_lines else None
        return Rows(arrays, spans, segments, names, line_count, lines, others=others)

    def _column(self, name: str) -> list[Any]:
        return list(map(self._entries[name].get, range(self.count)))


def gather(records: Iterable[Record]) -> Rows:
    builder = RowsBuilder()
    for record in records:
        builder.add(record)
    return builder.build()


def _flat(lists: list[Any]) -> Intervals:
    items = [item for row in lists if row for item in row]
    tags: dict[str, int] = {}
    return Intervals(
        np.repeat(np.arange(len(lists)), [len(row or ()) for row in lists]),
        np.array([item.start for item in items], np.int64),
        np.array([item.end for item in items], np.int64),
        np.array([tags.setdefault(item.name, len(tags)) for item in items], np.int64),
        list(tags),
    )


def stand_in_row(tokens: int, too_many_intervals: bool = False, name: str | None = None) -> Rows:
    """What takes the place of a row that is too large to build: as long, with no labels, in no memory.

    The checks then report RESOURCE_LIMIT for it, as they do for any row past the limits.
    """

    def repeated(value: int) -> Ragged:
        values: Any = np.broadcast_to(np.int8(value), tokens)
        return Ragged(values, np.array([0, tokens]), np.ones(1, bool))

    spans = NO_INTERVALS
    if too_many_intervals:
        zeros = np.zeros(MAX_ROW_INTERVALS + 1, np.int64)
        spans = Intervals(zeros, zeros, zeros, zeros, ["text"])
    names: list[str | None] | None = None if name is None else [name]
    return Rows({IDS: repeated(0), LABELS: repeated(IGNORE)}, spans, NO_INTERVALS, names, 1)


def read_objects(rows: Iterable[object], needs: Needs, what: str, batch_tokens: int) -> Iterator[Rows]:
    """Read rows that are in memory. `what` is what a message calls one of them."""

    def checked(number: int, row: object) -> Record:
        try:
            return to_record(row, needs)
        except BadRow as error:
            raise Failure("invalid_input", f"{what} {number}: {error}", {"row": number}) from None

    def weight(record: Record) -> int:
        return (len(record[IDS]) + sum(map(len, record.get(OTHERS, {}).values()))) // 8 + _ROW_COST

    records = itertools.starmap(checked, enumerate(rows, 1))
    for batch in batched(records, batch_tokens, weight):
        yield gather(batch)
