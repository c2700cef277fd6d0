"""Gymnasium wrappers that record what an environment did as a trajectory file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from json_regress_trajectory.format.spaces import encoder
from json_regress_trajectory.format.writing import TrajectoryWriter

__all__ = ["RecordTrajectory", "RecordVectorTrajectory"]


class RecordTrajectory(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Record each step of `env` in the new file `path`, which appears on `close()`.

    Episodes are named `ep0`, `ep1` and so on. One that `reset()` cuts short ends as truncated.
    Nothing is written if an exception ends the run.

    Args:
        env: The environment to record.
        path: A file that does not exist yet, named `.jsonl`, `.ndjson` or `.json`.

    Example:
        with RecordTrajectory(gymnasium.make("CartPole-v1"), "run.jsonl") as env:
            env.reset(seed=0)
            env.step(1)
    """

    def __init__(self, env: gymnasium.Env[Any, Any], path: str | Path) -> None:
        if isinstance(env, VectorEnv):
            raise TypeError("a vector environment is recorded with RecordVectorTrajectory")
        super().__init__(env)
        self._observation = encoder(env.observation_space, "observation")
        self._action = encoder(env.action_space, "action")
        self._resets_itself = _has_autoreset(env)
        self._writer = TrajectoryWriter(path, [""])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        with _abandon_on_error(self._writer):
            observation, info = self.env.reset(seed=seed, options=options)
            self._writer.start(self._writer.lanes[0], self._observation(observation))
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        lane = self._writer.lanes[0]
        with _abandon_on_error(self._writer):
            taken = self._action(action)  # First, since an environment may clip it in place.
            observation, reward, terminated, truncated, info = self.env.step(action)
            seen = self._observation(observation)
            if not lane.running and self._resets_itself:
                self._writer.start(lane, seen)
            else:
                earned = float(np.asarray(reward).item())
                self._writer.step(lane, taken, earned, seen, bool(terminated), bool(truncated))
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        try:
            self._writer.finish()
        finally:
            self.env.close()


class RecordVectorTrajectory(VectorWrapper):
    """Record each step of a vector environment in the new file `path`, which appears on `close()`.

    Episodes are named `env0/ep0`, `env0/ep1`, ..., `env1/ep0`, and listed in that order. One that
    `reset()` or `close()` cuts short ends as truncated. Nothing is written if an exception ends the run.

    Args:
        env: The vector environment to record, in any autoreset mode.
        path: A file that does not exist yet, named `.jsonl`, `.ndjson` or `.json`.

    Example:
        with RecordVectorTrajectory(gymnasium.make_vec("CartPole-v1", 4), "run.jsonl") as envs:
            envs.reset(seed=0)
            envs.step(envs.action_space.sample())
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], path: str | Path) -> None:
        super().__init__(env)
        self._mode = _autoreset_mode(env)
        self._observation = encoder(env.single_observation_space, "observation")
        # Batching casts to the space's dtype, which `final_obs` has not been through.
        self._final = encoder(env.single_observation_space, "observation", cast=True)
        self._action = encoder(env.single_action_space, "action")
        self._writer = TrajectoryWriter(path, [f"env{index}/" for index in range(env.num_envs)])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # The environment pops the mask from the options.
        asked = (options or {}).get("reset_mask", [True] * self.num_envs)
        with _abandon_on_error(self._writer):
            self._check_reset(asked)
            observations, infos = self.env.reset(seed=seed, options=options)
            for lane, was_asked, seen in zip(
                self._writer.lanes, asked, self._split(observations), strict=True
            ):
                # Some environments ignore the mask and reset everything.
                if was_asked or seen != lane.latest:
                    self._writer.start(lane, seen)
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        with _abandon_on_error(self._writer):
            taken = [self._action(action) for action in iterate(self.action_space, actions)]
            observations, rewards, terminations, truncations, infos = self.env.step(actions)
            outcomes = (np.asarray(values).tolist() for values in (rewards, terminations, truncations))
            rows = zip(self._writer.lanes, taken, self._split(observations), *outcomes, strict=True)
            for index, (lane, action, seen, reward, terminated, truncated) in enumerate(rows):
                if not lane.running and self._mode is AutoresetMode.NEXT_STEP:
                    self._writer.start(lane, seen)  # This call only reset it.
                    continue
                restarted = (terminated or truncated) and self._mode is AutoresetMode.SAME_STEP
                reached = self._final(_final_observation(infos, index)) if restarted else seen
                self._writer.step(lane, action, float(reward), reached, bool(terminated), bool(truncated))
                if restarted:
                    self._writer.start(lane, seen)
        return observations, rewards, terminations, truncations, infos

    def close(self, **kwargs: Any) -> None:
        try:
            self._writer.finish()
        finally:
            self.env.close(**kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Do nothing. Some releases of Gymnasium close here, which would save a run that crashed."""

    def _split(self, observations: Any) -> list[bytes]:
        return [self._observation(one) for one in iterate(self.observation_space, observations)]

    def _check_reset(self, asked: Any) -> None:
        base = self.env.unwrapped
        if self._mode is not AutoresetMode.NEXT_STEP or not isinstance(base, AsyncVectorEnv):
            return
        ended = [lane.episodes > 0 and not lane.running for lane in self._writer.lanes]
        if not base.shared_memory and np.logical_and(asked, ended).any():
            raise RuntimeError(
                "AsyncVectorEnv(shared_memory=False) resets a second time after reset() at an episode's "
                "end, which would be recorded as a step: use shared_memory=True or another autoreset mode"
            )


@contextlib.contextmanager
def _abandon_on_error(writer: TrajectoryWriter) -> Iterator[None]:
    """A recording with a hole in it must not be saved, even if the caller catches the error."""
    try:
        yield
    except BaseException:
        writer.abandon()
        raise


def _has_autoreset(env: gymnasium.Env[Any, Any]) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return True
        env = env.env
    return False


def _autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # The attribute comes first: some releases share one metadata dict among environments of a class.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    if mode is None:
        raise ValueError(f"{env} does not say how it resets: set its metadata['autoreset_mode']")
    return AutoresetMode(mode)


def _final_observation(infos: Any, index: int) -> Any:
    """The observation that a same-step reset replaced. `DictInfoToList` makes `infos` a list."""
    try:
        return infos[index]["final_obs"] if isinstance(infos, list) else infos["final_obs"][index]
    except KeyError:
        raise ValueError("an episode ended under same-step autoreset, but info has no 'final_obs'") from None
