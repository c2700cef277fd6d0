import contextlib
import json
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from json_regress import compare_files
from json_regress.plugin import Failure
from json_regress_trajectory.gym import RecordTrajectory
from tests.gym_recorder.helpers import Counter, Sampler, play, positions, rows

TRAJECTORY = {"schema_version": 1, "mode": "trajectory"}
SPACES = {
    "box": spaces.Box(-1, 1, (2, 3)),
    "half": spaces.Box(-1, 1, (2,), np.float16),
    "pixels": spaces.Box(0, 255, (4, 4, 3), np.uint8),
    "flags": spaces.Box(0, 1, (3,), bool),
    "discrete": spaces.Discrete(1000, start=-3),
    "multi": spaces.Tuple([spaces.MultiBinary(8), spaces.MultiDiscrete([30, 40])]),
    "text": spaces.Text(9, charset="aé\n"),
    "nested": spaces.Dict(a=spaces.Tuple([spaces.Discrete(9), spaces.Dict({"b/c": spaces.Box(0, 1, ())})])),
    "tensor-like keys": spaces.Dict({key: spaces.Discrete(99) for key in ("shape", "dtype", "data")}),
}


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_each_space_gives_a_valid_trajectory_that_tells_seeds_apart(tmp_path, space, suffix):
    first, again, other = (
        play(Sampler(space), tmp_path / f"{name}{suffix}", 12, seed)
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    assert compare_files(first, again, TRAJECTORY).status == "match"
    assert compare_files(first, other, TRAJECTORY).status == "mismatch"


def test_a_step_holds_what_the_environment_returned_though_it_reuses_its_buffer(tmp_path):
    with RecordTrajectory(Counter(2), tmp_path / "t.jsonl") as env:
        env.reset()
        env.step(2)
        env.step(1)
        env.reset()
    assert rows(tmp_path / "t.jsonl")[1] == {
        "episode_id": "ep0",
        "step": 1,
        "observation": {"shape": [2], "dtype": "float32", "data": [0, 1]},
        "action": {"shape": [], "dtype": "int64", "data": [1]},
        "reward": 1,
        "next_observation": {"shape": [2], "dtype": "float32", "data": [0, 2]},
        "terminated": True,
        "truncated": False,
    }


def test_an_action_is_recorded_before_the_environment_clips_it_in_place(tmp_path):
    class Clips(Sampler):
        def step(self, action):
            return super().step(np.clip(action, -1, 1, out=action))

    with RecordTrajectory(Clips(spaces.Box(-1, 1, (1,))), tmp_path / "t.jsonl") as env:
        env.reset(seed=0)
        env.step(np.array([5.0]))
    assert rows(tmp_path / "t.jsonl")[0]["action"] == {"shape": [1], "dtype": "float64", "data": [5]}


def test_an_early_reset_truncates_and_the_last_episode_stays_unfinished(tmp_path):
    with RecordTrajectory(Counter(), tmp_path / "t.jsonl") as env:
        env.reset()
        env.reset()
        env.step(0)
        env.reset()
        env.step(0)
    assert positions(tmp_path / "t.jsonl") == [("ep0", 0, False, True), ("ep1", 0, False, False)]


def test_the_call_that_only_autoresets_is_not_a_step(tmp_path):
    with RecordTrajectory(gym.Wrapper(gym.wrappers.Autoreset(Counter(1))), tmp_path / "t.jsonl") as env:
        env.reset()
        for _ in range(4):
            env.step(0)
    assert positions(tmp_path / "t.jsonl") == [("ep0", 0, True, False), ("ep1", 0, True, False)]
    assert rows(tmp_path / "t.jsonl")[1]["observation"]["data"] == [1, 0]


def test_both_file_forms_hold_the_same_steps_past_the_buffer(tmp_path):
    lines, array = (play(Counter(7), tmp_path / name, 1000) for name in ("t.jsonl", "t.json"))
    assert [row["step"] for row in rows(lines)] == [index % 7 for index in range(1000)]
    assert json.loads(array.read_text()) == rows(lines)


def test_an_interrupt_leaves_no_file_even_through_finally(tmp_path):
    env = RecordTrajectory(Counter(), tmp_path / "t.jsonl")
    with pytest.raises(KeyboardInterrupt):
        try:
            env.reset()
            env.step(0)
            raise KeyboardInterrupt
        finally:
            env.close()
    env.close()
    assert list(tmp_path.iterdir()) == []


def test_a_run_inside_an_exception_handler_is_saved(tmp_path):
    try:
        raise KeyError
    except KeyError:
        play(Counter(), tmp_path / "t.jsonl", 2)
    assert len(rows(tmp_path / "t.jsonl")) == 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda env: env.step(0), "outside an episode"),
        (lambda env: (env.reset(), env.step("left")), "action has the dtype"),
    ],
)
def test_a_step_that_cannot_be_recorded_ends_the_recording_even_if_caught(tmp_path, spoil, message):
    with RecordTrajectory(Counter(1), tmp_path / "t.jsonl") as env:
        env.reset()
        env.step(0)
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            spoil(env)
    assert list(tmp_path.iterdir()) == []


