"""Arrays that hold nothing but numbers, such as embeddings and coordinates, read as one run of numbers.

`[[1.0,2],[3,4]]` and `[[1,2],[3,4.0]]` have the same frame, `[[,],[,]]`. So their numbers face each other
in order, and `[1.0,2,3,4]` is compared with `[1,2,3,4.0]` without opening any inner array. This can only
show that all the numbers pass. If one fails, the walk opens the arrays to find it.
"""

from collections.abc import Callable, Iterator

from msgspec import DecodeError

from json_regress_json.compare import numbers, raw
from json_regress_json.compare.batch import SLICE_BYTES, Pairs
from json_regress_json.rules.scopes import Scope

_SPACE = b" \t\r\n"
_NUMERALS = b"0123456789+-.eE"
_NOT_IN_A_RUN = b'[{"' + _SPACE
# If a number fails, the arrays are opened and the next level is tried, so depth multiplies the cost.
_MAX_AXES = 6
_LONG_BATCH = 16


def all_pass(arrays: Pairs, check_limits: Callable[[Pairs], None]) -> bool:
    """Whether the arrays are shown to be grids of numbers that all pass. False says nothing.

    `check_limits` refuses a batch whose actual values hold a number beyond a double.
    """
    # A root's syntax is not checked until it is opened.
    if arrays.parent is None:
        return False
    if arrays.size() > 4 * SLICE_BYTES:
        return len(arrays) == 1 and _long_array_passes(arrays, check_limits)
    # In a long batch the first is tried alone, since where one fails, often all do.
    if len(arrays) >= _LONG_BATCH and not _grids_pass(arrays.take([0]), check_limits):
        return False
    return _grids_pass(arrays, check_limits)


def _grids_pass(arrays: Pairs, check_limits: Callable[[Pairs], None]) -> bool:
    """The sides must be nested alike, and hold only numbers, all at one depth and under one rule."""
    if b'"' in bytes(arrays.expected[0]):
        return False
    texts = raw.encode(arrays.expected), raw.encode(arrays.actual)
    frame = texts[0].translate(None, _NUMERALS + _SPACE)
    axes = _axes(frame)
    scope = _scope_below(arrays.scope, axes) if axes else None
    if scope is None or frame != texts[1].translate(None, _NUMERALS + _SPACE):
        return False
    expected, actual = (text.translate(None, b"[]" + _SPACE) for text in texts)
    if _has_gap(expected) or _has_gap(actual):
        return False
    check_limits(arrays)
    return not numbers.failing(b"[%b]" % expected, b"[%b]" % actual, next(iter(scope.tolerances), None))


def _long_array_passes(array: Pairs, check_limits: Callable[[Pairs], None]) -> bool:
    """One large flat array is cut into runs that stay in cache. A nested one is met again in slices."""
    scope = _scope_below(array.scope, 1)
    if scope is None:
        return False
    rule = next(iter(scope.tolerances), None)
    for runs in _facing_runs(memoryview(array.expected[0])[1:-1], memoryview(array.actual[0])[1:-1]):
        if runs is None or any(mark in run for run in runs for mark in _NOT_IN_A_RUN):
            return False
        expected, actual = (b"[%b]" % run for run in runs)
        if expected == actual:
            continue
        check_limits(array.with_values([expected], [actual]))
        try:
            if numbers.failing(expected, actual, rule):
                return False
        except DecodeError:  # true, false or null
            return False
    return True


def _facing_runs(expected: memoryview, actual: memoryview) -> Iterator[tuple[bytes, bytes] | None]:
    """Cut the insides of two arrays at the same commas. Ends with None if that cannot be done."""
    while len(expected) > SLICE_BYTES and len(actual) > SLICE_BYTES:
        runs = [bytes(side[:SLICE_BYTES]) for side in (expected, actual)]
        counts = [run.count(b",") for run in runs]
        if not min(counts):
            break
        # Each side drops its last, cut number, and the side with more numbers drops its surplus too.
        expected_run, actual_run = (
            run.rsplit(b",", count - min(counts) + 1)[0] for run, count in zip(runs, counts, strict=True)
        )
        yield expected_run, actual_run
        expected, actual = expected[len(expected_run) + 1 :], actual[len(actual_run) + 1 :]
    rest = bytes(expected), bytes(actual)
    yield rest if all(rest) and rest[0].count(b",") == rest[1].count(b",") else None


def _axes(frame: bytes) -> int | None:
    """How far below each array of a batch all its numbers lie, given the batch's text without them."""
    axes = len(frame) - len(frame.lstrip(b"[")) - 1
    if axes > _MAX_AXES:
        return None
    for _ in range(axes):
        frame = frame.replace(b"],[", b",")
    return None if frame[axes + 1 : -axes - 1].strip(b",") else axes


def _scope_below(scope: Scope, axes: int) -> Scope | None:
    """The one scope of all the numbers, if no rule but a single tolerance bears on them."""
    for _ in range(axes):
        if scope.indices or scope.arrays or scope.waived:
            return None
        scope = scope.child()
        if scope.ignored or scope.matchers:
            return None
    return scope if len(scope.tolerances) < 2 else None


def _has_gap(run: bytes) -> bool:
    """An empty array leaves one. Its frame is that of an array of one number."""
    return run[:1] in b"," or run.endswith(b",") or b",," in run
