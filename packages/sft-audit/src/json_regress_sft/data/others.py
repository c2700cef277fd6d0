"""The columns that no check reads, such as `weight` or `pixel_values`. Mode `sft` compares them too.

Each value becomes JSON text that is the same whether it came from JSON, from Arrow or from memory:

    {"weight": 1.0, "meta": {"b": None, "a": np.arange(2)}}  ->  {"weight": b"1", "meta": b'{"a":[0,1]}'}

A value that JSON lacks is written with its kind, so that it differs from the text or list that spells it:

    {"image": b"PNG", "tags": {2, 1}}  ->  {"image": b'{"$bytes":"base64:UE5H"}', "tags": b'{"$set":[1,2]}'}

A baseline stores that text, and reading it back gives the same text again.
"""

import datetime
import math
import pathlib
import uuid
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import numpy as np

from json_regress.jsontext import without_type
from json_regress.values import Array, Node, Refused, Typed, walk
from json_regress_sft.data.ignored import Ignored
from json_regress_sft.data.rows import COLUMNS, IDS, IDS_ALIAS, INTERVALS

_UNCHANGED = frozenset((str, int, bool, type(None)))
_WRITTEN_AS_TEXT: dict[str, Any] = {
    "$bytes": bytes | bytearray,
    "$time": datetime.date | datetime.time | datetime.tzinfo | np.datetime64,
    "$duration": datetime.timedelta | np.timedelta64,
    "$uuid": uuid.UUID,
    "$path": pathlib.PurePath,
}


def other_names(names: Collection[str], ignored: Ignored) -> list[str]:
    """Those of a row's columns that hold, or may hold, something that no check reads and no rule ignores."""
    read = COLUMNS - INTERVALS.keys() | (set() if IDS in names else {IDS_ALIAS})
    return [name for name in names if name not in read and not ignored.selects(str(name))]


def other_texts(columns: Mapping[str, Any], ignored: Ignored) -> dict[str, bytes]:
    """The text of each of these columns that is not null. Raises ValueError for a value that has none.

    A further field of the spans or segments counts as a column, named like `spans[*].weight`.
    """
    values = _kept(columns, ignored)
    for column, tag in INTERVALS.items():
        intervals = values.pop(column, ())
        for field in {field for interval in intervals for field in interval} - {"start", "end", tag}:
            if (name := f"{column}[*].{field}") in values:
                raise ValueError(f"{name} is the name of a column too")
            values[name] = [interval.get(field) for interval in intervals]
    return {name: _encode(value) for name, value in values.items()}


def field_texts(fields: Mapping[str, Any], ignored: Ignored) -> dict[str, bytes]:
    """The same for a document's further fields."""
    return {name: _encode(value) for name, value in _kept(fields, ignored).items()}


def _kept(members: Mapping[str, Any], ignored: Ignored) -> dict[str, Any]:
    values = _plain(walk(members, convert=_with_kind).root)
    if isinstance(values, ValueError):
        raise values
    kept: dict[str, Any] = ignored.redacted(values) if ignored else values
    return kept


def _with_kind(value: Any) -> Any:
    """The walk asks this of each part that is not plain JSON."""
    if isinstance(value, set | frozenset):
        elements = _plain(walk(list(value), convert=_with_kind).root)
        return {"$set": sorted(elements, key=repr)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "Mm":
        return list(value) if value.ndim else _with_kind(value[()])
    for tag, kind in _WRITTEN_AS_TEXT.items():
        if isinstance(value, kind):
            node = walk(value).root
            # Many zones share one offset, which is all that the text has. UTC is the same by any name.
            if type(node) is Typed and not node.dtype.endswith("UTC"):
                return {tag: node.value, "$zone": node.dtype.removeprefix("time in ")}
            return {tag: node}
    return value


def _plain(node: Node) -> Any:
    """A walked value without what depends on the format: its types, and the null fields that Arrow adds."""
    kind = type(node)
    if kind is float:
        if node.is_integer():
            return int(node)
        return node if math.isfinite(node) else {"$float": repr(node)}
    if kind is list or kind is tuple:
        return node if _UNCHANGED.issuperset(map(type, node)) else list(map(_plain, node))
    if kind is dict:
        return {str.__str__(key): _plain(member) for key, member in node.items() if member is not None}
    if kind is Typed and node.fields:
        return _plain(dict(zip(node.fields, node.value, strict=True)))
    if kind is Array or kind is Typed:
        if 0 in (node.shape or ())[:-1]:
            # As lists, all arrays with no rows are alike.
            return {"$empty": list(node.shape)}
        return _plain(walk(without_type(node), convert=_with_kind).root)
    if kind is Refused:
        return ValueError(node.cause)
    return node


def _refuse(value: object) -> None:
    """A part that cannot be compared is an error only if it is not ignored, and so reaches the encoder."""
    raise value if isinstance(value, ValueError) else ValueError(f"a {type(value).__name__} has no JSON form")


_encode = msgspec.json.Encoder(order="sorted", decimal_format="number", enc_hook=_refuse).encode