def test_nan_and_infinity_are_recorded_as_python_writes_them(tmp_path):
    env = gym.wrappers.TransformReward(Counter(), lambda _: np.float32("nan"))
    env = gym.wrappers.TransformObservation(env, lambda _: np.array([-np.inf, 1], np.float32), None)
    path = play(env, tmp_path / "t.jsonl", 2)
    assert np.isnan(rows(path)[0]["reward"]) and rows(path)[1]["observation"]["data"] == [-np.inf, 1]
    assert compare_files(path, path, TRAJECTORY, equal_nan=True)
    assert "equal_nan" in compare_files(path, path, TRAJECTORY).summary()


def test_a_key_outside_the_space_is_refused_rather_than_dropped(tmp_path):
    env = RecordTrajectory(Sampler(spaces.Dict(a=spaces.Discrete(2))), tmp_path / "t.jsonl")
    env.reset(seed=0)
    with pytest.raises(ValueError, match="action has the keys"):
        env.step({"a": 0, "b": 1})


def test_a_step_after_close_is_refused(tmp_path):
    with RecordTrajectory(Counter(), tmp_path / "t.jsonl") as env:
        env.reset()
        env.step(0)
    for call in (env.reset, lambda: env.step(0)):
        with pytest.raises(RuntimeError, match="has ended"):
            call()
    assert len(rows(tmp_path / "t.jsonl")) == 1


def test_a_run_without_steps_is_not_saved(tmp_path):
    with pytest.raises(RuntimeError, match="no step"):
        play(Counter(), tmp_path / "t.jsonl", 0)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten_before_or_during_the_run(tmp_path):
    path = tmp_path / "t.jsonl"
    with pytest.raises(Failure, match="exists"), RecordTrajectory(Counter(), path) as env:
        env.reset()
        env.step(0)
        path.write_text("theirs")
    with pytest.raises(Failure, match="exists"):
        RecordTrajectory(Counter(), path)
    assert path.read_text() == "theirs"


def test_a_change_of_directory_does_not_move_the_file(tmp_path):
    (tmp_path / "run").mkdir()
    with contextlib.chdir(tmp_path):
        env = RecordTrajectory(Counter(), "t.jsonl")
    with contextlib.chdir(tmp_path / "run"), env:
        env.reset()
        env.step(0)
    assert (tmp_path / "t.jsonl").exists()


def test_what_cannot_be_recorded_is_refused_before_the_run(tmp_path):
    with pytest.raises(TypeError, match="observation/x is in a Sequence space"):
        RecordTrajectory(Sampler(spaces.Dict(x=spaces.Sequence(spaces.Discrete(2)))), tmp_path / "t.jsonl")
    with pytest.raises(TypeError, match="RecordVectorTrajectory"):
        RecordTrajectory(gym.vector.SyncVectorEnv([Counter]), tmp_path / "t.jsonl")
    with pytest.raises(ValueError, match="must end in"):
        RecordTrajectory(Counter(), tmp_path / "t.txt")


def test_memory_does_not_grow_with_the_steps(tmp_path):
    tracemalloc.start()
    path = play(Sampler(spaces.Box(0, 1, (500,))), tmp_path / "t.jsonl", 200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3


def test_the_environment_is_closed_even_if_nothing_can_be_saved(tmp_path):
    env, closed = Counter(), []
    env.close = lambda: closed.append(True)
    with pytest.raises(RuntimeError, match="no step"):
        play(env, tmp_path / "t.jsonl", 0)
    assert closed == [True]


def test_a_reset_does_not_pass_for_a_time_limit_on_the_same_step(tmp_path):
    for name, limit in (("limited", 2), ("unlimited", 99)):
        with RecordTrajectory(gym.wrappers.TimeLimit(Counter(9), limit), tmp_path / f"{name}.jsonl") as env:
            env.reset()
            env.step(0)
            env.step(0)
            env.reset()
    limited, unlimited, older = (tmp_path / f"{name}.jsonl" for name in ("limited", "unlimited", "older"))

    (finding,) = compare_files(limited, unlimited, TRAJECTORY)["findings"]

    assert finding["location"]["path"] == "/1/cut"
    assert [side["value"] for side in finding["details"].values()] == [False, True]
    assert compare_files(limited, unlimited, TRAJECTORY, ignore=["truncated"])
    # A recording that does not say why it was truncated is compared in all that it does say.
    older.write_text(unlimited.read_text().replace(',"cut":true', ""))
    report = compare_files(older, unlimited, TRAJECTORY)
    assert report
    assert "not compared, only in actual: cut, at 1 truncated step" in report.summary()
    assert "only in expected: cut" in compare_files(unlimited, older, TRAJECTORY).summary()
    assert "not compared" not in compare_files(unlimited, unlimited, TRAJECTORY).summary()


def test_a_recording_that_has_cut_on_only_some_truncated_steps_is_refused(tmp_path):
    whole, partial = tmp_path / "whole.jsonl", tmp_path / "partial.jsonl"
    with RecordTrajectory(Counter(9), whole) as env:
        for _ in range(3):
            env.reset()
            env.step(0)
    partial.write_text(whole.read_text().replace(',"cut":true', "", 1))
    for files in ((whole, partial), (partial, whole)):
        report = compare_files(*files, TRAJECTORY)
        assert report.status == "error"
        assert "partial.jsonl: it has 'cut' on some truncated steps" in report.summary()
        assert compare_files(*files, TRAJECTORY, ignore=["cut"])
