"""Which values in memory hold tensors, told without importing numpy."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

from json_regress.plugin import Claim

_NUMBERS: dict[type, str] = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_SEARCHED = 2000
"""A value with no array among this many of its first parts is left to another mode."""


def is_array(value: object) -> bool:
    """Whether it is an array or a tensor of any framework. A table, which has column names, is not."""
    kind = type(value)
    return hasattr(kind, "__array__") and hasattr(value, "dtype") and not hasattr(kind, "keys")


def is_json_tensor(value: object) -> bool:
    """Whether it is meant as `{shape, dtype, data}`, whatever types its numbers have."""
    return type(value) is dict and type(value.get("dtype")) is str and "data" in value


def number_label(value: object) -> str | None:
    """The dtype of a Python number, or of a list of numbers of one type."""
    kinds = set(map(type, value)) if isinstance(value, list | tuple) else {type(value)}
    return _NUMBERS.get(kinds.pop()) if len(kinds) == 1 else None


def members(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and members of a container. A list of numbers is no container, but a tensor."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return None if number_label(value) else enumerate(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not is_array(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return None


def holds_array(value: object) -> bool:
    """Whether there is an array anywhere outside a JSON tensor. A value with none is JSON."""
    return any(map(is_array, _leaves(value)))


def claim(value: object) -> Claim | None:
    """Arrays and lone numbers are this mode's own. With text, `None` or lists they may be meant as JSON."""
    leaves = _leaves(value)
    first = list(itertools.islice(leaves, _SEARCHED))
    if not any(_holds_numbers(leaf) and not isinstance(leaf, Number) for leaf in first):
        return None
    strongest = Claim.FORMAT
    for leaf in itertools.chain(first, leaves):
        if leaf is None or type(leaf) is str or isinstance(leaf, list | tuple):
            strongest = Claim.PART
        elif not (type(leaf) in _NUMBERS or _holds_numbers(leaf)):
            return None
    return strongest


def _holds_numbers(value: Any) -> bool:
    return is_array(value) and getattr(value.dtype, "kind", "f") not in "OSUTMm"


def _leaves(value: object) -> Iterator[Any]:
    """In order. A container that occurs again is passed over, and a JSON tensor is one leaf."""
    seen = set()
    waiting = [iter([("", value)])]
    while waiting:
        for _, member in waiting[-1]:
            inside = None if is_json_tensor(member) else members(member)
            if inside is None:
                yield member
            elif id(member) not in seen:
                seen.add(id(member))
                waiting.append(iter(inside))
                break
        else:
            waiting.pop()
