"""The classes that are known to convert without loss, apart from arrays.

No library is imported to recognise its classes: a value can only be of a class that is already loaded.
"""

import binascii
import contextlib
import json
import sys
import types
from collections.abc import Collection
from functools import cached_property, lru_cache, partial
from typing import Any

import msgspec

from json_regress.values.tree import Refused

BUILT_IN = (list, tuple, set, frozenset, str, bytes, int, float)
"""The classes that have a value of their own, and no place for fields."""
_BOOKKEEPING = {
    "object": ("__orig_class__", "__fields_set__", "_attrs_cached_hash", "_sa_instance_state"),
    "CfgNode": ("__immutable__", "__deprecated_keys__", "__renamed_keys__", "__new_allowed__"),
    "OrderedDict": ("_metadata",),
    "BatchEncoding": ("_encodings", "_n_sequences"),
    "Box": ("_box_config",),
    "Dict": ("__parent", "__key", "__frozen"),
    "BoxList": ("box_options", "box_org_ref"),
    "Bunch": ("_deprecated_key_to_warnings",),
    "frozendict": ("_hash",),
    "DotMap": ("_dynamic", "_prevent_method_masking"),
}
"""By class, the attributes in which a library keeps what is no part of a value."""
_HOLD_NO_DATA = (
    ("_thread", "LockType"),
    ("_thread", "RLock"),
    ("threading", "Condition"),
    ("asyncio", "Lock"),
    ("logging", "Logger"),
    ("logging", "LoggerAdapter"),
    ("weakref", "ReferenceType"),
)
_WRITTEN_AS_TEXT = (
    ("datetime", "timedelta"),
    ("uuid", "UUID"),
    ("pathlib", "PurePath"),
    ("numpy", "dtype"),
    ("torch", "dtype"),
    ("torch", "device"),
)


class Private:
    """A value that users do not see in their data. It may be a key, so its text and integers are digests."""

    def __init__(self, value: object) -> None:
        self.value = value


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether the value has this class, of a module that may not be loaded.

    Only its class is asked. pydantic's `isinstance` reads an attribute, which in a mapping with dot access
    raises, or makes a new item.
    """
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def record_fields(value: Any) -> dict[str, object] | None:
    """The fields of a dataclass, a namespace, or a msgspec, attrs or pydantic model. Otherwise None.

    An attribute that was set beside the fields, or beside the value of a built-in's subclass, counts as one
    more.
    """
    kind = type(value)
    if hasattr(kind, "__dataclass_fields__"):
        names = [field.name for field in sys.modules["dataclasses"].fields(value)] + _computed_fields(kind)
        return _read(value, names) | _sealed(own_attributes(value, names))
    if isinstance(value, msgspec.Struct):
        fields = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        given = {name: member for name, member in fields if member is not msgspec.UNSET}
        config = value.__struct_config__
        if config.dict:
            given |= _sealed(own_attributes(value, value.__struct_fields__))
        return {config.tag_field: config.tag, **given} if config.tag_field else given
    if hasattr(kind, "__attrs_attrs__"):
        names = [field.name for field in kind.__attrs_attrs__]
        return _read(value, names) | _sealed(own_attributes(value, names))
    if is_instance(value, "pydantic.main", "BaseModel") or is_instance(
        value, "pydantic.v1.main", "BaseModel"
    ):
        return _model_fields(value)
    if isinstance(value, types.SimpleNamespace) or is_instance(value, "argparse", "Namespace"):
        return dict(vars(value))
    if isinstance(value, tuple) and hasattr(kind, "n_unnamed_fields") and kind.n_fields > len(value):
        # A tuple that is written in C, as `time.struct_time` is, may have fields past its last element.
        extra: Any = value.__reduce__()[1][1]
        return {name: member for name, member in extra.items() if member is not None} or None
    if isinstance(value, BUILT_IN):
        return own_attributes(value) or None
    return None


def _read(record: object, names: Collection[str]) -> dict[str, object]:
    """The fields that are set. Reading one may run code, as when a database row loads itself again."""
    fields: dict[str, object] = {}
    for name in names:
        try:
            fields[name] = getattr(record, name)
        except AttributeError:
            continue
        except Exception as error:
            cause = f"reading this field of a {type(record).__name__} raised {type(error).__name__}"
            fields[name] = Refused(cause)
    return fields


def _model_fields(model: Any) -> dict[str, object]:
    """The members of a pydantic model.

    `model_dump` would drop excluded fields, and a class may iterate over anything: a page of results
    yields its items, and fetches the next page.
    """
    kind = type(model)
    names = kind.model_fields if hasattr(kind, "model_fields") else kind.__fields__
    names = [*names, *_computed_fields(kind)]
    # A deprecated field warns when it is read, so only those that the instance lacks are.
    fields = _read(model, [name for name in names if name not in vars(model)])
    fields |= {name: member for name, member in vars(model).items() if name in names}
    private = getattr(model, "__pydantic_private__", None) or {}
    data = {name: member for name, member in private.items() if not _is_bookkeeping(kind, name, member)}
    fields |= _sealed(own_attributes(model, names) | data)
    for name, member in (getattr(model, "__pydantic_extra__", None) or {}).items():
        is_taken = name in fields and fields[name] is not member
        fields[name] = Refused("an extra member has the name of an attribute") if is_taken else member
    return fields


def _computed_fields(kind: type) -> list[str]:
    """The properties that pydantic's `computed_field` makes a part of a model or a dataclass."""
    return list(getattr(getattr(kind, "__pydantic_decorators__", None), "computed_fields", ()))


