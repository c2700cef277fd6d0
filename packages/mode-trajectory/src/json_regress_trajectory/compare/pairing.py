"""Pairing the rows of two trajectories while they are read, so that only a few batches are held.

Each row has a key: its number, or its episode's number and its step. Rows with equal keys pair. A *slot* is
one such pair, or a row with no partner, and a report lists slots in the order of their keys.
If episode `a` ends a step early in ACTUAL, pairing by episode gives:

    expected batches   | a0  a1  a2      b0 | b1 |
    actual batches     | a0  a1 | ABSENT b0   b1 |
    windows            | a0  a1 | a2     b0 | b1 |

A *window* ends where either side's batch does, so its slots need only one batch of each side.

That takes the two sides to have the same episodes in the same order, as far as both go. If they turn out not
to, the work starts again: by row under `auto`, and under `episode` with each side as a single batch.
"""

import math
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from json_regress.plugin import Executor, Failure, Source
from json_regress_tensor.api import Array, Names
from json_regress_tensor.model.numbering import Numbering
from json_regress_trajectory.compare.differences import ABSENT, Comparison, Slots, episodes_differ
from json_regress_trajectory.format.reading import Trajectory, open_trajectories, read_to_end
from json_regress_trajectory.format.steps import Steps
from json_regress_trajectory.rules import TrajectoryRules

_STEP_BITS = 32


class Collector(Protocol):
    def add(self, comparison: Comparison) -> None:
        """Keep what is needed of one window. They come in order."""


SomeCollector = TypeVar("SomeCollector", bound=Collector)


class Compared(NamedTuple, Generic[SomeCollector]):
    collector: SomeCollector
    expected: Trajectory
    actual: Trajectory
    by_episode: bool
    """Whether rows were paired by episode, and under `auto` whether that paired any in another way."""


class _Window(NamedTuple):
    expected: Steps
    actual: Steps
    slots: Slots


def compare_windows(
    sources: tuple[Source, Source],
    rules: TrajectoryRules,
    executor: Executor,
    new_collector: Callable[[], SomeCollector],
) -> Compared[SomeCollector]:
    """Compare two trajectories, and give each window to a collector. A bad input raises `Failure`."""
    expected, actual = open_trajectories(sources, rules, executor)
    names = Names(rules)
    # `auto` must not change the verdict. By row, an episode of another length shows in one of these fields.
    is_shift_hidden = names.ignores("step") and names.ignores("episode_id")
    if rules.align == "episode" or (rules.align == "auto" and not is_shift_hidden):
        collector = new_collector()
        first_unpaired = math.inf
        for window in _windows(expected, actual, _episode_keys):
            if _pairs_other_episodes(window):
                break
            collector.add(Comparison(*window, names, rules.equal_nan))
            first_unpaired = min(first_unpaired, _first_unpaired_episode(window))
        else:
            is_shifted = first_unpaired < min(len(expected.episodes), len(actual.episodes))
            return Compared(collector, expected, actual, rules.align == "episode" or is_shifted)
    collector, by_episode = new_collector(), rules.align == "episode"
    for window in [_whole(expected, actual)] if by_episode else _windows(expected, actual, _row_keys):
        collector.add(Comparison(*window, names, rules.equal_nan))
    return Compared(collector, expected, actual, by_episode)


def _row_keys(steps: Steps) -> Array:
    return steps.first_row + np.arange(len(steps))


def _episode_keys(steps: Steps) -> Array:
    return _keys(steps.first_episode + steps.columns["episode_id"], steps)


def _keys(episodes: Array, steps: Steps) -> Array:
    keys: Array = (episodes << _STEP_BITS) + steps.columns["step"].astype(np.int64)
    return keys


class _Cursor:
    """One side's current batch, and the keys of its rows that are not yet paired."""

    steps: Steps

    def __init__(self, trajectory: Trajectory, keys_of: Callable[[Steps], Array]) -> None:
        self.batches, self._keys_of = trajectory.batches(), keys_of
        self.keys = np.empty(0, np.int64)

    def fill(self) -> None:
        """Go on to the next batch if this one is used up. At the end of the trajectory, no keys are left."""
        if not len(self.keys) and (steps := next(self.batches, None)) is not None:
            self.steps, self.keys = steps, self._keys_of(steps)

    def take(self, last_key: int) -> tuple[Array, int]:
        """The keys up to this one, and the row of the first of them."""
        row = len(self.steps) - len(self.keys)
        taken, self.keys = np.split(self.keys, [self.keys.searchsorted(last_key, "right")])
        return taken, row


def _windows(
    expected: Trajectory, actual: Trajectory, keys_of: Callable[[Steps], Array]
) -> Iterator[_Window]:
    """One or more windows, since the rules are checked against even an empty one."""
    sides = _Cursor(expected, keys_of), _Cursor(actual, keys_of)
    is_first = True
    while True:
        sides[0].fill()
        try:
            sides[1].fill()
        except Failure:
            # Which fault is reported must not depend on where the batches end.
            read_to_end(sides[0].batches)
            raise
        last_keys = [int(side.keys[-1]) for side in sides if len(side.keys)]
        if not last_keys and not is_first:
            return
        is_first = False
        last_key = min(last_keys, default=0)
        yield _Window(sides[0].steps, sides[1].steps, _slots(*(side.take(last_key) for side in sides)))


def _whole(expected: Trajectory, actual: Trajectory) -> _Window:
    """For episodes in any order. Those that only ACTUAL has get the highest numbers, and so come last."""
    sides = [Steps.join(list(side.batches())) for side in (expected, actual)]
    numbers = Numbering()
    keys = (_keys(numbers.of(steps.episode_ids)[steps.columns["episode_id"]], steps) for steps in sides)
    return _Window(sides[0], sides[1], _slots(*((each, 0) for each in keys)))


def _slots(*sides: tuple[Array, int]) -> Slots:
    """From the keys of some consecutive rows of each side, and the first of those rows."""
    both = np.sort(np.concatenate([keys for keys, _ in sides]), kind="stable")
    distinct = both[np.diff(both, prepend=-1) != 0]
    rows = np.full((2, len(distinct)), ABSENT)
    for side, (keys, first_row) in enumerate(sides):
        rows[side, distinct.searchsorted(keys)] = first_row + np.arange(len(keys))
    return Slots(*rows)


def _pairs_other_episodes(window: _Window) -> bool:
    expected, actual, slots = window
    paired = slots.paired()
    return bool(episodes_differ(expected, slots.expected[paired], actual, slots.actual[paired]).any())


def _first_unpaired_episode(window: _Window) -> float:
    """The number of the first episode that has a row with no partner, or else infinity."""
    expected, actual, slots = window
    found: list[float] = []
    for steps, rows, partners in (
        (expected, slots.expected, slots.actual),
        (actual, slots.actual, slots.expected),
    ):
        found += (steps.first_episode + steps.columns["episode_id"][rows[partners == ABSENT][:1]]).tolist()
    return min(found, default=math.inf)
