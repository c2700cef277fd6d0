"""Reading a side whole, and saying where its text is at fault."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw

from json_regress import jsontext
from json_regress.plugin import JSON_LINES, Failure, Source
from json_regress_json.compare.raw import RepeatedKey
from json_regress_json.rules import JsonRules

# Unordered arrays nested to the depth limit take about ten frames a level.
_FRAMES = 1000 + 20 * jsontext.MAX_DEPTH
_SNIFFED_BYTES = 4096


class Document(NamedTuple):
    text: bytes
    lines: Sequence[int] | None = None
    """For JSON Lines, the line of each element. Their text has passed every check."""

    def root(self) -> Raw:
        start, end = 0, len(self.text)
        while start < end and self.text[start] in b" \t\r\n":
            start += 1
        while start < end and self.text[end - 1] in b" \t\r\n":
            end -= 1
        return Raw(memoryview(self.text)[start:end])


def is_lines(source: Source, other: Source) -> bool:
    """A file with no suffix, such as a redirected /dev/stdin, is read like the other side."""
    if source.has_suffix(*JSON_LINES):
        return True
    return other.has_suffix(*JSON_LINES) and source.path is not None and not source.path.suffix


def read_document(source: Source, as_lines: bool) -> Document:
    """JSON Lines is read as an array of its records."""
    if not as_lines:
        return Document(jsontext.read_json(source))
    numbers: list[int] = []
    parts = []
    for batch in jsontext.read_lines(source):
        jsontext.check_lines(batch, source)
        batch_numbers, records = batch.records()
        numbers += batch_numbers
        parts.append(b",".join(records))
    return Document(b"[%b]" % b",".join(parts), numbers)


def compact(text: bytes) -> bytes:
    """Without white space, if its start has any, so that equal values are more often equal text."""
    outside_strings = re.sub(rb'"(?:[^"\\]|\\.)*+"?', b"", text[:_SNIFFED_BYTES].strip())
    return msgspec.json.format(text, indent=-1) if re.search(rb"\s", outside_strings) else text


@contextlib.contextmanager
def room_to_walk() -> Iterator[None]:
    """A deep enough stack, and no garbage collection."""
    frames = sys.getrecursionlimit()
    sys.setrecursionlimit(max(frames, _FRAMES))
    try:
        with jsontext.paused_gc():
            yield
    finally:
        sys.setrecursionlimit(frames)


@contextlib.contextmanager
def locating_faults(sources: tuple[Source, Source], rules: JsonRules) -> Iterator[None]:
    """If the work inside trips over bad text, check both inputs in full to name the place.

    A walk sees only fragments, often rewritten, so it cannot give a line and a column itself.
    """
    try:
        yield
    except (Failure, RepeatedKey, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if isinstance(error, Failure) and error.code == "io_error":
            raise
        for for_repeats in (False, True) if isinstance(error, RepeatedKey) else (False,):
            for source, other in (sources, sources[::-1]):
                _check_in_full(source, is_lines(source, other), for_repeats, rules)
        raise


def _check_in_full(source: Source, as_lines: bool, for_repeats: bool, rules: JsonRules) -> None:
    batches = jsontext.read_lines(source) if as_lines else [jsontext.LineBatch(jsontext.read_json(source), 1)]
    for batch in batches:
        if for_repeats:
            jsontext.check_unique_keys(batch.text, source, batch.first_line, name_key=not rules.ignore_paths)
        elif as_lines:
            jsontext.check_lines(batch, source)
        else:
            jsontext.check_json(batch.text, source)
