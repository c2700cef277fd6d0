"""JSON Lines as pieces of rows: one piece for each byte range, or for each file that has none."""

import codecs
import functools
import io
from collections.abc import Iterator

from json_regress import inputs
from json_regress.plugin import Source
from json_regress_sft.contract import MAX_LINE_BYTES
from json_regress_sft.data.json_blocks import add_block
from json_regress_sft.data.json_rows import BYTES_PER_TOKEN, RowDecoder, oversized_row
from json_regress_sft.data.records import RowsBuilder
from json_regress_sft.data.rows import Needs, Piece, Rows

_USUAL_COMPRESSION = 4
_MAX_BATCH_LINES = 20_000
_BLOCK_BYTES = 1 << 18
"""Text is read in blocks that stay in the cache while they are parsed. A batch has many."""
# One oversized row of a single repeated token must get its finding, however well it compresses.
_FREE_BYTES = 2 * MAX_LINE_BYTES


def pieces(file: inputs.Snapshot, shard: int, needs: Needs, piece_bytes: int) -> list[Piece]:
    read = functools.partial(_read_file, file, needs)
    return [Piece(shard, size, functools.partial(read, part)) for part, size in parts(file, piece_bytes)]


def parts(file: inputs.Snapshot, piece_bytes: int) -> list[tuple[inputs.ByteRange | None, int]]:
    """The file's byte ranges, each with the size of its text. None is all of a file that cannot be split."""
    ranges = inputs.byte_ranges(file.source, file.size, piece_bytes)
    if ranges is None:
        return [(None, file.size * _USUAL_COMPRESSION)]
    return [(part, part.end - part.start) for part in ranges]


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
    batch_bytes = batch_tokens * BYTES_PER_TOKEN
    builder, blank_lines = RowsBuilder(), list[int]()
    done = held_bytes = 0
    is_regular = True

    def line_number() -> int:
        return inputs.lines_before(source, within) + done + builder.count + len(blank_lines) + 1

    try:
        for block in inputs.line_blocks(text, min(batch_bytes, _BLOCK_BYTES), MAX_LINE_BYTES, within):
            # A line that is long enough to be oversized comes in a block of its own.
            stand_in = oversized_row(block)
            # Where one block cannot be read whole, the next is likely to be the same.
            is_regular = is_regular and stand_in is None and add_block(block, decoder, builder)
            if stand_in is None and not is_regular:
                # This finds line ends several times faster than `bytes.split`, and copies no lone line.
                for line in io.BytesIO(block):
                    if line.isspace():
                        blank_lines.append(builder.count + len(blank_lines))
                    else:
                        builder.add(decoder.decode(line, line_number))
            # A block that was read whole has narrower integers, so a batch has room for twice the text.
            held_bytes += len(block) // 2 if is_regular else len(block)
            held_lines = builder.count + len(blank_lines)
            is_full = held_bytes >= batch_bytes or held_lines >= _MAX_BATCH_LINES
            if held_lines and (is_full or stand_in is not None):
                yield builder.build(blank_lines)
                builder, blank_lines = RowsBuilder(), []
                done, held_bytes = done + held_lines, 0
            if stand_in is not None:
                yield stand_in
                done += 1
    except inputs.LineTooLong as error:
        raise error.failure(source, line_number()) from None
    if builder.count or blank_lines:
        yield builder.build(blank_lines)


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
