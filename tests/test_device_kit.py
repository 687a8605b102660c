"""The worked example, `edgeq doctor`, and the files that install edgeq on a device."""

import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import CHEAP, PONG, ROOT, cli, cli_json, pretend_pi, set_options
from packaging.requirements import Requirement

import edgeq
from edgeq.storage.bundle import read_bundle, write_bundle

FOLLOWER = "examples.line_follower:LineFollower-v0"


def test_the_worked_example_goes_from_training_to_learning_with_no_emulator(tmp_path):
    shutil.copytree(ROOT / "examples", "examples")
    desktop = {"cwd": tmp_path, "without": ["ale_py"]}
    device = {"cwd": tmp_path, "without": ["ale_py", "torch", "onnx"]}
    quick = set_options(CHEAP | {"color": False, "learning_starts": 500, "explore_steps": "2k"})
    cli_json("train", FOLLOWER, "--steps", "4k", *quick, **desktop)
    exported = cli_json("export", "--int8", "--env", FOLLOWER, "--out", "follower.edgeq", **desktop)
    random_score = cli_json("eval", "--env", FOLLOWER, "--epsilon", 1, **device)["mean"]
    assert exported["measured"]["precisions"]["int8"]["mean"] > 4 * random_score
    assert cli_json("run", "--learn", "--env", FOLLOWER, "--steps", 1100, **device)["updates"] > 0
    subprocess.run([sys.executable, "examples/own_loop.py", "follower.edgeq"], check=True)
    assert edgeq.status("runs/robot").saved_steps > 300


def get_failures(diagnosis):
    return {check.name: (check.result, check.mend) for check in diagnosis.checks if check.mend}


def test_doctor_fails_a_bundle_that_gives_other_values_or_is_damaged(tmp_path):
    assert cli_json("doctor", cwd=tmp_path, without=["torch", "ale_py"])["healthy"]
    bundle = read_bundle(PONG)
    wrong = bundle.arrays | {"expected/int8": bundle.arrays["expected/int8"] + 0.5}
    write_bundle(replace(bundle, arrays=wrong), Path("wrong.edgeq"))
    assert get_failures(edgeq.doctor("wrong.edgeq"))["int8 self-test"][0] == "failed"
    Path("truncated.edgeq").write_bytes(PONG.read_bytes()[:100_000])
    result = cli("doctor", "truncated.edgeq", cwd=tmp_path)
    assert result.returncode == 1
    assert "To fix it, copy or export it again." in result.stdout


def test_doctor_says_how_to_fix_a_throttled_pi_with_little_memory(monkeypatch):
    files = {
        "proc/device-tree/model": "Raspberry Pi Zero 2 W\0",
        "sys/fs/cgroup/cgroup.controllers": "cpuset cpu io pids\n",
    }
    pretend_pi(files, "0x10001", monkeypatch)
    monkeypatch.setattr("edgeq.utils.memory.get_available_memory", lambda: 2**20)
    failures = get_failures(edgeq.doctor())
    assert failures.keys() == {"memory cgroup", "throttling", "memory"}
    assert "cgroup_enable=memory" in failures["memory cgroup"][1]
    assert failures["throttling"] == ("failed", "use a stronger power supply and a short cable")


def test_a_pi_is_never_given_torch_or_the_onnxruntime_that_crashes_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    specifiers = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert not {"torch", "onnx", "scipy", "matplotlib"} & specifiers.keys()
    assert [*specifiers["onnxruntime"].filter(["1.20.1", "1.21.0", "1.21.1"])] == [
        "1.20.1",
        "1.21.1",
    ]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_unit_passes_systemds_own_check():
    unit = (ROOT / "device" / "edgeq.service").read_text()
    Path("edgeq.service").write_text(unit.replace("/opt/edgeq/bin/edgeq", sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", "./edgeq.service"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fast"], "unknown option"),
        (["--no-service", "--wheels", "."], "exactly one edgeq wheel"),
    ],
)
def test_the_installer_refuses_before_it_changes_anything(arguments, message):
    command = [ROOT / "device" / "install.sh", "--prefix", "here", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr
    assert not Path("here").exists()
