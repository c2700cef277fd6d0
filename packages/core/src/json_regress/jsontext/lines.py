"""Streaming JSON Lines in batches of whole lines."""

import io
import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from json_regress.jsontext.limits import check_limits
from json_regress.jsontext.syntax import check_syntax, skip_value
from json_regress.source import Source

MAX_LINE_BYTES = 256 << 20
_BLANK = b" \t"


class LineBatch(NamedTuple):
    """Consecutive lines of a file. They are not yet checked: see `check_lines`."""

    text: bytes
    """The lines as UTF-8, blank ones included, with `\\n` between them."""
    first_line: int
    """The physical line, from 1, on which `text` starts."""

    def records(self) -> tuple[Sequence[int], list[bytes]]:
        """The physical number of each line that is not blank, and those lines."""
        lines = self.text.split(b"\n")
        if not lines[-1]:
            del lines[-1]
        numbers = range(self.first_line, self.first_line + len(lines))
        if all(lines) and not any(map(bytes.isspace, lines)):
            return numbers, lines
        kept = [index for index, line in enumerate(lines) if line.strip(_BLANK)]
        return [numbers[index] for index in kept], [lines[index] for index in kept]


def read_lines(source: Source, batch_bytes: int = 1 << 20) -> Iterator[LineBatch]:
    """Stream a file in any JSON encoding, with any line ending, about `batch_bytes` at a time.

    Every batch has a record. A file with none is `invalid_json`.
    """
    found_record = False
    line = 1
    for text in _blocks(source, batch_bytes):
        if len(text) > MAX_LINE_BYTES and len(text.removesuffix(b"\n").rpartition(b"\n")[2]) > MAX_LINE_BYTES:
            line += text.count(b"\n", 0, -1)
            cause = f"line {line} is longer than {MAX_LINE_BYTES >> 20} MiB"
            raise source.failure("invalid_input", cause, line=line)
        if not text.isspace() or text.strip(_BLANK + b"\n"):
            found_record = True
            yield LineBatch(text, line)
        line += text.count(b"\n")
    if not found_record:
        raise source.failure("invalid_json", "line 1, column 1: the file has no record", line=1, column=1)


def check_lines(batch: LineBatch, source: Source) -> None:
    """`check_json` for every line of a batch."""
    numbers, lines = batch.records()
    try:
        deque(map(skip_value, lines), maxlen=0)
    except (msgspec.DecodeError, RecursionError):
        for number, line in zip(numbers, lines, strict=True):
            check_line(line, source, number)
        raise
    check_limits(batch.text, source, batch.first_line)


def check_line(line: bytes, source: Source, number: int) -> None:
    """`check_syntax` for one line of JSON Lines."""
    if line.strip() in (b"[", b"{"):
        cause = "JSON Lines holds a whole value on each line; name an indented document .json"
        raise source.failure("invalid_json", f"line {number}: {cause}", line=number, column=1) from None
    check_syntax(line, source, number)


def _blocks(source: Source, size: int) -> Iterator[bytes]:
    """Blocks of whole lines. Bytes that are not UTF-8 pass through, for the checks to locate."""
    with source.open() as file:
        size_at_start = os.fstat(file.fileno()).st_size
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "strict"
        with io.TextIOWrapper(file, encoding, errors) as reader:
            try:
                while block := reader.read(size):
                    if not block.endswith("\n"):
                        block += reader.readline(MAX_LINE_BYTES + 2)
                    yield block.encode(errors="surrogateescape")
            except UnicodeError:
                raise source.failure("invalid_json", f"the text is not valid {encoding}") from None
            if file.tell() < size_at_start:
                raise source.failure("io_error", "the file shrank while it was read")
