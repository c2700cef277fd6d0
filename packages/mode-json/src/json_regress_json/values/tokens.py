"""The tokens of one comparison, and the verdict on each pair of them.

Two arrays of numbers go to the kernel. All else that has a token is checked for its type, and then opened:
the JSON walk goes on with its text. An array is opened too where JSON rules select its elements, as
`{"path": "$.scores[*]", "absolute": 0.1}` does, and where the other side is a plain list.

    expected            actual            verdict
    float32 [2]         float32 [2]       the kernel's
    float32 [2]         int64 [2]         the kernel's, which is `dtype_mismatch`
    <U1 [2]             <U1 [3]           `shape_mismatch`, by their types alone
    time in Asia/Baku   "12:00:00+04:00"  opened, and the two texts are compared
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from json_regress import values
from json_regress.jsontext import encode_node, nonfinite
from json_regress.plugin import Failure, Source
from json_regress.values import Array, Node, Typed, ValuePath
from json_regress_json.compare import raw
from json_regress_json.compare.batch import Pairs
from json_regress_json.compare.leaves import Judged, Leaves
from json_regress_json.rules.scopes import Scope
from json_regress_json.values.kernel import Kernel

# An array of up to this many values is shown as a list. Under no tensor rule, each that differs is a finding.
_SMALL = 10_000
# Lists of numbers, without an integer so long that a double would round it.
_NUMBERS = re.compile(rb"[-+.,\[\]0-9eE]+")
_NAN = raw.encode(nonfinite.stand_in_for(math.nan))
_LONG_INTEGER = re.compile(rb"(?<![.0-9])[0-9]{16}")


class _Token(NamedTuple):
    source: Source
    path: ValuePath
    node: Array | Typed

    @property
    def is_small(self) -> bool:
        return math.prod(self.node.shape or ()) <= _SMALL

    @property
    def is_scalar(self) -> bool:
        return type(self.node) is Array and self.node.is_scalar

    @property
    def is_number(self) -> bool:
        """Whether it is one number with a dtype: an `Array` in memory, and `Typed` in a JSON baseline."""
        if type(self.node) is Typed:
            return self.node.shape is None and type(self.node.value) in (int, float)
        return self.node.shape == ()

    def as_json(self) -> bytes:
        """With no token inside. Raises `Failure` for an array that JSON cannot hold."""
        return encode_node(self.node, self.source, None, self.path, non_finite=True)


class Tokens(Leaves):
    """Gives out a token for each part that JSON cannot hold, and answers the walk's questions about them."""

    def __init__(self, kernel: Kernel | None, faces_lists: bool) -> None:
        """`faces_lists` says that one side has no arrays, and may hold those of the other as lists."""
        self._faces_lists = faces_lists
        self._kernel = kernel
        # No text of the user's can start with a mark that is drawn only now.
        self._prefix = os.urandom(12).hex()
        self.mark = b'"' + self._prefix.encode()
        self._pattern = re.compile(self.mark + rb'[0-9]+"')
        self._tokens: list[_Token] = []
        self._opened: dict[bytes, bytes] = {}
        self._failed: list[tuple[str, Node, Node]] = []
        # In JSON a NaN equals itself. Where `equal_nan` is not set, an opened array has this in its place.
        self._unequal_nan = self.text_of(Typed("NaN", math.nan), Source("actual", "NaN"))

    def text_of(self, node: Node, source: Source, path: ValuePath = ()) -> bytes:
        """The JSON text of a node, with a new token for each array and each typed node."""
        return encode_node(node, source, functools.partial(self._add, source), path, non_finite=True)

    def explained(self, details: dict[str, Any]) -> Any:
        """A finding's full details. The kernel's take a second pass, so only listed findings get them."""
        if self._kernel is None or "failed" not in details:
            return details
        explained = self._kernel.judge([self._failed[details["failed"]]], detailed=True)[0][1]
        return {**msgspec.to_builtins(explained), "key": details["key"]} if "key" in details else explained

    def judge(self, pairs: Pairs) -> list[Judged]:
        scope = pairs.scope
        texts = list(zip(map(bytes, pairs.expected), map(bytes, pairs.actual), strict=True))
        if scope.matchers or scope.waived:
            return [
                Judged(opened=(self._for_matcher(expected, scope), self._for_matcher(actual, scope)))
                for expected, actual in texts
            ]
        numeric = {at: pair for at, both in enumerate(texts) if (pair := self._for_kernel(*both))}
        verdicts = self._kernel.judge(list(numeric.values())) if self._kernel else []
        codes = {at: code for at, (code, _) in zip(numeric, verdicts, strict=True)}
        return [
            self._after_kernel(both, numeric[at], codes[at], scope) if at in numeric else self._by_type(*both)
            for at, both in enumerate(texts)
        ]

    def plain(self, value: Raw) -> Raw:
        return self._replaced(value, lambda token: True)

    def outline(self, value: Raw) -> Raw:
        if self._kernel is None or self._kernel.is_exact:
            return self.plain(value)
        # Under a tolerance, arrays with any values might match, and so might a list that stands for one.
        if not self._faces_lists:
            return self._replaced(value, lambda token: token.is_scalar)
        text = self._replaced(value, lambda token: not token.node.shape)
        return Raw(raw.encode(_without_grids(raw.decode_keeping_numbers(text))))

    def opened(self, value: Raw) -> Raw:
        if memoryview(value)[: len(self.mark)] != self.mark:
            return value
        try:
            return self._against_plain(bytes(value))
        except Failure:
            return value

    def shown(self, value: Raw) -> Raw:
        return self._replaced(value, lambda token: token.is_small, values.type_label)

    def _add(self, source: Source, path: ValuePath, node: Array | Typed) -> str:
        self._tokens.append(_Token(source, path, node))
        return f"{self._prefix}{len(self._tokens) - 1}"

    def _find(self, text: bytes) -> _Token | None:
        return self._tokens[int(text[len(self.mark) : -1])] if text.startswith(self.mark) else None

    def _open(self, text: bytes) -> bytes:
        """What a token stands for. Raises `Failure` for an array that JSON cannot hold."""
        token = self._find(text)
        if token is None:
            return text
        if text not in self._opened:
            if isinstance(token.node, Typed):
                self._opened[text] = self.text_of(token.node.value, token.source, token.path)
            else:
                self._opened[text] = token.as_json()
        return self._opened[text]

    def _by_type(self, expected: bytes, actual: bytes) -> Judged:
        """Compare the types if both sides have one, and go on inside."""
        if (expected, actual) == (_NAN, self._unequal_nan):
            return self._failure("numeric_mismatch", ("", math.nan, math.nan))
        expected_token, actual_token = self._find(expected), self._find(actual)
        if expected_token is None or actual_token is None:
            return Judged(opened=(self._against_plain(expected), self._against_plain(actual)))
        nodes = expected_token.node, actual_token.node
        if not self._types_differ(expected_token, actual_token):
            return Judged(opened=(Raw(self._open(expected)), Raw(self._open(actual))))
        details: dict[str, Any] = {"expected_dtype": nodes[0].dtype, "actual_dtype": nodes[1].dtype}
        if nodes[0].shape is None or nodes[1].shape is None:
            return Judged("dtype_mismatch", details)
        details |= {"expected_shape": list(nodes[0].shape), "actual_shape": list(nodes[1].shape)}
        if nodes[0].shape != nodes[1].shape:
            return Judged("shape_mismatch", details)
        if not all(node.dtype.startswith("<U") for node in nodes):
            return Judged("dtype_mismatch", details)
        # The width of text is part of its dtype, so a text that changed is often the cause.
        return Judged("dtype_mismatch", details, (Raw(self._open(expected)), Raw(self._open(actual))))

    def _types_differ(self, expected: _Token, actual: _Token) -> bool:
        if type(expected.node) is type(actual.node) or not (expected.is_number and actual.is_number):
            return values.types_differ(expected.node, actual.node)
        # A stored number faces one in memory, which is a pair that the kernel does not take.
        dtypes = expected.node.dtype, actual.node.dtype
        if self._kernel and self._kernel.allows_dtype_change and all("float" in dtype for dtype in dtypes):
            return False
        return dtypes[0] != dtypes[1]

    def _against_plain(self, text: bytes) -> Raw:
        """The text to compare with a side that has no token. A masked array's is its plain JSON."""
        token = self._find(text)
        if token and isinstance(token.node, Typed) and token.node.is_masked:
            return Raw(token.as_json())
        return Raw(self._open(text))

    def _for_matcher(self, text: bytes, scope: Scope) -> Raw:
        """A matcher asks only for the type of an array, unless another selects its elements."""
        token = self._find(text)
        shape = token and token.node.shape
        if token and shape and type(token.node) is Array and not reaches_inside(scope, len(shape)):
            return Raw(b"[]")
        return self._against_plain(text)

    def _for_kernel(self, expected: bytes, actual: bytes) -> tuple[str, Node, Node] | None:
        """The name and the two sides, if this pair is the kernel's to judge."""
        tokens = [token for token in map(self._find, (expected, actual)) if token]
        if self._kernel is None or any(type(token.node) is not Array for token in tokens):
            return None
        name, node = values.dotted(tokens[0].path), tokens[0].node
        if len(tokens) == 2:
            are_like_numbers = (
                tokens[0].is_scalar and tokens[1].is_scalar and node.dtype == tokens[1].node.dtype
            )
            return None if are_like_numbers else (name, node, tokens[1].node)
        plain = actual if self._find(expected) else expected
        if self._kernel.is_exact or tokens[0].is_scalar or "float" not in node.dtype or not _is_grid(plain):
            return None
        return (name, node, raw.decode(plain)) if plain is actual else (name, raw.decode(plain), node)

    def _after_kernel(
        self, texts: tuple[bytes, bytes], pair: tuple[str, Node, Node], code: str | None, scope: Scope
    ) -> Judged:
        """Given the kernel's `code` for a pair, report it, pass it, or open it for the JSON rules."""
        assert self._kernel is not None
        token = self._find(texts[0]) or self._find(texts[1])
        assert token is not None
        if token.is_scalar and code in (None, "numeric_mismatch"):
            # Their dtypes may differ, and numbers are judged under the JSON rules.
            return Judged(opened=(Raw(self._open(texts[0])), Raw(self._open(texts[1]))))
        axes = len(token.node.shape or ())
        has_json_rules = reaches_inside(scope, axes)
        # What the kernel passes may still break a matcher, or a tolerance that is tighter than its own.
        has_matchers = has_json_rules and scope.matchers_below
        may_be_tighter = not self._kernel.is_exact and has_tolerance_limit(scope, axes)
        if code is None and not (has_matchers or may_be_tighter):
            return Judged()
        if code is None or (code == "numeric_mismatch" and has_json_rules):
            expected, actual = map(self._open, texts)
            if not self._kernel.has_equal_nan:
                actual = actual.replace(_NAN, self._unequal_nan)
            return Judged(opened=(Raw(expected), Raw(actual)))
        if code == "numeric_mismatch" and self._kernel.is_exact and token.is_small:
            with contextlib.suppress(Failure):
                expected, actual = map(self._open, texts)
                # The kernel's finding says more about NaN and infinity.
                if not nonfinite.has_stand_in(expected + actual):
                    return Judged(opened=(Raw(expected), Raw(actual)))
        return self._failure(code, pair)

    def _failure(self, code: str, pair: tuple[str, Node, Node]) -> Judged:
        """A finding that the kernel will explain."""
        self._failed.append(pair)
        return Judged(code, {"failed": len(self._failed) - 1})

    def _replaced(
        self, value: Raw, opens: Callable[[_Token], bool], label: Callable[[Array | Typed], str] | None = None
    ) -> Raw:
        """The text with no tokens. An array that is not opened, or cannot be, is its `label` or `[]`."""

        def replacement(found: re.Match[bytes]) -> bytes:
            token = self._find(found[0])
            assert token is not None
            if isinstance(token.node, Typed) and not token.node.is_masked:
                return self._pattern.sub(replacement, self._open(found[0]))
            try:
                if opens(token):
                    return bytes(self._against_plain(found[0]))
            except Failure:
                pass
            return raw.encode(f"<{label(token.node)}>") if label else b"[]"

        return Raw(self._pattern.sub(replacement, bytes(value)))


