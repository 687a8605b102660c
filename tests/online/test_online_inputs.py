"""The images, rewards and options that a program passes to `Policy` and `OnlineAgent`."""

import re

import numpy as np
import pytest
from helpers import PONG

from edgeq import EdgeqError, OnlineAgent, Policy

IMAGE = np.random.default_rng(0).integers(256, size=(210, 160, 3), dtype=np.uint8)
GRAY, FRAME = IMAGE[..., 0], IMAGE[:84, :84, 0]


@pytest.mark.parametrize(("first", "second"), [(GRAY, IMAGE), (IMAGE, FRAME), (FRAME, GRAY)])
def test_a_camera_mode_change_is_refused_with_both_shapes(first, second):
    message = re.escape(f"shape {second.shape}; expected shape {first.shape}")
    policy, agent = Policy.load(), OnlineAgent(PONG, learn=False)
    for act in (policy.act, agent.step):
        with pytest.raises(EdgeqError, match=message):
            act(first, previous=second)
        act(first)
        with pytest.raises(EdgeqError, match=message):
            act(second)
    agent.step(first, truncated=True)
    with pytest.raises(EdgeqError, match=message):
        agent.step(second)
    policy.reset()
    np.testing.assert_array_equal(policy.q_values(second), Policy.load().q_values(second))


@pytest.mark.parametrize("image", [IMAGE, FRAME])
def test_int64_pixels_give_the_same_values_and_later_floats_are_refused(image):
    policy = Policy.load()
    q_values = policy.q_values(image.astype(np.int64))
    np.testing.assert_array_equal(q_values, Policy.load().q_values(image))
    with pytest.raises(EdgeqError, match="dtype float64"):
        policy.act(image / 255)


def test_numpy_values_are_accepted_and_the_loop_resumes():
    options = {"actions": np.int64(6), "dead_band": np.int64(4), "forbid": np.array([1, 2])}
    with OnlineAgent(PONG, out="loop", seed=np.int64(1), dense_only=np.True_, **options) as agent:
        agent.step(IMAGE)
        agent.step(IMAGE, np.array([2.0]), np.False_, np.array([False]))
        agent.step(IMAGE, np.int64(3), np.True_)
        assert agent.counters.scores == [5]
        with pytest.raises(EdgeqError, match=r"reward of shape \(2,\)"):
            agent.step(IMAGE, np.ones(2))
    with OnlineAgent(out="loop") as agent:
        assert (agent.task.dead_band, agent.task.forbidden) == (4, ("FIRE", "RIGHT"))


def test_an_observation_of_none_is_accepted_only_when_terminated():
    with OnlineAgent(PONG, learn=False) as agent:
        agent.step(IMAGE)
        with pytest.raises(EdgeqError, match=r"truncated=True.*bootstrap"):
            agent.step(None, 1.0, truncated=True)
        agent.step(None, 7.0, terminated=True)
        assert agent.counters.scores == [7]
