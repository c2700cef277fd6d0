"""The third stage: which checkpoints of two recordings pair, and what to say of those that do not.

Checkpoints pair by id. A renamed one pairs by its episode, step and new layer name instead, since
another framework's ids say nothing. With `rename = {"fc": "b"}`:

    expected    a   b   c   d
    actual      a   fc  d   x        a, b and d pair; c is missing, and x is unexpected

Order is judged only among those that pair, so the gap at c does not put d out of order. Under
`unpaired="allow"` c is no finding, since it is an inner layer and a fault in it would show at d. But x is
one if the model returned it. Other ways to pair are in `partners` and `by_value`.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from json_regress.plugin import Failure
from json_regress_checkpoints.compare.by_value import pair_by_value
from json_regress_checkpoints.compare.end_to_end import Groups
from json_regress_checkpoints.compare.findings import (
    Missing,
    Moved,
    OutOfOrder,
    ReportedPlace,
    TooFewPairs,
    Unexpected,
)
from json_regress_checkpoints.compare.partners import Found, Partners, is_from_graph, is_input, is_output
from json_regress_checkpoints.format.manifest import END_TO_END, GRAD_NORM, OUTPUT, Position, without_wrappers
from json_regress_checkpoints.format.reading import Recording
from json_regress_checkpoints.format.redaction import is_ignored, refuse_one_sided_ignore
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import Names

_Kept = dict[int, Position]
"""The positions of one side that are not ignored, under their new names, by index."""

_LEAST_PAIRED = 0.02
_LONGEST_GAP = 0.75
"""Shares of the inner layers. A port that is compiled block by block pairs under a tenth, but evenly."""


class Disagreement(NamedTuple):
    code: str
    checkpoint: int
    """An index into actual for `unexpected_checkpoint`, and otherwise into expected."""
    position: Position
    details: msgspec.Struct


class Pairing:
    """The pairs of two recordings under some rules."""

    def __init__(self, expected: Recording, actual: Recording, rules: CheckpointRules, names: Names) -> None:
        self._recordings = expected, actual
        self._rules = rules
        self._expected, expected_ignored = _kept_and_ignored(expected, names, renames=False)
        self._actual, actual_ignored = _kept_and_ignored(actual, names, renames=True)
        ignored = (*expected_ignored, *actual_ignored)
        if ignored:
            refuse_one_sided_ignore(expected, actual, names)
        self.ignored = len({(each.episode_id, each.step, without_wrappers(each.layer)) for each in ignored})
        """How many checkpoints were left out, counting a place that is on both sides once."""
        if not self._expected and not self._actual:
            if self.ignored:
                raise Failure(
                    "invalid_rules", "ignore: every layer is left out, so nothing would be compared"
                )
            raise expected.source.failure(
                "invalid_input", "neither side holds a checkpoint: nothing to compare"
            )

        self._by_id = {} if self._goes_by_place() else _pair_by_id(self._expected, self._actual, actual)
        self.found = self._find_others()
        """The pairs that were not made by id, by expected index."""
        by_place = {index: found.indices[0] for index, found in self.found.items()}
        self.partners = dict(sorted((self._by_id | by_place).items())) if by_place else self._by_id
        """Each expected checkpoint's index in the actual recording, in the expected order."""
        self._used = {
            *self._by_id.values(),
            *(index for found in self.found.values() for index in found.indices),
        }
        if expected.followed:
            self._used |= _judged_end_to_end(self._actual, self._used)
        self._groups = Groups(self._expected[index] for index in self.partners)

    def unpaired_layers(self) -> tuple[list[str], list[str]]:
        """The names of each side that have a checkpoint without a partner.

        Under `unpaired="stop"` those that need one are findings, so only the others are given.
        """
        sides = []
        for recording, kept, paired in zip(
            self._recordings, (self._expected, self._actual), (self.partners, self._used), strict=True
        ):
            lone = [] if self._rules.unpaired == "stop" else self._lone(kept, paired)
            unpaired = [kept[index] for index in sorted(kept.keys() - paired)]
            groups = self._groups.never_asked_for(unpaired, in_any_step=self._rules.align == "tokens")
            groups += [position.layer for position in unpaired if self._is_spare_norm(position)]
            # They come first, since a summary shows only the first few names.
            sides.append(
                list(dict.fromkeys([*groups, *(recording.positions[index].layer for index in lone)]))
            )
        return sides[0], sides[1]

    def disagreements(self) -> Iterator[Disagreement]:
        """Each checkpoint whose partner is elsewhere, or that has none and needs one."""
        expected, actual = self._expected, self._actual
        missing, unexpected = set(self._lone(expected, self.partners)), self._lone(actual, self._used)
        if self._rules.unpaired == "allow":
            missing &= _required(expected, self.partners, _outputs(expected))
            outputs = {index for index, position in actual.items() if is_output(position.layer)}
            unexpected = sorted(_required(actual, self._used, outputs).intersection(unexpected))
        shared = {position.layer for position in expected.values()} & {p.layer for p in actual.values()}
        in_order = iter(sorted(self._by_id.values()))
        for index, position in expected.items():
            if index in missing:
                yield Disagreement(
                    "missing_checkpoint", index, position, Missing(index, position.layer in shared)
                )
            partner = self._by_id.get(index)
            if partner is None:
                continue
            if partner != next(in_order):
                yield Disagreement("checkpoint_order_mismatch", index, position, OutOfOrder(index, partner))
            if position.place != actual[partner].place:
                moved = Moved(ReportedPlace(*position.place), ReportedPlace(*actual[partner].place), partner)
                yield Disagreement("checkpoint_location_mismatch", index, position, moved)
        for index in unexpected:
            details = Unexpected(index, actual[index].layer in shared)
            yield Disagreement("unexpected_checkpoint", index, self._recordings[1].positions[index], details)

    def too_few(self) -> TooFewPairs | None:
        """Whether `unpaired="allow"` would leave most of the model unchecked."""
        if self._rules.unpaired != "allow":
            return None
        if too_few := _too_few("expected", self._expected, self.partners):
            return too_few
        # A reference that followed was recorded at the layers that its user chose.
        return None if self._recordings[0].followed else _too_few("actual", self._actual, self._used)

    def _goes_by_place(self) -> bool:
        """Whether ids and order say nothing, since the two sides come from different programs."""
        expected, actual = self._recordings
        if expected.followed or self._rules.pairing == "values" or self._rules.align == "tokens":
            return True
        return self._rules.unpaired != "stop" and is_from_graph(expected) != is_from_graph(actual)

    def _find_others(self) -> dict[int, Found]:
        (expected, actual), rules = self._recordings, self._rules
        wanted = [index for index in self._expected if index not in self._by_id]
        taken = set(self._by_id.values())
        if not wanted or len(taken) == len(self._actual):
            return {}
        is_by_value = rules.pairing == "values" and not expected.followed
        known = pair_by_value(expected, actual, rules, every_gap=True) if is_by_value else None
        partners = Partners(actual, rules, known, taken)
        pairs = {}
        for index in wanted:
            position = self._expected[index]
            if expected.followed:
                found = None if position.limit is None else partners.at(position.place, position.partner)
            elif is_by_value and position.layer.startswith(END_TO_END):
                found = partners.find_by_name(position.place)  # The recorder gives these their names.
            elif is_by_value or rules.unpaired != "stop":
                found = partners.find(position.place, expected.tensors[index])
            else:
                found = partners.find_by_name(position.place)
                if found and not found.partner and rules.align == "steps":
                    found = None  # The names are the same and the ids are not, which is a finding.
            if found and (is_input(position.layer) or taken.isdisjoint(found.indices)):
                pairs[index] = found
        return pairs

    def _lone(self, kept: _Kept, paired: Iterable[int]) -> list[int]:
        """The checkpoints without a partner, but for those that were recorded only in case they had one."""
        lone = sorted(kept.keys() - paired)
        return [index for index in lone if self._needs_partner(kept[index])]

    def _needs_partner(self, position: Position) -> bool:
        if position.layer.startswith(END_TO_END):
            return self._groups.needs_partner(position)
        return not (_is_auxiliary(position.layer) or self._is_spare_norm(position))

    def _is_spare_norm(self, position: Position) -> bool:
        """Whether the other run may lack this norm. The gradients show whether both runs clipped alike."""
        return position.layer == GRAD_NORM and position.place[:2] in self._steps_with_gradients

    @functools.cached_property
    def _steps_with_gradients(self) -> set[tuple[str, int]]:
        paired = (self._expected[index] for index in self.partners)
        return {position.place[:2] for position in paired if position.layer.startswith("grad/")}


