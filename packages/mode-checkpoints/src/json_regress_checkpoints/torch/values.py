"""The values inside what a PyTorch module takes and returns, each under a name.

a module `head` returns    {"logits": tensor, "extra": (None, tensor)}
which is recorded as       head:logits, head:extra:1
"""

import collections
import fnmatch
from collections.abc import Iterator
from typing import Any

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

OUTPUT = "(output)"
"""The layer name of the model itself, which no module of its own is likely to have."""

_DISTRIBUTIONS = (torch.distributions.Distribution, torch.distributions.Transform)


class LayerNames:
    """Names what the modules return in one step. A module's second call is `name#2`."""

    def __init__(self) -> None:
        self._calls: collections.Counter[str] = collections.Counter()

    def of(self, module_name: str, output: object) -> Iterator[tuple[str, Any]]:
        self._calls[module_name] += 1
        calls = self._calls[module_name]
        return named_leaves(output, module_name if calls == 1 else f"{module_name}#{calls}")


def named_leaves(value: object, name: str) -> Iterator[tuple[str, Any]]:
    """Each array, number, text or `Refused` part of a value. `None` and empty containers hold nothing."""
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
        return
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
