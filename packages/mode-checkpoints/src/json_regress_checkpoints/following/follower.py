"""What a recorder needs to follow a port: the port's value at each place, and each checkpoint's limit."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from json_regress.api import GivenRules, check_rules
from json_regress.plugin import Failure, Source
from json_regress_checkpoints.compare.faults import TOO_WIDE
from json_regress_checkpoints.compare.partners import Found, Partners, in_cache_order, is_output
from json_regress_checkpoints.following.gain import has_wrong_gain
from json_regress_checkpoints.following.limits import (
    HALF_PRECISION,
    PRECISIONS,
    has_dying_rows,
    have_known_precision,
    holds_mask_fill,
    honest_error,
    is_mask_fill,
    limit_for,
    lowest,
    outcome_of,
    port_dtype,
    scaled_down,
)
from json_regress_checkpoints.format.layouts import Partner, values_of
from json_regress_checkpoints.format.manifest import END_TO_END, OUTPUT, Place, Position, is_result
from json_regress_checkpoints.format.reading import Recording, read_recording
from json_regress_checkpoints.rules import CheckpointRules, ignoring_nothing
from json_regress_tensor.api import Array, Names, Outcome
from json_regress_tensor.model.dtypes import is_floating, label_of, widen
from json_regress_tensor.model.files import OpenFiles

_MOST_TIES = 0.25
"""The largest share of a layer's whole numbers that may be put down to near ties."""


class Followed(NamedTuple):
    """The port's side of one checkpoint."""

    values: Array
    """In the reference's layout, and the port's dtype."""
    checkpoint: int
    """Its index in the port's recording."""

    @np.errstate(all="ignore")
    def masked_alike(self, expected: Array, layer: str) -> Array:
        """`expected`, with the port's number wherever both hold an additive mask.

        Models fill a mask with the lowest number of their dtype: -65504 in float16, -3.4e38 in float32.
        Inside the model, minus infinity does as well. Not so in its result: 0 times infinity is NaN.
        """
        actual = self.values
        if not have_known_precision(expected, actual) or not holds_mask_fill(actual):
            return expected
        masked = is_mask_fill(expected) & is_mask_fill(actual)
        if is_result(layer):
            masked &= np.isfinite(expected) == np.isfinite(actual)
        return np.where(masked, actual.astype(expected.dtype), expected)

    def fitted_to(self, expected: Array) -> "Followed":
        """With the lowest number of `expected`'s dtype for a mask fill that would overflow in it."""
        return self._replace(values=self._refilled(self.values, expected, lowest_of=expected))

    def with_room_for_mask(self, expected: Array) -> Array:
        """`expected` in a wider dtype, if its dtype cannot hold the number that fills the port's mask."""
        return self._refilled(expected, expected, lowest_of=self.values)

    def _refilled(self, values: Array, expected: Array, lowest_of: Array) -> Array:
        """Either side's `values` with the other's mask fill, if the port's dtype has the wider range."""
        actual = self.values
        if not have_known_precision(expected, actual):
            return values
        if lowest(expected.dtype) <= lowest(actual.dtype) or not holds_mask_fill(values):
            return values
        wide = widen(values, np.dtype(np.float64 if actual.itemsize == 8 else np.float32))
        return np.where(is_mask_fill(values) & np.isfinite(values), lowest(lowest_of.dtype), wide)

    def with_ties_broken_alike(self, layer: str, expected: Array, yardstick: Array) -> Array | None:
        """`expected`, with the port's whole number wherever the yardstick has it too. None if nowhere.

        A router's choice between two experts whose scores are nearly equal depends on the dtype. The
        model's own result is never excused so, and nor is a layer that the dtype changes throughout.
        """
        if expected.dtype.kind not in "iub" or is_result(layer):
            return None
        is_tie = (expected != yardstick) & (yardstick == self.values)
        if not 0 < is_tie.sum() <= _MOST_TIES * expected.size:
            return None
        return np.where(is_tie, yardstick, expected)


