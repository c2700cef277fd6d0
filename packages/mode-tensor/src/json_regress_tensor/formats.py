"""Which files and values are tensors, told without importing numpy."""

from collections.abc import Mapping
from numbers import Number

INDEX = ".safetensors.index.json"
TORCH = (".pt", ".pth")
BINARY = (".npy", ".npz", ".safetensors", INDEX, *TORCH)

MAX_NESTING = 128
MAX_HEADER_BYTES = 100_000_000
"""The limit of the safetensors format."""


def starts_as_safetensors(start: bytes) -> bool:
    """A 64-bit length, and a brace."""
    return start[4:9] == b"\0\0\0\0{"


def is_array(value: object) -> bool:
    """Whether it is an array or a tensor of any framework. A table, which has column names, is not."""
    kind = type(value)
    return hasattr(kind, "__array__") and hasattr(value, "dtype") and not hasattr(kind, "keys")


def is_arrays(value: object) -> bool:
    """Whether it is an array, or nests arrays and at most some lone numbers beside them."""
    return bool(_count_arrays(value, MAX_NESTING))


def _count_arrays(value: object, depth_left: int) -> int | None:
    if isinstance(value, Number):
        return 0
    if is_array(value):
        return None if getattr(value.dtype, "kind", "f") in "OSUTMm" else 1  # type: ignore[attr-defined]
    if not depth_left or not isinstance(value, Mapping | list | tuple):
        return None
    total = 0
    for member in value.values() if isinstance(value, Mapping) else value:
        count = _count_arrays(member, depth_left - 1)
        if count is None or not (count or isinstance(value, Mapping)):
            return None
        total += count
    return total
