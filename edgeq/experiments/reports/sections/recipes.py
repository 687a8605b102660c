"""The section on how the runs differ from the papers', and the list of all runs."""

from collections.abc import Iterator

from edgeq.config.presets import PRESETS
from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.comparisons import RunComparison
from edgeq.experiments.reports.document import Block, Section, Table
from edgeq.experiments.reports.formatting import (
    format_buffer,
    format_score,
    format_setting,
    format_state,
)
from edgeq.experiments.reports.grouping import get_recipe
from edgeq.experiments.reports.intervals import compute_pooled_mean
from edgeq.experiments.results.records import Run
from edgeq.utils.units import format_count

_STATE_PAPER_SCALE = (
    "Senecal, Khante and Hess trained Pong for 5M steps and Space Invaders for 10M, with buffers "
    "of 1M, 250k and 50k and five seeds, and compared the best scores that training reached. "
    "Here a score is that of the last weights. The paper gives no other settings but its "
    "network, so edgeq's paper preset, a plain one-step DQN, stands in for them."
)
_DINK_SCALE = (
    "DINK trained each model once, on the screens of 15 whole human games (129,493 frames), with "
    "a PPO agent as DAgger's expert. Its scores were from 190 to 250."
)


def _generate_recipes(analysis: Analysis) -> Iterator[Block]:
    if analysis.runs:
        yield _STATE_PAPER_SCALE
        yield Table(map(_format_recipe, analysis.runs))
    if analysis.warm_starts:
        yield _DINK_SCALE


def _generate_runs(analysis: Analysis) -> Iterator[Block]:
    yield Table(map(_format_run, analysis.results.runs), "Every run", collapsible=True)


def _format_recipe(comparison: RunComparison) -> dict[str, str]:
    recipe, paper = get_recipe(comparison.records[0].settings), get_recipe(PRESETS["paper"])
    differences = (
        f"{name} {format_setting(value)} ({format_setting(paper[name])})"
        for name, value in recipe.items()
        if name != "steps" and value != paper[name]
    )
    return {
        "where": comparison.title,
        "steps": format_count(recipe["steps"]),
        "buffers": ", ".join(comparison.sizes),
        "seeds": comparison.format_seeds(),
        "other settings (and the paper preset's)": ", ".join(differences) or "none",
    }


def _format_run(run: Run) -> dict[str, str]:
    length = f"{run.rounds} rounds" if run.rounds else format_count(run.steps)
    return {
        "run": run.name,
        "protocol": str(run.task),
        "state": format_state(run.settings),
        "buffer": "-" if run.rounds else format_buffer(run.settings),
        "seed": str(run.seed),
        "steps": length if run.is_finished else f"{length}, unfinished",
        "fp32": format_score(run.mean_score),
        "int8": format_score(compute_pooled_mean([run.scores.get("int8", [])])),
        "last training games": format_score(run.final_score),
        "host": run.host,
    }


PAPER_RECIPES = Section("Scale and recipe", "", _generate_recipes, is_about_papers=True)
RUNS = Section("Runs", "", _generate_runs)
