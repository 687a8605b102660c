"""The process that runs one cell, in a work directory from which it can resume."""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

import edgeq
from edgeq.experiments.results.baselines import (
    collect_policy_steps,
    score_constant_policy,
    score_random_policy,
)
from edgeq.experiments.results.cells import Cell, DemoSource, DevicePhase
from edgeq.experiments.results.motion import measure_motion
from edgeq.experiments.results.reading import parse_manifest, parse_profile, read_loop, read_run
from edgeq.experiments.results.records import Loop, Outcome, Run, Timing
from edgeq.experiments.studies.build import make_bundle, train_cell
from edgeq.experiments.studies.cell_process import BUNDLE, DEMOS, EXPERT, OUTCOME, REQUEST, Request
from edgeq.profiling.sweep import has_failed
from edgeq.replay import LAYOUTS
from edgeq.storage.bundle import read_bundle, read_manifest
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.run_directory import RunDirectory
from edgeq.utils import memory
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.files import write_atomically
from edgeq.utils.host import get_busy_cpu_seconds, get_cpu_count
from edgeq.utils.signals import run_subprocess, unwind_on_signals

_PROFILE: dict[str, Any] = {"real_steps": 4_000, "updates": 20}  # enough to measure memory
_NO_LATENCY: dict[str, Any] = dict.fromkeys(
    ("act_us", "act_p99_us", "update_ms")
)  # cells share CPUs
_MOTION_STEPS = 2_000
_MAX_OTHER_LOAD = 0.05  # as a fraction of the cores, for a timing to count


def run_cell(request: Request, directory: Path) -> Outcome:
    """Train and measure the cell in `request`, in its work `directory`."""
    cell, name = request.cell, request.name
    if cell.timed:
        return Outcome(timing=_time_training(cell, name, request.device))
    make_bundle(replace(cell, device=None), directory, directory / BUNDLE, request.device)
    if cell.device:
        return Outcome(loop=_learn_on_device(cell, cell.device, name, directory))
    return Outcome(run=_measure_run(cell, name, directory, request.memory))


def _time_training(cell: Cell, name: str, device: str | None) -> Timing:
    """From the first report of progress after learning has begun, where there is one."""
    samples = [_TimeSample.now(0)]

    def record_sample(steps: int, *_: object) -> None:
        samples.append(_TimeSample.now(steps))

    with tempfile.TemporaryDirectory() as out:
        train_cell(cell, Path(out), device, eval_every=0, progress=record_sample)
        host = f"{read_run(RunDirectory(Path(out)), name).host}, {get_cpu_count()} cores"
    *earlier, end = samples
    start = next((m for m in earlier if m.steps >= cell.settings.learning_starts), earlier[0])
    steps, seconds, others = np.subtract(end, start).tolist()
    rate, was_alone = (
        round(steps / seconds, 1),
        others < _MAX_OTHER_LOAD * get_cpu_count() * seconds,
    )
    return Timing(name, cell.task, cell.settings, host, rate, was_alone)


class _TimeSample(NamedTuple):
    steps: int
    seconds: float
    others: float  # processor seconds

    @classmethod
    def now(cls, steps: int) -> Self:
        return cls(steps, time.monotonic(), get_busy_cpu_seconds() - time.process_time())


def _measure_run(cell: Cell, name: str, directory: Path, memory_limit: int) -> Run:
    exported = parse_manifest(read_manifest(directory / BUNDLE), name)
    run = read_run(RunDirectory(directory / "run"), name).merge(exported)
    run = replace(run, random_scores=score_random_policy(cell.task, cell.episodes, cell.seed))
    if cell.start:
        return _add_demo_baselines(run, cell, cell.start, directory)
    rows = []
    if cell.settings.learns_on_device:
        profile = edgeq.profile(
            directory / BUNDLE,
            env=cell.task.env,
            buffer=max(run.buffer, 32),
            storage=list(LAYOUTS),
            memory=max(0, memory_limit - memory.get_rss_bytes()),
            out=directory / "profile.json",
            **_PROFILE,
        )
        if row := next(filter(has_failed, profile.rows), None):
            raise EdgeqError(f"its {row['storage']} profile {row['problem']}")
        rows = parse_profile(asdict(profile))[0]
    steps = collect_policy_steps(read_bundle(directory / BUNDLE), _MOTION_STEPS)
    return replace(
        run,
        motion=measure_motion(steps, run.task.observation_spec),
        measurements=[replace(row, model=name, **_NO_LATENCY) for row in rows],
    )


def _add_demo_baselines(run: Run, cell: Cell, start: DemoSource, directory: Path) -> Run:
    run = replace(run, basis=DemoFile(directory / DEMOS).summarize_best(start.top))
    if run.demos and start.data in ("bc", "dagger"):
        run = replace(run, demos=replace(run.demos, player=start.data))
    if start.data == "random":  # this control cell also scores the constant policy
        run = replace(run, held_scores=score_constant_policy(cell.task, cell.episodes, cell.seed))
    if start.expert:
        options: dict[str, Any] = {
            "episodes": cell.episodes,
            "seed": cell.seed,
            "precision": "fp32",
        }
        played = edgeq.evaluate(
            directory / EXPERT, env=cell.task.env, **asdict(cell.task.shifts), **options
        )
        run = replace(run, expert_scores=played.scores)
    return run


def _learn_on_device(cell: Cell, phase: DevicePhase, name: str, directory: Path) -> Loop:
    """Through the command line, so that the peak memory is that of a device's process."""
    conditions: dict[str, Any] = {"env": cell.task.env, **asdict(phase.shifts)}
    options = (
        conditions
        | phase.options.to_stored_dict()
        | {"steps": phase.steps, "out": directory / "loop"}
    )
    arguments = [
        f"--{key.replace('_', '-')}" + f"={v}" * (v is not True) for key, v in options.items()
    ]
    command = [sys.executable, "-P", "-m", "edgeq", "run", str(directory / BUNDLE), "--learn"]
    if code := run_subprocess(command + arguments)[0]:
        sys.exit(code if code > 0 else f"the loop was killed by signal {-code}")
    loop = read_loop(LoopDirectory(directory / "loop"), name)
    require(loop.steps >= phase.steps, "it was stopped")
    require(not loop.stopped_learning, "the device's learner failed; lower its learning_rate")
    learned, frozen = (
        edgeq.evaluate(
            directory / model, episodes=cell.episodes, seed=cell.seed, **conditions
        ).scores
        for model in ("loop", BUNDLE)
    )
    baseline = score_random_policy(loop.task, cell.episodes, cell.seed)
    return replace(loop, scores=learned, frozen_scores=frozen, random_scores=baseline)


def _stop_with_parent() -> None:
    """The parent holds the other end of standard input, which even a kill closes."""
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("edgeq").setLevel(logging.INFO)
    work_directory = Path(sys.argv[1])
    try:
        with unwind_on_signals():
            outcome = run_cell(
                msgspec.json.decode((work_directory / REQUEST).read_bytes(), type=Request),
                work_directory,
            )
    except EdgeqError as error:
        sys.exit(str(error))
    with write_atomically(work_directory / OUTCOME) as file:
        file.write(msgspec.json.encode(outcome))
