"""Finding every difference between two trajectories, a field at a time over all the rows.

First the rows are paired. A *slot* is one such pair, and slots are in the order of the report. If episode `a`
ends a step early in ACTUAL, pairing by episode gives:

    slot            0    1    2       3    4
    expected row    0    1    2       3    4      a0 a1 a2 b0 b1
    actual row      0    1    ABSENT  2    3      a0 a1    b0 b1

Then each field is compared in all slots at once. A `Difference` holds the slots in which one path differs in
one way, so a million findings cost a few arrays, and only those that the report lists are ever built.
"""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from json_regress.ordering import natural_order
from json_regress.plugin import Failure
from json_regress_tensor.api import Array, Measures, Names, Task, Tolerances, measure_rows
from json_regress_tensor.model.numbering import Numbering
from json_regress_trajectory.format.steps import FIELDS, TENSOR_FIELDS, Steps
from json_regress_trajectory.format.trees import (
    Branch,
    Layout,
    group_by_layout,
    leaf_count,
    measure_tensors,
    member_path,
)
from json_regress_trajectory.rules import TrajectoryRules

ABSENT = -1


class Slots(NamedTuple):
    """The row of each side in each slot. A row that one side lacks is `ABSENT` there."""

    expected: Array
    actual: Array


class Node(NamedTuple):
    """A part of a tensor field: its layout, and how many of the field's tensors precede it."""

    layout: Layout
    leaf: int

    def members(self) -> dict[str, "Node"]:
        """The members of a container, by key."""
        assert isinstance(self.layout, Branch)
        found = {}
        leaf = self.leaf
        for key, layout in zip(self.layout.keys, self.layout.members, strict=True):
            found[key] = Node(layout, leaf)
            leaf += leaf_count(layout)
        return found


class Difference(NamedTuple):
    """One finding for each of some slots."""

    slots: Array
    code: str
    path: str
    """Within a step; empty for a whole row."""
    nodes: tuple[Node | None, Node | None] = (None, None)
    tolerances: Tolerances = Tolerances()
    member: str | None = None
    """The key of what differs, if that is a member beside the data of the tensors in `nodes`."""


class Measured(NamedTuple):
    """The largest error of one tensor, or of the reward, in each of some slots."""

    slots: Array
    path: str
    label: str
    tolerances: Tolerances
    max_error: Array
    broken: Array
    """Where a NaN or an infinity differs, which `max_error` leaves out."""
    expected_tensors: Array | None = None
    """Their indices in the expected side's column. None for the reward."""

    def largest(self) -> float:
        largest: float = self.max_error.max(keepdims=True, initial=0).item()
        return largest