@functools.lru_cache(256)
def reaches_inside(scope: Scope, axes: int) -> bool:
    """Whether a JSON rule applies to the rows or the elements of an array with this many axes."""
    scopes = {scope}
    for _ in range(axes):
        if any(each.arrays for each in scopes):
            return True
        scopes = _of_elements(scopes)
        if any(each.ignored or each.matchers for each in scopes):
            return True
    return any(map(_has_tolerance_entry, scopes))


@functools.lru_cache(256)
def has_tolerance_limit(scope: Scope, axes: int) -> bool:
    """Whether an entry of `tolerances` selects an element of an array with this many axes, or caps it."""
    scopes = {scope}
    for _ in range(axes):
        scopes = _of_elements(scopes)
    return any(each.is_capped or _has_tolerance_entry(each) for each in scopes)


def _has_tolerance_entry(scope: Scope) -> bool:
    return bool(scope.tolerances) and not scope.has_top_level_tolerance


def _of_elements(scopes: set[Scope]) -> set[Scope]:
    """Every scope that an element can have, in a list that has one of these."""
    return {each.child(index) for each in scopes for index in (None, *each.indices)}


def _without_grids(value: object) -> object:
    """With an empty list for each list that holds no object at any depth, as an array would not."""
    if isinstance(value, dict):
        return {name: _without_grids(member) for name, member in value.items()}
    if not isinstance(value, list):
        return value
    elements = list(map(_without_grids, value))
    return elements if any(isinstance(each, dict | list) and each for each in elements) else []


def _is_grid(text: bytes) -> bool:
    """Whether this is a number, or lists of numbers that are all as long as their neighbours."""
    if not _NUMBERS.fullmatch(text) or _LONG_INTEGER.search(text):
        return False
    level = [raw.decode(text)]
    while level and all(type(item) is list and len(item) == len(level[0]) for item in level):
        level = [element for item in level for element in item]
    return list not in map(type, level)
