"""Norms that neither overflow nor underflow, summed in an order that depends on the values alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from json_regress_tensor.dtypes import Array
from json_regress_tensor.kernel.errors import Errors, as_doubles

# Attention masks are filled with a dtype's lowest value, or half of it, to which scores are added.
_MASK_FROM, _MASK_TO = 0.49, 1.01
_MASK_SPREAD = 0.1
# Within this many binary orders of one, a sum of squares needs no scaling.
_SAFE_EXPONENT = 400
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


def sums_of(errors: Errors, extremes: tuple[float, float]) -> Sums:
    """Sum each row. `extremes` are the largest values of the two sides' dtypes."""
    expected, actual, error = map(as_doubles, (errors.expected, errors.actual, errors.error))
    if expected.dtype.kind == "c":
        expected, actual = expected.view(np.float64), actual.view(np.float64)
        error = expected - actual
    peak = _peak(expected)
    if peak.max() >= _MASK_FROM * extremes[0] and errors.expected.dtype.kind == "f":
        masks = _masks(expected / extremes[0], actual / extremes[1])
        expected, actual, error = (np.where(masks, 0, values) for values in (expected, actual, error))
        peak = _peak(expected)
    error_peak = _peak(error)
    halved = np.isinf(error_peak)
    if halved.any():
        error = np.where(halved[:, None], expected / 2 - actual / 2, error)
        error_peak = _peak(error)
    expected, e = _scaled(expected, peak)
    actual, a = _scaled(actual, _peak(actual))
    error, d = _scaled(error, error_peak)
    product = np.empty_like(expected)
    factors = ((expected, expected), (actual, actual), (error, error), (expected, actual))
    values = [np.multiply(left, right, out=product).sum(axis=1) for left, right in factors]
    return Sums(np.array(values), np.array([2 * e, 2 * a, 2 * (d + halved), e + a]))


def add_up(blocks: Sequence[Sums]) -> Sums:
    """The sums of one tensor from those of its blocks."""
    values = np.hstack([block.values for block in blocks])
    exponents = np.where(values == 0, _NO_EXPONENT, np.hstack([block.exponents for block in blocks]))
    top = exponents.max(axis=1, keepdims=True)
    return Sums(np.ldexp(values, exponents - top).sum(axis=1, keepdims=True), top)


def _peak(values: Array) -> Array:
    peak: Array = np.maximum(values.max(axis=1), -values.min(axis=1))
    return peak


def _masks(expected: Array, actual: Array) -> Array:
    """Which pairs are mask values, given each value as a share of its dtype's extreme."""
    low, high = np.minimum(np.abs(expected), np.abs(actual)), np.maximum(np.abs(expected), np.abs(actual))
    masks: Array = (low >= _MASK_FROM) & (high <= _MASK_TO) & (np.abs(expected - actual) <= _MASK_SPREAD)
    return masks


def _scaled(values: Array, peak: Array) -> tuple[Array, Array]:
    """Rows divided by a power of two, which changes no digit, and its exponents."""
    exponents = np.frexp(peak)[1]
    exponents[np.abs(exponents) < _SAFE_EXPONENT] = 0
    return np.ldexp(values, -exponents[:, None]) if exponents.any() else values, exponents
