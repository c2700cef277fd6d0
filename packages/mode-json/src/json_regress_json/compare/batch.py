"""A batch of nodes that are compared together, and the way back from each to the root."""

import functools
import heapq
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress
from operator import itemgetter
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

_selector_of = functools.lru_cache(maxsize=256)(name_selector)


class Pairs:
    """Pairs of values at one depth and under one scope. A value is `Raw` text, or None if it is absent.

    Pair `i` is a child of the parent's pair `owners[i]`. Paths are built only if something is found.
    So the batch for `/2/x` and `/5/x` has the step "x" and the owners [0, 1], and its parent, the batch of
    those two records, has the steps [2, 5] and the owners [0, 0].
    """

    __slots__ = (
        "_pattern",
        "actual",
        "actual_steps",
        "depth",
        "expected",
        "may_have_moved",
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
        """`steps` is one key for all, or a step for each. `actual_steps` is given where a rule pairs."""
        self.expected = expected
        self.actual = actual
        self.scope = scope
        self.parent = parent
        self.owners = owners
        self.steps = steps
        self.actual_steps = actual_steps
        self.depth: int = parent.depth + 1 if parent is not None else 0
        self.may_have_moved: bool = bool(actual_steps) or (parent is not None and parent.may_have_moved)
        """Whether they lie in an array that a rule has paired, where the sides' paths may differ."""
        self._pattern: str | None = None

    def __len__(self) -> int:
        return len(self.expected)

    @property
    def are_members(self) -> bool:
        """Whether their parents are objects, not arrays."""
        return isinstance(self.steps, str) or isinstance(self.steps[0], str)

    def where(self, chosen: Sequence[object]) -> "Pairs":
        """The pairs for which `chosen` is true."""
        if all(chosen):
            return self
        if chosen.count(False) > len(self) * 0.9:  # few are quicker to fetch than to filter for
            return self.take(list(compress(range(len(self)), chosen)))
        return self._picked(lambda column: list(compress(column, chosen)), self.scope)

    def of_kind(self, kind: int, kinds: bytes) -> "Pairs":
        """The pairs of one kind, given the kind of each."""
        return self if kinds.count(kind) == len(self) else self.where([each == kind for each in kinds])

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
        """The batch in parts of about `SLICE_BYTES` a side. An empty batch has none."""
        if not self:
            return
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

    def steps_to(self, position: int, side: Side) -> list[Step]:
        """The keys and indices that lead from the root to one pair's value on that side."""
        steps = []
        pairs = self
        while pairs.parent is not None:
            own = pairs._steps(side)
            steps.append(own if isinstance(own, str) else own[position])
            pairs, position = pairs.parent, pairs.owners[position]
        return steps[::-1]

    def path(self, position: int, side: Side = EXPECTED) -> str:
        return pointer(self.steps_to(position, side))

    def first_by_path(self, count: int, side: Side) -> list[int]:
        """The positions of the `count` pairs whose paths sort first, in that order.

        No path is built, since each would repeat its ancestors' keys, however long those are. Paths of one
        depth sort by their parents, and then by their last steps.
        """
        return self._first_of(range(len(self)), count, side, "")

    def _first_of(self, positions: Collection[int], count: int, side: Side, follows: str) -> list[int]:
        """`follows` is what comes after these paths: `/a-/x` sorts before `/a/x`, but `/a-` after `/a`."""
        if self.parent is None or len(positions) == 1:
            return list(positions)
        if isinstance(self.steps, str) and self.owners == range(len(self.parent)):
            # Each parent has one of these children, at its own position.
            return self.parent._first_of(positions, count, side, "/")
        owners = set(_at(self.owners, positions))
        first_owners = self.parent._first_of(owners, count, side, "/")
        children: dict[int, Any] = {owner: [] for owner in first_owners}
        if len(owners) == 1:
            children[first_owners[0]] = positions if isinstance(positions, range) else list(positions)
        else:
            for position in positions:
                if self.owners[position] in children:
                    children[self.owners[position]].append(position)
        steps = self._steps(side)
        first: list[int] = []
        for siblings in children.values():
            if len(siblings) == 1:
                first += siblings
            else:
                keys = _sort_keys(_at(steps, siblings), follows)
                lowest = heapq.nsmallest(count - len(first), range(len(keys)), key=keys.__getitem__)
                first += map(siblings.__getitem__, lowest)
            if len(first) == count:
                break
        return first

    def pattern(self) -> str:
        """A JSONPath pattern for these nodes and their like."""
        if self.parent is None:
            return "$"
        if self._pattern is None:
            if isinstance(self.steps, str):
                selector = _selector_of(self.steps)
            else:
                selector = ".*" if self.are_members else "[*]"
            self._pattern = self.parent.pattern() + selector
        return self._pattern

    def _steps(self, side: Side) -> str | Sequence[Step]:
        return self.actual_steps if side == ACTUAL and self.actual_steps else self.steps


def _at(column: Sequence[Any], positions: Collection[int]) -> Sequence[Any]:
    """A range stands for all the positions."""
    return column if isinstance(positions, range) else list(map(column.__getitem__, positions))


def _sort_keys(steps: Sequence[Any], follows: str) -> Sequence[Any]:
    """Keys that sort the steps from one container as their paths sort."""
    if isinstance(steps[0], int):
        return list(map(str, steps))  # a slash sorts before every digit, as the end of a path does
    joined = "".join(steps)
    if not follows and joined.isascii() and escape_key(joined) == joined:
        return steps
    return [utf16_order(escape_key(step) + follows) for step in steps]
