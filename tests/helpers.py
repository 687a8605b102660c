import io
import json
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from edgeq.cli.main import main
from edgeq.replay import Batch
from edgeq.replay.factory import create_replay
from edgeq.storage.run_directory import RunDirectory

CATCH = "fake_envs:Catch-v0"
RIG = "fake_envs:Rig-v0"
# For tests of something else: tiled updates are the fastest, and equal networks share their graphs.
CHEAP = {"augment": False, "action_history": False, "update_every": 16, "target_period": 100}
QUICK = {"copies": 16, "learning_starts": 200, "explore_steps": 1500, "batch_size": 32}
QUICK |= {"eval_every": 0, "color": False} | CHEAP
ROOT = Path(__file__).parents[1]
PONG = ROOT / "export" / "pong-stack.edgeq"


def start(*arguments, cwd, without=(), env=None, **options):
    """The real program in its own process, as if the packages in `without` were not installed."""
    path = [str(ROOT / "tests")]
    if without:
        hider = Path(cwd, f".without-{'-'.join(without)}")
        hider.mkdir(exist_ok=True)
        hiding = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))"
        (hider / "sitecustomize.py").write_text(hiding)
        path.append(str(hider))
    return subprocess.Popen(
        [sys.executable, "-m", "edgeq", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)} | (env or {}),
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
    )


def cli(*arguments, **options):
    process = start(*arguments, **options)
    out, err = process.communicate(timeout=300)
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


def in_process(*arguments):
    """The program without the time that it takes to start. A traceback is raised."""
    with (
        mock.patch("sys.argv", ["edgeq", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    code = stopped.value.code or 0
    return subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())


def cli_json(*arguments, **options):
    done = cli(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def set_options(settings):
    return [
        ("--color" if value else "--gray") if name == "color" else f"--set={name}={value}"
        for name, value in settings.items()
    ]


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def load_checkpoint(path):
    directory = RunDirectory(Path(path))
    checkpoints, replay = (
        directory.open_checkpoints(),
        create_replay((model := directory.read()).settings, model.task.observation_spec),
    )
    checkpoints.restore(checkpoint := checkpoints.read_newest(), replay)
    return checkpoint, replay


def random_batch(rng, window, actions, size=32, busy=0.002):
    """Windows that differ from a flat background of 90 in a `busy` share of their pixels."""
    shape = (2, size, window, 84, 84)
    frames = np.where(rng.random(shape) < busy, rng.integers(256, size=shape), 90).astype(np.uint8)
    returns, discounts, importance = rng.random((3, size), np.float32)
    taken = rng.integers(actions, size=size)
    fields = frames[0], taken, 4 * returns - 2, discounts, frames[1], importance, np.arange(size)
    return Batch(*fields, *rng.integers(-1, actions, (2, size, window)))


def pretend_pi(files, throttled, monkeypatch):
    """Make the working directory look like the root of a Pi."""
    for name, text in (files | {"vcgencmd": f"#!/bin/sh\necho throttled={throttled}\n"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("vcgencmd").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd())
    monkeypatch.setattr("edgeq.utils.host._ROOT", Path.cwd())
