"""One of everything that edgeq stores. `python tests/released.py` writes this release's fixture."""

import hashlib
import json
import os
import shutil
import tarfile
import tempfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import numpy as np
from helpers import CATCH, ROOT

import edgeq
from edgeq.experiments.reports.sources import gather
from edgeq.replay.factory import create_replay
from edgeq.specs import DQN_FRAMES
from edgeq.storage.bundle import read_bundle
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.run_directory import RunDirectory

FIXTURES = ROOT / "tests" / "fixtures"
RELEASED_CATCH = "toys:Catch-v0"
SMALL = {"copies": 2, "buffer": 200, "learning_starts": 64, "layer_norm": False, "eval_every": 0}


def unpack(name):
    shutil.unpack_archive(FIXTURES / name, ".")
    Path("toys.py").write_text("import fake_envs")  # the module that 0.2.0's files name


def digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in arrays)).hexdigest()[:16]


def digests(named):
    return {name: digest(array) for name, array in named.items()}


def read_saved_state(directory, replay):
    checkpoints = directory.open_checkpoints()
    checkpoints.restore(checkpoint := checkpoints.read_newest(), replay)
    return {
        "counters": asdict(checkpoint.read_counters()),
        "arrays": digests(checkpoint.load_arrays()),
        "transitions": len(replay),
        "replay": [digest(*row) for row in replay.iterate_newest(replay.rows)],
    }


def contents():
    """What edgeq reads in the files of the working directory."""
    bundle, demos = read_bundle(Path("model.edgeq")), DemoFile(Path("play.demos"))
    run, loop = RunDirectory(Path("run")), LoopDirectory(Path("loop"))
    episodes = [*map(demos.read, range(len(demos.summaries)))]
    read = {
        "bundle": {
            "task": asdict(bundle.task),
            "settings": asdict(bundle.settings),
            "weights": {name: digests(graph.values()) for name, graph in bundle.graphs.items()},
            "arrays": digests(bundle.arrays),
            "play": [digest(actions, *step) for actions, step in bundle.read_stored_steps()],
            "measured": bundle.measured,
        },
        "demos": [
            [asdict(each.summary), digest(each.steps), digest(*each.frames((84, 84)))]
            for each in episodes
        ],
        "run": read_saved_state(run, create_replay(run.read().settings, DQN_FRAMES)),
        "loop": read_saved_state(loop, edgeq.ReplayBuffer(200)) | {"options": loop.read_options()},
        "status": asdict(edgeq.status("loop")),
        "results": {name: asdict(gather([name])) for name in ("run", "profile.json", "study")},
    }
    return json.loads(json.dumps(read, default=str))


def create_sparse_network(*arguments):
    """A network whose weights stay zero as it learns, so that the fixture packs small."""
    from edgeq.models.network import create_network

    network = create_network(*arguments)
    for layer in (*network.convs, network.hidden):
        layer.weight.data[4:], layer.bias.data[4:], layer.bias.data[:4] = 0, -1, 0.5
    network.hidden.weight.data.view(256, -1, 32)[:, :, 4:] = 0
    return network


def write_everything():
    edgeq.record_demos(random=True, env=CATCH, episodes=3, out="play.demos")
    with mock.patch("edgeq.training.job.create_network", create_sparse_network):
        edgeq.train(CATCH, preset="fast", demos="play.demos", steps=300, out="run", **SMALL)
    edgeq.export("run", int8=True, env=CATCH, episodes=3, out="model.edgeq")
    options = {"buffer": 200, "forbid": 2, "delay": 1, "steps": 300}
    edgeq.run("model.edgeq", learn=True, env=CATCH, demos="play.demos", out="loop", **options)
    edgeq.profile("model.edgeq", buffer=200, updates=2, out="profile.json")
    Path("study.toml").write_text(
        f'env = "{CATCH}"\nseeds = 1\nepisodes = 3\nsteps = 300\ncopies = 2\nbuffer = 200\n'
        "[[also]]\ndevice = { delay = 1, buffer = 200, steps = 300 }\n[[also]]\ntimed = true\n"
    )
    edgeq.study("study.toml", out="study")
    shutil.rmtree("study/work")
    shutil.rmtree("run/tensorboard")
    Path("contents.json").write_text(json.dumps(contents()))


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(ROOT / "tests")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_everything()
        with tarfile.open(FIXTURES / f"release-{edgeq.__version__}.tar.xz", "x:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path)
