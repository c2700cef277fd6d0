"""Arrays that hold nothing but numbers, such as embeddings and coordinates, read as one run of numbers.

Where both sides have the same brackets and commas, the numbers face each other in order, and no inner
array has to be opened to learn that they all pass.
"""

from typing import NamedTuple

from json_regress_json.compare import raw
from json_regress_json.compare.batch import SLICE_BYTES, Pairs
from json_regress_json.rules import ToleranceRule
from json_regress_json.rules.scopes import Scope

_SPACE = b" \t\r\n"
_NUMERALS = b"0123456789+-.eE"
# If a number fails, the arrays are opened and the next level is tried, so depth multiplies the cost.
_MAX_AXES = 6


class Grid(NamedTuple):
    expected: bytes
    actual: bytes
    """Each a flat JSON array, of the same length."""
    tolerance: ToleranceRule | None


def flattened(arrays: Pairs) -> Grid | None:
    """None unless the sides are nested alike, and hold only numbers, all at one depth and under one rule."""
    # A root's syntax is not checked until it is opened. A large array is met again in slices.
    if arrays.parent is None or arrays.size() > 4 * SLICE_BYTES:
        return None
    if b'"' in bytes(arrays.expected[0]):
        return None
    old, new = raw.encode(arrays.expected), raw.encode(arrays.actual)
    frame = old.translate(None, _NUMERALS + _SPACE)
    axes = _axes(frame)
    scope = _scope_below(arrays.scope, axes) if axes else None
    if scope is None or frame != new.translate(None, _NUMERALS + _SPACE):
        return None
    old, new = (side.translate(None, b"[]" + _SPACE) for side in (old, new))
    if _has_gap(old) or _has_gap(new):
        return None
    return Grid(b"[%b]" % old, b"[%b]" % new, scope.tolerances[0] if scope.tolerances else None)


def _axes(frame: bytes) -> int | None:
    """How far below each array of a batch all its numbers lie, given the batch's text without them."""
    axes = len(frame) - len(frame.lstrip(b"[")) - 1
    if axes > _MAX_AXES:
        return None
    for _ in range(axes):
        frame = frame.replace(b"],[", b",")
    return None if frame[axes + 1 : -axes - 1].strip(b",") else axes


def _scope_below(scope: Scope, axes: int) -> Scope | None:
    for _ in range(axes):
        if scope.indices or scope.arrays or scope.waived:
            return None
        scope = scope.child()
        if scope.ignored or scope.matchers:
            return None
    return scope if len(scope.tolerances) < 2 else None


def _has_gap(numbers: bytes) -> bool:
    """An empty array leaves one. Its frame is that of an array of one number."""
    return numbers[:1] in b"," or numbers.endswith(b",") or b",," in numbers
