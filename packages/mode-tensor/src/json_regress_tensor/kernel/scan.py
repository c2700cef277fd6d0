"""One pass over a stretch of a large pair of tensors, and the merging of such passes."""

import cmath
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from json_regress_tensor.kernel.elementwise import Errors, errors_of
from json_regress_tensor.kernel.measures import Measures, Task
from json_regress_tensor.kernel.norms import Sums, add_up, sums_of
from json_regress_tensor.kernel.screen import Screen
from json_regress_tensor.model.dtypes import Array, holds_whole_numbers
from json_regress_tensor.model.tensors import BLOCK

Blocks = Iterable[tuple[Array, Array]]


class Sample(NamedTuple):
    """A pair of values that failed."""

    position: int
    expected: Any
    actual: Any
    error: float

    @property
    def badness(self) -> tuple[bool, float]:
        """Pairs that are not finite are all alike, and worse than any error."""
        is_finite = cmath.isfinite(self.expected) and cmath.isfinite(self.actual)
        return not is_finite, self.error if is_finite else 0


class Scan:
    """Running totals. With `max_samples`, also what a finding says beyond the verdict."""

    def __init__(self, task: Task, max_samples: int | None = None) -> None:
        self.task = task
        self.max_samples = max_samples
        self.mismatched = 0
        self.broken = False
        self.max_error: float = 0
        self.sums: list[Sums] = []
        self.samples: list[Sample] = []
        self.worst: Sample | None = None
        self.passing_relative = 0.0

    @np.errstate(all="ignore")
    def run(self, blocks: Blocks, start: int) -> None:
        """Take in the blocks that follow one another from the value at `start`."""
        needs_every_value = self.task.needs_norms or self.max_samples is not None
        for expected, actual in blocks if needs_every_value else _screened(blocks, self.task):
            errors = errors_of(expected[None], actual[None], self.task.equal_nan)
            failed = errors.failed(self.task.limits.absolute, self.task.limits.relative)[0]
            count = int(np.count_nonzero(failed))
            self.mismatched += count
            self.broken |= errors.broken is not None and bool(errors.broken.any())
            self.max_error = max(self.max_error, errors.error.max(axis=1).item())
            if needs_every_value:
                self.sums.append(sums_of(errors, self.task.extremes))
            if self.max_samples is not None:
                self.passing_relative = _passing_relative(errors, self.passing_relative)
                if count:
                    room = self.max_samples - len(self.samples)
                    first = np.flatnonzero(failed)[:room].tolist() if room else []
                    *samples, worst = _samples(expected, actual, [*first, _worst(errors, failed)], start)
                    self._keep(samples, worst)
            start += expected.size

    def extend(self, following: "Scan") -> None:
        self.mismatched += following.mismatched
        self.broken |= following.broken
        self.max_error = max(self.max_error, following.max_error)
        self.sums += following.sums
        self.passing_relative = max(self.passing_relative, following.passing_relative)
        if following.worst:
            self._keep(following.samples, following.worst)

    @np.errstate(all="ignore")
    def measures(self) -> Measures:
        relative_l2 = add_up(self.sums).relative_l2() if self.sums else None
        max_error = np.array([self.max_error], object)
        return Measures(np.array([self.mismatched]), np.array([self.broken]), max_error, relative_l2)

    @np.errstate(all="ignore")
    def norms(self) -> tuple[float, float]:
        """`relative_l2` and the cosine."""
        sums = add_up(self.sums)
        return sums.relative_l2().item(), sums.cosine().item()

    def _keep(self, samples: list[Sample], worst: Sample) -> None:
        self.samples = (self.samples + samples)[: self.max_samples]
        if self.worst is None or worst.badness > self.worst.badness:
            self.worst = worst


def _screened(blocks: Blocks, task: Task) -> Iterator[tuple[Array, Array]]:
    """The pairs that the screen does not clear, gathered so that the exact test is seldom called."""
    screen = None
    held: list[tuple[Array, Array]] = []
    held_size = 0
    for expected, actual in blocks:
        screen = screen or Screen(expected, actual, task.limits)
        if (suspects := screen.suspects(expected, actual)) is None:
            continue
        if (count := int(np.count_nonzero(suspects))) > BLOCK // 4:
            yield expected, actual
        elif count:
            where = suspects.nonzero()[0]
            held.append((expected[where], actual[where]))
            held_size += count
        if held_size > BLOCK // 2:
            yield _joined(held)
            held, held_size = [], 0
    if held:
        yield _joined(held)


def _joined(pieces: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    expected, actual = zip(*pieces, strict=True)
    return np.concatenate(expected), np.concatenate(actual)


def _worst(errors: Errors, failed: Array) -> int:
    """The first failure with the largest error, or the first that is not finite."""
    if errors.broken is not None and errors.broken.any():
        return int(errors.broken.argmax())
    largest = errors.error.argmax()
    return int(largest if failed[largest] else np.where(failed, errors.error[0], 0).argmax())


def _samples(expected: Array, actual: Array, where: list[Any], start: int) -> list[Sample]:
    samples = []
    for index, e, a in zip(where, _numbers(expected[where]), _numbers(actual[where]), strict=True):
        gap = e - a
        error = math.hypot(gap.real, gap.imag) if isinstance(gap, complex) else abs(gap)
        samples.append(Sample(start + int(index), e, a, error))
    return samples


def _numbers(values: Array) -> list[Any]:
    is_plain = holds_whole_numbers(values) or values.dtype.kind == "c"
    numbers: list[Any] = (values if is_plain else values.astype(np.float64)).tolist()
    return numbers


def _passing_relative(errors: Errors, at_least: float) -> float:
    """The smallest `relative`, from `at_least` up, at which the test itself passes every finite pair."""
    relative = at_least
    while (outside := errors.outside(0, relative)).any():
        error, size = errors.ratio_terms()
        quotient = float(np.where(outside, error / size, 0).max())
        # The test multiplies where this divides, so its edge may lie a step or two either side.
        relative = max(math.nextafter(relative, math.inf), quotient - 2 * math.ulp(quotient))
    return relative
