"""Applying an `arrays` rule to a batch of arrays.

`keyed.py`, `aligned.py` and `unordered.py` hold the three ways.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

from msgspec import Raw, ValidationError

from json_regress.plugin import Failure
from json_regress_json.arrays.aligned import align
from json_regress_json.arrays.keyed import pair_by_key
from json_regress_json.arrays.unordered import Pair, UnorderedPairing
from json_regress_json.compare import raw
from json_regress_json.compare.batch import Pairs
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
        with within_work_limit(arrays):
            pairings = _unordered(arrays, sides, context, trial)
    # The walk opens only elements that have a partner, but a repeated key may be why these have none.
    alone = [expected[at][i] for at in pairings for i, j in pairings[at] if j is None and i is not None]
    alone += [actual[at][j] for at in pairings for i, j in pairings[at] if i is None and j is not None]
    raw.refuse_repeated_keys(alone)
    return pairings


@contextlib.contextmanager
def within_work_limit(arrays: Pairs) -> Iterator[None]:
    """Word the failure of a search among the unordered elements of these arrays that takes too long."""
    try:
        yield
    except OutOfWork:
        message = (
            f"pairing the unordered elements at {arrays.pattern()} is past the work limit: too many of "
            'them differ only where a rule lets them; pair them with "match": "key", or tighten the '
            "rules inside"
        )
        raise Failure("invalid_input", message, {"path": arrays.path(0)}) from None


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
    names = arrays.scope.arrays[0].keys
    expected, actual = ([_key_of(record, names, context) for record in records] for records in sides)
    return list(pair_by_key((expected, actual), arrays, position, context.sources))


def _key_of(record: Raw, names: tuple[str, ...], context: Context) -> _Key | None:
    try:
        members = raw.open_object(record)
        return tuple([raw.canonical(context.leaves.plain(members[name])) for name in names])
    except (ValidationError, KeyError):
        return None
