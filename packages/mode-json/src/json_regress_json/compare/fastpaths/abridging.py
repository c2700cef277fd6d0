"""Leaving out the records that two large files have in common, so that neither file is held whole.

Most often a few records of many have changed. The others need only be checked, on one side, on all cores:

    expected  {"items":[{"x":1},{"x":2},{"x":3},{"x":4}]}
    actual    {"items":[{"x":10},{"x":2},{"x":3},{"x":4}]}
    a piece            {"x":2},{"x":3},             both have these bytes, which are 2 valid records
    abridged  {"items":[{"x":1},"<mark>0 2",{"x":4}]}    piece 0 of 2 records, at the same place in both
    opened    [{"x":1}, {}, {}, {"x":4}]            the walk's view of the array, so indices are right

Where a piece starts and ends is a guess, and two checks prove it. If the piece is a valid run of elements,
and its mark is an element of an array in a valid document, then the file is valid and has those elements
there. A piece that is not proven stays in the text, and the walk deals with it as it would have.
"""

import codecs
import functools
import mmap
import re
from collections.abc import Iterable, Iterator
from itertools import chain, count, pairwise
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec import DecodeError, Raw

from json_regress import jsontext
from json_regress.executor import all_hold
from json_regress.plugin import Failure, Source
from json_regress_json.compare import raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Side
from json_regress_json.compare.fastpaths.opening import RUN_MARK
from json_regress_json.compare.inputs import Document, allowing_non_finite, compact
from json_regress_json.rules.paths import Step

PIECE_BYTES = 1 << 16
# This many cuts are made with a whole piece in view, to learn how long records are.
_CAREFUL_CUTS = 8
_ANCHOR_BYTES = 256
# The search ends once this many pieces, and a quarter of all so far, have differed.
_DIFFERING_PIECES = 16
# How many containers may lie around the records.
_MAX_WRAPPERS = 8

_as_lines = msgspec.json.Encoder().encode_lines
_AFTER_ARRAY = re.compile(r"trailing characters \(byte (\d+)\)")
_BETWEEN_RECORDS = re.compile(rb'\}\s*,\s*(?=\{\s*")')


class _Piece(NamedTuple):
    """Bytes that both files have. They seem to be whole records, each with the comma after it."""

    starts: tuple[int, int]
    size: int


def abridged(sources: tuple[Source, Source], cores: int) -> tuple[Document, Document] | None:
    """Two files, with marks for records that are the same in both. None if too few are.

    This is only for rules under which equal text at equal paths needs no look.
    """
    size = sources[EXPECTED].size()
    with sources[EXPECTED].open() as expected, sources[ACTUAL].open() as actual:
        pieces = list(_common_pieces(expected, actual, size))
    if not _are_most(pieces, size):
        return None
    counts = _record_counts(sources[EXPECTED], pieces, cores)
    marks = {
        piece: b'%b%d %d",' % (RUN_MARK, number, counts[number])
        for number, piece in enumerate(pieces)
        if counts[number] > 0
    }
    if not _are_most(marks, size):
        return None
    texts = [_marked(sources[side], side, marks) for side in (EXPECTED, ACTUAL)]
    try:
        places = [allowing_non_finite(lambda text: _places(raw.trimmed(text), ()), text) for text in texts]
    except (DecodeError, UnicodeError, RecursionError):
        return None
    if places[EXPECTED] != places[ACTUAL] or len(places[EXPECTED]) < len(marks):
        return None
    expected_text, actual_text = (allowing_non_finite(compact, text) for text in texts)
    return Document(expected_text, is_abridged=True), Document(actual_text, is_abridged=True)


def _are_most(pieces: Iterable[_Piece], size: int) -> bool:
    return sum(piece.size for piece in pieces) > 0.7 * size


def _read_at(file: BinaryIO, start: int, size: int) -> bytes:
    file.seek(start)
    return file.read(size)


