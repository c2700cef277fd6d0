"""Counting every finding, keeping those that come first, and grouping them all by pattern."""

import heapq
from itertools import compress, islice
from operator import ne, sub, truediv
from typing import Any, NamedTuple

from msgspec import Raw

from json_regress.canonical import utf16_order
from json_regress_json import texts
from json_regress_json.children import Elements
from json_regress_json.pairs import ACTUAL, EXPECTED, SLICE_BYTES, Pairs, Side
from json_regress_json.paths import Step, pointer
from json_regress_json.scopes import Scope
from json_regress_json.shown import shown

_MAX_GROUPS = 1000
_SHOWN_GROUPS = 20
_SAMPLED_ARRAYS = 4


class Finding(NamedTuple):
    order: tuple[bytes, str]
    steps: tuple[list[Step], list[Step]]
    """The way to it in expected, and in actual."""
    has_actual_path: bool
    values: tuple[Raw | None, Raw | None]

    @property
    def code(self) -> str:
        return self.order[1]

    @property
    def side(self) -> Side:
        return _side(self.code)

    def location(self) -> dict[str, Any]:
        location = {"path": pointer(self.steps[self.side])}
        return location | {"actual_path": pointer(self.steps[ACTUAL])} if self.has_actual_path else location

    def details(self, root: Scope) -> dict[str, Any]:
        scopes = [root.follow(steps) for steps in self.steps]
        if self.code == "unexpected" and isinstance(self.steps[ACTUAL][-1], int):
            # Left over in a re-paired array, it may be any element of expected, moved and changed.
            arrays = [root.follow(steps[:-1]) for steps in self.steps]
            scopes += [array.child(index) for array in arrays if array.arrays for index in array.indices]
        return {
            "expected": shown(self.values[EXPECTED], scopes[:1]),
            "actual": shown(self.values[ACTUAL], scopes),
        }


class Groups:
    """What the findings have in common. The parts of a streamed file each have one, merged in order."""

    def __init__(self) -> None:
        self.total = 0
        self._patterns: dict[tuple[str, str], dict[str, Any]] = {}
        self._moved: dict[str, str] = {}

    def add(self, group: dict[str, Any]) -> None:
        key = group["pattern"], group["code"]
        if known := self._patterns.get(key):
            known["count"] += group["count"]
            if known.get("tolerance") != group.get("tolerance"):
                known.pop("tolerance", None)
            if known.get("type") != group.get("type"):
                for field in ("type", "max_absolute_error", "max_relative_error"):
                    known.pop(field, None)
            for field in known.keys() & {"max_absolute_error", "max_relative_error"}:
                known[field] = max(known[field], group[field])
        elif len(self._patterns) < _MAX_GROUPS:
            self._patterns[key] = group

    def note_moved(self, pattern: str, how: str) -> None:
        if len(self._moved) < _SHOWN_GROUPS:
            self._moved.setdefault(pattern, how)

    def merge(self, other: "Groups") -> None:
        self.total += other.total
        for group in other._patterns.values():
            self.add(group)
        for pattern, how in other._moved.items():
            self.note_moved(pattern, how)

    def statistics(self) -> dict[str, Any]:
        if not self.total:
            return {}
        largest = sorted(
            self._patterns.values(), key=lambda group: (-group["count"], group["pattern"], group["code"])
        )
        moved = [{"pattern": pattern, "elements": how} for pattern, how in sorted(self._moved.items())]
        return {"patterns": largest[:_SHOWN_GROUPS], "moved": moved}


class Tally:
    """The walk's observer in a comparison. Findings come in any order, so it keeps the lowest paths."""

    def __init__(self, capacity: int) -> None:
        self.groups = Groups()
        self.first: list[Finding] = []
        self._capacity = capacity

    def found(self, code: str, pairs: Pairs) -> None:
        self.groups.total += len(pairs)
        self.groups.add(_group(code, pairs))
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
            self.first.append(Finding(order, steps, in_actual, (pairs.expected[at], pairs.actual[at])))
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


def _group(code: str, pairs: Pairs) -> dict[str, Any]:
    group: dict[str, Any] = {"pattern": pairs.pattern(), "code": code, "count": len(pairs)}
    if code == "unexpected" and pairs.parent is not None and pairs.are_members:
        group["parent"] = pairs.parent.pattern()
    if code in ("value_mismatch", "outside_tolerance"):
        (kind,) = texts.kinds(pairs.expected[:1])
        if code == "outside_tolerance":
            rule = pairs.scope.tolerances[0]
            group["tolerance"] = {"absolute": float(rule.absolute), "relative": float(rule.relative)}
        group["type"] = texts.KIND_NAMES[kind]
        if kind == texts.NUMBER:
            xs, ys = texts.doubles(pairs.expected), texts.doubles(pairs.actual)
            errors = list(map(abs, map(sub, xs, ys)))
            shares = map(truediv, errors, map(max, map(abs, xs), map(abs, ys)))
            group["max_absolute_error"] = float(f"{min(max(errors), 1e308):.6g}")
            group["max_relative_error"] = float(f"{min(max(shares), 2):.6g}")
    return group
