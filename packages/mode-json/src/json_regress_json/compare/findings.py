"""What the mode puts into a report. The renderers convert the report back to these."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from json_regress.plugin import FindingGroup, UnusedRule
from json_regress.textdiff import TextPart

Movement = Literal["shifted", "reordered"]


class Location(msgspec.Struct):
    path: str
    """A pointer into expected, or for an `unexpected` node into actual."""
    actual_path: str | UnsetType = UNSET
    """Given inside an array that a rule has paired."""
    line: int | UnsetType = UNSET
    """For JSON Lines, the line on the side that `path` points into."""


class Values(msgspec.Struct):
    """A finding's details: each side as `shown_value` gives it."""

    expected: dict[str, Any]
    actual: dict[str, Any]
    key: str | UnsetType = UNSET
    """Inside arrays that are paired by key, those of the records around it, outermost first: `id=7`."""
    differing_part: TextPart | UnsetType = UNSET
    """For two strings of which one is too long to show whole."""


class Finding(msgspec.Struct):
    code: str
    location: Location
    details: Any
    """`Values`, unless the finding is about a leaf that JSON cannot hold."""


class Tolerance(msgspec.Struct, omit_defaults=True):
    absolute: float
    relative: float
    better: str | None = None


class Group(msgspec.Struct, omit_defaults=True):
    """All the findings with one code at one pattern. An optional field is set if it holds for them all."""

    pattern: str
    code: str
    count: int
    parent: str | None = None
    """For unexpected members, the pattern of the objects that have them."""
    type: str | None = None
    tolerance: Tolerance | None = None
    max_absolute_error: float | None = None
    max_relative_error: float | None = None
    container_tolerance: str | None = None
    """For numbers with no tolerance of their own, the path of one that selects a container around them."""
    are_exact_integers: bool = False
    """Whether they are integers, which the top-level tolerance does not reach."""


class MovedArray(msgspec.Struct):
    pattern: str
    elements: Movement


class Scrambled(msgspec.Struct):
    """An array whose records seem to face the wrong partners."""

    pattern: str
    key: str | None
    """A member by which they would pair, if there is one."""


class Statistics(msgspec.Struct):
    """A match has only its unused rules, if there are any."""

    patterns: list[Group] | UnsetType = UNSET
    moved: list[MovedArray] | UnsetType = UNSET
    scrambled: list[Scrambled] | UnsetType = UNSET
    finding_groups: list[FindingGroup] | UnsetType = UNSET
    """Given if the report does not list every finding."""
    unused_rules: list[UnusedRule] | UnsetType = UNSET
