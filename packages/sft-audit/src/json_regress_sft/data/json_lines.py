"""JSON Lines. A plain file is cut into byte ranges, each of which owns the lines that start in it."""

import functools
import io
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from json_regress.plugin import Source
from json_regress_sft.contract import MAX_LINE_BYTES
from json_regress_sft.data import streams
from json_regress_sft.data.json_rows import BYTES_PER_TOKEN, RowDecoder
from json_regress_sft.data.records import gather
from json_regress_sft.data.rows import Needs, Piece, Rows

_USUAL_COMPRESSION = 4
_MAX_BATCH_LINES = 20_000


def pieces(source: Source, shard: int, needs: Needs, piece_bytes: int) -> list[Piece]:
    size = source.size()
    if not streams.is_plain(streams.head(source)):
        return [
            Piece(shard, size * _USUAL_COMPRESSION, functools.partial(_read, source, size, needs, 0, None))
        ]
    cuts = [*range(0, size, piece_bytes), size]
    return [
        Piece(shard, end - start, functools.partial(_read, source, size, needs, start, end))
        for start, end in itertools.pairwise(cuts)
    ]


def _read(
    source: Source, size: int, needs: Needs, start: int, end: int | None, batch_tokens: int
) -> Iterator[Rows]:
    with streams.open_text(source, size) as text:
        if start:
            text.seek(start - 1)
            text.readline(min(size, end or size) - start + 1)
        first = text.tell() if end else 0
        length = None if end is None else end - first

        def lines_before() -> int:
            if first:
                text.seek(0)
            blocks = (text.read(min(1 << 20, first - done)) for done in range(0, first, 1 << 20))
            return sum(block.count(b"\n") for block in blocks)

        yield from read_lines(text, source, needs, batch_tokens, length, lines_before)


def read_lines(
    text: io.BufferedIOBase,
    source: Source,
    needs: Needs,
    batch_tokens: int,
    length: int | None = None,
    lines_before: Callable[[], int] = int,
) -> Iterator[Rows]:
    """Read the lines that start in the next `length` bytes, or all of them."""
    decoder = RowDecoder(source, needs, "line")
    done = 0
    for batch in _batches(text, length, batch_tokens * BYTES_PER_TOKEN):
        if len(batch[-1]) > MAX_LINE_BYTES and len(batch[-1].rstrip(b"\r\n")) > MAX_LINE_BYTES:
            line = lines_before() + done + len(batch)
            cause = f"line {line} is longer than {MAX_LINE_BYTES >> 20} MiB"
            raise source.failure("invalid_input", cause, line=line)
        yield _decode(batch, decoder, done, lines_before)
        done += len(batch)


def _batches(text: io.BufferedIOBase, length: int | None, batch_bytes: int) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    taken = 0
    full_at = batch_bytes
    while (length is None or taken < length) and (line := text.readline(MAX_LINE_BYTES + 2)):
        batch.append(line)
        taken += len(line)
        if taken >= full_at or len(batch) == _MAX_BATCH_LINES:
            yield batch
            batch, full_at = [], taken + batch_bytes
    if batch:
        yield batch


def _decode(batch: list[bytes], decoder: RowDecoder, done: int, lines_before: Callable[[], int]) -> Rows:
    kept = [index for index, line in enumerate(batch) if not line.isspace()]
    records = decoder.decode(
        [batch[index] for index in kept], lambda row: lines_before() + done + kept[row] + 1
    )
    return gather(records, len(batch), None if len(kept) == len(batch) else np.array(kept, np.int64))
