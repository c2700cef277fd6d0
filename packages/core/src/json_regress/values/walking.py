"""The one walk over a Python value.

It looks at every part once, and turns each into a node by its own kind, whatever stands beside it:

    Output(logits=torch.ones(2), day=date(2026, 1, 2), tags={"b", "a"}, size=Size(w=3, h=4), log=open(...))

    {"logits": Array("float32", (2,), ...),
     "day":    "2026-01-02",
     "tags":   ["a", "b"],
     "size":   Typed("namedtuple(w, h)", [3, 4]),
     "log":    Refused("a value of type TextIOWrapper ...")}

Modes read that tree, and never the value. A value that is plain JSON already is its own tree, and is
checked many members at a time, so that a large one costs little.
"""

import math
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import Enum
from typing import Any

import msgspec

from json_regress.values.arrays import array_node, plain_array
from json_regress.values.kinds import (
    BUILT_IN,
    Private,
    as_text,
    is_instance,
    record_fields,
    zone_name,
)
from json_regress.values.mappings import header_names, is_mapping, item_of, members_of
from json_regress.values.paths import MAX_DEPTH, Key
from json_regress.values.texts import digest
from json_regress.values.tree import Array, Node, Refused, Tree, Typed, descend

# Sorting makes the text the same for equal values, and makes msgspec refuse keys that are not text.
encode_sorted = msgspec.json.Encoder(order="sorted", decimal_format="number").encode

_SIMPLE = {str, float, bool, type(None)}
_PLAIN = {*_SIMPLE, int, dict, list, tuple}
_NUMBERS: tuple[Any, ...] = (int, float, Decimal, complex)
_NODES = {Array, Typed, Refused, complex}
_AT_ONCE = 512
_INT64 = range(-(2**63), 2**63)
_TOO_DEEP = f"containers are nested more than {MAX_DEPTH} deep"


class TooManyEntries(Exception):
    """The value has more than the `max_entries` that the walk was given."""


def walk(
    value: object, *, convert: Callable[[Any], object] | None = None, max_entries: int | None = None
) -> Tree:
    """Turn a value into a tree. What cannot be converted becomes a `Refused` node, and raises nothing.

    `convert` is asked first about each part that is not plain JSON, and returns that part, another value
    to walk in its place, or a node. `max_entries` bounds the members and characters of a value from an
    untrusted file, in which one list can be repeated without end; past it, `TooManyEntries` is raised.
    A `Tree` is its own result, so a changed one can stand for a value.

    >>> walk({"ids": {2, 1}, 7: b"a"}).root
    {'ids': [1, 2], '7': 'base64:YQ=='}
    """
    if type(value) is Tree:
        return value
    if convert is None and (array := plain_array(value)) is not None:
        return Tree(array, has_arrays=True, has_types=True)  # The commonest assert needs no walker.
    if max_entries is None and (text := plain_text(value)):
        return Tree(value, text)
    walker = _Walker(convert, max_entries)
    walker.tree.root = walker.node(value)
    return walker.tree


def plain_text(value: object, depth_left: int = MAX_DEPTH) -> bytes | None:
    """The JSON text of a value that needs no conversion. Otherwise None."""
    if type(value) not in _PLAIN:
        return None
    try:
        text = encode_sorted(value)  # first, since it stops at a cycle
    except Exception:  # whatever msgspec objects to, the walk handles or names
        return None
    return text if _are_plain([value], depth_left, may_hide_nan=b"null" in text) else None


def _are_plain(values: list[Any], depth_left: int, may_hide_nan: bool) -> bool:
    """Checks many values at a time, but few enough that they are still in cache for the next level."""
    types = set(map(type, values))
    if not types <= _PLAIN:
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
    if depth_left <= 0:
        return False
    if len(children) <= _AT_ONCE:
        return _are_plain(children, depth_left - 1, may_hide_nan)
    return all(
        _are_plain(children[start : start + _AT_ONCE], depth_left - 1, may_hide_nan)
        for start in range(0, len(children), _AT_ONCE)
    )