class Comparison:
    """All the differences and errors of two valid trajectories. It runs when it is made."""

    def __init__(self, expected: Steps, actual: Steps, rules: TrajectoryRules) -> None:
        self.expected, self.actual = expected, actual
        self.names = Names(rules)
        self._equal_nan = rules.equal_nan
        self.by_episode = self._pairs_by_episode(rules)
        self.slots = self._pair_rows()
        self.ignored: set[str] = set()
        self.measured: list[Measured] = []
        self.differences: list[Difference] = []
        """Of any one slot, these are in the order of the report."""
        self._add(Difference(np.flatnonzero(self.slots.actual == ABSENT), "missing", ""))
        self._add(Difference(np.flatnonzero(self.slots.expected == ABSENT), "unexpected", ""))
        paired = np.flatnonzero((self.slots.expected != ABSENT) & (self.slots.actual != ABSENT))
        for field in FIELDS:
            if not self._ignores(field):
                self._compare_field(field, paired)
        if self.ignored.issuperset(FIELDS):
            raise Failure("invalid_rules", "ignore: every field is left out, so nothing would be compared")

    def in_order(self) -> tuple[Array, Array]:
        """The slot of every finding, and its index in `differences`."""
        counts = [len(difference.slots) for difference in self.differences]
        slots = np.concatenate(
            [np.empty(0, np.int64), *(difference.slots for difference in self.differences)]
        )
        order = np.argsort(slots, kind="stable")
        return slots[order], np.repeat(np.arange(len(counts)), counts)[order]

    def first_of_each_episode(self, slots: Array) -> list[int]:
        """Given the slot of every finding, the position of the first one in each episode."""
        episodes = Numbering()
        episode_of = np.empty(len(slots), np.int64)
        # The expected side comes last, since its episode counts wherever it has the row.
        for steps, rows_of_slots in ((self.actual, self.slots.actual), (self.expected, self.slots.expected)):
            rows = rows_of_slots[slots]
            present = rows != ABSENT
            episode_of[present] = episodes.of(steps.episode_ids)[steps.columns["episode_id"][rows[present]]]
        return sorted(np.unique(episode_of, return_index=True)[1].tolist())

    def largest_value(self, measured: Measured) -> float:
        """The largest magnitude among the expected values that were measured."""
        if measured.expected_tensors is None:
            values = self.expected.columns["reward"][self.slots.expected[measured.slots]]
        else:
            values = self.expected.trees.column.rows(measured.expected_tensors)
        values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        return max(float(values.max(initial=0)), -float(values.min(initial=0)))

    def _pairs_by_episode(self, rules: TrajectoryRules) -> bool:
        """By default, rows pair by episode where that changes the findings and cannot change the verdict.

        That is so if both sides have the same episodes in the same order, as far as both go, and one of
        them differs in length. Paired by row, that shows as another `step` or `episode_id` in some row.
        """
        if rules.align != "auto":
            return rules.align == "episode"
        if self.names.ignores("step") and self.names.ignores("episode_id"):
            return False
        expected, actual = self.expected.episode_bounds(), self.actual.episode_bounds()
        shared = list(zip(expected, actual, strict=False))
        if any(expected_id != actual_id for expected_id, actual_id in shared):
            return False
        return any(expected[episode] != actual[episode] for episode, _ in shared)

    def _pair_rows(self) -> Slots:
        if not self.by_episode:
            return _side_by_side([range(len(self.expected))], [range(len(self.actual))])
        expected, actual = self.expected.episode_bounds(), self.actual.episode_bounds()
        episodes = expected | actual
        return _side_by_side(
            [expected.get(episode, range(0)) for episode in episodes],
            [actual.get(episode, range(0)) for episode in episodes],
        )

    def _compare_field(self, field: str, slots: Array) -> None:
        expected = self.expected.columns[field][self.slots.expected[slots]]
        actual = self.actual.columns[field][self.slots.actual[slots]]
        if field in TENSOR_FIELDS:
            groups = group_by_layout(self.expected.trees, expected, self.actual.trees, actual)
            for group, expected_layout, actual_layout in groups:
                roots = Node(expected_layout, 0), Node(actual_layout, 0)
                for path, *nodes in self._pair_nodes(field, *roots):
                    self._compare_nodes(slots[group], expected[group], actual[group], path, *nodes)
        elif field == "reward":
            self._compare_rewards(slots, expected, actual)
        else:
            if field == "episode_id":
                # Each side numbers its episodes itself. An id that only ACTUAL has gets a new number.
                numbers = Numbering(zip(self.expected.episode_ids, itertools.count()))
                actual = numbers.of(self.actual.episode_ids)[actual]
            self._add(Difference(slots[expected != actual], "value_mismatch", field))

    def _compare_rewards(self, slots: Array, expected: Array, actual: Array) -> None:
        tolerances = self.names.tolerances("reward", "float64")
        task = Task(tolerances, self._equal_nan)
        measures = measure_rows(expected[:, None], actual[:, None], task)
        failed = self._judge(slots, "reward", "float64", task, measures)
        is_long = np.isin(self.slots.expected[slots], list(self.expected.long_rewards))
        is_long |= np.isin(self.slots.actual[slots], list(self.actual.long_rewards))
        is_long &= np.isfinite(expected) & np.isfinite(actual)
        for index in np.flatnonzero(is_long).tolist():
            was = Fraction(self.expected.reward(self.slots.expected[slots[index]]))
            now = Fraction(self.actual.reward(self.slots.actual[slots[index]]))
            allowed = max(tolerances.absolute, tolerances.relative * max(abs(was), abs(now)))
            failed[index] = abs(was - now) > allowed
        code = "outside_tolerance" if tolerances.stated() else "value_mismatch"
        self._add(Difference(slots[failed], code, "reward"))

    def _pair_nodes(
        self, path: str, expected: Node | None, actual: Node | None
    ) -> Iterator[tuple[str, Node | None, Node | None]]:
        """Descend while both sides have the same kind of container, leaving out what is ignored."""
        if not (expected and actual and _same_container(expected.layout, actual.layout)):
            yield path, expected, actual
            return
        expected_members, actual_members = expected.members(), actual.members()
        for key in sorted(expected_members | actual_members, key=natural_order):
            below = member_path(path, key)
            if not self._ignores(below):
                yield from self._pair_nodes(below, expected_members.get(key), actual_members.get(key))

    def _compare_nodes(
        self,
        slots: Array,
        expected_trees: Array,
        actual_trees: Array,
        path: str,
        expected: Node | None,
        actual: Node | None,
    ) -> None:
        """Compare the parts at one path of values that all have the same two layouts."""
        nodes = expected, actual
        if expected is None or actual is None:
            self._add(Difference(slots, "missing" if expected else "unexpected", path, nodes))
            return
        if isinstance(expected.layout, Branch) or isinstance(actual.layout, Branch):
            self._add(Difference(slots, "type_mismatch", path, nodes))
            return
        expected_tensors = self.expected.trees.tensors(expected_trees, expected.leaf)
        actual_tensors = self.actual.trees.tensors(actual_trees, actual.leaf)
        shape, label = expected.layout
        if expected.layout != actual.layout:
            code = "dtype_mismatch" if actual.layout[0] == shape else "shape_mismatch"
            self._add(Difference(slots, code, path, nodes))
        else:
            task = Task(self.names.tolerances(path, label), self._equal_nan)
            measures = measure_tensors(
                self.expected.trees.column, expected_tensors, self.actual.trees.column, actual_tensors, task
            )
            failed = self._judge(slots, path, label, task, measures, expected_tensors)
            self._add(Difference(slots[failed], "numeric_mismatch", path, nodes, task.tolerances))
        if self.expected.trees.other_members or self.actual.trees.other_members:
            self._compare_other_members(slots, expected_tensors, actual_tensors, path, nodes)

    def _compare_other_members(
        self,
        slots: Array,
        expected_tensors: Array,
        actual_tensors: Array,
        path: str,
        nodes: tuple[Node | None, Node | None],
    ) -> None:
        """A member such as `scale` changes what a tensor's data means, so it must be equal too."""
        differing: dict[tuple[str, str], list[int]] = {}
        for slot, expected_tensor, actual_tensor in zip(
            slots.tolist(), expected_tensors.tolist(), actual_tensors.tolist(), strict=True
        ):
            expected = self.expected.trees.other_members.get(expected_tensor, {})
            actual = self.actual.trees.other_members.get(actual_tensor, {})
            for key in expected | actual:
                if self._ignores(member_path(path, key)) or expected.get(key) == actual.get(key):
                    continue
                code = "value_mismatch"
                if key not in actual:
                    code = "missing"
                elif key not in expected:
                    code = "unexpected"
                differing.setdefault((key, code), []).append(slot)
        for key, code in sorted(differing, key=lambda found: natural_order(found[0])):
            failed = np.array(differing[key, code])
            self._add(Difference(failed, code, member_path(path, key), nodes, member=key))

    def _judge(
        self,
        slots: Array,
        path: str,
        label: str,
        task: Task,
        measures: Measures,
        tensors: Array | None = None,
    ) -> Array:
        """Keep the errors, and return which of the slots fail."""
        self.measured.append(
            Measured(slots, path, label, task.tolerances, measures.max_error, measures.broken, tensors)
        )
        failed: Array = ~measures.passed(task.tolerances)
        return failed

    def _ignores(self, path: str) -> bool:
        if is_ignored := self.names.ignores(path):
            self.ignored.add(path)
        return is_ignored

    def _add(self, difference: Difference) -> None:
        if len(difference.slots):
            self.differences.append(difference)


def _side_by_side(expected: list[range], actual: list[range]) -> Slots:
    """Lay each stretch of rows beside its partner, from their first rows on."""
    starts = np.array([[rows.start for rows in side] for side in (expected, actual)], np.int64)
    lengths = np.array([[len(rows) for rows in side] for side in (expected, actual)], np.int64)
    # Each pair of stretches takes as many slots as the longer has rows.
    slot_counts = lengths.max(axis=0)
    stretch = np.repeat(np.arange(len(slot_counts)), slot_counts)
    offset = np.arange(len(stretch)) - (np.cumsum(slot_counts) - slot_counts)[stretch]
    return Slots(*np.where(offset < lengths[:, stretch], starts[:, stretch] + offset, ABSENT))


def _same_container(expected: Layout, actual: Layout) -> bool:
    return (
        isinstance(expected, Branch) and isinstance(actual, Branch) and expected.is_array == actual.is_array
    )
