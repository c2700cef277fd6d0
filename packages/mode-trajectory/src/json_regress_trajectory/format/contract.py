"""What makes a list of steps a trajectory. No tolerance applies here."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from json_regress.plugin import Failure, Source
from json_regress_tensor.api import Array, Task, Tolerances
from json_regress_trajectory.format.steps import Steps
from json_regress_trajectory.format.trees import group_by_layout, measure_tensors, tensor_paths


class InvalidTrajectory(Exception):
    """A row that is malformed, or that cannot follow the one before it."""

    def __init__(
        self,
        row: int,
        cause: str,
        line: int = 0,
        code: Literal["invalid_trajectory", "invalid_input"] = "invalid_trajectory",
    ) -> None:
        self.row = row
        self.cause = cause
        self.line = line
        self.code = code

    def failure(self, source: Source) -> Failure:
        place = f"row {self.row}"
        location = {"path": f"/{self.row}", "row": self.row}
        if self.line:
            place += f" (line {self.line})"
            location["line"] = self.line
        return source.failure(self.code, f"{place}: {self.cause}", **location)


def check_contract(steps: Steps) -> None:
    """Raise `InvalidTrajectory` for the first row that breaks a rule."""
    if not len(steps):
        return
    first_rows = [(int(rows.argmax()), cause) for rows, cause in _faults(steps) if rows.any()]
    if first_rows:
        row, cause = min(first_rows, key=lambda found: found[0])
        place = f"step {steps.columns['step'][row]} of episode {steps.episode_id(row)!r}"
        raise InvalidTrajectory(row, f"{place} {cause}", int(steps.lines[row]))


def _faults(steps: Steps) -> Iterator[tuple[Array, str]]:
    """For each rule, the rows that break it."""
    episode, step = steps.columns["episode_id"], steps.columns["step"]
    after_end = np.r_[True, (steps.columns["terminated"] | steps.columns["truncated"])[:-1]]
    is_first = np.r_[True, episode[1:] != episode[:-1]]
    rows = np.arange(len(steps))
    yield is_first & ~after_end, "starts before the last episode was terminated or truncated"
    yield ~is_first & after_end, "follows the end of its episode; a new episode needs a new id"
    # Episodes are numbered as they first appear, so a new one has the next number.
    yield is_first & (episode != np.cumsum(is_first) - 1), "uses the id of an earlier episode"
    yield is_first & (step != 0), "starts an episode, which only step 0 may do"
    episode_start = np.maximum.accumulate(np.where(is_first, rows, 0))
    yield step != rows - episode_start, "is not one more than the step before it"
    yield _jumps(steps, ~is_first), "has an observation that is not exactly the next_observation before it"


def _jumps(steps: Steps, continues: Array) -> Array:
    """Which rows continue an episode from another state than the one that it had reached."""
    observation, before = steps.columns["observation"], np.roll(steps.columns["next_observation"], 1)
    # Where the two had the same text, they were read as one value and need no check.
    rows = np.flatnonzero(continues & (observation != before))
    jumps = np.zeros(len(steps), bool)
    trees = steps.trees
    exactly = Task(Tolerances(), equal_nan=True)
    for group, layout, other in group_by_layout(trees, observation[rows], trees, before[rows]):
        alike = rows[group]
        if layout != other:
            jumps[alike] = True
            continue
        for leaf, _ in enumerate(tensor_paths(layout, "")):
            now, then = trees.tensors(observation[alike], leaf), trees.tensors(before[alike], leaf)
            measures = measure_tensors(trees.column, now, trees.column, then, exactly)
            jumps[alike] |= measures.mismatched > 0
    return jumps
