"""Pairing the records of two files by key while the workers are still reading them.

Looking up a million keys takes as long as checking a file, so it is done as each block is indexed, and not
afterwards on one core. With the keys `a, b, c` in expected and `c, d, a` in actual:

    add_expected   a is at 0, b at 1, c at 2
    add_actual     the partners are [2, none, 0], and actual's record 1 is alone

This is only for files in which each record has a key of its own. `pair_by_key` knows what to do with others.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import compress, count

from json_regress_json.compare.children import Couple
from json_regress_json.streams.records import Records

_NO_PARTNER = -1


class KeyJoin:
    """Hears of all the records of expected, and then of those of actual."""

    def __init__(self) -> None:
        self._indices: dict[bytes | None, int] = {}
        self._partners = array("q")
        self._differs = bytearray()
        """For each record of expected, whether its partner, if any, has another text."""
        self._only_in_actual: dict[bytes | None, int] = {}
        self._repeats_key = False

    def add_expected(self, expected: Records, first: int) -> None:
        """Take note of the records from the index `first` on."""
        keys = expected.keys[first:]
        self._indices.update(zip(keys, count(first)))
        self._repeats_key |= len(self._indices) < len(expected)
        self._partners.extend([_NO_PARTNER] * len(keys))
        self._differs.extend([True] * len(keys))

    def add_actual(self, expected: Records, actual: Records, first: int) -> None:
        """Find partners for the records from the index `first` on."""
        keys = actual.keys[first:]
        # The processor overlaps its waits for memory if the look-ups come together.
        indices = list(map(self._indices.get, keys))
        for j, key, i in zip(count(first), keys, indices):
            if i is None:
                self._repeats_key |= self._only_in_actual.setdefault(key, j) != j
            elif self._partners[i] == _NO_PARTNER:
                self._partners[i] = j
                self._differs[i] = not expected.has_same_text(i, actual, j)
            else:
                self._repeats_key = True

    @property
    def has_unique_keys(self) -> bool:
        return not (self._repeats_key or None in self._indices or None in self._only_in_actual)

    def pairing(self, kept: Iterable[int]) -> Iterator[Couple]:
        """What `pair_by_key` would give, less the pairs of equal text whose `i` is not `kept`."""
        chosen = self._differs.copy()
        for i in kept:
            if i < len(chosen):
                chosen[i] = True
        for i, j in compress(enumerate(self._partners), chosen):
            yield i, None if j == _NO_PARTNER else j
        for j in self._only_in_actual.values():
            yield None, j
