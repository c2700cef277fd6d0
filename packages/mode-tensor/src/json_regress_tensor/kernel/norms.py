"""Norms that neither overflow nor underflow, summed in an order that depends on the values alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from json_regress_tensor.kernel.elementwise import Errors, as_doubles
from json_regress_tensor.model.dtypes import Array

# Attention masks are filled with a dtype's lowest value, or half of it, to which scores are added.
_MASK_FROM, _MASK_TO = 0.49, 1.01
_MASK_SPREAD = 0.1
# Between this and its inverse, a sum of squares has lost nothing to the ends of the range.
_SAFE_SUM = 2.0**800
_NO_EXPONENT = -10_000


class Sums(NamedTuple):
    """Sums of e², a², (e-a)² and e·a, each `values * 2**exponents`, with one column for each row summed."""

    values: Array
    exponents: Array

    def relative_l2(self) -> Array:
        norms, halves = np.sqrt(self.values[:3]), self.exponents[:3] // 2
        against_each = np.ldexp(norms[2] / norms[:2], halves[2] - halves[:2])
        return np.where(norms[2] == 0, 0.0, against_each.min(axis=0))

    def cosine(self) -> Array:
        """NaN where a side is all zeros."""
        norms = np.sqrt(self.values[:2])
        shift = self.exponents[3] - (self.exponents[0] + self.exponents[1]) // 2
        cosine: Array = np.ldexp(self.values[3] / norms[0] / norms[1], shift)
        return cosine


class _Squares(NamedTuple):
    scaled: Array
    """Rows divided by `2**exponents`, which changes no digit."""
    exponents: Array
    sums: Array


def sums_of(errors: Errors, extremes: tuple[float, float]) -> Sums:
    """Sum each row. `extremes` are the largest values of the two sides' dtypes."""
    expected, actual, error = map(as_doubles, (errors.expected, errors.actual, errors.error))
    if expected.dtype.kind == "c":
        expected, actual = expected.view(np.float64), actual.view(np.float64)
        error = expected - actual
    e = _squares(expected)
    might_mask = np.ldexp(np.sqrt(e.sums), e.exponents).max() >= _MASK_FROM * extremes[0]
    if might_mask and errors.expected.dtype.kind == "f":
        masks = mask_pairs(expected / extremes[0], actual / extremes[1])
        expected, actual, error = (np.where(masks, 0, values) for values in (expected, actual, error))
        e = _squares(expected)
    a, d = _squares(actual), _squares(error)
    if (halved := np.isinf(d.sums)).any():
        d = _squares(np.where(halved[:, None], expected / 2 - actual / 2, error))
    return Sums(
        np.array([e.sums, a.sums, d.sums, _dot(e.scaled, a.scaled)]),
        np.array([2 * e.exponents, 2 * a.exponents, 2 * (d.exponents + halved), e.exponents + a.exponents]),
    )


def add_up(blocks: Sequence[Sums]) -> Sums:
    """The sums of one tensor from those of its blocks."""
    values = np.hstack([block.values for block in blocks])
    exponents = np.where(values == 0, _NO_EXPONENT, np.hstack([block.exponents for block in blocks]))
    top = exponents.max(axis=1, keepdims=True)
    return Sums(np.ldexp(values, exponents - top).sum(axis=1, keepdims=True), top)


def mask_pairs(expected: Array, actual: Array) -> Array:
    """Which pairs are mask values, given each value as a share of its dtype's extreme."""
    low, high = np.minimum(np.abs(expected), np.abs(actual)), np.maximum(np.abs(expected), np.abs(actual))
    masks: Array = (low >= _MASK_FROM) & (high <= _MASK_TO) & (np.abs(expected - actual) <= _MASK_SPREAD)
    return masks


def _squares(values: Array) -> _Squares:
    sums = _dot(values, values)
    exponents = np.zeros(len(values), np.intc)
    if (unsafe := (sums < 1 / _SAFE_SUM) | (sums > _SAFE_SUM)).any():
        exponents = np.frexp(np.maximum(values.max(axis=1), -values.min(axis=1)))[1] * unsafe
        if exponents.any():
            values = np.ldexp(values, -exponents[:, None])
            sums = _dot(values, values)
    return _Squares(values, exponents, sums)


def _dot(left: Array, right: Array) -> Array:
    """Of each row. Not `np.dot`, whose order of summing depends on how many threads BLAS has."""
    sums: Array = np.einsum("ij,ij->i", left, right)
    return sums
