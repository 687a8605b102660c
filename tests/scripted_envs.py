"""An environment that returns the values that a test gives it, and wrappers for its actions."""

import itertools

import gymnasium
import numpy as np

from edgeq.envs.factory import open_envs

SHAPE = (48, 64, 3)
IMAGE = np.full(SHAPE, 100, np.uint8)
_id_numbers = itertools.count()


class ScriptedEnv(gymnasium.Env):
    def __init__(self, observation=IMAGE, reward=0.0, terminated=False, truncated=False):
        self.observation_space = gymnasium.spaces.Box(0, 255, SHAPE, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(3)
        self.reset_observation, self.last_action = IMAGE, None
        self.result = (observation, reward, terminated, truncated, {})

    def reset(self, *, seed=None, options=None):
        return self.reset_observation, {}

    def step(self, action):
        self.last_action = action
        return self.result


class NamedEnv(ScriptedEnv):
    def get_action_meanings(self):
        return ["STOP", "LEFT", "RIGHT"]


class CountingEnv(ScriptedEnv):
    """Channel c of the observation at step t is 10 * (t + 1) + c. Episodes have two steps."""

    def __init__(self, shape):
        super().__init__()
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        self.step_count = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.step_count += 1
        shape = self.observation_space.shape
        pixel = 10 * (self.step_count + 1) + np.arange((*shape, 1)[2])
        return np.full(shape, pixel, np.uint8), 0.0, self.step_count == 2, False, {}


class Rotated(gymnasium.ActionWrapper):
    def action(self, action):
        return (action + 1) % 3


class NamedRotated(Rotated):
    def get_action_meanings(self):
        return np.array(["LEFT", "RIGHT", "STOP"])


class ForwardingRotated(Rotated):
    def __getattr__(self, name):
        return getattr(self.env, name)


class Renumbered(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = gymnasium.spaces.Discrete(3, start=1)


def register_env(entry_point):
    env_id = f"Scripted{next(_id_numbers)}-v0"
    gymnasium.register(env_id, entry_point)
    return env_id


def open_env(env):
    envs = open_envs(register_env(lambda: env))
    envs.reset(np.array([0]))
    return envs


def step_once(env):
    return open_env(env).step(np.array([0]))
