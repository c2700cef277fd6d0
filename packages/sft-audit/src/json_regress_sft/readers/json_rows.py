"""Turning the JSON text of rows into records.

simdjson copies a list of integers into a buffer without building Python objects, which is most of
the audit's speed on JSON. It only ever accepts: a row about which it has any doubt is decoded to
objects and judged by `to_record`, like a row in memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from json_regress import jsontext
from json_regress.plugin import Failure, Source
from json_regress_sft.readers.records import CONVERTERS, BadRow, Record, to_record
from json_regress_sft.rows import ARRAYS, IDS, IDS_ALIAS, Needs, lacking
from json_regress_sft.runs import offsets_of

try:
    import simdjson
except ImportError:  # It has no wheels for the newest Pythons.
    simdjson = None  # type: ignore[assignment]

BYTES_PER_TOKEN = 12
"""About how much JSON one token takes, with its label and its mask."""
_MAX_SHAPES = 1000
_Shape = tuple[list[tuple[str, str]], list[str]]
"""The (key, column) of each array that a row has, and its other columns."""


def _byte_set(members: bytes) -> Any:
    return np.isin(np.arange(256), list(members))


_SPACE = _byte_set(b" \t\r\n")
_BEFORE_ITEM = _byte_set(b"[, \t\r\n")
_STARTS_INTEGERS = _byte_set(b"[]-0123456789 \t\r\n")


class RowDecoder:
    def __init__(self, source: Source, needs: Needs, unit: str) -> None:
        """`unit` is what a message calls a row: a line, or a sample."""
        self._source = source
        self._needs = needs
        self._unit = unit
        self._parser = simdjson and simdjson.Parser()
        self._shapes: dict[tuple[str, ...], _Shape | None] = {}

    def decode(self, texts: Sequence[bytes], number_of: Callable[[int], int]) -> list[Record]:
        """`number_of` gives a row's number in the file. It may be slow: only an error calls it."""
        with jsontext.paused_gc():
            records: list[Any] = list(map(self._accept, texts)) if simdjson else [None] * len(texts)
            doubted = {index for index, record in enumerate(records) if record is None}
            for index in sorted(doubted.union(_may_nest(texts))):
                try:
                    records[index] = self._judge(texts[index], 1)
                except Failure:
                    self._judge(texts[index], number_of(index))
                    raise
        return records

    def _accept(self, text: bytes) -> Record | None:
        try:
            row: Any = self._parser.parse(text)
            keys = tuple(row.keys())
            shape = self._shapes.get(keys) or self._learn(keys)
            if shape is None:
                return None
            record = {column: bytes(row[key].as_buffer(of_type="i")) for key, column in shape[0]}
            for column in shape[1]:
                value = row[column]
                if value is not None:
                    value = value.as_list() if isinstance(value, simdjson.Array) else value
                    record[column] = CONVERTERS[column](column, value)
                elif (column,) in self._needs:
                    return None
        except (ValueError, TypeError, AttributeError, RuntimeError, BadRow):
            return None
        return record

    def _learn(self, keys: tuple[str, ...]) -> _Shape | None:
        if len(set(keys)) < len(keys) or lacking(self._needs, keys):
            return None
        arrays = [(key, key) for key in keys if key in ARRAYS] + [(IDS_ALIAS, IDS)] * (IDS not in keys)
        shape = arrays, [key for key in keys if key in CONVERTERS and key not in ARRAYS]
        if len(self._shapes) < _MAX_SHAPES:
            self._shapes[keys] = shape
        return shape

    def _judge(self, text: bytes, number: int) -> Record:
        text = text.rstrip(b"\r\n")
        jsontext.check_json(text, self._source, number)
        jsontext.check_unique_keys(text, self._source, number)
        try:
            return to_record(msgspec.json.decode(text), self._needs)
        except BadRow as error:
            message = f"{self._unit} {number}: {error}"
            raise self._source.failure("invalid_input", message, **{self._unit: number}) from None


def _may_nest(texts: Sequence[bytes]) -> list[int]:
    """The rows that may hold a list of integers inside a list, which simdjson would flatten."""
    data = np.frombuffer(b"".join(texts), np.uint8)
    at = np.flatnonzero(data == ord("["))
    before, earlier, after = (data.take(at + step, mode="clip") for step in (-1, -2, 1))
    after_word = _SPACE[before] & ~_BEFORE_ITEM[earlier]
    at = at[_BEFORE_ITEM[before] & ~after_word & _STARTS_INTEGERS[after]]
    if not len(at):
        return []
    offsets = offsets_of(np.fromiter(map(len, texts), np.int64, len(texts)))
    rows: list[int] = np.unique(offsets.searchsorted(at, "right") - 1).tolist()
    return rows
