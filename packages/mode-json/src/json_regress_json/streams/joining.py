"""Pairing the records of two files by key, in the workers, a partition of the keys at a time.

A look-up among a million keys spends most of its time waiting for memory, and one among thousands does not.
So keys are partitioned by a hash as each block is indexed, and equal keys meet in one partition. With
`a, b, c` in expected and `c, d, a` in actual:

    partition   expected     actual       gives
    0           a at 0       a at 2       the pair (0, 2), unless their digests are equal
    1           b 1, c 2     c 0, d 1     (2, 0) likewise, and the lone records (1, None) and (None, 1)

This is only for files in which each record has a key of its own. `pair_by_key` knows what to do with others.
"""

from array import array
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain, compress, count, repeat
from operator import ne
from typing import NamedTuple
from zlib import crc32

import msgspec

from json_regress.plugin import Executor
from json_regress_json.compare.children import Couple

_PARTITIONS = 32
_NO_PARTNER = -1

_Columns = tuple[list[int], list[bytes], list[bytes]]
"""Of some records, the indices, the keys and the digests. A record that lacks its key has an empty one."""
_Partition = list[tuple[int, bytes]]
"""For each block, the index of its first record, and its columns in this partition as MessagePack."""

_unpack: Callable[[bytes], _Columns] = msgspec.msgpack.decode


def partitioned(keys: list[bytes], digests: list[bytes]) -> list[bytes]:
    """The records of one block, for `Keys.add`."""
    positions: list[list[int]] = [[] for _ in range(_PARTITIONS)]
    for position, code in enumerate(map(crc32, keys)):
        positions[code % _PARTITIONS].append(position)
    return [
        msgspec.msgpack.encode((chosen, [keys[at] for at in chosen], [digests[at] for at in chosen]))
        for chosen in positions
    ]


class Keys:
    """The keys of one file."""

    def __init__(self) -> None:
        self.partitions: list[_Partition] = [[] for _ in range(_PARTITIONS)]
        self.length = 0

    def add(self, block: list[bytes], length: int) -> None:
        for partition, packed in zip(self.partitions, block, strict=True):
            partition.append((self.length, packed))
        self.length += length

    def in_order(self) -> list[bytes | None]:
        """The key of each record, or None for one that lacks it."""
        ordered: list[bytes | None] = [None] * self.length
        for indices, keys, _ in map(_columns, self.partitions):
            for index, key in zip(indices, keys, strict=True):
                ordered[index] = key or None
        return ordered


def _columns(partition: _Partition) -> _Columns:
    indices: list[int] = []
    keys: list[bytes] = []
    digests: list[bytes] = []
    for first, packed in partition:
        positions, block_keys, block_digests = _unpack(packed)
        indices += [first + position for position in positions]
        keys += block_keys
        digests += block_digests
    return indices, keys, digests


class _Joined(NamedTuple):
    """What the walk has to look at in one partition."""

    indices: "array[int]"
    partners: "array[int]"
    only_in_actual: list[int]


def join(
    expected: Keys, actual: Keys, kept: Collection[int], executor: Executor, size: int
) -> Iterator[Couple] | None:
    """What `pair_by_key` would give, less the pairs of equal text whose index in expected is not `kept`.

    None if a key is missing or repeated. `size` is that of the files.
    """
    partners = array("q", [_NO_PARTNER]) * expected.length
    chosen = bytearray(expected.length)
    only_in_actual: list[int] = []
    partitions = zip(expected.partitions, actual.partitions, strict=True)
    for joined in executor.map(partial(_joined, kept), partitions, size):
        if joined is None:
            return None
        for i, j in zip(joined.indices, joined.partners, strict=True):
            partners[i] = j
            chosen[i] = True
        only_in_actual += joined.only_in_actual
    in_expected = ((i, None if j == _NO_PARTNER else j) for i, j in compress(enumerate(partners), chosen))
    return chain(in_expected, zip(repeat(None), sorted(only_in_actual)))


def _joined(kept: Collection[int], sides: tuple[_Partition, _Partition]) -> _Joined | None:
    (indices, keys, digests), (actual_indices, actual_keys, actual_digests) = map(_columns, sides)
    waiting = dict(zip(actual_keys, count()))
    if len(waiting) < len(actual_keys) or len(set(keys)) < len(keys) or not (all(keys) and all(actual_keys)):
        return None
    # A record that is alone faces one more, which stands last and has no index and no text.
    actual_indices.append(_NO_PARTNER)
    actual_digests.append(b"")
    facing = list(map(waiting.pop, keys, repeat(len(actual_keys))))
    chosen = list(map(ne, digests, map(actual_digests.__getitem__, facing)))
    if kept:
        chosen = [differs or i in kept for differs, i in zip(chosen, indices, strict=True)]
    return _Joined(
        array("q", compress(indices, chosen)),
        array("q", [actual_indices[at] for at in compress(facing, chosen)]),
        [actual_indices[at] for at in waiting.values()],
    )
