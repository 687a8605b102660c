"""Human-readable text for each command's result."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from edgeq.cli.output import format_table
from edgeq.cli.profile_table import format_profile_table, format_row_name
from edgeq.cli.status_summary import format_loop_lines
from edgeq.utils.progress import (
    RECENT_EPISODE_COUNT,
    compute_recent_score,
    format_score,
    summarize_scores,
)
from edgeq.utils.units import format_duration, format_size

if TYPE_CHECKING:
    from edgeq.conversion.export import Export
    from edgeq.datasets.minari_datasets import MinariExport
    from edgeq.experiments.studies.study import Study
    from edgeq.online.doctor import Diagnosis
    from edgeq.online.run import RunResult
    from edgeq.profiling.sweep import Profile
    from edgeq.rl.evaluation import Evaluation
    from edgeq.training.job import TrainingResult

_RESUME_COMMANDS = {
    "distill": "distill TEACHER",
    "bc": "imitate bc",
    "dagger": "imitate dagger --expert EXPERT",
}


def format_training(result: TrainingResult) -> str:
    """Format the result of `train` or `imitate`, ending with the command to run next."""
    path = shlex.quote(str(result.path))
    if result.interrupted:
        subcommand = _RESUME_COMMANDS.get(result.method, "train")
        hint = f"To resume: edgeq {subcommand} --out {path}"
    else:
        hint = f"Next: edgeq export {path} --int8"
    if result.module_env:
        hint += f" --env {shlex.quote(result.module_env)}"
    if result.hz and not result.interrupted:  # a resumed run keeps its stored rate
        hint += f" --hz {result.hz:g}"
    state = "Stopped" if result.interrupted else "Finished"
    steps = f"{result.steps:,} steps and " if result.steps else ""
    recent_score = _format_recent_score(result.scores, result.protocol)
    lines = [
        f"{state} at {steps}{result.updates:,} updates, after {result.seconds:.0f} s.",
        _format_best_round(result) if result.rounds else recent_score,
        *_format_random_baseline(result.random_scores),
    ]
    return "\n".join([*lines, f"Saved in {result.path}. {hint}"])


def _format_random_baseline(scores: list[float]) -> list[str]:
    """Return one line, or none if no episode of the warm-up ended."""
    if not scores:
        return []
    count = _format_episode_count(len(scores))
    return [f"Random play: {summarize_scores(scores)} over {count} of the warm-up."]


def _format_episode_count(count: int) -> str:
    return f"{count:,} episode{'s' * (count > 1)}"


def _format_best_round(result: TrainingResult) -> str:
    merits = {
        index: each.merit for index, each in enumerate(result.rounds) if each.merit is not None
    }
    if not merits:
        return "It learned offline, so it has no score yet; get one with `edgeq eval`."
    index = max(merits, key=merits.__getitem__)
    number, best = index + 1, result.rounds[index]
    kept = f"Kept round {number} of {len(result.rounds)}"
    if best.accuracy is not None:
        return f"{kept}, with {best.accuracy:.1%} action accuracy on the validation episodes."
    return (
        f"{kept}, which scored {format_score(merits[index])} ({result.protocol}). That score "
        "selected it, so get an unbiased one with `edgeq eval`."
    )


def format_minari_export(result: MinariExport) -> str:
    """Format the result of `demos export`."""
    return (
        f"Wrote {result.episodes:,} episodes and {result.transitions:,} transitions to "
        f"{result.path}.\nOpen it with minari.load_dataset({result.dataset_id!r})."
    )


def format_run(result: RunResult) -> str:
    """Format the result of `run`."""
    lines = [
        f"At {result.steps:,} steps after {result.seconds:.1f} s.",
        _format_recent_score(result.scores, result.protocol),
        *format_loop_lines(result),
    ]
    verb = "Saved" if result.learning else "Reported"
    return "\n".join(lines + [f"{verb} in {result.path}."] * (result.path is not None))


def format_diagnosis(result: Diagnosis) -> str:
    """Format the result of `doctor`, with a fix under each check that has one."""
    lines = []
    for check in result.checks:
        lines.append(f"{check.result:8}{check.name}: {check.found}")
        lines += [f"{'':8}To fix it, {check.mend}."] * bool(check.mend)
    return "\n".join(lines)


def _format_recent_score(scores: list[float], protocol: str) -> str:
    if not scores:
        return "No episode has ended."
    mean = format_score(compute_recent_score(scores) or 0)
    return f"Mean of the last episodes (up to {RECENT_EPISODE_COUNT}): {mean} ({protocol})."


def format_evaluation(result: Evaluation) -> str:
    """Format the result of `eval`."""
    low, high = min(result.scores), max(result.scores)
    score = f"{low:g} in one episode"
    if len(result.scores) > 1:
        score = (
            f"{summarize_scores(result.scores)} (standard error) over {len(result.scores)} "
            f"episodes, from {low:g} to {high:g}"
        )
    return "\n".join([score, result.protocol, *_format_random_baseline(result.random_scores)])


def format_export(result: Export) -> str:
    """Format the result of `export`, with one table row per precision."""
    from edgeq.utils.host import summarize_host

    measured = result.measured
    rows = [["", "size", "latency p50", "agreement", "score"]]
    for precision, row in measured["precisions"].items():
        rows.append(
            [
                precision,
                format_size(row["bytes"]),
                f"{row['latency_us']['p50']:.0f} us",
                f"{row['agreement']:.1%}" if "agreement" in row else "-",
                summarize_scores(row["scores"]) if "scores" in row else "-",
            ]
        )
    lines = [format_table(rows), "", f"Latency: one thread on {summarize_host(measured['host'])}."]
    if "agreement_on" in measured:
        lines.append(f"Agreement: the same action as fp32, on {measured['agreement_on']}.")
    if "protocol" in measured:
        count = len(measured["precisions"]["fp32"]["scores"])
        description = f"mean and standard error of {count} episodes" if count > 1 else "one episode"
        lines.append(f"Score: {description} ({measured['protocol']}).")
    lines += _format_random_baseline(result.random_scores)
    return "\n".join([*lines, f"Wrote {result.path} ({format_size(result.bytes)})."])


def format_profile(result: Profile) -> str:
    """Format the result of `profile`, with one table per model and the Pi sizes that fit."""
    from edgeq.profiling.sweep import has_failed
    from edgeq.utils.host import summarize_host

    sections = [f"Host: {summarize_host(result.host)}"]
    for model, rollout in result.play.items():
        rows = [row for row in result.rows if row["model"] == model]
        sections += [f"{model}\nPlay: {rollout}", format_profile_table(rows)]
        sections += [f"{format_row_name(row)}: {row['problem']}" for row in rows if row["problem"]]
    reserve = format_size(result.system_reserve_bytes)
    fits = [f"Pi memory that fits, with {reserve} left for the system (from this host's peak):"]
    for row in (row for row in result.rows if not has_failed(row)):
        model = f"{row['model']}, " if len(result.play) > 1 else ""
        estimate = " (estimated)" if row["problem"] else ""
        boards = ", ".join(row["boards"]) or "none"
        fits.append(f"  {model}{format_row_name(row)}{estimate}: {boards}")
    return "\n\n".join([*sections, f"Wrote {result.path}.", "\n".join(fits)])


def format_plan(result: Study) -> str:
    """Format the result of `study --plan`."""
    rows = [["cell", "status", "on one core", "memory"]]
    for cell in result.cells:
        cost = format_duration(cell.estimated_seconds), format_size(cell.estimated_bytes)
        rows.append([cell.name, cell.status, *cost])
    return format_table(rows)


def format_study(result: Study) -> str:
    """Format the result of `study`."""
    done = sum(cell.status == "done" for cell in result.cells)
    lines = [f"{cell.name} failed: {cell.problem}" for cell in result.cells if cell.problem]
    lines.append(
        f"{done} of {len(result.cells)} cells are done, after {format_duration(result.seconds)}."
    )
    lines += ["Repeat the command to run the rest."] * (done < len(result.cells))
    return "\n".join([*lines, f"Next: edgeq report {shlex.quote(str(result.path))}"])
