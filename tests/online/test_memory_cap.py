"""`--memory` holds, is refused, or ends in an error, whatever the environment allocates."""

import json
import mmap
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import CATCH, PONG, cli, cli_json, wait_for
from memory_envs import LARGE_IMAGE_SHAPE, run_child
from online_helpers import get_smallest_cap

import edgeq
from edgeq.storage.bundle import read_bundle, write_bundle
from edgeq.utils import memory
from edgeq.utils.units import MIB

MODES = [pytest.param(["--learn"], id="learning"), pytest.param([], id="acting")]


def run_measured(*command):
    """Return the exit code and the peak RSS of the command, read from outside its process."""
    script = (
        "import resource, subprocess, sys\n"
        "code = subprocess.call([sys.executable, '-m', 'edgeq', *sys.argv[1:]], stdout=2)\n"
        "print([code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024])"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    arguments = [sys.executable, "-c", script, *map(str, command)]
    return json.loads(subprocess.check_output(arguments, env=environment))


def test_the_shipped_pong_fits_50k_transitions_in_120_mib():
    command = ("run", PONG, "--learn", "--buffer", "50k", "--memory", "120MiB", "--steps", 1100)
    result = cli(*command, "--json", cwd=".")
    assert result.returncode == 0, result.stderr
    assert "holds all 50,000" in result.stderr
    learning = json.loads(result.stdout)["learning"]
    full_replay_bytes = 4 * MIB
    assert learning["peak_rss_bytes"] + full_replay_bytes < 120 * MIB


def test_a_newly_written_library_is_unmapped_and_faults_back_in_small_parts():
    Path("new.so").write_bytes(b"x" * (32 * MIB))
    with open("new.so", "rb") as file:
        library = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
    assert library.find(b"y") == -1
    memory.release_library_pages()
    assert library[:: 2 * MIB] == b"x" * 16
    mapping = Path("/proc/self/smaps").read_text().partition("new.so\n")[2]
    assert int(re.search(r"Rss: +(\d+) kB", mapping)[1]) * 1024 < 4 * MIB


@pytest.mark.parametrize("mode", MODES)
def test_the_smallest_cap_holds_with_a_large_camera(catch_bundle, mode):
    bundle = read_bundle(catch_bundle)
    task = replace(bundle.task, picture_shape=LARGE_IMAGE_SHAPE)
    write_bundle(replace(bundle, task=task), Path("large.edgeq"))
    command = ("run", "large.edgeq", *mode, "--env", "memory_envs:LargeCamera-v0", "--steps", 4)
    cap_mib = get_smallest_cap(*command) + 2  # arrays this large are counted in 2 MiB huge pages
    exit_code, peak_bytes = run_measured(*command, "--memory", f"{cap_mib}MiB")
    assert exit_code == 0
    assert peak_bytes <= cap_mib * MIB


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env", ["Spike", "Spawning"])
def test_a_cap_that_cannot_be_held_stops_the_loop_with_an_error(catch_bundle, mode, env):
    command = ("run", catch_bundle, *mode, "--env", f"memory_envs:{env}-v0")
    result = cli(*command, "--memory", f"{get_smallest_cap(*command) + 5}MiB", cwd=".")
    assert result.returncode == 1
    assert re.match(r"edgeq: the peak memory was .* over --memory", result.stderr.splitlines()[-1])
    if mode:
        status = edgeq.status()
        assert status.saved_steps >= 20
        assert status.learning["peak_rss_bytes"] > status.learning["cap_bytes"]


@pytest.mark.parametrize("mode", MODES)
def test_a_cap_that_opening_the_environment_exceeded_is_refused(catch_bundle, mode):
    command = ("run", catch_bundle, *mode, "--env", "memory_envs:StartupSpike-v0", "--steps", 2)
    result = cli(*command, "--memory", "170MiB", cwd=".")
    assert result.returncode == 1
    assert "the smallest budget that works is" in result.stderr


def test_an_overrun_just_before_the_last_step_is_an_error_after_the_save(catch_bundle):
    command = ("run", catch_bundle, "--learn", "--env", "memory_envs:Spike-v0", "--steps", 30)
    result = cli(*command, "--memory", "200MiB", cwd=".")
    assert result.returncode == 1
    assert edgeq.status().saved_steps == 30
    assert "over --memory" in edgeq.status().problems[-1]


def test_the_peak_includes_an_exited_child_and_counts_a_fork_once(catch_bundle):
    def get_peak_mib(env):
        command = ("run", catch_bundle, "--learn", "--env", env, "--steps", 30)
        return cli_json(*command, cwd=".")["learning"]["peak_rss_bytes"] / MIB

    baseline_mib = get_peak_mib(CATCH)
    assert 50 < get_peak_mib("memory_envs:Spawning-v0") - baseline_mib < 75
    assert get_peak_mib("memory_envs:Forking-v0") - baseline_mib < 5


def test_replay_reserves_memory_for_a_child_that_has_exited(catch_bundle):
    with edgeq.OnlineAgent(catch_bundle, memory=memory.get_rss_bytes() + 300 * MIB) as agent:
        learner = agent.session._thread
        initial_bytes = learner._budget.replay_bytes
        run_child(60)
        for _ in range(100):
            learner._resize_replay()
        assert learner._budget.replay_bytes < initial_bytes - 50 * MIB


def test_a_child_that_exits_between_samples_counts_if_it_is_the_largest():
    script = (
        "import edgeq.online.memory_monitor as module, memory_envs\n"
        "module._SAMPLE_SECONDS = 3600\n"
        "monitor = module.MemoryMonitor(None)\n"
        "memory_envs.run_child(200, seconds=0)\n"
        "monitor.close()\n"
        "print(monitor.peak_bytes)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1])
    assert int(output) > 200 * MIB


FORK_SCRIPT = """
if os.fork() == 0:
    data[: 20 << 20] = bytes(20 << 20)
    open("started", "w").close()
    open("fifo").close()
    os._exit(0)
os.wait()
"""
# posix_spawn shares the address space until exec, and opening the FIFO blocks before that.
VFORK_SCRIPT = """
files = [(3, "started", os.O_CREAT, 0o600), (4, "fifo", os.O_RDONLY, 0)]
os.posix_spawnp("true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, *f) for f in files])
"""


@pytest.mark.parametrize(
    ("child_script", "expected_mib"), [(FORK_SCRIPT, 20), (VFORK_SCRIPT, 0)], ids=["fork", "vfork"]
)
def test_pages_shared_with_the_parent_are_counted_once(child_script, expected_mib):
    os.mkfifo("fifo")
    script = f"import os\ndata = bytearray(b'x') * (100 << 20){child_script}"
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        wait_for(Path("started").exists, parent)
        children_bytes = memory.get_children_peak_rss_bytes(str(parent.pid))
        Path("fifo").write_bytes(b"")
    assert expected_mib <= children_bytes / MIB < expected_mib + 4
