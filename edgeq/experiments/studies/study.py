"""`edgeq study`."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeq.config.settings import check_device
from edgeq.experiments.results.cells import Cell
from edgeq.experiments.results.records import Outcome
from edgeq.experiments.results.study_directory import (
    CellResult,
    Description,
    StudyDirectory,
    read_cell,
)
from edgeq.experiments.studies import cost
from edgeq.experiments.studies.cell_process import BUNDLE, TEACHER, Request
from edgeq.experiments.studies.executors import Executor, Job, LocalExecutor
from edgeq.experiments.studies.grid import Grid
from edgeq.experiments.studies.study_file import read_study_file
from edgeq.utils.errors import EdgeqError, require, translate_missing_extras
from edgeq.utils.files import (
    RESULTS_DIRECTORY,
    StrPath,
    decode_path_text,
    lock_directory,
    require_empty_directory,
)
from edgeq.utils.host import get_cpu_count
from edgeq.utils.progress import ProgressCallback, ignore_progress
from edgeq.utils.signals import StopRequest, handle_stop_signals
from edgeq.utils.units import format_duration, format_size

log = logging.getLogger(__name__)


@dataclass
class CellStatus:
    """One cell of a study.

    Attributes:
        name: The stem of its file.
        status: `waiting`, `done` or `failed`.
        estimated_seconds: Its duration on one core.
        estimated_bytes: Its peak memory.
        problem: Why it failed.
    """

    name: str
    status: str
    estimated_seconds: float
    estimated_bytes: int
    problem: str | None = None


@dataclass(frozen=True)
class Study:
    """The result of `study`.

    Attributes:
        path: The study's directory.
        cells: Every cell, in the order of running.
        seconds: The duration of this call.
        interrupted: Whether a signal stopped it.
    """

    path: Path
    cells: list[CellStatus]
    seconds: float
    interrupted: bool


def study(
    name: StrPath = "paper-small",
    *,
    out: StrPath | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    device: str | None = None,
    plan: bool = False,
    progress: ProgressCallback = ignore_progress,
    **changes: Any,
) -> Study:
    """Run the cells of a study that its directory does not hold yet.

    Args:
        name: A built-in study, or the path of a TOML file.
        out: The study's directory. Default: `runs/study-NAME`.
        jobs: Cells at a time. Default: one for each core, as memory allows.
        cluster: The address of a Dask scheduler to run the cells on.
        device: Where torch trains: "auto" (the default), "cpu", "cuda" or "mps". It is not part of
            a cell's definition. A table or a Boolean replaces the file's `device` key instead.
        plan: Whether to only list the cells and their estimated cost.
        progress: Called with the cells done, the total and a short note.
        **changes: Values that replace the file's, as in `seeds=5`.

    Raises:
        EdgeqError: The file or an argument is invalid. A failed cell is reported in the result.
    """
    started = time.monotonic()
    require(sys.platform == "linux", "a study measures memory, which needs Linux")
    require(jobs is None or jobs >= 1, f"jobs must be 1 or more, not {jobs}")
    require(
        not (jobs and cluster), "a cluster runs a cell on each thread that it has; leave out --jobs"
    )
    if isinstance(device, Mapping) or str(device).lower() in ("true", "false"):  # the file's key
        changes["device"], device = device, None
    check_device(device)
    source = read_study_file(name, changes)
    title = decode_path_text(source.path.stem)
    # A study with changed values gets its own directory.
    suffix = "-changed" if changes.keys() - {"seeds", "demos", "expert"} else ""
    directory = StudyDirectory(
        RESULTS_DIRECTORY / f"study-{source.path.stem}{suffix}" if out is None else Path(out)
    )
    stored = directory.read_description() if directory.exists() else None
    if stored:
        require(
            stored.name == title,
            f"{directory.path} holds the study {stored.name!r}; name that, or choose another --out",
        )
    else:
        require_empty_directory(directory.path, [], "study")
    grid = Grid(source, stored.presets if stored else None)
    queue = JobQueue(grid, directory, progress, device)
    parallel_cells, timed_cells = (
        [c for c in queue.list_pending() if c.timed == timed] for timed in (False, True)
    )
    jobs = jobs or max(1, min(get_cpu_count(), len(parallel_cells)))
    log.info(f"{title}: {queue.summarize(None if cluster else jobs)}")
    if plan:
        return Study(directory.path, [*queue.entries.values()], time.monotonic() - started, False)

    executor = _connect_cluster(cluster) if cluster else LocalExecutor(jobs)
    with closing(executor), lock_directory(directory.path), handle_stop_signals() as stop:
        names = [entry.name for entry in queue.entries.values()]
        directory.describe(Description(title, source.about, names, grid.presets))
        queue.run(parallel_cells, executor, stop)
        queue.run(timed_cells, LocalExecutor(jobs=1), stop)
    return Study(directory.path, [*queue.entries.values()], time.monotonic() - started, stop.is_set)


def _connect_cluster(address: str) -> Executor:
    with translate_missing_extras("--cluster"):
        from edgeq.experiments.studies.cluster import Cluster
    return Cluster(address)


class JobQueue:
    """Tracks which cells of `grid` are done in `directory`, and runs the others on `device`."""

    def __init__(
        self, grid: Grid, directory: StudyDirectory, progress: ProgressCallback, device: str | None
    ) -> None:
        self._grid, self._directory, self._progress = grid, directory, progress
        self._device = device
        # By content and not by name, which a setting added in a later release would change.
        results = ((path.stem, read_cell(path)) for path in directory.list_cell_files())
        stored = {result.cell: (name, result.outcome) for name, result in results}
        self.entries: dict[Cell, CellStatus] = {}
        for cell in grid.cells:
            env = grid.get_task_sample(cell.task)
            name, outcome = stored.get(cell, (cell.name, None))
            estimates = round(cost.estimate_seconds(cell, env)), cost.estimate_bytes(cell, env)
            self.entries[cell] = CellStatus(name, "waiting", *estimates)
            if outcome and (outcome.timing is None or outcome.timing.was_alone):
                self._record_outcome(cell, outcome)

    def _record_outcome(self, cell: Cell, outcome: Outcome) -> None:
        entry = self.entries[cell]
        entry.status = "done" if outcome.problem is None else "failed"
        entry.problem = outcome.problem

    def list_pending(self) -> list[Cell]:
        """Return the cells that are waiting or have failed."""
        return [cell for cell, entry in self.entries.items() if entry.status != "done"]

    def summarize(self, jobs: int | None) -> str:
        """Describe the pending cells and their cost, at `jobs` cells at a time."""
        pending = [self.entries[cell] for cell in self.list_pending()]
        kinds = Counter(f"{cell.task.short_name} {cell.kind}" for cell in self.list_pending())
        text = f"{len(pending)} of {len(self.entries)} cells to run"
        if not pending:
            return text
        seconds = sum(entry.estimated_seconds for entry in pending)
        text += f" ({', '.join(f'{count} {kind}' for kind, count in kinds.items())}).\n"
        text += f"Roughly {format_duration(seconds)} on one of this machine's cores"
        if jobs and jobs > 1:
            parallel_seconds = seconds / min(jobs, get_cpu_count())
            text += f", or {format_duration(parallel_seconds)} with {jobs} at a time"
        return (
            f"{text}; up to {format_size(max(entry.estimated_bytes for entry in pending))} a cell."
        )

    def run(self, cells: list[Cell], executor: Executor, stop: StopRequest) -> None:
        """Run `cells` on `executor`, each after its parent, until all end or `stop` is made."""
        waiting, running = list(cells), dict[Future[Outcome | None], Cell]()
        with closing(executor):
            while (waiting or running) and not stop.is_set:
                unfinished = {*waiting, *running.values()}
                for cell in [each for each in waiting if each.parent not in unfinished]:
                    if (future := self._start(cell, executor)) is None:
                        break  # in order, so that a large one is not passed over indefinitely
                    running[future] = cell
                    waiting.remove(cell)
                done = set[Future[Outcome | None]]()
                while not (done or stop.is_set):
                    done = wait(running, 0.2, FIRST_COMPLETED).done
                for future in done:
                    self._finish(running.pop(future), future.result(), stop)
        for future, cell in running.items():  # any that finished while it was being stopped
            self._finish(cell, future.result(), stop)

    def _start(self, cell: Cell, executor: Executor) -> Future[Outcome | None] | None:
        entry, inputs = self.entries[cell], self._grid.files.get_inputs(cell)
        required_bytes = entry.estimated_bytes
        if cell.parent:
            parent = self.entries[cell.parent]
            if parent.problem:
                failed = Future[Outcome | None]()
                failed.set_result(Outcome(problem=f"its training, {parent.name}, failed"))
                return failed
            bundle = self._directory.get_work_directory(parent.name) / BUNDLE
            inputs[BUNDLE if cell.device else TEACHER] = bundle
            required_bytes += 0 if bundle.exists() else parent.estimated_bytes
        request = Request(entry.name, cell, required_bytes, self._device)
        return executor.start(Job(request, self._directory.get_work_directory(entry.name), inputs))

    def _finish(self, cell: Cell, outcome: Outcome | None, stop: StopRequest) -> None:
        if outcome is None:
            if not stop.is_set:
                raise EdgeqError("the cluster has gone; run the same command again to go on")
            return
        self._directory.save(name := self.entries[cell].name, CellResult(cell, outcome))
        self._record_outcome(cell, outcome)
        log.info(f"{name} failed: {outcome.problem}" if outcome.problem else f"{name} is done")
        if outcome.timing and not outcome.timing.was_alone:
            log.warning("The machine had other work, so the next run will time that again")
        self._progress(len(self.entries) - len(self.list_pending()), len(self.entries), "cells")
