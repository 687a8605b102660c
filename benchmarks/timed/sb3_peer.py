"""Stable-Baselines3 with one of edgeq's networks, the way its documentation sets up Atari."""

import time

import gymnasium
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import AtariWrapper, WarpFrame
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from torch import nn

from edgeq.config.networks import NETWORKS
from edgeq.models.layers import build_layers

LEARNING_STARTS = 1_600


class Features(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.spaces.Box, network: str) -> None:
        architecture = NETWORKS[network]
        super().__init__(space, features_dim=architecture.hidden)
        convs = nn.Sequential(*build_layers(architecture.layers, space.shape), nn.Flatten())
        feature_count = convs(torch.zeros(1, *space.shape)).numel()
        self.layers = nn.Sequential(convs, nn.Linear(feature_count, architecture.hidden), nn.ReLU())

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        return self.layers(states)


def _make(name: str) -> gymnasium.Env:
    if ":" in name:
        return WarpFrame(gymnasium.make(name))
    return AtariWrapper(gymnasium.make(f"ale_py:{name}NoFrameskip-v4"))


def new_dqn(
    game: str,
    envs: int = 1,
    buffer: int = 50_000,
    channels: int = 4,
    device: str = "cpu",
    network: str = "paper",
) -> DQN:
    vector = DummyVecEnv([lambda: _make(game)] * envs)
    dqn = DQN(
        "CnnPolicy",
        VecFrameStack(vector, channels),
        buffer_size=buffer,
        learning_starts=LEARNING_STARTS,
        batch_size=32,
        train_freq=max(1, 4 // envs),
        gradient_steps=max(1, envs // 4),
        policy_kwargs={
            "features_extractor_class": Features,
            "features_extractor_kwargs": {"network": network},
            "net_arch": [],
            "optimizer_kwargs": {"fused": True},
        },
        device=device,
    )
    dqn.policy.to(memory_format=torch.channels_last)  # not its default, but faster on a CPU
    return dqn


def steps_per_second(game: str, steps: int, envs: int, threads: int, **options: str) -> float:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    dqn = new_dqn(game, envs, **options).learn(LEARNING_STARTS + 160)
    start = time.perf_counter()
    dqn.learn(steps, reset_num_timesteps=False)
    seconds = time.perf_counter() - start
    dqn.get_env().close()
    return steps / seconds
