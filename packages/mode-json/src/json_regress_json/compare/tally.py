"""Counting every finding, and keeping those that come first."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET, Raw

from json_regress.jsontext import REDACTED, pointer, shown_briefly
from json_regress.ordering import utf16_order
from json_regress.plugin import examples_for_each
from json_regress.textdiff import differing_part
from json_regress_json.compare import raw
from json_regress_json.compare.batch import ACTUAL, EXPECTED, Pairs, Side
from json_regress_json.compare.children import Elements
from json_regress_json.compare.findings import Finding, Group, Location, Values
from json_regress_json.compare.leaves import Leaves
from json_regress_json.compare.statistics import Groups, group_of, movement, scrambled_records
from json_regress_json.compare.walk import Observer
from json_regress_json.redact.shown import Secrets, shown
from json_regress_json.rules.paths import Step

_SAMPLED_ARRAYS = 4
_KEY_WIDTH = 60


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
    keyed_records: list["_KeyedRecord"]


class _KeyedRecord(NamedTuple):
    """A record around a finding, in an array that is paired by key."""

    depth: int
    text: Raw
    names: tuple[str, ...]
    is_unexpected: bool


GroupKey = tuple[str, str]
"""A pattern and a code."""


class Tally(Observer):
    """The walk's observer in a comparison. Findings come in any order, so it keeps the lowest paths.

    It keeps those of all the findings, which the report lists, and a few of each group, as its examples.
    """

    def __init__(self, capacity: int, secrets: Secrets, max_findings: int) -> None:
        self.groups = Groups()
        self._kept: list[_Kept] = []
        self._examples: dict[GroupKey, list[_Kept]] = {}
        self._max_findings = max_findings
        self._capacity = capacity
        self._secrets = secrets
        self._findings: dict[int, Finding] = {}
        """Those written so far, by the id of their `_Kept`. One may be both listed and an example."""

    def found(self, code: str, pairs: Pairs) -> None:
        group = group_of(code, pairs)
        if group.type == "number" and self._secrets.hides_moved(pairs):
            group.max_absolute_error = group.max_relative_error = None  # they would give the number away
        self._keep(group, pairs, None)

    def found_leaf(self, code: str, pair: Pairs, details: Any) -> None:
        self._keep(Group(pair.pattern(), code, 1), pair, details)

    def compared_by_index(self, arrays: Pairs, expected: Elements, actual: Elements) -> None:
        for sides in islice(zip(expected, actual, strict=True), _SAMPLED_ARRAYS):
            if how := movement(*sides, arrays.scope):
                self.groups.note_moved(arrays.pattern(), how)
            if arrays.pattern() not in self.groups.scrambled and (found := scrambled_records(*sides, arrays)):
                self.groups.note_scrambled(found)

    def first_findings(self, leaves: Leaves) -> list[Finding]:
        """The findings that were kept, in the report's order."""
        return [self._written(kept, leaves) for kept in self._kept]

    def examples(self, leaves: Leaves) -> dict[GroupKey, list[Finding]]:
        """The first few findings of each group, in the report's order."""
        count = examples_for_each(len(self.groups), self._max_findings)
        return {
            key: [self._written(kept, leaves) for kept in first[:count]]
            for key, first in self._examples.items()
        }

    def _written(self, kept: _Kept, leaves: Leaves) -> Finding:
        if id(kept) not in self._findings:
            self._findings[id(kept)] = self._finding(kept, leaves)
        return self._findings[id(kept)]

    def _finding(self, kept: _Kept, leaves: Leaves) -> Finding:
        location = Location(pointer(kept.steps[side_of(kept.code)]))
        if kept.has_actual_path:
            location.actual_path = pointer(kept.steps[ACTUAL])
        keys = (key for record in kept.keyed_records for key in self._keys(record, kept, leaves))
        key = ", ".join(keys)
        details = kept.leaf_details
        if details is None:
            details = msgspec.structs.replace(self._values(kept, leaves), key=key or UNSET)
        elif key:
            details = {**details, "key": key}
        return Finding(kept.code, location, details)

    def _values(self, kept: _Kept, leaves: Leaves) -> Values:
        expected, actual = (value and leaves.shown(value) for value in kept.values)
        scopes = self._secrets.of_finding(kept.code, *kept.steps)
        values = Values(shown(expected, scopes[EXPECTED]), shown(actual, scopes[ACTUAL]))
        sides = values.expected, values.actual
        # A string that is hidden is shown as a placeholder, and then no part of it may be shown either.
        is_long = any("preview" in side for side in sides)
        is_hidden = any(str(side.get("value")).startswith(REDACTED.removesuffix(">")) for side in sides)
        if expected and actual and kept.code == "value_mismatch" and is_long and not is_hidden:
            texts = raw.decode(expected), raw.decode(actual)
            if all(isinstance(text, str) for text in texts):
                values.differing_part = differing_part(*texts)
        return values

    def _keys(self, record: _KeyedRecord, kept: _Kept, leaves: Leaves) -> list[str]:
        """`id=7` for each member of the key, unless it would be hidden if the whole record were shown."""
        if raw.kind(record.text) != raw.OBJECT:
            return []
        members = raw.open_object(record.text)
        code = "unexpected" if record.is_unexpected else "missing"
        scopes = self._secrets.of_finding(code, *(steps[: record.depth] for steps in kept.steps))[ACTUAL]
        if any(scope.ignored for scope in scopes):
            return []
        keys = []
        for name in filter(members.__contains__, record.names):
            value = shown(leaves.shown(members[name]), [scope.child(name) for scope in scopes])
            if value.get("value") != REDACTED:
                keys.append(f"{name}={shown_briefly(value, _KEY_WIDTH)}")
        return keys

    def _keep(self, group: Group, pairs: Pairs, details: Any) -> None:
        code, side = group.code, side_of(group.code)
        self.groups.add(group)
        lists = [(self._kept, self._capacity)]
        if (group.pattern, code) in self.groups:
            examples = self._examples.setdefault((group.pattern, code), [])
            lists.append((examples, examples_for_each(len(self.groups), self._max_findings)))
        # Finding a batch's lowest path is quick, and most often shows that none of it is wanted.
        (first,) = pairs.first_by_path(1, side)
        lowest = report_order(pairs.path(first, side), code)
        lists = [(kept, count) for kept, count in lists if _has_room(kept, count, lowest)]
        if not lists:
            return
        # An element that actual lacks has no path there.
        has_actual_path = pairs.may_have_moved and not (code == "missing" and pairs.actual_steps)
        added = []
        for position in pairs.first_by_path(max(count for _, count in lists), side):
            way = pairs.steps_to(position, EXPECTED)
            steps = way, pairs.steps_to(position, ACTUAL) if pairs.may_have_moved else way
            order = report_order(pointer(steps[side]), code)
            if not any(_has_room(kept, count, order) for kept, count in lists):
                break
            values = pairs.expected[position], pairs.actual[position]
            records = _keyed_records(pairs, position, len(steps[side])) if pairs.may_have_moved else []
            added.append(_Kept(order, code, steps, has_actual_path, values, details, records))
        for kept, count in lists:
            kept[:] = sorted(kept + added, key=lambda each: each.order)[:count]


def _has_room(kept: list[_Kept], count: int, order: tuple[bytes, str]) -> bool:
    return len(kept) < count or (count > 0 and order < kept[count - 1].order)


def _keyed_records(pairs: Pairs, position: int, depth: int) -> list[_KeyedRecord]:
    """Those that hold one pair, or are it, outermost first. `depth` is the number of steps to the pair."""
    records = []
    while pairs.parent is not None:
        rules = pairs.parent.scope.arrays
        if pairs.actual_steps and rules and rules[0].match == "key":
            expected, actual = pairs.expected[position], pairs.actual[position]
            records.append(_KeyedRecord(depth, expected or actual, rules[0].keys, expected is None))
        pairs, position, depth = pairs.parent, pairs.owners[position], depth - 1
    return records[::-1]
