"""The columns that no check reads, such as `weight` or `pixel_values`. Mode `sft` compares them too.

Each value becomes JSON text that is the same whether it came from JSON, from Arrow or from memory:

    {"weight": 1.0, "meta": {"b": None, "a": np.arange(2)}}  ->  {"weight": b"1", "meta": b'{"a":[0,1]}'}

A baseline stores that text, and reading it back gives the same text again.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from json_regress.jsontext import without_type
from json_regress.values import Array, Node, Refused, Typed, encode_sorted, walk
from json_regress_sft.data.rows import COLUMNS, IDS, IDS_ALIAS, INTERVALS

_UNCHANGED = frozenset((str, int, bool, type(None)))


def other_names(names: Collection[str]) -> list[str]:
    """Those of a row's columns that hold, or may hold, something that no check reads."""
    read = COLUMNS - INTERVALS.keys() | (set() if IDS in names else {IDS_ALIAS})
    return [name for name in names if name not in read]


def other_texts(columns: Mapping[str, Any]) -> dict[str, bytes]:
    """The text of each of these columns that is not null. Raises ValueError for a value that has none.

    A further field of the spans or segments counts as a column, named like `spans[*].weight`.
    """
    values = _plain(walk(columns).root)
    for column, tag in INTERVALS.items():
        intervals = values.pop(column, ())
        for field in {field for interval in intervals for field in interval} - {"start", "end", tag}:
            if (name := f"{column}[*].{field}") in values:
                raise ValueError(f"{name} is the name of a column too")
            values[name] = [interval.get(field) for interval in intervals]
    try:
        return {name: encode_sorted(value) for name, value in values.items()}
    except TypeError as error:
        raise ValueError(str(error)) from None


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
    if kind is Array or kind is Typed:
        return _plain(walk(without_type(node)).root)
    if kind is Refused:
        raise ValueError(node.cause)
    return node
