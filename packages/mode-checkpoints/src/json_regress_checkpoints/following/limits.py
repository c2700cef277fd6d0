"""How far a port's layer may lie from the reference's, as a `row_relative_l2`.

A bfloat16 layer whose yardstick lies 0.005 from the reference gets the limit 2 * 0.005. One whose
yardstick lies 0.001 away gets 0.0078, since no limit is below the dtype's own rounding.

The margins come from the measurements in "How the limits were set", in `docs/ports.md`.
"""

import collections
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from json_regress.plugin import Executor
from json_regress_checkpoints.compare.padding import without_padding
from json_regress_checkpoints.format.manifest import EPSILON
from json_regress_checkpoints.format.reading import Recording
from json_regress_tensor.api import Array, ArrayTensor, Outcome, Pair, Tolerances, compare_pairs
from json_regress_tensor.kernel.norms import HUGE, holds_huge
from json_regress_tensor.model.dtypes import label_of, widen
from json_regress_tensor.model.tensors import BLOCK
from json_regress_tensor.rules import NamedRules


class Precision(NamedTuple):
    epsilon: float
    margin: float
    """How many times the honest error a layer may have."""
    floor: float
    """The least limit, in epsilons."""


# A 16-bit kernel adds up in float32 and rounds once, so all honest ones err alike. In float32 the order of
# the additions and each library's own exp or erf make the error, and these differ between runtimes.
PRECISIONS = {
    "bfloat16": Precision(2**-7, margin=2, floor=1),
    "float16": Precision(2**-10, margin=2, floor=1),
    "float32": Precision(2**-23, margin=8, floor=8),
    "float64": Precision(2**-52, margin=8, floor=8),
}
"""The dtypes that a port may compute in, from the least precise."""
HALF_PRECISION = ("bfloat16", "float16")

_END_TO_END_MARGIN = 2
"""On top of the layers' margin, since two free runs part at random."""
_END_TO_END_MOST = 0.4
_MOST_BY_CHANCE = 30
_FLOAT16_FILL = -65504.0
_DYING = 0.125
"""A row is dying if its norm is less than this share of the median."""
_GLANCE = 64
"""So many values settle for nearly every layer that no ReLU made it."""
_RULES = NamedRules(schema_version=1, mode="checkpoints", allow_dtype_change=True)


def have_known_precision(*arrays: Array) -> bool:
    """Whether each has one of the floating dtypes that a port may compute in."""
    return all(label_of(array.dtype) in PRECISIONS for array in arrays)


def port_dtype(port: Recording) -> str:
    """The dtype that most of the port's tensors have, or a less precise one that its metadata states.

    It is not the least precise of its tensors', or one stray cast would widen the limit of every layer.
    """
    computed = (
        index for index, position in enumerate(port.positions) if not position.layer.endswith(EPSILON)
    )
    dtypes = (port.tensors[index].dtype for index in computed)
    counts = collections.Counter(dtype for dtype in dtypes if dtype in PRECISIONS)
    commonest = counts.most_common(1)[0][0] if counts else "float32"
    return next(dtype for dtype in PRECISIONS if dtype in (commonest, port.metadata["dtype"]))


def yardstick_dtype(reference: str, port: str) -> str:
    """The dtype to run the reference in again. If it has the port's already, only another shows its error."""
    if reference != port:
        return port
    return "float64" if port == "float32" else "float32"


def outcome_of(expected: Array, actual: Array, padding: Array | None, limit: float) -> Outcome:
    """What the comparison of two recordings makes of these values, under this carried limit."""
    sides = without_padding(ArrayTensor(expected), ArrayTensor(actual), padding, None)
    with Executor() as executor:
        pair = Pair(sides.expected, sides.actual, Tolerances(row_relative_l2=limit))
        (outcome,) = compare_pairs([pair], _RULES, executor, detailed=0, norms=True)
    return outcome


def honest_error(expected: Array, yardstick: Array, padding: Array | None) -> float:
    """The error between two runs of the reference, measured as the port's will be.

    Each fills a mask with the lowest number of its dtype, which is no error. If it counted, a port that
    fails to mask would widen its own limit.
    """
    if have_known_precision(expected, yardstick) and holds_mask_fill(expected):
        masked = is_mask_fill(expected) & is_mask_fill(yardstick)
        expected, yardstick = (
            np.where(masked, np.zeros((), run.dtype), run) for run in (expected, yardstick)
        )
    # Under some limit by rows, the comparison need not look for each value that differs.
    return outcome_of(expected, yardstick, padding, limit=1.0).row_relative_l2 or 0.0


