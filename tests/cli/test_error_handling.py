"""Commands that write, under stop signals, SIGKILL, a full disk and a read-only directory."""

import ctypes
import resource
import shlex
import signal
from pathlib import Path

import pytest
from helpers import CATCH, RIG, ROOT, cli, in_process, start, wait_for
from released import contents, unpack

import edgeq
from edgeq.experiments.reports.sources import gather

NON_ASCII_DIRECTORY = "mes données & résultats"
SMALL_SETTINGS = "--set copies=2 --set learning_starts=64 --set eval_every=0"
# Each command at a small size. With `LONG_RUN_OPTIONS`, it runs until it is stopped.
COMMANDS = {
    "train": f"train {RIG} --steps 100 {SMALL_SETTINGS} --out out",
    "imitate": "imitate bc --demos play.demos --rounds 1 --set round_updates=4 --out out",
    "export": f"export loop --env {CATCH} --episodes 1 --out out.edgeq",
    "eval": f"eval rig.edgeq --env {RIG} --episodes 1 --video out.gif",
    "profile": f"profile rig.edgeq --env {RIG} --buffer 100 --updates 2 --out out.json",
    "run": f"run rig.edgeq --learn --env {RIG} --steps 20 --out out",
    "record": f"demos record --random --env {RIG} --episodes 1 --out out.demos",
    "import": "demos import play.demos --out out.demos",
    "report": "report study --out out.html",
}
LONG_RUN_OPTIONS = {
    "train": "--steps 1M",
    "eval": "--episodes 1000000",
    "profile": "--buffer 10k",
    "record": "--episodes 1000000",
}


@pytest.fixture(autouse=True)
def stored_files(empty_working_directory, tmp_path, monkeypatch, rig_bundle):
    (tmp_path / NON_ASCII_DIRECTORY).mkdir()
    monkeypatch.chdir(NON_ASCII_DIRECTORY)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    unpack("release-0.2.0.tar.xz")
    Path("rig.edgeq").write_bytes(rig_bundle.read_bytes())
    before = contents()
    yield
    assert contents() == before


def get_error_line(result):
    assert "Traceback" not in result.stderr
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("edgeq: ")
    return result.stderr.splitlines()[-1]


def find_temporary_files():
    return [*Path().rglob(".*.partial"), *Path().rglob(".*.claim")]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_full_disk_prints_one_line_and_a_retry_succeeds(name):
    command, limits = shlex.split(COMMANDS[name]), resource.getrlimit(resource.RLIMIT_FSIZE)
    command[-1] = str(Path(command[-1]).absolute())  # with its spaces and accents
    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000, limits[1]))
    try:
        Path("rig.log").symlink_to("/dev/null")
        result = in_process(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "free space" in get_error_line(result)
    assert not find_temporary_files()
    assert in_process(*command).returncode == 0
    assert Path(command[-1]).exists()


def drop_dac_override():
    """Drop the capability that lets root ignore file permissions."""
    pr_capbset_drop, cap_dac_override = 24, 1
    ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override)


@pytest.mark.parametrize("name", ["train", "export", "run", "record", "report"])
def test_a_read_only_directory_is_named(name):
    *command, out = shlex.split(COMMANDS[name])
    Path("card").mkdir(0o555)
    result = cli(*command, f"card/{out}", cwd=".", preexec_fn=drop_dac_override)
    assert "card" in get_error_line(result)


def test_read_only_commands_need_no_writable_directory():
    for path in [Path(), *Path().rglob("*")]:
        path.chmod(0o555)
    for command in ("status loop", f"eval loop --env {CATCH}", "demos info"):
        result = cli(*command.split(), cwd=".", preexec_fn=drop_dac_override)
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("name", LONG_RUN_OPTIONS)
def test_a_signal_closes_the_environment_and_a_retry_succeeds_even_after_sigkill(
    name, signal_number
):
    command, log = shlex.split(COMMANDS[name]), Path("rig.log")
    process = start(*command, *LONG_RUN_OPTIONS[name].split(), cwd=".")
    wait_for(lambda: log.exists() and log.stat().st_size > 500, process)
    if name == "train":
        wait_for(Path("out/metrics.csv").exists, process)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate()[1]
    if signal_number != signal.SIGKILL:
        assert process.returncode in (130, -signal_number)
        assert log.read_text().endswith("closed\n")
        assert not find_temporary_files()
    assert in_process(*command).returncode == 0


def test_a_stopped_profile_lets_its_subprocess_close_the_environment():
    process = start(*shlex.split(COMMANDS["profile"]), "--updates", 100_000, cwd=".")
    log = Path("rig.log")
    wait_for(lambda: log.exists() and log.read_text().partition("closed\n")[2], process)
    process.terminate()
    process.communicate()
    assert log.read_text().count("closed") == 2


def test_concurrent_commands_get_different_output_paths():
    names = []

    def profile_concurrently(*_):
        names.append(edgeq.profile("model.edgeq", buffer=100, updates=1).path)

    names.append(
        edgeq.profile("model.edgeq", buffer=50, updates=1, progress=profile_concurrently).path
    )
    assert [path.name for path in names] == ["profile-2.json", "profile.json"]
    assert not find_temporary_files()


def test_a_killed_profile_row_does_not_affect_the_other_rows(monkeypatch):
    abort_script = """import os, sys\nif b'"frames"' in sys.stdin.buffer.peek(): os.abort()\n"""
    Path("sitecustomize.py").write_text(abort_script)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    sweep = "--buffer 100 --storage frames,compressed --updates 2 --out out.json"
    result = in_process("profile", "model.edgeq", *sweep.split())
    assert result.returncode == 1
    assert "100 frames: failed" in result.stdout
    assert [row.storage for row in gather(["out.json"]).profiles] == ["compressed"]
