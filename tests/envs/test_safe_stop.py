"""Every command that steps an environment stops it, keeps its rate and obeys `forbid`."""

import itertools
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, in_process, start, wait_for
from robot_envs import LOG, read_log

import edgeq
from edgeq import EdgeqError
from edgeq.envs.factory import EnvFactory
from edgeq.envs.safety import SafetyOptions
from edgeq.replay.factory import create_replay
from edgeq.specs import DQN_FRAMES
from edgeq.storage.bundle import read_bundle, write_bundle
from edgeq.storage.run_directory import RunDirectory

ROVER, HANGING = "robot_envs:Rover-v0", "robot_envs:HangingRover-v0"
SINGLE = {"copies": 1, "learning_starts": 32, "batch_size": 4}


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    monkeypatch.setattr("edgeq.training.warm_up.WARM_UP_STEPS", 33)


@pytest.fixture(scope="module")
def rover_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory := tmp_path_factory.mktemp("rover"))
        edgeq.train(ROVER, steps=48, out="run", **SINGLE)
        edgeq.export("run", episodes=0, out="rover.edgeq")
    return directory


def open_rover(name=ROVER, copies=1, **options):
    return closing(EnvFactory(name, safety=SafetyOptions(**options)).open(copies))


def load_replay(path):
    directory = RunDirectory(Path(path))
    checkpoints, replay = (
        directory.open_checkpoints(),
        create_replay(directory.read().settings, DQN_FRAMES),
    )
    checkpoints.restore(checkpoints.read_newest(), replay)
    return replay


@pytest.mark.parametrize(
    "command",
    [
        "train --steps 40 --set copies=1 --set learning_starts=32 --set eval_every=20",
        "eval {}/rover.edgeq --episodes 2 --epsilon 0.5",
        "export {}/run --episodes 1",
        "profile {}/rover.edgeq --buffer 100 --real-steps 40 --updates 1",
        "imitate dagger --start {0}/run --expert {0}/rover.edgeq --rounds 2 --set round_updates=1",
        "demos record --random --episodes 2",
        "demos record {}/rover.edgeq --episodes 1",
        "run {}/rover.edgeq --steps 5",
    ],
    ids=lambda command: command.split(" {")[0].split(" -")[0],
)
def test_each_command_ends_with_the_safe_action_and_takes_no_forbidden_one(
    command, rover_files, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    options = ("--env", ROVER, "--safe-action", "slow", "--forbid", "SLOW,FAST", "--hz", 1000)
    done = in_process(*command.format(rover_files).split(), *options)
    assert done.returncode == 0, done.stderr
    assert "FAST" not in read_log()
    sessions = [entries.split() for entries in " ".join(read_log()).split("close")]
    assert sessions.pop() == []
    assert {entries[-1] for entries in sessions if entries} == {"SLOW"}
    assert read_log().count("STOP") >= 5


def test_one_instance_trains_and_is_stopped_before_each_pause():
    result = edgeq.train(ROVER, steps=10, eval_every=5, eval_games=1, forbid="STOP", **SINGLE)
    commands = "".join({"reset": "r", "STOP": "s", "close": "c"}.get(e, ".") for e in read_log())
    episode = "r" + "." * 10
    assert commands == episode * 3 + "s" + ("r.....s" + episode + "s") * 2 + "c"
    assert len(result.random_scores) == 3


def test_evaluation_on_the_only_instance_ends_without_episodes(monkeypatch, caplog):
    monkeypatch.setattr("edgeq.training.dqn._MAX_EVALUATION_STEPS", 20)
    with caplog.at_level("INFO", "edgeq"):
        result = edgeq.train("robot_envs:EndlessRover-v0", steps=8, eval_every=4, **SINGLE)
    assert (result.steps, result.random_scores) == (8, [])
    assert caplog.text.count("no evaluation episode ended") == 2


def test_a_save_in_real_time_is_a_pause_that_replay_does_not_span(monkeypatch):
    is_due = property(lambda run: run.counters.steps % 4 == 0)
    monkeypatch.setattr("edgeq.training.run_state.RunState.is_save_due", is_due)
    result = edgeq.train(ROVER, steps=30, hz=1000, forbid="STOP", n_step=1, **SINGLE)
    assert read_log().count("STOP") >= 1 + 7 + 1
    batch = load_replay(result.path).sample(200, np.random.default_rng(0))
    assert (batch.next_windows[:, -1] == batch.windows[:, -1] + 1).all()


def test_a_resumed_run_keeps_its_rate_and_its_constraints_and_plays_no_warm_up():
    edgeq.train(ROVER, steps=4, hz=1000, forbid="FAST", safe_action="SLOW", out="run", **SINGLE)
    LOG.unlink()
    assert edgeq.train(ROVER, steps=9, out="run").hz == 1000
    assert len(read_log()) == 1 + 1 + 5 + 2  # a probe's close, reset, steps, safe action and close
    assert "FAST" not in read_log()
    assert read_log()[-2:] == ["SLOW", "close"]
    assert edgeq.train(ROVER, steps=10, out="run", hz=float("inf")).hz is None


def test_an_error_stops_the_robot_and_saves_the_run():
    with pytest.raises(TimeoutError):
        edgeq.train("robot_envs:FailingRover-v0", out="run", forbid="STOP", **SINGLE)
    assert read_log()[-2:] == ["STOP", "close"]
    assert len(load_replay("run")) == 200 - 1 - 31  # all but the failed step and the warm-up


def test_a_step_that_times_out_is_named_with_its_option(rover_files, monkeypatch):
    monkeypatch.setattr("edgeq.envs.watchdog.STEP_SECONDS", 1)
    for options, seconds in (({}, 1), ({"step_timeout": 1.5}, 1.5)):
        with pytest.raises(EdgeqError, match=rf"did not return in {seconds} s; .* --step-timeout"):
            edgeq.run(rover_files / "rover.edgeq", env=HANGING, forbid="STOP", **options)
        assert read_log()[-2:] == ["STOP", "close"]


def test_the_timeout_applies_to_each_instance(monkeypatch):
    monkeypatch.setattr("robot_envs.Rover.write_log", lambda *_: time.sleep(0.03))
    with open_rover("robot_envs:SimulatedRover-v0", 50, step_timeout=1) as envs:
        envs.reset(np.arange(50))
        assert envs.step(np.ones(50, int)).rewards.sum() == 50


def has_hung():
    return sum(entry not in ("reset", "close") for entry in read_log()) >= 100


@pytest.mark.parametrize("command", ["train", "demos record --random --episodes 99"])
def test_sigterm_ends_a_hung_step(command, tmp_path):
    if command == "train":  # resumed, so that the hang comes after the warm-up
        edgeq.train(HANGING, steps=1, out="run", forbid="STOP", **SINGLE)
        command += " --out run --steps 1k"
        LOG.unlink()
    process = start(*command.split(), "--env", HANGING, "--forbid", "STOP", cwd=tmp_path)
    wait_for(lambda: has_hung() and read_log()[-1] != "STOP", process)
    process.terminate()
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, read_log()[-2:]) == (130, ["STOP", "close"])
    if Path("run").exists():
        assert len(load_replay("run")) == 100