def _judged_end_to_end(port: _Kept, used: set[int]) -> set[int]:
    """The outputs that a port has twice, and whose other form is compared: the one as it is deployed."""
    places = {port[index].place for index in used & port.keys() if port[index].layer.startswith(END_TO_END)}
    outputs = {(episode, step, layer.replace(END_TO_END, OUTPUT, 1)) for episode, step, layer in places}
    return {index for index, position in port.items() if position.place in outputs}


def _is_auxiliary(layer: str) -> bool:
    return is_input(layer) or layer.startswith(END_TO_END) or ":~" in layer


def _kept_and_ignored(recording: Recording, names: Names, renames: bool) -> tuple[_Kept, list[Position]]:
    """The positions that are kept and those that are ignored, by either their old or their new name."""
    layers = {position.layer for position in recording.positions}
    new_names = {layer: names.renamed(layer) if renames else layer for layer in layers}
    left_out = {layer for layer, new in new_names.items() if is_ignored(names, layer, new)}
    kept, ignored = {}, []
    for index, given in enumerate(recording.positions):
        layer = new_names[given.layer]
        position = given if layer == given.layer else msgspec.structs.replace(given, layer=layer)
        if given.layer in left_out:
            ignored.append(position)
        else:
            kept[index] = position
    if any(layer != new for layer, new in new_names.items()):
        _refuse_twice_named(kept, recording)
    return kept, ignored


