"""Rewriting objects so that equal values have equal text again.

Where key order, spacing or escapes differ, no text is equal, and the walk would open every record down
to its leaves. Rewriting changes no value, so it affects only how much is left to open. If actual has
`{"b": 2.0, "a": "\\u0078"}` for expected's `{"a":"x","b":2.0}`, rewriting gives both the latter text.
"""

import functools
from collections.abc import Callable
from types import GenericAlias
from typing import Any

import msgspec
from msgspec import Raw

from json_regress.jsontext import encode_sorted
from json_regress_json.compare import raw
from json_regress_json.compare.batch import SLICE_BYTES, Pairs

_MANY = 8

Layout = tuple[Any, ...] | None
"""For an object its (key, layout) pairs, for an array `(None, its first element's layout)`, else None."""


def respelled(objects: Pairs) -> Pairs | None:
    """The same pairs spelled alike, or None if, to judge by the first, that would gain nothing."""
    expected, actual = objects.expected, objects.actual
    if len(objects) < _MANY or not _spelled_differently(expected[0], actual[0]):
        return None
    if (reordered := _in_order_of(expected, actual)) and reordered[0] == expected[0]:
        return objects.with_values(expected, reordered)
    sorted_expected, sorted_actual = _sorted(expected), _sorted(actual)
    if sorted_expected and sorted_actual:
        return objects.with_values(sorted_expected, sorted_actual)
    return None


def _spelled_differently(expected: Raw, actual: Raw) -> bool:
    if expected == actual or max(len(expected), len(actual)) > SLICE_BYTES:
        return False
    names, actual_names = raw.open_object(expected).keys(), raw.open_object(actual).keys()
    if list(names) != list(actual_names):
        return names == actual_names
    both = _sorted([expected, actual])
    return both is not None and both[0] == both[1]


def _sorted(values: list[Raw]) -> list[Raw] | None:
    return _rewritten(values, raw.decode_keeping_numbers, encode_sorted)


def _in_order_of(expected: list[Raw], actual: list[Raw]) -> list[Raw] | None:
    """Records of one layout can be passed through structs, which builds no leaf and spares one side."""
    layout, following = (_layout(raw.decode(value)) for value in expected[:2])
    try:
        return _rewritten(actual, _decoder(layout), raw.encode) if layout == following else None
    except (msgspec.ValidationError, ValueError):  # another layout, or a key that cannot name a field
        return None


def _rewritten(
    values: list[Raw], decode: Callable[[Raw], Any], encode: Callable[[Any], bytes]
) -> list[Raw] | None:
    """None if a repeated key would be lost."""
    rewritten = list(map(Raw, map(encode, map(decode, values))))
    return rewritten if raw.keeps_members(values, rewritten) else None


def _layout(value: object) -> Layout:
    if isinstance(value, dict):
        return tuple((name, _layout(member)) for name, member in value.items())
    inner = _layout(value[0]) if isinstance(value, list) and value else None
    return None if inner is None else (None, inner)


@functools.lru_cache(maxsize=32)
def _decoder(layout: Layout) -> Callable[[Raw], Any]:
    return msgspec.json.Decoder(_type_of(layout)).decode


def _type_of(layout: Layout) -> Any:
    if not layout:
        return Raw
    if layout[0] is None:
        return GenericAlias(list, _type_of(layout[1]))
    fields = [
        (f"field{number}", _type_of(inner), msgspec.field(default=msgspec.UNSET, name=name))
        for number, (name, inner) in enumerate(layout)
    ]
    return msgspec.defstruct("Record", fields, forbid_unknown_fields=True, gc=False)
