"""JSON Lines as pieces of rows: one piece for each byte range, or for each file that has none."""

import codecs
import functools
import io
from collections.abc import Callable, Iterator

import numpy as np

from json_regress import inputs
from json_regress.plugin import Source
from json_regress_sft.contract import MAX_LINE_BYTES
from json_regress_sft.data.json_rows import BYTES_PER_TOKEN, RowDecoder, oversized_row
from json_regress_sft.data.records import gather
from json_regress_sft.data.rows import Needs, Piece, Rows

_USUAL_COMPRESSION = 4
_MAX_BATCH_LINES = 20_000
# One oversized row of a single repeated token must get its finding, however well it compresses.
_FREE_BYTES = 2 * MAX_LINE_BYTES


def pieces(file: inputs.Snapshot, shard: int, needs: Needs, piece_bytes: int) -> list[Piece]:
    read = functools.partial(_read_file, file, needs)
    ranges = inputs.byte_ranges(file.source, file.size, piece_bytes)
    if ranges is None:
        return [Piece(shard, file.size * _USUAL_COMPRESSION, functools.partial(read, None))]
    return [Piece(shard, part.end - part.start, functools.partial(read, part)) for part in ranges]


def _read_file(
    file: inputs.Snapshot, needs: Needs, within: inputs.ByteRange | None, batch_tokens: int
) -> Iterator[Rows]:
    with file, inputs.open_text(file.source, _FREE_BYTES) as text:
        yield from read_lines(text, file.source, needs, batch_tokens, within)


def read_lines(
    text: io.BufferedReader,
    source: Source,
    needs: Needs,
    batch_tokens: int,
    within: inputs.ByteRange | None = None,
) -> Iterator[Rows]:
    """Read the lines of `text`, or those `within` a range of it, about `batch_tokens` at a time."""
    decoder = RowDecoder(source, needs, "line")
    done = 0

    def line_number(index_in_batch: int) -> int:
        return inputs.lines_before(source, within) + done + index_in_batch + 1

    try:
        for block in inputs.line_blocks(text, batch_tokens * BYTES_PER_TOKEN, MAX_LINE_BYTES, within):
            # This finds line ends several times faster than `bytes.split`, and copies no lone line.
            lines = list(io.BytesIO(block))
            for start in range(0, len(lines), _MAX_BATCH_LINES):
                batch = lines[start : start + _MAX_BATCH_LINES]
                yield _to_rows(batch, decoder, line_number)
                done += len(batch)
    except inputs.LineTooLong as error:
        raise error.failure(source, line_number(0)) from None


def _to_rows(lines: list[bytes], decoder: RowDecoder, line_number: Callable[[int], int]) -> Rows:
    # A line that is long enough to be oversized comes in a block of its own.
    if len(lines) == 1 and (stand_in := oversized_row(lines[0])) is not None:
        return stand_in
    kept = [index for index, line in enumerate(lines) if not line.isspace()]
    records = decoder.decode([lines[index] for index in kept], lambda row: line_number(kept[row]))
    return gather(records, len(lines), None if len(kept) == len(lines) else np.array(kept, np.int64))


def count_utf16_units(source: Source, most: int) -> int:
    """The length of a file's text in UTF-16 code units. Reading stops soon after `most`."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    units = 0
    with inputs.open_text(source, _FREE_BYTES) as text:
        while units <= most and (block := text.read(1 << 16)):
            units += utf16_length(decoder.decode(block))
    return units


def utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le", "surrogatepass")) // 2
