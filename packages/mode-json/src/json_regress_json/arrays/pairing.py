"""Applying an `arrays` rule to a batch of arrays.

Pairing by key is here. `aligned.py` and `unordered.py` hold the other two ways.
"""

import functools
from collections.abc import Callable

from msgspec import Raw, ValidationError

from json_regress.plugin import Failure
from json_regress_json.arrays.aligned import align
from json_regress_json.arrays.unordered import Pair, UnorderedPairing
from json_regress_json.compare import raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs, Side
from json_regress_json.compare.children import Elements, Pairing
from json_regress_json.compare.context import Context, OutOfWork

Trial = Callable[[dict[int, Pairing]], set[tuple[int, int, int]]]
"""Compares elements as paired, by array, without reporting. Returns (array, i, j) for those that differ."""

_Key = tuple[bytes, ...]


def pair_elements(
    arrays: Pairs, expected: Elements, actual: Elements, context: Context, trial: Trial
) -> dict[int, Pairing]:
    """For each array by its position, the pairs and lone elements that the walk has yet to look at."""
    (rule,) = arrays.scope.arrays
    sides = dict(enumerate(zip(expected, actual, strict=True)))
    if rule.match == "key":
        pairings = {at: _by_key(arrays, at, both, context) for at, both in sides.items()}
    elif rule.match == "aligned":
        pairings = {at: align(*both, arrays.scope, context) for at, both in sides.items()}
    else:
        try:
            pairings = _unordered(arrays, sides, context, trial)
        except OutOfWork:
            message = (
                f"pairing the unordered elements at {arrays.pattern()} is past the work limit: too many of "
                'them differ only where a rule lets them; pair them with "match": "key", or tighten the '
                "rules inside"
            )
            raise Failure("invalid_input", message, {"path": arrays.path(0)}) from None
    # The walk opens only elements that have a partner, but a repeated key may be why these have none.
    alone = [expected[at][i] for at in pairings for i, j in pairings[at] if j is None and i is not None]
    alone += [actual[at][j] for at in pairings for i, j in pairings[at] if i is None and j is not None]
    raw.refuse_repeated_keys(alone)
    return pairings


def _unordered(
    arrays: Pairs, sides: dict[int, tuple[list[Raw], list[Raw]]], context: Context, trial: Trial
) -> dict[int, Pairing]:
    def failing(at: int, pairs: list[Pair]) -> set[Pair]:
        return {(i, j) for _, i, j in trial({at: pairs})}

    scope = arrays.scope
    if scope.child().ignored:
        return {}
    searches = {
        at: UnorderedPairing(*both, scope, context)
        for at, both in sides.items()
        if scope.demands or scope.indices or not raw.same_texts(*both)
    }
    # One walk tries the suggestions for all the arrays, however small each is.
    for at, i, j in trial({at: search.suggest() for at, search in searches.items()}):
        searches[at].reject(i, j)
    return {at: search.complete(functools.partial(failing, at)) for at, search in searches.items()}


def _by_key(arrays: Pairs, position: int, sides: tuple[list[Raw], list[Raw]], context: Context) -> Pairing:
    expected = _indices_by_key(arrays, position, EXPECTED, sides[EXPECTED], context)
    actual = _indices_by_key(arrays, position, ACTUAL, sides[ACTUAL], context)
    pairing: list[tuple[int | None, int | None]] = [(i, actual.get(key)) for key, i in expected.items()]
    partners = {i: j for i, j in pairing if j is not None}
    # An ignored record that has no partner stands for whatever actual has in its place.
    excused = arrays.scope.ignored_indices.difference(partners)
    left_over = set(range(len(sides[ACTUAL]))).difference(partners.values(), excused)
    return pairing + [(None, j) for j in sorted(left_over)]


def _indices_by_key(
    arrays: Pairs, position: int, side: Side, records: list[Raw], context: Context
) -> dict[_Key, int]:
    """Each record's index, by its key. An ignored record need have no key of its own."""
    scope = arrays.scope
    names = scope.arrays[0].keys

    def refusal(index: int, fault: str) -> Failure:
        path = f"{arrays.path(position, side)}/{index}"
        message = f"the array is paired by {', '.join(map(repr, names))}, but the record at {path} {fault}"
        return context.sources[side].failure("invalid_input", message, path=path)

    all_ignored = scope.child().ignored
    indices: dict[_Key, int] = {}
    ignored: dict[_Key, int] = {}
    for index, record in enumerate(records):
        key = _key_of(record, names, context)
        if all_ignored or index in scope.ignored_indices:
            if key is not None:
                ignored.setdefault(key, index)
        elif key is None:
            members = "that member" if len(names) == 1 else "those members"
            raise refusal(index, f"is not an object with {members}")
        elif indices.setdefault(key, index) != index:
            raise refusal(index, f"has the same key as the one at index {indices[key]}")
    return ignored | indices


def _key_of(record: Raw, names: tuple[str, ...], context: Context) -> _Key | None:
    try:
        members = raw.open_object(record)
        return tuple([raw.canonical(context.leaves.plain(members[name])) for name in names])
    except (ValidationError, KeyError):
        return None
