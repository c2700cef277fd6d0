"""The third stage: whether two recordings hold the same checkpoints, in the same order and places.

Checkpoints pair by id. A renamed one pairs by its episode, step and new layer name instead, since
another framework's ids say nothing. With `rename = {"fc": "b"}`:

    expected    a   b   c   d
    actual      a   fc  d   x        a, b and d pair; c is missing, and x is unexpected

Order is judged only among those that pair, so the gap at c does not put d out of order.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from json_regress.plugin import Failure, Findings
from json_regress_checkpoints.compare.findings import Location, Missing, Moved, OutOfOrder, Place, Unexpected
from json_regress_checkpoints.format.manifest import Position
from json_regress_checkpoints.format.reading import Recording
from json_regress_tensor.api import Names

_Kept = dict[int, Position]
"""The positions of one side that are not ignored, under their new names, by index."""


class Pairing(NamedTuple):
    partners: dict[int, int]
    """Each expected checkpoint's index in the actual recording, in the expected order."""
    ignored: int
    """How many checkpoints were left out, counting a place that is on both sides once."""


def pair_checkpoints(
    expected: Recording, actual: Recording, names: Names, rename: dict[str, str], findings: Findings
) -> Pairing:
    """Add a finding for each checkpoint that has no partner, or whose partner is elsewhere."""
    expected_kept, expected_ignored = _split(expected, names, {})
    actual_kept, actual_ignored = _split(actual, names, rename)
    ignored = len({position.place for position in (*expected_ignored, *actual_ignored)})
    if not expected_kept and not actual_kept:
        if ignored:
            raise Failure("invalid_rules", "ignore: every layer is left out, so nothing would be compared")
        raise expected.source.failure("invalid_input", "neither side holds a checkpoint: nothing to compare")
    partners = _partners(expected_kept, actual_kept, actual, rename)
    for code, index, position, details in _disagreements(expected_kept, actual_kept, partners, actual):
        if findings.room:
            findings.add(code, Location.of(index, position), details)
        else:
            findings.count()
    return Pairing(partners, ignored)


def _split(recording: Recording, names: Names, rename: dict[str, str]) -> tuple[_Kept, list[Position]]:
    """The positions that are kept and those that are ignored, by either their old or their new name."""
    layers = {position.layer for position in recording.positions}
    left_out = {layer for layer in layers if names.ignores(layer) or names.ignores(rename.get(layer, layer))}
    kept, ignored = {}, []
    for index, given in enumerate(recording.positions):
        position = (
            msgspec.structs.replace(given, layer=rename[given.layer]) if given.layer in rename else given
        )
        if given.layer in left_out:
            ignored.append(position)
        else:
            kept[index] = position
    return kept, ignored


def _partners(expected: _Kept, actual: _Kept, recording: Recording, rename: dict[str, str]) -> dict[int, int]:
    """`recording` is the actual one, which still has the old names."""
    by_id, by_place = {}, {}
    for index, position in actual.items():
        if recording.positions[index].layer in rename:
            by_place[position.place] = index
        else:
            by_id[position.id] = index
    if by_place:
        for index in by_id.values():
            if actual[index].place in by_place:
                message = f"rename: two checkpoints in one step of {recording.source.name} would be named"
                raise Failure("invalid_rules", f"{message} {actual[index].layer!r}")
    partners = {}
    for index, position in expected.items():
        partner = by_place.get(position.place, by_id.get(position.id))
        if partner is not None:
            partners[index] = partner
    return partners


def _disagreements(
    expected: _Kept, actual: _Kept, partners: dict[int, int], recording: Recording
) -> Iterator[tuple[str, int, Position, msgspec.Struct]]:
    """A finding's code, the index and position that it is at, and its details."""
    shared = {position.layer for position in expected.values()} & {p.layer for p in actual.values()}
    in_order = iter(sorted(partners.values()))
    for index, position in expected.items():
        partner = partners.get(index)
        if partner is None:
            yield "missing_checkpoint", index, position, Missing(index, position.layer in shared)
            continue
        if partner != next(in_order):
            yield "checkpoint_order_mismatch", index, position, OutOfOrder(index, partner)
        if position.place != actual[partner].place:
            moved = Moved(Place(*position.place), Place(*actual[partner].place), partner)
            yield "checkpoint_location_mismatch", index, position, moved
    for index in sorted(actual.keys() - partners.values()):
        unexpected = Unexpected(index, actual[index].layer in shared)
        yield "unexpected_checkpoint", index, recording.positions[index], unexpected
