"""What makes a list of steps a trajectory. No tolerance applies here."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from json_regress.plugin import Failure, Source
from json_regress_tensor.api import Array, Task, Tolerances
from json_regress_trajectory.leaves import by_layout, measure_leaves
from json_regress_trajectory.steps import Steps
from json_regress_trajectory.trees import walk


class Breach(Exception):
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
        line = {"line": self.line} if self.line else {}
        place = f"row {self.row}" + (f" (line {self.line})" if self.line else "")
        return source.failure(self.code, f"{place}: {self.cause}", path=f"/{self.row}", row=self.row, **line)


def check_contract(steps: Steps) -> None:
    """Raise `Breach` for the first row that breaks a rule."""
    if not len(steps):
        return
    found = [
        (int(rows.argmax()), order, cause) for order, (rows, cause) in enumerate(_faults(steps)) if rows.any()
    ]
    if found:
        row, _, cause = min(found)
        place = f"step {steps.columns['step'][row]} of episode {steps.episode_id(row)!r}"
        raise Breach(row, f"{place} {cause}", int(steps.lines[row]))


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
    due = rows - np.maximum.accumulate(rows * is_first)
    yield step != due, "is not one more than the step before it"
    yield _jumps(steps, ~is_first), "has an observation that is not exactly the next_observation before it"


def _jumps(steps: Steps, continues: Array) -> Array:
    observation, before = steps.columns["observation"], np.roll(steps.columns["next_observation"], 1)
    rows = np.flatnonzero(continues & (observation != before))
    jumps = np.zeros(len(steps), bool)
    trees = steps.trees
    for group, layout, other in by_layout(trees, observation[rows], trees, before[rows]):
        alike = rows[group]
        if layout != other:
            jumps[alike] = True
            continue
        for leaf, (_, (_, label)) in enumerate(walk(layout, "")):
            now, then = trees.tensors(observation[alike], leaf), trees.tensors(before[alike], leaf)
            measures = measure_leaves(
                trees.column, now, trees.column, then, Task((label, label), Tolerances())
            )
            jumps[alike] |= measures.mismatched > 0
    return jumps