class Follower:
    """A port's recording, as one recording of the reference follows it.

    `known` holds the pairs that names cannot give, such as those found by value.

    With `judges_early`, for a recording that is not kept, each checkpoint is judged as it is made. One that
    is within its least limit has passed, since a yardstick could only widen that, and is not written.
    """

    def __init__(
        self,
        port: Recording,
        rules: CheckpointRules,
        known: dict[Place, Partner] | None = None,
        *,
        judges_early: bool = False,
    ) -> None:
        self.port = port
        self.dtype = port_dtype(port)
        self.half_precision_modules: dict[str, str] = {}
        """The reference's modules that hold a 16-bit weight or buffer, each with that dtype."""
        self._roundings: dict[Place, list[str]] = {}
        """What `_roundings_of` gave for each paired checkpoint."""
        self.passed: dict[str, Outcome] = {}
        """By id, the checkpoints that have passed already. The comparison must be given these."""
        # The comparison judges otherwise under the user's tolerances, the port's padding, or from JSON.
        has_own_rules = rules.tolerances().stated() or rules.overrides or rules.align != "steps"
        self._judges_early = judges_early and not (has_own_rules or port.masks or port.file_metadata is None)
        self._needing_yardstick: set[tuple[str, int, bool]] = set()
        """The episode and step of each checkpoint that has not passed, and whether it is end to end."""
        self._names = Names(rules)
        self._partners = Partners(port, rules, known)
        self._all_partners = Partners(port, ignoring_nothing(rules), known) if rules.ignores_values else None
        """With the layers that the rules ignore, which `_partners` passes over."""
        self._paired: dict[Place, tuple[Position, Found]] = {}
        self._caches: dict[Place, Partner] = {}
        """The port's output for each tensor of the reference's cache, where `find_cache` chose one."""
        self._owed: set[Place] = set()
        """The tensors of a cache that the port must have."""
        self._files = OpenFiles()

    @classmethod
    def open(cls, path: str | os.PathLike[str], rules: GivenRules) -> "Follower":
        """Raises ValueError if the file is no recording, or the rules are not valid."""
        try:
            return cls(read_recording(Source.from_path("actual", os.fspath(path))), read_rules(rules, {}))
        except Failure as failure:
            raise ValueError(f"the port cannot be followed: {failure}") from None

    def find(self, place: Place, expected: object) -> Found | None:
        """The port's checkpoint for a value of the reference."""
        episode, step, layer = place
        if place in self._paired:
            return self._paired[place][1]
        if not layer.startswith(END_TO_END):
            found = self._partners.find(place, expected)
            if self._all_partners is None or is_output(layer):
                return found
            # An ignored layer is followed too, or its difference would be put down to the next layer.
            # Each search is asked for every layer, since it goes by what it has found so far.
            ignored = self._all_partners.find(place, expected)
            return found or ignored
        output = self._paired.get((episode, step, layer.replace(END_TO_END, OUTPUT, 1)))
        partner = self._caches.get(place)
        if partner is None and output is not None:
            position, found = output
            partner = found.partner or Partner((position.layer,))
        if partner is None:
            return self._partners.find_by_name(place)
        # The port's output is end to end as it is, unless it was recorded apart from its layers.
        apart = tuple(name.replace(OUTPUT, END_TO_END, 1) for name in partner.layers)
        return self._partners.at(place, replace(partner, layers=apart)) or self._partners.at(place, partner)

    def find_cache(self, places: list[Place], *, is_asked_for: bool) -> None:
        """Take the port's outputs that are left over for these tensors of the reference's cache.

        An exported decoder returns its keys and values one by one, under names that its author chose.
        A cache that the call `is_asked_for` must be there, whatever kind of port it is.
        """
        if is_asked_for:
            self._owed.update(places)
        if not places or places[0] in self._caches or self.has_end_to_end(places[0]):
            return
        taken = {index for _, found in self._paired.values() for index in found.indices}
        left_over = [
            position.layer
            for index, position in enumerate(self.port.positions)
            if position.place[:2] == places[0][:2]
            and is_output(position.layer)
            and index not in taken
            and not self._names.ignores(position.layer)
        ]
        for place, layer in zip(places, in_cache_order(left_over), strict=False):
            self._caches[place] = Partner((layer,))

    def pair(self, position: Position, expected: Array) -> Followed | None:
        """Give a new position its partner and its least limit. Returns what to go on with, if anything."""
        found = self.find(position.place, expected)
        if found is None:
            if position.place in self._owed:
                position.limit = 0.0  # A checkpoint with a limit needs a partner.
            return None
        position.partner = found.partner
        dtype, tensor = label_of(expected.dtype), found.tensor
        self._roundings[position.place] = self._roundings_of(position, dtype, tensor.dtype)
        position.limit = self._limit(position, expected, 0.0)
        if tensor.shape != expected.shape or is_floating(tensor.dtype) != is_floating(dtype):
            return None  # The comparison reports it.
        self._paired[position.place] = position, found
        return self._read(found)

    def judge_early(self, position: Position, expected: Array, actual: Array, padding: Array | None) -> None:
        """Pass a checkpoint that `pair` has just paired, or else note that its step needs a yardstick."""
        is_end_to_end, least = position.layer.startswith(END_TO_END), position.limit or 0.0
        if self._judges_early:
            outcome = outcome_of(expected, actual, padding, least)
            # `measure` may yet judge it whole, or find a gain that the yardstick does not have.
            passes = not outcome.code and (outcome.relative_l2 or 0.0) <= least
            if passes and outcome.max_absolute_error and not is_end_to_end:
                coarsest = self._roundings[position.place][0]
                passes = not has_wrong_gain(expected, expected, actual, padding, coarsest)
            if passes:
                self.passed[position.id] = outcome
                return
        self._needing_yardstick.add((position.episode_id, position.step, is_end_to_end))

    def needs_values(self, position: Position) -> bool:
        """Whether a checkpoint must be written: one that has passed or has no partner is never read."""
        return not self._judges_early or (position.limit is not None and position.id not in self.passed)

    def needs_yardstick(self, episode: str, step: int, *, end_to_end: bool) -> bool:
        """Whether a step has a checkpoint that has not passed yet: among its layers, or end to end."""
        return (episode, step, end_to_end) in self._needing_yardstick

    def has_end_to_end(self, place: Place) -> bool:
        """Whether the port has this output apart from its layers, as one that is compiled whole does."""
        return self._partners.find_by_name(place) is not None

    def is_paired(self, place: Place) -> bool:
        return place in self._paired

    def paired(self, place: Place) -> tuple[Position, Followed] | None:
        """What `pair` was given and returned at this place, for the yardstick to do the same."""
        if place not in self._paired:
            return None
        position, found = self._paired[place]
        return position, self._read(found)

    def measure(
        self, position: Position, expected: Array, yardstick: Array, actual: Array, padding: Array | None
    ) -> None:
        """Set a position's limit from the error between the reference's value and the yardstick's."""
        error = honest_error(expected, yardstick, padding)
        if error and padding is None and has_dying_rows(expected):
            position.whole = True
            expected, yardstick, actual = (values.reshape(1, -1) for values in (expected, yardstick, actual))
            error = honest_error(expected, yardstick, None)
        share = 1.0
        if self.dtype == "float64" and label_of(yardstick.dtype) == "float32":
            # No dtype is more precise, so float32 stood in, and only a share of its error counts.
            share = PRECISIONS["float64"].epsilon / PRECISIONS["float32"].epsilon
        error *= share
        least, position.limit = position.limit or 0.0, self._limit(position, expected, error)
        if position.limit > least and (scaled := scaled_down(expected, yardstick, actual)):
            small_expected, small_yardstick, small_actual = scaled
            small_error = share * honest_error(small_expected, small_yardstick, padding)
            limit = self._limit(position, expected, small_error)
            if outcome_of(small_expected, small_actual, padding, limit).code:
                position.limit = min(limit, position.limit)
        if position.limit >= TOO_WIDE and not outcome_of(expected, actual, padding, least).code:
            position.limit = least  # The port survives where the yardstick does not.
        is_own_error = not position.layer.startswith(END_TO_END)
        coarsest = self._roundings[position.place][0]
        if is_own_error and has_wrong_gain(expected, yardstick, actual, padding, coarsest):
            position.limit = min(error, position.limit)  # The margin is for noise, and this is none.

    def close(self) -> None:
        self._files.__exit__()

    def _limit(self, position: Position, expected: Array, error: float) -> float:
        if not is_floating(label_of(expected.dtype)):
            return 0.0
        is_end_to_end = position.layer.startswith(END_TO_END)
        return min(
            limit_for(error, dtype, expected, is_end_to_end) for dtype in self._roundings[position.place]
        )

    def _roundings_of(self, position: Position, expected_dtype: str, actual_dtype: str) -> list[str]:
        """The dtypes whose limits a layer must meet, the least precise first: mostly the port's alone.

        Where the reference computes in 16 bits and the port is more precise, the error is the reference's.
        Where both mix the two, a layer that rounds on neither side keeps its precise limit.
        """
        module = position.module or re.split("[:#]", position.layer.replace(END_TO_END, OUTPUT))[0]
        used = expected_dtype, self.half_precision_modules.get(module), self.dtype
        coarsest = next((dtype for dtype in HALF_PRECISION if dtype in used), self.dtype)
        is_the_ports_too = coarsest in (actual_dtype, *str(self.port.metadata["dtype"]).split("+"))
        return [coarsest, self.dtype] if is_the_ports_too else [coarsest]

    def _read(self, found: Found) -> Followed:
        return Followed(values_of(found.tensor, self._files), found.indices[0])


def read_rules(rules: GivenRules, overrides: Mapping[str, Any]) -> CheckpointRules:
    """The rules of a call in Python, as mode `checkpoints` has them. Raises `Failure`."""
    checked = check_rules(rules, **{"mode": "checkpoints", **overrides})
    if not isinstance(checked, CheckpointRules):
        raise Failure("invalid_rules", "a port is compared by mode 'checkpoints'")
    return checked
