"""Reading JSON Lines in blocks, which a worker reads for itself where the file allows."""

import contextlib
import io
from collections.abc import Generator, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from msgspec import Raw

from json_regress.inputs import ByteRange, LineTooLong, byte_ranges, line_blocks, open_text
from json_regress.jsontext import MAX_LINE_BYTES
from json_regress.plugin import Failure, Source
from json_regress_json.compare import raw
from json_regress_json.compare.batch import Pairs
from json_regress_json.compare.inputs import allowing_non_finite
from json_regress_json.rules.scopes import Scope

BLOCK_BYTES = 1 << 20

# glibc gives freed memory back to the system once that is twice the largest allocation so far. Each block
# would then have its pages mapped anew, which takes a third of the time. This one is never touched.
bytes(8 * BLOCK_BYTES)

Block = ByteRange | bytes
"""Whole lines: where they are in a plain file, or else their text."""


class Lines(NamedTuple):
    """The lines of a block, each with its line feed."""

    all: list[bytes]
    records: list[bytes]
    """Those that are not blank."""
    positions: Sequence[int]
    """Where each record stands among all the lines, from 0."""


@contextlib.contextmanager
def blocks(source: Source) -> Iterator[Iterator[Block]]:
    """The whole file. A range costs nothing to send to a worker, where text costs as much as checking it."""
    ranges = ranges_of(source)
    # A decompressor has a thread, and the garbage collector can deadlock if it is left to end that.
    with contextlib.closing(_texts(source, None)) as texts:
        yield texts if ranges is None else iter(ranges)


def ranges_of(source: Source) -> list[ByteRange] | None:
    """None for a file that has to be read from its start."""
    # A range runs on to a line feed, so with carriage returns alone the first would take the whole file.
    head = source.head(1 << 16)
    return None if b"\r" in head and b"\n" not in head else byte_ranges(source, source.size(), BLOCK_BYTES)


def read_block(source: Source, block: Block) -> bytes:
    """The block's text, in which each line is as long as it is in the file. A range may have no line."""
    return block if isinstance(block, bytes) else b"".join(_texts(source, block))


def _texts(source: Source, within: ByteRange | None) -> Generator[bytes, None, None]:
    with open_text(source) as text:
        try:
            yield from line_blocks(text, BLOCK_BYTES, MAX_LINE_BYTES, within, keep_offsets=True)
        except LineTooLong:
            raise source.failure("invalid_input", "a line is too long") from None


def lines_of(text: bytes) -> Lines:
    lines = io.BytesIO(text).readlines()  # several times quicker than `split`
    if not any(map(bytes.isspace, lines)):
        return Lines(lines, lines, range(len(lines)))
    are_records = [bool(line.strip(b" \t\n")) for line in lines]
    return Lines(lines, list(compress(lines, are_records)), list(compress(range(len(lines)), are_records)))


def values_of(text: bytes) -> list[Raw]:
    """The records of a block, with their syntax checked, and with stand-ins for NaN and infinity."""
    return allowing_non_finite(lambda lines: list(map(raw.skip_value, lines_of(lines).records)), text)


def no_record(source: Source) -> Failure:
    return source.failure("invalid_json", "the file has no record")


def root_array(scope: Scope) -> Pairs:
    """The parent of all records. It is ours, and does not count towards a record's nesting."""
    root = Pairs([Raw(b"[]")], [Raw(b"[]")], scope)
    root.depth = -1
    return root
