"""Building a cell's bundle and its prerequisites. Files that already exist are reused."""

import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import edgeq
from edgeq.experiments.results.cells import Cell, DemoSource
from edgeq.experiments.results.inputs import get_input_options
from edgeq.experiments.studies.cell_process import DEMOS, EXPERT, TEACHER
from edgeq.storage.demo_file import DemoFile

_MAX_EPISODES_PER_CALL = 16


def make_bundle(
    cell: Cell, directory: Path, bundle: Path, device: str | None, inputs: Path | None = None
) -> None:
    """Train and export `cell`, unless its bundle exists.

    Args:
        cell: The definition.
        directory: The cell's work directory.
        bundle: The path to export to.
        device: The torch device to train on, or None for the default.
        inputs: The directory with the user's files. Default: `directory`.
    """
    if bundle.exists():
        return
    options: dict[str, Any] = {}
    if start := cell.start:
        inputs = inputs or directory
        if start.teacher:
            make_bundle(start.teacher, directory / "teacher", directory / TEACHER, device, inputs)
        options["demos"] = _prepare_demos(cell, start, directory, inputs)
        if start.expert:
            options |= {"expert": inputs / EXPERT, "start": directory / TEACHER}
    train_cell(cell, directory / "run", device, **options)
    scoring: dict[str, Any] = {"env": cell.task.env, "episodes": cell.episodes, "seed": cell.seed}
    edgeq.export(directory / "run", int8=not cell.task.full_frames, out=bundle, **scoring)


def train_cell(cell: Cell, out: Path, device: str | None, **options: Any) -> None:
    """Train `cell` in the directory `out` on `device`, with `options` for `train` or `imitate`."""
    train: Any = edgeq.imitate if cell.settings.imitates else edgeq.train
    arguments = _get_env_options(cell) | asdict(cell.settings) | options
    if device is not None:
        arguments["device"] = device
    if train(out=out, **arguments).interrupted:
        sys.exit("it was stopped")


def _get_env_options(cell: Cell) -> dict[str, Any]:
    conditions = asdict(cell.task.shifts) | {"dead_band": cell.task.dead_band}
    return {"env": cell.task.env} | conditions | get_input_options(cell.task)


def _prepare_demos(cell: Cell, start: DemoSource, directory: Path, inputs: Path) -> Path:
    """A recording that replaces the user's demonstrations has as many transitions."""
    path = directory / "start.demos"
    if start.data == "demos":
        return edgeq.import_demos(inputs / DEMOS, top=start.top, out=path).path
    player: dict[str, Any] = {"model": directory / TEACHER} if start.teacher else {"random": True}
    player |= _get_env_options(cell) | {"seed": cell.seed, "full_frames": cell.task.full_frames}
    while True:
        lengths = [each.transitions for each in DemoFile(path).summaries] if path.exists() else []
        if (remaining := start.transitions - sum(lengths)) <= 0:
            return path
        count = math.ceil(remaining * len(lengths) / sum(lengths)) if lengths else 1
        if edgeq.record_demos(
            out=path, episodes=min(count, _MAX_EPISODES_PER_CALL), **player
        ).interrupted:
            sys.exit("it was stopped")
