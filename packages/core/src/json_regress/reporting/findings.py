"""The collector that counts every finding and keeps only the first few."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import msgspec

from json_regress.errors import Failure

Fields = msgspec.Struct | Mapping[str, Any]
"""A finding's location or details, or a mode's statistics."""

_EXAMPLES = 10
_SCALARS = frozenset([str, int, float, bool, type(None)])
_LISTS = (list, tuple)
_MAPPINGS = (dict, Mapping)


class Finding(msgspec.Struct, frozen=True):
    code: str
    location: dict[str, Any]
    details: dict[str, Any]


class UnusedRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """An entry of the rules that selected nothing on either side, and so may be misspelt.

    A mode lists these in its statistics under `unused_rules`, also for a match, and the summary names each:
    `UnusedRule("matchers", "/reqest_id")`.
    """

    rule: str
    entry: str
    """Its path, glob or name, as it was written."""
    hint: str | None = None


class FindingGroup(msgspec.Struct):
    """All the findings with one code at one kind of place, such as a pattern of paths or a field."""

    code: str
    place: str
    count: int
    examples: list[Any]
    """Findings of the group that the report does not list, each as `{code, location, details}`."""


class Findings:
    """Add findings in the order in which the report should list them.

    A location or details is a msgspec struct or a dict. It holds more of those, lists, tuples, text,
    bools, None, integers of any size, finite floats and `Decimal`. A field that is `UNSET` is left out.

        class Sizes(msgspec.Struct):
            expected: int
            actual: int

        findings.add("size_mismatch", {"row": 7}, Sizes(3, 4))
    """

    def __init__(self, max_findings: int) -> None:
        self.max_findings = max_findings
        self.total = 0
        # One is kept even at a bound of zero, for the report's `first_difference`.
        self._capacity = max(max_findings, 1)
        self._errors: list[Finding] = []
        self._differences: list[Finding] = []
        self._by_code: dict[str, int] = {}
        self._examples: list[Finding] = []

    @property
    def room(self) -> int:
        """How many more findings will be kept. At zero, `count` saves building their details."""
        return self._capacity - len(self._differences)

    @property
    def has_error(self) -> bool:
        return bool(self._errors)

    @property
    def kept(self) -> list[Finding]:
        """Errors come first, so that no bound hides why a run gave no verdict."""
        return [*self._errors, *self._differences][: self._capacity]

    def add(self, code: str, location: Fields, details: Fields) -> None:
        """Record a difference, which makes the result a mismatch."""
        if not self.room and self.wants(code):
            self._examples.append(Finding(code, to_plain(location), to_plain(details)))
        self._by_code[code] = self._by_code.get(code, 0) + 1
        self._keep(self._differences, code, location, details)

    def wants(self, code: str) -> bool:
        """Whether a difference with this code would be kept: in the list, or else as one of the examples."""
        return bool(self.room) or self._by_code.get(code, 0) < min(_EXAMPLES, self.max_findings)

    def groups(self) -> "list[FindingGroup] | msgspec.UnsetType":
        """The statistic `finding_groups`, by code, if the list has no room for every difference."""
        if self.total <= self._capacity:
            return msgspec.UNSET
        return [
            FindingGroup(code, "", count, [example for example in self._examples if example.code == code])
            for code, count in self._by_code.items()
        ]

    def count(self, more: int = 1, code: str | None = None) -> None:
        """Count differences for which there is no `room`. `groups` needs to know their code."""
        if more < 0 or (more and self.room):
            raise ValueError("only findings past the bound may be counted without being added")
        self.total += more
        if code and more:
            self._by_code[code] = self._by_code.get(code, 0) + more

    def add_error(self, code: str, location: Fields, details: Fields) -> None:
        """Record a reason why the inputs are not comparable, which makes the result an error."""
        self._keep(self._errors, code, location, details)

    def add_failure(self, failure: Failure) -> None:
        self.add_error(failure.code, failure.location, {**failure.details, "message": failure.message})

    def extend(self, other: "Findings", **location: Any) -> None:
        """Append the findings of a part that was compared under the same bound, adding to each location."""
        total = self.total + other.total
        for kept, added in ((self._errors, other._errors), (self._differences, other._differences)):
            for finding in added:
                self._keep(kept, finding.code, {**finding.location, **location}, finding.details)
        self.total = total

    def _keep(self, kept: list[Finding], code: str, location: Fields, details: Fields) -> None:
        self.total += 1
        if len(kept) < self._capacity:
            kept.append(Finding(code, to_plain(location), to_plain(details)))


def listed_statistic(
    statistics: Mapping[str, Any], name: str, entry: type[msgspec.Struct]
) -> list[dict[str, Any]]:
    """A statistic that core reads, such as `unused_rules`, if it is a list of the struct `entry`.

    A plugin may have given that name to a statistic of its own. The list is then empty.
    """
    listed: list[dict[str, Any]] = statistics.get(name, [])
    if not listed:
        return []
    try:
        msgspec.convert(listed, list[entry])  # type: ignore[valid-type]
    except msgspec.ValidationError:
        return []
    return listed


def listed_findings(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The findings of `report` that can be shown. Even at `max_findings: 0` there is the first.

    For example, a summary's lines can be `[finding["code"] for finding in listed_findings(report)]`.
    """
    if report["findings"]:
        return list(report["findings"])
    return [report["first_difference"]] if report["first_difference"] else []


def to_plain(value: Any) -> Any:
    """`value` with a dict for each struct and a list for each tuple, as a reader of the report sees it."""
    if type(value) is list and _SCALARS.issuperset(map(type, value)):
        return value.copy()
    if isinstance(value, msgspec.Struct):
        value = msgspec.to_builtins(value, builtin_types=[Decimal], enc_hook=_as_base_type)
    if isinstance(value, _LISTS):
        return [item if type(item) in _SCALARS else to_plain(item) for item in value]
    if isinstance(value, _MAPPINGS):
        return {
            key: item if type(item) in _SCALARS else to_plain(item)
            for key, item in value.items()
            if item is not msgspec.UNSET
        }
    return value


def _as_base_type(value: object) -> object:
    """msgspec takes no subclass of a scalar type, and numpy's float64 is one."""
    for base in (float, int, Decimal, str):
        if isinstance(value, base):
            return base(value)
    raise TypeError(f"{value!r:.60} of type {type(value).__name__} cannot be written as JSON")