def _common_pieces(expected: BinaryIO, actual: BinaryIO, size: int) -> Iterator[_Piece]:
    """Cut expected into pieces, and look for each in actual, near to where the one before it was."""
    shift = common_bytes = actual_end = 0
    for start, end in pairwise(_cuts(expected, size)):
        if start - common_bytes > max(_DIFFERING_PIECES * PIECE_BYTES, start / 4):
            return
        text = _read_at(expected, start, end - start)
        if not text.startswith(b"{"):
            continue
        actual_start = max(start + shift, actual_end)
        is_common = _read_at(actual, actual_start, len(text)) == text
        if not is_common:
            # A value that has grown or shrunk moves all that follows.
            near = max(actual_start - PIECE_BYTES // 2, actual_end)
            if (found := _read_at(actual, near, PIECE_BYTES).find(text[:_ANCHOR_BYTES])) >= 0:
                actual_start = near + found
                is_common = _read_at(actual, actual_start, len(text)) == text
                shift = actual_start - start
        if is_common:
            yield _Piece((start, actual_start), len(text))
            common_bytes += len(text)
            actual_end = actual_start + len(text)


def _cuts(file: BinaryIO, size: int) -> Iterator[int]:
    """Offsets about a piece apart, at which a record of a long array seems to begin."""
    cut = longest_step = 0
    for number in count():
        yield cut
        if (start := cut + PIECE_BYTES) >= size:
            return
        # Each step to a cut is the rest of a record, so the longest is about the length of one.
        reach = PIECE_BYTES if number < _CAREFUL_CUTS else min(2 * longest_step + _ANCHOR_BYTES, PIECE_BYTES)
        step = _next_record(_read_at(file, start, 2 * reach), reach)
        longest_step = max(longest_step, step)
        cut = start + step


def _next_record(text: bytes, reach: int) -> int:
    """Where a record starts whose array goes on for `reach` bytes. A shorter array lies inside a record."""
    at = 0
    while gap := _BETWEEN_RECORDS.search(text, at, reach):
        length = _rest_of_array(text[gap.end() : gap.end() + reach])
        if length is None:
            return gap.end()
        at = gap.end() + length
    return reach


def _rest_of_array(text: bytes) -> int | None:
    """How far the array goes on in which the text starts, or None if its end is not found there."""
    try:
        raw.skip_value(b"[" + text)
    except (DecodeError, RecursionError) as error:
        if array_end := _AFTER_ARRAY.search(str(error)):
            return int(array_end[1]) - len(b"[]")
        if "invalid character" in str(error):
            # What replaces these words is as long as they are, and no verdict rests on it.
            finite = text.replace(b"NaN", b"999").replace(b"Infinity", b"99999999")
            return None if finite == text else _rest_of_array(finite)
        return None
    return len(text)


def _record_counts(source: Source, pieces: list[_Piece], cores: int) -> list[int]:
    """How many records each piece has, or less than 1 if it is not shown to be valid and within limits."""
    # Forked copies write to this memory too. They go round from different starts, and pass over what
    # another has begun, so one that is slow does less. If two take the same piece, no harm is done.
    with mmap.mmap(-1, 8 * len(pieces)) as memory, memoryview(memory).cast("q") as counts:

        def count_from(first: int) -> bool:
            with source.open() as file:
                for number in chain(range(first, len(pieces)), range(first)):
                    if not counts[number]:
                        counts[number] = -1
                        piece = pieces[number]
                        text = _read_at(file, piece.starts[EXPECTED], piece.size)
                        counts[number] = _record_count(text, source)
            return True

        all_hold([functools.partial(count_from, len(pieces) * core // cores) for core in range(cores)])
        return counts.tolist()


def _record_count(piece: bytes, source: Source) -> int:
    # The last element is `[]`, since that can stand only after a comma.
    text = b"[%b[]]" % piece
    try:
        elements = allowing_non_finite(raw.open_array, text)
        if b"\n" in text:
            jsontext.check_limits(text, source, depth=_MAX_WRAPPERS)
        else:
            jsontext.check_line_limits(_as_lines(elements), source, depth=_MAX_WRAPPERS)
    except (DecodeError, RecursionError, Failure):
        return -1
    return len(elements) - 1 if len(elements) > 1 else -1


def _marked(source: Source, side: Side, marks: dict[_Piece, bytes]) -> bytes:
    """One side's text, with the mark of each of these pieces in its place."""
    parts = []
    end = 0
    with source.open() as file:
        for piece, mark in marks.items():
            if piece.starts[side] > end:
                parts.append(_read_at(file, end, piece.starts[side] - end))
            parts.append(mark)
            end = piece.starts[side] + piece.size
        parts.append(_read_at(file, end, -1))
    return b"".join(parts).removeprefix(codecs.BOM_UTF8)


def _places(value: Raw, path: tuple[Step, ...]) -> dict[bytes, tuple[Step, ...]]:
    """The path of each mark that is an element of an array. This checks the syntax of the whole value."""
    is_array = raw.kind(value) == raw.ARRAY
    children: Iterable[tuple[Step, Raw]]
    children = enumerate(raw.open_array(value)) if is_array else raw.open_object(value).items()
    places = {}
    for step, child in children:
        if RUN_MARK in (text := bytes(child)):
            if is_array and text.startswith(RUN_MARK):
                places[text] = (*path, step)
            elif len(path) + 1 < _MAX_WRAPPERS:
                places |= _places(child, (*path, step))
    return places
