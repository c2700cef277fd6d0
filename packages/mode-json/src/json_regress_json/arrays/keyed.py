"""Pairing the records that have the same key.

The keys `["a", "b", "c"]` of expected and `["c", "d", "a"]` of actual give the pairs (0, 2) and (2, 0), and
the lone records (1, None) and (None, 1). Only the keys are looked at, so the records may stay in a file.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import chain, count, repeat

from json_regress.plugin import Failure, Source
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs, Side
from json_regress_json.compare.children import Couple

Keys = Sequence[Hashable | None]
"""The key of each record, or None for one that lacks it."""


def pair_by_key(
    keys: tuple[Keys, Keys], arrays: Pairs, position: int, sources: tuple[Source, Source]
) -> Iterator[Couple]:
    """The `Pairing` of the array at `position`, in the order of expected. It refuses a bad key at once."""
    expected = _indices_by_key(keys[EXPECTED], arrays, position, EXPECTED, sources[EXPECTED])
    actual = _indices_by_key(keys[ACTUAL], arrays, position, ACTUAL, sources[ACTUAL])
    indices, partners = list(expected.values()), list(map(actual.get, expected))
    left_over: set[int] = set()
    if len(partners) - partners.count(None) < len(keys[ACTUAL]):
        # An ignored record that has no partner stands for whatever actual has in its place.
        paired = (i for i, j in zip(indices, partners, strict=True) if j is not None)
        excused = arrays.scope.ignored_indices.difference(paired)
        left_over.update(range(len(keys[ACTUAL])))
        left_over.difference_update(partners, excused)
    return chain(zip(indices, partners, strict=True), zip(repeat(None), sorted(left_over)))


def _indices_by_key(
    keys: Keys, arrays: Pairs, position: int, side: Side, source: Source
) -> dict[Hashable, int]:
    """Each record's index, by its key. An ignored record need have no key of its own."""
    scope = arrays.scope
    all_ignored = scope.child().ignored
    if not (all_ignored or scope.ignored_indices):
        indices = dict(zip(keys, count()))
        if len(indices) == len(keys) and None not in indices:
            return indices
    names = scope.arrays[0].keys

    def refusal(index: int, fault: str) -> Failure:
        path = f"{arrays.path(position, side)}/{index}"
        message = f"the array is paired by {', '.join(map(repr, names))}, but the record at {path} {fault}"
        return source.failure("invalid_input", message, path=path)

    indices = {}
    ignored: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        if all_ignored or index in scope.ignored_indices:
            if key is not None:
                ignored.setdefault(key, index)
        elif key is None:
            members = "that member" if len(names) == 1 else "those members"
            raise refusal(index, f"is not an object with {members}")
        elif indices.setdefault(key, index) != index:
            raise refusal(index, f"has the same key as the one at index {indices[key]}")
    return ignored | indices
