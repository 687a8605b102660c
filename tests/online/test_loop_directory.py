"""A loop's directory: creating it, resuming from it, and reporting problems in it."""

import json
import resource
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from helpers import CATCH, PONG, cli, in_process
from online_helpers import get_trainer, read_files, wait_for_learner
from released import unpack

import edgeq
from edgeq import EdgeqError, OnlineAgent
from edgeq.replay import ReplayBuffer
from edgeq.storage.loop_directory import LoopDirectory

FRAME = np.zeros((84, 84), np.uint8)


def run_loop(model=None, steps=10, **options):
    return edgeq.run(model, learn=True, out="loop", steps=steps, **{"env": CATCH} | options)


@pytest.mark.parametrize("name", ["start.demos", "base.edgeq"])
def test_a_users_file_in_a_new_loop_directory_is_kept(catch_bundle, name):
    Path("loop").mkdir()
    Path("loop", name).write_bytes(b"mine")
    with pytest.raises(EdgeqError, match="new or empty"):
        run_loop(catch_bundle)
    assert read_files("loop") == {Path("loop", name): b"mine"}


@pytest.mark.parametrize("name", ["start.demos", "policy.onnx"])
def test_a_users_file_in_a_new_run_directory_is_kept(name):
    Path("run").mkdir()
    Path("run", name).write_bytes(b"mine")
    with pytest.raises(EdgeqError, match="new or empty"):
        edgeq.train(CATCH, out="run", steps=32)
    assert read_files("run") == {Path("run", name): b"mine"}


def test_a_start_that_was_killed_restarts_without_its_demonstrations(catch_bundle):
    Path("given.demos").write_bytes(b"given")
    LoopDirectory(Path("loop")).begin(PONG, Path("given.demos"))  # all that precedes loop.json
    assert run_loop(catch_bundle).steps == 10
    assert Path("loop/base.edgeq").read_bytes() == catch_bundle.read_bytes()
    assert not [*Path("loop").glob("*.demos"), *Path("loop").glob(".*")]


def test_a_users_file_beside_a_killed_start_is_kept(catch_bundle):
    LoopDirectory(Path("loop")).begin(catch_bundle, None)
    Path("loop/start.demos").write_bytes(b"mine")
    with pytest.raises(EdgeqError, match="new or empty"):
        run_loop(catch_bundle)
    assert Path("loop/start.demos").read_bytes() == b"mine"


def test_a_loop_resumes_only_with_its_own_environment():
    with OnlineAgent(PONG, out="loop", buffer=100) as agent:
        task = agent.task
    files = read_files("loop")
    with pytest.raises(EdgeqError, match="has been learning Pong, not SpaceInvaders"):
        OnlineAgent(out="loop", task=replace(task, env="SpaceInvaders"))
    assert read_files("loop") == files
    for env in ("ALE/Pong-v5", "simulator:Arm-v0", "robot:Arm-v0"):
        OnlineAgent(out="loop", task=replace(task, env=env)).close()


@pytest.mark.parametrize("release", ["current", "0.2.0"])
def test_a_loop_whose_checkpoints_were_deleted_is_refused(catch_bundle, release):
    if release == "current":
        run_loop(catch_bundle)
    else:
        unpack("release-0.2.0.tar.xz")
    shutil.rmtree("loop/checkpoints")
    files = read_files("loop")
    for command in ("run --learn --steps 5 --out loop", "export loop"):
        result = in_process(*command.split(), "--env", CATCH)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert "checkpoints of loop are missing" in result.stderr
    assert read_files("loop") == files


def test_a_loop_that_was_killed_before_its_first_save_restarts(catch_bundle):
    with OnlineAgent(catch_bundle, out="live") as agent:
        for _ in range(20):
            agent.step(FRAME)
        wait_for_learner(agent)
        shutil.copytree("live", "loop")
    assert Path("loop/status.json").exists()
    assert run_loop().steps == 10


@contextmanager
def simulate_full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_resume_on_a_full_disk_acts_and_saves_its_new_options_later(catch_bundle):
    run_loop(catch_bundle)
    with simulate_full_disk():
        result = in_process(*f"run --learn --out loop --env {CATCH} --steps 30 --seed 1".split())
        agent = OnlineAgent(out="loop", epsilon=0.5)
        agent.step(FRAME)
    assert "still acting" in result.stderr
    assert (result.returncode, "free space" in result.stderr.splitlines()[-1]) == (1, True)
    agent.close()
    assert edgeq.status("loop").saved_steps == 11
    assert json.loads(Path("loop/loop.json").read_text())["options"] == {"epsilon": 0.5}


def test_a_step_that_replay_rejects_is_named_and_is_the_only_one_lost(catch_bundle, monkeypatch):
    add = ReplayBuffer.add

    def add_except_frame_5(replay, frames, *arguments, **options):
        if frames.max() == 5:
            raise MemoryError("no room")
        add(replay, frames, *arguments, **options)

    with OnlineAgent(catch_bundle, out="loop") as agent:
        replay = get_trainer(agent).replay
        monkeypatch.setattr(ReplayBuffer, "add", add_except_frame_5)
        for level in range(20):
            agent.step(FRAME + level)
    (problem,) = edgeq.status("loop").problems
    assert "Replay rejected a step (no room)" in problem
    assert replay.rows == 19
    windows = replay.sample(500, np.random.default_rng(0)).next_windows
    assert np.diff(windows[:, :, 0, 0].astype(int)).max() == 1


@pytest.mark.parametrize("setup", ["", "logging.basicConfig()"])
def test_an_agents_warning_reaches_stderr_once(catch_bundle, setup):
    script = f"""
import logging, edgeq
{setup}
with edgeq.OnlineAgent({str(catch_bundle)!r}), edgeq.OnlineAgent({str(catch_bundle)!r}):
    logging.getLogger("edgeq.online.learner_thread").warning("a problem")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.count("a problem") == 1


def test_the_command_line_prints_a_warning_once(catch_bundle):
    command = ("run", catch_bundle, "--learn", "--env", CATCH, "--hz", 100, "--steps", 2)
    assert cli(*command, cwd=".").stderr.count("No action will be sent") == 1


def test_a_loop_saves_and_resumes_while_the_clock_jumps(catch_bundle, monkeypatch):
    for index, unix_time in enumerate([4e9, 0.0, 1.7e9, 86_400.0], 1):
        clock = SimpleNamespace(time=partial(float, unix_time), monotonic=time.monotonic)
        for module in ("loop_session", "learning_session", "learner_thread"):
            monkeypatch.setattr(f"edgeq.online.{module}.time", clock)
        run_loop(catch_bundle, steps=10 * index)
        status = edgeq.status("loop")
        assert (status.saved_steps, status.saved_at) == (10 * index, unix_time)


def test_a_second_start_of_a_running_loop_opens_no_environment():
    with (
        OnlineAgent(PONG, learn=False, out="loop"),
        mock.patch("edgeq.envs.factory.EnvFactory.open") as open_environment,
        pytest.raises(EdgeqError, match="another edgeq is using loop"),
    ):
        edgeq.run(out="loop")
    open_environment.assert_not_called()
