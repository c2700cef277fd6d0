"""Which rules apply at a node, and which can still apply below it.

The paths of all rules form one automaton, whose states are built as the comparison reaches them.
Nodes in the same state are compared together, so a pattern costs nothing for each node.
"""

import functools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from json_regress_json.rules import ArrayRule, JsonRules, MatcherRule, ToleranceRule
from json_regress_json.rules.paths import Segment, Step, is_pattern, parse_path

Field = Literal["ignore_paths", "tolerances", "arrays", "allow_extra", "matchers"]


class _Progress(NamedTuple):
    """A rule, with the part of its path that is still to be matched."""

    field: Field
    rule: Any
    rank: tuple[bool, int]
    rest: tuple[Segment, ...]

    def advanced(self) -> "_Progress":
        return _Progress(self.field, self.rule, self.rank, self.rest[1:])


@functools.lru_cache(maxsize=4)
def root_scope(rules: JsonRules) -> "Scope":
    fields: tuple[Field, ...] = ("ignore_paths", "tolerances", "arrays", "allow_extra", "matchers")
    started = []
    for field in fields:
        for rule in getattr(rules, field):
            path = rule if isinstance(rule, str) else rule.path
            segments = parse_path(path)
            rank = not is_pattern(path), sum(segment.is_literal for segment in segments)
            started.append(_Progress(field, rule, rank, segments))
    return Scope(frozenset(started), False, {})


class Scope:
    """The rules at a node. Where a setting is a tuple, two or more in it are a tie."""

    def __init__(self, live: frozenset[_Progress], waived: bool, known: dict[object, "Scope"]) -> None:
        here = [progress for progress in live if not progress.rest]
        below = [progress for progress in live if progress.rest]
        fields = {progress.field for progress in live}

        self.ignored = any(progress.field == "ignore_paths" for progress in here)
        self.allow_extra = any(progress.field == "allow_extra" for progress in here)
        self.tolerances: tuple[ToleranceRule, ...] = _winners(here, "tolerances")
        self.arrays: tuple[ArrayRule, ...] = _winners(here, "arrays")
        self.matchers: tuple[MatcherRule, ...] = _winners(here, "matchers")

        self.waived = waived
        """Under a matcher, where nothing counts but other matchers."""
        self.skipped = self.ignored or (waived and "matchers" not in fields)
        self.matchers_below = any(progress.field == "matchers" for progress in below)
        self.fields = fields
        """The kinds of rule that may apply here or below."""
        self.loose = not fields.isdisjoint(("tolerances", "allow_extra", "matchers")) or any(
            segment.position is not None for progress in below for segment in progress.rest
        )
        """Whether two values that match a third might not match each other."""
        self.demands = {_last_name(progress) for progress in live if _checks_equal_values(progress)}
        """For each rule that even equal values can break, a key that must occur for it to apply, or None."""

        self.named: dict[Step, list[_Progress]] = {}
        """The keys and indices that some rule tells from the others."""
        self._any_child: list[_Progress] = []
        for progress in below:
            if not self.matchers or progress.field in ("ignore_paths", "matchers"):
                self._follow(progress)
        self.indices = sorted(step for step in self.named if isinstance(step, int))
        self._known = known
        self._children: dict[Step | None, Scope] = {}

    def child(self, step: Step | None = None) -> "Scope":
        """The scope one step down. With no step, that of every child that is not `named`."""
        named = step if step in self.named else None
        if named not in self._children:
            live = frozenset(self._any_child if named is None else self._any_child + self.named[named])
            state = live, self.waived or bool(self.matchers)
            if state not in self._known:
                self._known[state] = Scope(*state, self._known)
            self._children[named] = self._known[state]
        return self._children[named]

    def follow(self, steps: Iterable[Step]) -> "Scope":
        """The scope at the end of the steps, or that of the first ignored node on the way."""
        scope = self
        for step in steps:
            if not scope.ignored:
                scope = scope.child(step)
        return scope

    def _follow(self, progress: _Progress) -> None:
        segment = progress.rest[0]
        if segment.descends:
            self._any_child.append(progress)
        if not segment.is_literal:
            self._any_child.append(progress.advanced())
        for step in (segment.name, segment.position):
            if step is not None:
                self.named.setdefault(step, []).append(progress.advanced())


def _winners(here: list[_Progress], field: Field) -> tuple[Any, ...]:
    """One rule for each different setting among those of the highest rank, whatever their order."""
    rivals = [progress for progress in here if progress.field == field]
    best = max((progress.rank for progress in rivals), default=None)
    rules = sorted(
        (progress.rule for progress in rivals if progress.rank == best), key=lambda rule: rule.path
    )
    return tuple({_setting(rule): rule for rule in rules}.values())


def _setting(rule: msgspec.Struct) -> tuple[object, ...]:
    _path, *values = msgspec.structs.astuple(rule)
    return tuple(frozenset(value) if isinstance(value, tuple) else value for value in values)


def _checks_equal_values(progress: _Progress) -> bool:
    return progress.field == "matchers" or (progress.field == "arrays" and progress.rule.match == "key")


def _last_name(progress: _Progress) -> str | None:
    names = [
        segment.name for segment in progress.rest if segment.name is not None and segment.position is None
    ]
    return names[-1] if names else None
