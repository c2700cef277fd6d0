"""What a report needs from each window. How much is kept does not depend on the number of steps."""

import heapq
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from json_regress.ordering import natural_order
from json_regress.plugin import examples_for_each
from json_regress_tensor.api import Array
from json_regress_tensor.model.numbering import Numbering
from json_regress_trajectory.compare.differences import Comparison, Cuts, Difference
from json_regress_trajectory.compare.findings import Location, details_of, location_of
from json_regress_trajectory.format.steps import CUT, FIELDS, TENSOR_FIELDS
from json_regress_trajectory.format.trees import tensor_paths
from json_regress_trajectory.rules import TrajectoryRules

_GROUPS_WITH_EXAMPLES = 200
_FIELD_ORDER = ("", *FIELDS, CUT)


class Finding(NamedTuple):
    code: str
    location: Location
    details: Any


class _Group(msgspec.Struct):
    """The findings of one code at one path."""

    order: tuple[Any, ...]
    total: int = 0
    listed: int = 0
    examples: list[Finding] = msgspec.field(default_factory=list)
    """The first of those that the report does not list."""


class Divergences:
    """The episodes that have a finding, and for the first `most` of them where that is."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.episodes: set[str] = set()
        self.first: dict[str, Location] = {}

    def add(self, comparison: Comparison) -> None:
        slots, which = comparison.in_order()
        for episode, position in comparison.first_of_each_episode(slots).items():
            if episode not in self.episodes and len(self.first) < self._most:
                difference = comparison.differences[which[position]]
                location = location_of(comparison, int(slots[position]), difference.path)
                self.first[episode] = replace(location, code=difference.code)
            self.episodes.add(episode)


class Tally:
    """The findings and statistics so far.

    Attributes:
        listed: The first `room` findings, of `total`.
        ignored: The field paths that the rules left out.
        tolerant_paths: Those that an override can select. They are gathered only if there are overrides.
    """

    def __init__(self, rules: TrajectoryRules, room: int) -> None:
        self._rules, self._room = rules, room
        self._groups: dict[tuple[str, str], _Group] = {}
        self._shown_groups: list[tuple[str, str]] = []
        self._largest: dict[str, float] = {}
        self.listed: list[Finding] = []
        self.total = 0
        self.divergences = Divergences(rules.max_findings)
        self.ignored: set[str] = set()
        self.cuts = Cuts()
        self.tolerant_paths = {"reward"}

    def add(self, comparison: Comparison) -> None:
        self.ignored |= comparison.ignored
        self.cuts = Cuts(*map(sum, zip(self.cuts, comparison.cuts, strict=True)))
        for measured in comparison.measured:
            self._largest[measured.path] = max(self._largest.get(measured.path, 0), measured.largest())
        if self._rules.overrides:
            self._add_paths(comparison)
        if comparison.differences:
            self.divergences.add(comparison)
            self._add_findings(comparison)

    def largest_error(self) -> float:
        # Of an integer and a float that are equal, the report has that of the first field.
        return max((self._largest[path] for path in sorted(self._largest, key=_path_order)), default=0)

    def groups(self) -> list[tuple[str, str, int, list[Finding]]]:
        """The code, path, count and examples of each group that the report has."""
        found = []
        for code, path in self._shown_groups:
            group = self._groups[code, path]
            found.append((code, path, group.total, group.examples[: self._room_in(group)]))
        return found

    def _add_paths(self, comparison: Comparison) -> None:
        for steps in (comparison.expected, comparison.actual):
            for field in TENSOR_FIELDS:
                for number in set(steps.trees.layout_of[steps.columns[field]].tolist()):
                    self.tolerant_paths.update(
                        path for path, _ in tensor_paths(steps.trees.layouts[number], field)
                    )

    def _add_findings(self, comparison: Comparison) -> None:
        slots, which = comparison.in_order()
        listed = min(self._room - len(self.listed), len(slots))
        for position in range(listed):
            self.listed.append(
                self._finding(comparison, slots[position], comparison.differences[which[position]])
            )

        # A group has a difference for each pair of layouts in which it occurs.
        keys = Numbering()
        key_of = keys.of((each.code, each.path) for each in comparison.differences)[which]
        by_key = np.split(np.argsort(key_of, kind="stable"), np.bincount(key_of).cumsum()[:-1])
        positions = dict(zip(keys, by_key, strict=True))
        self._count(positions)
        for key in positions.keys() & self._shown_groups:
            group, found = self._groups[key], positions[key]
            group.listed += int(np.count_nonzero(found < listed))
            for position in found[found >= listed][: max(self._room_in(group) - len(group.examples), 0)]:
                difference = comparison.differences[which[position]]
                group.examples.append(self._finding(comparison, slots[position], difference))

    def _count(self, positions: dict[tuple[str, str], Array]) -> None:
        """`positions` has, by code and path, where a group's findings stand among those of a window."""
        new = [key for key in positions if key not in self._groups]
        for code, path in new:
            # Missing rows come before unexpected ones. Within a field, the code that occurs first does.
            rank = self.total + int(positions[code, path][0]) if path else code
            self._groups[code, path] = _Group((_path_order(path), rank))
        self._shown_groups = heapq.nsmallest(
            _GROUPS_WITH_EXAMPLES, self._shown_groups + new, key=lambda key: self._groups[key].order
        )
        for key, found in positions.items():
            self._groups[key].total += len(found)
            self.total += len(found)

    def _room_in(self, group: _Group) -> int:
        """How many examples a group may have. That only falls as more groups are found."""
        return max(examples_for_each(len(self._groups), self._rules.max_findings) - group.listed, 0)

    def _finding(self, comparison: Comparison, slot: Any, difference: Difference) -> Finding:
        location = location_of(comparison, int(slot), difference.path)
        return Finding(difference.code, location, details_of(comparison, int(slot), difference, self._rules))


def _path_order(path: str) -> tuple[Any, ...]:
    field, *keys = path.split("/")
    return _FIELD_ORDER.index(field), *map(natural_order, keys)
