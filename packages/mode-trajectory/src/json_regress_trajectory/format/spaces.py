"""Turns a value of a Gymnasium space into the JSON tensors of a trajectory."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from gymnasium import spaces

from json_regress.jsontext import nonfinite

_Convert = Callable[[Any], object]
# The name of a dtype is slow to ask for.
_LABELS = {np.dtype(code): np.dtype(code).name for code in "?efd" + np.typecodes["AllInteger"]}


def encoder(space: spaces.Space[Any], field: str, *, cast: bool = False) -> Callable[[Any], bytes]:
    """Return a function from a value to its JSON. `field` names the value in errors.

    A value keeps its own dtype, so that a change of dtype shows. With `cast` it gets the space's,
    as batching would give it.
    """
    convert = _converter(space, field, cast)
    return lambda value: nonfinite.with_words(msgspec.json.encode(convert(value)))


def _converter(space: spaces.Space[Any], field: str, cast: bool) -> _Convert:
    if isinstance(space, spaces.Dict):
        members = {key: _converter(part, f"{field}/{key}", cast) for key, part in space.spaces.items()}
        return lambda value: _members(members, value, field)
    if isinstance(space, spaces.Tuple):
        items = [_converter(part, f"{field}/{index}", cast) for index, part in enumerate(space.spaces)]
        return lambda value: [convert(item) for convert, item in zip(items, value, strict=True)]
    if isinstance(space, spaces.Text):
        return lambda value: _tensor(np.frombuffer(value.encode(), np.uint8), field)
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        if cast:
            return lambda value: _tensor(np.asarray(value).astype(space.dtype, casting="same_kind"), field)
        return lambda value: _tensor(np.asarray(value), field)
    raise TypeError(
        f"{field} is in a {type(space).__name__} space. Only Box, Discrete, MultiDiscrete, "
        "MultiBinary and Text, and Tuple and Dict of them, can be recorded"
    )


def _members(members: dict[str, _Convert], value: Any, field: str) -> object:
    if members.keys() != value.keys():
        raise ValueError(f"{field} has the keys {list(value)}, but its space has {list(members)}")
    return {key: convert(value[key]) for key, convert in members.items()}


def _tensor(array: np.ndarray[Any, Any], field: str) -> object:
    if array.dtype not in _LABELS:
        raise TypeError(f"{field} has the dtype {array.dtype}, which a trajectory cannot hold")
    data = array.ravel().tolist()
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        data = nonfinite.writable(data)
    return {"shape": array.shape, "dtype": _LABELS[array.dtype], "data": data}
