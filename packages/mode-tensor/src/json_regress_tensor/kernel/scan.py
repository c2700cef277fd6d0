"""One pass over a stretch of a large pair of tensors, and the merging of such passes."""

import cmath
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from json_regress_tensor.kernel.elementwise import Errors, errors_of
from json_regress_tensor.kernel.measures import Measures, Task, root_mean_square, row_totals
from json_regress_tensor.kernel.norms import Bands, Norms, add_up, row_norms, sum_all
from json_regress_tensor.kernel.screen import Screen
from json_regress_tensor.model.dtypes import Array, holds_whole_numbers
from json_regress_tensor.model.tensors import BLOCK

Blocks = Iterable[tuple[Array, Array]]

_ESTIMATE_ERROR = 1e-3
"""Several times the most by which the screen's sums in float32 can be off."""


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
        self.samples: list[Sample] = []
        self.worst: Sample | None = None
        self.passing_relative = 0.0
        self._sums: list[Bands] = []
        self._is_estimate = False
        self._row_totals = np.zeros((2, 1))
        self._open_row: list[Bands] = []
        """The sums so far of a row that is longer than a block."""

    @np.errstate(all="ignore")
    def run(self, blocks: Blocks, start: int) -> None:
        """Take in the blocks that follow one another from the value at `start`, where a row starts."""
        if self.max_samples is None and not self.task.needs_rows and not self.task.norms:
            for expected, actual in self._screened(blocks):
                self._test(self._errors(expected, actual))
            return
        row_length = self.task.row_length if self.task.needs_rows else 0
        for expected, actual in _cut_at_rows(blocks, row_length) if row_length else blocks:
            errors = self._errors(expected, actual)
            failed = self._test(errors)
            if self.max_samples is not None:
                self._sample(expected, actual, errors, failed, start)
            start += expected.size
            if row_length:
                self._sum_rows(errors, ends_a_row=start % row_length == 0)
            else:
                self._sums.append(sum_all(errors, with_cosine=self.max_samples is not None))

    def extend(self, following: "Scan") -> None:
        """Take in the scan of the stretch that follows this one."""
        self.mismatched += following.mismatched
        self.broken |= following.broken
        self.max_error = max(self.max_error, following.max_error)
        self.passing_relative = max(self.passing_relative, following.passing_relative)
        self._sums += following._sums
        self._is_estimate |= following._is_estimate
        self._row_totals += following._row_totals
        if following.worst:
            self._keep(following.samples, following.worst)

    @np.errstate(all="ignore")
    def measures(self) -> Measures:
        whole = by_row = typical = np.full(1, np.nan)
        if self._sums:
            norms = self._norms()
            whole, typical = np.fmax(norms.relative_l2, 0), norms.typical
        if self.task.needs_rows:
            by_row = root_mean_square(*self._row_totals) if self.task.row_length else whole
        counts = np.array([self.mismatched]), np.array([self.broken]), np.array([self.max_error], object)
        return Measures(*counts, whole, by_row, typical)

    @np.errstate(all="ignore")
    def cosine(self) -> float:
        return float(self._norms().cosine[0])

    def is_doubtful(self) -> bool:
        """Whether `relative_l2` is the screen's estimate, and so near the limit that it must be exact."""
        return self._is_estimate and math.isclose(
            self.measures().relative_l2[0], self.task.tolerances.relative_l2, rel_tol=_ESTIMATE_ERROR
        )

    def _norms(self) -> Norms:
        self._sums = [add_up(self._sums)]
        return self._sums[0].norms()

    def _errors(self, expected: Array, actual: Array) -> Errors:
        return errors_of(expected[None], actual[None], self.task.equal_nan)

    def _test(self, errors: Errors) -> Array:
        """Count the pairs that fail, and give their mask."""
        failed: Array = errors.failed(self.task.tolerances.absolute, self.task.tolerances.relative)[0]
        self.mismatched += int(np.count_nonzero(failed))
        self.broken |= errors.broken is not None and bool(errors.broken.any())
        self.max_error = max(self.max_error, errors.error.max(axis=1).item())
        return failed

    def _screened(self, blocks: Blocks) -> Iterator[tuple[Array, Array]]:
        """The pairs that the screen does not set aside, gathered so that the exact test is seldom called."""
        screen = None
        held: list[tuple[Array, Array]] = []
        held_size = estimated_size = 0
        estimates = np.zeros(4)
        for expected, actual in blocks:
            screen = screen or Screen(expected, actual, self.task.tolerances)
            suspects = screen.suspects(expected, actual)
            if screen.sums is not None:
                estimates += screen.sums
                estimated_size += expected.size
            elif self.task.needs_norms:
                self._sums.append(sum_all(self._errors(expected, actual)))
            if suspects is None:
                continue
            if (count := int(np.count_nonzero(suspects))) > BLOCK // 4:
                # Testing the whole block is quicker than picking from it, but must count no failure twice.
                yield (expected[suspects], actual[suspects]) if screen.failures else (expected, actual)
            elif count:
                where = suspects.nonzero()[0]
                held.append((expected[where], actual[where]))
                held_size += count
            if held_size > BLOCK // 2:
                yield _joined(held)
                held, held_size = [], 0
        if held:
            yield _joined(held)
        if screen:
            self.mismatched += screen.failures
        if estimated_size:
            self._sums.append(Bands.ordinary(estimates[:, None], estimated_size))
            self._is_estimate = True

    def _sum_rows(self, errors: Errors, ends_a_row: bool) -> None:
        if errors.error.size >= self.task.row_length:
            norms = row_norms(errors, self.task.row_length, self._sums)
        else:
            self._open_row.append(sum_all(errors))
            if not ends_a_row:
                return
            self._sums.append(add_up(self._open_row))
            self._open_row = []
            norms = self._sums[-1].norms()
        self._row_totals += row_totals(norms.relative_l2, tensors=1)

    def _sample(self, expected: Array, actual: Array, errors: Errors, failed: Array, start: int) -> None:
        assert self.max_samples is not None
        self.passing_relative = passing_relative(errors, self.passing_relative)
        if failed.any():
            room = self.max_samples - len(self.samples)
            first = np.flatnonzero(failed)[:room].tolist() if room else []
            *samples, worst = _samples(expected, actual, [*first, _worst(errors, failed)], start)
            self._keep(samples, worst)

    def _keep(self, samples: list[Sample], worst: Sample) -> None:
        self.samples = (self.samples + samples)[: self.max_samples]
        if self.worst is None or worst.badness > self.worst.badness:
            self.worst = worst


def _cut_at_rows(blocks: Blocks, length: int) -> Iterator[tuple[Array, Array]]:
    """The same values, in pieces that are either whole rows or part of one row."""
    head: list[tuple[Array, Array]] = []
    seen = 0
    for expected, actual in blocks:
        if length > BLOCK:
            cuts = [0, *range(length - seen % length, expected.size, length), expected.size]
            yield from ((expected[a:b], actual[a:b]) for a, b in itertools.pairwise(cuts))
            seen += expected.size
            continue
        if head:
            expected, actual = _joined([*head, (expected, actual)])
        end = expected.size - expected.size % length
        head = [(expected[end:], actual[end:])] if end < expected.size else []
        if end:
            yield expected[:end], actual[:end]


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


def passing_relative(errors: Errors, at_least: float) -> float:
    """The smallest `relative`, from `at_least` up, at which the test itself passes every finite pair."""
    relative = at_least
    while (outside := errors.outside(0, relative)).any():
        error, size = errors.ratio_terms()
        quotient = float(np.where(outside, error / size, 0).max())
        # The test multiplies where this divides, so its edge may lie a step or two either side.
        relative = max(math.nextafter(relative, math.inf), quotient - 2 * math.ulp(quotient))
    return relative
