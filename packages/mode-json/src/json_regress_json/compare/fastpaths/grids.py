"""Arrays that hold nothing but numbers, such as embeddings and coordinates, read as one run of numbers.

`[[1.0,2],[3,4]]` and `[[1,2],[3,4.0]]` have the same frame, `[[,],[,]]`. So their numbers face each other
in order, and `[1.0,2,3,4]` is compared with `[1,2,3,4.0]` without opening any inner array. This can only
show that all the numbers pass. If one fails, the walk opens the arrays to find it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from msgspec import DecodeError

from json_regress.executor import all_hold
from json_regress_json.compare import numbers, raw
from json_regress_json.compare.batch import SLICE_BYTES, Pairs
from json_regress_json.rules.scopes import Scope

_SPACE = b" \t\r\n"
_NUMERALS = b"0123456789+-.eE"
# If a number fails, the arrays are opened and the next level is tried, so depth multiplies the cost.
_MAX_AXES = 6
_LONG_BATCH = 16
# Less than this does not pay for another process.
_SHARE_BYTES = 8 << 20


def all_pass(arrays: Pairs, check_limits: Callable[[Pairs], None], cores: int) -> bool:
    """Whether the arrays are shown to be grids of numbers that all pass. False says nothing.

    `check_limits` refuses a batch whose actual values hold a number beyond a double.
    """
    if arrays.size() > 4 * SLICE_BYTES:
        return len(arrays) == 1 and _long_array_passes(arrays, check_limits, cores)
    # In a long batch the first is tried alone, since where one fails, often all do.
    if len(arrays) >= _LONG_BATCH and not _grids_pass(arrays.take([0]), check_limits):
        return False
    return _grids_pass(arrays, check_limits)


def _grids_pass(arrays: Pairs, check_limits: Callable[[Pairs], None]) -> bool:
    """The sides must be nested alike, and hold only numbers, all at one depth and under one rule."""
    if b'"' in bytes(arrays.expected[0]):
        return False
    texts = raw.encode(arrays.expected), raw.encode(arrays.actual)
    frame = _frame(texts[0])
    axes = _axes(frame)
    scope = _scope_below(arrays.scope, axes) if axes else None
    if scope is None or frame != _frame(texts[1]):
        return False
    return _numbers_pass(*texts, scope, partial(check_limits, arrays))


def _numbers_pass(expected: bytes, actual: bytes, scope: Scope, check_limits: Callable[[], None]) -> bool:
    """For texts with the same frame."""
    texts = [b"[%b]" % _without_brackets(text) for text in (expected, actual)]
    try:
        doubles = numbers.decode_doubles(texts[0]), numbers.decode_doubles(texts[1])
    except DecodeError:  # an empty array has left a gap, or a value is no number or is too large
        return False
    # A number that is too small for a double is read as zero.
    if not all(doubles[1]):
        check_limits()
    rule = next(iter(scope.tolerances), None)
    return len(doubles[0]) == len(doubles[1]) and not numbers.failing(texts[0], texts[1], rule, doubles)


def _without_brackets(text: bytes) -> bytes:
    """Searching for a byte is many times quicker than deleting it."""
    return text.translate(None, b"[]" + _SPACE) if any(mark in text for mark in b"[]" + _SPACE) else text


def _long_array_passes(array: Pairs, check_limits: Callable[[Pairs], None], cores: int) -> bool:
    """One large array is cut into runs that stay in cache, and the cores take the runs in turn."""
    scope = _scope_below(array.scope, 1)
    if scope is None:
        return False
    # A run does not tell how deep its numbers lie, so the rules must be the same at any depth. Inside another
    # array only a flat one is tried, or a number that fails would be searched for again at each level.
    is_outermost = array.parent is None or array.are_members
    may_nest = is_outermost and _scope_below(scope, 1) is scope
    insides = memoryview(array.expected[0])[1:-1], memoryview(array.actual[0])[1:-1]

    def run_passes(runs: tuple[bytes, bytes] | None) -> bool:
        if runs is None or any(b'"' in run or b"{" in run for run in runs):
            return False
        expected, actual = runs
        is_nested = any(b"[" in run or b"]" in run for run in runs)
        if expected == actual:
            return may_nest or not is_nested
        if is_nested and not (may_nest and _frame(expected) == _frame(actual)):
            return False
        # Its frame is that of expected, which is not nested too deep.
        flat = array.with_values([expected], [_without_brackets(actual)])
        return _numbers_pass(expected, flat.actual[0], scope, partial(check_limits, flat))

    def share_passes(first: int, step: int) -> bool:
        return all(map(run_passes, islice(_facing_runs(*insides), first, None, step)))

    # Most arrays are not of numbers, which their start shows at no cost.
    if any(b'"' in bytes(inside[:SLICE_BYTES]) for inside in insides):
        return False
    shares = min(cores, 1 + array.size() // _SHARE_BYTES)
    return all_hold([partial(share_passes, first, shares) for first in range(shares)])


def _frame(text: bytes) -> bytes:
    return text.translate(None, _NUMERALS + _SPACE)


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