def _refuse_twice_named(kept: _Kept, recording: Recording) -> None:
    places = set()
    for position in kept.values():
        if position.place in places:
            message = f"rename: two checkpoints in one step of {recording.source.name} would be named"
            raise Failure("invalid_rules", f"{message} {position.layer!r}")
        places.add(position.place)


def _pair_by_id(expected: _Kept, actual: _Kept, recording: Recording) -> dict[int, int]:
    """`recording` is the actual one, which still has the old names."""
    by_id, by_place = {}, {}
    for index, position in actual.items():
        if recording.positions[index].layer == position.layer:
            by_id[position.id] = index
        else:
            by_place[position.place] = index
    partners = {}
    for index, position in expected.items():
        partner = by_place.get(position.place, by_id.get(position.id))
        if partner is not None:
            partners[index] = partner
    return partners


def _outputs(kept: _Kept) -> set[int]:
    """What the model returned. In a step that does not say, it is what was recorded last."""
    outputs: set[int] = set()
    for _, step in itertools.groupby(kept, lambda index: kept[index].place[:2]):
        indices = [index for index in step if not _is_auxiliary(kept[index].layer)]
        outputs.update([index for index in indices if is_output(kept[index].layer)] or indices[-1:])
    return outputs


def _required(kept: _Kept, paired: Iterable[int], outputs: set[int]) -> set[int]:
    """What must pair even under "allow": results, a layer that pairs in another step, and a step at all."""
    layers = {kept[index].layer for index in paired}
    steps = {kept[index].place[:2] for index in paired}
    return outputs | {
        index
        for index, p in kept.items()
        if p.layer.startswith(END_TO_END) or p.layer in layers or p.place[:2] not in steps
    }


def _too_few(side: str, kept: _Kept, paired: Iterable[int]) -> TooFewPairs | None:
    outputs = _outputs(kept)
    inner = list(
        dict.fromkeys(
            p.layer for index, p in kept.items() if index not in outputs and not _is_auxiliary(p.layer)
        )
    )
    paired_layers = {kept[index].layer for index in paired}
    runs = itertools.groupby(inner, paired_layers.__contains__)
    gap = max((list(run) for is_paired, run in runs if not is_paired), key=len, default=[])
    count = len(paired_layers.intersection(inner))
    if len(gap) >= 2 and (len(gap) > _LONGEST_GAP * len(inner) or count < _LEAST_PAIRED * len(inner)):
        return TooFewPairs(side, count, len(inner), len(gap), gap[0], gap[-1])
    return None
