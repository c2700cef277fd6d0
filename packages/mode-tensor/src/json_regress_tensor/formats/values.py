"""Which values in memory hold tensors, told without importing numpy."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

from json_regress.plugin import Claim

_NUMBERS: dict[type, str] = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_PLAIN = {*_NUMBERS, str, type(None)}
# Every value without rules is searched for an array, so the search must cost large JSON nothing.
_CONTAINERS_SEARCHED = 500
_ELEMENTS_SEARCHED = 8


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
    if type(value) in _PLAIN or is_array(value):
        return None
    if isinstance(value, list | tuple):
        return None if number_label(value) else enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return None


def holds_array(value: object) -> bool:
    """Whether there is an array anywhere outside a JSON tensor. A value with none is JSON."""
    return any(is_array(leaf) for _, leaf in _leaves(value))


def claim(value: object) -> Claim | None:
    """Arrays and lone numbers are this mode's own. With text, `None` or lists they may be meant as JSON."""
    if not _shows_array(value):
        return None
    is_mixed = False
    for _, leaf in _leaves(value):
        if leaf is None or type(leaf) is str or isinstance(leaf, list | tuple):
            is_mixed = True
        elif not (type(leaf) in _NUMBERS or _holds_numbers(leaf)):
            return None
    if not is_mixed:
        return Claim.FORMAT
    return Claim.PART if all(itertools.starmap(_suits, _leaves(value))) else None


def _shows_array(value: object) -> bool:
    """Whether a search of the outermost containers finds an array that is more than a number."""
    waiting = [[value]]
    for held in itertools.islice(waiting, _CONTAINERS_SEARCHED):
        kinds = set(map(type, held)) - _PLAIN
        if any(hasattr(kind, "__array__") and not issubclass(kind, Number) for kind in kinds):
            return True
        others = (member for member in held if type(member) in kinds) if kinds else ()
        for member in itertools.islice(others, _CONTAINERS_SEARCHED - len(waiting)):
            if isinstance(member, list | tuple):
                waiting.append(list(member[:_ELEMENTS_SEARCHED]))
            elif inside := members(member):
                waiting.append(list(map(operator.itemgetter(1), inside)))
    return False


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
