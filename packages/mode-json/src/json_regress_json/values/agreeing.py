"""Dropping the types that cannot differ, so that only the others cost a token.

A rule may pair any element of a list with any other, but never two members with different keys. So values
can meet only if their paths are the same but for indices. In

    expected   [{"id": int64(1), "score": float32(0.5)}, {"id": int64(2), "score": float32(0.1)}]
    actual     [{"id": int64(1), "score": float64(0.5)}, {"id": int64(2), "score": float32(0.1)}]

every `id` is an int64, and they become plain numbers. The scores have two dtypes, and keep them.
"""

from collections import defaultdict

from json_regress.values import Array, Node, Typed

_HAVE_NO_PARTS = frozenset((str, int, float, bool, type(None)))


class _Place:
    """All the nodes of both trees whose paths differ only in their indices."""

    __slots__ = ("below", "types")

    def __init__(self) -> None:
        self.types: set[tuple[str, tuple[int, ...] | None]] = set()
        self.below: dict[str | None, _Place] = defaultdict(_Place)
        """By key, and under None for the elements of a list."""

    def note(self, node: Node) -> None:
        if type(node) is Array:
            self.types.add((node.dtype, node.shape))
        elif type(node) is Typed:
            self.types.add((node.dtype, node.shape))
            self.note(node.value)
        elif type(node) is dict:
            for key, member in node.items():
                if type(member) not in _HAVE_NO_PARTS:
                    self.below[key].note(member)
        elif type(node) in (list, tuple) and not _HAVE_NO_PARTS.issuperset(map(type, node)):
            for element in node:
                self.below[None].note(element)

    def stripped(self, node: Node) -> Node:
        """The node without the types that all agree. An array keeps its own, since the kernel judges it."""
        if type(node) is Array:
            return node.data.item() if node.is_scalar and len(self.types) == 1 else node
        if type(node) is Typed:
            return self.stripped(node.value) if node.shape is None and len(self.types) == 1 else node
        if not self.below:
            return node
        if type(node) is dict:
            return {
                key: self.below[key].stripped(part) if key in self.below else part
                for key, part in node.items()
            }
        return list(map(self.below[None].stripped, node)) if type(node) in (list, tuple) else node


def without_agreeing_types(expected: Node, actual: Node) -> list[Node]:
    """Both trees. A numpy number, a named tuple or a zone keeps its type only if another may meet it."""
    root = _Place()
    root.note(expected)
    root.note(actual)
    return [root.stripped(expected), root.stripped(actual)]
