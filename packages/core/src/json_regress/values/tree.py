"""What the walk makes of a value: a tree of a few kinds of node, whatever classes the value had.

A node is a `dict` with text keys, a `list` or a `tuple`, text, a number, a bool, `None`, or one of the
three classes below. The tree may share its parts with the value, so nothing changes it in place.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import msgspec

from json_regress.values.paths import Field, Step, ValuePath

Node = Any
_NUMBER_DTYPES: dict[type, str] = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class Array(msgspec.Struct, frozen=True, eq=False):
    """An array of numbers. `data` is a numpy array, a torch tensor, or a tensor in a file."""

    dtype: str
    shape: tuple[int, ...]
    data: Any
    is_scalar: bool = False
    """Whether it is a number such as `numpy.float32(1)`, which JSON writes as any other number."""


class Typed(msgspec.Struct, frozen=True, eq=False):
    """A `value`, and what JSON would lose of it: the dtype of an array of text, or a date's zone.

    Where both sides have a type, the two must agree. A plain list or text has none, and so it is
    compared with `value` alone.
    """

    dtype: str
    value: Node
    shape: tuple[int, ...] | None = None
    """None unless it is an array."""
    fields: tuple[str, ...] = ()
    """Of a named tuple."""

    @property
    def is_masked(self) -> bool:
        return self.dtype == "masked"


class Refused(msgspec.Struct, frozen=True, eq=False):
    """A part that cannot be converted without loss. It is an error unless a rule leaves it out."""

    cause: str
    value: Any = None


class Tree(msgspec.Struct):
    """A walked value, and what the walk met in it."""

    root: Node
    text: bytes | None = None
    """Its compact JSON with sorted keys, if it was plain JSON as it stood."""
    has_arrays: bool = False
    """Of numbers or of anything else. A numpy number is no array."""
    has_scalars: bool = False
    """Whether it has numpy numbers."""
    has_types: bool = False
    """Whether it has an array or a `Typed` node, so that plain JSON would lose something."""
    has_fields: bool = False
    """Whether it has a named tuple."""
    header_names: frozenset[str] = frozenset()
    """The keys of its mappings that find a key in any case, as HTTP headers do."""
    has_other_leaves: bool = False
    """Whether it has more than arrays of numbers, numbers that fit a dtype, text and `None`."""
    has_refusals: bool = False
    """Whether it has a `Refused` node or a complex number, neither of which JSON can hold."""
    other_members: int = 0
    """How many members of its objects are not arrays, unless it was plain JSON as it stood."""


def type_label(node: Array | Typed) -> str:
    """A node's type for people: `float32 [2, 3]`."""
    return node.dtype if node.shape is None else f"{node.dtype} {list(node.shape)}"


def types_differ(expected: Array | Typed, actual: Array | Typed) -> bool:
    """Whether two types disagree. To an array, a named tuple is a list like any other, with no dtype."""
    if (expected.shape is None) != (actual.shape is None):
        return False
    return (expected.dtype, expected.shape) != (actual.dtype, actual.shape)


def number_dtype(node: Node) -> str | None:
    """The dtype of a Python number, or of a list of numbers of one type. None for anything else."""
    kinds = set(map(type, node)) if isinstance(node, list | tuple) else {type(node)}
    return _NUMBER_DTYPES.get(kinds.pop()) if len(kinds) == 1 else None


def children(node: Node) -> Iterable[tuple[Step, Node]] | None:
    """The steps from a container to its members. None for a leaf."""
    fields: tuple[str, ...] = ()
    if type(node) is Typed:
        node, fields = node.value, node.fields
    if type(node) is dict:
        return node.items()
    if fields:
        return ((Field(index, name), node[index]) for index, name in enumerate(fields))
    return enumerate(node) if type(node) in (list, tuple) else None


def is_leaf(node: Node) -> bool:
    """Whether a node is one named thing. An empty container is, and so is a list of like numbers."""
    if type(node) is Typed:
        node = node.value
    if type(node) is dict:
        return not node
    return type(node) not in (list, tuple) or not node or number_dtype(node) is not None


def descend(node: Node, path: ValuePath = ()) -> Iterator[tuple[ValuePath, Node, bool]]:
    """Each node down to the leaves, parents first, with its path and whether it `is_leaf`."""
    waiting = [(path, node)]
    while waiting:
        path, node = waiting.pop()
        ends = is_leaf(node)
        yield path, node, ends
        if not ends:
            waiting += reversed([((*path, step), member) for step, member in children(node) or ()])


def leaves(node: Node) -> Iterator[tuple[ValuePath, Node]]:
    """The leaves in order, each with its path, and without the type around it.

    >>> list(leaves({"a": [None, "x"], "sizes": [1, 2]}))
    [(('a', 0), None), (('a', 1), 'x'), (('sizes',), [1, 2])]
    """
    for path, found, ends in descend(node):
        if ends:
            yield path, found.value if type(found) is Typed else found


def with_children(node: Node, change: Callable[[Step, Node], Node]) -> Node:
    """A copy of a container in which `change(step, member)` replaces each member. A leaf is itself."""
    members = children(node)
    if members is None:
        return node
    changed = {step: change(step, member) for step, member in members}
    inside = node.value if type(node) is Typed else node
    rebuilt = changed if type(inside) is dict else list(changed.values())
    return msgspec.structs.replace(node, value=rebuilt) if type(node) is Typed else rebuilt


def replaced_at(root: Node, paths: Collection[ValuePath], replacement: Node) -> Node:
    """The tree with `replacement` at each of these paths that it has.

    >>> replaced_at({"a": [1, 2]}, [("a", 0), ("b",)], None)
    {'a': [None, 2]}
    """
    if () in paths:
        return replacement
    below: dict[Step, list[ValuePath]] = {}
    for path in paths:
        below.setdefault(path[0], []).append(path[1:])
    if not below:
        return root
    return with_children(root, lambda step, member: replaced_at(member, below.get(step, ()), replacement))
