"""`edgeq status`: the latest report of a loop, and whether it is healthy."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypedDict

from edgeq.online.status_writer import HISTORY, OLD_HISTORY, drop_private_keys
from edgeq.storage.loop_directory import STATUS, LoopDirectory
from edgeq.storage.resolve import find_loop
from edgeq.utils.deserialize import check_integrity, convert_json, translate_corruption_errors
from edgeq.utils.errors import EdgeqError
from edgeq.utils.files import StrPath, is_locked

MAX_REPORT_AGE_SECONDS = 120
MAX_MISSED_FRACTION = 0.05
_MIN_MISSED_COUNT = 10  # the first steps are slow


@dataclass(frozen=True)
class Status:
    """The latest report of a loop.

    Attributes:
        path: The loop's directory.
        running: Whether a process has the loop open.
        protocol: The environment and its conditions.
        saved_steps: The step count of the newest checkpoint, from which a restart resumes.
        saved_at: The Unix time of that checkpoint, or None.
        learns: Whether its latest start was with `learn`.
        deployment: The `model` of the latest `deploy`, and its `state`: "pending" until its trial
            ends, and then "kept", "rejected" or "rolled back". None if there has been none.
        unhealthy: The reasons why the loop needs attention. It is empty for a healthy one.
        state: "running", "stopped" after a clean exit, "failed" after an error, or "killed".
        reported_at: The Unix time of the fields below, or None before the first report.
        steps: Steps since the loop first started.
        updates: Gradient updates since then.
        recent_score: The mean score of the last 16 episodes, or None if none has ended.
        on_trial: Whether a candidate is acting instead of the incumbent.
        swaps: The number of learned candidates `kept`, `rolled_back`, and `screened_out` before
            they acted; the `losing_streak` of consecutive ones that were significantly worse or
            screened out; the `base_retests`, and how many `base_restored` the base policy; and the
            `trial_steps` in which a policy other than the incumbent acted.
        deadlines: Since the process started: the rate `hz`, the number of `steps` and of deadlines
            `missed`, and the latency from image to action as `p50_ms`, `p99_ms` and `worst_ms`.
        memory: `rss_bytes`, `peak_rss_bytes`, the `cap_bytes` or None, and the `min_cap_bytes` that
            its model needs.
        learning: Whether learning has `stopped` after failures; whether the latest `save_failed`;
            `batch_size`; the mean absolute `td_error`; the `dropped_steps` that were not stored;
            the `transitions` in replay, of which some are `demonstrated`; and `replay_bytes`,
            `cap_bytes`, `rss_bytes` and `peak_rss_bytes`. It is empty for a loop that only acts.
        problems: The last ten warnings and errors, each with its local time, oldest first.
    """

    path: Path
    running: bool
    protocol: str
    saved_steps: int
    saved_at: float | None = None
    learns: bool = True
    deployment: dict[str, str] | None = None
    unhealthy: list[str] = field(default_factory=list)
    state: Literal["running", "stopped", "failed", "killed"] = "stopped"
    reported_at: float | None = None
    steps: int = 0
    updates: int = 0
    recent_score: float | None = None
    on_trial: bool = False
    swaps: dict[str, int] = field(default_factory=dict)
    deadlines: dict[str, Any] = field(default_factory=dict)
    memory: dict[str, Any] = field(default_factory=dict)
    learning: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


# The keys that a stored report must have.
class _Swaps(TypedDict):
    kept: int
    rolled_back: int


class _Deadlines(TypedDict):
    hz: float | None
    steps: int
    missed: int
    p99_ms: float
    worst_ms: float


class _Memory(TypedDict):
    cap_bytes: int | None
    min_cap_bytes: int
    rss_bytes: int
    peak_rss_bytes: int


class _Learning(TypedDict):
    stopped: bool
    batch_size: int
    transitions: int
    replay_bytes: int
    cap_bytes: int
    peak_rss_bytes: int


def status(folder: StrPath | None = None) -> Status:
    """Read the latest report of a running or stopped loop, without affecting it.

    Args:
        folder: The loop's directory, the `out` of `run`. Default: the newest in the working
            directory.

    Returns:
        The report. A running loop writes one every 10 seconds.

    Raises:
        EdgeqError: There is no loop, or its description or every checkpoint is damaged.
    """
    loop = find_loop(folder)
    checkpoint = loop.open_checkpoints().read_newest()
    latest = saved = empty = Status(loop.path, is_locked(loop.path), str(loop.read_task()), 0)
    if checkpoint:
        with translate_corruption_errors(checkpoint.path):
            latest = saved = _merge_report(empty, checkpoint.notes["report"])
    # The status file is not synced, so a power cut may have emptied it.
    with suppress(OSError, EdgeqError), translate_corruption_errors(loop.path):
        latest = _merge_report(empty, json.loads((loop.path / STATUS).read_bytes()))
    was_killed = latest.state == "running" or latest.reported_at is None  # every exit reports
    latest = replace(
        latest,
        saved_steps=saved.steps,
        saved_at=saved.reported_at,
        learns=loop.read_learns(),
        deployment=_read_deployment(loop),
        state="running" if latest.running else "killed" if was_killed else latest.state,
    )
    # Before its first report, a loop has been silent since it wrote its description.
    silent_since = latest.reported_at or (loop.path / loop.DESCRIPTION).stat().st_mtime
    return replace(latest, unhealthy=_find_faults(latest, time.time() - silent_since))


def _read_deployment(loop: LoopDirectory) -> dict[str, str] | None:
    for record in loop.deployments.read_records()[-1:]:
        return {"model": record.name, "state": loop.deployments.get_state(record)}
    return None


def _find_faults(latest: Status, report_age: float) -> list[str]:
    """A loop that was stopped cleanly is healthy, whatever it last reported."""
    if latest.state != "running":
        faults = {"failed": ["it ended with an error"], "killed": ["it was killed or lost power"]}
        return faults.get(latest.state, [])
    missed, steps = (latest.deadlines.get(key, 0) for key in ("missed", "steps"))
    cap = latest.memory.get("cap_bytes")
    checks = {
        f"it has not reported for {report_age:,.0f} s": report_age > MAX_REPORT_AGE_SECONDS,
        "learning has stopped": latest.learning.get("stopped"),
        "its latest save failed": latest.learning.get("save_failed"),
        "it exceeded its memory cap": cap and latest.memory["peak_rss_bytes"] > cap,
        f"it missed {missed:,} of {steps:,} deadlines": (
            missed > max(_MIN_MISSED_COUNT, MAX_MISSED_FRACTION * steps)
        ),
    }
    return [fault for fault, is_present in checks.items() if is_present]


def read_history(latest: Status) -> list[Status]:
    """Return the reports of the loop of `latest`, oldest first, skipping any damaged line."""
    reports = []
    for path in filter(Path.exists, (latest.path / OLD_HISTORY, latest.path / HISTORY)):
        for line in path.read_bytes().splitlines():
            with suppress(EdgeqError), translate_corruption_errors(path):
                reports.append(_merge_report(latest, json.loads(line)))
    return reports


def _merge_report(status: Status, report: dict[str, Any]) -> Status:
    report = drop_private_keys(report)
    schemas: dict[str, type] = {"swaps": _Swaps, "deadlines": _Deadlines}
    # A loop that only acts has no learner, and reports before format 3 have no `memory`.
    schemas |= {"learning": _Learning} if report["learning"] else {}
    schemas |= {"memory": _Memory} if "memory" in report else {}
    for key, schema in schemas.items():
        report[key] = report[key] | convert_json(report[key], schema)
    check_integrity(0 <= report["reported_at"] < 2**33, "reported_at is out of range")
    return convert_json(vars(status) | report, Status)
