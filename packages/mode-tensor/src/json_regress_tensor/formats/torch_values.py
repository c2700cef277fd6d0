"""What the calls in a torch file mean, without torch.

`torch.save(torch.ones(2, 3))` writes six values as the storage "0", and pickles the call

    torch._utils._rebuild_tensor_v2(storage "0", offset 0, shape (2, 3), strides (3, 1), ...)

`Rebuilder` turns that into a `Tensor` that reads the file when it is compared. It knows the calls behind
tensors, numpy arrays and Python's containers. Any other call is an entry that cannot be compared.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from json_regress.values import attribute_members, is_tensor_mark
from json_regress_tensor.formats.pickles import Call, Reference
from json_regress_tensor.model.dtypes import LABELS, Array, dtype_of
from json_regress_tensor.model.files import OpenFiles, Storage
from json_regress_tensor.model.sparse import SparseTensor
from json_regress_tensor.model.tensors import (
    MAX_AXES,
    Shape,
    StoredTensor,
    StridedTensor,
    Tensor,
    Unreadable,
    extent,
)

MAX_EXPANDED_VALUES = 1 << 32
"""How many more values than bytes a file may have: a stride of zero repeats one value without end."""

STORAGE_LABELS = {
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ShortStorage": "int16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.storage.UntypedStorage": "uint8",
    # Quantized tensors are not compared, but their storages must be measured.
    "torch.QInt8Storage": "int8",
    "torch.QUInt8Storage": "uint8",
    "torch.QInt32Storage": "int32",
    "torch.QUInt4x2Storage": "uint8",
    "torch.QUInt2x4Storage": "uint8",
}
_PLAIN_TENSOR_TYPES = ("torch.Tensor", "torch.nn.parameter.Parameter")
_DTYPE_NAME = re.compile(r"torch\.(bool|(q?u?int|b?float|complex)\d\w*)")
_ARGUMENT_NAMES = {*STORAGE_LABELS, *_PLAIN_TENSOR_TYPES, "numpy.ndarray", "builtins.list", "builtins.dict"}
_ARGUMENT_NAMES |= {"builtins.int", "builtins.float"}


class StorageBytes(msgspec.Struct, frozen=True):
    """Where one of torch's storages lies."""

    label: str
    storage: Storage
    offset: int
    length: int


