"""Operations on many JSON values at once, each held as the `Raw` text of its file."""

import struct
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import msgspec
from msgspec import Raw

from json_regress.jsontext import canonical_number, count_members, encode_sorted, nonfinite
from json_regress_json.compare.numbers import decode_doubles
from json_regress_json.rules import JsonType

OBJECT, ARRAY, STRING, NUMBER, BOOLEAN, NULL = b'{["0tn'
KIND_NAMES: dict[int, JsonType] = {
    OBJECT: "object",
    ARRAY: "array",
    STRING: "string",
    NUMBER: "number",
    BOOLEAN: "boolean",
    NULL: "null",
}
_NAMES_BY_TYPE: dict[type, JsonType] = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    type(None): "null",
}
_KIND_OF_FIRST_BYTE = bytes.maketrans(b"-123456789f", b"0000000000t")

_MANY = 8
_STAND_IN_BYTES = 32
_first_byte = struct.Struct("B").unpack_from

encode = msgspec.json.Encoder().encode
skip_value = msgspec.json.Decoder(Raw).decode
open_object = msgspec.json.Decoder(dict[str, Raw]).decode
open_array = msgspec.json.Decoder(list[Raw]).decode
decode = msgspec.json.Decoder().decode
decode_canonical = msgspec.json.Decoder(float_hook=canonical_number).decode
decode_keeping_numbers = msgspec.json.Decoder(float_hook=Raw).decode


class RepeatedKey(Exception):
    """A compared object repeats a key. Whoever has the whole text can say where."""


def trimmed(text: bytes) -> Raw:
    """A document's value without the white space around it, and without a copy."""
    start, end = 0, len(text)
    while start < end and text[start] in b" \t\r\n":
        start += 1
    while start < end and text[end - 1] in b" \t\r\n":
        end -= 1
    return Raw(memoryview(text)[start:end])


def kind(value: Raw) -> int:
    """One of the six kinds, which the first byte tells."""
    first: int = _first_byte(value)[0]
    return _KIND_OF_FIRST_BYTE[first]


def kinds(values: Sequence[Raw]) -> bytes:
    """One of the six kinds for each value."""
    if len(values) > _MANY and kind(values[0]) == NUMBER:
        text = encode(values)
        # Every other kind of value has one of these bytes.
        if all(text.find(mark, 1) < 0 for mark in b'{["tl'):
            return bytes([NUMBER]) * len(values)
    return bytes(chain.from_iterable(map(_first_byte, values))).translate(_KIND_OF_FIRST_BYTE)


def type_name(decoded: object) -> JsonType:
    return "number" if nonfinite.is_stand_in(decoded) else _NAMES_BY_TYPE.get(type(decoded), "number")


def non_finite(value: Raw) -> bytes | None:
    """`NaN`, `Infinity` or `-Infinity`, if the value stands for one. Its `kind` is then that of a string."""
    return nonfinite.word_of(bytes(value)) if len(value) <= _STAND_IN_BYTES else None


def is_number(value: Raw) -> bool:
    """Finite or not."""
    return kind(value) == NUMBER or non_finite(value) is not None


def doubles(numbers: Sequence[Raw]) -> list[float]:
    return decode_doubles(encode(numbers))


def canonical(value: Raw) -> bytes:
    """The same text for values that are equal under no rules, and only for those."""
    return encode_sorted(decode_canonical(value))


def same_texts(expected: Sequence[Raw], actual: Sequence[Raw]) -> bool:
    """Whether two arrays have the very same elements, in any order."""
    return len(expected) == len(actual) and sorted(map(bytes, expected)) == sorted(map(bytes, actual))


def keeps_members(values: Sequence[Raw], decoded: Sequence[Any]) -> bool:
    """Whether decoding kept every member, as it does unless a key is repeated.

    msgspec spells nothing longer than the file did, so text of the same length has lost nothing.
    """
    rewritten = encode(decoded)
    if len(rewritten) == sum(map(len, values)) + len(values) + 1:
        return True
    return count_members(rewritten) == count_members(encode(values))


def refuse_repeated_keys(values: Sequence[Raw]) -> None:
    """For values that are judged whole, without the walk opening their objects."""
    if values and not keeps_members(values, list(map(decode_keeping_numbers, values))):
        raise RepeatedKey


def may_hold_key(values: Sequence[Raw], names: Collection[str | None]) -> bool:
    """False only if none of the names is a key anywhere in the values. None stands for any value."""
    if not names or None in names:
        return bool(names)
    text = encode(values)
    spelled_otherwise = b"\\" in text and (b"\\u" in text or b"\\/" in text)
    return spelled_otherwise or any(encode(name) in text for name in names)
