"""Comparing many pairs of tensors: shape, then dtype, then values."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import msgspec
import numpy as np

from json_regress.executor import batched
from json_regress.plugin import Executor, Failure
from json_regress.progress import Progress, progress
from json_regress_tensor.compare import findings
from json_regress_tensor.compare.spans import scan_all, scan_on_device
from json_regress_tensor.kernel.elementwise import Errors, errors_of
from json_regress_tensor.kernel.measures import Measures, Task, measure_rows
from json_regress_tensor.kernel.scan import Scan
from json_regress_tensor.model.devices import DeviceTensor
from json_regress_tensor.model.dtypes import Array, may_stand_for
from json_regress_tensor.model.files import OpenFiles
from json_regress_tensor.model.tensors import BLOCK, Setting, Tensor, TextTensor
from json_regress_tensor.rules import NamedRules, NumericRules, Tolerances

SMALL = 1 << 13
"""Tensors of up to this many values share a call of the kernel."""
_WORKER_VALUES = 1 << 26
"""About how many values a worker is given at a time."""

_Result = TypeVar("_Result")


class Pair(msgspec.Struct, frozen=True, gc=False):
    """Two tensors to compare, and the tolerances that `Names` gives them."""

    expected: Tensor
    actual: Tensor
    tolerances: Tolerances

    def comparable(self) -> tuple[Tensor, Tensor]:
        """Both on the host, with numbers from JSON rounded to their label if the other side is binary."""
        expected, actual = _on_host(self.expected), _on_host(self.actual)
        if expected.is_text == actual.is_text:
            return expected, actual
        return _rounded(expected), _rounded(actual)

    def errors(self, equal_nan: bool) -> Iterator[Errors]:
        """Every value's error, a block at a time. The shapes must agree."""
        with OpenFiles() as files:
            sides = [tensor.blocks(0, tensor.size, files) for tensor in self.comparable()]
            for expected, actual in zip(*sides, strict=True):
                yield errors_of(expected, actual, equal_nan)


class Outcome(msgspec.Struct, gc=False):
    """The verdict on one pair. The norms are None unless a tolerance or the caller asked for them."""

    code: str | None
    """The finding's code, or None if the pair passed."""
    mismatched: int = 0
    max_absolute_error: float | None = None
    """None if the values were not compared. Exact for whole numbers."""
    relative_l2: float | None = None
    row_relative_l2: float | None = None
    typical: float | None = None
    """The root mean square of the expected values, apart from huge ones."""
    broken: bool = False
    """Whether a value that fails is NaN or infinite. The errors above leave such values out."""
    details: findings.Attributes | None = None


def _attribute_mismatch(expected: Tensor, actual: Tensor, allow_dtype_change: bool) -> str | None:
    if isinstance(expected, Setting) and isinstance(actual, Setting):
        return None if expected.json == actual.json else "value_mismatch"
    if isinstance(expected, Setting) or isinstance(actual, Setting):
        return "type_mismatch"
    if expected.shape != actual.shape:
        return "shape_mismatch"
    if expected.dtype == actual.dtype or (allow_dtype_change and may_stand_for(expected.dtype, actual.dtype)):
        return None
    return "dtype_mismatch"


def compare_pairs(
    pairs: Sequence[Pair],
    rules: NumericRules,
    executor: Executor,
    *,
    detailed: int,
    norms: bool = False,
    row_norms: bool = True,
    distribute: bool = False,
) -> list[Outcome]:
    """One outcome for each pair, with details for the first `detailed` that fail.

    `norms` asks for `relative_l2` even where the verdict does not need it, and for `row_relative_l2` too
    unless `row_norms` is false. With `distribute` the executor's workers do the reading, so every tensor
    must lie in a plain file.

    >>> pair = Pair(ArrayTensor(np.zeros(3)), ArrayTensor(np.ones(3)), Tolerances(absolute=0.5))
    >>> (outcome,) = compare_pairs([pair], rules, executor, detailed=1)
    >>> outcome.code, outcome.mismatched
    ('numeric_mismatch', 3)
    """
    comparer = _Comparer.under(rules, norms, norms and row_norms)
    outcomes = _run(comparer.judge, pairs, executor, distribute)
    shown = [index for index, outcome in enumerate(outcomes) if outcome.code][:detailed]
    numeric = [index for index in shown if outcomes[index].code == "numeric_mismatch"]
    for index in shown:
        outcomes[index].details = findings.attributes(pairs[index].expected, pairs[index].actual)
    explained = _run(comparer.explain, [pairs[index] for index in numeric], executor, distribute)
    for index, explanation in zip(numeric, explained, strict=True):
        if explanation.mismatched != outcomes[index].mismatched:
            raise Failure("io_error", "an input changed while it was read")
        outcomes[index].details = explanation
    return outcomes


def finding_details(pair: Pair, rules: NumericRules) -> findings.Attributes:
    """The details for one pair that is already known to fail."""
    comparer = _Comparer.under(rules, norms=False, row_norms=False)
    if _attribute_mismatch(pair.expected, pair.actual, comparer.allow_dtype_change):
        return findings.attributes(pair.expected, pair.actual)
    return comparer.explain([pair], 1, Progress("", 0))[0]


_Pass = Callable[[Sequence[Pair], int, Progress], list[_Result]]
"""Given pairs, a number of threads and a progress bar, it gives a result for each pair."""


