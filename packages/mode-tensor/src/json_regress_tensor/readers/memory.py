"""Arrays and tensors in memory, alone or nested in mappings and lists."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from json_regress.plugin import Source
from json_regress_tensor.dtypes import LABELS, Array, dtype_of, is_numpy_own, label_of
from json_regress_tensor.formats import MAX_NESTING, is_array
from json_regress_tensor.tensors import ArrayTensor, Tensor, Unreadable

MAX_ENTRIES = 2_000_000
"""In one nested value, beyond one for each byte of its file: a small pickle can repeat a list without end."""

_NUMBERS: dict[type, str] = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


def as_array(value: Any) -> Array:
    """A numpy array of a value's numbers, which may share its memory. Raises ValueError."""
    torch = sys.modules.get("torch")
    masked = sys.modules.get("numpy.ma")
    if masked and masked.is_masked(value):
        raise ValueError("it is a masked array: fill it, or compare its data and its mask")
    try:
        array = _from_torch(value, torch) if torch and isinstance(value, torch.Tensor) else np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"its values cannot be read: {error}") from None
    if label_of(array.dtype) not in LABELS:
        raise ValueError(f"its dtype {array.dtype} cannot be compared")
    return array


def _from_torch(tensor: Any, torch: Any) -> Array:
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


def is_json_tensor(value: object) -> bool:
    """Whether it is meant as `{shape, dtype, data}`, whatever types its numbers have."""
    return type(value) is dict and type(value.get("dtype")) is str and "data" in value


def holds_array(value: object) -> bool:
    """Whether there is an array anywhere outside a JSON tensor. A value with none is JSON."""
    seen = set()
    waiting: list[Any] = [value]
    while waiting:
        value = waiting.pop()
        if is_array(value):
            return True
        if isinstance(value, Mapping | list | tuple) and id(value) not in seen and not is_json_tensor(value):
            seen.add(id(value))
            members = value.values() if isinstance(value, Mapping) else value
            if not set(map(type, members)) <= _NUMBERS.keys():
                waiting.extend(members)
    return False


def read_value(value: Any, steps: list[str], source: Source) -> Tensor | dict[str, Tensor]:
    """The tensor, or the named tensors, that the pointer's `steps` lead to. A lone array is itself."""
    for step in [] if is_array(value) else steps:
        members = dict(_members(value)) if isinstance(value, Mapping | list | tuple) else {}
        if step not in members:
            raise source.failure("invalid_input", f"the pointer leads nowhere: there is no {step!r}")
        value = members[step]
    if not _is_container(value):
        return _tensor(value, source)
    tensors: dict[str, Tensor] = {}
    waiting = [("", value, 1)]
    room = MAX_ENTRIES + (0 if source.in_memory else source.size())
    while waiting:
        prefix, container, depth = waiting.pop()
        for key, member in _members(container):
            is_repeatable = not source.in_memory and isinstance(member, list | tuple | str)
            room -= 1 + (len(member) if is_repeatable else 0)
            if room < 0 or depth > MAX_NESTING:
                cause = f"it nests more than {MAX_NESTING} deep, or has more than {MAX_ENTRIES:,} entries"
                raise source.failure("invalid_input", cause)
            name = prefix + key
            if _is_container(member) and member:
                waiting.append((name + ".", member, depth + 1))
            elif name in tensors:
                raise source.failure("invalid_input", f"two entries are both named {name!r}", tensor=name)
            else:
                tensors[name] = _tensor(member, source)
    return tensors


def _members(container: Any) -> Iterator[tuple[str, Any]]:
    items = container.items() if isinstance(container, Mapping) else enumerate(container)
    return ((str(key), member) for key, member in items)


def _is_container(value: object) -> bool:
    if isinstance(value, list | tuple):
        return number_label(value) is None
    return not isinstance(value, np.ndarray) and isinstance(value, Mapping)


def number_label(value: object) -> str | None:
    """The dtype of a Python number, or of a list of numbers of one type."""
    kinds = set(map(type, value)) if isinstance(value, list | tuple) else {type(value)}
    return _NUMBERS.get(kinds.pop()) if len(kinds) == 1 else None


def _tensor(value: Any, source: Source) -> Tensor:
    try:
        if is_array(value):
            return ArrayTensor(as_array(value))
        if label := number_label(value):
            return ArrayTensor(np.array(value, label))
    except (ValueError, OverflowError) as error:
        return Unreadable(str(error))
    if isinstance(value, Mapping | list | tuple):
        return ArrayTensor(np.empty(0))
    if not source.in_memory and isinstance(value, str | None):
        # A training checkpoint keeps settings beside its tensors. They are compared as their bytes.
        text = f"{value!r}".encode()
        return ArrayTensor(np.frombuffer(text, np.uint8))
    return Unreadable(f"it is of type {type(value).__name__}, not an array")
