"""Reads rows as Python objects, for the layouts whose rows `raw` has yet to turn into tokens."""

import codecs
import contextlib
import functools
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from json_regress import inputs, jsontext
from json_regress.executor import batched
from json_regress.jsontext.nonfinite import with_stand_ins
from json_regress.plugin import Failure, Source
from json_regress_sft.data import json_lines
from json_regress_sft.data.json_rows import as_written, check_row
from json_regress_sft.data.layouts import Layout, layout_of, may_have_layout
from json_regress_sft.data.rows import IDS
from json_regress_sft.suffixes import ARRAY_FILES

MAX_ROW_BYTES = 32 << 20
"""Tokenizing takes about fifty times a text's size in memory."""
_MAX_PEEK_BYTES = 1 << 20
_MAX_PEEK_ROWS = 10
_USUAL_ROW_BYTES = 2048
_MAX_BATCH_ROWS = 4096


class Objects(NamedTuple):
    """Consecutive rows of one shard."""

    rows: Sequence[Any]
    lines: Sequence[int]
    """Which of the batch's lines, from 0, hold the rows."""
    line_count: int
    place: Callable[[int], str]
    """Where a line of the batch is, for an error. It may be slow."""

    @staticmethod
    def numbered(rows: Sequence[Any], done: int, prefix: str = "") -> "Objects":
        """Rows that have no lines of their own, and follow `done` others."""
        return Objects(rows, range(len(rows)), len(rows), lambda line: f"{prefix}row {done + line + 1}")


@dataclass(frozen=True)
class ObjectPiece:
    """What one worker reads."""

    shard: int
    size: int
    """About how many bytes of JSON it is."""
    read: Callable[[int], Iterator[Objects]]
    """Reads it in batches of about the given number of bytes."""


class Shard(NamedTuple):
    """A file, of which the first row has been read."""

    format: str
    first_rows: Sequence[Any]
    """That row, if there is one."""
    pieces: Callable[[int, int], list[ObjectPiece]]
    """Cuts it into pieces, given its number and their size in bytes."""

    @property
    def layout(self) -> Layout | None:
        return layout_of(self.first_rows[0]) if self.first_rows else None

    @property
    def is_empty(self) -> bool:
        return not self.first_rows


def open_shard(file: inputs.Snapshot) -> Shard:
    """JSON Lines, or a JSON array. A first line that cannot be read is left for a reader to word."""
    first_rows: list[Any] = [None]
    line = b""
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError, Failure):
        with inputs.open_text(file.source) as text:
            lines = iter(functools.partial(text.readline, _MAX_PEEK_BYTES), b"")
            line = next((line for line in lines if not line.isspace()), b"").lstrip()
            # A row of tokens may be huge, and is not worth reading twice.
            if line.startswith(b"{") and not line.endswith(b"\n") and f'"{IDS}"'.encode() not in line:
                line += text.readline(MAX_ROW_BYTES)
        # A carriage return alone ends a line too.
        line = line.partition(b"\r")[0]
        if not line:
            first_rows = []
        elif may_have_layout(msgspec.json.decode(with_stand_ins(line), type=dict[str, msgspec.Raw])):
            first_rows = [jsontext.decode_data(line)]
    if line.startswith(b"[") and file.source.has_suffix(*ARRAY_FILES):
        rows = _array_rows(file)
        # If the first row is malformed, a later one shows the layout, and the first gets a finding.
        leading = [jsontext.decode_data(bytes(row)) for row in rows[:_MAX_PEEK_ROWS]]
        first_rows = [row for row in leading if layout_of(row)][:1] or leading[:1]
        return Shard("json", first_rows, functools.partial(_array_pieces, rows, file.source))
    return Shard("jsonl", first_rows, functools.partial(_line_pieces, file))


