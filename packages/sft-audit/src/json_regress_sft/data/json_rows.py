"""Turning the JSON text of rows into records.

simdjson copies a list of integers into a buffer without building Python objects, which is most of
the audit's speed on JSON. It only ever accepts: a row about which it has any doubt is decoded to
objects and judged by `to_record`, like a row in memory.
"""

import codecs
import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from json_regress import jsontext
from json_regress.plugin import Failure, Source
from json_regress_sft.data.records import CONVERTERS, BadRow, Record, to_record
from json_regress_sft.data.rows import ARRAYS, IDS, IDS_ALIAS, Needs, lacking

try:
    import simdjson
except ImportError:  # It has no wheels for the newest Pythons.
    simdjson = None  # type: ignore[assignment]

BYTES_PER_TOKEN = 3
"""How much JSON is read for each token of a batch. Tokens take more, so these batches stay in cache."""
_MAX_SHAPES = 1000
_Shape = tuple[list[tuple[str, str]], list[str]]
"""The (key, column) of each array that a row has, and its other columns."""
_AFTER_KEY = (b'":', b": ")
_INNER_LIST = re.compile(rb"(?:(?<=[\[,])|(?<=[\[,\s]\s))\[[][\s\d-]")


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
            for index in [index for index, record in enumerate(records) if record is None]:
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
            if shape is None or _may_nest(text):
                return None
            record: Record = {}
            for key, column in shape[0]:
                record[column] = bytes(row[key].as_buffer(of_type="i"))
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
        # Joining files leaves byte-order marks at the starts of lines, which simdjson passes over too.
        text = text.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
        jsontext.check_line(text, self._source, number)
        jsontext.check_limits(text, self._source, number)
        jsontext.check_unique_keys(text, self._source, number)
        try:
            return to_record(msgspec.json.decode(text), self._needs)
        except BadRow as error:
            message = f"{self._unit} {number}: {error}"
            raise self._source.failure("invalid_input", message, **{self._unit: number}) from None


def _may_nest(text: bytes) -> bool:
    """Whether the row may hold a list of integers inside a list, which simdjson would flatten."""
    at = 0
    while (at := text.find(b"[", at + 1)) > 0:
        if text[at - 2 : at] not in _AFTER_KEY and _INNER_LIST.match(text, at):
            return True
    return False
