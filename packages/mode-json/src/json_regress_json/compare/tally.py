"""Counting every finding, and keeping those that come first."""

import heapq
from itertools import compress, islice
from operator import ne
from typing import Any, NamedTuple

from msgspec import Raw

from json_regress.jsontext import pointer
from json_regress.ordering import utf16_order
from json_regress_json.compare.batch import ACTUAL, EXPECTED, SLICE_BYTES, Pairs, Side
from json_regress_json.compare.children import Elements
from json_regress_json.compare.groups import Groups, group_of
from json_regress_json.compare.leaves import Leaves
from json_regress_json.compare.walk import Observer
from json_regress_json.redact.shown import Secrets, shown
from json_regress_json.rules.paths import Step

_SAMPLED_ARRAYS = 4


class Finding(NamedTuple):
    order: tuple[bytes, str]
    steps: tuple[list[Step], list[Step]]
    """The way to it in expected, and in actual."""
    has_actual_path: bool
    values: tuple[Raw | None, Raw | None]
    leaf_details: Any
    """What `Leaves.judge` gave to report in place of the two values, if anything."""

    @property
    def code(self) -> str:
        return self.order[1]

    @property
    def side(self) -> Side:
        return _side(self.code)

    def location(self) -> dict[str, Any]:
        location = {"path": pointer(self.steps[self.side])}
        return location | {"actual_path": pointer(self.steps[ACTUAL])} if self.has_actual_path else location

    def details(self, secrets: Secrets, leaves: Leaves) -> Any:
        if self.leaf_details is not None:
            return self.leaf_details
        values = [value and leaves.shown(value) for value in self.values]
        scopes = secrets.of_finding(self.code, *self.steps)
        return {
            "expected": shown(values[EXPECTED], scopes[EXPECTED]),
            "actual": shown(values[ACTUAL], scopes[ACTUAL]),
        }


class Tally(Observer):
    """The walk's observer in a comparison. Findings come in any order, so it keeps the lowest paths."""

    def __init__(self, capacity: int) -> None:
        self.groups = Groups()
        self.first: list[Finding] = []
        self._capacity = capacity

    def found(self, code: str, pairs: Pairs) -> None:
        self.groups.add(group_of(code, pairs))
        self._keep(code, pairs, None)

    def found_leaf(self, code: str, pair: Pairs, details: Any) -> None:
        self.groups.add({"pattern": pair.pattern(), "code": code, "count": 1})
        self._keep(code, pair, details)

    def _keep(self, code: str, pairs: Pairs, details: Any) -> None:
        self.groups.total += len(pairs)
        side = _side(code)
        bound = self.first[-1].order[0] if len(self.first) == self._capacity else None
        if bound is not None and pairs.all_after(bound, side):
            return
        orders = list(map(utf16_order, pairs.paths(side)))
        early = range(len(pairs)) if bound is None else compress(range(len(pairs)), map(bound.__ge__, orders))
        for at in heapq.nsmallest(self._capacity, early, key=orders.__getitem__):
            steps = pairs.steps_to(at, EXPECTED), pairs.steps_to(at, ACTUAL)
            repaired = any(outer.actual_steps for outer, _ in pairs.lineage(at))
            in_actual = repaired and not (code == "missing" and pairs.actual_steps)
            order = orders[at], code
            self.first.append(
                Finding(order, steps, in_actual, (pairs.expected[at], pairs.actual[at]), details)
            )
        self.first = sorted(self.first, key=lambda finding: finding.order)[: self._capacity]

    def compared_by_index(self, arrays: Pairs, expected: Elements, actual: Elements) -> None:
        for old, new in islice(zip(expected, actual, strict=True), _SAMPLED_ARRAYS):
            if len(old) != len(new) and looks_shifted(old, new):
                self.groups.note_moved(arrays.pattern(), "shifted")
            elif len(old) == len(new) and _looks_reordered(old, new):
                self.groups.note_moved(arrays.pattern(), "reordered")


def looks_shifted(old: list[Raw], new: list[Raw]) -> bool:
    """For arrays of different lengths: whether they end alike, as they do after an insertion or a removal."""
    ends = zip(reversed(old[-3:]), reversed(new[-3:]), strict=False)
    return any(
        last == other
        or (len(last) + len(other) < SLICE_BYTES and sorted(bytes(last)) == sorted(bytes(other)))
        for last, other in ends
    )


def _looks_reordered(old: list[Raw], new: list[Raw]) -> bool:
    changed = list(islice(compress(old, map(ne, old, new)), 3))
    return (
        len(changed) > 1
        and all(value in new for value in changed)
        and sorted(map(bytes, old)) == sorted(map(bytes, new))
    )


def _side(code: str) -> Side:
    return ACTUAL if code == "unexpected" else EXPECTED
