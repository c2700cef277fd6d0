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
from json_regress_checkpoints.format.manifest import END_TO_END, OUTPUT, Place, Position
from json_regress_checkpoints.format.reading import Recording, read_recording
from json_regress_checkpoints.rules import CheckpointRules
from json_regress_tensor.api import Array, Names, Outcome
from json_regress_tensor.model.dtypes import is_floating, label_of, widen
from json_regress_tensor.model.files import OpenFiles

_MOST_TIES = 0.25


class Followed(NamedTuple):
    """The port's side of one checkpoint."""

    values: Array
    """In the reference's layout, and the port's dtype."""
    checkpoint: int
    """Its index in the port's recording."""

    @np.errstate(all="ignore")
    def masked_alike(self, own: Array, layer: str) -> Array:
        """`own`, with the port's number wherever both hold an additive mask.

        Models fill a mask with the lowest number of their dtype: -65504 in float16, -3.4e38 in float32.
        Inside the model, minus infinity does as well. Not so in its result: 0 times infinity is NaN.
        """
        port = self.values
        if not {label_of(own.dtype), label_of(port.dtype)} <= PRECISIONS.keys() or not holds_mask_fill(port):
            return own
        masked = is_mask_fill(own) & is_mask_fill(port)
        if layer.startswith((OUTPUT, END_TO_END)):
            masked &= np.isfinite(own) == np.isfinite(port)
        return np.where(masked, port.astype(own.dtype), own)

    def fitted_to(self, own: Array) -> "Followed":
        """With the lowest number of `own`'s dtype for a mask fill that would overflow in it."""
        return self._replace(values=self._refilled(self.values, own, lowest_of=own))

    def with_room_for_mask(self, own: Array) -> Array:
        """`own` in a wider dtype, if the port fills a mask with a number that its own cannot hold."""
        return self._refilled(own, own, lowest_of=self.values)

    def _refilled(self, values: Array, own: Array, lowest_of: Array) -> Array:
        """Either side's `values` with the other's mask fill, if the port's dtype has the wider range."""
        port = self.values
        if not {label_of(own.dtype), label_of(port.dtype)} <= PRECISIONS.keys():
            return values
        if lowest(own.dtype) <= lowest(port.dtype) or not holds_mask_fill(values):
            return values
        wide = widen(values, np.dtype(np.float64 if port.itemsize == 8 else np.float32))
        return np.where(is_mask_fill(values) & np.isfinite(values), lowest(lowest_of.dtype), wide)

    def with_ties_broken_alike(self, layer: str, own: Array, yardstick: Array) -> Array | None:
        """`own`, with the port's whole number wherever the yardstick has it too. None if that is nowhere.

        A router's choice between two experts whose scores are nearly equal depends on the dtype. The
        model's own result is never excused so, and nor is a layer that the dtype changes throughout.
        """
        if own.dtype.kind not in "iub" or layer.startswith((OUTPUT, END_TO_END)):
            return None
        is_tie = (own != yardstick) & (yardstick == self.values)
        if not 0 < is_tie.sum() <= _MOST_TIES * own.size:
            return None
        return np.where(is_tie, yardstick, own)