class _Walker:
    def __init__(self, convert: Callable[[Any], object] | None, max_entries: int | None) -> None:
        self.tree = Tree(None)
        self._convert = convert
        self._room = max_entries
        self._ancestors: set[int] = set()
        # Asking each library about a class takes long, and a value has few classes.
        self._not_arrays: set[type] = set()
        self._named_tuples: set[type] = set()

    def node(self, value: Any) -> Node:
        kind = type(value)
        if kind in _SIMPLE:
            if kind is str and self._room is not None:
                self._spend(len(value))
            return value
        if kind is dict:
            return self._container(value, self._members, value.items())
        if kind is list or kind is tuple:
            return self._container(value, self._elements, value)
        if kind is int:
            return value if value in _INT64 else self._other(value)
        if kind is Private:
            return _digested(self.node(value.value))
        if self._convert is not None:
            converted = self._convert(value)
            if type(converted) in _PLAIN:
                return self.node(converted)
            value = converted
        return self._noted(self._by_kind(value))

    def _by_kind(self, value: Any) -> Node:
        """The order matters, since a class may be of two kinds: a sparse `dok_array` is a dict."""
        if type(value) in _NODES:
            return value
        if isinstance(value, Enum):
            return self._other(self.node(value.value))
        if type(value) in self._named_tuples and not getattr(value, "__dict__", None):
            return self._sequence(value)
        if type(value) not in self._not_arrays:
            if (array := array_node(value, self.node)) is not None:
                return array
            # The class is asked, since a mapping with dot access would look for an item of that name.
            if not hasattr(type(value), "__array__"):
                self._not_arrays.add(type(value))
        fields = record_fields(value)
        if is_mapping(value):
            if names := header_names(value):
                self.tree.header_names |= names
            return self._container(value, self._members, members_of(value, fields))
        if fields is not None:
            return self._record(value, fields)
        if isinstance(value, list | tuple):
            if isinstance(value, tuple) and hasattr(value, "_fields") and type(value) in self._not_arrays:
                self._named_tuples.add(type(value))
            return self._sequence(value)
        if isinstance(value, set | frozenset):
            return self._other(self._container(value, self._sorted, value))
        if is_instance(value, "omegaconf", "ListConfig") or is_instance(value, "omegaconf", "TupleConfig"):
            return self._container(value, self._elements, [item_of(value, at) for at in range(len(value))])
        leaf = _leaf(value)
        if self._room is not None and isinstance(leaf, str):
            self._spend(len(leaf))
        return self._other(leaf)

    def _sequence(self, value: list[Any] | tuple[Any, ...]) -> Node:
        elements = self._container(value, self._elements, value)
        names = tuple(getattr(value, "_fields", ()))
        if not names or isinstance(elements, Refused):
            return elements
        return Typed(f"namedtuple({', '.join(names)})", elements, fields=names)

    def _record(self, value: Any, fields: dict[str, object]) -> Node:
        if isinstance(value, BUILT_IN):
            cause = (
                f"a {type(value).__name__} has attributes beside its own value ({', '.join(fields)}): "
                "pass the parts that matter, in a dict or a plain tuple"
            )
            return Refused(cause, value)
        if is_instance(value, "pydantic.root_model", "RootModel") and len(fields) == 1:
            return self.node(value.root)
        return self._container(value, self._members, fields.items())

    def _container(self, value: object, build: Callable[[Any], Node], parts: Any) -> Node:
        if id(value) in self._ancestors:
            return self._other(Refused("the value contains itself, so it is endlessly deep"))
        if len(self._ancestors) >= MAX_DEPTH:
            return self._other(Refused(_TOO_DEEP))
        if self._room is not None:
            self._spend(1 + len(parts))
        self._ancestors.add(id(value))
        node = build(parts)
        self._ancestors.remove(id(value))
        return node

    def _elements(self, elements: Iterable[object]) -> Node:
        return list(map(self.node, elements))

    def _sorted(self, elements: Iterable[object]) -> Node:
        return sorted(self._elements(elements), key=_set_order)

    def _members(self, items: Iterable[tuple[object, object]]) -> Node:
        members = {}
        for key, member in items:
            name = key if type(key) is str or type(key) is Key else _key(key)
            if name is None:
                cause = (
                    f"a key of type {type(key).__name__} cannot be a JSON key: "
                    "use text, numbers or plain tuples of them, or pass `list(mapping.items())`"
                )
                return self._other(Refused(cause))
            if name in members:
                return self._other(Refused(f"two keys are both named {name!r}"))
            if self._room is not None:
                self._spend(len(name))
            members[name] = self.node(member)
            if type(members[name]) is not Array:
                self.tree.other_members += 1
        return members

    def _noted(self, node: Node) -> Node:
        """Note in the tree what kind of node it has gained."""
        if type(node) is Array and node.is_scalar:
            self.tree.has_scalars = True
        elif type(node) is Array:
            self.tree.has_arrays = self.tree.has_types = True
        elif type(node) is Typed:
            self.tree.has_types = True
            if node.fields:
                self.tree.has_fields = True
            if node.shape is not None:
                self.tree.has_arrays = self.tree.has_other_leaves = True
        elif type(node) is Refused:
            self._other(node)
        elif type(node) is complex:
            self.tree.has_refusals = True
        return node

    def _other(self, node: Node) -> Node:
        self.tree.has_other_leaves = True
        if type(node) is Refused:
            self.tree.has_refusals = True
        return node

    def _spend(self, entries: int) -> None:
        assert self._room is not None
        self._room -= entries
        if self._room < 0:
            raise TooManyEntries


