"""`run` keeps its rate, and sends the safe action on a signal, an error or a stall."""

import signal
import socket
import time
from pathlib import Path

import pytest
from helpers import CATCH, RIG, cli_json, start, wait_for

import edgeq
from edgeq import EdgeqError
from edgeq.inference.session import QFunction
from edgeq.online.selector import PolicySelector


def read_rig_log():
    return Path("rig.log").read_text().split() if Path("rig.log").exists() else []


SAFETY_OPTIONS = ("--safe-action", "right", "--forbid", "RIGHT", "--delay", 3)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_signal_sends_the_safe_action_past_any_delay_and_saves(
    rig_bundle, tmp_path, signal_number
):
    process = start(
        "run", rig_bundle, "--learn", "--env", RIG, "--hz", 50, *SAFETY_OPTIONS, cwd=tmp_path
    )
    wait_for(lambda: len(read_rig_log()) > 10, process)
    assert cli_json("status", cwd=tmp_path)["running"]
    process.send_signal(signal_number)
    process.communicate()
    assert process.returncode == 0
    assert read_rig_log().index("RIGHT") == len(read_rig_log()) - 2
    assert read_rig_log()[-1] == "closed"
    assert edgeq.status().saved_steps > 10


def test_an_error_sends_the_safe_action_and_saves(rig_bundle):
    options = {"env": "fake_envs:FailingRig-v0", "safe_action": 2, "forbid": [2]}
    with pytest.raises(RuntimeError, match="fell off"):
        edgeq.run(rig_bundle, learn=True, **options)
    assert read_rig_log()[20:] == ["RIGHT", "closed"]
    assert edgeq.status().saved_steps >= 20
    edgeq.run(learn=True, out=edgeq.status().path, env=RIG, steps=30)
    assert "RuntimeError: the camera fell off" in edgeq.status().problems[0]


def test_a_delayed_episode_starts_with_the_safe_action(rig_bundle):
    edgeq.run(rig_bundle, env=RIG, delay=3, forbid="HOLD", safe_action="RIGHT", steps=3)
    assert read_rig_log() == ["RIGHT"] * 4 + ["closed"]


def test_a_stalled_policy_is_stopped_while_it_is_still_stalled(rig_bundle, monkeypatch):
    original, notifications = PolicySelector.compute_q_values, []

    def stall(selector, *arguments):
        for _ in range(6000 * (len(read_rig_log()) == 3)):
            if read_rig_log()[-1] != "closed":
                time.sleep(0.005)
        if read_rig_log()[-1:] == ["closed"]:
            monkeypatch.setattr("edgeq.online.run.notify_systemd", notifications.append)
            time.sleep(0.5)
        return original(selector, *arguments)

    monkeypatch.setattr(PolicySelector, "compute_q_values", stall)
    with pytest.raises(EdgeqError, match="stalled"):
        edgeq.run(rig_bundle, env=RIG, hz=100, steps=10, safe_action="RIGHT")
    assert read_rig_log()[3:] == ["RIGHT", "closed"]
    assert notifications == []  # so systemd restarts one that stays stalled


def test_a_slow_safe_action_is_not_interrupted_at_a_normal_exit(rig_bundle, monkeypatch):
    for limit in ("STOP_SECONDS", "SHUTDOWN_SECONDS", "REAL_TIME_STEP_SECONDS"):
        monkeypatch.setattr(f"edgeq.envs.watchdog.{limit}", 0.1)
    send_slowly = lambda *_: time.sleep(0.6) or Path("parked").touch()  # noqa: E731
    monkeypatch.setattr("edgeq.envs.gym.GymEnvs.send", send_slowly)
    edgeq.run(rig_bundle, env=RIG, steps=3, safe_action="HOLD")
    assert Path("parked").exists()


def test_an_environment_that_hangs_gets_the_safe_action_and_is_closed(rig_bundle, monkeypatch):
    monkeypatch.setattr("edgeq.envs.watchdog.REAL_TIME_STEP_SECONDS", 0.3)
    monkeypatch.setattr("edgeq.envs.watchdog.SHUTDOWN_SECONDS", 0.3)
    monkeypatch.setattr("fake_envs.Rig.close", lambda rig: rig.note("closed") or time.sleep(600))
    options = {"env": "fake_envs:HangingRig-v0", "safe_action": "RIGHT", "forbid": "RIGHT"}
    with pytest.raises(EdgeqError, match=r"step\(\) did not return"):
        edgeq.run(rig_bundle, learn=True, hz=100, **options)
    assert read_rig_log()[3:] == ["RIGHT", "closed"]
    assert edgeq.status().saved_steps == 3


def test_a_reset_has_no_timeout_and_a_stop_signal_interrupts_it(rig_bundle, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("notify")
        systemd.settimeout(60)
        command = ("run", rig_bundle, "--env", "fake_envs:HomingRig-v0", "--hz", 100)
        process = start(*command, cwd=tmp_path, env={"NOTIFY_SOCKET": "notify"})
        assert [systemd.recv(99) for _ in range(9)] == [b"READY=1"] + [b"WATCHDOG=1"] * 8
    wait_for(read_rig_log, process)
    process.terminate()
    assert (process.communicate()[1].count("Traceback"), process.returncode) == (0, 0)
    assert read_rig_log() == ["homing", "closed"]


def test_a_loop_with_no_steps_left_sends_no_action_and_writes_nothing(rig_bundle):
    edgeq.run(rig_bundle, learn=True, env=RIG, out="loop", steps=10, safe_action="HOLD")
    Path("rig.log").unlink()
    edgeq.run(learn=True, env=RIG, out="loop", steps=10)
    assert read_rig_log() == ["closed"]
    assert len(list(Path("loop/checkpoints").glob("checkpoint-*"))) == 1


def test_a_robot_that_only_acts_takes_no_random_action(rig_bundle):
    assert "epsilon 0," in edgeq.run(rig_bundle, env=RIG, steps=1).protocol


def test_late_actions_are_counted_and_the_loop_never_exceeds_its_rate(catch_bundle, monkeypatch):
    original = QFunction.__call__
    monkeypatch.setattr(QFunction, "__call__", lambda *call: time.sleep(0.02) or original(*call))
    assert edgeq.run(catch_bundle, env=CATCH, hz=100, steps=10).deadlines["missed"] == 10
    assert edgeq.run(catch_bundle, env=CATCH, hz=10, steps=5).seconds >= 0.5