def _line_pieces(file: inputs.Snapshot, shard: int, piece_bytes: int) -> list[ObjectPiece]:
    read = functools.partial(_read_lines, file)
    parts = json_lines.parts(file, piece_bytes)
    return [ObjectPiece(shard, size, functools.partial(read, part)) for part, size in parts]


def _read_lines(
    file: inputs.Snapshot, within: inputs.ByteRange | None, batch_bytes: int
) -> Iterator[Objects]:
    source = file.source

    def number(done: int, line: int) -> int:
        return inputs.lines_before(source, within) + done + line + 1

    def place(done: int, line: int) -> str:
        return f"{source.name}: line {number(done, line)}"

    done = 0
    with file, inputs.open_text(source) as text:
        try:
            for block in inputs.line_blocks(text, batch_bytes, MAX_ROW_BYTES, within):
                # Joining files leaves byte-order marks at the starts of lines.
                lines = [line.removeprefix(codecs.BOM_UTF8) for line in io.BytesIO(block)]
                kept = [index for index, line in enumerate(lines) if line.strip()]
                rows = [_decode(lines[at], source, functools.partial(number, done, at)) for at in kept]
                yield Objects(rows, kept, len(lines), functools.partial(place, done))
                done += len(lines)
        except inputs.LineTooLong as error:
            raise error.failure(source, number(done, 0)) from None


def _decode(line: bytes, source: Source, number: Callable[[], int]) -> Any:
    try:
        row = jsontext.decode_data(line)
        # Written out again, a row that repeats a key has lost that member's colon.
        if msgspec.json.encode(row).count(b":") == line.count(b":") and b"\\u003" not in line:
            return row
        jsontext.check_unique_keys(with_stand_ins(line), source)
        return row
    except (msgspec.DecodeError, UnicodeError, RecursionError, Failure) as error:
        at = number()
        check_row(line.rstrip(b"\r\n"), source, at)
        raise source.failure("invalid_json", f"line {at}: {error}", line=at) from None


def _array_rows(file: inputs.Snapshot) -> list[msgspec.Raw]:
    """The text of each row of a file that is one JSON array."""
    source = file.source
    with file:
        text = jsontext.read_data(source)
    jsontext.check_json(text, source)
    jsontext.check_unique_keys(text, source)
    return as_written(msgspec.json.decode(text, type=list[msgspec.Raw]), text)


def _array_pieces(rows: list[msgspec.Raw], source: Source, shard: int, piece_bytes: int) -> list[ObjectPiece]:
    """Each piece takes its rows' text along to its worker."""
    pieces, done = [], 0
    for part in batched(rows, piece_bytes, len):
        read = functools.partial(_read_array, part, done, f"{source.name}: ")
        pieces.append(ObjectPiece(shard, sum(map(len, part)), read))
        done += len(part)
    return pieces


def _read_array(rows: list[msgspec.Raw], done: int, prefix: str, batch_bytes: int) -> Iterator[Objects]:
    for texts in batched(rows, batch_bytes, len):
        yield Objects.numbered([jsontext.decode_data(bytes(text)) for text in texts], done, prefix)
        done += len(texts)


def batch_rows(batch_bytes: int, row_bytes: int = _USUAL_ROW_BYTES) -> int:
    return min(max(batch_bytes // max(row_bytes, 1), 1), _MAX_BATCH_ROWS)


def read_in_memory(rows: Iterable[Any], batch_bytes: int) -> Iterator[Objects]:
    done = 0
    for batch in batched(rows, batch_rows(batch_bytes), lambda _: 1):
        yield Objects.numbered(batch, done)
        done += len(batch)


class Peeked:
    """Rows whose first was read to learn their layout. It is kept, since some can be read only once."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows = rows
        started = iter(rows)
        first = list(itertools.islice(started, 1))
        self.layout = layout_of(first[0]) if first else None
        self._started: Iterator[Any] | None = itertools.chain(first, started)

    def __iter__(self) -> Iterator[Any]:
        started, self._started = self._started, None
        return iter(self._rows) if started is None else started
