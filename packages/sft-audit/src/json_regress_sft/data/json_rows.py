"""Turning the JSON text of rows into records.

simdjson copies a list of integers into a buffer without building Python objects, which is most of
the audit's speed on JSON. It only ever accepts: a row about which it has any doubt is decoded to
objects and judged by `to_record`, like a row in memory.
"""

import codecs
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from json_regress import jsontext
from json_regress.jsontext import nonfinite
from json_regress.plugin import Failure, Source
from json_regress_sft.data.others import other_names
from json_regress_sft.data.records import (
    CONVERTERS,
    MAX_ROW_INTERVALS,
    MAX_ROW_TOKENS,
    OTHERS,
    BadRow,
    Record,
    checked_others,
    stand_in_row,
    to_record,
)
from json_regress_sft.data.rows import ARRAYS, IDS, IDS_ALIAS, INTERVALS, NAME, Needs, Rows, missing_column

try:
    import simdjson
except ImportError:  # It has no wheels for the newest Pythons.
    simdjson = None  # type: ignore[assignment]

BYTES_PER_TOKEN = 8
"""How much JSON is read for each token of a batch."""
FAST_PATH_ERRORS = (ValueError, TypeError, AttributeError, RuntimeError, BadRow, Failure)
"""What the fast path raises on text that it does not accept."""
_MAX_SHAPES = 1000
_AFTER_KEY = (b'":', b": ")
_INNER_LIST = re.compile(rb"(?:(?<=[\[,])|(?<=[\[,\s]\s))\[[][\s\d-]")
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class _Shape(NamedTuple):
    """What rows with the same keys have."""

    arrays: list[tuple[str, str]]
    """The key and the column of each."""
    converted: list[str]
    """The rest of the columns that the checks read."""
    others: list[str]
    """Those that they do not read, if these were asked for."""


class RowDecoder:
    def __init__(self, source: Source, needs: Needs, unit: str) -> None:
        """`unit` is what a message calls a row: a line, or a sample."""
        self._source = source
        self._needs = needs
        self._unit = unit
        # Numbers are compared as they are written, even past the digits that a double has.
        self._float_hook = jsontext.parse_number if needs.others else None
        self.parser = simdjson and simdjson.Parser()
        self._shapes: dict[tuple[str, ...], _Shape | None] = {}

    def decode(self, text: bytes, number: Callable[[], int]) -> Record:
        """`number` gives the row's number in the file. It may be slow: only an error calls it."""
        if (record := self.accept(text)) is not None:
            return record
        try:
            return self._decode_checked(text, 1)
        except Failure:
            # Fail again, now with the row's real number in the message.
            self._decode_checked(text, number())
            raise

    def accept(self, text: bytes) -> Record | None:
        """The record, by the fast path, or None if there is any doubt about the row."""
        if self.parser is None:
            return None
        try:
            row: Any = self.parser.parse(text)
            keys = tuple(row.keys())
            shape = self._shapes.get(keys) or self._shape_of(keys)
            if shape is None or _may_nest(text):
                return None
            record: Record = {}
            for key, column in shape.arrays:
                record[column] = row[key].as_buffer(of_type="i")
            for column in shape.converted:
                value = row[column]
                if value is not None:
                    value = value.as_list() if isinstance(value, simdjson.Array) else value
                    record[column] = CONVERTERS[column](column, value)
                elif (column,) in self._needs.groups:
                    return None
            if shape.others:
                members = _MEMBERS.decode(text)
                record[OTHERS] = checked_others(
                    {key: jsontext.parse_strict(bytes(members[key]), self._source) for key in shape.others},
                    self._needs,
                )
        except FAST_PATH_ERRORS:
            return None
        return record

    def _shape_of(self, keys: tuple[str, ...]) -> _Shape | None:
        """Work out which columns rows with these keys have. Most files have only one such shape."""
        if len(set(keys)) < len(keys) or missing_column(self._needs, keys):
            return None
        columns = keys if IDS in keys else [IDS if key == IDS_ALIAS else key for key in keys]
        arrays = [(key, column) for key, column in zip(keys, columns, strict=True) if column in ARRAYS]
        converted = [key for key in keys if key in CONVERTERS and key not in ARRAYS]
        shape = _Shape(
            arrays, converted, other_names(keys, self._needs.ignored) if self._needs.others else []
        )
        if len(self._shapes) < _MAX_SHAPES:
            self._shapes[keys] = shape
        return shape

    def _decode_checked(self, text: bytes, number: int) -> Record:
        """The record, by the slow path, which makes every check and says what is wrong."""
        # Joining files leaves byte-order marks at the starts of lines, which simdjson passes over too.
        text = text.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
        check_row(text, self._source, number)
        try:
            return to_record(jsontext.decode_data(text, self._float_hook), self._needs)
        except BadRow as error:
            message = f"{self._unit} {number}: {error}"
            raise self._source.failure("invalid_input", message, **{self._unit: number}) from None


def check_row(text: bytes, source: Source, number: int) -> None:
    """Refuse a row's text, which is on line `number`, for any fault as JSON. NaN and infinity are none."""
    text = nonfinite.with_stand_ins(text)
    jsontext.check_line(text, source, number)
    jsontext.check_limits(text, source, number)
    jsontext.check_unique_keys(text, source, number)


def as_written(rows: list[msgspec.Raw], text: bytes) -> list[msgspec.Raw]:
    """Rows that were cut from `text`, with NaN and infinity in place of any stand-ins that it has."""
    if not nonfinite.has_stand_in(text):
        return rows
    return [msgspec.Raw(nonfinite.with_words(bytes(row))) for row in rows]


def _may_nest(text: bytes) -> bool:
    """Whether the row may hold a list of integers inside a list, which simdjson would flatten."""
    at = 0
    while (at := text.find(b"[", at + 1)) > 0:
        if text[at - 2 : at] not in _AFTER_KEY and _INNER_LIST.match(text, at):
            return True
    return False


def oversized_row(text: bytes) -> Rows | None:
    """A stand-in for a row that is past every limit, found by counting and without building its values.

    Half a megabyte of gzip can hold a row that would take gigabytes to decode. The result is None
    for any other row, and for text that is not a row at all, which the decoder will refuse.
    """
    # Each value takes at least a digit and a comma.
    if len(text) <= 2 * MAX_ROW_TOKENS:
        return None
    try:
        columns = _MEMBERS.decode(nonfinite.with_stand_ins(text))
        name_text = nonfinite.with_words(bytes(columns.get(NAME, b"null")))
        name = msgspec.json.decode(name_text, type=str | int | None)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    arrays = (*ARRAYS, IDS_ALIAS) if IDS not in columns else ARRAYS
    tokens = max((_count(b",", columns[key]) + 1 for key in arrays if key in columns), default=0)
    too_many = any(_count(b"{", columns[key]) > MAX_ROW_INTERVALS for key in INTERVALS if key in columns)
    if tokens <= MAX_ROW_TOKENS and not too_many:
        return None
    return stand_in_row(tokens, too_many, None if name is None else str(name))


def _count(mark: bytes, value: msgspec.Raw) -> int:
    """How often a byte occurs in a value's text, which is not copied whole."""
    text = memoryview(value)
    return sum(bytes(text[at : at + (1 << 20)]).count(mark) for at in range(0, len(text), 1 << 20))
