"""What makes a list of steps a trajectory. No tolerance applies here."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from json_regress.plugin import Failure, Source
from json_regress_tensor.api import Array, Task, Tolerances
from json_regress_trajectory.format.steps import Steps
from json_regress_trajectory.format.trees import Trees, group_by_layout, measure_tensors, tensor_paths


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


def check_contract(steps: Steps, before: Steps | None, episodes: Array) -> None:
    """Raise `InvalidTrajectory` for the first row of a batch that breaks a rule.

    Args:
        steps: The batch, which has a row at least.
        before: The batch before it, which is valid.
        episodes: For each row, the number of its episode's id. Ids are numbered as they first appear.
    """
    first_rows = [
        (int(rows.argmax()), cause) for rows, cause in _faults(steps, before, episodes) if rows.any()
    ]
    if first_rows:
        row, cause = min(first_rows, key=lambda found: found[0])
        place = f"step {steps.columns['step'][row]} of episode {steps.episode_id(row)!r}"
        raise InvalidTrajectory(steps.first_row + row, f"{place} {cause}", int(steps.lines[row]))


def _faults(steps: Steps, before: Steps | None, episodes: Array) -> Iterator[tuple[Array, str]]:
    """For each rule, the rows that break it."""
    last_episode, last_step, has_ended = -1, -1, True
    if before is not None:
        last_episode = before.first_episode + len(before.episode_ids) - 1
        last_step, has_ended = int(before.columns["step"][-1]), before.ends()[-1]
    step = steps.columns["step"]
    # Small numbers come as bytes, in which the step after 255 would be 0. This widens them.
    step_before = np.concatenate(([last_step], step[:-1]))
    episode_before = np.concatenate(([last_episode], episodes[:-1]))
    after_end = np.append(has_ended, steps.ends()[:-1])
    is_first = episodes != episode_before
    yield is_first & ~after_end, "starts before the last episode was terminated or truncated"
    yield ~is_first & after_end, "follows the end of its episode; a new episode needs a new id"
    yield episodes < episode_before, "uses the id of an earlier episode"
    yield is_first & (step != 0), "starts an episode, which only step 0 may do"
    yield ~is_first & (step != step_before + 1), "is not one more than the step before it"
    cause = "has an observation that is not exactly the next_observation before it"
    yield _discontinuities(steps, before, ~is_first), cause


def _discontinuities(steps: Steps, before: Steps | None, continues: Array) -> Array:
    """Which rows continue an episode from another state than the one that it had reached."""
    observation, reached = steps.columns["observation"], steps.columns["next_observation"]
    jumps = np.zeros(len(steps), bool)
    # Where the two had the same text, they were read as one value and need no check.
    rows = 1 + np.flatnonzero(continues[1:] & (observation[1:] != reached[:-1]))
    jumps[rows] = _differ(steps.trees, observation[rows], steps.trees, reached[rows - 1])
    if before is not None and continues[0]:
        jumps[:1] = _differ(
            steps.trees, observation[:1], before.trees, before.columns["next_observation"][-1:]
        )
    return jumps


def _differ(trees: Trees, values: Array, other_trees: Trees, others: Array) -> Array:
    """Which pairs of values are not exactly equal."""
    differ = np.zeros(len(values), bool)
    exactly = Task(Tolerances(), equal_nan=True)
    for group, layout, other in group_by_layout(trees, values, other_trees, others):
        if layout != other:
            differ[group] = True
            continue
        for leaf, _ in enumerate(tensor_paths(layout, "")):
            now, then = trees.tensors(values[group], leaf), other_trees.tensors(others[group], leaf)
            differ[group] |= (
                measure_tensors(trees.column, now, other_trees.column, then, exactly).mismatched > 0
            )
    return differ
