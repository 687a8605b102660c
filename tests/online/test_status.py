"""`edgeq status`: loops that only act, several loops, metrics and the exit code."""

import errno
import json
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import CATCH, PONG, in_process, start, wait_for
from online_helpers import read_files, wait_for_learner

import edgeq
from edgeq import OnlineAgent

FRAME = np.zeros((84, 84), np.uint8)
SAMPLE = re.compile(r'(edgeq_\w+)\{loop="((?:[^"\\\n]|\\.)*)"(?:,\w+="[^"]*")*\} (\S+)')


def test_a_loop_that_only_acts_reports_and_resumes(catch_bundle):
    assert edgeq.run(catch_bundle, env=CATCH, steps=30, out="loop").path == Path("loop")
    result = edgeq.run(catch_bundle, env=CATCH, steps=60, out="loop", memory="8GiB")
    status = edgeq.status("loop")
    assert (status.state, status.learns, status.steps, status.learning) == (
        "stopped",
        False,
        60,
        {},
    )
    assert (status.deadlines["steps"], status.recent_score) == (30, np.mean(result.scores))
    assert (result.learning, "epsilon 0," in result.protocol) == (None, True)
    assert "It only acts. Memory: peak" in in_process("status", "loop").stdout
    assert "epsilon 0.01" in edgeq.run(env=CATCH, steps=1, out="loop", learn=True).protocol


def test_the_parent_of_a_loop_is_refused_with_the_name_of_that_loop():
    OnlineAgent(PONG, learn=False, out="fleet/left").close()
    with pytest.raises(edgeq.EdgeqError, match="name one, such as fleet/left"):
        edgeq.status("fleet")


def test_acting_in_a_learning_loops_directory_keeps_its_checkpoints(catch_bundle):
    edgeq.run(catch_bundle, env=CATCH, steps=30, out="loop", learn=True, buffer=100)
    files = read_files("loop/checkpoints")
    assert edgeq.run(env=CATCH, steps=50, out="loop").deadlines["steps"] == 20
    assert read_files("loop/checkpoints") == files
    assert edgeq.run(env=CATCH, steps=0, out="loop", learn=True).learning["transitions"] > 20


def test_several_loops_get_one_row_each_and_a_failure_is_an_exit_code(rig_bundle, tmp_path):
    odd_name = 'a "quoted"\\name'
    edgeq.run(rig_bundle, env="fake_envs:Rig-v0", steps=10, out=odd_name, learn=True)
    with pytest.raises(RuntimeError):
        edgeq.run(rig_bundle, env="fake_envs:FailingRig-v0", out="failed")
    process = start("run", rig_bundle, "--env", "fake_envs:Rig-v0", "--out", "killed", cwd=tmp_path)
    wait_for(Path("killed/status.json").exists, process)
    assert in_process("status", odd_name, "killed").returncode == 0
    process.kill()
    process.communicate()

    names = odd_name, "failed", "killed", "missing"
    table = in_process("status", *names)
    rows = [
        row.removeprefix(name).split()[:2]
        for name, row in zip(names, table.stdout.splitlines()[1:], strict=True)
    ]
    assert rows == [
        ["stopped", "ok"],
        *([each, "unhealthy"] for each in ("failed", "killed", "unreadable")),
    ]
    assert (table.returncode, table.stderr.count("\n"), table.stderr.count("is unhealthy")) == (
        1,
        1,
        3,
    )
    loops = json.loads(in_process("status", *names, "--json").stdout)["loops"]
    assert [(loop["path"], bool(loop["unhealthy"])) for loop in loops] == [
        (name, name != odd_name) for name in names
    ]
    alone = in_process("status", "failed", "--json")
    assert (alone.returncode, json.loads(alone.stdout)["state"]) == (1, "failed")

    lines = in_process("status", *names, "failed", "--prometheus").stdout.splitlines()
    samples = [SAMPLE.fullmatch(line).groups() for line in lines if not line.startswith("#")]
    values = {
        (name, Path(json.loads(f'"{loop}"')).name): float(value) for name, loop, value in samples
    }
    assert len(values) == len(samples)
    assert [values["edgeq_healthy", name] for name in names] == [1, 0, 0, 0]
    assert values["edgeq_steps_total", odd_name] == 10
    assert values["edgeq_last_save_timestamp_seconds", odd_name] == edgeq.status(odd_name).saved_at
    declared = [line.split()[2] for line in lines if line.startswith("# TYPE")]
    assert declared == list(dict.fromkeys(name for name, _, _ in samples))


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        (lambda report: report.update(reported_at=report["reported_at"] - 600), "not reported"),
        (lambda report: report["learning"].update(stopped=True), "learning has stopped"),
        (lambda report: report["memory"].update(cap_bytes=1), "exceeded its memory cap"),
        (lambda report: report["deadlines"].update(missed=60, steps=1000), "missed 60 of 1,000"),
    ],
)
def test_a_running_loop_that_needs_attention_is_unhealthy(catch_bundle, edit, fault):
    with OnlineAgent(catch_bundle, out="loop") as agent:
        agent.step(FRAME)
        wait_for_learner(agent)
        assert in_process("status", "loop").returncode == 0
        edit(report := json.loads(Path("loop/status.json").read_text()))
        Path("loop/status.json").write_text(json.dumps(report))
        result = in_process("status", "loop")
    assert (result.returncode, fault in result.stderr) == (1, True)
    assert edgeq.status("loop").unhealthy == []


def test_a_loop_is_unhealthy_while_it_can_report_but_cannot_save(monkeypatch):
    def step_and_get_faults():
        agent.step(FRAME)
        wait_for_learner(agent)
        return edgeq.status("loop").unhealthy

    monkeypatch.setattr("edgeq.online.loop_session.REPORT_PERIOD_SECONDS", 0)
    with OnlineAgent(PONG, out="loop", buffer=100, update_every=1) as agent:
        thread = agent.session._thread
        with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left")):
            thread.next_save_time = 0
            step_and_get_faults()
            assert step_and_get_faults() == ["its latest save failed"]
        thread.next_save_time = 0
        assert step_and_get_faults() == []


def test_a_loop_without_a_report_is_unhealthy_once_it_hangs_or_is_gone():
    with OnlineAgent(PONG, learn=False, out="loop"):
        assert edgeq.status("loop").unhealthy == []
        os.utime("loop/loop.json", (1, 1))
        assert "not reported" in edgeq.status("loop").unhealthy[0]
    assert edgeq.status("loop").unhealthy == []
    Path("loop/status.json").write_text("")  # as after a power cut
    assert edgeq.status("loop").state == "killed"
