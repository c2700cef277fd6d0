"""Real environments match themselves under one seed, and a change to one is located."""

import functools
from pathlib import Path

import gymnasium as gym
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from json_regress import compare_files
from tests.gym_recorder.helpers import Counter, play, play_vector, rows

RULES = {"schema_version": 1, "mode": "trajectory", "absolute": 1e-6, "relative": 1e-6}


def cart_pole(gravity=9.8):
    env = gym.make("CartPole-v1")
    env.unwrapped.gravity = gravity
    return env


def first(expected, actual):
    location = compare_files(expected, actual, RULES).to_dict()["first_difference"]["location"]
    return location["episode_id"], location["step"], location["field"]


def test_cart_pole_and_another_gravity(tmp_path):
    expected, same, heavier = (
        play(cart_pole(gravity), tmp_path / f"{index}.jsonl", 200)
        for index, gravity in enumerate([9.8, 9.8, 9.81])
    )
    assert compare_files(expected, same, mode="trajectory").status == "match"
    assert first(expected, heavier) == ("ep0", 0, "next_observation")


def test_blackjack_and_another_payout(tmp_path):
    expected, same, generous = (
        play(gym.make("Blackjack-v1", sab=False, natural=natural), tmp_path / f"{index}.jsonl", 300)
        for index, natural in enumerate([False, False, True])
    )
    assert compare_files(expected, same, mode="trajectory").status == "match"
    natural = next(row for row in rows(generous) if row["reward"] == 1.5)
    assert first(expected, generous) == (natural["episode_id"], natural["step"], "reward")


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_with_another_gravity_in_one_place(tmp_path, mode):
    def run(name, *gravities):
        envs = SyncVectorEnv([functools.partial(cart_pole, g) for g in gravities], autoreset_mode=mode)
        return play_vector(envs, tmp_path / name, 100)

    expected = run("expected.jsonl", 9.8, 9.8, 9.8)
    assert compare_files(expected, run("same.jsonl", 9.8, 9.8, 9.8), mode="trajectory").status == "match"
    assert first(expected, run("heavier.jsonl", 9.8, 30, 9.8)) == ("env1/ep0", 0, "next_observation")


def test_a_recording_of_the_first_release_still_matches_a_new_one(tmp_path):
    new = play_vector(
        SyncVectorEnv([functools.partial(Counter, n) for n in (2, 3)]), tmp_path / "t.jsonl", 4, action=[1, 2]
    )
    assert (
        compare_files(Path(__file__).with_name("frozen-0.1.0.jsonl"), new, mode="trajectory").status
        == "match"
    )
