"""Replay takes the memory that the rest of the process tree leaves."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import RIG, cli_json
from online_helpers import get_smallest_cap

import edgeq
from edgeq import EdgeqError
from edgeq.online.budget import MemoryBudget
from edgeq.utils.units import MIB


def test_the_suggested_smallest_cap_holds_on_noise_across_a_resume(rig_bundle, tmp_path):
    command = ("run", rig_bundle, "--learn", "--env", RIG, "--update-every", 32, "--out", "loop")
    cap_mib = get_smallest_cap(*command)
    assert not Path("loop").exists()
    for steps, mib in ((4000, cap_mib + 8), (6500, cap_mib)):
        result = cli_json(*command, "--steps", steps, "--memory", f"{mib}MiB", cwd=tmp_path)
        assert 0 < result["learning"]["transitions"] < 2500
        assert (mib - 5) * MIB < result["learning"]["peak_rss_bytes"] <= mib * MIB
    # The peak must include a candidate, whose trial may outlast the run.
    assert edgeq.status("loop").on_trial or result["swaps"]["kept"] + result["swaps"]["rolled_back"]


def test_replay_shrinks_for_a_child_process_and_a_growing_environment(rig_bundle, tmp_path):
    command = ("run", rig_bundle, "--learn", "--update-every", 64, "--env")
    baseline_mib = get_smallest_cap(*command, RIG)
    cap_mib = get_smallest_cap(*command, "fake_envs:HungryRig-v0")
    assert cap_mib > baseline_mib + 20
    options = ("--memory", f"{cap_mib + 16}MiB", "--steps", 4000)
    cli_json(*command, "fake_envs:HungryRig-v0", *options, "--out", "loop", cwd=tmp_path)
    learning = edgeq.status("loop").learning  # the child has exited, and still counts
    assert (baseline_mib + 30) * MIB < learning["peak_rss_bytes"] <= (cap_mib + 16) * MIB
    assert learning["replay_bytes"] < 10 * MIB  # it had 16 MiB before 14 MiB leaked


def test_a_buffer_that_the_machine_cannot_hold_is_refused(rig_bundle):
    with pytest.raises(EdgeqError, match="the largest that fits is --buffer"):
        edgeq.run(rig_bundle, learn=True, env=RIG, buffer="1000M")


def test_a_closed_agent_frees_its_memory(catch_bundle):
    script = f"""
import edgeq, edgeq.utils.memory
closed_agents = []
for _ in range(4):
    with edgeq.OnlineAgent({str(catch_bundle)!r}, out="loop") as agent:
        print(edgeq.utils.memory.get_rss_bytes())
    closed_agents.append(agent)
"""
    _, second, _, last = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert last < second + 4 * MIB


def test_a_cgroups_limit_is_shared_with_child_processes(monkeypatch):
    monkeypatch.setattr("edgeq.utils.memory.read_cgroup_limits", lambda: [192 * MIB])
    monkeypatch.setattr("edgeq.utils.memory.get_children_peak_rss_bytes", lambda: 60 * MIB)
    for counter in ("get_rss_bytes", "get_peak_rss_bytes"):
        monkeypatch.setattr(f"edgeq.utils.memory.{counter}", lambda: 100 * MIB)
    assert MemoryBudget(None, edgeq.ReplayBuffer(1000), peak_before=0).cap == 192 * MIB


def test_replay_regains_its_memory_after_a_temporary_spike(monkeypatch, caplog):
    replay, rss_bytes = edgeq.ReplayBuffer(1000), 100 * MIB
    for counter in ("get_rss_bytes", "get_peak_rss_bytes"):
        monkeypatch.setattr(f"edgeq.utils.memory.{counter}", lambda: rss_bytes)
    monkeypatch.setattr("edgeq.utils.memory.get_children_peak_rss_bytes", lambda: 0)
    budget = MemoryBudget(120 * MIB, replay, peak_before=0)
    initial_bytes, rss_bytes = replay.max_bytes, 130 * MIB
    budget.hold()
    assert replay.max_bytes == replay.min_bytes
    assert "raise --memory" in caplog.text
    rss_bytes = 100 * MIB
    for _ in range(300):
        budget.hold()
    assert 0.99 * initial_bytes < replay.max_bytes <= initial_bytes
