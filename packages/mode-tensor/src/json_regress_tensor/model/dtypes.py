"""Dtype labels. A binary tensor's label is numpy's name for its dtype; a JSON tensor's is any text."""

import functools
import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_WHOLE = frozenset(["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))])
_NARROW_FLOATS = {
    "bfloat16",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
}

LABELS = _WHOLE | _NARROW_FLOATS | {"float16", "float32", "float64", "complex64", "complex128"}
"""Every dtype that can be compared."""


@functools.cache
def dtype_of(label: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(getattr(_definer(label), label))
    return dtype


def is_numpy_own(label: str) -> bool:
    return label not in _NARROW_FLOATS


def _definer(label: str) -> Any:
    """The module that has this dtype. Importing ml_dtypes can take longer than a whole comparison."""
    return np if is_numpy_own(label) else importlib.import_module("ml_dtypes")


@functools.lru_cache(256)
def label_of(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which numpy works out anew each time, and slowly."""
    return dtype.name


def is_whole(label: str) -> bool:
    return label in _WHOLE


def may_stand_for(one: str, other: str) -> bool:
    """Whether `allow_dtype_change` covers these two: both real floating, or both complex."""
    return not is_whole(one) and not is_whole(other) and ("complex" in one) == ("complex" in other)


@functools.lru_cache(256)
def extreme(label: str) -> float:
    """The largest finite value of a real floating dtype, and otherwise that of a double."""
    if label not in LABELS or is_whole(label) or "complex" in label:
        return sys.float_info.max
    return float(_definer(label).finfo(dtype_of(label)).max)


def holds_whole_numbers(values: Array) -> bool:
    """Object arrays hold Python integers that no one numpy type can."""
    return values.dtype.kind in "biuO"


def widen(values: Array, to: np.dtype[Any]) -> Array:
    """Floating values in a wider dtype, without a copy if they have it already."""
    if values.itemsize <= 2 and label_of(values.dtype) != "bfloat16":
        # Looking float16 and float8 up is several times quicker than converting them.
        return _every_value(values.dtype, to).take(values.view(f"u{values.itemsize}"), mode="wrap")
    return values.astype(to, copy=False)


@functools.cache
def _every_value(dtype: np.dtype[Any], to: np.dtype[Any]) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(to)