class Rebuilder:
    """Turns one loaded pickle into dicts and lists of tensors, numbers and text.

    A malformed call raises ValueError, TypeError or a LookupError.
    """

    def __init__(self, storages: Mapping[str, StorageBytes], is_big_endian: bool, file_size: int) -> None:
        self.has_refused = False
        """Whether some entry is `Unreadable`."""
        self._storages = storages
        self._is_big_endian = is_big_endian
        self._values_left = file_size + MAX_EXPANDED_VALUES
        self._file_size = file_size
        # A pickle can use one list a million times. It is rebuilt once, and stays shared. The original
        # is kept beside the result, since Python would give the id of a freed object to another.
        self._rebuilt: dict[int, tuple[Any, Any]] = {}
        self._calls: dict[str, Callable[[Call], Any]] = {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor,
            "torch._utils._rebuild_sparse_tensor": self._sparse_tensor,
            "torch._utils._rebuild_parameter": self._first_argument,
            "torch._utils._rebuild_parameter_with_state": lambda call: self._unless_attributes(
                call.args[0], call.args[3]
            ),
            "torch._utils._rebuild_device_tensor_from_numpy": self._device_tensor,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": self._device_tensor,
            "torch._tensor._rebuild_from_type_v2": self._typed_tensor,
            "torch.serialization._get_layout": self._first_argument,
            "torch.Size": self._first_argument,
            "torch.device": lambda call: ":".join(map(str, self.rebuild(call.args))),
            "collections.OrderedDict": self._mapping,
            "collections.Counter": self._mapping,
            "collections.defaultdict": lambda call: self._dict(call.entries),
            "builtins.set": lambda call: set(*self.rebuild(call.args)),
            "builtins.frozenset": lambda call: frozenset(*self.rebuild(call.args)),
            "builtins.complex": lambda call: complex(*call.args),
            "builtins.bytes": self._bytes,
            "builtins.bytearray": self._bytes,
            "_codecs.encode": self._bytes,
            "numpy.dtype": _numpy_dtype,
        }
        # numpy 2 renamed the module.
        for core in ("numpy.core", "numpy._core"):
            self._calls[f"{core}.multiarray._reconstruct"] = self._numpy_array
            self._calls[f"{core}.multiarray.scalar"] = self._numpy_scalar
            self._calls[f"{core}.numeric._frombuffer"] = self._numpy_buffer

    def knows(self, name: str) -> bool:
        """Whether a name in the pickle is one of those that only describe data."""
        return name in self._calls or name in _ARGUMENT_NAMES or _DTYPE_NAME.fullmatch(name) is not None

    def rebuild(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str, bytes, bytearray):
            return value
        if id(value) not in self._rebuilt:
            self._rebuilt[id(value)] = value, self._rebuild(value)
        return self._rebuilt[id(value)][1]

    def _rebuild(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self._dict(value)
        if isinstance(value, list | tuple | set | frozenset):
            return type(value)(map(self.rebuild, value))
        if isinstance(value, Reference):
            return self._refuse("it is a bare storage: save a tensor of it instead")
        if isinstance(value, Call) and value.name in self._calls:
            return self._calls[value.name](value)
        if not isinstance(value, Call) and _DTYPE_NAME.fullmatch(value.name):
            return value.name
        return self._refuse(refusal_of(value.name))

    def _refuse(self, cause: str) -> Unreadable:
        self.has_refused = True
        return Unreadable(cause)

    def _dict(self, entries: dict[Any, Any]) -> Any:
        rebuilt = {self.rebuild(key): self.rebuild(member) for key, member in entries.items()}
        if len(rebuilt) < len(entries) or any(isinstance(key, Tensor) for key in rebuilt):
            return self._refuse("it is a dict whose keys are not all numbers or text")
        return rebuilt

    def _mapping(self, call: Call) -> Any:
        """Attributes count, as in memory, but for a state_dict's `_metadata`, which has versions."""
        entries = dict(*call.args) | call.entries
        beside = {
            name: self.rebuild(member)
            for name, member in dict(call.state or {}).items()
            if name != "_metadata" and member is not None and entries.get(name) is not member
        }
        items, attributes = self._dict(entries), attribute_members(beside, entries)
        if not isinstance(items, dict):
            return items
        if attributes.keys() & items.keys():
            return self._refuse("it has attributes, and an item with the name under which those are compared")
        return items | attributes

    def _first_argument(self, call: Call) -> Any:
        return self.rebuild(call.args[0])

    def _bytes(self, call: Call) -> bytes:
        """Protocol 2 has no opcode for bytes, so it writes them as Latin-1 text to be encoded."""
        content = self.rebuild(call.args[0]) if call.args else b""
        if isinstance(content, str) and call.args[1] in ("latin1", "latin-1"):
            return content.encode("latin-1")
        return bytes(memoryview(content))

    def _tensor(self, call: Call) -> Tensor:
        reference, first, written_shape, written_strides, *rest = call.args
        place = self._storages[reference.identifier[2]]
        label = STORAGE_LABELS[reference.identifier[1].name]
        # After requires_grad and the hooks, version 3 has the dtype. Then either version may have flags.
        rest = rest[2:]
        if call.name.endswith("v3"):
            label = rest.pop(0).name.removeprefix("torch.")
        flags = rest[0] if rest and rest[0] else {}
        if label not in LABELS:
            return self._refuse(f"its dtype torch.{label} cannot be compared")
        shape, strides = self._counts(written_shape), self._counts(written_strides)
        (first,) = self._counts([first])
        element = dtype_of(label)
        if self._is_big_endian == np.little_endian:
            element = element.newbyteorder()
        if 0 not in shape and (first + extent(shape, strides)) * element.itemsize > place.length:
            raise ValueError("a tensor lies outside its storage")
        self._count_values(shape)
        offset = place.offset + first * element.itemsize
        if 0 in shape:
            return StoredTensor(shape, element, place.storage, place.offset)
        if _is_row_major(shape, strides) and not any(flags.values()):
            return StoredTensor(shape, element, place.storage, offset)
        tensor = StridedTensor(shape, element, place.storage, offset, strides)
        tensor.is_conjugated = bool(flags.get("conj"))
        tensor.is_negated = bool(flags.get("neg"))
        return tensor

    def _typed_tensor(self, call: Call) -> Any:
        """A tensor that has Python attributes, or whose class is a subclass of torch's."""
        function, tensor_type, args, state = call.args
        if tensor_type.name not in _PLAIN_TENSOR_TYPES:
            return self._refuse(refusal_of(tensor_type.name))
        return self._unless_attributes(function(*args), state)

    def _unless_attributes(self, tensor: Any, state: Any) -> Any:
        """`state` has the tensor's attributes, or is a pair of those and its slots."""
        parts = state if isinstance(state, tuple) else (state,)
        attributes = (item for part in parts for item in dict(part or {}).items())
        if beside := [str(name) for name, member in attributes if not is_tensor_mark(str(name), member)]:
            return self._refuse(
                f"it holds more than its values: save its detach(), and its {', '.join(beside)}"
            )
        return self._rebuild(tensor)

    def _device_tensor(self, call: Call) -> Any:
        """A tensor of a device such as XLA, which is saved as a copy on the CPU, perhaps in a wider dtype."""
        copy, dtype = self.rebuild(call.args[0]), call.args[1].name
        if dtype != f"torch.{copy.dtype}":
            return self._refuse(f"it is a {dtype} tensor, saved in another dtype: save its cpu()")
        return copy

    def _sparse_tensor(self, call: Call) -> Tensor:
        layout, parts = self.rebuild(call.args)
        if layout == "torch.sparse_coo":
            indices, values, written_shape = parts[:3]
            shape = self._counts(written_shape)
            coordinates, stored = self._load(indices), self._load(values)
        else:
            pointers, indices, values, written_shape = parts
            shape = self._counts(written_shape)
            arrays = self._load(pointers), self._load(indices), self._load(values)
            coordinates, stored = _uncompress(layout, *arrays)
        try:
            tensor = SparseTensor.from_coordinates(shape, coordinates, stored)
        except ValueError as error:
            return self._refuse(str(error))
        self._count_values(shape)
        return tensor

    def _load(self, tensor: Tensor) -> Array:
        """The whole of a tensor that is part of a sparse one."""
        if isinstance(tensor, Unreadable):
            raise ValueError(tensor.cause)
        if isinstance(tensor, StridedTensor | SparseTensor) and tensor.size > 64 * self._file_size:
            raise ValueError("its tensors expand to far more values than the file holds")
        with OpenFiles() as files:
            return tensor.read(0, tensor.size, files).reshape(tensor.shape)

    def _counts(self, written: Any) -> Shape:
        counts = tuple(self.rebuild(written) if isinstance(written, Call) else written)
        if len(counts) > MAX_AXES or not all(type(count) is int and 0 <= count < 2**63 for count in counts):
            raise ValueError("a tensor has an impossible shape")
        return counts

    def _count_values(self, shape: Shape) -> None:
        self._values_left -= math.prod(shape)
        if self._values_left < 0:
            raise ValueError("its tensors expand to far more values than the file holds")

    def _numpy_array(self, call: Call) -> Any:
        if call.args[0].name != "numpy.ndarray":
            return self._refuse(refusal_of(call.args[0].name))
        _, shape, element, is_fortran, content = call.state
        return self._from_buffer(content, element, shape, "F" if is_fortran else "C")

    def _numpy_scalar(self, call: Call) -> Any:
        element, content = call.args
        return self._from_buffer(content, element, (), "C")

    def _numpy_buffer(self, call: Call) -> Any:
        """An array as protocol 5 writes it."""
        return self._from_buffer(*call.args)

    def _from_buffer(self, content: Any, element: Call, shape: Shape, order: Any) -> Any:
        dtype = _numpy_dtype(element)
        if isinstance(dtype, Unreadable):
            return self._refuse(dtype.cause)
        return np.frombuffer(self.rebuild(content), dtype).reshape(shape, order=order)


def refusal_of(name: str) -> str:
    """Why an entry that needs this function or class is not compared, and what to save in its place."""
    if name.startswith("torch.distributed."):
        return "it is a DTensor or another shard of a tensor: save its full_tensor() instead"
    if name == "torch._utils._rebuild_qtensor":
        return "it is a quantized tensor: save its dequantize() instead"
    if name == "torch._utils._rebuild_meta_tensor_no_storage":
        return "it is a tensor on the meta device, which has no values"
    if name == "torch._utils._rebuild_nested_tensor" or name.startswith("torch.nested."):
        return "it is a nested tensor: save its unbind() instead"
    return f"it holds a pickled {name}, which is never loaded; save a state_dict instead"


def _numpy_dtype(call: Call) -> np.dtype[Any] | Unreadable:
    """Only a dtype of plain numbers or text is built. The bytes of any other might be taken for pointers."""
    code = call.args[0]
    if not re.fullmatch(r"[biufcU][1-9]\d{0,5}", code):
        return Unreadable(f"its numpy dtype {code} cannot be compared")
    dtype: np.dtype[Any] = np.dtype(code).newbyteorder(call.state[1])
    return dtype


def _is_row_major(shape: Shape, strides: Shape) -> bool:
    step = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        # An axis of one value is never stepped along, so torch leaves any stride there.
        if length > 1 and stride != step:
            return False
        step *= length
    return True


def _uncompress(layout: str, pointers: Array, indices: Array, values: Array) -> tuple[Array, Array]:
    """The coordinates and values of a tensor in the layout CSR, CSC, BSR or BSC.

    In CSR the pointers [0, 2, 3] say that the first two values lie in row 0 and the third in row 1, and the
    indices give their columns. CSC swaps rows and columns. In BSR and BSC each value is a small matrix.
    Axes before the last of `pointers` count a batch of such matrices.
    """
    if layout not in ("torch.sparse_csr", "torch.sparse_csc", "torch.sparse_bsr", "torch.sparse_bsc"):
        raise ValueError(f"the layout {layout} is unknown")
    counts = np.diff(pointers)
    if pointers[..., 0].any() or (counts < 0).any() or (pointers[..., -1] != indices.shape[-1]).any():
        raise ValueError("the pointers of a sparse tensor do not fit its indices")
    *batch, compressed = np.unravel_index(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape)
    plain = indices.ravel().astype(np.int64)
    rows, columns = (compressed, plain) if layout.endswith("r") else (plain, compressed)
    values = values.reshape(indices.size, *values.shape[indices.ndim :])
    if layout in ("torch.sparse_bsr", "torch.sparse_bsc"):
        height, width = values.shape[1:3]
        block, down, across = np.indices(values.shape[:3]).reshape(3, -1)
        batch = [axis[block] for axis in batch]
        rows, columns = rows[block] * height + down, columns[block] * width + across
        values = values.reshape(block.size, *values.shape[3:])
    return np.stack([*batch, rows, columns]), values
