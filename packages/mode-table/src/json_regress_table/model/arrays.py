"""Between Arrow and numpy, without a copy where the layout allows.

`pa.array`, `pa.scalar` and `to_numpy` import pandas if it is installed, which takes longer than many a whole
comparison. So does a Python value as an argument of `pyarrow.compute`. This package uses these instead.
"""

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
