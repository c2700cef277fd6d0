"""Reading CSV and TSV files into tables, two at a time where both sides are such files.

Two files that are compared are mostly the same. So they are cut into blocks of equally many lines, and
what is the same in both is parsed and kept once:

    expected   | lines 2-9000 | lines 9001-18000  |
    actual     | the same     | one price differs |     only the second block's prices are kept twice

The two tables then share those cells, which `same_cells` sees without reading them.
"""

import collections
import contextlib
import io
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from json_regress.executor import batched, keep_scratch_memory
from json_regress.inputs import open_text
from json_regress.plugin import Source
from json_regress_table.formats import csv_text
from json_regress_table.model.arrays import TEXT, Cells, from_numpy, joined
from json_regress_table.model.table import Held, Ignores, Spool, Table, columns_of
from json_regress_table.rules import TableRules

_HEADER_BYTES = 1 << 18
_BLOCK_BYTES = 2 << 20
# Each piece of a column takes some time however small it is, so a wide file has larger blocks. Several of
# those then make one chunk, until a column has about `_PIECE_BYTES` there. Writing a table again holds
# a piece of every column at once, so a chunk has a limit too.
_COLUMNS_PER_BLOCK = 256
_MAX_BLOCK_BYTES = 16 << 20
_PIECE_BYTES = 640 << 10
_MAX_CHUNK_BYTES = 256 << 20
_MAX_ROW_BYTES = 256 << 20


class _Block(NamedTuple):
    """Some lines, and what parsing them gave if they are taken to start a row."""

    text: bytes
    lines: int = 0
    chunk: Held | None = None
    """None if they end inside a quoted cell, or are not UTF-8."""
    ragged: Sequence[Any] = ()
    cells: Any = None
    """Its columns by name, with which the other file's block is compared."""
    unnamed_column: int | None = None
    """The first column past the header's last name that is not empty."""
    skipped_rows: int = 0
    """The rows of empty cells that `chunk` leaves out. Under `trailing`, those are the ones at its end."""
    null_rows: int = 0
    """The rows of empty cells that `chunk` has."""
    hiding_column: str | None = None
    """If any column is ignored, one in which stray quotation marks may have made one cell of several rows."""


class _Pieces(msgspec.Struct, frozen=True):
    """Fetches one column of consecutive blocks. Two are equal if they share all their cells."""

    fetchers: tuple[Callable[[], Iterable[Cells]], ...]

    def __call__(self) -> Iterator[Cells]:
        # Cells are kept with offsets of half the size, which for short ones saves a third of the room.
        pieces = (cells for fetch in self.fetchers for cells in fetch())
        for group in batched(pieces, 2 * _PIECE_BYTES, lambda cells: cells.get_total_buffer_size()):
            yield joined(group, pa.string()).cast(TEXT)


class _Lines:
    """A stream that is read in blocks of whole lines."""

    def __init__(self, source: Source, text: BinaryIO) -> None:
        self._source, self._text = source, text
        self._unread = io.BytesIO()

    def unread(self, data: bytes) -> None:
        self._unread = io.BytesIO(data + self._unread.read())

    def block(self, size: int) -> bytes:
        return self._to_end_of_row(self._read(size))

    def block_like(self, other: bytes) -> bytes:
        """As many lines as `other` has, unless they are far longer. It is `other` itself if it is equal."""
        data = self._read(len(other))
        if data == other and other.endswith(b"\n"):
            return other
        # `data` usually has only a few lines too many or too few. So the cut is sought in its last eighth,
        # or in as much again after it.
        surplus, near = csv_text.line_ends(data) - csv_text.line_ends(other), len(other) // 8
        start = max(len(data) - near, 0) if surplus >= 0 else len(data)
        tail = data[start:] if surplus >= 0 else self._read(near)
        ends = np.flatnonzero(np.frombuffer(tail, np.uint8) == ord("\n"))
        cut = int(ends[-surplus - 1]) + 1 if -len(ends) <= surplus < len(ends) else len(tail)
        self.unread(tail[cut:])
        return self._to_end_of_row(b"".join([memoryview(data)[:start], tail[:cut]]))

    def _read(self, size: int) -> bytes:
        data = self._unread.read(size)
        return data + self._text.read(size - len(data))

    def _line(self) -> bytes:
        line = self._unread.readline()
        if not line.endswith(b"\n"):
            line += self._text.readline(_MAX_ROW_BYTES)
        if len(line) >= _MAX_ROW_BYTES:
            raise self._source.failure("invalid_input", "there is no line feed in 256 MiB of it")
        return line

    def _to_end_of_row(self, data: bytes) -> bytes:
        """Add lines up to an even count of quotation marks, if one is near: a row most likely ends there."""
        lines = [data if data.endswith(b"\n") else data + self._line()]
        quotes = lines[0].count(b'"') if b'"' in lines[0] else 0
        while quotes % 2 and len(lines) < 1000 and (line := self._line()):
            lines.append(line)
            quotes += line.count(b'"')
        return b"".join(lines)


