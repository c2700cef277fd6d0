"""Which values in memory hold tensors, told without importing numpy."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

from json_regress.plugin import Claim

_NUMBERS: dict[type, str] = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_SEARCHED = 2000
"""A value with this many plain parts before its first array is left to another mode."""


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
    return any(is_array(leaf) for _, leaf in _leaves(value))


def claim(value: object) -> Claim | None:
    """Arrays and lone numbers are this mode's own. With text, `None` or lists they may be meant as JSON."""
    arrays = plain = 0
    suits = True
    for key, leaf in _leaves(value):
        if leaf is None or type(leaf) is str or isinstance(leaf, list | tuple):
            plain += 1
        elif _holds_numbers(leaf):
            arrays += not isinstance(leaf, Number)
        elif type(leaf) not in _NUMBERS:
            return None
        suits = suits and _suits(key, leaf)
        if plain and (not suits or (plain > _SEARCHED and not arrays)):
            return None
    return None if not arrays else Claim.PART if plain else Claim.FORMAT


def _suits(key: object, leaf: Any) -> bool:
    """Whether this mode reads the leaf as well as JSON does, under a name that no list would give."""
    if not (type(key) is int or (isinstance(key, str) and not key.isdigit())):
        return False
    if number_label(leaf) == "int64":
        numbers = [leaf] if type(leaf) is int else leaf
        return bool(min(numbers) >= -(2**63) and max(numbers) < 2**63)
    return type(leaf).__name__ != "MaskedArray"


def _holds_numbers(value: Any) -> bool:
    return is_array(value) and getattr(value.dtype, "kind", "f") not in "OSUTMm"


def _leaves(value: object) -> Iterator[tuple[Any, Any]]:
    """With their keys. A container that occurs again is passed over, and a JSON tensor is one leaf."""
    seen = set()
    waiting = [iter([("", value)])]
    while waiting:
        for key, member in waiting[-1]:
            inside = None if is_json_tensor(member) else members(member)
            if inside is None:
                yield key, member
            elif id(member) not in seen:
                seen.add(id(member))
                waiting.append(iter(inside))
                break
        else:
            waiting.pop()
