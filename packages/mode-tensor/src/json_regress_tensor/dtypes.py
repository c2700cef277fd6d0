"""Dtype labels. A binary tensor's label is numpy's name for its dtype; a JSON tensor's is any text."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_WHOLE = frozenset(["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))])
_NARROW_FLOATS = (
    "bfloat16",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
)

DTYPES: dict[str, np.dtype[Any]] = {
    **{label: np.dtype(label) for label in (*_WHOLE, "float16", "float32", "float64")},
    **{label: np.dtype(label) for label in ("complex64", "complex128")},
    **{label: np.dtype(getattr(ml_dtypes, label)) for label in _NARROW_FLOATS},
}
"""Every dtype that can be compared, by label."""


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
    is_real_float = label in DTYPES and not is_whole(label) and "complex" not in label
    finfo: Any = ml_dtypes.finfo
    return float(finfo(DTYPES[label if is_real_float else "float64"]).max)


def holds_whole_numbers(values: Array) -> bool:
    """Object arrays hold Python integers that no one numpy type can."""
    return values.dtype.kind in "biuO"


def widen(values: Array, to: np.dtype[Any]) -> Array:
    """Floating values in a wider dtype, without a copy if they have it already."""
    if values.itemsize <= 2 and values.dtype != DTYPES["bfloat16"]:
        # Looking float16 and float8 up is several times quicker than converting them.
        return _every_value(values.dtype, to).take(values.view(f"u{values.itemsize}"), mode="wrap")
    return values.astype(to, copy=False)


@functools.cache
def _every_value(dtype: np.dtype[Any], to: np.dtype[Any]) -> Array:
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(to)
