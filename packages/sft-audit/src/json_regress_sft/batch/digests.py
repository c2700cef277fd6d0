"""128-bit digests, by which sources and samples are compared once their tokens are gone."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from json_regress_sft.data.rows import INTERVALS, Rows
from json_regress_sft.runs import Ints

DIGEST = np.dtype("V16")
Digests = NDArray[np.void]


def digest_slices(values: Ints, starts: Ints, ends: Ints) -> Digests:
    """A digest of each `values[start:end]`, which does not depend on the width of the integers."""
    slices = map(slice, starts.tolist(), ends.tolist())
    # Ids and labels nearly always fit four bytes.
    narrow = np.ascontiguousarray(values, "<i4")
    if np.can_cast(values.dtype, narrow.dtype) or np.array_equal(narrow, values):
        return _digests(map(narrow.data.__getitem__, slices))
    # With one byte more, the text of a wide slice has a length that no narrow one has.
    return _digests(
        narrow[part]
        if np.array_equal(narrow[part], values[part])
        else b"w" + values[part].astype("<i8").tobytes()
        for part in slices
    )


def digest_columns(rows: Rows) -> dict[str, Digests]:
    """For each column that was read, a digest of each row's value. It is zero where a row has none."""
    columns = {}
    for name, column in rows.arrays.items():
        columns[name] = np.zeros(len(rows), DIGEST)
        starts, ends = column.offsets[:-1][column.present], column.offsets[1:][column.present]
        columns[name][column.present] = digest_slices(column.values, starts, ends)
    for name, intervals in zip(INTERVALS, (rows.spans, rows.segments), strict=True):
        if by_row := intervals.by_row():
            columns[name] = np.zeros(len(rows), DIGEST)
            columns[name][list(by_row)] = _digests(ascii(own).encode() for own in by_row.values())
    for name in set().union(*rows.others):
        present = [name in own for own in rows.others]
        columns[name] = np.zeros(len(rows), DIGEST)
        columns[name][present] = _digests(own[name] for own in rows.others if name in own)
    return columns


def quick_hashes(ids: Ints, starts: Ints, ends: Ints) -> Ints:
    """A well-mixed number for each text, from its length and the sum of its ids. No text is empty.

    Different texts may share one, so it serves to sample and to count, and never to decide a finding.
    """
    edges = np.stack([starts, ends], axis=1).ravel()
    # Sums of 32 bits may wrap, which loses nothing that the hash takes.
    sums = np.add.reduceat(ids, edges[edges < len(ids)], dtype=np.result_type(ids, np.int32))[::2]
    mixed = sums.astype(np.uint32) + ((ends - starts).astype(np.uint64) << np.uint64(32))
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(multiplier)
    return (mixed >> np.uint64(1)).astype(np.int64)


def _digests(parts: Iterable[Any]) -> Digests:
    return np.frombuffer(b"".join(map(xxh3_128_digest, parts)), DIGEST)
