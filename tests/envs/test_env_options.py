"""Constructor arguments, action repeat and rendering, from the command line to a stored task."""

import json
from contextlib import closing
from dataclasses import asdict

import gymnasium
import numpy as np
import pytest
from helpers import in_process
from scripted_envs import CountingEnv, ScriptedEnv, register_env

import edgeq
from edgeq import EdgeqError
from edgeq.cli.main import app
from edgeq.envs.factory import open_envs, open_task_env
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.model import read_task


class RenderedEnv(gymnasium.Env):
    """Observes no image. Step t pays t and renders `level + t`. Episodes have five steps."""

    observation_space = gymnasium.spaces.Discrete(6)
    action_space = gymnasium.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, level=0, render_mode=None):
        self.level, self.render_mode = level, render_mode

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return self.step_count, self.step_count, self.step_count == 5, False, {}

    def render(self):
        if self.render_mode != "rgb_array":
            return None
        return np.full((48, 64, 3), self.level + self.step_count, np.uint8)


RENDERED = register_env(RenderedEnv)
OPTIONS = {"render": True, "action_repeat": 3, "env_args": {"level": 100}, "color": False}


def describe(name, **changes):
    with closing(open_envs(name, 1, changes)) as envs:
        return read_task({"task": json.loads(json.dumps(asdict(envs.task)))})


def test_a_stored_task_repeats_actions_and_renders_with_no_options():
    task = describe(RENDERED, **OPTIONS)
    assert str(task) == f"{RENDERED}, level=100, rendered, action repeat 3"
    assert (task.step_seconds, task.is_atari) == (3 / 20, False)
    with closing(open_task_env(task, None)) as envs:
        steps = [envs.reset(np.array([0])), *(envs.step(np.array([0])) for _ in range(3))]
        assert envs.task == task
    assert [step.frames.max() for step in steps] == [100, 103, 105, 100]
    assert [step.rewards[0] for step in steps] == [0, 1 + 2 + 3, 4 + 5, 0]
    assert [step.last[0] for step in steps] == [False, False, True, False]


@pytest.mark.parametrize(("entry_point", "renders"), [(RenderedEnv, True), (ScriptedEnv, False)])
def test_another_environment_keeps_the_repeat_but_not_the_arguments(entry_point, renders):
    def create_env(**arguments):
        env = entry_point(**arguments)
        env.action_space = RenderedEnv.action_space
        return env

    with closing(open_task_env(describe(RENDERED, **OPTIONS), register_env(create_env))) as envs:
        assert (envs.task.action_repeat, envs.task.env_args, envs.task.render) == (3, {}, renders)


def test_given_arguments_update_the_stored_ones():
    task = describe(RENDERED, **OPTIONS)
    with closing(open_task_env(task, None, {"env_args": {"max_episode_steps": 1}})) as envs:
        envs.reset(np.array([0]))
        step = envs.step(np.array([0]))
    assert (step.frames.max(), step.last[0], step.terminal[0]) == (101, True, False)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (RENDERED, {}, "add --render"),
        (RENDERED, {"env_args": {"levl": 1}}, "leave out --env-arg levl"),
        (RENDERED, {"env_args": {"level": object()}}, r"env_args\['level'\] holds a object"),
        (RENDERED, {"env_args": "level=1"}, "env_args must be a dict"),
        (RENDERED, {"render": True, "env_args": {"render_mode": "human"}}, "--render needs"),
        (RENDERED, {"action_repeat": 0}, "action_repeat must be a whole number from 1"),
        (RENDERED, {"full_frames": True, "color": True}, "leave out --color"),
        (register_env(ScriptedEnv), {"render": True}, "--render needs a constructor"),
        (register_env(lambda **_: ScriptedEnv()), {"render": True}, "returned no image"),
        ("Pong", {"color": True}, "leave out --color, or name its Gymnasium environment"),
        ("Pong", {"env_args": {"mode": 1}}, "leave out --env-arg"),
    ],
)
def test_an_unusable_option_gets_the_fix(name, changes, message):
    with pytest.raises(EdgeqError, match=message):
        describe(name, **changes)


def test_atari_takes_a_repeat_and_a_frame_size():
    task = describe("Pong", action_repeat=1, frame_size="64x48", color=False)
    assert str(task) == "Pong, frames 64x48, skip 1, up to 30 no-ops, no pooling, sticky 0"
    with closing(open_task_env(task, None)) as envs:
        assert (envs.task, envs.reset(np.array([0])).frames.shape) == (task, (1, 48, 64))


def test_env_arg_takes_a_toml_literal_or_a_string():
    literals = ["a=1", "b=0.5", "c=False", "d=[1, 2]", "e={x=true}", "f=/dev/a=b", "g='3'"]
    arguments = [f"--env-arg={literal}" for literal in [*literals, "h=2020-01-01"]]
    context = app.commands["eval"].make_context("eval", arguments, **app.context_settings)
    expected = {"a": 1, "b": 0.5, "c": False, "d": [1, 2], "e": {"x": True}, "f": "/dev/a=b"}
    assert context.params["env_args"] == expected | {"g": "3", "h": "2020-01-01"}
    assert "--env-arg takes KEY=VALUE" in in_process("eval", "--env-arg", "level").stderr


def test_a_recording_stores_the_options_and_refuses_conflicting_ones():
    command = ["demos", "record", "--random", "--episodes", 1, "--out", "a.demos"]
    options = ["--env", RENDERED, "--render", "--action-repeat", 3, "--env-arg", "level=100"]
    assert in_process(*command, *options, "--gray").returncode == 0
    assert in_process(*command).returncode == 0
    demos = DemoFile(edgeq.demos_info("a.demos").path)
    assert (demos.task, len(demos.summaries)) == (describe(RENDERED, **OPTIONS), 2)
    assert "choose another --out" in in_process(*command, "--env-arg", "level=1").stderr
    with pytest.raises(EdgeqError, match="action_repeat 3, not 2; leave out --action-repeat"):
        edgeq.train(demos="a.demos", action_repeat=2)


def test_each_device_command_passes_constructor_arguments():
    def create_env(shape):
        env = CountingEnv(tuple(shape))
        env.action_space = gymnasium.spaces.Discrete(6)
        env.get_action_meanings = lambda: ["NOOP", "FIRE", "RIGHT", "LEFT", "RIGHTFIRE", "LEFTFIRE"]
        return env

    options = ["--env", register_env(create_env), "--env-arg", "shape=[210, 160, 4]"]
    for command in (["eval", "--episodes", 1], ["run", "--steps", 2]):
        result = in_process(*command, *options, "--pixel-format", "BGRA")
        assert "shape=[210, 160, 4]" in result.stdout, result.stderr
