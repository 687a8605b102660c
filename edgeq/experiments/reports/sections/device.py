"""The section on learning on the device."""

from collections.abc import Iterator

from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.comparisons import LoopComparison
from edgeq.experiments.reports.document import Block, Figure, Heading, Section, Table
from edgeq.experiments.reports.formatting import (
    SCORE_COLUMN,
    format_optional,
    format_score,
    format_state,
)
from edgeq.experiments.reports.grouping import SeedGroup
from edgeq.experiments.reports.intervals import compute_mean, compute_pooled_mean
from edgeq.experiments.reports.plots import SEED_RANGE_CAPTION, Plot, plot_curves
from edgeq.experiments.results.records import Loop
from edgeq.utils.progress import RECENT_EPISODE_COUNT
from edgeq.utils.units import format_count, format_size


def _generate_blocks(analysis: Analysis) -> Iterator[Block]:
    for comparison in analysis.loops:
        yield Heading(comparison.title)
        yield Table(map(_format_group, comparison.groups), comparison.describe())
        yield [_plot_scores(comparison)]
    loops = analysis.results.loops
    yield [_plot_loop_curve(loop) for loop in loops if not loop.frozen_scores]
    yield Table(map(_format_loop, loops), "Every loop", collapsible=True)


def _format_group(group: SeedGroup[Loop]) -> dict[str, str]:
    loops = group.records.values()
    return {
        "state": group.state,
        "buffer": group.size,
        "held": f"{min(loop.transitions for loop in loops):,}",
        "frozen": format_score(compute_pooled_mean(loop.frozen_scores for loop in loops)),
        SCORE_COLUMN: str(group.score),
        "peak RSS": format_size(max(loop.peak_bytes or 0 for loop in loops)),
        "seeds": str(len(loops)),
    }


def _plot_scores(comparison: LoopComparison) -> Figure:
    plot, sizes = Plot("the device's buffer", "score", comparison.states), comparison.sizes[::-1]
    for state in comparison.states:
        groups = comparison.get_groups(state)
        plot.add_seed_ranges([sizes.index(g.size) for g in groups], groups, marker="o", label=state)
        loops = (loop for group in groups for loop in group.records.values())
        frozen = compute_mean(compute_mean(loop.frozen_scores) for loop in loops)
        plot.axes.axhline(frozen, color=plot.colors[state], ls="--", lw=1, label=f"{state}, frozen")
    plot.add_random_score(comparison.scale.random)
    plot.axes.set_xticks(range(len(sizes)), sizes)
    title = f"{comparison.title}: after learning on the device"
    return plot.render(title, SEED_RANGE_CAPTION, comparison.describe())


def _plot_loop_curve(loop: Loop) -> Figure | None:
    episodes = f"the last {RECENT_EPISODE_COUNT} games, trials included"
    provenance = f"{loop.task}; {episodes}; 1 seed; on {loop.host}."
    return plot_curves(loop.name, {loop.settings.state: [loop.curve]}, provenance)


def _format_loop(loop: Loop) -> dict[str, str]:
    return {
        "loop": loop.name,
        "protocol": str(loop.task),
        "state": format_state(loop.settings),
        "limits": loop.size or "-",
        "steps": format_count(loop.steps),
        "fresh games": format_score(compute_pooled_mean([loop.scores])),
        "last games": format_score(loop.final_score),
        "weights kept": format_optional(loop.kept),
        "peak RSS": format_optional(loop.peak_bytes, format_size),
        "host": loop.host,
    }


DEVICE_LEARNING = Section(
    "Learning on the device",
    "Loops of edgeq run --learn. For a study's, the frozen policy is the bundle as it was "
    "exported, under the same shift.",
    _generate_blocks,
)
