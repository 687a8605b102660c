"""A loop's saved state survives kills, power cuts and full disks."""

import errno
import json
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import CATCH, cli, cli_json, start
from online_helpers import PowerCutDisk, read_files, wait_for_learner

import edgeq


def test_kills_at_random_times_lose_nothing_that_was_saved(catch_bundle, tmp_path):
    command = ("run", catch_bundle, "--learn", "--env", CATCH, "--buffer", 200, "--out", "loop")
    rng, saved = random.Random(0), 0
    for _ in range(4):
        process = start(*command, "--checkpoint-seconds", 0.01, cwd=tmp_path)
        assert f"from step {saved:,}:" in process.stderr.readline()
        time.sleep(rng.uniform(0.1, 0.7))
        process.kill()
        assert "damaged" not in process.communicate()[1]
        status = edgeq.status("loop")
        assert not status.running
        assert status.saved_steps >= saved
        saved = status.saved_steps
    assert cli_json(*command, "--steps", saved + 50, cwd=tmp_path)["steps"] == saved + 50 > 50


def test_a_power_cut_after_any_sync_resumes_undamaged(catch_bundle, monkeypatch, caplog):
    Path("card").mkdir()
    options = {"learn": True, "env": CATCH, "buffer": 100}
    with monkeypatch.context() as patch:
        disk = PowerCutDisk("card", patch)
        for steps in (40, 100, 160, 220):
            edgeq.run(catch_bundle, out="card/loop", steps=steps, **options)
    resumed_at = []
    for card in disk.write_states():
        result = edgeq.run(catch_bundle, out=card / "loop", steps=0, **options)
        assert result.learning["transitions"] >= min(100, 0.75 * result.steps)
        resumed_at.append(result.steps)
    assert "damaged" not in caplog.text
    assert resumed_at == sorted(resumed_at)
    assert set(resumed_at) == {0, 40, 100, 160, 220}


def test_a_truncated_newest_checkpoint_falls_back_to_the_one_before(catch_bundle, caplog):
    options = {"learn": True, "env": CATCH, "out": "loop"}
    for steps in (50, 100):
        edgeq.run(catch_bundle, steps=steps, **options)
    os.truncate(max(Path("loop/checkpoints").glob("checkpoint-*")), 100_000)
    Path("loop/status.json").write_text("")
    assert edgeq.status("loop").steps == edgeq.run(steps=0, **options).steps == 50
    assert "damaged" in caplog.text


def test_a_full_disk_loses_nothing_saved_and_acting_continues(catch_bundle, monkeypatch):
    def fail_on_large_file(descriptor):
        if os.fstat(descriptor).st_size > 1_000_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    edgeq.run(catch_bundle, learn=True, env=CATCH, out="loop", steps=50)
    before, image = read_files("loop/checkpoints"), np.zeros((84, 84), np.uint8)
    agent = edgeq.OnlineAgent(out="loop", checkpoint_seconds=0.001)
    with agent, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_on_large_file)
        assert all(agent.step(image) in range(3) for _ in range(100))
        wait_for_learner(agent)
        assert read_files("loop/checkpoints") == before
    status = edgeq.status("loop")
    assert status.saved_steps == 150
    assert ["No space left" in problem for problem in status.problems] == [True]


def test_the_history_is_bounded(catch_bundle, monkeypatch):
    monkeypatch.setattr("edgeq.online.status_writer.HISTORY_BYTES", 3000)
    monkeypatch.setattr("edgeq.online.loop_session.REPORT_PERIOD_SECONDS", 0)
    edgeq.run(catch_bundle, learn=True, env=CATCH, out="loop", steps=400)
    assert 3000 < sum(path.stat().st_size for path in Path("loop").glob("history*")) < 8000
    assert json.loads(Path("loop/history.jsonl").read_text().splitlines()[-1])["steps"] == 400


def test_an_unwritable_log_does_not_stop_the_loop(catch_bundle):
    with open("/dev/full", "w") as full:
        cli("run", catch_bundle, "--learn", "--env", CATCH, "--steps", 30, cwd=".", stderr=full)
    assert edgeq.status().saved_steps == 30


def test_an_error_in_resizing_replay_stops_neither_acting_nor_saving(catch_bundle, monkeypatch):
    with edgeq.OnlineAgent(catch_bundle, out="loop") as agent, monkeypatch.context() as patch:
        patch.setattr("edgeq.online.budget.MemoryBudget.hold", lambda *_: 1 / 0)
        for _ in range(100):
            agent.step(np.zeros((84, 84), np.uint8))
    assert edgeq.status("loop").saved_steps == 100
    assert "division by zero" in edgeq.status("loop").problems[0]


def test_a_service_that_keeps_crashing_writes_one_checkpoint(rig_bundle):
    for _ in range(3):
        with pytest.raises(RuntimeError):
            edgeq.run(rig_bundle, learn=True, env="fake_envs:FailingRig-v0", out="loop")
    assert len(list(Path("loop/checkpoints").glob("checkpoint-*"))) == 1
