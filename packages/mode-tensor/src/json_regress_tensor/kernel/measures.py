"""What the kernel finds out about tensors, and the verdict that follows from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from json_regress_tensor.kernel.elementwise import errors_of
from json_regress_tensor.kernel.norms import sums_of
from json_regress_tensor.model.dtypes import Array, extreme
from json_regress_tensor.rules import Tolerances


class Task(NamedTuple):
    """How to measure tensors of one pair of dtypes."""

    labels: tuple[str, str]
    limits: Tolerances
    equal_nan: bool = False
    norms: bool = False
    """Whether `relative_l2` is wanted even if the verdict does not need it."""

    @property
    def needs_norms(self) -> bool:
        return self.norms or self.limits.relative_l2 > 0

    @property
    def extremes(self) -> tuple[float, float]:
        return extreme(self.labels[0]), extreme(self.labels[1])


class Measures(NamedTuple):
    """One entry for each tensor."""

    mismatched: Array
    """How many values meet neither `absolute` nor `relative`."""
    broken: Array
    """Whether any of them is not finite."""
    max_error: Array
    relative_l2: Array | None

    def passed(self, limits: Tolerances) -> Array:
        passed: Array = self.mismatched == 0
        if limits.relative_l2 and self.relative_l2 is not None:
            passed |= ~self.broken & (self.relative_l2 <= limits.relative_l2)
        return passed

    @classmethod
    def join(cls, parts: Sequence["Measures"]) -> "Measures":
        norms = [part.relative_l2 for part in parts if part.relative_l2 is not None]
        mismatched, broken, max_error = (
            np.concatenate(column) for column in zip(*(p[:3] for p in parts), strict=True)
        )
        return cls(mismatched, broken, max_error, np.concatenate(norms) if norms else None)


@np.errstate(all="ignore")
def measure_rows(expected: Array, actual: Array, task: Task) -> Measures:
    """Measure many tensors of one size in one call: each is a row of two contiguous matrices."""
    if not expected.size:
        zeros = np.zeros(len(expected), int)
        return Measures(zeros, zeros > 0, zeros, zeros * 0.0 if task.needs_norms else None)
    errors = errors_of(expected, actual, task.equal_nan)
    return Measures(
        _count_in_rows(errors.failed(task.limits.absolute, task.limits.relative)),
        np.zeros(len(expected), bool) if errors.broken is None else _count_in_rows(errors.broken) > 0,
        errors.error.max(axis=1),
        sums_of(errors, task.extremes).relative_l2() if task.needs_norms else None,
    )


def _count_in_rows(mask: Array) -> Array:
    counts: Array = mask.sum(axis=1) if mask.any() else np.zeros(len(mask), int)
    return counts
