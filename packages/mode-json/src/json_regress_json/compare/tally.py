"""Counting every finding, and keeping those that come first."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Raw

from json_regress.jsontext import pointer
from json_regress.ordering import utf16_order
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs, Side
from json_regress_json.compare.children import Elements
from json_regress_json.compare.findings import Finding, Group, Location, Values
from json_regress_json.compare.leaves import Leaves
from json_regress_json.compare.statistics import Groups, group_of, movement
from json_regress_json.compare.walk import Observer
from json_regress_json.redact.shown import Secrets, shown
from json_regress_json.rules.paths import Step

_SAMPLED_ARRAYS = 4


def report_order(path: str, code: str) -> tuple[bytes, str]:
    """The key by which a report lists findings."""
    return utf16_order(path), code


def side_of(code: str) -> Side:
    """The side that a finding's path points into."""
    return ACTUAL if code == "unexpected" else EXPECTED


class _Kept(NamedTuple):
    """A finding whose values are not yet written out, since one that sorts earlier may still displace it."""

    order: tuple[bytes, str]
    code: str
    steps: tuple[Sequence[Step], Sequence[Step]]
    """The way to it in expected, and in actual."""
    has_actual_path: bool
    values: tuple[Raw | None, Raw | None]
    leaf_details: Any
    """What `Leaves.judge` gave to report in place of the two values, if anything."""


class Tally(Observer):
    """The walk's observer in a comparison. Findings come in any order, so it keeps the lowest paths."""

    def __init__(self, capacity: int, secrets: Secrets) -> None:
        self.groups = Groups()
        self._kept: list[_Kept] = []
        self._capacity = capacity
        self._secrets = secrets

    def found(self, code: str, pairs: Pairs) -> None:
        group = group_of(code, pairs)
        if group.type == "number" and self._secrets.hides_moved(pairs):
            group.max_absolute_error = group.max_relative_error = None  # they would give the number away
        self.groups.add(group)
        self._keep(code, pairs, None)

    def found_leaf(self, code: str, pair: Pairs, details: Any) -> None:
        self.groups.add(Group(pair.pattern(), code, 1))
        self._keep(code, pair, details)

    def compared_by_index(self, arrays: Pairs, expected: Elements, actual: Elements) -> None:
        for sides in islice(zip(expected, actual, strict=True), _SAMPLED_ARRAYS):
            if how := movement(*sides, arrays.scope):
                self.groups.note_moved(arrays.pattern(), how)

    def first_findings(self, leaves: Leaves) -> list[Finding]:
        """The findings that were kept, in the report's order."""
        findings = []
        for kept in self._kept:
            location = Location(pointer(kept.steps[side_of(kept.code)]))
            if kept.has_actual_path:
                location.actual_path = pointer(kept.steps[ACTUAL])
            details = kept.leaf_details
            if details is None:
                values = [value and leaves.shown(value) for value in kept.values]
                details = Values(*map(shown, values, self._secrets.of_finding(kept.code, *kept.steps)))
            findings.append(Finding(kept.code, location, details))
        return findings

    def _keep(self, code: str, pairs: Pairs, details: Any) -> None:
        side = side_of(code)

        def has_room_for(position: int) -> bool:
            if len(self._kept) < self._capacity:
                return True
            return bool(self._kept) and report_order(pairs.path(position, side), code) < self._kept[-1].order

        # Finding a batch's lowest path is quick, and most often shows that none of it is wanted.
        if not has_room_for(*pairs.first_by_path(1, side)):
            return
        # An element that actual lacks has no path there.
        has_actual_path = pairs.is_repaired and not (code == "missing" and pairs.actual_steps)
        added = []
        for position in pairs.first_by_path(self._capacity, side):
            if not has_room_for(position):
                break
            steps = pairs.steps_to(position, EXPECTED), pairs.steps_to(position, ACTUAL)
            values = pairs.expected[position], pairs.actual[position]
            order = report_order(pointer(steps[side]), code)
            added.append(_Kept(order, code, steps, has_actual_path, values, details))
        self._kept = sorted(self._kept + added, key=lambda kept: kept.order)[: self._capacity]
