r"""Cutting text into blocks of whole lines, and sharing a file's lines among workers.

A file is shared out by byte range without being read first. A range owns the lines that start in
it, so each line has exactly one owner wherever the cuts fall:

    text     a a a \n b b b b \n c \n
    ranges   [0 ....... 6)[6 ...... 11)
    owned    "aaa\nbbbb\n"  "c\n"

Blocks are not split into lines or numbered here. Both cost a pass over the text, which a caller
can often do without.
"""

import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from json_regress.errors import Failure
from json_regress.inputs.source import Source
from json_regress.inputs.text import is_plain_utf8, open_text

_STEP_BYTES = 1 << 20


class ByteRange(NamedTuple):
    """The lines that start at or after `start`, and before `end`."""

    start: int
    end: int


class LineTooLong(Exception):
    """The line after those given so far is past the limit. The caller knows which line that is."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def failure(self, source: Source, line: int) -> Failure:
        cause = f"line {line} is longer than {self.limit >> 20} MiB"
        return source.failure("invalid_input", cause, line=line)


def byte_ranges(source: Source, size: int, range_bytes: int) -> list[ByteRange] | None:
    """Cut a file of `size` bytes into ranges of `range_bytes`, for `line_blocks` to read apart.

    The result is None if the file is compressed or is not UTF-8, and so can only be read from its start.
    """
    if not is_plain_utf8(source.head()):
        return None
    cuts = [*range(0, size, range_bytes), size]
    return list(itertools.starmap(ByteRange, itertools.pairwise(cuts)))


def line_blocks(
    text: io.BufferedReader,
    block_bytes: int,
    max_line_bytes: int,
    within: ByteRange | None = None,
    keep_offsets: bool = False,
) -> Iterator[bytes]:
    r"""Yield the lines of `text`, or those `within` a range of it, in blocks of about `block_bytes`.

    Every line ending becomes `\n`, and a last line that lacks one gets it. A line of more than
    `max_line_bytes` raises `LineTooLong`, before much more than that is held. With `keep_offsets`, `\r\n`
    becomes a space and `\n`, so that each line is as long as it is in the file.

        with open_text(source) as text:
            line_count = sum(block.count(b"\n") for block in line_blocks(text, 1 << 20, 256 << 20))
    """
    # A chunk is then too short to hide a line that is past the limit.
    half_line = max(max_line_bytes // 2, 1)
    unfinished = io.BytesIO()
    for chunk in _chunks(
        text, min(block_bytes, half_line), min(_STEP_BYTES, half_line), within, keep_offsets
    ):
        start = 0
        if unfinished.tell():
            # The line that is held goes out alone, so that a huge one is never copied.
            start = chunk.find(b"\n") + 1
            unfinished.write(chunk[:start] if start else chunk)
            if unfinished.tell() > (max_line_bytes + 1 if start else max_line_bytes):
                raise LineTooLong(max_line_bytes)
            if not start:
                continue
            yield unfinished.getvalue()
            unfinished = io.BytesIO()
        end = chunk.rfind(b"\n") + 1
        if end > start:
            yield chunk[start:end]
        unfinished.write(chunk[end:])


def lines_before(source: Source, within: ByteRange | None) -> int:
    """How many lines come before a range. It reads them all, so ask only in order to word an error."""
    if within is None or within.start == 0:
        return 0
    with open_text(source) as text:
        chunks = _chunks(text, _STEP_BYTES, _STEP_BYTES, ByteRange(0, within.start))
        return sum(chunk.count(b"\n") for chunk in chunks)


def _chunks(
    text: io.BufferedReader, size: int, step: int, within: ByteRange | None, keep_offsets: bool = False
) -> Iterator[bytes]:
    r"""The text with `\n` for each line ending. A chunk runs on for up to `step` bytes to end a line."""
    if within is not None and not _seek_first_line(text, within):
        return
    while True:
        wanted = size if within is None else max(min(size, within.end - text.tell()), 0)
        chunk = text.read(wanted)
        if not chunk.endswith(b"\n"):
            chunk += text.readline(step)
        if not chunk:
            return
        if chunk.endswith(b"\r") and text.peek(1).startswith(b"\n"):
            chunk += text.read(1)
        if not chunk.endswith(b"\n") and not text.peek(1):
            chunk += b"\n"
        is_last = within is not None and text.tell() >= within.end and chunk.endswith(b"\n")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b" \n" if keep_offsets else b"\n").replace(b"\r", b"\n")
        yield chunk
        if is_last:
            return


def _seek_first_line(text: io.BufferedReader, within: ByteRange) -> bool:
    """Go to the first line that starts in the range, and say whether there is one."""
    if within.start == 0:
        return True
    text.seek(within.start - 1)
    while (left := within.end - 1 - text.tell()) > 0 and (skipped := text.readline(min(left, _STEP_BYTES))):
        if skipped.endswith(b"\n"):
            return True
    return False
