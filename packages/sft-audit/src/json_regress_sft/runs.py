"""Sets of token positions, held as runs.

Labels, padding, roles and findings all come in long runs. After one pass over the tokens to find
them, every check works on the runs, of which there are few.

    position                 0 1 2 3 4 5 6
    has a label              . . x x x . x     Runs(starts=[2, 6], ends=[5, 7])
    is padding               . . . . x x x     Runs(starts=[4], ends=[7])
    labelled & padding       . . . . x . x     Runs(starts=[4, 6], ends=[5, 7])
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Bools = NDArray[np.bool_]
NO_INTS: Ints = np.zeros(0, np.int64)
_CACHED_VALUES = 1 << 15
_FAR = np.int64(np.iinfo(np.int64).max)


def offsets_of(lengths: Ints) -> Ints:
    """Zero, then the running total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand(starts: Ints, ends: Ints) -> Ints:
    """Every position of each interval in turn."""
    offsets = offsets_of(ends - starts)
    positions: Ints = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], ends - starts)
    return positions


def changes(values: NDArray[Any]) -> Bools:
    """Which values differ from the one before. The first does."""
    changed = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=changed[1:])
    return changed


def changes_next(values: NDArray[Any]) -> Bools:
    """Which values differ from the one after. The last does, so these end the groups of equal values."""
    return changes(values[::-1])[::-1]


def flags(size: int, chosen: Ints) -> Bools:
    """An array of this size that is true at the chosen indices."""
    marked = np.zeros(size, bool)
    marked[chosen] = True
    return marked


def marked_in(table: Bools, values: Ints) -> Ints:
    """The positions of the values at which `table` is true. One past either end counts as that end."""
    marked = np.empty(len(values), bool)
    # numpy first copies all the indices to 64 bits, and a small copy stays in the cache.
    for at in range(0, len(values), _CACHED_VALUES):
        table.take(values[at : at + _CACHED_VALUES], mode="clip", out=marked[at : at + _CACHED_VALUES])
    return np.flatnonzero(marked)


def shared_length(one: Ints, other: Ints) -> int:
    """How many values both start with."""
    size = min(len(one), len(other))
    differs = one[:size] != other[:size]
    return int(differs.argmax()) if differs.any() else size


@dataclass(frozen=True)
class Runs:
    """Intervals `[start, end)` that are sorted and not empty, and do not touch."""

    starts: Ints
    ends: Ints

    @staticmethod
    def where(mask: Bools) -> "Runs":
        if not mask.any():
            return NO_RUNS
        edges = np.flatnonzero(changes(mask))[0 if mask[0] else 1 :]
        if mask[-1]:
            edges = np.append(edges, len(mask))
        return Runs(edges[::2], edges[1::2])

    @staticmethod
    def at(positions: Ints) -> "Runs":
        return Runs.cover(positions, positions + 1)

    @staticmethod
    def cover(starts: Ints, ends: Ints, times: int = 1) -> "Runs":
        """What at least `times` of these intervals cover. They may be in any order, or empty."""
        # With both sorted, that many are open from the (i + times - 1)th start to the ith end.
        starts = np.sort(starts, kind="stable")[times - 1 :]
        ends = np.sort(ends, kind="stable")[: len(starts)]
        filled = starts < ends
        starts, ends = starts[filled], ends[filled]
        apart = np.ones(len(starts) + 1, bool)
        np.greater(starts[1:], ends[:-1], out=apart[1:-1])
        return Runs(starts[apart[:-1]], ends[apart[1:]])

    def __bool__(self) -> bool:
        return len(self.starts) > 0

    def __or__(self, other: "Runs") -> "Runs":
        if not (self and other):
            return self or other
        return self._covered_with(other, times=1)

    def __and__(self, other: "Runs") -> "Runs":
        return self._covered_with(other, times=2) if self and other else NO_RUNS

    def __sub__(self, other: "Runs") -> "Runs":
        if not (self and other):
            return self
        return self & Runs(np.append(-_FAR, other.ends), np.append(other.starts, _FAR))

    @property
    def total(self) -> int:
        return int(self._passed[-1])

    def before(self, positions: Ints) -> Ints:
        """How many members lie before each position."""
        index = self._reaching(positions)
        counts: Ints = self._passed[index] + np.maximum(positions - self._next_starts[index], 0)
        return counts

    def count(self, starts: Ints, ends: Ints) -> Ints:
        return self.before(ends) - self.before(starts)

    def first_from(self, positions: Ints) -> Ints:
        """The first member at or after each position; a huge number if there is none."""
        first: Ints = np.maximum(self._next_starts[self._reaching(positions)], positions)
        return first

    def holds(self, positions: Ints) -> Bools:
        held: Bools = self.first_from(positions) == positions
        return held

    def skip(self, positions: Ints) -> Ints:
        """Move each position that is in a run to that run's end."""
        index = self._reaching(positions)
        return np.where(self._next_starts[index] <= positions, np.append(self.ends, 0)[index], positions)

    def skip_back(self, ends: Ints) -> Ints:
        """Move each end that follows a member back to the start of that member's run."""
        return np.minimum(self._next_starts[self._reaching(ends - 1)], ends)

    def split(self, cuts: Ints) -> tuple[Ints, Ints]:
        """The starts and ends after cutting the runs at these sorted positions."""
        cuts = cuts[changes(cuts) & self.holds(cuts) & self.holds(cuts - 1)]
        return np.sort(np.append(self.starts, cuts)), np.sort(np.append(self.ends, cuts))

    def _covered_with(self, other: "Runs", times: int) -> "Runs":
        return Runs.cover(np.append(self.starts, other.starts), np.append(self.ends, other.ends), times)

    def _reaching(self, positions: Ints) -> Ints:
        """The index of the first run that ends after each position."""
        return self.ends.searchsorted(positions, "right")

    @cached_property
    def _passed(self) -> Ints:
        return offsets_of(self.ends - self.starts)

    @cached_property
    def _next_starts(self) -> Ints:
        return np.append(self.starts, _FAR)


NO_RUNS = Runs(NO_INTS, NO_INTS)
