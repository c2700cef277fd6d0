"""Applying an `arrays` rule to a batch of arrays."""

import functools
from typing import Protocol

from json_regress.plugin import Failure
from json_regress_json.arrays.aligned import align
from json_regress_json.arrays.keyed import pair_by_key
from json_regress_json.arrays.unordered import Unordered
from json_regress_json.compare import raw
from json_regress_json.compare.batch import Pairs
from json_regress_json.compare.children import Elements, Pairing
from json_regress_json.compare.context import Context, OutOfWork
from json_regress_json.rules import ArrayRule


class Walker(Protocol):
    """What pairing needs of the walk that calls it."""

    context: Context

    def mismatches(
        self, arrays: Pairs, expected: Elements, actual: Elements, pairings: dict[int, Pairing]
    ) -> set[tuple[int, int, int]]: ...


def pair_elements(
    walk: Walker, arrays: Pairs, expected: Elements, actual: Elements, rule: ArrayRule
) -> dict[int, Pairing]:
    """By array, the pairs and unpaired elements that the walk has yet to compare or report."""
    pairings = _apply(walk, arrays, expected, actual, rule)
    # The walk opens only elements that have a partner, but a repeated key may be why these have none.
    alone = [expected[at][i] for at in pairings for i, j in pairings[at] if j is None and i is not None]
    alone += [actual[at][j] for at in pairings for i, j in pairings[at] if i is None and j is not None]
    raw.refuse_repeated_keys(alone)
    return pairings


def _apply(
    walk: Walker, arrays: Pairs, expected: Elements, actual: Elements, rule: ArrayRule
) -> dict[int, Pairing]:
    sides = list(enumerate(zip(expected, actual, strict=True)))
    if rule.match == "key":
        return {at: pair_by_key(arrays, at, both, rule.keys, walk.context) for at, both in sides}
    if rule.match == "aligned":
        return {at: align(old, new, arrays.scope, walk.context) for at, (old, new) in sides}
    try:
        return _unpaired(walk, arrays, expected, actual)
    except OutOfWork:
        message = (
            f"pairing the unordered elements at {arrays.pattern()} is past the work limit: too many of them "
            'differ only where a rule lets them; pair them with "match": "key", or tighten the rules inside'
        )
        raise Failure("invalid_input", message, {"path": arrays.path(0)}) from None


def _unpaired(walk: Walker, arrays: Pairs, expected: Elements, actual: Elements) -> dict[int, Pairing]:
    def try_pairs(at: int, pairs: list[tuple[int, int]]) -> set[tuple[int, int]]:
        return {(i, j) for _, i, j in walk.mismatches(arrays, expected, actual, {at: pairs})}

    scope = arrays.scope
    if scope.child().ignored:
        return {}
    searches = {
        at: Unordered(old, new, scope, walk.context)
        for at, (old, new) in enumerate(zip(expected, actual, strict=True))
        if scope.demands or scope.indices or not raw.same_texts(old, new)
    }
    suggestions: dict[int, Pairing] = {at: search.suggest() for at, search in searches.items()}
    for at, i, j in walk.mismatches(arrays, expected, actual, suggestions):
        searches[at].reject(i, j)
    return {at: search.complete(functools.partial(try_pairs, at)) for at, search in searches.items()}
