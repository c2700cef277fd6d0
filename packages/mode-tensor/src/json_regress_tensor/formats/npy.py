"""The npy format, in a file of its own or as a member of an archive."""

import functools
import io
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from json_regress.plugin import Source
from json_regress_tensor.formats.signs import NPY, hint
from json_regress_tensor.model.dtypes import LABELS, dtype_of, label_of
from json_regress_tensor.model.files import PlainFile, Storage
from json_regress_tensor.model.tensors import (
    MAX_AXES,
    FortranTensor,
    Shape,
    StoredTensor,
    Tensor,
    Unreadable,
    stored_bytes,
)

_MAX_HEADER_BYTES = 10_000
"""numpy's own limit."""


def read_npy(source: Source) -> Tensor:
    """The file's one tensor. Its header must account for every byte."""
    with source.open() as stream:
        file = PlainFile(source)
        try:
            return npy_tensor(stream.read, file, file.size)
        except ValueError as error:
            raise source.failure("invalid_input", str(error)) from None


def write_npy(tensor: Tensor) -> Iterator[bytes | memoryview]:
    """A whole file, in pieces, for a tensor whose dtype is one of numpy's own."""
    header = io.BytesIO()
    element = dtype_of(tensor.dtype).newbyteorder("<")
    npy_format.write_array_header_1_0(
        header, {"descr": element.str, "fortran_order": False, "shape": tensor.shape}
    )
    yield header.getvalue()
    yield from stored_bytes(tensor)


def npy_tensor(read: Callable[[int], bytes], storage: Storage, size: int) -> Tensor:
    """The tensor whose header `read` gives, out of `size` bytes in all. Raises ValueError."""
    start = read(12)
    if not start.startswith(NPY) or start[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise ValueError("it does not start as an npy file does" + hint(start.removeprefix(NPY) or start))
    length_end = 10 if start[6] == 1 else 12
    offset = length_end + int.from_bytes(start[8:length_end], "little")
    if not 12 < offset <= min(size, _MAX_HEADER_BYTES):
        raise ValueError(f"the npy header claims {offset:,} bytes, of {size:,}; it is cut short or malformed")
    shape, is_fortran, element = _parse_header(start + read(offset - 12))
    if element.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded")
    needed, held = math.prod(shape) * element.itemsize, size - offset
    if needed != held:
        cause = "it is cut short" if held < needed else "something follows the array"
        raise ValueError(f"{element} {list(shape)} takes {needed:,} bytes, not {held:,}: {cause}")
    if label_of(element) not in LABELS:
        advice = "; npy loses the names of bfloat16 and float8, so save those as safetensors"
        may_be_narrow_float = element.str[1:] in ("V1", "V2")
        return Unreadable(f"its dtype {element} cannot be compared{advice if may_be_narrow_float else ''}")
    is_transposed = is_fortran and needed > 0 and sum(length > 1 for length in shape) > 1
    return (FortranTensor if is_transposed else StoredTensor)(shape, element, storage, offset)


@functools.lru_cache(1024)
def _parse_header(header: bytes) -> tuple[Shape, bool, np.dtype[Any]]:
    # Version 3 differs from 2 only in how it encodes the field names of records, which are refused.
    parse = npy_format.read_array_header_1_0 if header[6] == 1 else npy_format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):  # numpy's, about files that Python 2 wrote
            shape, is_fortran, element = parse(io.BytesIO(header[8:]))
    except Exception as error:  # it is parsed as Python, which fails in many ways
        raise ValueError(f"the npy header is malformed: {str(error)[:200]}") from None
    if len(shape) > MAX_AXES or not all(type(length) is int and 0 <= length < 2**63 for length in shape):
        raise ValueError("the npy header has an impossible shape")
    return shape, is_fortran, element
