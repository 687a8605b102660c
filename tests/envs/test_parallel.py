"""A slow simulator moves to worker processes, where it behaves as it does in one."""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, wait_for
from slow_envs import CRASH, DRIVE, HANG, RAISE, read_logs

from edgeq import EdgeqError
from edgeq.envs.factory import EnvFactory
from edgeq.envs.safety import SafetyOptions
from edgeq.utils.errors import format_user_traceback
from edgeq.utils.signals import StopRequested, handle_stop_signals

SIMULATOR, STOPPED = "slow_envs:Simulator-v0", ["0.1", "close"]


@pytest.fixture(autouse=True)
def short_trial(monkeypatch):
    monkeypatch.setattr("edgeq.envs.parallel.TRIAL_SECONDS", 0.001)
    monkeypatch.setattr("edgeq.envs.parallel.get_cpu_count", lambda: 2)
    monkeypatch.setenv("EDGEQ_MAX_WORKERS", "2")
    yield
    assert multiprocessing.active_children() == []


def open_simulator(copies=3, step_timeout=None, **env_args):
    safety = SafetyOptions(safe_action=[0.1], step_timeout=step_timeout)
    return closing(EnvFactory(SIMULATOR, {"env_args": env_args}, safety=safety).open(copies))


def drive(envs, step_count=2):
    steps = [envs.reset(np.arange(envs.copies))]
    envs.pause()
    actions = np.random.default_rng(0).integers(4, 9, (step_count, envs.copies))
    return steps + [envs.step(row) for row in actions]


def read_worker_logs():
    return [log for pid, logs in read_logs().items() if pid != os.getpid() for log in logs]


def test_workers_give_the_same_steps_and_the_exact_safe_action(monkeypatch):
    with open_simulator() as envs:
        parallel = drive(envs, 20)
        envs.pause()
        assert [log[-1] for log in read_worker_logs()] == ["0.1"] * 3
    assert len(read_logs()) == 3
    assert [log[-2:] for logs in read_logs().values() for log in logs] == [STOPPED] * 6
    assert [log.count("0.1") for log in read_worker_logs()] == [2] * 3

    monkeypatch.setenv("EDGEQ_MAX_WORKERS", "0")
    with open_simulator() as envs:
        np.testing.assert_equal(parallel, drive(envs, 20))
    assert len(read_logs()) == 3


@pytest.mark.parametrize(("copies", "slow_step_seconds"), [(1, 0), (3, 60)])
def test_a_single_or_fast_environment_stays_in_process(copies, slow_step_seconds, monkeypatch):
    monkeypatch.setattr("edgeq.envs.parallel.SLOW_STEP_SECONDS", slow_step_seconds)
    with open_simulator(copies) as envs:
        drive(envs, 5)
    assert list(read_logs()) == [os.getpid()]


def test_a_simulator_with_state_in_this_process_stays_in_it(monkeypatch, caplog):
    monkeypatch.setattr("slow_envs.BRIGHTNESS", 100)
    with open_simulator() as envs, caplog.at_level(logging.INFO, "edgeq"):
        step = drive(envs)[-1]
        assert multiprocessing.active_children() == []
    assert envs.task.observation_spec.get_luma(step.frames).min() >= 100
    assert "other results in a new process" in caplog.text


def test_a_simulator_that_a_worker_cannot_open_stays_in_process(caplog):
    with open_simulator(only_pid=os.getpid()) as envs, caplog.at_level(logging.INFO, "edgeq"):
        assert len(drive(envs, 3)) == 4
    assert "stays in one process, as a worker failed: the license is in use" in caplog.text


def test_an_unseeded_simulator_restarts_its_episodes_and_reports_a_dead_worker():
    with open_simulator(is_seeded=False) as envs:
        assert drive(envs)[-1].first.all()
        with pytest.raises(EdgeqError, match=r"worker process .* ended \(signal 9"):
            envs.step(np.array([CRASH, DRIVE, DRIVE]))
    assert sorted(log[-2:] == STOPPED for log in read_worker_logs()) == [False] + [True] * 5


def test_an_error_and_a_timeout_in_a_worker_are_reported_as_in_process():
    with open_simulator(step_timeout=0.5) as envs:
        drive(envs)
        envs.reset(np.arange(3))
        with pytest.raises(KeyError, match="no such track") as raised:
            envs.step(np.array([DRIVE, RAISE, DRIVE]))
        assert "slow_envs.py" in format_user_traceback(raised.value).splitlines()[0]
        envs.reset(np.arange(3))
        with pytest.raises(EdgeqError, match=r"step\(\) did not return in 0.5 s"):
            envs.step(np.array([DRIVE, HANG, DRIVE]))
    assert [log[-2:] for log in read_worker_logs()] == [STOPPED] * 3


def test_sigterm_to_every_process_is_a_stop_request():
    with handle_stop_signals(), open_simulator() as envs:
        drive(envs)
        for process in multiprocessing.active_children():
            process.terminate()
            process.join()
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(StopRequested):
            envs.step(np.full(3, DRIVE))
    assert [log[-2:] for log in read_worker_logs()] == [STOPPED] * 3


def test_an_error_after_a_stop_signal_is_a_stop_request(monkeypatch):
    def step_after_ctrl_c(*_):
        signal.raise_signal(signal.SIGINT)
        raise ConnectionError("the simulator's process exited")

    with handle_stop_signals(), open_simulator(1) as envs:
        drive(envs)
        with monkeypatch.context() as patch:
            patch.setattr("slow_envs.Simulator.step", step_after_ctrl_c)
            with pytest.raises(StopRequested):
                envs.step(np.array([DRIVE]))


SCRIPT = """
import contextlib, gymnasium, numpy as np, slow_envs
from edgeq.envs import factory, parallel, safety

class ScriptSimulator(slow_envs.Simulator):
    pass

print("started")
parallel.TRIAL_SECONDS, parallel.get_cpu_count = 0.001, lambda: 2
gymnasium.register("Script-v0", ScriptSimulator)
envs = factory.EnvFactory("Script-v0", safety=safety.SafetyOptions(safe_action=0.1)).open(2)
with contextlib.suppress(KeyboardInterrupt), contextlib.closing(envs):
    envs.reset(np.arange(2))
    envs.step(np.array([slow_envs.DRIVE] * 2))
    envs.step(np.array([slow_envs.HANG, slow_envs.DRIVE]))
"""


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, -15)])
def test_a_signal_stops_the_workers_of_a_script_without_a_main_guard(signal_number, status):
    Path("script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, "script.py"],
        env={"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        process_group=0,
    ) as process:
        wait_for(lambda: any("-1.0" in log for log in read_worker_logs()), process)
        # Ctrl-C reaches the whole process group, and `kill` only the parent.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        output = process.communicate(timeout=60)[0]
    assert (process.returncode, output.replace("started\n", "", 1)) == (status, "")
    assert [log[-2:] for log in read_worker_logs()] == [STOPPED] * 4
