"""What a user's environment declares and returns is read correctly, or refused by name."""

import re

import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import FrameStackObservation, GrayscaleObservation, TimeLimit
from helpers import in_process
from scripted_envs import (
    IMAGE,
    SHAPE,
    CountingEnv,
    ForwardingRotated,
    NamedEnv,
    NamedRotated,
    Renumbered,
    Rotated,
    ScriptedEnv,
    open_env,
    register_env,
    step_once,
)

from edgeq import EdgeqError

INNER_NAMES, OUTER_NAMES = ("STOP", "LEFT", "RIGHT"), ("LEFT", "RIGHT", "STOP")
NUMBERS = ("0", "1", "2")


@pytest.mark.parametrize(
    ("env", "names", "unwrapped_names"),
    [
        (TimeLimit(NamedEnv(), 5), INNER_NAMES, INNER_NAMES),
        (TimeLimit(NamedRotated(NamedEnv()), 5), OUTER_NAMES, INNER_NAMES),
        (NamedRotated(Rotated(ScriptedEnv())), OUTER_NAMES, NUMBERS),
        (Rotated(NamedEnv()), NUMBERS, INNER_NAMES),
        (Rotated(NamedRotated(NamedEnv())), NUMBERS, INNER_NAMES),
        (ForwardingRotated(NamedEnv()), NUMBERS, INNER_NAMES),
        (Renumbered(NamedEnv()), ("1", "2", "3"), INNER_NAMES),
    ],
)
def test_action_names_describe_the_outermost_actions(env, names, unwrapped_names):
    envs = open_env(env)
    assert (envs.task.actions, envs.task.unwrapped_actions) == (names, unwrapped_names)


def test_stop_reaches_the_inner_environment_through_an_action_wrapper():
    envs = open_env(NamedRotated(env := NamedEnv()))
    envs.send(envs.task.actions.index(envs.task.action_spec.idle_action))
    assert INNER_NAMES[env.last_action] == "STOP"


@pytest.mark.parametrize(
    "shape", [(72, 128, 3), (64, 48, 3), (48, 64), (48, 64, 4), (48, 64, 3, 1), (84, 84), ()]
)
def test_an_observation_of_an_undeclared_shape_is_refused(shape):
    env = ScriptedEnv(observation := np.zeros(shape, np.uint8))
    message = re.escape(f"returned an observation of shape {shape}; expected shape {SHAPE}")
    with pytest.raises(EdgeqError, match=rf"v0\.step\(\) {message}"):
        step_once(env)
    env.reset_observation = observation
    with pytest.raises(EdgeqError, match=rf"v0\.reset\(\) {message}"):
        open_env(env)


def test_a_gray_observation_may_omit_its_channel_axis():
    env = ScriptedEnv(IMAGE[..., 0])
    env.observation_space = Box(0, 255, (48, 64, 1), np.uint8)
    env.reset_observation = IMAGE[..., :1]
    assert (step_once(env).frames == 100).all()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int64])
def test_integer_pixels_are_accepted_from_a_box_without_a_dtype(dtype):
    env = ScriptedEnv(IMAGE.astype(dtype))
    env.observation_space = Box(0, 255, SHAPE)
    envs = open_env(env)
    assert (envs.task.observation_spec.get_luma(envs.step(np.array([0])).frames) == 100).all()
    assert envs.get_image().dtype == np.uint8


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"observation": IMAGE / 255}, "dtype float64"),
        ({"observation": IMAGE > 0}, "dtype bool"),
        ({"observation": np.full(SHAPE, 256)}, "values in 256..256"),
        ({"observation": np.full(SHAPE, -1)}, "values in -1..-1"),
        ({"observation": None}, "observation None"),
        ({"observation": None, "truncated": True}, "truncated=True.*bootstrap"),
        ({"reward": np.ones(2)}, r"reward of shape \(2,\)"),
        ({"reward": np.array([np.nan])}, "reward nan"),
        ({"reward": None}, "reward None"),
        ({"terminated": np.ones(2, bool)}, r"terminated of shape \(2,\)"),
    ],
)
def test_an_unusable_step_result_is_named(result, message):
    with pytest.raises(EdgeqError, match=rf"v0\.step\(\) returned .*{message}"):
        step_once(ScriptedEnv(**result))


@pytest.mark.parametrize("reward", [np.array([1.0]), np.int64(1), np.True_, np.array(1), [1]])
def test_numpy_rewards_and_flags_are_accepted(reward):
    step = step_once(ScriptedEnv(IMAGE, reward, np.array([False]), np.True_))
    assert (step.rewards[0], step.terminal[0], step.last[0]) == (1, False, True)


def test_a_terminal_observation_of_none_repeats_the_last_frame():
    envs = open_env(ScriptedEnv(None, 2.0, terminated=True))
    step = envs.step(np.array([0]))
    assert (step.rewards[0], step.terminal[0], step.frames.min()) == (2, True, 100)
    assert envs.get_image().shape == SHAPE


@pytest.mark.parametrize("depth", [1, 3, 4])
@pytest.mark.parametrize("wrap", [GrayscaleObservation, lambda env: env])
def test_a_frame_stacking_wrapper_is_named_and_no_transposition_is_advised(depth, wrap):
    with pytest.raises(EdgeqError, match="remove its FrameStackObservation") as raised:
        open_env(FrameStackObservation(wrap(ScriptedEnv()), depth))
    assert "transpose" not in str(raised.value)


@pytest.mark.parametrize("shape", [(4, 48, 64), (48, 64, 12)])
def test_a_shape_that_may_be_a_stack_gets_advice_on_stacking(shape):
    with pytest.raises(EdgeqError, match="remove any frame stacking"):
        open_env(CountingEnv(shape))


def test_a_missing_constructor_argument_gets_one_line():
    result = in_process("train", register_env(CountingEnv), "--steps", 64)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert line.endswith("add --env-arg shape=VALUE")


def test_a_type_error_inside_a_constructor_keeps_the_users_traceback():
    def create_env():
        return len(3)

    result = in_process("train", register_env(create_env), "--steps", 64)
    assert "in create_env" in result.stderr
    assert result.stderr.endswith("raised TypeError: object of type 'int' has no len()\n")
