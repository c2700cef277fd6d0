"""Dtype labels. A binary tensor's label is numpy's name for its dtype; a JSON tensor's is any text."""

import functools
import importlib
import re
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

# The names that frameworks give their dtypes, such as `torch.int64`, `long`, `fp16` and `<f4`.
_FRAMEWORK = r"(?:(?:torch|numpy|np|tf|jnp|jax\.numpy|paddle|mlx\.core)\.)?"
_BOOL_ALIAS = re.compile(_FRAMEWORK + r"(?:bool|bool_|boolean|\|?b1)", re.IGNORECASE)
_INTEGER_ALIAS = re.compile(
    _FRAMEWORK + r"(?:u?(?:int\d*|long|longlong|short|byte|char)|integer|[<>|=]?[iu]\d+)", re.IGNORECASE
)
_FLOATING_ALIAS = re.compile(
    _FRAMEWORK + r"(?:(?:b?float|complex)\d*|(?:b?f|fp|[<>=]f)\d+|half|single|double)(?:_e\dm\d\w*)?",
    re.IGNORECASE,
)
_WIDER_THAN_DOUBLE = re.compile(
    _FRAMEWORK + r"(?:(?:float|fp?)(?:80|96|128|256)|[<>=]f1[026]|complex(?:192|256))", re.IGNORECASE
)


@functools.cache
def dtype_of(label: str) -> np.dtype[Any]:
    """The numpy dtype of one of `LABELS`."""
    dtype: np.dtype[Any] = np.dtype(getattr(_definer(label), label))
    return dtype


def is_numpy_own(label: str) -> bool:
    """Whether numpy has this dtype without ml_dtypes, so that an npy file can name it."""
    return label not in _NARROW_FLOATS


def _definer(label: str) -> Any:
    """The module that has this dtype. Importing ml_dtypes can take longer than a whole comparison."""
    return np if is_numpy_own(label) else importlib.import_module("ml_dtypes")


@functools.lru_cache(256)
def label_of(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which numpy works out anew each time, and slowly."""
    return dtype.name


@functools.lru_cache(256)
def is_bool(label: str) -> bool:
    """Whether the label is `bool`, or a usual alias of it."""
    return _BOOL_ALIAS.fullmatch(label) is not None


@functools.lru_cache(256)
def is_whole(label: str) -> bool:
    """Whether the label names integers or booleans: `int64`, and also `long` or `torch.int64`."""
    return is_bool(label) or _INTEGER_ALIAS.fullmatch(label) is not None


@functools.lru_cache(256)
def is_floating(label: str) -> bool:
    """Whether the label names real or complex floating values: `float16`, and also `half` or `fp16`.

    An unknown label, such as `token`, is neither whole nor floating. Nor is `float128`, whose values
    would lose digits as doubles.
    """
    return _FLOATING_ALIAS.fullmatch(label) is not None and not _WIDER_THAN_DOUBLE.fullmatch(label)


def may_stand_for(expected: str, actual: str) -> bool:
    """Whether `allow_dtype_change` covers these two labels: both real floating, or both complex."""
    if not is_floating(expected) or not is_floating(actual):
        return False
    return ("complex" in expected.lower()) == ("complex" in actual.lower())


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
