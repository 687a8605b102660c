"""Box, MultiDiscrete and MultiBinary actions, and their exact safe action."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from scripted_envs import ScriptedEnv, register_env

from edgeq import EdgeqError
from edgeq.envs.base import Task
from edgeq.envs.factory import EnvFactory
from edgeq.envs.safety import SafetyOptions
from edgeq.online.options import LoopOptions
from edgeq.storage.model import read_task
from edgeq.utils.deserialize import convert_json

CAR = Box(np.float32([-1, 0, 0]), np.float32([1, 1, 1]))
STEERING = Box(-1, 1, (1,))
BRAKE = np.float32([0, 0, 0.8])


def open_with_actions(space, changes=None, model_task=None, meanings=None, **safety):
    env = ScriptedEnv()
    env.action_space, env.get_action_meanings = space, lambda: meanings
    name = register_env(lambda: env)
    envs = EnvFactory(name, changes or {}, model_task, SafetyOptions(**safety)).open()
    envs.reset(np.array([0]))
    return envs, env


def describe(space, changes=None, **options):
    envs, _ = open_with_actions(space, changes, **options)
    envs.close()
    return envs.task


def store_and_read(task, **changes):
    return read_task({"task": json.loads(json.dumps(asdict(task))) | changes})


@pytest.mark.parametrize(
    ("space", "bins", "count", "first", "last"),
    [
        (STEERING, None, 9, "-1", "1"),
        (CAR, None, 27, "-1/0/0", "1/1/1"),
        (Box(-0.3, 0.3, (2,), np.float64), 16, 256, "-0.3/-0.3", "0.3/0.3"),
        (Box(-1, 1, (2, 4)), None, 256, "/".join(["-1"] * 8), "/".join("1" * 8)),
        (Box(0, 2, (), np.uint8), None, 3, "0", "2"),
        (Box(np.float32([0, 5]), np.float32([1, 5])), None, 9, "0/5", "1/5"),
        (Box(1000, 1000.5, (1,)), 3, 3, "1000", "1000.5"),
        (MultiDiscrete([3, 2], start=[-1, 4]), None, 6, "-1/4", "1/5"),
        (MultiBinary([2, 2]), None, 16, "0/0/0/0", "1/1/1/1"),
        (Discrete(3, start=-1), None, 3, "-1", "1"),
    ],
)
def test_each_index_decodes_to_a_distinct_action_of_the_space(space, bins, count, first, last):
    envs, env = open_with_actions(space, {"action_bins": bins})
    task = store_and_read(envs.task)
    assert task == envs.task
    assert (len(set(task.actions)), task.actions[0], task.actions[-1]) == (count, first, last)
    for index in range(count):
        assert space.contains(action := task.decode_action(index))
        assert task.encode_action(action) == index
    envs.step(np.array([count - 1]))
    assert np.array_equal(env.last_action, task.decode_action(count - 1))
    assert isinstance(space, Discrete) or env.last_action.dtype == space.dtype
    envs.close()


def test_the_limits_and_the_midpoint_are_exact_levels():
    task = describe(Box(-0.3, 0.3, (1,), np.float64), {"action_bins": 7})
    assert [task.decode_action(index)[0] for index in (0, 3, 6)] == [-0.3, 0, 0.3]


def test_meanings_name_the_dimensions():
    task = describe(CAR, meanings=["steer", "gas", "hand brake"], forbid="steer=1/gas=1/*")
    assert task.forbidden[0] == "steer=1/gas=1/hand_brake=0"


def test_an_overridden_action_encodes_to_the_nearest_index():
    task = describe(CAR)
    assert task.actions[task.encode_action([-7, 0.4, 0.8])] == "-1/0.5/1"
    with pytest.raises(EdgeqError, match="one number for each dimension"):
        task.encode_action([0, 1])
    with pytest.raises(EdgeqError, match="index must be from 0 to 26, not -1"):
        task.decode_action(-1)


def test_a_task_without_a_first_action_takes_it_from_numbered_actions():
    assert Task("", ("4", "5"), ()).decode_action(1) == 5
    assert Task("", ("10", "50"), ()).decode_action(1) == 1


@pytest.mark.parametrize(
    ("space", "changes", "message"),
    [
        (Box(-np.inf, 1, (1,)), {}, "unbounded.*finite low and high"),
        (CAR, {"action_bins": 7}, "343 actions.*--action-bins 6"),
        (CAR, {"action_bins": 1}, "action_bins must be a whole number from 2"),
        (Box(-1, 1, (9,)), {}, "512 actions.*ActionWrapper"),
        (MultiBinary(12), {}, "4,096 actions.*ActionWrapper"),
        (Discrete(3), {"action_bins": 3}, "divides only a Box"),
        (Dict(steer=STEERING), {}, "Dict actions"),
    ],
)
def test_an_unusable_action_space_gets_the_fix(space, changes, message):
    with pytest.raises(EdgeqError, match=message):
        describe(space, changes)


@pytest.mark.parametrize("safe_action", ["0,0,0.8", [0, 0, 0.8], BRAKE])
def test_safe_values_are_sent_exactly_and_inherited(safe_action):
    envs, env = open_with_actions(CAR, safe_action=safe_action)
    envs.close()
    assert (env.last_action.tolist(), env.last_action.dtype) == (BRAKE.tolist(), np.float32)
    task = store_and_read(envs.task)
    assert task.safe_action is None
    assert np.array_equal(task.get_safe_env_action(), BRAKE)

    envs, env = open_with_actions(CAR, {"delay": 1}, task)
    envs.step(np.array([26]))  # the delay's queue starts with the safe action
    assert np.array_equal(env.last_action, BRAKE)
    envs.step(np.array([26]))
    assert env.last_action.tolist() == [1, 1, 1]
    envs.close()
    assert np.array_equal(env.last_action, BRAKE)


def test_a_loop_stores_safe_values():
    stored = LoopOptions(safe_action=[0, 0, 0.8]).to_stored_dict()
    task = convert_json(stored, LoopOptions).safety.constrain(describe(CAR))
    assert np.array_equal(task.get_safe_env_action(), BRAKE)


def test_a_box_has_no_default_safe_action():
    envs, env = open_with_actions(CAR)
    envs.close()
    assert (env.last_action, envs.task.get_safe_env_action()) == (None, None)


def test_on_a_grid_a_number_is_a_value_and_not_an_index():
    task = describe(STEERING, safe_action=0, forbid="1,-0.50")
    assert (task.safe_action, task.safe_index, task.forbidden) == ("0", 4, ("1", "-0.5"))


@pytest.mark.parametrize(
    ("safety", "message"),
    [
        ({"safe_action": 3}, "one number for each dimension"),
        ({"safe_action": "STOP"}, "one number for each dimension"),
        ({"safe_action": "0,0,nan"}, "one number for each dimension"),
        ({"safe_action": "0,0,1.5"}, r"outside the action space.*-1\.\.1, 0\.\.1, 0\.\.1"),
        ({"forbid": "0/0/0.8"}, "unknown action.*-1 0 1 / 0 0.5 1 / 0 0.5 1"),
        ({"forbid": "*/*/*"}, "every action is forbidden"),
    ],
)
def test_an_invalid_safe_or_forbidden_action_is_refused(safety, message):
    with pytest.raises(EdgeqError, match=message):
        describe(CAR, **safety)


def test_a_model_keeps_its_bins_and_refuses_other_limits():
    task = describe(STEERING, {"action_bins": 3})
    assert describe(STEERING, model_task=task).actions == ("-1", "0", "1")
    with pytest.raises(EdgeqError, match="action_bins 3, not 5; leave out --action-bins"):
        describe(STEERING, {"action_bins": 5}, model_task=task)
    with pytest.raises(EdgeqError, match="trained with the actions"):
        describe(Box(-2, 2, (1,)), model_task=task)


def test_a_damaged_grid_is_refused_when_read():
    task = describe(CAR)
    grid = asdict(task.action_grid)
    for changes in (
        {"safe_values": [0, 0, 9]},
        {"safe_values": [0]},
        {"action_grid": grid | {"shape": [2]}},
        {"action_grid": grid | {"dtype": "int8"}},
        {"action_grid": grid | {"dtype": "object"}},
        {"action_grid": asdict(replace(task.action_grid, levels=((0.0, 1.0),) * 3))},
    ):
        with pytest.raises(ValueError, match="action"):
            store_and_read(task, **changes)
