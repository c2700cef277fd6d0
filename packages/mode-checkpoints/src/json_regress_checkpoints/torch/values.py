"""The values inside what a PyTorch module takes and returns, each under a name.

a module `head` returns    {"logits": tensor, "extra": (None, tensor)}
which is recorded as       head:logits, head:extra:1
"""

import collections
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


def is_cache(value: object, package: str = "") -> bool:
    """Whether it is a cache of keys and values, of any package or of the one named."""
    classes = type(value).__mro__
    return any(kind.__name__.endswith("Cache") and kind.__module__.startswith(package) for kind in classes)


def as_result(layer: str, leaf: object) -> Any:
    """An array for a leaf. None for a cache, which holds copies of what the layers returned."""
    if is_array(leaf):
        return leaf
    if dtype := number_dtype(leaf):
        return np.array(leaf, dtype)
    if isinstance(leaf, str):
        return np.frombuffer(leaf.encode(), np.uint8)
    if isinstance(leaf, Refused) and is_cache(leaf.value):
        return None
    cause = leaf.cause if isinstance(leaf, Refused) else f"it is a {type(leaf).__name__}"
    raise TypeError(f"{layer} cannot be recorded ({cause}): skip={layer!r} leaves it out")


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
