"""Finding every difference between two trajectories, a field at a time over all the rows."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from json_regress.ordering import natural_order
from json_regress.plugin import Failure
from json_regress_tensor.api import Array, Measures, Names, Numbering, Task, Tolerances, measure_rows
from json_regress_trajectory.alignment import ABSENT, align
from json_regress_trajectory.leaves import by_layout, measure_leaves
from json_regress_trajectory.rules import TrajectoryRules
from json_regress_trajectory.steps import FIELDS, TENSOR_FIELDS, Steps
from json_regress_trajectory.trees import Branch, Layout, below, leaf_count


class Node(NamedTuple):
    """A part of a tensor field: its layout, and how many of the field's tensors precede it."""

    layout: Layout
    leaf: int


class Difference(NamedTuple):
    """One finding for each of some slots."""

    slots: Array
    code: str
    path: str
    """Within a step; empty for a whole row."""
    nodes: tuple[Node | None, Node | None] = (None, None)
    limits: Tolerances = Tolerances()


class Measured(NamedTuple):
    """The largest error of one tensor, or of the reward, in each of some slots."""

    slots: Array
    path: str
    label: str
    limits: Tolerances
    max_error: Array

    def largest(self) -> float:
        largest: float = self.max_error.max(keepdims=True, initial=0).item()
        return largest


class Comparison:
    def __init__(self, expected: Steps, actual: Steps, rules: TrajectoryRules) -> None:
        self.expected, self.actual = expected, actual
        self._by_episode = rules.align == "episode"
        self.slots = align(expected, actual, self._by_episode)
        self.names = Names(rules)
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
        for steps, rows in ((self.actual, self.slots.actual), (self.expected, self.slots.expected)):
            present = rows[slots] != ABSENT
            episode_of[present] = episodes.of(steps.episode_ids)[
                steps.columns["episode_id"][rows[slots][present]]
            ]
        return sorted(np.unique(episode_of, return_index=True)[1].tolist())

    def location(self, slot: int, path: str) -> dict[str, Any]:
        """It points into the expected side, unless only the actual side has the row."""
        expected_row, actual_row = (int(rows[slot]) for rows in self.slots)
        steps, row = (self.actual, actual_row) if expected_row == ABSENT else (self.expected, expected_row)
        location = {
            "path": f"/{row}/{path}" if path else f"/{row}",
            "row": row,
            "episode_id": steps.episode_id(row),
            "step": int(steps.columns["step"][row]),
            "field": path,
        }
        if self._by_episode and actual_row != ABSENT:
            location["actual_row"] = actual_row
        return location

    def _compare_field(self, field: str, slots: Array) -> None:
        expected = self.expected.columns[field][self.slots.expected[slots]]
        actual = self.actual.columns[field][self.slots.actual[slots]]
        if field in TENSOR_FIELDS:
            for group, ours, theirs in by_layout(self.expected.trees, expected, self.actual.trees, actual):
                self._compare_nodes(
                    slots[group], expected[group], actual[group], field, Node(ours, 0), Node(theirs, 0)
                )
        elif field == "reward":
            task = Task(("float64", "float64"), self.names.limits(field, "float64"))
            failed = self._judge(slots, field, task, measure_rows(expected[:, None], actual[:, None], task))
            self._add(
                Difference(failed, "outside_tolerance" if task.limits.stated() else "value_mismatch", field)
            )
        else:
            if field == "episode_id":
                ours_by_id = Numbering(zip(self.expected.episode_ids, itertools.count()))
                actual = ours_by_id.of(self.actual.episode_ids)[actual]
            self._add(Difference(slots[expected != actual], "value_mismatch", field))

    def _compare_nodes(
        self, slots: Array, expected: Array, actual: Array, path: str, ours: Node, theirs: Node
    ) -> None:
        """Compare the parts at one path of values that all have the same two layouts."""
        for at, our, their in self._meetings(path, ours, theirs):
            if our is None or their is None:
                self._add(Difference(slots, "missing" if our else "unexpected", at, (our, their)))
            elif isinstance(our.layout, Branch) or isinstance(their.layout, Branch):
                self._add(Difference(slots, "type_mismatch", at, (our, their)))
            elif our.layout != their.layout:
                code = "dtype_mismatch" if our.layout[0] == their.layout[0] else "shape_mismatch"
                self._add(Difference(slots, code, at, (our, their)))
            else:
                label = our.layout[1]
                task = Task((label, label), self.names.limits(at, label))
                left, right = self.expected.trees, self.actual.trees
                measures = measure_leaves(
                    left.column,
                    left.tensors(expected, our.leaf),
                    right.column,
                    right.tensors(actual, their.leaf),
                    task,
                )
                self._add(
                    Difference(
                        self._judge(slots, at, task, measures),
                        "numeric_mismatch",
                        at,
                        (our, their),
                        task.limits,
                    )
                )

    def _meetings(
        self, path: str, ours: Node | None, theirs: Node | None
    ) -> Iterator[tuple[str, Node | None, Node | None]]:
        """Descend while both sides have the same kind of container, leaving out what is ignored."""
        if not (ours and theirs and _same_container(ours.layout, theirs.layout)):
            yield path, ours, theirs
            return
        our_members, their_members = members(ours), members(theirs)
        for key in sorted(our_members | their_members, key=natural_order):
            if not self._ignores(at := below(path, key)):
                yield from self._meetings(at, our_members.get(key), their_members.get(key))

    def _judge(self, slots: Array, path: str, task: Task, measures: Measures) -> Array:
        """Keep the errors, and return the slots that fail."""
        self.measured.append(Measured(slots, path, task.labels[0], task.limits, measures.max_error))
        failed: Array = slots[~measures.passed(task.limits)]
        return failed

    def _ignores(self, path: str) -> bool:
        if is_ignored := self.names.ignores(path):
            self.ignored.add(path)
        return is_ignored

    def _add(self, difference: Difference) -> None:
        if len(difference.slots):
            self.differences.append(difference)


def members(node: Node) -> dict[str, Node]:
    """The members of a container, by key."""
    assert isinstance(node.layout, Branch)
    found = {}
    leaf = node.leaf
    for key, layout in zip(node.layout.keys, node.layout.members, strict=True):
        found[key] = Node(layout, leaf)
        leaf += leaf_count(layout)
    return found


def _same_container(one: Layout, other: Layout) -> bool:
    return isinstance(one, Branch) and isinstance(other, Branch) and one.is_array == other.is_array
