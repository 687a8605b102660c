"""The sections on learning curves, training time and difference frames."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.answers import Ranking
from edgeq.experiments.reports.candidates import Candidate
from edgeq.experiments.reports.comparisons import RunComparison, TimingComparison
from edgeq.experiments.reports.document import Block, Figure, Section
from edgeq.experiments.reports.formatting import (
    format_seed_counts,
    format_state,
    format_title,
    join_unique,
    shorten_name,
)
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.plots import GRAY, Plot, plot_curves
from edgeq.experiments.results.inputs import describe_inputs
from edgeq.experiments.results.motion import decode_example_frames
from edgeq.experiments.results.records import Run

_CURVES_PER_FIGURE = 3


def _generate_learning_curves(analysis: Analysis) -> Iterator[Block]:
    for comparison in analysis.grids:
        curves = (_plot_learning_curves(comparison, size) for size in comparison.sizes)
        yield [*curves, _plot_buffer_effect(comparison)]
    plotted = {id(run) for comparison in analysis.grids for run in comparison.records}
    for ranking in analysis.rankings:
        others = [each for each in ranking.ranked if _needs_curve(each.runs[0], plotted)]
        starts = range(0, len(others), _CURVES_PER_FIGURE)
        yield [_plot_candidates(ranking, others[i : i + _CURVES_PER_FIGURE]) for i in starts]


def _needs_curve(run: Run, plotted: set[int]) -> bool:
    """Warm starts have their curves in their own section."""
    return bool(run.curve) and id(run) not in plotted and not run.is_warm_start


def _plot_candidates(ranking: Ranking, candidates: list[Candidate]) -> Figure | None:
    series = {shorten_name(each.name, 28): [run.curve for run in each.runs] for each in candidates}
    hosts = join_unique(run.host for each in candidates for run in each.runs)
    seeds = format_seed_counts(*(len(each.runs) for each in candidates))
    provenance = f"{ranking.protocol}; training games; {seeds}; on {hosts}."
    title = f"{format_title(candidates[0].task)}: learning curves"
    return plot_curves(title, series, provenance, ranking.scale.random)


def _plot_learning_curves(comparison: RunComparison, size: str) -> Figure | None:
    groups = [group for group in comparison.groups if group.size == size]
    series = {group.state: [run.curve for run in group.records.values()] for group in groups}
    scores = [score for run in comparison.records for _, score in run.curve]  # for a common scale
    title, provenance = f"{comparison.title}: buffer {size}", comparison.describe(training=True)
    return plot_curves(title, series, provenance, comparison.scale.random, scores)


def _plot_buffer_effect(comparison: RunComparison) -> Figure | None:
    states = [state for state in comparison.states if len(comparison.get_groups(state)) > 1]
    if not states:
        return None
    plot, width = Plot("buffer", "change in score", comparison.states), 0.8 / len(states)
    for index, state in enumerate(states):
        largest, *smaller = comparison.get_groups(state)
        for group in smaller:
            x = comparison.sizes.index(group.size) - 1 + (index + 0.5) * width - 0.4
            plot.add_seed_bar(state, x, [s - largest.score.mean for s in group.sample], width)
    plot.axes.axhline(0, color=GRAY, linewidth=1)
    plot.set_categories(comparison.sizes[1:])
    title = f"{comparison.title}: change against the largest buffer"
    caption = "Against each state's mean at its largest buffer. Dots are seeds."
    return plot.render(title, caption, comparison.describe())


def _generate_training_times(analysis: Analysis) -> Iterator[Block]:
    timed_tasks = {comparison.task for comparison in analysis.timings}
    untimed = (comparison for comparison in analysis.grids if comparison.task not in timed_tasks)
    logged = (figure for comparison in untimed for figure in _plot_logged_training(comparison))
    yield [*map(_plot_timed_training, analysis.timings), *logged]


def _plot_timed_training(comparison: TimingComparison) -> Figure | None:
    seconds = {group.state: [1e5 / rate for rate in group.sample] for group in comparison.groups}
    return _plot_seconds(comparison.title, seconds, comparison.describe())


def _plot_logged_training(comparison: RunComparison) -> Iterator[Figure | None]:
    """Yield a figure for each host."""
    for host, runs in group_by(comparison.records, lambda run: run.host).items():
        seconds = {
            state: [1e5 * run.seconds / run.steps for run in members if run.seconds]
            for state, members in group_by(runs, lambda run: format_state(run.settings)).items()
        }
        caveat = "They may have shared the machine, so no verdict rests on them."
        seeds = format_seed_counts(len({run.seed for run in runs}))
        note = f"{caveat} {comparison.task}; {seeds}; on {host}."
        yield _plot_seconds(comparison.title, seconds, note)


def _plot_seconds(title: str, seconds: Mapping[str, Sequence[float]], note: str) -> Figure | None:
    if len(states := [state for state in seconds if seconds[state]]) < 2:
        return None
    plot = Plot("", "seconds for 100k steps", states, top_inches=0.15)
    for x, state in enumerate(states):
        plot.add_seed_bar(state, x, seconds[state], 0.6)
    plot.set_categories(states)
    return plot.render(f"{title}: training time", "Dots are runs.", note, legend=False)


def _generate_difference_frames(analysis: Analysis) -> Iterator[Block]:
    measured = (each for each in analysis.runs if any(run.motion for run in each.records))
    by_frames = group_by(measured, lambda each: (each.task.env, describe_inputs(each.task)))
    yield [_plot_difference_frame(comparisons[0]) for comparisons in by_frames.values()]


def _plot_difference_frame(comparison: RunComparison) -> Figure:
    runs = [run for run in comparison.records if run.motion]
    motions = [run.motion for run in runs if run.motion]
    previous, frame = decode_example_frames(motions[0])
    difference = np.atleast_3d(frame.astype(int) - previous).mean(axis=2)
    limit = max(1, np.abs(difference).max())
    plot = Plot("", "", left=0)
    plot.axes.set_axis_off()
    for left, title, image, colormap, low, high in (
        (0.02, "a frame", frame, "gray", 0, 255),
        (0.51, "its difference", difference, "RdBu_r", -limit, limit),
    ):
        panel = plot.figure.add_axes((left, 0.05, 0.47, 0.85), title=title)
        panel.imshow(image, cmap=colormap, vmin=low, vmax=high, interpolation="none")
        panel.set_axis_off()
    return plot.render(
        ", ".join([comparison.task.short_name, *comparison.input_labels])
        + ": what a difference keeps",
        f"Of the objects' pixels, {np.mean([motion.cancelled for motion in motions]):.0%} cancel, "
        f"and this frame is typical. Red is brighter than before. {comparison.task}; a trained "
        f"policy; {format_seed_counts(len({run.seed for run in runs}))}; "
        f"on {join_unique(run.host for run in runs)}.",
    )


LEARNING_CURVES = Section(
    "Learning curves",
    "A game is counted when it ends, so with many copies a curve lags behind the policy.",
    _generate_learning_curves,
)
TRAINING_TIME = Section(
    "Training time", "Acting, emulation and learning together.", _generate_training_times
)
DIFFERENCE_FRAMES = Section(
    "Difference frames",
    "Objects are the pixels that differ from the median frame of a policy's own play.",
    _generate_difference_frames,
    is_about_papers=True,
)
