"""A tree as a JSON document that keeps its types, as a baseline holds it.

    {"json-regress-value": 1, "value": {
        "loss": {"$number": "nan"},
        "mean": {"$type": "float32", "value": 0.5},
        "size": {"$type": "namedtuple(w, h)", "fields": ["w", "h"], "value": [3, 4]},
        "w": {"$tensor": "w"}}}

All else is written as plain JSON. An object of the user's that could be mistaken for one of these, since a
key of it starts with `$`, is written as `{"$members": [[key, dotted name, value], ...]}`.
"""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from json_regress.values.paths import Key, ValuePath, pointer
from json_regress.values.tree import Array, Node, Refused, Tree, Typed, children, with_children
from json_regress.values.walking import encode_sorted

DOCUMENT_KEY = "json-regress-value"
_START = re.compile(rb'(?s:.{8}\{"__metadata__":)?\s*\{\s*"%b"\s*:' % DOCUMENT_KEY.encode())


class Unwritable(ValueError):
    """The part of a tree at `path` cannot be written."""

    def __init__(self, cause: str, path: ValuePath) -> None:
        self.path = pointer(path)
        super().__init__(f"at {self.path or 'the root'}: {cause}")


def is_document(start: bytes) -> bool:
    """Whether a file that starts so is such a document, or a safetensors file with one as its metadata."""
    return _START.match(start) is not None


def write_document(root: Node, put_away: Callable[[ValuePath, Array], str] | None = None) -> bytes:
    """The compact text of a tree. Raises `Unwritable`.

    `put_away` keeps an array somewhere else, and returns its name there. Without it, arrays are
    written as lists.
    """

    def written(node: Node, path: ValuePath) -> object:
        kind = type(node)
        if kind is Refused:
            raise Unwritable(node.cause, path)
        if kind is Array:
            if put_away is not None:
                return {"$scalar" if node.is_scalar else "$tensor": put_away(path, node)}
            items = node.data.tolist()
            if node.is_scalar:
                return {"$type": node.dtype, "value": written(items, path)}
            return written(Typed(node.dtype, items, node.shape), path)
        if kind is Typed:
            extra: dict[str, object] = {} if node.shape is None else {"shape": node.shape}
            if node.fields:
                extra["fields"] = node.fields
            return {"$type": node.dtype, **extra, "value": written(node.value, path)}
        if kind is Decimal:
            return {"$decimal": str(node)}
        if kind is complex or (kind is float and not math.isfinite(node)):
            return {"$number": repr(node)}
        if kind is dict:
            node = dict(sorted(node.items()))  # so that arrays are put away in the same order every time
        inside = with_children(node, lambda step, member: written(member, (*path, step)))
        if kind is dict and any(type(key) is Key or key.startswith("$") for key in node):
            return {"$members": [[str(key), getattr(key, "name", key), inside[key]] for key in node]}
        return inside

    try:
        return encode_sorted({DOCUMENT_KEY: 1, "value": written(root, ())})
    except (TypeError, UnicodeError) as error:
        raise Unwritable(str(error), ()) from None


def read_document(text: bytes | str, fetch: Callable[[str], Array] | None = None) -> Tree:
    """The tree of a stored value, whose arrays `fetch` finds by name. Raises ValueError."""
    tree = Tree(None, has_types=True)

    def read(item: Any) -> Node:
        if type(item) is not dict or not any(key.startswith("$") for key in item):
            return item if children(item) is None else with_children(item, lambda _, member: read(member))
        match item:
            case {"$members": list(members)}:
                return {key if key == name else Key(key, name): read(member) for key, name, member in members}
            case {"$tensor": str(name)} if fetch is not None:
                tree.has_arrays = True
                return fetch(name)
            case {"$scalar": str(name)} if fetch is not None:
                tree.has_scalars = True
                return msgspec.structs.replace(fetch(name), is_scalar=True)
            case {"$type": str(dtype), "shape": list(shape), "value": value}:
                tree.has_arrays = tree.has_other_leaves = True
                return Typed(dtype, read(value), tuple(shape))
            case {"$type": str(dtype), "fields": list(fields), "value": value}:
                if fields and len(value) != len(fields):
                    raise ValueError(f"a {dtype} has {len(value)} elements")
                if fields:
                    tree.has_fields = True
                return Typed(dtype, read(value), fields=tuple(fields))
            case {"$type": str(dtype), "value": value} if len(item) == 2:
                return Typed(dtype, read(value))
            case {"$decimal": str(digits)}:
                return Decimal(digits)
            case {"$number": str(digits)}:
                return complex(digits) if "j" in digits else float(digits)
        raise ValueError(f"an object with the keys {sorted(item)} is no part of a stored value")

    try:
        document = msgspec.json.decode(text)
        if document.keys() != {DOCUMENT_KEY, "value"} or document[DOCUMENT_KEY] != 1:
            raise ValueError("it is not a stored value of version 1")
        tree.root = read(document["value"])
    except (
        msgspec.DecodeError,
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
    ) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None
    return tree
