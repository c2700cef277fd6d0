"""Handing the tensors of many steps to the kernel at once."""

from collections.abc import Iterator

import numpy as np

from json_regress_tensor.api import BLOCK, Array, Measures, Task, TensorColumn, measure_rows
from json_regress_trajectory.trees import Layout, Trees


def by_layout(
    expected: Trees, expected_trees: Array, actual: Trees, actual_trees: Array
) -> Iterator[tuple[Array, Layout, Layout]]:
    """Group pairs of values by their two layouts. Each group is its rising indices in the arrays given."""
    keys = expected.layout_of[expected_trees] * len(actual.layouts) + actual.layout_of[actual_trees]
    order = np.argsort(keys, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []:
        yield group, expected.layout(expected_trees[group[0]]), actual.layout(actual_trees[group[0]])


def measure_leaves(
    expected: TensorColumn, expected_indices: Array, actual: TensorColumn, actual_indices: Array, task: Task
) -> Measures:
    """Measure pairs of tensors that are all of one kind."""
    step = BLOCK // max(expected[expected_indices[0]].size, 1) + 1
    cuts = [slice(start, start + step) for start in range(0, len(expected_indices), step)]
    parts = [
        measure_rows(expected.rows(expected_indices[c]), actual.rows(actual_indices[c]), task) for c in cuts
    ]
    return Measures.join(parts)
