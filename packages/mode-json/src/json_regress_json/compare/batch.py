"""A batch of nodes that are compared together, and the way back from each to the root."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from operator import add, itemgetter
from typing import Any, Literal

from json_regress.jsontext import escape_key, pointer
from json_regress.ordering import utf16_order
from json_regress_json.rules.paths import Step, name_selector
from json_regress_json.rules.scopes import Scope

Side = Literal[0, 1]
EXPECTED: Side = 0
ACTUAL: Side = 1

# What is opened at once. Small enough for its Python objects to stay in cache.
SLICE_BYTES = 1 << 17


class Pairs:
    """Pairs of values at one depth and under one scope. A value is `Raw` text, or None if it is absent.

    Pair `i` is a child of the parent's pair `owners[i]`. Paths are built only if something is found.
    """

    __slots__ = (
        "_lowest",
        "_paths",
        "actual",
        "actual_steps",
        "depth",
        "expected",
        "owners",
        "parent",
        "scope",
        "steps",
    )

    def __init__(
        self,
        expected: list[Any],
        actual: list[Any],
        scope: Scope,
        parent: "Pairs | None" = None,
        owners: Sequence[int] = (0,),
        steps: str | Sequence[Step] = "",
        actual_steps: Sequence[int] | None = None,
    ) -> None:
        """`steps` is one key for all, or a step for each. `actual_steps` is for a re-paired array."""
        self.expected = expected
        self.actual = actual
        self.scope = scope
        self.parent = parent
        self.owners = owners
        self.steps = steps
        self.actual_steps = actual_steps
        self.depth: int = parent.depth + 1 if parent is not None else 0
        self._paths: dict[Side, list[str]] = {}
        self._lowest: dict[Side, bytes] = {}

    def __len__(self) -> int:
        return len(self.expected)

    @property
    def are_members(self) -> bool:
        """Whether their parents are objects, not arrays."""
        return isinstance(self.steps, str) or isinstance(self.steps[0], str)

    @property
    def is_repaired(self) -> bool:
        """Whether they lie in an array that a rule has paired, where the sides' paths may differ."""
        return bool(self.actual_steps) or (self.parent is not None and self.parent.is_repaired)

    def where(self, chosen: Sequence[object]) -> "Pairs":
        """The pairs for which `chosen` is true."""
        if all(chosen):
            return self
        if chosen.count(False) > len(self) * 0.9:  # few are quicker to fetch than to filter for
            return self.take(list(compress(range(len(self)), chosen)))
        return self._picked(lambda column: list(compress(column, chosen)), self.scope)

    def take(self, positions: Sequence[int], scope: Scope | None = None) -> "Pairs":
        return self._picked(lambda column: [column[i] for i in positions], scope or self.scope)

    def _picked(self, pick: Callable[[Sequence[Any]], Any], scope: Scope) -> "Pairs":
        return Pairs(
            pick(self.expected),
            pick(self.actual),
            scope,
            self.parent,
            pick(self.owners),
            self.steps if isinstance(self.steps, str) else pick(self.steps),
            self.actual_steps and pick(self.actual_steps),
        )

    def with_values(self, expected: list[Any], actual: list[Any]) -> "Pairs":
        return Pairs(expected, actual, self.scope, self.parent, self.owners, self.steps, self.actual_steps)

    def size(self) -> int:
        return sum(map(len, self.expected)) + sum(map(len, self.actual))

    def slices(self) -> Iterator["Pairs"]:
        count = max(1, len(self) * 2 * SLICE_BYTES // self.size())
        if count >= len(self):
            yield self
        else:
            for start in range(0, len(self), count):
                yield self._picked(itemgetter(slice(start, start + count)), self.scope)

    def by_scope(self) -> Iterator["Pairs"]:
        """Split children with steps of their own, giving each part the scope that its steps lead to."""
        assert self.parent is not None
        outer = self.parent.scope
        if not outer.singled_out(self.steps):
            yield self
            return
        groups: dict[Scope, list[int]] = {}
        for position, step in enumerate(self.steps):
            groups.setdefault(outer.child(step), []).append(position)
        for scope, positions in groups.items():
            yield self.take(positions, scope)

    def lineage(self, position: int) -> Iterator[tuple["Pairs", int]]:
        """The pair and its ancestors, upwards and without the root, each with its position."""
        pairs = self
        while pairs.parent is not None:
            yield pairs, position
            pairs, position = pairs.parent, pairs.owners[position]

    def steps_to(self, position: int, side: Side) -> list[Step]:
        steps = [(pairs._steps(side), at) for pairs, at in self.lineage(position)]
        return [step if isinstance(step, str) else step[at] for step, at in reversed(steps)]

    def path(self, position: int, side: Side = EXPECTED) -> str:
        return pointer(self.steps_to(position, side))

    def paths(self, side: Side) -> list[str]:
        if self.parent is None:
            return [""]
        if side not in self._paths:
            steps = self._steps(side)
            if isinstance(steps, str):
                ends = [f"/{escape_key(steps)}"] * len(self)
            else:
                ends = [f"/{step if type(step) is int else escape_key(str(step))}" for step in steps]
            self._paths[side] = list(map(add, map(self.parent.paths(side).__getitem__, self.owners), ends))
        return self._paths[side]

    def all_after(self, bound: bytes, side: Side) -> bool:
        """Whether every path sorts after `bound`. The parent's paths often settle it for all its children."""
        if self.parent is not None and self.parent.all_after(bound, side):
            return True
        if side not in self._lowest:
            paths = self.paths(side)
            self._lowest[side] = utf16_order(
                min(paths, key=None if all(map(str.isascii, paths)) else utf16_order)
            )
        return self._lowest[side] > bound

    def pattern(self) -> str:
        """A JSONPath pattern for these nodes and their like."""
        if self.parent is None:
            return "$"
        if isinstance(self.steps, str):
            return self.parent.pattern() + name_selector(self.steps)
        return self.parent.pattern() + (".*" if self.are_members else "[*]")

    def _steps(self, side: Side) -> str | Sequence[Step]:
        return self.actual_steps if side == ACTUAL and self.actual_steps else self.steps
