"""Reading JSON: one document whole, or JSON Lines in batches."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from json_regress.inputs import (
    LineTooLong,
    Source,
    as_utf8,
    compression_of,
    line_blocks,
    open_text,
    unchanged,
)
from json_regress.jsontext.checks import (
    check_json,
    check_line_limits,
    check_syntax,
    check_unique_keys,
    skip_value,
)
from json_regress.jsontext.nonfinite import with_stand_ins
from json_regress.jsontext.numbers import parse_number
from json_regress.jsontext.values import encode_node

MAX_DOCUMENT_BYTES = 4 << 30
MAX_LINE_BYTES = 256 << 20
_BLANK = b" \t"


def read_json(source: Source) -> bytes:
    """The source's text as UTF-8 without a byte-order mark. It is not yet checked:

    text = read_json(source)
    check_json(text, source)
    """
    if source.in_memory:
        return source.tree.text or encode_node(source.tree.root, source)
    with source.open() as file:
        size = os.fstat(file.fileno()).st_size
        _check_size(size, source)
        data = file.read()
    if len(data) < size:
        raise source.changed()
    return _expanded(source) if compression_of(data) else as_utf8(data, source)


def _expanded(source: Source) -> bytes:
    whole = io.BytesIO()
    with open_text(source) as text:
        while block := text.read(8 << 20):
            whole.write(block)
            _check_size(whole.tell(), source)
    return whole.getvalue()


def _check_size(size: int, source: Source) -> None:
    if size > MAX_DOCUMENT_BYTES:
        cause = f"a JSON document may have {MAX_DOCUMENT_BYTES >> 30} GiB; JSON Lines has no such limit"
        raise source.failure("invalid_input", cause)


def read_data(source: Source) -> bytes:
    """As `read_json`, for an input that may hold NaN and infinity. Each has a stand-in: see `nonfinite`."""
    if source.in_memory:
        return source.tree.text or encode_node(source.tree.root, source, non_finite=True)
    return with_stand_ins(read_json(source))


def parse_strict(text: bytes, source: Source) -> object:
    """Decode a small document, in any JSON encoding, with every check and no loss.

    Integers are exact. Other numbers are floats where `repr` gives the written value, else Decimals:
    `parse_strict(b"[0.1, 0.10000000000000001]", source)` is `[0.1, Decimal("0.10000000000000001")]`.
    """
    text = as_utf8(text, source)
    check_json(text, source)
    check_unique_keys(text, source)
    return msgspec.json.Decoder(float_hook=parse_number).decode(text)


def decode_data(text: bytes, float_hook: Callable[[str], object] | None = None) -> Any:
    """Decode as msgspec does, and with its errors, but take `NaN`, `Infinity` and `-Infinity` as floats.

    >>> decode_data(b'[-Infinity, "NaN"]')
    [-inf, 'NaN']
    """
    decode = msgspec.json.Decoder(float_hook=float_hook).decode
    try:
        return decode(text)
    except msgspec.DecodeError:
        import json

        # Python's own decoder knows the three words, but it is lax in other ways too.
        decode(with_stand_ins(text))
        return json.loads(text, parse_float=float_hook)


class LineBatch(NamedTuple):
    """Consecutive lines of a file. They are not yet checked: see `check_lines`."""

    text: bytes
    """The lines as UTF-8, blank ones included, with `\\n` between them."""
    first_line: int
    """The physical line, from 1, on which `text` starts."""

    def with_stand_ins(self) -> "LineBatch":
        """For data that may hold NaN and infinity: see `nonfinite`."""
        return self._replace(text=with_stand_ins(self.text))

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


def read_lines(source: Source, batch_bytes: int = 1 << 20, may_be_empty: bool = False) -> Iterator[LineBatch]:
    """Stream a file in any JSON encoding, with any line ending, about `batch_bytes` at a time.

    Every batch has a record. A file with none is `invalid_json`, unless it `may_be_empty`.

        for batch in read_lines(source):
            check_lines(batch, source)
            line_numbers, records = batch.records()
    """
    found_record = False
    line = 1
    with unchanged(source), open_text(source) as file:
        try:
            for text in line_blocks(file, batch_bytes, MAX_LINE_BYTES):
                if not text.isspace() or text.strip(_BLANK + b"\n"):
                    found_record = True
                    yield LineBatch(text, line)
                line += text.count(b"\n")
        except LineTooLong as error:
            raise error.failure(source, line) from None
    if not (found_record or may_be_empty):
        raise source.failure("invalid_json", "line 1, column 1: the file has no record", line=1, column=1)


def check_lines(batch: LineBatch, source: Source) -> None:
    """`check_json` for every line of a batch."""
    numbers, lines = batch.records()
    try:
        deque(map(skip_value, lines), maxlen=0)
    except (msgspec.DecodeError, RecursionError):
        # Go through them again, slowly, to name the line.
        for number, line in zip(numbers, lines, strict=True):
            check_line(line, source, number)
        raise
    check_line_limits(batch.text, source, batch.first_line)


def check_line(line: bytes, source: Source, number: int) -> None:
    """`check_syntax` for one line of JSON Lines."""
    if line.strip() in (b"[", b"{"):
        cause = "JSON Lines holds a whole value on each line; name an indented document .json"
        raise source.failure("invalid_json", f"line {number}: {cause}", line=number, column=1) from None
    check_syntax(line, source, number)
