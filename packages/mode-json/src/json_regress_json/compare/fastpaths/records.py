"""Opening many objects with the same few keys into columns, through a struct, which builds no dicts."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from json_regress_json.compare import raw
from json_regress_json.compare.batch import Pairs
from json_regress_json.compare.children import FEW_NAMES, Column

# Enough objects to pay for defining a struct.
_MANY = 32


def columns(objects: Pairs) -> list[Column] | None:
    """None if there are few objects, or if one has a key that the first lacks."""
    if len(objects) < _MANY:
        return None
    names = tuple(raw.open_object(objects.expected[0]))
    if len(names) > FEW_NAMES or raw.open_object(objects.expected[-1]).keys() != set(names):
        return None
    try:
        decode = _decoder(names)
        expected, actual = list(map(decode, objects.expected)), list(map(decode, objects.actual))
    except (msgspec.ValidationError, ValueError):  # another key, or one that cannot name a field
        return None
    if not (raw.keeps_members(objects.expected, expected) and raw.keeps_members(objects.actual, actual)):
        raise raw.RepeatedKey
    return sorted(zip(names, _transposed(expected), _transposed(actual), strict=True))


def _transposed(records: list[msgspec.Struct]) -> list[list[Raw | None]]:
    return list(map(list, zip(*map(msgspec.structs.astuple, records), strict=True)))


@functools.lru_cache(maxsize=256)
def _decoder(names: tuple[str, ...]) -> Callable[[Raw], Any]:
    fields = [
        (f"field{number}", Raw, msgspec.field(default=None, name=name)) for number, name in enumerate(names)
    ]
    record = msgspec.defstruct("Record", fields, forbid_unknown_fields=True, omit_defaults=True, gc=False)
    return msgspec.json.Decoder(record).decode