def attributes(value: object) -> dict[str, object]:
    """What was set on an instance, in its `__dict__` or in slots.

    `getattr` is not used, since for an empty slot a mapping with dot access would look for an item.
    """
    kind: type = type(value)
    found = dict.copy(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    return found


@lru_cache(maxsize=256)
def _slots(kind: type) -> list[types.MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def own_attributes(value: object, apart_from: Collection[str] = ()) -> dict[str, object]:
    """The attributes that are a part of the value. A cached property is there only once it was read."""
    kind = type(value)
    return {
        name: member
        for name, member in attributes(value).items()
        if name not in apart_from
        and not _is_cached(kind, str(name))
        and not _is_bookkeeping(kind, str(name), member)
    }


def is_tensor_mark(name: str, member: object) -> bool:
    """Whether an attribute of a torch tensor is a library's flag, such as `_is_hf_initialized`."""
    if name.startswith("_"):
        return member is None or type(member) is bool or name.startswith(("_dynamo", "_specialize_on"))
    return name == "persistent"


def _sealed(members: dict[str, object]) -> dict[str, object]:
    return {
        name: Private(as_data(member)) if str(name).startswith("_") and member is not None else member
        for name, member in members.items()
    }


def as_data(tool: Any) -> object:
    """What tells one function, class, regex or random generator from another. Anything else is itself.

    A lambda, a method, and a function or a class that a function made depend on more than their names, so
    they stay, and the walk refuses them.
    """
    if isinstance(tool, partial):
        keywords = {name: as_data(value) for name, value in tool.keywords.items()}
        return [as_data(tool.func), list(map(as_data, tool.args)), keywords]
    if isinstance(tool, types.ModuleType):
        return tool.__name__
    if _is_known_by_name(tool):
        return f"{tool.__module__}.{tool.__qualname__}"
    if is_instance(tool, "re", "Pattern"):
        return [tool.pattern, tool.flags]
    # The state of a generator is hundreds of numbers, which as one text make one finding.
    if is_instance(tool, "random", "Random") and not is_instance(tool, "random", "SystemRandom"):
        return repr(tool.getstate())
    if is_instance(tool, "numpy.random", "Generator"):
        return _state_text(tool.bit_generator.state)
    if is_instance(tool, "numpy.random", "RandomState"):
        return _state_text(tool.get_state(legacy=False))
    return _state_text(tool.get_state()) if is_instance(tool, "torch", "Generator") else tool


def _is_known_by_name(function: object) -> bool:
    if isinstance(function, type):
        return _look_up(function) is function or function.__module__ == "builtins"
    if isinstance(function, types.BuiltinFunctionType):
        return isinstance(function.__self__, types.ModuleType | None)
    # A function shares its name with its wrappers, and with any other definition in the same scope.
    # numpy's functions, and those under `lru_cache` or `jit`, are callable objects of other classes.
    return callable(function) and _look_up(function) is function and record_fields(function) is None


def _look_up(named: object) -> object:
    """What the qualified name of a class or a function leads to, if anything."""
    module, path = getattr(named, "__module__", None), getattr(named, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(path, str):
        return None
    found: object = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _state_text(state: object) -> str:
    return json.dumps(state, default=lambda array: array.tolist())


def _is_cached(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), cached_property)


def _is_bookkeeping(kind: type, name: str, member: object) -> bool:
    """Whether an attribute holds no data: it is Python's or a library's own, or a private lock or such."""
    if name.startswith("__pydantic_"):
        return True
    if name.startswith("_") and (member is None or any(is_instance(member, *each) for each in _HOLD_NO_DATA)):
        return True
    return any(name in _BOOKKEEPING.get(base.__name__, ()) for base in kind.__mro__)


def as_text(value: Any) -> str | None:
    """The text that says all of a date, a time, a zone, bytes, a UUID, a path or a dtype. Otherwise None."""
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
