"""Between Arrow and numpy, without a copy where the layout allows.

`pa.array`, `pa.scalar` and `to_numpy` import pandas if it is installed, which takes longer than many a whole
comparison. So does a Python value as an argument of `pyarrow.compute`. This package uses these instead.
"""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from json_regress_tensor.api import Array

Cells = Any
"""A `pyarrow.Array`: some consecutive cells of one column."""
TEXT = pa.large_string()


def numbers_of(cells: Cells) -> Array:
    """The numbers that an array of numbers or times stores. Those under a null mean nothing."""
    kind = cells.type
    letter = "f" if pa.types.is_floating(kind) else "u" if pa.types.is_unsigned_integer(kind) else "i"
    dtype = np.dtype(f"{letter}{kind.byte_width}")
    if not len(cells):
        return np.empty(0, dtype)
    return np.frombuffer(cells.buffers()[1], dtype, len(cells), cells.offset * dtype.itemsize)


def text_of(cells: Cells) -> tuple[Array, Array]:
    """For an array of `TEXT`: where each cell starts and the last one ends, in their bytes; and those."""
    _, offsets_buffer, text = cells.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int64, len(cells) + 1, cells.offset * 8)
    return offsets - offsets[0], np.frombuffer(text or b"", np.uint8)[offsets[0] : offsets[-1]]


def mask_of(flags: Cells) -> Array:
    """An array of booleans as a mask, in which a null is false."""
    if flags.null_count:
        flags = pc.and_kleene(flags, flags.is_valid())
    return numbers_of(flags.cast(pa.uint8())).view(bool)


def from_numpy(values: Array) -> Cells:
    if values.dtype == bool:
        bits = pa.py_buffer(np.packbits(values, bitorder="little"))
        return pa.Array.from_buffers(pa.bool_(), len(values), [None, bits])
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def from_texts(texts: Iterable[str]) -> Cells:
    encoded = [text.encode(errors="backslashreplace") for text in texts]
    offsets = offsets_of(np.array([len(text) for text in encoded], np.int64))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(TEXT, len(encoded), buffers)


def repeated(text: str | None, count: int) -> Cells:
    return pa.nulls(count, TEXT) if text is None else pa.repeat(from_texts([text])[0], count)


def lengths_of(lists: Cells) -> Array:
    """How many elements each list has. A null has none."""
    lengths = numbers_of(pc.list_value_length(lists))
    return np.where(mask_of(lists.is_valid()), lengths, 0) if lists.null_count else lengths


def offsets_of(lengths: Array) -> Array:
    """Where each of some consecutive runs starts, and where the last ends: `[2, 3]` gives `[0, 2, 5]`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def joined(pieces: list[Cells], kind: Any) -> Cells:
    if len(pieces) == 1:
        return pieces[0]
    return pa.concat_arrays(pieces) if pieces else pa.nulls(0, kind)


class Joiner(threading.local):
    """Joins the pieces of one whole column after another, each over the thread's last one.

    Memory that is new to a process costs about as much as decoding does. So each piece is copied as it comes,
    and then freed for the next, and the columns share their buffers.
    """

    def __init__(self) -> None:
        self._values, self._text = np.empty(0, np.uint8), np.empty(0, np.uint8)

    def join(self, pieces: Iterable[Cells], kind: Any, rows: int) -> Cells:
        """`rows` cells in all. They are valid until this thread joins again."""
        is_text = kind == TEXT
        if not is_text and (not pa.types.is_primitive(kind) or kind in (pa.bool_(), pa.null())):
            return joined(list(pieces), kind)
        width = 8 if is_text else kind.byte_width
        self._values = _with_room(self._values, (rows + 1) * width, 0)
        values = self._values[: (rows + 1) * width].view(f"i{width}")
        validity, row, size = [], 0, 0
        for cells in filter(len, pieces):
            if is_text:
                offsets, text = text_of(cells)
                self._text = _with_room(self._text, size + len(text), size)
                self._text[size : size + len(text)] = text
                values[row : row + len(offsets)] = size + offsets
                size += len(text)
            else:
                values[row : row + len(cells)] = numbers_of(cells).view(values.dtype)
            validity.append(cells.is_valid())
            row += len(cells)
        if not row:
            return pa.nulls(0, kind)
        is_valid = pa.concat_arrays(validity)
        buffers = [is_valid.buffers()[1] if is_valid.false_count else None, pa.py_buffer(values)]
        return pa.Array.from_buffers(kind, row, [*buffers, pa.py_buffer(self._text)] if is_text else buffers)


def _with_room(buffer: Array, size: int, used: int) -> Array:
    """The buffer, or a larger one with its first `used` bytes. Memory costs nothing until it is written."""
    if size <= len(buffer):
        return buffer
    larger = np.empty(max(size, 4 * used), np.uint8)
    larger[:used] = buffer[:used]
    return larger


def in_step(*streams: Iterable[Cells]) -> Iterator[list[Cells]]:
    """Cut streams that hold equally many cells into pieces of one length, a piece of each at a time."""
    iterators = [filter(len, stream) for stream in streams]
    heads = [next(iterator, None) for iterator in iterators]
    while heads and all(head is not None for head in heads):
        pieces: list[Cells] = heads
        length = min(map(len, pieces))
        yield [piece.slice(0, length) for piece in pieces]
        heads = [
            piece.slice(length) if len(piece) > length else next(iterator, None)
            for piece, iterator in zip(pieces, iterators, strict=True)
        ]
    assert all(head is None for head in heads)
