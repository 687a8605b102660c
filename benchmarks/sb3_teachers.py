"""The Stable-Baselines3 agents that `sb3_distillation.py` distills, each with its own frames."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium
from common import CAMERA, ROOT
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.atari_wrappers import WarpFrame
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

sys.path.append(str(ROOT))  # for the environments in examples/


class Recipe(NamedTuple):
    algorithm: type[DQN | PPO]
    env: str
    wrap: Callable[[gymnasium.Env], gymnasium.Env]
    stack_depth: int
    steps: int
    arguments: dict
    distill_options: tuple[str, ...] = ()

    def open_envs(self, count: int, seed: int) -> VecEnv:
        envs = make_vec_env(lambda: self.wrap(gymnasium.make(self.env)), count, seed)
        return VecFrameStack(envs, self.stack_depth)

    def train(self, path: Path) -> None:
        envs = self.open_envs(8, seed=0)
        if self.algorithm is PPO:  # as is usual, so its critic is not in the units of the rewards
            envs = VecNormalize(envs, norm_obs=False)
        agent = self.algorithm("CnnPolicy", envs, seed=0, **self.arguments)
        agent.learn(self.steps).save(path)


def select_camera(env: gymnasium.Env) -> gymnasium.Env:
    space = env.observation_space["camera"]
    return gymnasium.wrappers.TransformObservation(env, lambda entries: entries["camera"], space)


_PPO = {"n_steps": 64, "batch_size": 128, "n_epochs": 4, "gae_lambda": 0.8}
_DQN = {"buffer_size": 20_000, "learning_rate": 5e-4, "train_freq": 1, "gamma": 0.9}
_DQN |= {"learning_starts": 500, "target_update_interval": 250, "exploration_fraction": 0.3}
RECIPES = {
    "DQN, line follower, 4 gray frames of 48x36": Recipe(
        DQN, CAMERA, lambda env: WarpFrame(env, 48, 36), 4, 16_000, _DQN
    ),
    "PPO, line follower, 2 RGB images of 64x48": Recipe(
        PPO, CAMERA, lambda env: env, 2, 16_000, _PPO
    ),
    "PPO, rover with continuous actions, 1 RGB image of 64x48": Recipe(
        PPO, "examples.rover:Rover-v0", select_camera, 1, 16_000, _PPO, ("--action-bins=5",)
    ),
}