def _run(work: _Pass[_Result], pairs: Sequence[Pair], executor: Executor, distribute: bool) -> list[_Result]:
    total = sum(pair.expected.size for pair in pairs)
    with progress("comparing tensors", total) as bar:
        if not distribute:
            return work(pairs, executor.threads, bar)
        results: list[_Result] = []
        groups = batched(pairs, _WORKER_VALUES, lambda pair: pair.expected.size + SMALL)
        for group in executor.map(functools.partial(_in_worker, work), groups, size=8 * total):
            bar.advance(sum(pair.expected.size for pair in pairs[len(results) : len(results) + len(group)]))
            results += group
        return results


def _in_worker(work: _Pass[_Result], pairs: Sequence[Pair]) -> list[_Result]:
    return work(pairs, 1, Progress("", 0))


class _Comparer(msgspec.Struct, frozen=True):
    equal_nan: bool
    allow_dtype_change: bool
    max_samples: int
    norms: bool
    row_norms: bool

    @classmethod
    def under(cls, rules: NumericRules, norms: bool, row_norms: bool) -> "_Comparer":
        if isinstance(rules, NamedRules):
            return cls(rules.equal_nan, rules.allow_dtype_change, rules.max_samples, norms, row_norms)
        return cls(getattr(rules, "equal_nan", False), False, rules.max_samples, norms, row_norms)

    def judge(self, pairs: Sequence[Pair], threads: int, bar: Progress) -> list[Outcome]:
        """The first pass. Small tensors of one kind are stacked into a matrix, and large ones are scanned."""
        outcomes = [
            Outcome(_attribute_mismatch(pair.expected, pair.actual, self.allow_dtype_change))
            for pair in pairs
        ]
        large = []
        alike = defaultdict(list)
        for index, pair in enumerate(pairs):
            if outcomes[index].code or isinstance(pair.expected, Setting):
                continue
            if pair.expected.size > SMALL:
                large.append(index)
            else:
                kind = pair.expected.shape, pair.expected.dtype, pair.actual.dtype, pair.tolerances
                alike[kind].append(index)
        with OpenFiles() as files:
            for indices in alike.values():
                size, task = pairs[indices[0]].expected.size, self._task(pairs[indices[0]])
                step = BLOCK // max(size, 32)
                for start in range(0, len(indices), step):
                    batch = indices[start : start + step]
                    expected, actual = zip(*(pairs[index].comparable() for index in batch), strict=True)
                    measures = measure_rows(_stacked(expected, files), _stacked(actual, files), task)
                    for index, outcome in zip(batch, _outcomes(measures, task), strict=True):
                        outcomes[index] = outcome
                    bar.advance(size * len(batch))
        for index, scan in self._scans(pairs, large, threads, bar):
            measures = scan.measures()
            if scan.is_doubtful(measures):
                # A scan that may keep samples, even none, does without the screen and its estimates.
                (scan,) = scan_all([(*pairs[index].comparable(), scan.task)], 0, threads, Progress("", 0))
                measures = scan.measures()
            (outcomes[index],) = _outcomes(measures, scan.task)
        return outcomes

    def _scans(
        self, pairs: Sequence[Pair], indices: list[int], threads: int, bar: Progress
    ) -> Iterator[tuple[int, Scan]]:
        """Each of these indices with the scan of its pair. Those that a GPU can scan come first."""
        on_host = []
        for index in indices:
            pair = pairs[index]
            if scan := scan_on_device(pair.expected, pair.actual, self._task(pair)):
                bar.advance(pair.expected.size)
                yield index, scan
            else:
                on_host.append(index)
        if on_host:
            work = ((*pairs[index].comparable(), self._task(pairs[index])) for index in on_host)
            yield from zip(on_host, scan_all(work, None, threads, bar), strict=True)

    def explain(self, pairs: Sequence[Pair], threads: int, bar: Progress) -> list[findings.Mismatch]:
        """A second, slower pass over the few pairs that the report shows."""
        work = ((*pair.comparable(), self._task(pair)) for pair in pairs)
        scans = scan_all(work, self.max_samples, threads, bar)
        return [findings.mismatch(p.expected, p.actual, scan) for p, scan in zip(pairs, scans, strict=True)]

    def _task(self, pair: Pair) -> Task:
        tensor = pair.expected
        row_length = tensor.shape[-1] if tensor.shape and tensor.shape[-1] < tensor.size else 0
        return Task(pair.tolerances, self.equal_nan, self.norms, row_length, self.row_norms)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.on_host() if isinstance(tensor, DeviceTensor) else tensor


def _rounded(tensor: Tensor) -> Tensor:
    return tensor.rounded() if isinstance(tensor, TextTensor) else tensor


def _stacked(tensors: Sequence[Tensor], files: OpenFiles) -> Array:
    rows = [tensor.read(0, tensor.size, files) for tensor in tensors]
    return np.concatenate(rows).reshape(len(rows), tensors[0].size)


def _outcomes(measures: Measures, task: Task) -> Iterator[Outcome]:
    codes = [None if passed else "numeric_mismatch" for passed in measures.passed(task.tolerances).tolist()]
    figures = measures.relative_l2, measures.row_relative_l2, measures.typical
    norms = ([None] * len(codes) if np.isnan(figure[0]) else figure.tolist() for figure in figures)
    counts, errors = measures.mismatched.tolist(), measures.max_error.tolist()
    return map(Outcome, codes, counts, errors, *norms, measures.broken.tolist())
