"""Concurrent and killed writers, and a clock that is wrong."""

import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

from helpers import CATCH
from released import unpack

import edgeq
from edgeq.storage.resolve import find_demos, find_model
from edgeq.storage.run_directory import RunDirectory
from edgeq.utils.files import write_atomically, write_json

KILLED_WRITER = """
import os, pathlib, sys, edgeq.utils.files
with edgeq.utils.files.write_atomically(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


def test_overlapping_writers_each_publish_a_whole_file():
    path = Path("result")
    with write_atomically(path) as first:
        first.write(b"first, ")
        first.flush()
        with write_atomically(path) as second:
            second.write(b"second")
        assert path.read_bytes() == b"second"
        first.write(b"complete")
    assert path.read_bytes() == b"first, complete"
    assert os.listdir() == ["result"]


def test_only_the_files_of_killed_writers_are_removed():
    Path(".notes.partial").touch()
    for name in ("first", "second"):
        subprocess.run([sys.executable, "-c", KILLED_WRITER, name], check=True)
        assert len(os.listdir()) == 2
    write_json(Path("third"), {})
    assert sorted(os.listdir()) == [".notes.partial", "third"]


def test_a_cleanup_between_create_and_lock_does_not_fail_the_write(monkeypatch):
    def lock_after_another_write(*arguments):
        monkeypatch.setattr(fcntl, "flock", flock)
        write_json(Path("other"), 1)
        flock(*arguments)

    flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lock_after_another_write)
    write_json(Path("result"), 2)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "other": "1\n",
        "result": "2\n",
    }


def test_every_zip_is_written_with_the_clock_in_1970(monkeypatch):
    unpack("release-0.2.0.tar.xz")
    monkeypatch.setattr(time, "time", lambda: 60.0)
    edgeq.run(learn=True, env=CATCH, out="loop", steps=332)
    assert edgeq.status("loop").saved_steps == 332
    assert edgeq.export("loop", episodes=0).measured["device_steps"] == 332
    assert len(edgeq.import_demos("play.demos").episodes) == 3


def test_the_last_result_is_the_newest_after_the_clock_goes_back():
    unpack("release-0.2.0.tar.xz")
    next_year = time.time() + 365 * 86_400
    for name in ("model.edgeq", "play.demos"):
        os.utime(name, (next_year, next_year))
    assert edgeq.export("loop", episodes=0).path == find_model(None)
    run = RunDirectory(Path("run"))
    run.write(run.read(), {}, 1)
    assert find_model(None) == run.path
    assert edgeq.import_demos("play.demos").path == find_demos(None)
