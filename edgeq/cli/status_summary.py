"""Human-readable text about loops: the results of `status` and `deploy`."""

from __future__ import annotations

import shlex
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from edgeq.cli.output import format_table
from edgeq.utils.progress import format_score
from edgeq.utils.units import format_size

if TYPE_CHECKING:
    from edgeq.online.deploy import Deployment
    from edgeq.online.run import RunResult
    from edgeq.online.status import Status

_COLUMNS = ("loop", "state", "health", "steps", "score", "missed", "peak", "reported", "deployed")
_DEPLOYMENT_STATES = {"pending": "pending until its trial ends", "kept": "kept after its trial"}


def format_status(result: Status) -> str:
    """Format the result of `status`."""
    lines = [f"{result.path}: {result.state} at step {result.steps:,} ({result.protocol})."]
    if result.reported_at is not None:
        lines[0] += f" Last report {_format_age(result.reported_at)}."
    if result.recent_score is not None:
        lines.append(
            f"Recent score, including trials and exploration: {format_score(result.recent_score)}."
        )
    lines += format_loop_lines(result)
    if deployment := result.deployment:
        state = _DEPLOYMENT_STATES.get(deployment["state"], deployment["state"])
        lines.append(f"Deployed: {deployment['model']}, {state}.")
    if result.running and result.on_trial:
        lines.append("New weights are acting now, on trial.")
    if result.learns:
        saved = "never" if result.saved_at is None else _format_age(result.saved_at)
        lines.append(f"Saved: {saved}; a restart would resume from step {result.saved_steps:,}.")
    elif result.memory:
        peak, cap = format_size(result.memory["peak_rss_bytes"]), result.memory["cap_bytes"]
        of_cap = f" of {format_size(cap)}" if cap else ""
        lines.append(f"It only acts. Memory: peak {peak}{of_cap}.")
    return "\n".join(lines + [f"Problem: {problem}" for problem in result.problems])


def format_status_table(loops: Mapping[Path, Status | None]) -> str:
    """Format one row for each directory. One that is None is unreadable."""
    rows = [list(_COLUMNS)]
    for path, result in loops.items():
        cells = ["unreadable", "unhealthy"] if result is None else _format_cells(result)
        rows.append([str(path), *cells] + ["-"] * (len(_COLUMNS) - 1 - len(cells)))
    return format_table(rows)


def _format_cells(result: Status) -> list[str]:
    activity = "learning" if result.learns else "acting"
    peak_bytes = (result.memory or result.learning).get("peak_rss_bytes")
    return [
        activity if result.running else result.state,
        "unhealthy" if result.unhealthy else "ok",
        f"{result.steps:,}",
        "-" if result.recent_score is None else format_score(result.recent_score),
        f"{result.deadlines['missed']:,}" if result.deadlines.get("hz") else "-",
        format_size(peak_bytes) if peak_bytes else "-",
        "-" if result.reported_at is None else _format_age(result.reported_at),
        "{model} ({state})".format(**result.deployment) if result.deployment else "-",
    ]


def _format_age(timestamp: float) -> str:
    return f"{timedelta(seconds=max(0, round(time.time() - timestamp)))} ago"


def format_loop_lines(result: RunResult | Status) -> list[str]:
    """Return the lines about deadlines, learning and memory that `run` and `status` share."""
    lines = []
    if result.deadlines.get("hz"):
        lines.append(
            "Image to action: p99 {p99_ms:.2f} ms, worst {worst_ms:.2f} ms; "
            "{missed:,} of {steps:,} deadlines missed at {hz:g} Hz.".format(**result.deadlines)
        )
    if learning := result.learning:
        swaps = result.swaps
        lines += [
            f"Learning{' has stopped' * learning['stopped']}: {result.updates:,} updates, "
            f"on batches of {learning['batch_size']}; new weights kept: {swaps['kept']}, "
            f"rolled back: {swaps['rolled_back']}, screened out: {swaps.get('screened_out', 0)}.",
            f"Memory: peak {format_size(learning['peak_rss_bytes'])} of "
            f"{format_size(learning['cap_bytes'])}; {learning['transitions']:,} transitions "
            f"in {format_size(learning['replay_bytes'])}.",
        ]
        if trial_steps := swaps.get("trial_steps"):
            line = f"Trials took {trial_steps / max(1, result.steps):.0%} of the steps"
            if retests := swaps.get("base_retests"):
                line += (
                    f"; the base policy won {swaps.get('base_restored', 0)} of {retests} retests"
                )
            lines.insert(-1, f"{line}.")
    return lines


def format_deployment(result: Deployment) -> str:
    """Format the result of `deploy`."""
    path = shlex.quote(str(result.path))
    if result.state == "rolled back":
        when = "in a few seconds" if result.running else "from its next start"
        return f"Rolled back {result.model}. {result.path} acts without it {when}."
    when = "within a few seconds" if result.running else "at its next start"
    return (
        f"Deployed {result.model}. {result.path} loads it {when}, and keeps it unless it loses "
        f"its trial.\nFollow it with `edgeq status {path}`, "
        f"or undo it with `edgeq deploy --rollback {path}`."
    )
