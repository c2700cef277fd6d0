"""What the kernel finds out about tensors, and the verdict that follows from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from json_regress_tensor.kernel.elementwise import errors_of
from json_regress_tensor.kernel.norms import row_norms
from json_regress_tensor.kernel.rows import RowErrors
from json_regress_tensor.model.dtypes import Array
from json_regress_tensor.rules import Tolerances

_UNDERFLOW = 1e-90
"""A relative L2 error below this may have been rounded to zero, so no smaller limit passes on a norm."""


class Task(NamedTuple):
    """What to measure."""

    tolerances: Tolerances
    equal_nan: bool = False
    norms: bool = False
    """Whether `relative_l2` is wanted even if the verdict does not need it."""
    row_length: int = 0
    """The length of the last axis. Zero means that a tensor is one row."""
    row_norms: bool = False
    """The same for `row_relative_l2`, which costs more."""

    @property
    def needs_rows(self) -> bool:
        return self.row_norms or self.tolerances.row_relative_l2 > 0

    @property
    def needs_norms(self) -> bool:
        return self.norms or self.needs_rows or self.tolerances.relative_l2 > 0


class Measures(NamedTuple):
    """One entry for each tensor. A figure that the task did not ask for is NaN."""

    mismatched: Array
    """How many values meet neither `absolute` nor `relative`."""
    broken: Array
    """Whether any of them is not finite."""
    max_error: Array
    relative_l2: Array
    row_relative_l2: Array
    typical: Array
    """The size of the expected values: see `Norms.typical`."""

    def passed(self, tolerances: Tolerances) -> Array:
        """Which tensors meet at least one of the tolerances."""
        passed: Array = self.mismatched == 0
        if tolerances.relative_l2 > _UNDERFLOW:
            passed |= ~self.broken & (self.relative_l2 <= tolerances.relative_l2)
        if tolerances.row_relative_l2 > _UNDERFLOW:
            passed |= ~self.broken & (self.row_relative_l2 <= tolerances.row_relative_l2)
        return passed

    @classmethod
    def join(cls, parts: Sequence["Measures"]) -> "Measures":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@np.errstate(all="ignore")
def measure_rows(expected: Array, actual: Array, task: Task) -> Measures:
    """Measure many tensors of one size in one call: each is a row of two contiguous matrices.

    >>> task = Task(Tolerances(absolute=0.5))
    >>> measures = measure_rows(np.zeros((2, 3)), np.array([[0, 0, 0.5], [0, 1, 1]]), task)
    >>> measures.mismatched.tolist(), measures.passed(task.tolerances).tolist()
    ([0, 2], [True, False])
    """
    tensors, size = expected.shape
    whole = by_row = typical = np.full(tensors, np.nan)
    if not expected.size:
        zeros = np.zeros(tensors, int)
        norm = np.zeros(tensors) if task.needs_norms else whole
        return Measures(zeros, zeros > 0, zeros, norm, norm if task.needs_rows else by_row, norm)
    errors = errors_of(expected, actual, task.equal_nan)
    if task.needs_norms:
        norms = row_norms(errors, size)
        whole, typical = np.fmax(norms.relative_l2, 0), norms.typical
    if task.needs_rows and task.row_length in (0, size):
        by_row = whole
    elif task.needs_rows:
        rows = RowErrors(tensors)
        rows.add(row_norms(errors, task.row_length))
        by_row = rows.row_relative_l2()
    return Measures(
        _count_in_rows(errors.failed(task.tolerances.absolute, task.tolerances.relative)),
        np.zeros(tensors, bool) if errors.broken is None else _count_in_rows(errors.broken) > 0,
        errors.error.max(axis=1),
        whole,
        by_row,
        typical,
    )


def _count_in_rows(mask: Array) -> Array:
    counts: Array = mask.sum(axis=1) if mask.any() else np.zeros(len(mask), int)
    return counts
