"""Numbering values, so that rows can be paired with integer arithmetic whatever their columns' types.

    city   ["Oslo", "Rome", null, "Oslo"]   ->  [0, 1, 2, 0]   of 3
    year   [2026,   2027,   2026, 2026]     ->  [0, 1, 0, 0]   of 2
    both   city * 2 + year                  ->  [0, 3, 4, 0]   of 6

Two codes are equal exactly if the values are, so no hash ever decides a match. `hashes` only shares the
rows of large tables among buckets.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from json_regress_table.model.arrays import (
    TEXT,
    Cells,
    from_numpy,
    lengths_of,
    mask_of,
    numbers_of,
    offsets_of,
)
from json_regress_tensor.api import Array

_ODD = np.uint64(0x9E3779B97F4A7C15)
_HASHING_BYTES = 100
"""About what coding takes for each value, if the values need a hash table and hardly repeat."""
_SAMPLE = 1 << 16


class TooLarge(Exception):
    """Some work would take so many `times` the memory that is allowed."""

    def __init__(self, times: float) -> None:
        self.times = times


class Codes(NamedTuple):
    """A code for each value, from 0 up to `size`. That is at most a few times the number of values."""

    values: Array
    size: int


def codes_of(cells: Cells, memory: float = math.inf) -> Codes:
    """Null equals null, NaN equals NaN, and zero equals negative zero.

    It raises `TooLarge` rather than build a hash table that would not fit in `memory` bytes.
    """
    kind = cells.type
    if cells.null_count == len(cells):
        return Codes(np.zeros(len(cells), np.int64), 1)
    if types.is_struct(kind):
        codes = codes_of(pa.nulls(len(cells)))
        for field in cells.flatten():
            codes = combined(codes, codes_of(field, memory), memory)
    elif types.is_large_list(kind):
        # The codes of a list's elements, side by side, are bytes that stand for the list.
        elements = codes_of(cells.flatten(), memory).values
        buffers = [
            None,
            pa.py_buffer(offsets_of(lengths_of(cells)) * elements.itemsize),
            pa.py_buffer(elements),
        ]
        codes = _by_dictionary(pa.Array.from_buffers(pa.large_binary(), len(cells), buffers), memory)
    elif types.is_primitive(kind):
        codes = _of_integers(_bits(cells), memory)
    else:
        return _by_dictionary(cells, memory)
    if not cells.null_count:
        return codes
    return Codes(np.where(mask_of(cells.is_valid()), codes.values, codes.size), codes.size + 1)


def combined(first: Codes, second: Codes, memory: float) -> Codes:
    """The codes of the pairs of values."""
    return _of_integers(first.values * second.size + second.values, memory)


def _of_integers(values: Array, memory: float) -> Codes:
    if not len(values):
        return Codes(values, 1)
    lowest = int(values.min())
    size = int(values.max()) - lowest + 1
    if size > 2 * len(values):
        return _by_dictionary(from_numpy(values), memory)
    return Codes(values - lowest if lowest else values, size)


def _by_dictionary(cells: Cells, memory: float) -> Codes:
    if (times := len(cells) * _HASHING_BYTES / memory) > 1:
        # The table has an entry for each distinct value, so a column of a few cities needs next to none.
        sample = cells[:_SAMPLE]
        if (times := times * len(pc.unique(sample)) / len(sample)) > 1:
            raise TooLarge(times)
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    return Codes(numbers_of(encoded.indices).astype(np.int64), len(encoded.dictionary))


def _bits(cells: Cells) -> Array:
    """An int64 for each number, time or bool, which is the same for equal values only."""
    if types.is_boolean(cells.type):
        return mask_of(cells).astype(np.int64)
    numbers = numbers_of(cells)
    if not types.is_floating(cells.type):
        return numbers.astype(np.int64, copy=False)
    with np.errstate(invalid="ignore"):
        doubles = numbers.astype(np.float64) + 0.0  # The sum turns negative zero into zero.
    return np.where(np.isnan(doubles), np.nan, doubles).view(np.int64)


def hashes(columns: list[Cells], rows: int) -> Array:
    """A uint64 for each row, which is the same for equal rows in any batch of either table."""
    mixed = np.zeros(rows, np.uint64)
    for cells in columns:
        mixed = (mixed + _hashes(cells)) * _ODD
        mixed ^= mixed >> np.uint64(29)
    return mixed


def _hashes(cells: Cells) -> Array:
    kind = cells.type
    if cells.null_count == len(cells):
        return np.zeros(len(cells), np.uint64)
    if types.is_struct(kind):
        found = hashes(cells.flatten(), len(cells))
    elif types.is_large_list(kind):
        elements = cells.flatten()
        sums = np.concatenate([np.zeros(1, np.uint64), hashes([elements], len(elements)).cumsum()])
        found = np.diff(sums[offsets_of(lengths_of(cells))])
    elif types.is_primitive(kind):
        found = _bits(cells).view(np.uint64)
    else:
        texts = (cells.cast(TEXT) if types.is_decimal(kind) else cells).view(pa.large_binary()).to_pylist()
        found = np.array([zlib.crc32(text or b"") for text in texts], np.uint64)
    return np.where(mask_of(cells.is_valid()), found, 0) if cells.null_count else found
