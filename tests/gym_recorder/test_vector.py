import functools
import gc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from json_regress import compare_files
from json_regress_trajectory.gym import RecordTrajectory, RecordVectorTrajectory
from tests.gym_recorder.helpers import Counter, Sampler, play_vector, positions, rows

MAKERS = {
    "CartPole": functools.partial(gym.make, "CartPole-v1", max_episode_steps=14),
    "Blackjack": functools.partial(gym.make, "Blackjack-v1"),
}


def is_valid(path):
    return compare_files(path, path, {"schema_version": 1, "mode": "trajectory"}).status == "match"


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_file_holds_exactly_the_steps_that_each_inner_environment_took(tmp_path, make, vector, mode):
    """A recorder inside each environment sees every real step and final observation, and no others."""
    inner = [tmp_path / f"inner{index}.jsonl" for index in range(3)]
    makers = [lambda path=path: Saves(make(), path) for path in inner]
    outer = play_vector(vector(makers, autoreset_mode=mode), tmp_path / "outer.jsonl", 400)

    wanted = []
    for index, path in enumerate(inner):
        steps = [row | {"episode_id": f"env{index}/{row['episode_id']}"} for row in rows(path)]
        if not (steps[-1]["terminated"] or steps[-1]["truncated"]):
            steps[-1] |= {"truncated": True, "cut": True}
        wanted += steps
    assert rows(outer) == wanted
    assert is_valid(outer)


class Saves(RecordTrajectory):
    """AsyncVectorEnv makes and closes one environment only to look at it."""

    stepped = False

    def step(self, action):
        self.stepped = True
        return super().step(action)

    def close(self):
        if self.stepped:
            super().close()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_nested_spaces_are_split_by_environment(tmp_path, mode):
    def make():
        return Sampler(spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Tuple([spaces.Discrete(4)] * 2)))

    path = play_vector(SyncVectorEnv([make] * 3, autoreset_mode=mode), tmp_path / "t.jsonl", 20)
    assert is_valid(path)
    assert {tuple(row["next_observation"]["a"]["shape"]) for row in rows(path)} == {(2,)}


def test_a_final_observation_gets_the_dtype_of_the_others_also_from_a_list_of_infos(tmp_path):
    def make():
        return gym.wrappers.TransformObservation(Counter(2), lambda seen: seen.astype(np.float64), None)

    envs = SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    path = play_vector(gym.wrappers.vector.DictInfoToList(envs), tmp_path / "t.jsonl", 2)
    assert rows(path)[1]["next_observation"] == {"shape": [2], "dtype": "float32", "data": [0, 2]}


def test_a_partial_reset_cuts_only_the_environments_that_it_names(tmp_path):
    with RecordVectorTrajectory(SyncVectorEnv([Counter] * 2), tmp_path / "t.jsonl") as envs:
        envs.reset()
        envs.step(np.array([0, 0]))
        envs.reset(options={"reset_mask": np.array([False, True])})
        envs.step(np.array([0, 0]))
    assert positions(tmp_path / "t.jsonl") == [
        ("env0/ep0", 0, False, False),
        ("env0/ep0", 1, False, True),
        ("env1/ep0", 0, False, True),
        ("env1/ep1", 0, False, True),
    ]


def test_a_reset_to_the_same_observation_still_starts_an_episode(tmp_path):
    envs = SyncVectorEnv([lambda: gym.make("FrozenLake-v1", is_slippery=False)] * 2)
    with RecordVectorTrajectory(envs, tmp_path / "t.jsonl") as envs:
        for _ in range(2):
            envs.reset()
            envs.step(np.array([0, 0]))
    assert [row["step"] for row in rows(tmp_path / "t.jsonl")] == [0, 0, 0, 0]


def test_a_natively_vectorised_environment_that_ignores_the_reset_mask(tmp_path):
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    with RecordVectorTrajectory(envs, tmp_path / "t.jsonl") as envs:
        envs.reset(seed=0)
        envs.step(np.array([1, 1]))
        seen, _ = envs.reset(options={"reset_mask": np.array([False, True])})
        for _ in range(30):
            envs.step(np.array([1, 1]))
    steps = rows(tmp_path / "t.jsonl")
    assert (steps[1]["episode_id"], steps[1]["observation"]["data"]) == ("env0/ep1", seen[0].tolist())
    assert {row["reward"] for row in steps} == {1}
    assert is_valid(tmp_path / "t.jsonl")


def test_a_reset_that_gymnasium_would_repeat_as_a_step_is_refused(tmp_path):
    envs = AsyncVectorEnv([functools.partial(Counter, 1)], shared_memory=False)
    with RecordVectorTrajectory(envs, tmp_path / "t.jsonl") as envs:
        envs.reset()
        envs.reset()
        envs.step(np.array([0]))
        with pytest.raises(RuntimeError, match="shared_memory"):
            envs.reset()
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_autoreset_mode_is_not_guessed(tmp_path):
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    envs.metadata = {}
    with pytest.raises(ValueError, match="autoreset_mode"):
        RecordVectorTrajectory(envs, tmp_path / "t.jsonl")


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_run_that_was_never_closed_is_not_saved(tmp_path):
    envs = RecordVectorTrajectory(SyncVectorEnv([Counter]), tmp_path / "t.jsonl")
    envs.reset()
    envs.step(np.array([0]))
    del envs
    gc.collect()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("shared_memory", "mode", "steps"),
    [
        (True, AutoresetMode.NEXT_STEP, 2),
        (False, AutoresetMode.DISABLED, 2),
        (False, AutoresetMode.NEXT_STEP, 4),
    ],
)
def test_other_resets_of_an_asynchronous_environment_are_recorded(tmp_path, shared_memory, mode, steps):
    envs = AsyncVectorEnv([functools.partial(Counter, 2)], shared_memory=shared_memory, autoreset_mode=mode)
    with RecordVectorTrajectory(envs, tmp_path / "t.jsonl") as envs:
        for count in (steps, 1):
            envs.reset()
            for _ in range(count):
                envs.step(np.array([1]))
    assert {row["reward"] for row in rows(tmp_path / "t.jsonl")} == {1}


def test_without_autoreset_a_step_past_the_end_is_no_new_episode(tmp_path):
    envs = AsyncVectorEnv([functools.partial(Counter, 1)], autoreset_mode=AutoresetMode.DISABLED)
    with (
        pytest.raises(RuntimeError, match="outside an episode"),
        RecordVectorTrajectory(envs, tmp_path / "t.jsonl") as envs,
    ):
        envs.reset()
        envs.step(np.array([0]))
        envs.step(np.array([0]))


def test_the_environments_own_mode_beats_metadata_that_another_one_changed(tmp_path):
    envs = SyncVectorEnv([functools.partial(Counter, 1)], autoreset_mode=AutoresetMode.SAME_STEP)
    envs.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    assert len(rows(play_vector(envs, tmp_path / "t.jsonl", 4))) == 4


def test_a_transformed_observation_is_not_cast_back_to_the_space(tmp_path):
    envs = SyncVectorEnv([lambda: Sampler(spaces.Box(1, 255, (2,), np.uint8))])
    scaled = gym.wrappers.vector.TransformObservation(envs, lambda pixels: pixels / 256)
    seen = rows(play_vector(scaled, tmp_path / "run.jsonl", 1))[0]["observation"]
    assert seen["dtype"] == "float64" and all(0 < value < 1 for value in seen["data"])
