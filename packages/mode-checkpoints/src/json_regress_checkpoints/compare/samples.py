"""How close two tensors are, from a few hundred of their values, under each layout that could relate them.

Close means that they are plainly the same quantity, and not that they match. The distance is the mean of
`|e - a| / (|e| + |a|)` over the sample, so that no single huge value decides it:

    the same layer in float32 and bfloat16            about 0.02
    one block's output and the next one's             0.2 to 0.4
    unrelated layers                                  0.5 to 0.8

A layout is searched for by sampling too. The same places of the expected shape are always taken, so an
actual tensor is read once and gives one small sample for each layout.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator

import msgspec
import numpy as np

from json_regress_checkpoints.format.layouts import Partner
from json_regress_tensor.api import Array
from json_regress_tensor.model.tensors import Shape

CLOSE = 0.2
_SAMPLE_SIZE = 256
_BLOCK_ROWS = 128
_MAX_PERMUTED_AXES = 5
_MAX_SLICES = 16
"""How many offsets of a fused axis are tried. Grouped-query attention needs up to about ten."""


def sample(values: Array, partner: Partner | None = None) -> Array:
    """Some of the values, from the same places of any array that has this shape once it is arranged."""
    if partner is not None:
        values = msgspec.structs.replace(partner, shape=None).arrange([values])  # A view, and not a copy.
    if not values.size:
        return np.zeros(0)
    values = np.atleast_1d(values)
    taken = values[np.unravel_index(_places(values.size), values.shape)]
    sampled: Array = (np.abs(taken) if taken.dtype.kind == "c" else taken).astype(np.float64)
    return sampled


@np.errstate(all="ignore")
def distances(expected: Array, actual: Array, padding: Array | None = None) -> Array:
    """From one sample to each row of a matrix of samples, between 0 and 1. `padding` is a sample too."""
    if padding is not None and not padding.all():
        expected, actual = expected[padding == 0], actual[:, padding == 0]
    # This runs for every two layers, so it works in place, on blocks that stay in the processor's cache.
    means = np.empty(len(actual))
    for start in range(0, len(actual), _BLOCK_ROWS):
        block = actual[start : start + _BLOCK_ROWS]
        each, size = np.subtract(block, expected), np.abs(block)
        size += np.abs(expected)
        np.divide(np.abs(each, out=each), size, out=each)
        sums, counted = each.sum(axis=1), max(len(expected), 1)
        if np.isnan(sums).any():
            is_same = (expected == block) | (np.isnan(expected) & np.isnan(block))
            sums = np.fmin(each, ~is_same).sum(axis=1)
            # After a ReLU most values are zero on both sides, which says little about being one layer.
            counted = np.maximum(np.count_nonzero(size, axis=1), 1)
        means[start : start + _BLOCK_ROWS] = sums / counted
    return means


@functools.lru_cache(maxsize=4096)
def layouts(actual: Shape, expected: Shape) -> tuple[Partner, ...]:
    """Each way in which a tensor could hold one of the expected shape, simplest first. None has its layer."""
    found = []
    for axis, span in _slices(actual, math.prod(expected)):
        part = actual if span is None else (*actual[:axis], span[1] - span[0], *actual[axis + 1 :])
        for split, axes in _arrangements(part, expected):
            is_as_it_lies = actual == expected and axes is None
            found.append(
                Partner(("",), None if is_as_it_lies else expected, axis, span, split, axes, "value")
            )
    return tuple(found)


@functools.lru_cache(maxsize=256)
def _places(size: int) -> Array:
    if size <= _SAMPLE_SIZE:
        return np.arange(size)
    # This generator's numbers are the same in every version of numpy, and so a report is too.
    places: Array = np.random.RandomState(0).randint(size, size=_SAMPLE_SIZE, dtype=np.int64)
    return places


def _slices(shape: Shape, size: int) -> Iterator[tuple[int, tuple[int, int] | None]]:
    """The parts of a tensor that hold `size` values, each as an axis and a span of it."""
    whole = math.prod(shape)
    if size == whole:
        yield 0, None
    if not 0 < size < whole:
        return
    for axis, length in enumerate(shape):
        wanted, rest = divmod(size * length, whole)
        if rest:
            continue
        starts = range(0, length - wanted + 1, math.gcd(wanted, length))
        if len(starts) <= _MAX_SLICES:
            yield from ((axis, (start, start + wanted)) for start in starts)


def _arrangements(shape: Shape, expected: Shape) -> Iterator[tuple[Shape | None, Shape | None]]:
    """Each split and order of axes after which only neighbouring axes need to be merged or divided."""
    if _edges(expected) <= _edges(shape) or _edges(shape) <= _edges(expected):
        yield None, None
    for order in _other_orders(shape):
        if _edges(expected) <= _edges(tuple(shape[axis] for axis in order)):
            yield None, order
    for order in _other_orders(expected):
        split = tuple(expected[axis] for axis in order)
        if _edges(shape) < _edges(split):
            yield split, tuple(np.argsort(order).tolist())


def _other_orders(shape: Shape) -> Iterator[Shape]:
    """The orders of the axes but the given one. An axis of length 1 stays, as moving it changes nothing."""
    movable = [axis for axis, length in enumerate(shape) if length > 1]
    if len(movable) <= _MAX_PERMUTED_AXES:
        for moved in itertools.islice(itertools.permutations(movable), 1, None):
            replaced = dict(zip(movable, moved, strict=True))
            yield tuple(replaced.get(axis, axis) for axis in range(len(shape)))


def _edges(shape: Shape) -> set[int]:
    """Merging the last two axes of (2, 4, 8) takes the edge 8 out of {1, 2, 8, 64}."""
    return set(itertools.accumulate(shape, operator.mul, initial=1))
