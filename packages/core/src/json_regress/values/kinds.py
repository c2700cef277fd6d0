"""The classes that are known to convert without loss, apart from arrays.

No library is imported to recognise its classes: a value can only be of a class that is already loaded.
"""

import binascii
import sys
import types
from collections import UserDict
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import msgspec

BUILT_IN = (list, tuple, set, frozenset, str, bytes, int, float)
"""The classes that have a value of their own, and no place for fields."""
_WRITTEN_AS_TEXT = (("datetime", "timedelta"), ("uuid", "UUID"), ("pathlib", "PurePath"))


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for a class of a module that may not be loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def record_fields(value: Any) -> dict[str, object] | None:
    """The fields of a dataclass, a namespace, or a msgspec, attrs or pydantic model. Otherwise None.

    A public attribute that was set beside the fields, or beside the value of a built-in's subclass, counts
    as one more.
    """
    kind = type(value)
    if hasattr(kind, "__dataclass_fields__"):
        names = [field.name for field in sys.modules["dataclasses"].fields(value)]
        return {name: getattr(value, name) for name in names} | public_attributes(value, names)
    if isinstance(value, msgspec.Struct):
        fields = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        given = {name: member for name, member in fields if member is not msgspec.UNSET}
        config = value.__struct_config__
        if config.dict:
            given |= public_attributes(value, value.__struct_fields__)
        return {config.tag_field: config.tag, **given} if config.tag_field else given
    if hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
        return {name: getattr(value, name) for name in names} | public_attributes(value, names)
    if is_instance(value, "pydantic.main", "BaseModel"):
        # Not `model_dump`, which drops excluded fields and those that only a subclass has.
        return dict(iter(value)) | (getattr(value, "__pydantic_private__", None) or {})
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if isinstance(value, UserDict):
        return public_attributes(value, ["data"]) or None
    if isinstance(value, (dict, *BUILT_IN)):
        return public_attributes(value) or None
    return None


def attributes(value: object) -> dict[str, object]:
    """What was set on an instance, in its `__dict__` or in slots."""
    state: Any = object.__getstate__(value)
    if isinstance(state, tuple):
        return {**(state[0] or {}), **state[1]}
    return state or {}


def public_attributes(value: object, apart_from: Collection[str] = ()) -> dict[str, object]:
    """Private ones are the class's own bookkeeping, and a cached property is there only once it was read."""
    return {
        name: member
        for name, member in attributes(value).items()
        if name not in apart_from
        and not str(name).startswith("_")
        and not isinstance(getattr(type(value), str(name), None), cached_property)
    }


def items_and_fields(mapping: Mapping[Any, object], fields: dict[str, object]) -> list[tuple[Any, object]]:
    """The members of a record that is also a mapping.

    A `ModelOutput` of transformers repeats each field as an item unless it is `None`. Any other field
    is a member of its own, under `.name` if an item has taken its name.
    """
    members = list(mapping.items())
    for name, member in fields.items():
        if name not in mapping:
            if member is not None:
                members.append((name, member))
        elif mapping[name] is not member:
            members.append((f".{name}", member))
    return members


def as_text(value: Any) -> str | None:
    """The text that says all of a date, a time, a zone, bytes, a UUID or a path. Otherwise None."""
    if isinstance(value, bytes | bytearray):
        return "base64:" + binascii.b2a_base64(value, newline=False).decode()
    if is_instance(value, "datetime", "date") or is_instance(value, "datetime", "time"):
        text: str = value.isoformat()
        zone = getattr(value, "tzinfo", None)
        if zone is None or value.utcoffset() is not None:
            return text
        # A time of day in a named zone has no offset, so its text would not show the zone.
        return f"{text}[{name}]" if (name := zone_name(zone)) else None
    if is_instance(value, "datetime", "timezone"):
        return str(type(value)(value.utcoffset(None)))  # without a name, which could hide the offset
    if is_instance(value, "datetime", "tzinfo"):
        return zone_name(value)
    if any(is_instance(value, module, name) for module, name in _WRITTEN_AS_TEXT):
        return value.isoformat() if hasattr(value, "isoformat") else str(value)
    return None


def zone_name(zone: object) -> str | None:
    """The name of a zoneinfo or pytz zone: `Europe/Paris`."""
    return getattr(zone, "key", None) or getattr(zone, "zone", None)