def _leaf(value: Any) -> Node:
    """A subclass of text or of a number becomes its base class."""
    if isinstance(value, str):
        return str.__str__(value)
    for base in _NUMBERS:
        if issubclass(type(value), base):
            return base(value)
    text = as_text(value)
    if text is None:
        return Refused(f"a value of type {type(value).__name__} cannot be compared: convert it first", value)
    # The text has only the offset, which many zones share.
    zone = zone_name(getattr(value, "tzinfo", None))
    return Typed(f"time in {zone}", text) if zone else text


def _digested(node: Node) -> Node:
    """The node with a digest in place of each text and integer, so that a change shows and a key does not.

    Floats and arrays stay, since they are measurements, which a tolerance must reach.
    """
    if type(node) is str:
        return f"sha256:{digest(node)}"
    if type(node) is int:
        return f"sha256:int:{digest(hex(node))}"
    if type(node) is dict:
        return {key: _digested(member) for key, member in node.items()}
    if type(node) is Typed:
        return msgspec.structs.replace(node, value=_digested(node.value))
    return list(map(_digested, node)) if type(node) is list else node


def _key(key: object) -> str | None:
    """A key as JSON spells it: numbers, booleans and `None` as `json.dumps` does. None if it cannot.

    A key with named fields has no spelling. It would be printed in every path below it, where no rule
    could keep its `token` out.
    """
    if type(key) is int and key in _INT64:
        return str(key)
    walker = _Walker(None, None)
    node = walker.node(key)
    if walker.tree.has_fields or any(type(part) is dict for _, part, _ in descend(node)):
        return None
    plain = _comparable(node)
    text = plain if isinstance(plain, str) else None
    if isinstance(plain, Decimal):
        text = str(plain)
    elif text is None and (encoded := plain_text(plain)):
        text = encoded.decode()
    return text if text is None or text == str(key) else Key(text, str(key))


def _comparable(node: Node) -> Any:
    """A key or an element of a set, without the types and numpy numbers in it."""
    if type(node) is Typed:
        return _comparable(node.value)
    if type(node) is Array and not node.shape:
        return node.data.item()
    if type(node) is dict:
        return {key: _comparable(member) for key, member in node.items()}
    return list(map(_comparable, node)) if type(node) is list else node


def _set_order(node: Node) -> tuple[int, Any]:
    """Numbers by size, then text, then the rest by how it prints. No run's hashing changes it."""
    plain = _comparable(node)
    if type(plain) in (int, float, Decimal) and plain == plain:
        return 0, plain
    return (1, plain) if isinstance(plain, str) else (2, repr(plain))
