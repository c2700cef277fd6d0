"""What varies between reruns, gathered from the walk."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from msgspec import Raw

from json_regress.jsontext import pointer
from json_regress_json.compare import raw
from json_regress_json.compare.batch import Pairs
from json_regress_json.compare.children import Elements
from json_regress_json.compare.walk import Observer
from json_regress_json.rules import ArrayRule, ToleranceRule

VALUE_CODES = {"value_mismatch", "outside_tolerance"}
_SAMPLED_ARRAYS = 100

Place = tuple[Any, ...]
"""A node as (its parent's place, its step), or () for the root. Unlike a pointer, it copies no long key."""


@dataclass
class Variation:
    """The nodes at one pattern that differed."""

    codes: set[str] = field(default_factory=set)
    places: set[Place] = field(default_factory=set)
    expected: list[Any] = field(default_factory=list)
    actual: list[Any] = field(default_factory=list)
    exceeded: ToleranceRule | None = None
    """The tolerance of the base rules that the numbers are outside of, if they have one."""

    @classmethod
    def of_all(cls, variations: Iterable["Variation"]) -> "Variation":
        merged = cls()
        for variation in variations:
            merged.codes |= variation.codes
            merged.places |= variation.places
            merged.expected += variation.expected
            merged.actual += variation.actual
        return merged


class Evidence(Observer):
    """The walk's observer in a calibration. It gathers variations and reordered arrays, each by pattern."""

    def __init__(self) -> None:
        self.variations: dict[str, Variation] = {}
        self.reordered: dict[str, ArrayRule] = {}

    def found(self, code: str, pairs: Pairs) -> None:
        if code == "matcher_mismatch":
            return  # a base rule that the reruns break is for its author to change
        if code in ("missing", "unexpected") and not pairs.are_members and pairs.parent is not None:
            code, pairs = "resized", pairs.parent.take(sorted(set(pairs.owners)))
        # A base tolerance that is too tight is widened where it stands, since it may outrank a new one.
        is_too_tight = code == "outside_tolerance" and not pairs.scope.has_top_level_tolerance
        path = pairs.scope.tolerances[0].path if is_too_tight else pairs.pattern()
        if code == "value_mismatch" and (
            raw.non_finite(pairs.expected[0]) or raw.non_finite(pairs.actual[0])
        ):
            code = "non_finite"
        variation = self.variations.setdefault(path, Variation())
        variation.codes.add(code)
        if code == "outside_tolerance":
            variation.exceeded = pairs.scope.tolerances[0]
        variation.places.update(_places(pairs, range(len(pairs))))
        if code in VALUE_CODES:
            variation.expected += raw.decode(raw.encode(pairs.expected))
            variation.actual += raw.decode(raw.encode(pairs.actual))

    def compared_by_index(self, arrays: Pairs, expected: Elements, actual: Elements) -> None:
        pattern = arrays.pattern()
        for sides in islice(zip(expected, actual, strict=True), _SAMPLED_ARRAYS):
            if pattern in self.reordered:
                return
            if _is_permuted(*sides):
                self.reordered[pattern] = ArrayRule(path=pattern, match="unordered")
            elif name := _permuted_key(*sides):
                self.reordered[pattern] = ArrayRule(path=pattern, match="key", keys=(name,))


def _places(pairs: Pairs, positions: Collection[int]) -> list[Place]:
    if pairs.parent is None:
        return [()]
    owners = set(map(pairs.owners.__getitem__, positions))
    parents = dict(zip(owners, _places(pairs.parent, owners), strict=True))
    steps = pairs.steps
    return [
        (parents[pairs.owners[at]], steps if isinstance(steps, str) else str(steps[at])) for at in positions
    ]


def pointer_to(place: Place) -> str:
    return pointer_to(place[0]) + pointer(place[1:]) if place else ""


def _is_permuted(expected: list[Raw], actual: list[Raw]) -> bool:
    if len(expected) != len(actual) or expected == actual:
        return False
    expected_values, actual_values = list(map(raw.canonical, expected)), list(map(raw.canonical, actual))
    return expected_values != actual_values and sorted(expected_values) == sorted(actual_values)


def _permuted_key(expected: list[Raw], actual: list[Raw]) -> str | None:
    """A member that tells the records apart, and has the same values in another order."""
    if len(expected) != len(actual) or set(raw.kinds(expected + actual)) != {raw.OBJECT}:
        return None
    records = list(map(raw.open_object, expected + actual))
    shared = set(records[0]).intersection(*records)
    for name in sorted(shared, key=lambda name: (not name.lower().endswith("id"), len(name), name)):
        values = [record[name] for record in records]
        expected_values, actual_values = values[: len(expected)], values[len(expected) :]
        if len(set(map(bytes, expected_values))) == len(expected):
            if expected_values == actual_values and name.lower().endswith("id"):
                return None
            if _is_permuted(expected_values, actual_values):
                return name
    return None
