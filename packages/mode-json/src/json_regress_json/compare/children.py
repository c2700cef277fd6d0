"""From a batch of containers to the batches of their children."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

from msgspec import Raw

from json_regress_json.compare.batch import Pairs

Members = list[dict[str, Raw]]
Column = tuple[str, list[Raw | None], list[Raw | None]]
"""A key, and its value in each object of expected and of actual."""
Elements = list[list[Raw]]
Couple = tuple[int | None, int | None]
"""An index in expected, and one in actual. None stands opposite an unpaired element."""
Pairing = Sequence[Couple]
"""For one array."""

# Objects with more names than this are taken for maps, whose keys are data.
FEW_NAMES = 64
_COMMON = 8
# No rule names this step.
_NO_INDEX = -1


def members(objects: Pairs, expected: Members, actual: Members) -> Iterator[Pairs]:
    """One batch for each key that records share, and one for all the other members.

    `expected` and `actual` are the batch's objects, opened.
    """
    names = set[str]().union(*expected, *actual)
    shared = names if len(names) <= FEW_NAMES else _common_names(expected)
    columns = ((name, _column(expected, name), _column(actual, name)) for name in sorted(shared))
    yield from by_column(objects, columns)
    if len(shared) < len(names):
        yield from _other_members(objects, expected, actual, shared).by_scope()


def by_column(objects: Pairs, columns: Iterable[Column]) -> Iterator[Pairs]:
    """One batch for each column, but for those that are equal text throughout."""
    for name, expected, actual in columns:
        scope = objects.scope.child(name)
        if scope.demands or expected != actual:
            yield Pairs(expected, actual, scope, objects, range(len(objects)), name)


def _common_names(objects: Members) -> set[str]:
    """The keys that enough objects have for a column to be worth its gaps."""
    if len(objects) < _COMMON:
        return set()
    counts = Counter(chain.from_iterable(objects))
    return {name for name, count in counts.items() if count >= max(_COMMON, len(objects) / _COMMON)}


def _column(objects: Members, name: str) -> list[Raw | None]:
    return list(map(dict.get, objects, repeat(name)))


def _other_members(objects: Pairs, expected: Members, actual: Members, columns: set[str]) -> Pairs:
    owners: list[int] = []
    steps: list[str] = []
    expected_values: list[Raw | None] = []
    actual_values: list[Raw | None] = []
    for owner, (expected_members, actual_members) in enumerate(zip(expected, actual, strict=True)):
        names = list(expected_members)
        if not columns and names == list(actual_members):
            expected_values += expected_members.values()
            actual_values += actual_members.values()
        else:
            names = [name for name in expected_members | actual_members if name not in columns]
            expected_values += map(expected_members.get, names)
            actual_values += map(actual_members.get, names)
        steps += names
        owners += repeat(owner, len(names))
    return Pairs(expected_values, actual_values, objects.scope.child(), objects, owners, steps)


def elements_by_index(arrays: Pairs, expected: Elements, actual: Elements, first: int = 0) -> Iterator[Pairs]:
    """`first` is the index at which the elements start, for a part of a streamed array."""
    lengths = list(map(max, map(len, expected), map(len, actual)))
    owners: Sequence[int] = bytes(lengths[0])  # all zeros, in a byte each
    steps: Sequence[int] = range(first, first + lengths[0])
    if len(arrays) > 1:
        owners = list(chain.from_iterable(map(repeat, range(len(arrays)), lengths)))
        steps = list(chain.from_iterable(map(range, lengths)))
    return Pairs(
        _padded(expected, lengths), _padded(actual, lengths), arrays.scope.child(), arrays, owners, steps
    ).by_scope()


def _padded(arrays: Elements, lengths: list[int]) -> list[Any]:
    """The elements of all the arrays end to end, with None where one is shorter than its length."""
    if list(map(len, arrays)) == lengths:
        return arrays[0] if len(arrays) == 1 else list(chain.from_iterable(arrays))
    padded = (
        chain(items, repeat(None, length - len(items))) for items, length in zip(arrays, lengths, strict=True)
    )
    return list(chain.from_iterable(padded))


def elements_as_paired(
    arrays: Pairs, expected: Elements, actual: Elements, pairings: dict[int, Pairing]
) -> Iterator[Pairs]:
    """The pairs and lone elements of `pairings`, which is by each array's position in the batch."""
    owners: list[int] = []
    steps: list[Any] = []
    actual_steps: list[Any] = []
    expected_values: list[Raw | None] = []
    actual_values: list[Raw | None] = []
    for owner, pairing in pairings.items():
        own_steps, own_actual_steps = steps_as_paired(pairing, len(expected[owner]))
        owners += repeat(owner, len(pairing))
        steps += own_steps
        actual_steps += own_actual_steps
        expected_values += [None if i is None else expected[owner][i] for i, _ in pairing]
        actual_values += [None if j is None else actual[owner][j] for _, j in pairing]
    return Pairs(
        expected_values, actual_values, arrays.scope.child(), arrays, owners, steps, actual_steps
    ).by_scope()


def steps_as_paired(pairing: Pairing, expected_length: int) -> tuple[list[Any], list[Any]]:
    """Rules go by the index in expected. An element that only actual has goes by its own, if that is free."""
    taken = range(expected_length)
    steps = [(_NO_INDEX if j in taken else j) if i is None else i for i, j in pairing]
    return steps, [i if j is None else j for i, j in pairing]
