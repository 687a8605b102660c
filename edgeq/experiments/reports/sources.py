"""Finds the results under some paths, and reads each once."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import msgspec

from edgeq.experiments.results import reading
from edgeq.experiments.results.inputs import describe_inputs
from edgeq.experiments.results.motion import measure_motion
from edgeq.experiments.results.records import Loop, Measurement, Run, Timing
from edgeq.experiments.results.study_directory import StudyDirectory
from edgeq.storage.bundle import SUFFIX, read_bundle, read_manifest
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.migrations import read_stored
from edgeq.storage.run_directory import RunDirectory
from edgeq.utils.deserialize import (
    MAX_JSON_BYTES,
    convert_json,
    translate_corruption_errors,
)
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.files import RESULTS_DIRECTORY, StrPath, decode_path_text

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudySummary:
    """A study's name and description, its number of cells, and how many have not run."""

    name: str
    about: str
    cells: int
    waiting: int


@dataclass
class Results:
    """All that a report reads.

    The `extra_models` are only ranked: bundles that loops exported, and bundles that share their
    settings and seed with one of `runs` but not its scores. Each of the `problems` is a name and an
    error message.
    """

    runs: list[Run] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    extra_models: list[Run] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    profiles: list[Measurement] = field(default_factory=list)
    studies: list[StudySummary] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)


def gather(paths: Sequence[StrPath]) -> Results:
    """Read the studies, runs, bundles, loops and profiles in or under `paths`.

    Args:
        paths: Results, or directories to search. If it is empty: the entries of the working
            directory, and everything under the results directory.

    Raises:
        EdgeqError: One of `paths` is missing or unreadable, or no results were found.
    """
    reader = _Reader()
    for path in map(Path, paths):
        require(path.exists(), f"{path} does not exist; name a study, run, loop, bundle or profile")
        if not reader.read(path):
            message = f"{path} is not a bundle or a profile; name one that edgeq wrote"
            require(path.is_dir(), message)
            reader.search(path)
    if not paths:
        reader.search(Path(), recursive=False)
        reader.search(RESULTS_DIRECTORY)
    results = reader.results
    results.runs, results.extra_models = [*reader.runs.values()], [*reader.extra_models.values()]
    for run in results.extra_models:
        if run.device_steps is not None:
            scores = run.scores.get("int8") or run.scores.get("fp32", [])
            loop = Loop(run.name, run.task, run.settings, run.device_steps, run.host, scores=scores)
            results.loops.append(loop)
    require(
        any(vars(results).values()),
        f"there are no results in {', '.join(map(str, paths)) or 'this directory'}; "
        "create some with `edgeq study`, `train` or `profile`",
    )
    return results


class _Reader:
    def __init__(self) -> None:
        self.results = Results()
        self.runs: dict[object, Run] = {}
        self.extra_models: dict[object, Run] = {}
        self._visited: set[Path] = set()
        self._envs_with_motion: set[tuple[str, ...]] = set()

    def search(self, directory: Path, *, recursive: bool = True) -> None:
        for path in sorted(directory.glob("[!.]*")):
            with self._record_errors(path):
                if not self.read(path) and recursive and path.is_dir() and not path.is_symlink():
                    self.search(path)

    @contextmanager
    def _record_errors(self, path: Path) -> Iterator[None]:
        """List an unreadable `path` in the report, instead of failing."""
        try:
            yield
        except (EdgeqError, OSError) as error:
            log.warning(f"Skipped: {error}")
            self.results.problems.append((_format_path(path), decode_path_text(str(error))))

    def read(self, path: Path) -> bool:
        """Read `path`, and return whether it is a result."""
        if path.resolve() in self._visited:
            return True
        with translate_corruption_errors(path, "restore it from a copy, or leave it out"):
            if StudyDirectory(path).exists():
                self._read_study(StudyDirectory(path))
            elif RunDirectory(path).exists():
                self._add_record(reading.read_run(RunDirectory(path), _format_path(path)))
            elif LoopDirectory(path).exists():
                self._add_record(reading.read_loop(LoopDirectory(path), _format_path(path)))
            elif path.suffix == SUFFIX:
                self._read_bundle(path)
            elif not self._read_json(path):
                return False
        self._visited.add(path.resolve())
        return True

    def _read_study(self, directory: StudyDirectory) -> None:
        description, files = directory.read_description(), directory.list_cell_files()
        pending = len(set(description.cells) - {path.stem for path in files})
        summary = StudySummary(description.name, description.about, len(files) + pending, pending)
        self.results.studies.append(summary)
        for path in files:
            with self._record_errors(path):
                self._read_cell(path, description.name, is_current=path.stem in description.cells)

    def _read_cell(self, path: Path, study: str = "", *, is_current: bool = True) -> None:
        outcome = reading.read_outcome(path)
        if outcome.problem is not None and is_current:
            self.results.problems.append((decode_path_text(path.stem), outcome.problem))
        if record := outcome.record:
            self._add_record(replace(record, study=study) if isinstance(record, Run) else record)

    def _read_bundle(self, path: Path) -> None:
        run, bundle = (
            reading.parse_manifest(read_manifest(path), _format_path(path)),
            read_bundle(path),
        )
        run = replace(run, estimate=reading.estimate_measurement(bundle, run))
        # Decoding all stored steps is slow, so it is done once for each environment and its inputs.
        key = run.task.env, *describe_inputs(run.task)
        if run.device_steps is None and key not in self._envs_with_motion:
            self._envs_with_motion.add(key)
            steps = [step for _, step in bundle.read_stored_steps()]
            run = replace(run, motion=measure_motion(steps, run.task.observation_spec))
        self._add_record(run)

    def _read_json(self, path: Path) -> bool:
        """Read a profile or a cell. A search for its keys identifies even a truncated one."""
        is_json = path.suffix.lower() == ".json" and path.is_file()
        data = path.read_bytes() if is_json and path.stat().st_size <= MAX_JSON_BYTES else b""
        if b'"cell"' in data and b'"outcome"' in data:
            self._read_cell(path)
        elif b'"play"' in data and b'"rows"' in data:
            rows, runs = reading.parse_profile(read_stored("profile", path.open("rb"), path))
            self.results.profiles += map(_validate_record, rows)
            for run in runs:
                self._add_record(run)
        else:
            return False
        return True

    def _add_record(self, record: Run | Loop | Timing) -> None:
        record = _validate_record(record)
        if isinstance(record, Run):
            self._add_run(record)
        elif isinstance(record, Loop):
            self.results.loops.append(record)
        else:
            self.results.timings.append(record)

    def _add_run(self, run: Run) -> None:
        """A run, its bundles, their profiles and any copies of them are one model."""
        settings = replace(run.settings, eval_every=0, eval_games=1)
        key: object = run.task, describe_inputs(run.task), settings, run.steps, run.demos
        models = self.runs
        # Equal settings do not imply equal weights: the teacher or the initial model may differ.
        scores = models[key].scores if key in models and not run.study else None
        if run.device_steps is not None or (scores and run.scores and scores != run.scores):
            models, key = self.extra_models, (key, run.device_steps, str(run.scores))
        models[key] = models[key].merge(run) if key in models else run


def _validate_record(record: T) -> T:
    """Check the types and ranges of values from editable JSON, which could break a plot."""
    return convert_json(msgspec.to_builtins(record), type(record))


def _format_path(path: Path) -> str:
    """Hide the directories outside the working directory, since reports are shared."""
    relative = os.path.relpath(path)
    is_outside = relative.startswith("..") or relative == "."
    return decode_path_text(path.resolve().name if is_outside else relative)
