"""The numbers of JSON arrays as numpy arrays, parsed in pieces that stay in cache.

Many short arrays, `[1, 2]` and `[3]`, are joined into the one text `[[1, 2], [3]]`. A long array is cut
at commas into several such texts. Each text is decoded in one call, and its Python numbers are packed and
let go before the next. Only a text that this quick way cannot take is read number by number.
"""

import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from json_regress.jsontext import canonical_number, nonfinite, range_fault
from json_regress_tensor.model.dtypes import Array, is_bool, is_floating, is_whole

_PIECE_BYTES = 1 << 17
_EXACT_IN_DOUBLE = 2**53
_NOT_FLAT = "data must be a flat array of numbers"

_floats = msgspec.json.Decoder(list[list[float]]).decode
_quoted_floats = msgspec.json.Decoder(list[list[float]], strict=False).decode
_integers = msgspec.json.Decoder(list[list[int]]).decode
_tokens = msgspec.json.Decoder(list[list[msgspec.Raw]]).decode
_comma = re.compile(b",").search
_tiny_exponent = re.compile(rb"-(?<=[eE]-)\d\d\d").search


def parse_numbers(arrays: Sequence[msgspec.Raw], label: str) -> tuple[list[Array], list[int]]:
    """The values of many JSON arrays, end to end in a few pieces, and how many each array has.

    They are doubles under a floating label, with NaN and infinity for their stand-ins, and exact integers
    under a whole one. Under any other label no digit is lost.
    Raises ValueError for anything but flat arrays of numbers within a double's range.
    """
    pieces: list[Array] = []
    lengths: list[int] = []
    ends = np.cumsum(np.fromiter(map(len, arrays), np.int64, len(arrays)))
    first = 0
    while first < len(arrays):
        if len(arrays[first]) > _PIECE_BYTES:
            parts = [_parse(text, label)[0] for text in _cut(memoryview(arrays[first]))]
            pieces += parts
            lengths.append(sum(map(len, parts)))
            first += 1
        else:
            last = int(ends.searchsorted(ends[first] + _PIECE_BYTES))
            values, counts = _parse(b"[%b]" % b",".join(arrays[first:last]), label)
            pieces.append(values)
            lengths += counts
            first = last
    return pieces, lengths


def _cut(array: memoryview) -> Iterator[bytes]:
    if array[0] != ord("["):
        raise ValueError(_NOT_FLAT)
    start = 1
    while start < len(array):
        end = found.start() if (found := _comma(array, start + _PIECE_BYTES)) else len(array) - 1
        text = b"".join((b"[[", array[start:end], b"]]"))
        if text.find(b"[", 2) >= 0:
            raise ValueError(_NOT_FLAT)
        yield text
        start = end + 1


def _parse(text: bytes, label: str) -> tuple[Array, list[int]]:
    if is_bool(label):
        text = text.replace(b"true", b"1").replace(b"false", b"0")
    whole = is_whole(label)
    if not whole and not is_floating(label):
        return _as_written(text, label)
    try:
        rows: list[list[Any]] = _integers(text) if whole else _doubles(text)
        values = _packed(rows, "q" if whole else "d")
        if not whole and not values.all() and (b"0" * 200 in text or _tiny_exponent(text)):
            rows = _one_by_one(text, label)  # a zero may be a number that was too small
    except (msgspec.DecodeError, struct.error):
        rows = _one_by_one(text, label)
        values = np.array(list(itertools.chain(*rows)), object if whole else np.float64)
    return _narrowed(values) if whole else values, list(map(len, rows))


def _doubles(text: bytes) -> list[list[float]]:
    """Among numbers, only the stand-ins of NaN and infinity have quotes."""
    quoted = nonfinite.with_quoted_floats(text) if b'"' in text else None
    return _quoted_floats(quoted) if quoted else _floats(text)


def _as_written(text: bytes, label: str) -> tuple[Array, list[int]]:
    """Numbers under an unknown label: doubles, or Python numbers if an integer is too large for a double."""
    rows = _one_by_one(text, label)
    numbers = list(itertools.chain(*rows))
    has_large_integer = any(isinstance(number, int) for number in numbers)
    return np.array(numbers, object if has_large_integer else np.float64), list(map(len, rows))


def _packed(rows: list[list[Any]], code: str) -> Array:
    numbers = rows[0] if len(rows) == 1 else list(itertools.chain.from_iterable(rows))
    return np.frombuffer(struct.Struct(f"{len(numbers)}{code}").pack(*numbers), code)


def _narrowed(values: Array) -> Array:
    """Integers in a byte each where they fit, as pixels do. Any mix of these dtypes joins exactly."""
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    if low >= 0 and high < 256:
        return values.astype(np.uint8)
    return values.astype(np.int64, copy=False) if low >= -(2**63) and high < 2**63 else values


def _one_by_one(text: bytes, label: str) -> list[list[Any]]:
    """Reads what the typed decoders cannot, such as `1.0` as an integer, and names what is wrong."""
    try:
        rows = _tokens(text)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError(_NOT_FLAT) from None
    return [[_number(bytes(token), label) for token in row] for row in rows]


def _number(token: bytes, label: str) -> float:
    if token in (b"true", b"false"):
        raise ValueError("true and false are values only under the dtype bool")
    if word := nonfinite.word_of(token):
        if not is_floating(label):
            raise ValueError(f"{word.decode()} needs a floating dtype such as float32, not {label!r}")
        return float(word)
    if token[:1] in b'n"':
        raise ValueError(f"{_NOT_FLAT}; write NaN, Infinity and -Infinity without quotes")
    if not token[-1:].isdigit():
        raise ValueError(_NOT_FLAT)
    if fault := range_fault(token):
        raise ValueError(fault)
    if is_floating(label):
        return float(token)
    number = canonical_number(token.decode())
    if isinstance(number, int):
        return number if is_whole(label) or abs(number) >= _EXACT_IN_DOUBLE else float(number)
    if is_whole(label):
        raise ValueError(f"a fraction cannot have the dtype {label}")
    if isinstance(number, Decimal):
        raise ValueError(
            f"a number has more digits than a double holds, and the dtype {label!r} is unknown: "
            "label it float64, or compare the file in mode json"
        )
    return number
