"""Writing an in-memory value as JSON text, refusing whatever JSON would blur."""

import math
import sys
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

import msgspec

from json_regress.errors import Failure
from json_regress.jsontext.limits import MAX_DEPTH, TOO_DEEP
from json_regress.jsontext.numbers import range_fault
from json_regress.jsontext.pointers import pointer
from json_regress.source import Source

# Sorting makes the text the same for equal values, and makes msgspec refuse keys that are not text.
encode_sorted = msgspec.json.Encoder(order="sorted", decimal_format="number").encode
_PLAIN_TYPES = {dict, list, tuple, str, int, float, bool, type(None)}
_AT_ONCE = 512
_WRITTEN_AS_TEXT = (("datetime", "date"), ("datetime", "time"), ("datetime", "timedelta"), ("uuid", "UUID"))


def encode_value(value: object, source: Source) -> bytes:
    """Compact JSON text of `value`, with sorted keys.

    Takes mappings, lists, tuples, dataclasses, msgspec structs, Decimals, enums, dates, UUIDs and
    anything with `tolist` (numpy, torch). NaN and infinity are refused: msgspec would write null.
    """
    return _plain_text(value, MAX_DEPTH) or encode_sorted(_Converter(source).convert(value))


def _plain_text(value: object, depth_left: int) -> bytes | None:
    """The text of a value that needs no conversion."""
    try:
        text = encode_sorted(value)  # first, since it stops at a cycle
    except Exception:  # whatever msgspec objects to, the converter handles or names with its path
        return None
    return text if _are_plain([value], depth_left, may_hide_nan=b"null" in text) else None


def _are_plain(values: list[Any], depth_left: int, may_hide_nan: bool) -> bool:
    """Checks many values at a time, but few enough that they are still in cache for the next level."""
    types = set(map(type, values))
    if not types <= _PLAIN_TYPES:
        return False
    if may_hide_nan and not all(map(math.isfinite, [item for item in values if type(item) is float])):
        return False
    if types.isdisjoint((dict, list, tuple)):
        return True
    children: list[Any] = []
    for item in values:
        if type(item) is dict:
            children += item.values()
        elif type(item) is list or type(item) is tuple:
            children += item
    return depth_left > 0 and all(
        _are_plain(children[start : start + _AT_ONCE], depth_left - 1, may_hide_nan)
        for start in range(0, len(children), _AT_ONCE)
    )


class _Converter:
    """Rebuilds a value from types that msgspec writes faithfully, knowing the path to each part."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._path: list[str | int] = []
        self._ancestors: set[int] = set()

    def convert(self, value: Any) -> object:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, Enum):
            return self.convert(value.value)
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, int | float | Decimal):
            return self._number(value)
        if isinstance(value, Mapping):
            return self._container(value, self._named(value))
        if isinstance(value, list | tuple):
            return self._container(value, None)
        if isinstance(value, msgspec.Struct):
            fields = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
            config = value.__struct_config__
            tag = {config.tag_field: config.tag} if config.tag_field else {}
            given = {name: item for name, item in fields if item is not msgspec.UNSET}
            return self._container(value, {**tag, **given})
        if not isinstance(value, type):
            if hasattr(value, "__dataclass_fields__"):
                names = [field.name for field in sys.modules["dataclasses"].fields(value)]
                return self._container(value, {name: getattr(value, name) for name in names})
            if hasattr(value, "tolist"):
                return self._array(value)
        return self._written_as_text(value)

    def _container(self, value: Any, members: dict[str, object] | None) -> object:
        if id(value) in self._ancestors:
            raise self._refusal("the value contains itself")
        if len(self._path) >= MAX_DEPTH:
            raise self._refusal(TOO_DEEP)
        self._ancestors.add(id(value))
        converted = []
        for step, item in enumerate(value) if members is None else members.items():
            self._path.append(step)
            converted.append(self.convert(item))
            self._path.pop()
        self._ancestors.remove(id(value))
        return converted if members is None else dict(zip(members, converted, strict=True))

    def _named(self, mapping: Mapping[object, object]) -> dict[str, object]:
        """Members by their JSON key: numbers, booleans and None are spelled as `json.dumps` does."""
        members: dict[str, object] = {}
        for key, item in mapping.items():
            name = self.convert(key)
            if not isinstance(name, str | int | float | Decimal | None):
                raise self._refusal(f"a key of type {type(key).__name__} cannot be a JSON key")
            text = name if isinstance(name, str) else encode_sorted(name).decode()
            if text in members:
                raise self._refusal(f"two keys would both be written as {encode_sorted(text).decode()}")
            members[text] = item
        return members

    def _array(self, value: Any) -> object:
        dtype = getattr(value, "dtype", None)
        if hasattr(type(value), "keys"):  # a pandas Series
            raise self._refusal(f"a {type(value).__name__} has labels: pass its to_dict() or its tolist()")
        if getattr(dtype, "names", None):
            raise self._refusal("a structured array has named fields: pass a dict of them")
        if type(value).__module__.startswith("numpy") and getattr(dtype, "kind", "") in ("M", "m"):
            # As numbers, dates and durations would lose their unit.
            return self._container(value, None) if value.ndim else str(value)
        try:
            items = value.tolist()
        except Exception as error:  # a sparse or meta tensor, say
            raise self._refusal(f"the values of a {type(value).__name__} cannot be read: {error}") from None
        if type(items) is type(value):
            raise self._refusal(f"a {type(value).__name__} has no exact JSON form")
        text = _plain_text(items, MAX_DEPTH - len(self._path)) if isinstance(items, list) else None
        return msgspec.Raw(text) if text else self.convert(items)

    def _number(self, value: float | Decimal) -> object:
        if isinstance(value, int):
            if value.bit_length() > 1024:
                raise self._refusal("a number is too large for a double")
            return int(value)
        if not (value.is_finite() if isinstance(value, Decimal) else math.isfinite(value)):
            raise self._refusal("NaN and infinity are not JSON")
        if isinstance(value, float):
            return float(value)
        if fault := range_fault(str(value).encode()):
            raise self._refusal(fault)
        return Decimal(value)

    def _text(self, value: str) -> str:
        try:
            return value.encode().decode()
        except UnicodeEncodeError:
            raise self._refusal("a string holds half of a surrogate pair, which is not a character") from None

    def _written_as_text(self, value: object) -> object:
        for module, name in _WRITTEN_AS_TEXT:
            if module in sys.modules and isinstance(value, getattr(sys.modules[module], name)):
                return value.isoformat() if hasattr(value, "isoformat") else str(value)
        advice = "; a set has no order, so pass sorted(...)" if isinstance(value, set | frozenset) else ""
        raise self._refusal(f"a value of type {type(value).__name__} has no JSON form{advice}")

    def _refusal(self, cause: str) -> Failure:
        path = pointer(self._path)
        return self._source.failure("invalid_input", f"at {path or 'the root'}: {cause}", path=path)
