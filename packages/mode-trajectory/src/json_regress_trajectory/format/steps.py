"""A batch of a trajectory's rows in columns, with no object for each step."""

from collections.abc import Sequence
from decimal import Decimal

import msgspec
import numpy as np

from json_regress_tensor.api import Array
from json_regress_tensor.model.numbering import Numbering
from json_regress_trajectory.format.trees import Trees

FIELDS = (
    "episode_id",
    "step",
    "observation",
    "action",
    "reward",
    "next_observation",
    "terminated",
    "truncated",
)
"""In the order of a report."""
TENSOR_FIELDS = ("observation", "action", "next_observation")
CUT = "cut"
"""The one optional field: whether the caller, and not the environment, truncated the episode."""
UNSTATED = -1
"""In the column `cut`, for a step that lacks it."""


class Steps(msgspec.Struct):
    """Consecutive rows of a trajectory, as one array for each field."""

    episode_ids: list[str]
    """In order of first appearance."""
    columns: dict[str, Array]
    """By field. `episode_id` indexes `episode_ids`, and the tensor fields index `trees`."""
    trees: Trees
    lines: Array
    """The line of each row in a file of JSON Lines, or else zeros."""
    long_rewards: dict[int, int | Decimal]
    """By row, the rewards that were written with more digits than their double keeps."""
    first_row: int = 0
    """How many rows of the trajectory come before these. Every other row number here counts from it."""
    first_episode: int = 0
    """How many episodes of the trajectory come before that of the first row."""

    def __len__(self) -> int:
        return len(self.lines)

    def episode_id(self, row: int) -> str:
        episode_id: str = self.episode_ids[self.columns["episode_id"][row]]
        return episode_id

    def reward(self, row: int) -> float | Decimal:
        """The reward as it was written."""
        return self.long_rewards.get(row, float(self.columns["reward"][row]))

    def ends(self) -> Array:
        """Which rows end their episode."""
        ends: Array = self.columns["terminated"] | self.columns["truncated"]
        return ends

    @classmethod
    def join(cls, parts: Sequence["Steps"]) -> "Steps":
        """All the batches of a trajectory as one."""
        episodes = Numbering()
        pieces: dict[str, list[Array]] = {field: [] for field in parts[0].columns}
        long_rewards: dict[int, int | Decimal] = {}
        trees_before = rows_before = 0
        for part in parts:
            for field, values in part.columns.items():
                if field == "episode_id":
                    values = episodes.of(part.episode_ids)[values]
                elif field in TENSOR_FIELDS:
                    values = values + trees_before
                pieces[field].append(values)
            long_rewards |= {rows_before + row: reward for row, reward in part.long_rewards.items()}
            trees_before += len(part.trees.layout_of)
            rows_before += len(part)
        return cls(
            list(episodes),
            {field: np.concatenate(values) for field, values in pieces.items()},
            Trees.join([part.trees for part in parts]),
            np.concatenate([part.lines for part in parts]),
            long_rewards,
        )
