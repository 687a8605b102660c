"""An output path replaces only a file of its own kind."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import CATCH, in_process
from released import unpack

import edgeq
from edgeq import EdgeqError

COMMANDS = {
    "out.edgeq": "export loop --episodes 0 --out",
    "out.json": "profile model.edgeq --buffer 50 --updates 1 --out",
    "out.gif": f"eval model.edgeq --env {CATCH} --episodes 1 --video",
    "out.html": "report profile.json --out",
    "out.demos": "demos import play.demos --out",
}


@pytest.fixture(autouse=True)
def stored_files(empty_working_directory):
    unpack("release-0.2.0.tar.xz")


@pytest.mark.parametrize("output", COMMANDS)
def test_a_file_of_another_kind_is_refused_before_any_work(output):
    Path("notes.txt").write_text("notes")
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("manifest.json", '{"format": 1}')
    other_result = "profile.json" if output == "out.edgeq" else "model.edgeq"
    for source in ("notes.txt", "other.zip", "run/run.json", "play.demos", other_result):
        shutil.copy(source, output)
        # Work would fail on this environment, with another message.
        environment = [] if output == "out.html" else ["--env", "fake_envs:Missing-v0"]
        result = in_process(*COMMANDS[output].split(), output, *environment)
        assert result.returncode == 1
        (message,) = result.stderr.splitlines()
        assert output in message
        assert Path(output).read_bytes() == Path(source).read_bytes()


@pytest.mark.parametrize("output", COMMANDS)
def test_a_special_file_is_refused(output):
    os.mkfifo(output)
    assert in_process(*COMMANDS[output].split(), output).returncode == 1
    assert Path(output).is_fifo()


@pytest.mark.parametrize("output", COMMANDS)
def test_an_earlier_result_is_replaced(output):
    inodes = set()
    for _ in range(2):
        assert in_process(*COMMANDS[output].split(), output).returncode == 0
        inodes.add(Path(output).stat().st_ino)
    assert len(inodes) == 2


def test_a_bundle_is_recognized_under_any_suffix():
    shutil.copy("model.edgeq", "model.bin")
    assert "device_steps" in edgeq.export("loop", episodes=0, out="model.bin").measured


@pytest.mark.parametrize("suffix", [".html", ".md", ".csv", ".json", "-figures"])
def test_each_file_beside_an_earlier_report_is_checked(suffix):
    edgeq.report("profile.json", out="page.html")
    shutil.rmtree("page-figures", ignore_errors=True)
    Path(f"page{suffix}").write_text("notes")
    with pytest.raises(EdgeqError, match=f"page{suffix}, which is not a report's"):
        edgeq.report("profile.json", out="page.html")
    assert Path(f"page{suffix}").read_text() == "notes"


def test_the_state_of_a_loop_or_run_is_not_an_output_path():
    with pytest.raises(EdgeqError, match="saved state in loop"):
        edgeq.export("loop", episodes=0, out="loop/base.edgeq")
    shutil.copy(edgeq.import_demos("play.demos").path, "run/start.demos")
    with pytest.raises(EdgeqError, match="saved state in run"):
        edgeq.import_demos("play.demos", top=1, out="run/start.demos")
