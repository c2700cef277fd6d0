"""A cart that is pushed along a track, written twice and run for two episodes.

`reference` uses Python floats. `port` uses float32 numpy, and can be given a fault.
"""

from typing import Any

import numpy as np

TICK = 0.1
FRICTION = 0.9
GOAL = 0.1
TIME_LIMIT = 6
PUSHES = {"reaches-goal": [1, 1, 1, 1, 1, 1], "runs-out-of-time": [1, 1, -1, -1, 0, 1]}


def reference() -> list[dict[str, Any]]:
    steps = []
    for episode, pushes in PUSHES.items():
        position = velocity = 0.0
        for step, push in enumerate(pushes):
            before = [position, velocity]
            velocity = FRICTION * velocity + TICK * push
            position += TICK * velocity
            arrived = position >= GOAL
            reward = 1.0 if arrived else position - GOAL
            steps.append(_step(episode, step, before, push, reward, [position, velocity], arrived))
            if arrived:
                break
    return steps


def port(fault: str | None = None) -> list[dict[str, Any]]:
    transition = np.array([[1, TICK * FRICTION], [0, FRICTION]], np.float32)
    control = np.array([TICK * TICK, TICK], np.float32)
    steps = []
    for episode, pushes in PUSHES.items():
        state = np.zeros(2, np.float32)
        for step, push in enumerate(pushes):
            applied = pushes[max(step - 1, 0)] if fault == "shifted time" else push
            before, state = state, transition @ state + control * np.float32(applied)
            arrived = bool(state[0] >= GOAL)
            reward = 1.0 if arrived and fault != "wrong reward" else float(state[0] - GOAL)
            steps.append(_step(episode, step, before.tolist(), push, reward, state.tolist(), arrived))
            if arrived:
                break
    return steps


def _step(
    episode: str, step: int, before: list[float], push: int, reward: float, after: list[float], arrived: bool
) -> dict[str, Any]:
    return {
        "episode_id": episode,
        "step": step,
        "observation": {"shape": [2], "dtype": "float32", "data": before},
        "action": {"shape": [], "dtype": "int64", "data": [push]},
        "reward": reward,
        "next_observation": {"shape": [2], "dtype": "float32", "data": after},
        "terminated": arrived,
        "truncated": step + 1 == TIME_LIMIT,
    }
