"""The status of loops in Prometheus's text format, for node_exporter's textfile collector."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from edgeq.utils.files import decode_path_text

if TYPE_CHECKING:
    from edgeq.online.status import Status


class _Metric(NamedTuple):
    name: str  # a counter's ends in _total
    field: str  # of `Status`, and after a dot a key of that field
    description: str
    factor: float = 1


_METRICS = (
    _Metric("running", "running", "Whether a process has the loop open."),
    _Metric("learning", "learns", "Whether the loop was started with --learn."),
    _Metric("last_report_timestamp_seconds", "reported_at", "The time of the latest report."),
    _Metric("last_save_timestamp_seconds", "saved_at", "The time of the newest checkpoint."),
    _Metric("steps_total", "steps", "Actions taken."),
    _Metric("updates_total", "updates", "Gradient updates."),
    _Metric("recent_score", "recent_score", "The mean score of the last 16 episodes."),
    _Metric("on_trial", "on_trial", "Whether a candidate acts instead of the incumbent."),
    _Metric("trial_steps_total", "swaps.trial_steps", "Steps in which a candidate acted."),
    _Metric("candidates_kept_total", "swaps.kept", "Learned candidates that were promoted."),
    _Metric("candidates_rolled_back_total", "swaps.rolled_back", "Candidates that lost a trial."),
    _Metric("candidates_screened_out_total", "swaps.screened_out", "Candidates screened out."),
    _Metric("deadlines_total", "deadlines.steps", "Steps since the process started."),
    _Metric("deadlines_missed_total", "deadlines.missed", "Steps whose action was late."),
    _Metric("latency_p99_seconds", "deadlines.p99_ms", "The p99 image-to-action time.", 1e-3),
    _Metric("latency_max_seconds", "deadlines.worst_ms", "The worst image-to-action time.", 1e-3),
    _Metric("memory_bytes", "memory.rss_bytes", "The resident memory of the process tree."),
    _Metric("memory_peak_bytes", "memory.peak_rss_bytes", "The peak resident memory."),
    _Metric("memory_cap_bytes", "memory.cap_bytes", "The limit on the resident memory."),
    _Metric("replay_transitions", "learning.transitions", "Transitions in replay."),
    _Metric("dropped_steps_total", "learning.dropped_steps", "Steps that were not stored."),
    _Metric("td_error", "learning.td_error", "The mean absolute TD error."),
)


def format_metrics(loops: Mapping[Path, Status | None]) -> str:
    """Format the status of each directory. One that is None is unreadable, and so unhealthy."""
    labels = {path: f"loop={_quote(str(path.absolute()))}" for path in loops}
    readable = {labels[path]: each for path, each in loops.items() if each is not None}
    health = {labels[path]: bool(each and not each.unhealthy) for path, each in loops.items()}
    lines = [*_format_family("healthy", "Whether the loop needs no attention.", health)]
    for name, field, description, factor in _METRICS:
        values = {label: _get_value(each, field) for label, each in readable.items()}
        scaled = {label: value * factor for label, value in values.items() if value is not None}
        lines += _format_family(name, description, scaled)
    deployments = {
        ",".join([label, *(f"{key}={_quote(text)}" for key, text in each.deployment.items())]): 1
        for label, each in readable.items()
        if each.deployment
    }
    lines += _format_family("deployment_info", "The latest deployed model.", deployments)
    return "\n".join(lines)


def _get_value(status: Status, field: str) -> float | None:
    name, _, key = field.partition(".")
    value = getattr(status, name).get(key) if key else getattr(status, name)
    return value if isinstance(value, int | float) else None


def _format_family(name: str, description: str, samples: Mapping[str, float]) -> Iterator[str]:
    if samples:
        yield f"# HELP edgeq_{name} {description}"
        yield f"# TYPE edgeq_{name} {'counter' if name.endswith('_total') else 'gauge'}"
        yield from (f"edgeq_{name}{{{labels}}} {value:.15g}" for labels, value in samples.items())


def _quote(text: str) -> str:
    escaped = decode_path_text(text).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'"{escaped}"'
