"""Arrays and tensors in memory, alone or nested in mappings, lists and dataclasses."""

import sys
from typing import Any

import numpy as np

from json_regress.jsontext import MAX_DEPTH
from json_regress.plugin import Source
from json_regress_tensor.formats.values import is_array, members, number_label
from json_regress_tensor.model.dtypes import LABELS, Array, dtype_of, is_numpy_own, label_of
from json_regress_tensor.model.tensors import ArrayTensor, Setting, Tensor, Unreadable

MAX_ENTRIES = 2_000_000
"""In one nested value, beyond one for each byte of its file: a small pickle can repeat a list without end."""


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


def read_value(value: Any, steps: list[str], source: Source) -> Tensor | dict[str, Tensor]:
    """The tensor, or the named tensors, that the pointer's `steps` lead to. A lone array is itself."""
    for step in [] if is_array(value) else steps:
        inside = enumerate(value) if isinstance(value, list | tuple) else members(value) or ()
        named = {str(key): member for key, member in inside}
        if step not in named:
            raise source.failure("invalid_input", f"the pointer leads nowhere: there is no {step!r}")
        value = named[step]
    if members(value) is None:
        return _tensor(value)
    tensors: dict[str, Tensor] = {}
    waiting = [("", value, 1)]
    room = MAX_ENTRIES + (0 if source.in_memory else source.size())
    while waiting:
        prefix, container, depth = waiting.pop()
        for key, member in members(container) or ():
            is_repeatable = not source.in_memory and isinstance(member, list | tuple | str)
            room -= 1 + (len(member) if is_repeatable else 0)
            if room < 0 or depth > MAX_DEPTH:
                cause = f"it nests more than {MAX_DEPTH} deep, or has more than {MAX_ENTRIES:,} entries"
                raise source.failure("invalid_input", cause)
            name = prefix + str(key)
            if any(members(member) or ()):
                waiting.append((name + ".", member, depth + 1))
            elif name in tensors:
                raise source.failure("invalid_input", f"two entries are both named {name!r}", tensor=name)
            else:
                tensors[name] = _tensor(member)
    return tensors


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        if is_array(value):
            return ArrayTensor(as_array(value))
        if label := number_label(value):
            return ArrayTensor(np.array(value, label))
        if isinstance(value, str | None):
            return Setting(value)
    except (ValueError, OverflowError) as error:
        return Unreadable(str(error))
    if members(value) is not None:
        return Setting([] if isinstance(value, list | tuple) else {})
    return Unreadable(f"it is of type {type(value).__name__}, not an array")