class _File:
    """One file while it is read. Any thread may `parse` a block, and they are then added in order."""

    def __init__(
        self, source: Source, text: BinaryIO, rules: TableRules, ignores: Ignores, spool: Spool
    ) -> None:
        self.lines = _Lines(source, text)
        start = self.lines.block(_HEADER_BYTES)
        self._header = csv_text.read_header(source, start, rules.delimiter)
        self.lines.unread(start[self._header.size :])
        names = self._header.names[: self._header.width]
        if rules.ignores_values and len(set(names)) < len(names) and not any(map(ignores, names)):
            # The name is not shown: if the header is lost, it may be an ignored value.
            again = next(at for at, name in enumerate(names) if names.index(name) < at)
            cause = f"the name of column {names.index(names[again]) + 1} is repeated, in column {again + 1}"
            raise source.failure("invalid_input", cause, line=self._header.line)
        typed = columns_of(source, [pa.field(name, TEXT) for name in names], ignores)
        self._columns = {name: msgspec.structs.replace(each, is_untyped=True) for name, each in typed.items()}
        self._source, self._spool = source, spool
        self.block_bytes = min(_BLOCK_BYTES * math.ceil(len(typed) / _COLUMNS_PER_BLOCK), _MAX_BLOCK_BYTES)
        self._skip_empty_rows = rules.skip_empty_rows
        self._skipped_rows = self._null_rows = 0
        self._chunks: list[Held] = []
        self._lines_added = self._header.line
        self._open: list[bytes] = []
        """The blocks from the start of one that ended inside a quoted cell."""

    def parses_like(self, other: "_File") -> bool:
        is_same_header = self._header._replace(line=0, size=0) == other._header._replace(line=0, size=0)
        return is_same_header and self._columns == other._columns

    def parse(self, text: bytes, beside: _Block | None = None) -> _Block:
        """A column that is equal to the one `beside` it, in the other file, is not kept again."""
        if not text or not _is_utf8(text):
            return _Block(text)
        table, ragged = csv_text.parse(text, self._header)
        if table is None:
            return _Block(text)
        table, skipped, nulls = self._without_skipped_rows(table)
        kept = {name: at for at, (name, column) in enumerate(self._columns.items()) if not column.is_ignored}
        cells = {name: joined(table.column(at).chunks, pa.string()) for name, at in kept.items()}
        unnamed = range(len(self._columns), table.num_columns)
        stray = next((at + 1 for at in unnamed if table.column(at).null_count < len(table)), None)
        chunk = Held(len(table), {})
        for name, column in cells.items():
            if beside and beside.chunk and name in beside.cells and column.equals(beside.cells[name]):
                chunk.cells[name] = beside.chunk.cells[name]
            else:
                chunk.cells[name] = self._spool.put(column)
        # Such a cell would hide compared cells if its own column is ignored, and else show ignored ones.
        at_risk = enumerate(self._columns) if len(kept) < len(self._columns) and b'"' in text else ()
        hiding = next((name for at, name in at_risk if csv_text.may_hold_rows(table, at, self._header)), None)
        return _Block(text, csv_text.line_ends(text), chunk, ragged, cells, stray, skipped, nulls, hiding)

    def _without_skipped_rows(self, table: Any) -> tuple[Any, int, int]:
        """The rest of a block's rows; how many were skipped; and how many of the rest are empty.

        `,,` is how pandas writes a row of nulls, and how a spreadsheet saves the unused rows below a table.
        Only at the end of a file can it be either, so by default it is skipped only there. A table of one
        column has no delimiters to leave behind, and its empty lines are null cells.
        """
        if self._skip_empty_rows == "trailing" and table.num_columns == 1:
            return table, 0, 0
        is_empty = csv_text.empty_rows(table) if self._skip_empty_rows else None
        if is_empty is None:
            return table, 0, 0
        if self._skip_empty_rows == "trailing":
            filled = np.flatnonzero(~is_empty)
            rest = table.slice(0, filled[-1] + 1 if len(filled) else 0)
        else:
            rest = table.filter(from_numpy(~is_empty))
        skipped = len(table) - len(rest)
        return rest, skipped, int(is_empty.sum()) - skipped

    def add(self, block: _Block, is_last: bool = False) -> None:
        if self._open:
            self._open.append(block.text)
            # Trying again only once the text has doubled keeps the work linear.
            if sum(map(len, self._open)) < 2 * len(self._open[0]) and not is_last:
                return
            block, self._open = self.parse(b"".join(self._open)), []
        if block.chunk is None and block.text:
            csv_text.check_utf8(self._source, block.text, self._lines_added)
            if is_last or len(block.text) > _MAX_ROW_BYTES:
                raise csv_text.unclosed_quote(self._source, block.text, self._lines_added)
            self._open = [block.text]
        elif block.ragged:
            raise csv_text.ragged_row(
                self._source, block.text, self._lines_added, block.ragged[0], self._header
            )
        elif block.unnamed_column:
            cause = f"line {self._header.line}: column {block.unnamed_column} has cells, but no name"
            raise self._source.failure("invalid_input", cause, line=self._header.line)
        elif block.hiding_column is not None:
            cause = (
                f"after line {self._lines_added}: quotation marks in the column "
                f"{block.hiding_column!r} may be text, with whole rows between them; "
                "name the file .csv if they are quoting, or else save the table as CSV or Parquet"
            )
            raise self._source.failure("invalid_input", cause, column=block.hiding_column)
        elif block.chunk:
            if self._skipped_rows and block.chunk.rows and self._skip_empty_rows == "trailing":
                # The empty rows at the end of the blocks so far were not the last of the file after all.
                nulls = self._spool.put(pa.nulls(self._skipped_rows, pa.string()))
                self._chunks.append(Held(self._skipped_rows, dict.fromkeys(block.chunk.cells, nulls)))
                self._null_rows += self._skipped_rows
                self._skipped_rows = 0
            self._chunks.append(block.chunk)
            self._lines_added += block.lines
            self._skipped_rows += block.skipped_rows
            self._null_rows += block.null_rows

    def table(self) -> Table:
        self.add(_Block(b""), is_last=True)
        count = math.ceil(min(_PIECE_BYTES * len(self._columns), _MAX_CHUNK_BYTES) / self.block_bytes)
        chunks = []
        for start in range(0, len(self._chunks), count):
            blocks = self._chunks[start : start + count]
            cells = {name: _Pieces(tuple(block.cells[name] for block in blocks)) for name in blocks[0].cells}
            chunks.append(Held(sum(block.rows for block in blocks), dict(cells)))
        return Table(self._source, self._columns, chunks, self._skipped_rows, self._null_rows)