@np.errstate(all="ignore")
def is_mask_fill(values: Array) -> Array:
    """Where the values are about the lowest of their dtype: -65504 in float16, -3.4e38 in float32.

    A model may mask in float16 and then widen, so that exact number counts in any dtype that can hold it.
    """
    is_fill: Array = values <= _half_of_lowest(values)
    return is_fill | (values == _FLOAT16_FILL) if values.itemsize > 2 else is_fill


def holds_mask_fill(values: Array) -> bool:
    # As unsigned integers, negative numbers come last and rise with their size. That is far quicker to scan.
    bits = f"u{values.itemsize}"
    least = np.array(_FLOAT16_FILL, values.dtype) if values.itemsize > 2 else _half_of_lowest(values)
    return bool(values.size and values.view(bits).max() >= least.view(bits))


def _half_of_lowest(values: Array) -> Array:
    return np.array(lowest(values.dtype) / 2, values.dtype)


def lowest(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).min)  # type: ignore[no-untyped-call]


@np.errstate(all="ignore")
def has_dying_rows(values: Array) -> bool:
    """Whether the values came through a ReLU that left next to nothing of some row.

    Such a row keeps the rounding error of the larger values that went in. Its relative error is anything
    up to 1, by chance, so the layer must be measured whole.
    """
    if values.ndim < 2 or not values.size or not have_known_precision(values):
        return False
    if values.flat[:_GLANCE].min() < 0 or values.min() != 0:
        return False
    rows = widen(values.reshape(-1, values.shape[-1]), np.dtype(np.float32))
    squares = np.einsum("ij,ij->i", rows, rows)
    return bool(squares.any() and squares.min() < _DYING**2 * np.median(squares[squares > 0]))


@np.errstate(all="ignore")
def scaled_down(expected: Array, *others: Array) -> list[Array] | None:
    """These in a unit in which `expected` has no huge value, if most of its values, zeros apart, are huge.

    The norms judge ordinary values apart from huge ones. Where all are near 1e5, the odd one near zero is
    taken for ordinary, and its relative error is anything up to 1. That must not widen the limit of the rest.
    """
    if not expected.size or not have_known_precision(expected, *others):
        return None
    sizes = np.abs(widen(expected, np.dtype(np.float32)) if expected.itemsize < 4 else expected)
    if not holds_huge(sizes) or 2 * np.count_nonzero(sizes >= HUGE) <= np.count_nonzero(sizes):
        return None
    exponent = np.frexp(sizes.max(where=np.isfinite(sizes), initial=0))[1]
    return [np.ldexp(widen(values, np.dtype(np.float64)), -exponent) for values in (expected, *others)]


def limit_for(error: float, dtype: str, values: Array, end_to_end: bool) -> float:
    """The limit of some values whose honest error is `error`, in a port that computes in `dtype`."""
    epsilon, margin, floor = PRECISIONS[dtype]
    # The error of a few values can be small by chance: that of n values is m times too small about once
    # in m**n runs. A 16-bit layer needs no such room, as its port and its yardstick round the same numbers.
    is_precise = dtype in ("float32", "float64")
    count = _deciding_values(values) if is_precise and error else values.size
    by_chance = min(10 ** (4 / max(count, 1)), _MOST_BY_CHANCE)
    if end_to_end:
        return min(_END_TO_END_MARGIN * margin * max(by_chance * error, epsilon), _END_TO_END_MOST)
    if is_precise:
        margin *= by_chance
    return max(margin * error, floor * epsilon)


@np.errstate(all="ignore")
def _deciding_values(values: Array) -> float:
    """About how many of the values decide the error by rows: all of them, if the rows are alike in size.

    After a ReLU, a row may hold nothing but one 0.0001. Its relative error then outweighs that of a
    thousand ordinary rows, so the layer's error is as erratic as that of a single value. This is Kish's
    effective sample size, where each value that is not zero weighs the inverse of its row's sum of squares.
    """
    if not (values.ndim and values.size and have_known_precision(values)):
        return values.size
    rows = values.reshape(-1, values.shape[-1])
    sums, counts, step = [], [], max(BLOCK // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        block = widen(rows[start : start + step], np.dtype(np.float64))
        sums.append(np.einsum("ij,ij->i", block, block))
        counts.append(np.count_nonzero(block, axis=1))
    squares, count = np.concatenate(sums), np.concatenate(counts)
    is_live = (squares > 0) & np.isfinite(squares)
    if not is_live.any():
        return values.size
    weights, count = squares[is_live].min() / squares[is_live], count[is_live]
    return float((count * weights).sum() ** 2 / (count * weights**2).sum())