def test_sigterm_stops_the_robot_of_a_python_caller(rover_files):
    script = f"import edgeq; edgeq.evaluate('{rover_files}/run', env='{HANGING}', forbid='STOP')"
    process = subprocess.Popen([sys.executable, "-c", script], env={"PYTHONPATH": ROOT / "tests"})
    wait_for(has_hung, process)
    process.terminate()
    assert (process.wait(60), read_log()[-2:]) == (-signal.SIGTERM, ["STOP", "close"])


def test_a_stall_sends_the_safe_action_and_a_pause_suspends_the_watchdog(monkeypatch):
    monkeypatch.setattr("edgeq.envs.watchdog.STALL_SECONDS", 0.2)
    with open_rover(hz=1000) as envs:
        envs.reset(np.array([0]))
        deadline = time.monotonic() + 60
        while "STOP" not in read_log() and time.monotonic() < deadline:
            time.sleep(0.01)
        envs.step(np.array([1]))
        assert envs.follows_safe_action
        envs.closes_on_stall = True
        envs.pause()
        time.sleep(0.5)
        envs.step(np.array([1]))
    assert read_log() == ["reset", "STOP", "FAST", "STOP", "FAST", "STOP", "close"]


def test_every_instance_gets_the_safe_action_even_if_one_raises(monkeypatch):
    with open_rover("robot_envs:SimulatedRover-v0", 3) as envs:
        envs.reset(np.arange(3))
        monkeypatch.setattr("robot_envs.Rover.get_observation", lambda _: 1 / 0)
    assert read_log()[3:] == ["STOP"] * 3 + ["close"] * 3


def test_steps_never_exceed_the_control_rate():
    with open_rover(hz=50) as envs:
        start_time = time.monotonic()
        envs.reset(np.array([0]))
        for _ in itertools.repeat(None, 5):
            envs.step(np.array([0]))
        assert time.monotonic() - start_time >= 5 / 50


def test_a_model_that_stored_the_unwrapped_names_stops_by_the_outer_ones(rover_files):
    name, bundle = "robot_envs:ReversedRover-v0", read_bundle(rover_files / "rover.edgeq")
    with pytest.raises(EdgeqError, match="trained with the actions"):
        edgeq.run(rover_files / "rover.edgeq", env=name, steps=1)
    task = replace(bundle.task, env=name, unwrapped_actions=None, safe_action="STOP")
    write_bundle(replace(bundle, task=task), Path("old.edgeq"))
    for steps in (3, 6):
        edgeq.run("old.edgeq", env=name, learn=True, out="loop", steps=steps, forbid="STOP")
        assert read_log()[-2:] == ["STOP", "close"]
    assert read_log().count("STOP") == 2


def test_a_run_that_lost_its_checkpoints_keeps_its_model(rover_files):
    shutil.copytree(rover_files / "run", "run", ignore=shutil.ignore_patterns("checkpoints"))
    policy = Path("run/policy.onnx").read_bytes()
    with pytest.raises(EdgeqError, match="lost its checkpoints"):
        edgeq.train(ROVER, out="run", steps=80)
    assert (Path("run/policy.onnx").read_bytes(), read_log()) == (policy, [])


def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("edgeq.storage.checkpoints.Checkpoints.write", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            edgeq.train(ROVER, out="run", steps=4, **SINGLE)
    assert edgeq.train(ROVER, out="run").steps == 4
