"""The test for each pair of values: in float64 for floating values, and exact for whole numbers."""

import math
import sys
from fractions import Fraction
from typing import Any

import numpy as np

from json_regress_tensor.model.dtypes import Array, dtype_of, holds_whole_numbers, widen

# Far more than the few roundings by which a product in float64 can miss the exact one.
_DOUBT = 1e-14


class Errors:
    """How far apart two arrays of one shape are."""

    expected: Array
    actual: Array
    error: Array
    """`|expected - actual|`. All three hold zero for a pair that is not finite."""
    largest: float
    """The maximum of `error`, which for whole numbers is an exact integer."""
    broken: Array | None = None
    """The pairs that are not finite and do not match, which no tolerance passes."""

    def outside(self, absolute: float, relative: float) -> Array:
        """Which finite pairs meet neither tolerance."""
        raise NotImplementedError

    def ratio_terms(self) -> tuple[Array, Array]:
        """Doubles whose quotient is each pair's relative error."""
        raise NotImplementedError

    def failed(self, absolute: float, relative: float) -> Array:
        outside = self.outside(absolute, relative)
        return outside if self.broken is None else outside | self.broken


def errors_of(expected: Array, actual: Array, equal_nan: bool) -> Errors:
    """The error of each pair of values, in two arrays that are not empty. Silence numpy's warnings first.

    >>> errors_of(np.zeros(2), np.array([0.1, 1.0]), False).failed(absolute=0.5, relative=0).tolist()
    [False, True]
    """
    if holds_whole_numbers(expected):
        return _WholeErrors(expected, actual)
    return _FloatErrors(expected, actual, equal_nan)


def as_doubles(values: Array) -> Array:
    if values.dtype.kind == "O":
        values = np.minimum(values, sys.float_info.max)
    return values if values.dtype.kind == "c" else values.astype(np.float64, copy=False)


class _FloatErrors(Errors):
    def __init__(self, expected: Array, actual: Array, equal_nan: bool) -> None:
        wide = dtype_of("complex128" if "c" in (expected.dtype.kind, actual.dtype.kind) else "float64")
        expected, actual = widen(expected, wide), widen(actual, wide)
        error = expected - actual
        error = np.abs(error, out=None if wide.kind == "c" else error)
        self.largest = _maximum(error)
        if not math.isfinite(self.largest):
            finite = np.isfinite(expected) & np.isfinite(actual)
            same = _same(expected.real, actual.real, equal_nan)
            if wide.kind == "c":
                same &= _same(expected.imag, actual.imag, equal_nan)
            self.broken = ~(finite | same)
            expected, actual, error = (np.where(finite, values, 0) for values in (expected, actual, error))
            self.largest = _maximum(error)
        self.expected, self.actual, self.error = expected, actual, error
        self._terms: tuple[Array, Array] | None = None

    def outside(self, absolute: float, relative: float) -> Array:
        outside = self.error > absolute
        if relative and outside.any():
            error, size = self.ratio_terms()
            outside &= error > relative * size
        return outside

    def ratio_terms(self) -> tuple[Array, Array]:
        if self._terms is None:
            error, size = self.error, np.maximum(np.abs(self.expected), np.abs(self.actual))
            if math.isinf(self.largest) or np.isinf(size.max()):
                # Two terms that both overflow would compare as equal. A quarter of each cannot.
                scale = np.where(np.isinf(error) | np.isinf(size), 0.25, 1)
                expected, actual = self.expected * scale, self.actual * scale
                error, size = np.abs(expected - actual), np.maximum(np.abs(expected), np.abs(actual))
            self._terms = error, size
        return self._terms


def _maximum(values: Array) -> Any:
    """As a Python number, or NaN if there is one. For a few values, `max` takes several times as long."""
    return values.item(values.argmax()) if values.size else 0


def _same(expected: Array, actual: Array, equal_nan: bool) -> Array:
    same: Array = expected == actual
    return same | (np.isnan(expected) & np.isnan(actual)) if equal_nan else same


class _WholeErrors(Errors):
    def __init__(self, expected: Array, actual: Array) -> None:
        common: np.dtype[Any] = np.result_type(expected, actual, np.uint8)
        if common.kind == "f":  # what numpy offers for uint64 beside a signed type
            common = np.dtype(object)
        self.expected, self.actual = expected.astype(common, copy=False), actual.astype(common, copy=False)
        self.error = _unsigned(
            np.maximum(self.expected, self.actual) - np.minimum(self.expected, self.actual)
        )
        self.largest = _maximum(self.error)

    def outside(self, absolute: float, relative: float) -> Array:
        outside: Array = self.error > int(absolute)
        if relative and outside.any():
            error, size = self.ratio_terms()
            allowed = relative * size
            doubtful = outside & (np.abs(error - allowed) <= _DOUBT * error)
            outside &= error > allowed
            if doubtful.any():
                # The tolerance counts as it was written: 70 against 100 passes at 0.3.
                written = Fraction(repr(float(relative)))
                sizes, which = np.unique(self._size()[doubtful], return_inverse=True)
                most = sizes.astype(object) * written.numerator // written.denominator
                outside[doubtful] = self.error[doubtful] > _clipped(most, self.error.dtype)[which]
        return outside

    def ratio_terms(self) -> tuple[Array, Array]:
        error, size = self.error, self._size()
        if error.dtype.kind == "O":  # quartered, since the difference may lie beyond a double
            error, size = error / 4, size / 4
        return as_doubles(error), as_doubles(size)

    def _size(self) -> Array:
        size: Array = np.maximum(_unsigned(np.abs(self.expected)), _unsigned(np.abs(self.actual)))
        return size


def _unsigned(values: Array) -> Array:
    """Magnitudes that may have wrapped around in a signed type, read as what they are."""
    return values.view(f"u{values.itemsize}") if values.dtype.kind == "i" else values


def _clipped(values: Array, dtype: np.dtype[Any]) -> Array:
    return values if dtype.kind == "O" else np.minimum(values, np.iinfo(dtype).max).astype(dtype)
