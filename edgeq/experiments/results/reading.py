"""Converts runs, bundles, loops, profiles and stored cells to records."""

import io
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from edgeq.experiments.results.cells import STUDY_LOOP_OPTIONS
from edgeq.experiments.results.records import Curve, Loop, Measurement, Outcome, Run, Timing
from edgeq.experiments.results.study_directory import read_cell
from edgeq.online.options import LoopOptions, read_loop_options
from edgeq.online.status import read_history, status
from edgeq.profiling.estimates import (
    compute_min_budget,
    estimate_acting_bytes,
    estimate_learning_bytes,
)
from edgeq.profiling.sweep import has_failed
from edgeq.rl.episodes import DemoSummary
from edgeq.storage.bundle import Bundle, read_manifest
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.loop_directory import BASE, LoopDirectory
from edgeq.storage.metrics_file import NAME, read_metrics
from edgeq.storage.model import read_settings, read_task
from edgeq.storage.recording import measure_recording_footprint
from edgeq.storage.run_directory import RunDirectory
from edgeq.utils.files import decode_path_text
from edgeq.utils.host import format_host_name, upgrade_host_name
from edgeq.utils.units import format_count, format_size

_CURVE_POINTS = 100
_CONSTANTS = ("background", "context.sensor_mean", "context.sensor_scale")  # stored, not trained

_Measured = TypeVar("_Measured", Run, Loop, Timing, Measurement)


def read_outcome(path: Path) -> Outcome:
    """Return the outcome of the cell stored at `path`. Raises `EdgeqError` if it is corrupt.

    The labels that reports group by are derived from the cell's definition. The stored ones depend
    on the fields and defaults of the release that wrote them, and would separate its seeds.
    """
    result = read_cell(path)
    cell, outcome = result.cell, result.outcome
    if run := outcome.run:
        rows = [_upgrade_host(row) for row in run.measurements]
        run = replace(run, measurements=rows, teaching=cell.teaching if cell.start else "")
        return Outcome(run=_upgrade_host(run))
    if loop := outcome.loop:
        if cell.device:
            loop = replace(loop, options=_format_options(_select_changed(cell.device.options)))
        return Outcome(loop=_upgrade_host(loop))
    return Outcome(timing=_upgrade_host(outcome.timing)) if outcome.timing else outcome


def _upgrade_host(record: _Measured) -> _Measured:
    return replace(record, host=upgrade_host_name(record.host))


def _select_changed(options: LoopOptions) -> dict[str, Any]:
    defaults = vars(STUDY_LOOP_OPTIONS)
    return {name: value for name, value in vars(options).items() if value != defaults[name]}


def _format_options(options: Mapping[str, Any]) -> str:
    excluded = ("buffer", "memory", "seed")
    return ", ".join(f"{key} {value}" for key, value in options.items() if key not in excluded)


def read_run(directory: RunDirectory, name: str) -> Run:
    """Return a record called `name` from a run's description and metrics. It has no scores."""
    description, rows = directory.read_description(), read_metrics(directory.path / NAME)
    last = rows[-1] if rows else {"steps": 0, "seconds": 0, "transitions": 0}
    demos = DemoFile(directory.demos).material if directory.demos.exists() else None
    x_column, error_column = ("round", "error") if "round" in last else ("steps", "td_error")

    def get_curve(column: str, digits: int) -> Curve:
        return _downsample([(int(r[x_column]), r[column]) for r in rows if column in r], digits)

    return replace(
        _build_run(name, description, int(last["steps"]), description.get("host")),
        seconds=round(last["seconds"], 1),
        transitions=int(last["transitions"]),
        curve=get_curve("score", 2),
        updates=int(last["updates"]) if "updates" in last else None,
        rounds=int(last.get("round", 0)),
        errors=get_curve(error_column, 4) if demos else [],
        demos=demos,
    )


def _downsample(curve: Curve, digits: int = 2) -> Curve:
    if len(curve) > _CURVE_POINTS:
        indices = np.linspace(0, len(curve) - 1, _CURVE_POINTS).round().astype(int)
        curve = [curve[index] for index in indices]
    return [(steps, round(score, digits)) for steps, score in curve]


def _build_run(
    name: str, description: Mapping[str, Any], steps: int, host: dict[str, Any] | None
) -> Run:
    slots = description["graphs"].get("policy", {})
    sizes = [math.prod(slot["shape"]) for key, slot in slots.items() if key not in _CONSTANTS]
    task, settings = read_task(description), read_settings(description)
    return Run(
        *(name, task, settings, steps, format_host_name(host)),
        parameters=sum(sizes) or None,
        random_scores=description.get("random_scores", []),
    )


