"""Pairing records by the members that identify them."""

from msgspec import Raw, ValidationError

from json_regress.plugin import Failure
from json_regress_json.compare import raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs, Side
from json_regress_json.compare.children import Pairing
from json_regress_json.compare.context import Context
from json_regress_json.compare.leaves import Leaves

Key = tuple[bytes, ...]


def pair_by_key(
    arrays: Pairs,
    position: int,
    sides: tuple[list[Raw], list[Raw]],
    names: tuple[str, ...],
    context: Context,
) -> Pairing:
    expected, actual = (
        _index(arrays, position, side, sides[side], names, context) for side in (EXPECTED, ACTUAL)
    )
    pairing: list[tuple[int | None, int | None]] = [(i, actual.pop(key, None)) for key, i in expected.items()]
    paired = {i: j for i, j in pairing if j is not None}
    # An ignored record that has no partner stands for whatever actual has in its place.
    excused = {i for i in arrays.scope.indices if arrays.scope.child(i).ignored and i not in paired}
    left_over = set(range(len(sides[ACTUAL]))).difference(paired.values(), excused)
    return pairing + [(None, j) for j in sorted(left_over)]


def _index(
    arrays: Pairs, position: int, side: Side, records: list[Raw], names: tuple[str, ...], context: Context
) -> dict[Key, int]:
    """Each record's index, by its key. An ignored record need have no key of its own."""

    def refusal(index: int, fault: str) -> Failure:
        path = f"{arrays.path(position, side)}/{index}"
        message = f"the array is paired by {', '.join(map(repr, names))}, but the record at {path} {fault}"
        return context.sources[side].failure("invalid_input", message, path=path)

    scope = arrays.scope
    indices: dict[Key, int] = {}
    ignored: dict[Key, int] = {}
    for index, record in enumerate(records):
        key = _key(record, names, context.leaves)
        if scope.fields and scope.child(index).ignored:
            if key is not None:
                ignored.setdefault(key, index)
        elif key is None:
            raise refusal(
                index, "is not an object with " + ("that member" if len(names) == 1 else "those members")
            )
        elif indices.setdefault(key, index) != index:
            raise refusal(index, f"has the same key as the one at index {indices[key]}")
    return ignored | indices


def _key(record: Raw, names: tuple[str, ...], leaves: Leaves) -> Key | None:
    try:
        members = raw.open_object(record)
        return tuple([raw.canonical(leaves.plain(members[name])) for name in names])
    except (ValidationError, KeyError):
        return None
