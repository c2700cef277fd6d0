import json

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from json_regress_trajectory.gym import RecordTrajectory, RecordVectorTrajectory


class Counter(gym.Env):
    """Counts steps in one buffer that it reuses, and ends each episode after `length` of them."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, length=3):
        self.length = length
        self.state = np.array([-1, 0], np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[:] = self.state[0] + 1, 0
        return self.state, {}

    def step(self, action):
        self.state[1] += 1
        return self.state, float(action), bool(self.state[1] >= self.length), False, {}


class Sampler(gym.Env):
    """Observes seeded samples of any space."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def step(self, action):
        return self.draw(), 0.5, bool(self.np_random.random() < 0.3), False, {}

    def draw(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def positions(path):
    return [(row["episode_id"], row["step"], row["terminated"], row["truncated"]) for row in rows(path)]


def play(env, path, steps, seed=0):
    with RecordTrajectory(env, path) as env:
        env.reset(seed=seed)
        env.action_space.seed(seed)
        for _ in range(steps):
            *_, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                env.reset()
    return path


def play_vector(envs, path, steps, action=None):
    with RecordVectorTrajectory(envs, path) as recorded:
        recorded.reset(seed=5)
        recorded.action_space.seed(5)
        for _ in range(steps):
            _, _, terminated, truncated, _ = recorded.step(action or recorded.action_space.sample())
            ended = terminated | truncated
            if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and ended.any():
                recorded.reset(options={"reset_mask": ended})
    return path
