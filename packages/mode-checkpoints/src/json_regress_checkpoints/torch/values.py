"""The values inside what a PyTorch module takes and returns, each under a name.

a module `head` returns    {"logits": tensor, "extra": (None, tensor)}
which is recorded as       head:logits, head:extra:1
"""

import collections
import contextlib
import copy
import fnmatch
import inspect
import warnings
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, TypeGuard

import numpy as np
import torch

from json_regress.values import (
    Array,
    Refused,
    Typed,
    descend,
    is_array,
    names,
    number_dtype,
    type_label,
    walk,
)
from json_regress_tensor.model.dtypes import label_of

_DISTRIBUTIONS = (torch.distributions.Distribution, torch.distributions.Transform)


class LayerNames:
    """Names what the modules return in one step. A module's second call is `name#2`."""

    def __init__(self) -> None:
        self._calls: collections.Counter[str] = collections.Counter()

    def of(self, module_name: str, output: object) -> Iterator[tuple[str, Any]]:
        return named_leaves(output, self.next_call(module_name))

    def next_call(self, module_name: str) -> str:
        self._calls[module_name] += 1
        calls = self._calls[module_name]
        return module_name if calls == 1 else f"{module_name}#{calls}"


def named_leaves(value: object, name: str) -> Iterator[tuple[str, Any]]:
    """Each array, number, text or `Refused` part of a value. `None` and empty containers hold nothing."""
    if is_plain_tensor(value):
        yield name, value
        return
    for path, node, is_leaf in descend(walk(value, convert=_opened).root):
        layer = ":".join([name, *names(path, fields=True)])
        if isinstance(node, Typed):
            if not node.fields:  # The fields of a named tuple are in the names already.
                yield f"{layer}:type", type_label(node)
            node = node.value
        if isinstance(node, Array):
            yield layer, node.data
        elif is_leaf and node not in (None, [], (), {}):
            yield layer, node


def arrays(value: object) -> list[Any]:
    return [leaf for _, leaf in named_leaves(value, "") if is_array(leaf)]


def named_arguments(
    module: "torch.nn.Module", args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    """The arrays in a call, under the names of their parameters, or else their positions."""
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError):  # Compiled code may have no signature.
        parameters = []
    names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
    names += map(str, range(len(names), len(args)))
    for name, value in (*zip(names, args, strict=False), *kwargs.items()):
        yield from ((inner, leaf) for inner, leaf in named_leaves(value, name) if is_array(leaf))


def first_floating(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "torch.Tensor | None":
    """The argument that counts as a module's input. The others, such as masks, differ between kernels."""
    tensors = (value for value in (*args, *kwargs.values()) if is_plain_tensor(value))
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)


def is_plain_tensor(value: object) -> "TypeGuard[torch.Tensor]":
    """Whether it is a dense tensor of ordinary numbers, for which another can stand in."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_quantized)


def tensor_like(own: "torch.Tensor", values: "np.ndarray[Any, Any]") -> "torch.Tensor":
    """A new tensor of these values, with the dtype, the device and the strides of `own`."""
    if not values.size:
        return own
    flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    # The buffer may be read-only, which torch warns of, but it is only read here.
    with warnings.catch_warnings(action="ignore"):
        source = torch.from_numpy(flat).view(getattr(torch, label_of(values.dtype))).reshape(values.shape)
    return torch.empty_like(own).copy_(source)


def with_tensors_replaced(value: Any, replacements: "dict[int, torch.Tensor]") -> Any:
    """New containers of the same kinds, in which each tensor with one of these ids is replaced."""
    if id(value) in replacements:
        return replacements[id(value)]
    # `deepcopy` takes what this holds for an object in place of copying it, so a cache stays the same one.
    leaves = (leaf.value if isinstance(leaf, Refused) else leaf for _, leaf in named_leaves(value, ""))
    return deep_copy(value, {id(leaf): leaf for leaf in leaves} | replacements)


def deep_copy(value: Any, ready: dict[int, Any]) -> Any:
    """As `copy.deepcopy` with the memo `ready`, but it can also copy a `MappingProxyType`."""
    with contextlib.suppress(TypeError):  # Few values have one, so they are looked for only after this.
        return copy.deepcopy(value, dict(ready))
    proxies = []

    def note_proxy(part: object) -> object:
        if isinstance(part, MappingProxyType):
            proxies.append(part)
        return _opened(part)

    walk(value, convert=note_proxy)
    memo = dict(ready)
    for proxy in reversed(proxies):  # One that lies within another must be ready first.
        memo[id(proxy)] = MappingProxyType(copy.deepcopy(dict(proxy), memo))
    return copy.deepcopy(value, memo)


def is_transformers_cache(value: object) -> bool:
    """Whether it is one of that library's caches, which hold the keys and values that layers computed."""
    return any(kind.__module__.startswith("transformers.") for kind in _cache_classes(value))


def as_arrays(layer: str, leaf: object, skip: list[str]) -> Iterator[tuple[str, Any]]:
    """What to record for a leaf, unless a glob of `skip` names it. Raises TypeError rather than lose it."""
    if any(fnmatch.fnmatchcase(layer, glob) for glob in skip):
        return
    if is_array(leaf):
        yield layer, leaf
    elif dtype := number_dtype(leaf):
        yield layer, np.array(leaf, dtype)
    elif isinstance(leaf, str):
        yield layer, np.frombuffer(leaf.encode(), np.uint8)
    elif isinstance(leaf, Refused) and is_transformers_cache(leaf.value):
        return  # Its tensors have names of their own: see `caches`.
    elif isinstance(leaf, Refused) and _cache_classes(leaf.value) and getattr(leaf.value, "__dict__", None):
        # The name of a class does not show that what it holds was recorded elsewhere.
        for inner_layer, inner_leaf in named_leaves(vars(leaf.value), layer):
            yield from as_arrays(inner_layer, inner_leaf, skip)
    else:
        cause = leaf.cause if isinstance(leaf, Refused) else f"it is a {type(leaf).__name__}"
        raise TypeError(f"{layer} cannot be recorded ({cause}): skip={layer!r} leaves it out")


def _cache_classes(value: object) -> list[type]:
    return [kind for kind in type(value).__mro__ if kind.__name__.endswith("Cache")]


def _opened(part: Any) -> object:
    """What the walk should see in place of PyTorch's own kinds of value."""
    if isinstance(part, torch.Tensor):
        if part.is_nested:  # `nn.TransformerEncoder` drops the padding from a batch so.
            part = part.to_padded_tensor(0.0)
        if part.is_quantized:
            part = part.dequantize()
    if is_array(part):
        # The recorder says later if it cannot be read, and a lazy weight has no shape to ask for.
        return Array("", (), part)
    if isinstance(part, _DISTRIBUTIONS):
        # Some keep their parameters, or the distributions that hold them, under private names.
        held = {
            name: member
            for name, member in vars(part).items()
            if not name.startswith("_") or isinstance(member, (torch.Tensor, *_DISTRIBUTIONS))
        }
        return {"type": type(part).__name__, **held}
    return part
