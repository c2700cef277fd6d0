"""Pairing ordered elements so that an insertion or a removal does not shift the rest.

For expected `[a, b, c, d]` and actual `[a, c, x, d]`, the longest common run `a, c, d` gives the anchors.
Between them, `b` faces nothing and is missing, and `x` faces nothing and is unexpected. Had `x` stood
between `a` and `c`, it would have faced `b`, and the walk would compare the two.

Arrays that match by index are always paired by index, and any other pairing leaves a finding. So how
good the alignment is affects only how many findings there are, never the verdict.
"""

import functools
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from itertools import islice, zip_longest

from msgspec import Raw

from json_regress_json.arrays.fingerprints import Fingerprinter
from json_regress_json.compare.children import Pairing
from json_regress_json.compare.context import Context
from json_regress_json.rules.scopes import Scope

Anchors = list[tuple[int, int]]

# Past this many comparisons, beyond a few for each element, only unique elements are aligned.
_MAX_STEPS = 1_000_000
_MAX_WEIGHED = 64


def align(expected: list[Raw], actual: list[Raw], scope: Scope, context: Context) -> Pairing:
    """Every element of both arrays, in order, each with its partner or with None."""
    by_index = list(zip_longest(range(len(expected)), range(len(actual))))
    if scope.ignored_indices:
        return by_index  # moving a gap onto an ignored index would hide it
    fingerprinter = Fingerprinter(scope.child(), expected, context)
    expected_fingerprint = functools.cache(lambda i: fingerprinter.of_expected(expected[i]))
    actual_fingerprint = functools.cache(lambda j: fingerprinter.of_actual(actual[j]))

    def alike(i: int, j: int) -> bool:
        if expected[i] == actual[j] or (i == j and scope.singles_out(i)):
            return True
        return expected_fingerprint(i).fits(actual_fingerprint(j))

    anchors = _longest_common(len(expected), len(actual), alike)
    if anchors is None:
        expected_shapes = [expected_fingerprint(i).shape for i in range(len(expected))]
        anchors = _unique_in_order(expected_shapes, [actual_fingerprint(j).shape for j in range(len(actual))])
    pairing = _fill_gaps(anchors, expected, actual)
    edits = len(pairing) - len(anchors)
    if len(expected) == len(actual):
        # Comparing by index is preferred where it leaves fewer elements changed than the alignment does.
        changed = (i for i in range(len(expected)) if not alike(i, i))
        if len(list(islice(changed, edits))) < edits:
            return by_index
    return pairing


def _longest_common(n: int, m: int, alike: Callable[[int, int], bool]) -> Anchors | None:
    """Myers' algorithm: for each number of gaps, the furthest `i` reached on each diagonal `i - j`.

    Each round maps a diagonal to (the start of its run of alike elements, its end, the diagonal before).
    Returns None past the limit on steps.
    """
    steps_left = _MAX_STEPS + 4 * (n + m)
    rounds: list[dict[int, tuple[int, int, int]]] = []
    previous = {1: (0, 0, 0)}
    while steps_left > 0:
        gaps = len(rounds)
        reached: dict[int, tuple[int, int, int]] = {}
        rounds.append(reached)
        for diagonal in range(-gaps, gaps + 1, 2):
            above, below = previous.get(diagonal + 1), previous.get(diagonal - 1)
            if above and (not below or below[1] < above[1]):
                start, origin = above[1], diagonal + 1
            else:
                assert below
                start, origin = below[1] + 1, diagonal - 1
            i = start
            while i < n and i - diagonal < m and alike(i, i - diagonal):
                i += 1
            steps_left -= 1 + i - start
            reached[diagonal] = start, i, origin
            if i >= n and i - diagonal >= m:
                return _trace_back(rounds, diagonal)
        previous = reached
    return None


def _trace_back(rounds: list[dict[int, tuple[int, int, int]]], diagonal: int) -> Anchors:
    anchors: Anchors = []
    for reached in reversed(rounds):
        start, end, origin = reached[diagonal]
        anchors += [(i, i - diagonal) for i in reversed(range(start, end))]
        diagonal = origin
    return anchors[::-1]


def _unique_in_order(expected: list[bytes], actual: list[bytes]) -> Anchors:
    """The longest run, in order on both sides, of shapes that occur once on each, by patience sorting."""
    expected_counts, actual_counts = Counter(expected), Counter(actual)
    places = {
        shape: j for j, shape in enumerate(actual) if expected_counts[shape] == actual_counts[shape] == 1
    }
    ends: list[int] = []  # for each length, the lowest j at which a run of that length ends
    links: dict[int, tuple[int, int]] = {}  # for each j, its i and the j before it in its run
    for i, shape in enumerate(expected):
        if (j := places.get(shape)) is not None:
            length = bisect_left(ends, j)
            links[j] = i, ends[length - 1] if length else -1
            ends[length : length + 1] = [j]
    anchors = []
    j = ends[-1] if ends else -1
    while j >= 0:
        anchors.append((links[j][0], j))
        j = links[j][1]
    return anchors[::-1]


def _fill_gaps(anchors: Anchors, expected: list[Raw], actual: list[Raw]) -> Pairing:
    """Between anchors, elements that face each other were changed, and the surplus was added or removed."""
    pairing: list[tuple[int | None, int | None]] = []
    start = actual_start = 0
    for i, j in [*anchors, (len(expected), len(actual))]:
        if i > start or j > actual_start:
            gap, actual_gap = range(start, i), range(actual_start, j)
            # The last `back` elements face each other, and the surplus comes just before them.
            front = _facing_from_front(expected[start:i], actual[actual_start:j])
            back = min(len(gap), len(actual_gap)) - front
            pairing += zip_longest(gap[: len(gap) - back], actual_gap[: len(actual_gap) - back])
            pairing += zip(gap[len(gap) - back :], actual_gap[len(actual_gap) - back :], strict=True)
        pairing.append((i, j))
        start, actual_start = i + 1, j + 1
    return pairing[:-1]


def _facing_from_front(expected: list[Raw], actual: list[Raw]) -> int:
    """Where the surplus lies in an uneven gap: at the point that leaves the most text in common."""
    shared = min(len(expected), len(actual))
    if len(expected) == len(actual) or shared > _MAX_WEIGHED:
        return shared
    front = list(map(_likeness, expected, actual))
    back = list(map(_likeness, expected[len(expected) - shared :], actual[len(actual) - shared :]))
    return max(range(shared, -1, -1), key=lambda count: sum(front[:count]) + sum(back[count:]))


def _likeness(expected: Raw, actual: Raw) -> int:
    parts = (set(bytes(value).translate(None, b"[]{} ").split(b",")) for value in (expected, actual))
    return len(set.intersection(*parts))