class Follower:
    """A port's recording, as one recording of the reference follows it.

    `known` holds the pairs that names cannot give, such as those found by value.

    With `settles`, for a recording that is not kept, each checkpoint is judged as it is made. One that is
    within its least limit has passed, since a yardstick could only widen that, and is not written.
    """

    def __init__(
        self,
        port: Recording,
        rules: CheckpointRules,
        known: dict[Place, Partner] | None = None,
        *,
        settles: bool = False,
    ) -> None:
        self.port = port
        self.dtype = port_dtype(port)
        self.half_precision_modules: dict[str, str] = {}
        """The reference's modules that hold a 16-bit weight or buffer, each with that dtype."""
        self._roundings: dict[Place, list[str]] = {}
        self.settled: dict[str, Outcome] = {}
        """By id, the checkpoints that have passed already. The comparison must be given these."""
        # The comparison judges otherwise under the user's tolerances, the port's padding, or from JSON.
        has_own_rules = rules.tolerances().stated() or rules.overrides or rules.align != "steps"
        self._settles = settles and not (has_own_rules or port.masks or port.file_metadata is None)
        self._doubts: set[tuple[str, int, bool]] = set()
        self._names = Names(rules)
        self._partners = Partners(port, rules, known)
        self._paired: dict[Place, tuple[Position, Found]] = {}
        self._caches: dict[Place, Partner] = {}
        self._owed: set[Place] = set()
        self._files = OpenFiles()

    @classmethod
    def open(cls, path: str | os.PathLike[str], rules: GivenRules) -> "Follower":
        """Raises ValueError if the file is no recording, or the rules are not valid."""
        try:
            return cls(read_recording(Source.from_path("actual", os.fspath(path))), read_rules(rules, {}))
        except Failure as failure:
            raise ValueError(f"the port cannot be followed: {failure}") from None

    def find(self, place: Place, own: object) -> Found | None:
        """The port's checkpoint for a value of the reference."""
        episode, step, layer = place
        if place in self._paired:
            return self._paired[place][1]
        if not layer.startswith(END_TO_END):
            return self._partners.find(place, own)
        output = self._paired.get((episode, step, layer.replace(END_TO_END, OUTPUT, 1)))
        partner = self._caches.get(place) or (output and (output[1].partner or Partner((output[0].layer,))))
        if not partner:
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

    def pair(self, position: Position, own: Array) -> Followed | None:
        """Give a new position its partner and its least limit. Returns what to go on with, if anything."""
        found = self.find(position.place, own)
        if found is None:
            if position.place in self._owed:
                position.limit = 0.0  # A checkpoint with a limit needs a partner.
            return None
        position.partner = found.partner
        self._roundings[position.place] = self._roundings_of(
            position, label_of(own.dtype), found.tensor.dtype
        )
        position.limit = self._limit(position, own, 0.0)
        if found.tensor.shape != own.shape or is_floating(found.tensor.dtype) != is_floating(
            label_of(own.dtype)
        ):
            return None  # The comparison reports it.
        self._paired[position.place] = position, found
        return self._read(found)

    def weigh(self, position: Position, own: Array, port: Array, padding: Array | None) -> None:
        """Settle a checkpoint that `pair` has just paired, or else note that its step needs a yardstick."""
        is_end_to_end, least = position.layer.startswith(END_TO_END), position.limit or 0.0
        if self._settles:
            outcome = outcome_of(own, port, padding, least)
            # `measure` may yet take it whole, or find a gain that the yardstick does not have.
            if not outcome.code and (outcome.relative_l2 or 0.0) <= least:
                may_have_gain = outcome.max_absolute_error and not is_end_to_end
                if not (
                    may_have_gain
                    and has_wrong_gain(own, own, port, padding, self._roundings[position.place][0])
                ):
                    self.settled[position.id] = outcome
                    return
        self._doubts.add((position.episode_id, position.step, is_end_to_end))

    def needs_values(self, position: Position) -> bool:
        """Whether a checkpoint must be written: one that is settled or has no partner is never read."""
        return not self._settles or (position.limit is not None and position.id not in self.settled)

    def needs_yardstick(self, episode: str, step: int, *, end_to_end: bool) -> bool:
        """Whether a step has a checkpoint that is not settled: among its layers, or end to end."""
        return (episode, step, end_to_end) in self._doubts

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
        self, position: Position, own: Array, yardstick: Array, port: Array, padding: Array | None
    ) -> None:
        """Set a position's limit from the error between the reference's value and the yardstick's."""
        error = honest_error(own, yardstick, padding)
        if error and padding is None and has_dying_rows(own):
            position.whole = True
            own, yardstick, port = (values.reshape(1, -1) for values in (own, yardstick, port))
            error = honest_error(own, yardstick, None)
        share = 1.0
        if self.dtype == "float64" and label_of(yardstick.dtype) == "float32":
            # No dtype is more precise, so float32 stood in, and only a share of its error counts.
            share = PRECISIONS["float64"].epsilon / PRECISIONS["float32"].epsilon
        error *= share
        least, position.limit = position.limit or 0.0, self._limit(position, own, error)
        if position.limit > least and (scaled := scaled_down(own, yardstick, port)):
            small_own, small_yardstick, small_port = scaled
            limit = self._limit(position, own, share * honest_error(small_own, small_yardstick, padding))
            if outcome_of(small_own, small_port, padding, limit).code:
                position.limit = min(limit, position.limit)
        if position.limit >= TOO_WIDE and not outcome_of(own, port, padding, least).code:
            position.limit = least  # The port survives where the yardstick does not.
        is_own_error = not position.layer.startswith(END_TO_END)
        if is_own_error and has_wrong_gain(own, yardstick, port, padding, self._roundings[position.place][0]):
            position.limit = min(error, position.limit)  # The margin is for noise, and this is none.

    def close(self) -> None:
        self._files.__exit__()

    def _limit(self, position: Position, own: Array, error: float) -> float:
        if not is_floating(label_of(own.dtype)):
            return 0.0
        is_end_to_end = position.layer.startswith(END_TO_END)
        return min(limit_for(error, dtype, own, is_end_to_end) for dtype in self._roundings[position.place])

    def _roundings_of(self, position: Position, own_dtype: str, partner_dtype: str) -> list[str]:
        """The dtypes whose limits a layer must meet, the least precise first: mostly the port's alone.

        Where the reference computes in 16 bits and the port is more precise, the error is the reference's.
        Where both mix the two, a layer that rounds on neither side keeps its precise limit.
        """
        module = position.module or re.split("[:#]", position.layer.replace(END_TO_END, OUTPUT))[0]
        used = own_dtype, self.half_precision_modules.get(module), self.dtype
        coarsest = next((dtype for dtype in HALF_PRECISION if dtype in used), self.dtype)
        is_the_ports_too = coarsest in (partner_dtype, *str(self.port.metadata["dtype"]).split("+"))
        return [coarsest, self.dtype] if is_the_ports_too else [coarsest]

    def _read(self, found: Found) -> Followed:
        return Followed(values_of(found.tensor, self._files), found.indices[0])


def read_rules(rules: GivenRules, overrides: Mapping[str, Any]) -> CheckpointRules:
    """The rules of a call in Python, as mode `checkpoints` has them. Raises `Failure`."""
    checked = check_rules(rules, **{"mode": "checkpoints", **overrides})
    if not isinstance(checked, CheckpointRules):
        raise Failure("invalid_rules", "a port is compared by mode 'checkpoints'")
    return checked