def parse_manifest(manifest: Mapping[str, Any], name: str) -> Run:
    """Return a record called `name` of the model in a bundle's manifest."""
    measured = manifest["measured"]
    rows = measured.get("precisions", {})
    return replace(
        _build_run(name, manifest, measured["steps"], measured.get("host")),
        seconds=measured.get("training_seconds"),
        scores={precision: row["scores"] for precision, row in rows.items() if "scores" in row},
        agreement=rows.get("int8", {}).get("agreement"),
        updates=measured.get("updates"),
        rounds=measured.get("rounds", 0),
        demos=DemoSummary(**measured["demos"]) if "demos" in measured else None,
        device_steps=measured.get("device_steps"),
    )


def estimate_measurement(bundle: Bundle, model: Run) -> Measurement:
    """Estimate the memory of `bundle`, whose record is `model`, at the buffer it trained with."""
    settings, replay_bytes = bundle.settings, 0
    peak_bytes = acting_bytes = estimate_acting_bytes(bundle)
    if settings.learns_on_device:
        footprint = measure_recording_footprint(
            io.BytesIO(bundle.play), "compressed", settings.window, bundle.task.observation_spec
        )
        replay_bytes = footprint.get_required_bytes(settings.buffer)
        peak_bytes = estimate_learning_bytes(bundle) + replay_bytes
    row = bundle.measured.get("precisions", {}).get(bundle.precisions[0], {})
    return Measurement(
        *(model.name, model.host, settings.buffer, "compressed", replay_bytes, peak_bytes),
        estimated=True,
        act_us=row.get("latency_us", {}).get("p50"),
        act_p99_us=row.get("latency_us", {}).get("p99"),
        acting_bytes=acting_bytes,
        budget_bytes=compute_min_budget(peak_bytes, replay_bytes),
    )


def read_loop(directory: LoopDirectory, name: str) -> Loop:
    """Return a record called `name` from a loop's status and history. It has no scores."""
    latest = status(directory.path)
    reports = read_history(latest)
    options, learning = read_loop_options(directory), latest.learning
    limits = [format_count(options.transitions)] if options.buffer or not options.memory else []
    limits += [format_size(options.memory_bytes)] if options.memory_bytes else []
    # Each report has the peak of its own process, and a resumed loop has had several.
    peaks = [each.learning.get("peak_rss_bytes", 0) for each in (latest, *reports)]
    scores = {each.steps: each.recent_score for each in reports if each.recent_score is not None}
    return Loop(
        name=name,
        task=directory.read_task(),
        settings=read_settings(read_manifest(directory.path / BASE)),
        steps=latest.steps,
        host=format_host_name(directory.read_description().get("host")),
        seed=options.seed,
        options=_format_options(directory.read_options()),
        size=" in ".join(limits),
        transitions=learning.get("transitions", 0),
        stopped_learning=learning.get("stopped", False),
        peak_bytes=max(peaks) or None,
        kept=latest.swaps.get("kept"),
        curve=_downsample(sorted(scores.items())),
    )


def parse_profile(profile: Mapping[str, Any]) -> tuple[list[Measurement], list[Run]]:
    """Return a profile's valid rows, and its models with their rows. Format 1 has no models."""
    raw_rows = [row for row in profile["rows"] if not has_failed(row)]
    rows = [
        Measurement(
            model=decode_path_text(Path(row["model"]).name),
            host=format_host_name(profile["host"]),
            buffer=row["buffer"],
            storage=row["storage"],
            replay_bytes=row["replay_bytes"] or row.get("needed_replay_bytes"),
            peak_bytes=row["peak_rss_bytes"] or row["needed_bytes"],
            estimated=row["problem"] is not None,
            parts=row.get("memory", {}),
            act_us=row["act_us"] and row["act_us"]["p50"],
            update_ms=row["update_ms"] and row["update_ms"]["p50"],
            act_p99_us=row["act_us"] and row["act_us"]["p99"],
            acting_bytes=row.get("acting_rss_bytes"),
            budget_bytes=row.get("budget_bytes"),
        )
        for row in raw_rows
    ]
    runs = [
        replace(
            parse_manifest(manifest, decode_path_text(Path(path).name)),
            measurements=[m for m, row in zip(rows, raw_rows, strict=True) if row["model"] == path],
        )
        for path, manifest in profile.get("models", {}).items()
    ]
    return rows, runs
