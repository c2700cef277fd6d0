"""Reward and error by step, gathered for just the episodes that a page has room for."""

import itertools
from collections.abc import Iterator

import numpy as np

from json_regress.blocks import MAX_ROWS
from json_regress_tensor.api import Array
from json_regress_tensor.kernel.elementwise import as_doubles
from json_regress_trajectory.compare.differences import ABSENT, Comparison
from json_regress_trajectory.compare.tally import Divergences
from json_regress_trajectory.format.steps import Steps

NOT_MEASURED = -1.0


class Episode:
    """Each curve is a list of pieces, one from each window."""

    def __init__(self) -> None:
        self.rewards: dict[str, list[Array]] = {"expected": [], "actual": []}
        self.errors: dict[str, list[tuple[Array, Array]]] = {}
        """By field path: some steps of the expected side, and the largest error at each."""

    def rewards_by_step(self) -> dict[str, Array]:
        return {side: np.concatenate([np.empty(0), *pieces]) for side, pieces in self.rewards.items()}

    def errors_by_step(self) -> dict[str, Array]:
        """NaN stands where a NaN or an infinity differs."""
        found = {}
        for path, pieces in self.errors.items():
            found[path] = np.full(sum(map(len, self.rewards["expected"])), NOT_MEASURED)
            for steps, errors in pieces:
                found[path][steps] = errors
        return found


class Curves:
    """A page has the first episodes that diverge, and fills up with the first of the others.

    Any other episode is dropped once it has ended on both sides, since it can then no longer diverge.
    """

    def __init__(self) -> None:
        self.divergences = Divergences(MAX_ROWS)
        self.episodes: dict[str, Episode] = {}
        self.limits: dict[str, float] = {}
        """The `absolute` of each field path."""
        self.ignores_reward = False
        self._early: set[str] = set()
        """The first episodes of the expected side, which fill the page if too few diverge."""
        self._ended: dict[str, int] = {}
        """For the episodes in doubt, on how many sides each has ended."""

    def add(self, comparison: Comparison) -> None:
        self.divergences.add(comparison)
        self.ignores_reward = "reward" in comparison.ignored
        self.limits |= {measured.path: measured.tolerances.absolute for measured in comparison.measured}
        sides = {"expected": comparison.expected, "actual": comparison.actual}
        spans = {
            side: dict(_spans(steps, rows))
            for (side, steps), rows in zip(sides.items(), comparison.slots, strict=True)
        }
        self._early.update(
            comparison.expected.episode_ids[: max(MAX_ROWS - comparison.expected.first_episode, 0)]
        )
        for side, steps in sides.items():
            ends = steps.ends()
            for episode, rows in spans[side].items():
                self._ended[episode] = self._ended.get(episode, 0) + int(ends[rows.stop - 1])
        for episode in spans["expected"] | spans["actual"]:
            if self._may_be_shown(episode):
                self.episodes.setdefault(episode, Episode())
            else:
                self.episodes.pop(episode, None)
                del self._ended[episode]
        for side, steps in sides.items():
            for episode in spans[side].keys() & self.episodes.keys():
                self.episodes[episode].rewards[side].append(
                    steps.columns["reward"][spans[side][episode]].copy()
                )
        self._add_errors(
            comparison, {name: rows for name, rows in spans["expected"].items() if name in self.episodes}
        )

    def _may_be_shown(self, episode: str) -> bool:
        if episode in self.divergences.first:
            return True
        return len(self.divergences.first) < MAX_ROWS and (episode in self._early or self._ended[episode] < 2)

    def _add_errors(self, comparison: Comparison, spans: dict[str, slice]) -> None:
        bounds = np.array([(rows.start, rows.stop) for rows in spans.values()], np.int64)
        for measured in comparison.measured:
            rows = comparison.slots.expected[measured.slots]
            steps = comparison.expected.columns["step"][rows]
            errors = np.where(measured.broken, np.nan, as_doubles(measured.max_error))
            for episode, (start, stop) in zip(spans, rows.searchsorted(bounds).tolist(), strict=True):
                if start < stop:
                    piece = steps[start:stop].copy(), errors[start:stop].copy()
                    self.episodes[episode].errors.setdefault(measured.path, []).append(piece)


def _spans(steps: Steps, rows_of_slots: Array) -> Iterator[tuple[str, slice]]:
    """The rows that each episode has in a window. On each side, a window's rows are consecutive."""
    rows = rows_of_slots[rows_of_slots != ABSENT]
    if len(rows):
        start, stop = int(rows.min()), int(rows.max()) + 1
        starts = start + 1 + np.flatnonzero(steps.columns["step"][start + 1 : stop] == 0)
        for first, end in itertools.pairwise([start, *starts.tolist(), stop]):
            yield steps.episode_id(first), slice(first, end)
