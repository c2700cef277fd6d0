"""An array of any framework as a numpy array."""

import sys
from typing import Any

import numpy as np

from json_regress.values import Array as ArrayNode
from json_regress.values import Refused, Typed, is_array, walk
from json_regress_tensor.model.dtypes import LABELS, Array, dtype_of, is_numpy_own, label_of
from json_regress_tensor.model.sparse import SparseTensor
from json_regress_tensor.model.tensors import ArrayTensor, Tensor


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
    """The same as a tensor, for which a sparse torch tensor need not be made dense. Raises ValueError."""
    if isinstance(value, Tensor):
        return value
    torch = sys.modules.get("torch")
    is_sparse = torch and isinstance(value, torch.Tensor) and "sparse" in str(value.layout)
    if is_sparse and not (entries := value.detach().cpu().to_sparse_coo().coalesce()).dense_dim():
        coordinates, numbers = as_array(entries.indices()), as_array(entries.values())
        return SparseTensor.from_coordinates(tuple(value.shape), coordinates, numbers)
    return ArrayTensor(as_array(value))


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
    label = str(tensor.dtype).removeprefix("torch.")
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
