"""Scanning large tensors, on several threads or on their GPU.

A large tensor is cut into *spans*, and spans are grouped into *turns*, each of which is one thread's task.
With spans of 4 values, tensors of 10, 1 and 1 values give the turns

    [a 0:4]   [a 4:8]   [a 8:10, b 0:1, c 0:1]

and the scans of `a` are then merged in order. The cuts depend on the tensors alone, so the results are the
same on any number of threads.
"""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from json_regress.executor import batched, keep_scratch_memory, on_threads
from json_regress.progress import Progress
from json_regress_tensor.kernel.measures import Task
from json_regress_tensor.kernel.places import Device
from json_regress_tensor.kernel.scan import Scan
from json_regress_tensor.model.devices import DeviceTensor
from json_regress_tensor.model.files import OpenFiles
from json_regress_tensor.model.tensors import SPAN, Tensor

_MANY_VALUES = 1 << 21
_TURNS = 4
"""A tensor's spans grow longer only while it still fills about this many turns."""
_LONGEST_TURN = 4
"""In spans."""


class _Span(NamedTuple):
    expected: Tensor
    actual: Tensor
    task: Task
    start: int
    stop: int


def scan_all(
    work: Iterable[tuple[Tensor, Tensor, Task]], max_samples: int | None, threads: int, bar: Progress
) -> Iterator[Scan]:
    """One scan for each pair of tensors, in order."""
    turns = list(batched(_spans(work), SPAN, lambda span: span.stop - span.start))
    if sum(span.stop - span.start for turn in turns for span in turn) > _MANY_VALUES:
        keep_scratch_memory()
    scans = on_threads(functools.partial(_scan_turn, max_samples), turns, threads)
    for span, scan in zip(itertools.chain(*turns), itertools.chain.from_iterable(scans), strict=True):
        if span.start == 0:
            whole = scan
        else:
            whole.extend(scan)
        bar.advance(span.stop - span.start)
        if span.stop == span.expected.size:
            yield whole


def scan_on_device(expected: Tensor, actual: Tensor, task: Task) -> Scan | None:
    """Scan two tensors on the GPU that holds both, or give None if they must be copied to the host.

    This takes no thread of its own, so the work follows whatever the user's stream has yet to compute.
    """
    if not isinstance(expected, DeviceTensor) or not isinstance(actual, DeviceTensor):
        return None
    if expected.values.device != actual.values.device:
        return None
    scan = Scan(task)
    try:
        if not (place := _exact_device(expected.values.device)):
            return None
        scan.run(zip(expected.pieces(), actual.pieces(), strict=True), 0, place)
    except RuntimeError:
        # The device has no memory to spare, or this build of torch lacks an operation for the dtype.
        return None
    return scan


@functools.cache
def _exact_device(device: Any) -> Device | None:
    place = Device(sys.modules["torch"], device)
    return place if place.keeps_subnormals() else None


def _spans(work: Iterable[tuple[Tensor, Tensor, Task]]) -> Iterator[_Span]:
    for expected, actual, task in work:
        # Each turn has a fixed cost, so a tensor that is large enough for several takes longer ones.
        step = SPAN * min(expected.size // (_TURNS * SPAN) + 1, _LONGEST_TURN)
        if not (expected.can_split and actual.can_split):
            step = expected.size
        if task.needs_rows and task.row_length:
            step = max(step // task.row_length, 1) * task.row_length
        for start in range(0, expected.size, step):
            yield _Span(expected, actual, task, start, min(start + step, expected.size))


def _scan_turn(max_samples: int | None, spans: list[_Span]) -> list[Scan]:
    scans = []
    with OpenFiles() as expected_files, OpenFiles() as actual_files:
        for expected, actual, task, start, stop in spans:
            sides = expected.blocks(start, stop, expected_files), actual.blocks(start, stop, actual_files)
            scans.append(Scan(task, max_samples))
            scans[-1].run(zip(*sides, strict=True), start)
    return scans
