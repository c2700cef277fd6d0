"""Which row of one side meets which of the other."""

from typing import NamedTuple

import numpy as np

from json_regress_tensor.api import Array
from json_regress_trajectory.steps import Steps

ABSENT = -1


class Slots(NamedTuple):
    """Pairs of rows, in the order of the report. A row that one side lacks is `ABSENT` there."""

    expected: Array
    actual: Array


def align(expected: Steps, actual: Steps, by_episode: bool) -> Slots:
    if not by_episode:
        return _side_by_side([range(len(expected))], [range(len(actual))])
    ours, theirs = expected.episode_bounds(), actual.episode_bounds()
    episodes = ours | theirs
    return _side_by_side(
        *([bounds.get(episode, range(0)) for episode in episodes] for bounds in (ours, theirs))
    )


def _side_by_side(expected: list[range], actual: list[range]) -> Slots:
    """Lay each stretch of rows beside its partner, from their first rows on."""
    starts = np.array([[rows.start for rows in side] for side in (expected, actual)], np.int64)
    lengths = np.array([[len(rows) for rows in side] for side in (expected, actual)], np.int64)
    longer = lengths.max(axis=0)
    stretch = np.repeat(np.arange(len(longer)), longer)
    offset = np.arange(len(stretch)) - (np.cumsum(longer) - longer)[stretch]
    return Slots(*np.where(offset < lengths[:, stretch], starts[:, stretch] + offset, ABSENT))
