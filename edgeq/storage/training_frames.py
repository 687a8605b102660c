"""The frames from training that a bundle, a run or a loop holds."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from edgeq.replay.factory import create_replay
from edgeq.replay.steps import FIRST
from edgeq.storage.bundle import read_bundle_steps
from edgeq.storage.loop_directory import BASE, LoopDirectory
from edgeq.storage.recording import BUNDLED_STEPS
from edgeq.storage.run_directory import RunDirectory
from edgeq.utils.arrays import Array


def read_training_frames(path: Path) -> Iterator[tuple[Array, bool]]:
    """Yield consecutive frames of one environment, each with whether it starts an episode.

    A loop gives those of its base bundle. A run gives the newest in its replay, which is loaded for
    that, or none before its first checkpoint.

    Raises:
        EdgeqError: The model at `path` is corrupt.
    """
    if RunDirectory(path).exists():
        yield from _read_replay_frames(RunDirectory(path))
    else:
        for _, step in read_bundle_steps(path / BASE if LoopDirectory(path).exists() else path):
            yield step.frames[0], bool(step.first[0])


def _read_replay_frames(run: RunDirectory) -> Iterator[tuple[Array, bool]]:
    model, checkpoints = run.read(), run.open_checkpoints()
    if checkpoint := checkpoints.read_newest():
        capacity = min(model.settings.buffer, BUNDLED_STEPS * model.settings.streams)
        replay = create_replay(
            replace(model.settings, buffer=capacity), model.task.observation_spec
        )
        checkpoints.restore(checkpoint, replay)
        for frame, step in replay.iterate_newest(BUNDLED_STEPS):
            yield frame.copy(), bool(step["flags"] & FIRST)
