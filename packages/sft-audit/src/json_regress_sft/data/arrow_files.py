"""Arrow files and streams, cut into pieces of record batches.

A file's footer lists its batches. A stream, which is what `datasets` saves, has no such list. But each of its
messages gives the lengths of its two parts, so the next one is found without reading any data:

    FF FF FF FF   length   metadata, with the body's length   body   FF FF FF FF   length ...
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from json_regress.arrowfiles import arrow_batches, arrow_reader, opened
from json_regress.inputs import Snapshot
from json_regress.plugin import Failure
from json_regress_sft.data.arrow_rows import read_batches
from json_regress_sft.data.rows import ARROW_DISCOUNT, Needs, Piece, Rows

_PIECE_SCALE = 4
"""A piece is so many times as large as one of JSON. With a tokenizer, that is about as much work."""
_PREFIX = struct.Struct("<ii")
"""What a message starts with: -1, and the length of its metadata. That is 0 at the end of the stream."""
_MAX_METADATA = 1 << 24
_KIND_FIELD, _BODY_LENGTH_FIELD = 1, 3
"""The places of two fields in the table `Message` of Arrow's `Message.fbs`."""
_RECORD_BATCH = 3

Batches = Callable[[Any], Iterator[Any]]
"""Gives some of the record batches of an open file."""


def pieces(snapshot: Snapshot, shard: int, needs: Needs, piece_bytes: int) -> list[Piece]:
    """A piece for every few record batches, or one for a file that cannot be split."""
    parts: list[Batches] = []
    if (count := snapshot.size // (piece_bytes * _PIECE_SCALE)) > 1:
        with opened(snapshot, "Arrow") as native:
            parts = _parts(native, count)
    work = snapshot.size // ARROW_DISCOUNT
    if len(parts) < 2:
        return [Piece(shard, work, functools.partial(_read, snapshot, needs, arrow_batches))]
    reads = (functools.partial(_read_part, snapshot, needs, part) for part in parts)
    return [Piece(shard, work // len(parts), read) for read in reads]


def _parts(native: Any, count: int) -> list[Batches]:
    """Up to `count` parts of about one size."""
    reader = arrow_reader(native)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        total = reader.num_record_batches
        count = max(min(count, total), 1)
        read, edges = _of_file, [total * part // count for part in range(count + 1)]
    else:
        read, edges = _of_stream, _stream_edges(native, native.size() // count)
    return [functools.partial(read, start, end) for start, end in itertools.pairwise(edges)]


def _stream_edges(native: Any, part_bytes: int) -> list[int]:
    """The offsets at which parts start and end, from the one that the file is at, after the schema.

    There are none if the stream is damaged, or has dictionaries, which later batches depend on.
    """
    edges, size = [at := native.tell()], native.size()
    try:
        while True:
            marker, length = _PREFIX.unpack(native.read_at(_PREFIX.size, at))
            if (marker, length) == (-1, 0) and at + _PREFIX.size == size:
                return [*edges, at]
            if marker != -1 or not 0 < length < _MAX_METADATA:
                return []
            metadata = native.read_at(length, at + _PREFIX.size)
            body_length = _field(metadata, _BODY_LENGTH_FIELD, "<Q")
            if _field(metadata, _KIND_FIELD, "<B") != _RECORD_BATCH or body_length > size:
                return []
            if at - edges[-1] >= part_bytes:
                edges.append(at)
            at += _PREFIX.size + length + body_length
    except (struct.error, OSError, pa.ArrowException):
        return []


def _field(metadata: bytes, place: int, form: str) -> int:
    """A number in a FlatBuffer's root table. pyarrow gives these only after it has read the body too."""
    (table,) = struct.unpack_from("<I", metadata)
    # The table starts with the distance back to its index: two sizes, and then each field's offset.
    index = table - struct.unpack_from("<i", metadata, table)[0]
    (index_size,) = struct.unpack_from("<H", metadata, index)
    entry = 4 + 2 * place
    offset = struct.unpack_from("<H", metadata, index + entry)[0] if entry < index_size else 0
    return int(struct.unpack_from(form, metadata, table + offset)[0]) if offset else 0


def _of_file(start: int, end: int, native: Any) -> Iterator[Any]:
    return map(arrow_reader(native).get_batch, range(start, end))


def _of_stream(start: int, end: int, native: Any) -> Iterator[Any]:
    reader = arrow_reader(native)
    native.seek(start)
    while native.tell() < end and (batch := next(reader, None)) is not None:
        yield batch
    if native.tell() != end:
        raise OSError("a record batch does not have the length that it states")


def _read_part(snapshot: Snapshot, needs: Needs, part: Batches, batch_tokens: int) -> Iterator[Rows]:
    try:
        yield from _read(snapshot, needs, part, batch_tokens)
    except Failure:
        # Only a reading from the start knows the number of the row, so that one raises the error.
        for _ in _read(snapshot, needs, arrow_batches, batch_tokens):
            pass
        raise


def _read(snapshot: Snapshot, needs: Needs, part: Batches, batch_tokens: int) -> Iterator[Rows]:
    refuse = functools.partial(snapshot.source.failure, "invalid_input")
    done = 0

    def counted(batches: Iterator[Any]) -> Iterator[Any]:
        """`read_batches` holds small batches back, so the rows before a fault are counted as they come."""
        nonlocal done
        for batch in batches:
            done += len(batch)
            yield batch

    with opened(snapshot, "Arrow", lambda: done) as native:
        yield from read_batches(counted(part(native)), needs, refuse, batch_tokens)
