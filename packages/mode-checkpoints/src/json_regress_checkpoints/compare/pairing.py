"""The third stage: whether two bundles hold the same checkpoints, in the same order and positions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from json_regress.plugin import Failure, Findings
from json_regress_checkpoints.format.manifest import Position
from json_regress_checkpoints.format.reading import Recording
from json_regress_tensor.api import Names


class Pairing(NamedTuple):
    partners: dict[int, int]
    """Each expected checkpoint's index in the actual bundle, in the expected order."""
    ignored: int
    """How many checkpoints were left out, counting a position on both sides once."""


def location(index: int, position: Position) -> dict[str, Any]:
    return {
        "path": f"/checkpoints/{index}/tensor",
        "checkpoint_index": index,
        "checkpoint_id": position.id,
        **_place(position),
    }


def pair_checkpoints(
    expected: Recording, actual: Recording, names: Names, rename: dict[str, str], findings: Findings
) -> Pairing:
    ignored: set[tuple[str, int, str]] = set()
    ours = _kept(expected, names, {}, ignored)
    theirs = _kept(actual, names, rename, ignored)
    if not ours and not theirs:
        if ignored:
            raise Failure("invalid_rules", "ignore: every layer is left out, so nothing would be compared")
        raise expected.source.failure("invalid_input", "neither side holds a checkpoint: nothing to compare")
    partners = _partners(ours, theirs, actual, rename)
    for code, where, details in _disagreements(ours, theirs, partners, actual):
        if findings.room:
            findings.add(code, location(*where), details)
        else:
            findings.count()
    return Pairing(partners, len(ignored))


def _kept(
    bundle: Recording, names: Names, rename: dict[str, str], ignored: set[tuple[str, int, str]]
) -> dict[int, Position]:
    """The positions that are not ignored, under their new names, by index."""
    layers = {position.layer for position in bundle.positions}
    left_out = {layer for layer in layers if names.ignores(layer) or names.ignores(rename.get(layer, layer))}
    kept = {}
    for index, given in enumerate(bundle.positions):
        position = given
        if given.layer in rename:
            position = Position(given.id, given.episode_id, given.step, rename[given.layer])
        if given.layer in left_out:
            ignored.add(position.place)
        else:
            kept[index] = position
    return kept


def _partners(
    ours: dict[int, Position], theirs: dict[int, Position], actual: Recording, rename: dict[str, str]
) -> dict[int, int]:
    """Pair a renamed checkpoint by its episode, step and layer, and any other by its id."""
    by_id: dict[str, int] = {}
    by_place: dict[tuple[str, int, str], int] = {}
    for index, position in theirs.items():
        if actual.positions[index].layer in rename:
            by_place[position.place] = index
        else:
            by_id[position.id] = index
    for index in by_id.values() if by_place else ():
        if theirs[index].place in by_place:
            message = f"rename: two checkpoints in one step of {actual.source.name} would be named"
            raise Failure("invalid_rules", f"{message} {theirs[index].layer!r}")
    found = (
        (index, by_place.get(position.place, by_id.get(position.id))) for index, position in ours.items()
    )
    return {index: partner for index, partner in found if partner is not None}


def _disagreements(
    ours: dict[int, Position], theirs: dict[int, Position], partners: dict[int, int], actual: Recording
) -> Iterator[tuple[str, tuple[int, Position], dict[str, Any]]]:
    shared = {position.layer for position in ours.values()} & {position.layer for position in theirs.values()}
    # Order is judged among the checkpoints that both sides have, so one gap is one finding.
    in_order = iter(sorted(partners.values()))
    for index, position in ours.items():
        partner = partners.get(index)
        if partner is None:
            details = {"expected_index": index, "layer_on_both_sides": position.layer in shared}
            yield "missing_checkpoint", (index, position), details
            continue
        if partner != next(in_order):
            indices = {"expected_index": index, "actual_index": partner}
            yield "checkpoint_order_mismatch", (index, position), indices
        if position.place != theirs[partner].place:
            places = {"expected": _place(position), "actual": _place(theirs[partner])}
            yield "checkpoint_location_mismatch", (index, position), {**places, "actual_index": partner}
    for index in sorted(theirs.keys() - partners.values()):
        details = {"actual_index": index, "layer_on_both_sides": theirs[index].layer in shared}
        yield "unexpected_checkpoint", (index, actual.positions[index]), details


def _place(position: Position) -> dict[str, Any]:
    return {"episode_id": position.episode_id, "step": position.step, "layer": position.layer}