def read_delimited(
    sides: Sequence[tuple[Source, Ignores]], rules: TableRules, spool: Spool, threads: int
) -> list[Table]:
    """A table for each of one or two files."""
    keep_scratch_memory()
    with contextlib.ExitStack() as stack:
        files = [
            _File(source, stack.enter_context(open_text(source)), rules, ignores, spool)
            for source, ignores in sides
        ]
        first, last = files[0], files[-1]
        are_alike = first.parses_like(last)

        def parse(texts: list[bytes]) -> list[_Block]:
            block = first.parse(texts[0])
            if len(texts) == 1 or (are_alike and texts[1] is texts[0]):
                return [block] * len(texts)
            return [block, last.parse(texts[1], beside=block)]

        reader = _blocks([file.lines for file in files], first.block_bytes)
        for blocks in stack.enter_context(contextlib.closing(_in_turns(reader, parse, threads))):
            for file, block in zip(files, blocks, strict=True):
                file.add(block)
    return [file.table() for file in files]


def _in_turns(
    reader: Iterator[list[bytes]], parse: Callable[[list[bytes]], list[_Block]], threads: int
) -> Generator[list[_Block]]:
    """Each thread reads in its turn, and parses what it has read while that is in its core's cache."""

    def work(turn: threading.Event, next_turn: threading.Event) -> list[_Block]:
        turn.wait()
        try:
            texts = next(reader, None)
        finally:
            next_turn.set()
        return parse(texts) if texts else []

    turn = threading.Event()
    turn.set()
    pending: collections.deque[Future[list[_Block]]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        while True:
            while len(pending) <= threads + 1:
                next_turn = threading.Event()
                pending.append(pool.submit(work, turn, next_turn))
                turn = next_turn
            if not (blocks := pending.popleft().result()):
                return
            yield blocks


def _blocks(streams: list[_Lines], size: int) -> Iterator[list[bytes]]:
    while True:
        block = streams[0].block(size)
        others = [other.block_like(block) if block else other.block(size) for other in streams[1:]]
        if not block and not any(others):
            return
        yield [block, *others]


def _is_utf8(text: bytes) -> bool:
    try:
        return text.isascii() or bool(text.decode())
    except UnicodeDecodeError:
        return False
