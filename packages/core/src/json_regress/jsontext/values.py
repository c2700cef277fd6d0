"""Writing a value in memory as JSON text, refusing whatever JSON would blur."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from json_regress import values
from json_regress.errors import Failure
from json_regress.inputs import Source
from json_regress.jsontext.nonfinite import stand_in_for
from json_regress.jsontext.numbers import range_fault
from json_regress.values import Array, Node, Refused, Typed, ValuePath, encode_sorted

__all__ = ["encode_node", "encode_sorted", "encode_value", "without_type"]

StandIn = Callable[[ValuePath, Array | Typed], str]


def encode_value(value: object, source: Source) -> bytes:
    """Compact JSON text of `value`, with sorted keys. An array becomes a list, and loses its dtype.

    It takes all that `json_regress.values.walk` does. Anything else is a `Failure` of `source` that
    gives the path. So are NaN and infinity, which msgspec would write as null.

    >>> encode_value({"b": (1, 2), "a": date(2026, 1, 2)}, source)
    b'{"a":"2026-01-02","b":[1,2]}'
    """
    tree = values.walk(value)
    return tree.text or encode_node(tree.root, source)


def encode_node(
    node: Node,
    source: Source,
    stand_in: StandIn | None = None,
    path: ValuePath = (),
    *,
    non_finite: bool = False,
) -> bytes:
    """The same for a node of a walked value, which lies at `path` in `source`.

    If there is a `stand_in`, the text that it returns is written for each array and each typed node.
    With `non_finite`, NaN and infinity are not refused, and get their stand-ins from `nonfinite`.
    """
    return encode_sorted(_Writer(source, stand_in, non_finite).writable(node, path))


def without_type(node: Array | Typed) -> Node:
    """What JSON shows of a node: an array as lists, and a masked one with `None` where it is masked.

    Raises ValueError for an array that has no such form.
    """
    if isinstance(node, Typed):
        if not node.is_masked:
            return node.value
        return _with_gaps(without_type(node.value["data"]), without_type(node.value["mask"]))
    try:
        return node.data.tolist()
    except Exception as error:  # a sparse or meta tensor, say
        raise ValueError(f"the values of a {type(node.data).__name__} cannot be read: {error}") from None


def _with_gaps(data: Any, mask: Any) -> Node:
    if isinstance(mask, list):
        return list(map(_with_gaps, data, mask))
    return None if mask else data


class _Writer:
    """Rebuilds a tree from what msgspec writes faithfully."""

    def __init__(self, source: Source, stand_in: StandIn | None, non_finite: bool) -> None:
        self._source = source
        self._stand_in = stand_in
        self._non_finite = non_finite

    def writable(self, node: Node, path: ValuePath) -> object:
        kind = type(node)
        if node is None or kind is bool:
            return node
        if kind is str:
            return self._text(node, path)
        if kind in (int, float, Decimal):
            return self._number(node, path)
        if kind in (dict, list, tuple):
            return self._container(node, path)
        if kind in (Array, Typed):
            return self._typed(node, path)
        cause = node.cause if kind is Refused else f"a value of type {kind.__name__} has no JSON form"
        raise self._refusal(cause, path)

    def _container(self, node: Node, path: ValuePath) -> object:
        if len(path) >= values.MAX_DEPTH:
            raise self._refusal(f"containers are nested more than {values.MAX_DEPTH} deep", path)
        if text := values.plain_text(node, values.MAX_DEPTH - len(path)):
            return msgspec.Raw(text)
        if type(node) is dict:
            return {self._text(key, path): self.writable(item, (*path, key)) for key, item in node.items()}
        return [self.writable(item, (*path, index)) for index, item in enumerate(node)]

    def _typed(self, node: Array | Typed, path: ValuePath) -> object:
        if self._stand_in is not None:
            return self._stand_in(path, node)
        try:
            return self.writable(without_type(node), path)
        except ValueError as error:
            raise self._refusal(str(error), path) from None

    def _number(self, number: float | Decimal, path: ValuePath) -> object:
        if isinstance(number, int):
            if number.bit_length() > 1024:
                raise self._refusal("a number is too large for a double", path)
        elif not (number.is_finite() if isinstance(number, Decimal) else math.isfinite(number)):
            if not self._non_finite:
                raise self._refusal("NaN and infinity are not JSON", path)
            # A signalling NaN refuses to become a float.
            return stand_in_for(
                math.nan if isinstance(number, Decimal) and number.is_nan() else float(number)
            )
        elif isinstance(number, Decimal) and (fault := range_fault(str(number).encode())):
            raise self._refusal(fault, path)
        return number

    def _text(self, text: str, path: ValuePath) -> str:
        try:
            return text.encode().decode()
        except UnicodeEncodeError:
            cause = "a string holds half of a surrogate pair, which is not a character"
            raise self._refusal(cause, path) from None

    def _refusal(self, cause: str, path: ValuePath) -> Failure:
        place = values.pointer(path)
        return self._source.failure("invalid_input", f"at {place or 'the root'}: {cause}", path=place)
