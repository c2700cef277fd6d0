"""Finding every difference in one window of two trajectories, a field at a time over all its slots.

`pairing` says what windows and slots are. A `Difference` holds the slots in which one path differs in one
way, so a thousand findings cost a few arrays, and only those that the report lists are ever built.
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
from json_regress_trajectory.format.steps import CUT, FIELDS, TENSOR_FIELDS, UNSTATED, Steps
from json_regress_trajectory.format.trees import (
    Branch,
    Layout,
    group_by_layout,
    leaf_count,
    measure_tensors,
    member_path,
)

ABSENT = -1


class Slots(NamedTuple):
    """The row of each side's batch in each slot. A row that one side lacks is `ABSENT` there."""

    expected: Array
    actual: Array

    def paired(self) -> Array:
        """The slots that have both rows."""
        return np.flatnonzero((self.expected != ABSENT) & (self.actual != ABSENT))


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


class Cuts(NamedTuple):
    """Of the steps that both sides truncate, how many say which kind of end it was, by side."""

    both: int = 0
    only_expected: int = 0
    only_actual: int = 0


class Comparison:
    """All the differences and errors in one window. It runs when it is made."""

    def __init__(self, expected: Steps, actual: Steps, slots: Slots, names: Names, equal_nan: bool) -> None:
        self.expected, self.actual, self.slots = expected, actual, slots
        self.names = names
        self._equal_nan = equal_nan
        self.ignored: set[str] = set()
        self.cuts = Cuts()
        self.measured: list[Measured] = []
        self.differences: list[Difference] = []
        """Of any one slot, these are in the order of the report."""
        self._add(Difference(np.flatnonzero(self.slots.actual == ABSENT), "missing", ""))
        self._add(Difference(np.flatnonzero(self.slots.expected == ABSENT), "unexpected", ""))
        paired = slots.paired()
        for field in FIELDS:
            if not self._ignores(field):
                self._compare_field(field, paired)
        if "truncated" not in self.ignored:
            self._compare_field(CUT, paired)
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

    def first_of_each_episode(self, slots: Array) -> dict[str, int]:
        """Given the slot of every finding, the position of the first one in each episode, in their order."""
        episodes = Numbering()
        episode_of = np.empty(len(slots), np.int64)
        # The expected side comes last, since its episode counts wherever it has the row.
        for steps, rows_of_slots in ((self.actual, self.slots.actual), (self.expected, self.slots.expected)):
            rows = rows_of_slots[slots]
            present = rows != ABSENT
            episode_of[present] = episodes.of(steps.episode_ids)[steps.columns["episode_id"][rows[present]]]
        ids, firsts = list(episodes), np.sort(np.unique(episode_of, return_index=True)[1])
        return dict(zip(map(ids.__getitem__, episode_of[firsts].tolist()), firsts.tolist(), strict=True))

    def largest_value(self, measured: Measured) -> float:
        """The largest magnitude among the expected values that were measured."""
        if measured.expected_tensors is None:
            values = self.expected.columns["reward"][self.slots.expected[measured.slots]]
        else:
            values = self.expected.trees.column.rows(measured.expected_tensors)
        values = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        return max(float(values.max(initial=0)), -float(values.min(initial=0)))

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
        elif field == "episode_id":
            rows, actual_rows = self.slots.expected[slots], self.slots.actual[slots]
            differs = episodes_differ(self.expected, rows, self.actual, actual_rows)
            self._add(Difference(slots[differs], "value_mismatch", field))
        elif field == CUT:
            self._compare_cuts(slots, expected, actual)
        else:
            self._add(Difference(slots[expected != actual], "value_mismatch", field))

    def _compare_cuts(self, slots: Array, expected: Array, actual: Array) -> None:
        """Only the Gymnasium wrappers write `cut`, so a file may rightly lack it."""
        in_expected, in_actual = expected != UNSTATED, actual != UNSTATED
        if not (in_expected.any() or in_actual.any()) or self._ignores(CUT):
            return
        self._add(Difference(slots[in_expected & in_actual & (expected != actual)], "value_mismatch", CUT))
        is_truncated = np.logical_and(
            self.expected.columns["truncated"][self.slots.expected[slots]],
            self.actual.columns["truncated"][self.slots.actual[slots]],
        )
        kinds = in_expected & in_actual, in_expected & ~in_actual, in_actual & ~in_expected
        self.cuts = Cuts(*(int(np.count_nonzero(kind & is_truncated)) for kind in kinds))

    def _compare_rewards(self, slots: Array, expected: Array, actual: Array) -> None:
        tolerances = self.names.tolerances("reward", "float64")
        task = Task(tolerances, self._equal_nan)
        measures = measure_rows(expected[:, None], actual[:, None], task)
        failed = self._judge(slots, "reward", "float64", task, measures)
        # A reward with more digits than a double keeps is judged again, as it was written.
        is_long = np.isin(self.slots.expected[slots], list(self.expected.long_rewards))
        is_long |= np.isin(self.slots.actual[slots], list(self.actual.long_rewards))
        is_long &= np.isfinite(expected) & np.isfinite(actual)
        for index in np.flatnonzero(is_long).tolist():
            expected_reward = Fraction(self.expected.reward(self.slots.expected[slots[index]]))
            actual_reward = Fraction(self.actual.reward(self.slots.actual[slots[index]]))
            size = max(abs(expected_reward), abs(actual_reward))
            allowed = max(tolerances.absolute, tolerances.relative * size)
            failed[index] = abs(expected_reward - actual_reward) > allowed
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
            tolerances = self.names.tolerances(path, label, is_scalar=not shape)
            task = Task(tolerances, self._equal_nan, row_length=shape[-1] if shape else 0)
            measures = measure_tensors(
                self.expected.trees.column, expected_tensors, self.actual.trees.column, actual_tensors, task
            )
            failed = self._judge(slots, path, label, task, measures, expected_tensors)
            self._add(Difference(slots[failed], "numeric_mismatch", path, nodes, tolerances))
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


def episodes_differ(expected: Steps, rows: Array, actual: Steps, actual_rows: Array) -> Array:
    """Which pairs of rows have different episode ids."""
    # Each batch numbers its episodes itself. An id that only ACTUAL has gets a new number.
    numbers = Numbering(zip(expected.episode_ids, itertools.count()))
    actual_numbers = numbers.of(actual.episode_ids)[actual.columns["episode_id"][actual_rows]]
    differs: Array = expected.columns["episode_id"][rows] != actual_numbers
    return differs


def _same_container(expected: Layout, actual: Layout) -> bool:
    return (
        isinstance(expected, Branch) and isinstance(actual, Branch) and expected.is_array == actual.is_array
    )
