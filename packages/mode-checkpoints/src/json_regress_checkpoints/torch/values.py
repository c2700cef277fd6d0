"""The values inside what a PyTorch module takes and returns, each under a name."""

import dataclasses
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from json_regress_tensor.api import is_array, number_label

_DISTRIBUTIONS = (torch.distributions.Distribution, torch.distributions.Transform)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """What tuples, lists, mappings, dataclasses, namespaces and distributions hold, apart from `None`."""
    parts: Iterable[tuple[object, object]]
    if isinstance(value, torch.Tensor):
        if value.is_nested:  # `nn.TransformerEncoder` drops the padding from a batch so.
            value = value.to_padded_tensor(0.0)
        yield name, value.dequantize() if value.is_quantized else value
        return
    if isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, tuple | list) and not number_label(value):
        parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif dataclasses.is_dataclass(value):
        parts = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, types.SimpleNamespace):
        parts = vars(value).items()
    elif isinstance(value, _DISTRIBUTIONS):
        # Some keep their parameters, or the distributions that hold them, under private names.
        held = vars(value).items()
        kept = ((k, v) for k, v in held if k[0] != "_" or isinstance(v, (torch.Tensor, *_DISTRIBUTIONS)))
        parts = [("type", type(value).__name__), *kept]
    else:
        yield from [] if value is None else [(name, value)]
        return
    for key, part in parts:
        yield from leaves(part, f"{name}:{key}")


def arrays(value: object) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if is_array(leaf)]


def as_result(name: str, value: object) -> object:
    """A part of the model's own output, which no later layer would show to be wrong. None for a cache."""
    if is_array(value):
        return value
    if label := number_label(value):
        return np.array(value, label)
    if isinstance(value, str):
        return np.frombuffer(value.encode(), np.uint8)
    if any(kind.__name__.endswith("Cache") for kind in type(value).__mro__):
        return None
    kind = type(value).__name__
    raise TypeError(f"the model returns a {kind}, which cannot be recorded: skip={name!r} leaves it out")
