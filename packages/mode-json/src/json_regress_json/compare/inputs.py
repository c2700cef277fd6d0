"""Reading a side whole, and saying where its text is at fault."""

import contextlib
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from json_regress import jsontext
from json_regress.inputs import COMPRESSED
from json_regress.plugin import JSON_LINES, Failure, Source
from json_regress_json.compare.raw import RepeatedKey
from json_regress_json.rules import JsonRules

Parsed = TypeVar("Parsed")

# Unordered arrays nested to the depth limit take about ten frames a level.
_FRAMES = 1000 + 20 * jsontext.MAX_DEPTH
_SNIFFED_BYTES = 4096
# Strings are stepped over, since the spaces in them are data.
_UP_TO_WHITE_SPACE = re.compile(rb'(?:[^"\s]++|"(?:[^"\\]++|\\.)*+")*+\s')


class Document(NamedTuple):
    text: bytes
    lines: Sequence[int] | None = None
    """For JSON Lines, the line of each element. Their text has passed every check."""
    is_abridged: bool = False
    """Whether marks stand for records that both sides have: see `abridging.py`."""


def is_lines(source: Source, other: Source) -> bool:
    """A file with no suffix, such as a redirected /dev/stdin, is read like the other side."""
    if source.has_text_suffix(*JSON_LINES):
        return True
    return other.has_text_suffix(*JSON_LINES) and source.path is not None and not source.path.suffix


def may_be_empty(lines: Source) -> bool:
    """Whether JSON Lines may have no record.

    Among a pipeline's files, an empty `errors.jsonl` is usual. An empty input that the user names is more
    likely what a failed command left. So is an archive of no bytes, since even an empty one has a header.
    """
    return bool(lines.member) and not (lines.has_suffix(*COMPRESSED) and lines.size() == 0)


def read_document(source: Source, as_lines: bool) -> Document:
    """JSON Lines is read as an array of its records. NaN and infinity have stand-ins."""
    if not as_lines:
        return Document(jsontext.read_data(source))
    numbers: list[int] = []
    parts = []
    for batch in checked_lines(source):
        batch_numbers, records = batch.records()
        numbers += batch_numbers
        parts.append(b",".join(records))
    return Document(b"[%b]" % b",".join(parts), numbers)


def checked_lines(source: Source) -> Iterator[jsontext.LineBatch]:
    """The batches of a file of JSON Lines, with stand-ins for NaN and infinity."""
    for batch in jsontext.read_lines(source, may_be_empty=may_be_empty(source)):
        try:
            jsontext.check_lines(batch, source)
        except Failure:
            batch = batch.with_stand_ins()
            jsontext.check_lines(batch, source)
        yield batch


def read_both(sources: tuple[Source, Source]) -> tuple[Document, Document]:
    """Each side is made compact before the next is read, so that the two are never both held twice.

    Searching for NaN and infinity would slow every file, so they get their stand-ins only once a parser
    trips over one. For a file that is compact already, that happens in `walk_documents`.
    """
    expected, actual = sources
    expected_document = _read_compact(expected, is_lines(expected, actual))
    return expected_document, _read_compact(actual, is_lines(actual, expected))


def _read_compact(source: Source, as_lines: bool) -> Document:
    if as_lines or source.in_memory:
        document = read_document(source, as_lines)
        return document._replace(text=compact(document.text))
    return Document(allowing_non_finite(compact, jsontext.read_json(source)))


def allowing_non_finite(parse: Callable[[bytes], Parsed], text: bytes) -> Parsed:
    """`parse(text)`, with stand-ins for NaN and infinity, which are searched for only if it fails."""
    try:
        return parse(text)
    except msgspec.DecodeError:
        return parse(jsontext.nonfinite.with_stand_ins(text))


def compact(text: bytes) -> bytes:
    """Without white space, if its start has any, so that equal values are more often equal text."""
    has_space = _UP_TO_WHITE_SPACE.match(text[:_SNIFFED_BYTES].strip())
    return msgspec.json.format(text, indent=-1) if has_space else text


class _RecursionLimit:
    """The limit belongs to the whole process, so it goes back down only when the last walk has ended."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._walks = 0
        self._before = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._walks:
                self._before = sys.getrecursionlimit()
                sys.setrecursionlimit(max(self._before, _FRAMES))
            self._walks += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._walks -= 1
            if not self._walks:
                sys.setrecursionlimit(self._before)


_raised_limit = _RecursionLimit()


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """A stack deep enough for the nesting limit, and no garbage collection, which a walk would only feed."""
    with _raised_limit, jsontext.paused_gc():
        yield


@contextlib.contextmanager
def locating_faults(sources: Sequence[Source], rules: JsonRules) -> Iterator[None]:
    """If the work inside trips over bad text, check the inputs in full to name the place.

    A walk sees only fragments, often rewritten, so it cannot give a line and a column itself.
    """
    try:
        yield
    except (Failure, RepeatedKey, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if isinstance(error, Failure) and error.code == "io_error":
            raise
        files = [
            (source, is_lines(source, other)) for source, other in zip(sources, sources[::-1], strict=True)
        ]
        for source, as_lines in files:
            if as_lines:
                deque(checked_lines(source), maxlen=0)
            else:
                jsontext.check_json(jsontext.read_data(source), source)
        if isinstance(error, RepeatedKey):
            for source, as_lines in files:
                _refuse_repeated_key(source, as_lines, rules)
        raise


def _refuse_repeated_key(source: Source, as_lines: bool, rules: JsonRules) -> None:
    # A key inside an ignored or a matched value may itself be a secret.
    name_key = not (rules.ignores_values or rules.matchers)
    batches = checked_lines(source) if as_lines else [jsontext.LineBatch(jsontext.read_data(source), 1)]
    for batch in batches:
        jsontext.check_unique_keys(batch.text, source, batch.first_line, name_key=name_key)
