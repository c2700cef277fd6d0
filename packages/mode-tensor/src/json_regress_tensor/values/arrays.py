"""An array of any framework as a numpy array."""

import sys
from typing import Any

import numpy as np

from json_regress.values import Array as ArrayNode
from json_regress.values import Refused, Typed, is_array, walk
from json_regress_tensor.model.devices import DeviceTensor
from json_regress_tensor.model.dtypes import LABELS, Array, dtype_of, is_numpy_own, label_of
from json_regress_tensor.model.sparse import SparseTensor
from json_regress_tensor.model.tensors import ArrayTensor, Tensor

SCREENING_DEVICES = {"cuda"}
"""Where tensors stay. ROCm goes by this name too. MPS and XLA may round in other ways."""
_FEW_VALUES = 1 << 16
"""Copying up to this many is quicker than the screen's several waits for the device."""
# torch has few operations for its wide unsigned integers, and complex values are not screened by size.
_SCREENED_LABELS = LABELS - {"uint16", "uint32", "uint64", "complex64", "complex128"}


def as_array(value: Any) -> Array:
    """A numpy array of a value's numbers, which may share its memory.

    Raises ValueError if the value holds anything else, or more than that.

    >>> as_array(torch.ones(2, dtype=torch.bfloat16)).dtype.name
    'bfloat16'
    """
    torch = sys.modules.get("torch")
    try:
        array = _from_torch(value, torch) if torch and isinstance(value, torch.Tensor) else _from_other(value)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"its values cannot be read: {error}") from None
    if label_of(array.dtype) not in LABELS:
        raise ValueError(f"its dtype {array.dtype} cannot be compared")
    return array


def as_tensor(value: Any) -> Tensor:
    """The same as a tensor, which need not make a torch tensor dense or copy it from a GPU.

    Raises ValueError.
    """
    if isinstance(value, Tensor):
        return value
    torch = sys.modules.get("torch")
    if torch and _may_stay(value, torch):
        return DeviceTensor(value, _label(value), as_array)
    is_sparse = torch and isinstance(value, torch.Tensor) and "sparse" in str(value.layout)
    if is_sparse and not (entries := value.detach().cpu().to_sparse_coo().coalesce()).dense_dim():
        coordinates, numbers = as_array(entries.indices()), as_array(entries.values())
        return SparseTensor.from_coordinates(tuple(value.shape), coordinates, numbers)
    return ArrayTensor(as_array(value))


def _may_stay(value: Any, torch: Any) -> bool:
    """Whether it is a large tensor of the plainest kind on a GPU. A subclass may compute in its own way."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.device.type not in SCREENING_DEVICES:
        return False
    is_dense = value.layout == torch.strided and not value.is_nested and not value.is_neg()
    return is_dense and _label(value) in _SCREENED_LABELS and value.numel() > _FEW_VALUES


def _label(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _from_other(value: Any) -> Array:
    if type(value) is np.ndarray or not is_array(value):
        return np.asarray(value)
    node = walk(value).root
    if isinstance(node, Refused):
        raise ValueError(node.cause)
    if isinstance(node, Typed) and node.is_masked:
        raise ValueError("it is a masked array: fill it, or compare its data and its mask")
    if not isinstance(node, ArrayNode):
        raise ValueError(f"its dtype {value.dtype} cannot be compared, or it has nulls")
    return np.asarray(node.data)


def _from_torch(tensor: Any, torch: Any) -> Array:
    if tensor.is_quantized:
        raise ValueError("it is quantized: compare its dequantize()")
    if hasattr(tensor, "full_tensor"):
        raise ValueError("it is a DTensor, of which this process holds a part: compare its full_tensor()")
    label = _label(tensor)
    if label not in LABELS:
        raise ValueError(f"its dtype {tensor.dtype} cannot be compared")
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    if not is_numpy_own(label):  # which torch cannot hand to numpy by name
        tensor = tensor.view(torch.int16 if label == "bfloat16" else torch.uint8)
    array: Array = tensor.numpy().view(dtype_of(label))
    return array
