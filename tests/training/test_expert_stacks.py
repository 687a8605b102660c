"""A Stable-Baselines3 expert gets the stack that it was trained on."""

import gymnasium
import numpy as np
import pytest
from scripted_envs import CountingEnv, open_env

from edgeq import EdgeqError
from edgeq.training.experts import LabelingWrapper, find_expert


class FakeModel:
    def __init__(self, shape):
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(3)
        self.observations = []

    def predict(self, observation, deterministic):
        shape = self.observation_space.shape
        assert observation.shape in (shape, (1, *shape))
        self.observations.append(observation.reshape(shape))
        return np.array([0]), None


@pytest.mark.parametrize(
    ("image_shape", "stack_shape", "pixel_index", "initial", "final"),
    [
        ((48, 64, 3), (6, 48, 64), np.s_[:, 0, 0], [0, 0, 0, 10, 11, 12], [20, 21, 22, 30, 31, 32]),
        ((48, 64, 3), (48, 64, 6), np.s_[0, 0], [0, 0, 0, 10, 11, 12], [20, 21, 22, 30, 31, 32]),
        ((84, 84, 3), (6, 84, 84), np.s_[:, 0, 0], [0, 0, 0, 10, 11, 12], [20, 21, 22, 30, 31, 32]),
        ((48, 64, 3), (3, 48, 64), np.s_[:, 0, 0], [10, 11, 12], [30, 31, 32]),
        ((48, 64, 3), (2, 48, 64, 3), np.s_[:, 0, 0, 1], [11, 11], [21, 31]),
        ((48, 64, 1), (3, 48, 64), np.s_[:, 0, 0], [0, 0, 10], [10, 20, 30]),
        ((48, 64), (3, 48, 64), np.s_[:, 0, 0], [10, 10, 10], [10, 20, 30]),
        ((48, 64), (48, 64), np.s_[:1, 0], [10], [30]),
        ((48, 64), (84, 84, 2), np.s_[0, 0], [0, 10], [20, 30]),
        ((48, 64), (2, 84, 84), np.s_[:, 0, 0], [0, 10], [20, 30]),
    ],
)
def test_an_expert_gets_its_stack_and_no_image_of_an_earlier_episode(
    image_shape, stack_shape, pixel_index, initial, final
):
    model = FakeModel(stack_shape)
    envs = LabelingWrapper(open_env(CountingEnv(image_shape)), find_expert(model))
    envs.reset(np.array([0]))
    for _ in range(3):
        envs.step(np.array([0]))
    pixels = [observation[pixel_index].tolist() for observation in model.observations]
    assert (pixels[0], pixels[2], pixels[3]) == (initial, final, initial)


@pytest.mark.parametrize("shape", [(4, 48, 64), (12, 96, 96), (10,)])
def test_an_expert_with_other_preprocessing_is_refused_with_both_shapes(shape):
    with pytest.raises(EdgeqError, match=r"frame stack.*\(48, 64, 3\)") as raised:
        LabelingWrapper(open_env(CountingEnv((48, 64, 3))), find_expert(FakeModel(shape)))
    assert str(shape) in str(raised.value)
