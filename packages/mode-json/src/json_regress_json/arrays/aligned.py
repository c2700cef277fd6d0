"""Pairing ordered elements so that an insertion or a removal does not shift the rest.

Arrays that match by index are always paired by index, and any other pairing leaves a finding. So how
good the alignment is affects only how many findings there are, never the verdict.
"""

import functools
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from itertools import islice, zip_longest

from msgspec import Raw

from json_regress_json.arrays.fingerprints import Fingerprint, Fingerprinter
from json_regress_json.compare.children import Pairing
from json_regress_json.compare.context import Context
from json_regress_json.rules.scopes import Scope

Anchors = list[tuple[int, int]]

# Past this many comparisons, beyond a few for each element, only unique elements are aligned.
_MAX_STEPS = 1_000_000
_MAX_WEIGHED = 64


def align(expected: list[Raw], actual: list[Raw], scope: Scope, context: Context) -> Pairing:
    by_index = list(zip_longest(range(len(expected)), range(len(actual))))
    if scope.ignored_indices:
        return by_index  # moving a gap onto an ignored index would hide it
    printer = Fingerprinter(scope.child(), expected, context)
    old = functools.cache(lambda i: printer.take(expected[i], is_actual=False))
    new = functools.cache(lambda j: printer.take(actual[j], is_actual=True))

    def alike(i: int, j: int) -> bool:
        if expected[i] == actual[j] or (i == j and scope.singles_out(i)):
            return True
        return old(i).fits(new(j))

    anchors = _longest_common(len(expected), len(actual), alike)
    if anchors is None:
        anchors = _unique_in_order(list(map(old, range(len(expected)))), list(map(new, range(len(actual)))))
    pairing = _fill_gaps(anchors, expected, actual)
    edits = len(pairing) - len(anchors)
    if len(expected) == len(actual):
        changed = (i for i in range(len(expected)) if not alike(i, i))
        if len(list(islice(changed, edits))) < edits:
            return by_index
    return pairing


def _longest_common(n: int, m: int, alike: Callable[[int, int], bool]) -> Anchors | None:
    """Myers' algorithm: for each number of gaps, the furthest `i` reached on each diagonal `i - j`."""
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


def _unique_in_order(old: list[Fingerprint], new: list[Fingerprint]) -> Anchors:
    """The longest run, in order on both sides, of shapes that occur once on each."""
    counts = Counter(each.shape for each in old), Counter(each.shape for each in new)
    places = {
        each.shape: j for j, each in enumerate(new) if counts[0][each.shape] == counts[1][each.shape] == 1
    }
    ends: list[int] = []
    links: dict[int, tuple[int, int]] = {}
    for i, each in enumerate(old):
        if (j := places.get(each.shape)) is not None:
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
            old, new = range(start, i), range(actual_start, j)
            front = _facing_from_front(expected[start:i], actual[actual_start:j])
            back = min(len(old), len(new)) - front
            pairing += zip_longest(old[: len(old) - back], new[: len(new) - back])
            pairing += zip(old[len(old) - back :], new[len(new) - back :], strict=True)
        pairing.append((i, j))
        start, actual_start = i + 1, j + 1
    return pairing[:-1]


def _facing_from_front(old: list[Raw], new: list[Raw]) -> int:
    """Where the surplus lies in an uneven gap: at the point that leaves the most text in common."""
    shared = min(len(old), len(new))
    if len(old) == len(new) or shared > _MAX_WEIGHED:
        return shared
    front = list(map(_likeness, old, new))
    back = list(map(_likeness, old[len(old) - shared :], new[len(new) - shared :]))
    return max(range(shared, -1, -1), key=lambda count: sum(front[:count]) + sum(back[count:]))


def _likeness(old: Raw, new: Raw) -> int:
    parts = (set(bytes(value).translate(None, b"[]{} ").split(b",")) for value in (old, new))
    return len(set.intersection(*parts))
