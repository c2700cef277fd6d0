"""One pass over a stretch of a large pair of tensors, and the merging of such passes.

Under `absolute=0.1`, take the stretches [1, 2] against [1, 2.5], and then [3, 4] against [4, 4]. Their scans
each count one failure, with the largest errors 0.5 and 1. `extend` merges them into two failures and 1.

The verdict needs no more than that, so the first pass goes through the screen. Only a tensor that the
report lists is scanned again with `max_samples`, which tests every value and keeps the first failures.
"""

import cmath
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from json_regress_tensor.kernel.elementwise import Errors, errors_of
from json_regress_tensor.kernel.measures import Measures, Task
from json_regress_tensor.kernel.places import HOST, Host, Values
from json_regress_tensor.kernel.screen import RUN, Pairs, Screen
from json_regress_tensor.kernel.totals import Totals
from json_regress_tensor.model.dtypes import Array, holds_whole_numbers
from json_regress_tensor.model.tensors import BLOCK, LONG_BLOCK

Blocks = Iterable[tuple[Values, Values]]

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
        self._row_length = task.row_length if task.needs_rows else 0
        self._totals = Totals(self._row_length)

    @np.errstate(all="ignore")
    def run(self, blocks: Blocks, start: int, place: Host = HOST) -> None:
        """Take in the blocks that follow one another from the value at `start`, where a row starts.

        Blocks on a device must each be whole rows or a part of one row, and can give no samples.
        """
        if self.max_samples is None:
            if place is HOST:
                blocks = _cut_at_rows(blocks, self._row_length, LONG_BLOCK)
            for expected, actual in _regrouped(self._screened(blocks, place)):
                self._test(self._errors(expected, actual))
            return
        pieces = (piece for block in blocks for piece in _pieces(block, BLOCK))
        for expected, actual in _cut_at_rows(pieces, self._row_length, BLOCK):
            errors = self._errors(expected, actual)
            self._sample(expected, actual, errors, self._test(errors), start)
            start += expected.size
            are_rows = 0 < self._row_length <= expected.size
            self._totals.add_exact(errors, are_rows, with_cosine=True)
            if self._row_length and not are_rows and start % self._row_length == 0:
                self._totals.end_long_row()

    def extend(self, following: "Scan") -> None:
        """Take in the scan of the stretch that follows this one."""
        self.mismatched += following.mismatched
        self.broken |= following.broken
        self.max_error = max(self.max_error, following.max_error)
        self.passing_relative = max(self.passing_relative, following.passing_relative)
        self._totals.extend(following._totals)
        if following.worst:
            self._keep(following.samples, following.worst)

    @np.errstate(all="ignore")
    def measures(self) -> Measures:
        whole = by_row = typical = np.full(1, np.nan)
        if self._totals:
            norms = self._totals.norms()
            whole, typical = np.fmax(norms.relative_l2, 0), norms.typical
        if self.task.needs_rows:
            by_row = self._totals.row_relative_l2() if self.task.row_length else whole
        counts = np.array([self.mismatched]), np.array([self.broken]), np.array([self.max_error], object)
        return Measures(*counts, whole, by_row, typical)

    @np.errstate(all="ignore")
    def cosine(self) -> float:
        return float(self._totals.norms().cosine[0])

    def is_doubtful(self, measures: Measures) -> bool:
        """Whether a norm in `measures()` is an estimate, and so near its limit that it must be exact."""
        limits = self.task.tolerances
        return self._totals.is_estimate and any(
            limit > 0 and math.isclose(figure[0], limit, rel_tol=_ESTIMATE_ERROR)
            for figure, limit in (
                (measures.relative_l2, limits.relative_l2),
                (measures.row_relative_l2, limits.row_relative_l2),
            )
        )

    def _errors(self, expected: Array, actual: Array) -> Errors:
        return errors_of(expected[None], actual[None], self.task.equal_nan)

    def _test(self, errors: Errors) -> Array:
        """Count the pairs that fail, and give their mask."""
        failed: Array = errors.failed(self.task.tolerances.absolute, self.task.tolerances.relative)[0]
        self.mismatched += int(np.count_nonzero(failed))
        self.broken |= errors.broken is not None and bool(errors.broken.any())
        self.max_error = max(self.max_error, errors.largest)
        return failed

    def _screened(self, blocks: Blocks, place: Host) -> Iterator[Pairs]:
        """The suspects of each block. The other pairs are counted, and all are summed, on the way."""
        screen = None
        seen = 0
        for expected, actual in blocks:
            screen = screen or Screen(expected, actual, self.task, place)
            are_rows = 0 < self._row_length <= len(expected)
            length = self._row_length if are_rows else RUN
            look = screen.look(expected, actual, length)
            if look.sums is not None:
                self._totals.add_estimates(look.sums, length, are_rows)
            if look.unsummed:
                for piece in _pieces(look.unsummed, max(BLOCK // length, 1) * length):
                    self._totals.add_exact(self._errors(*piece), are_rows)
            seen += len(expected)
            if self._row_length and not are_rows and seen % self._row_length == 0:
                self._totals.end_long_row()
            if look.suspects:
                yield look.suspects
        self._totals.flush()
        if screen:
            self.mismatched += screen.failures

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


def _cut_at_rows(blocks: Blocks, length: int, block_size: int) -> Iterator[Pairs]:
    """The same values, in pieces that are either whole rows or part of one row, if rows have a length."""
    if not length:
        yield from blocks
        return
    head: list[Pairs] = []
    seen = 0
    for expected, actual in blocks:
        if length > block_size:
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


def _regrouped(suspects: Iterable[Pairs]) -> Iterator[Pairs]:
    """The same pairs in pieces of about a block, for few calls of the exact test, each in cache."""
    held: list[Pairs] = []
    held_size = 0
    for pairs in suspects:
        if pairs[0].size > BLOCK // 2:
            yield from _pieces(pairs, BLOCK)
            continue
        held.append(pairs)
        held_size += pairs[0].size
        if held_size > BLOCK // 2:
            yield _joined(held)
            held, held_size = [], 0
    if held:
        yield _joined(held)


def _pieces(pairs: Pairs, size: int) -> Iterator[Pairs]:
    expected, actual = pairs
    return ((expected[at : at + size], actual[at : at + size]) for at in range(0, expected.size, size))


def _joined(pieces: list[Pairs]) -> Pairs:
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
