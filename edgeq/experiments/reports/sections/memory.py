"""The sections on score against memory, at equal transitions and at equal bytes."""

from collections.abc import Iterator

import numpy as np

from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.comparisons import RunComparison
from edgeq.experiments.reports.document import Block, Figure, Heading, Section, Table
from edgeq.experiments.reports.formatting import SCORE_COLUMN, format_memory, format_score
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.memory import MemoryUsage, describe_memory, get_memory_usages
from edgeq.experiments.reports.plots import GRAY, SEED_RANGE_CAPTION, Plot
from edgeq.replay import LAYOUTS
from edgeq.utils.units import format_count, format_short_size, format_size

_MARKERS = {"compressed": "o", "frames": "s", "states": "^"}
_SIZE_TOLERANCE = 1.1  # sizes within this factor count as equal


def _add_layout(plot: Plot, usages: list[MemoryUsage], *, by_peak: bool) -> None:
    """Draw a line for each state in one layout, against the peak RSS or else replay's size."""
    for state, members in group_by(usages, lambda usage: usage.group.state).items():
        sizes = [usage.peak.peak_bytes if by_peak else usage.replay_bytes for usage in members]
        marker = _MARKERS[members[0].peak.storage]
        plot.add_seed_ranges(sizes, [usage.group for usage in members], marker=marker)
        plot.axes.plot([], color=plot.colors[state], label=state)


def _plot_frontier(comparison: RunComparison) -> Figure | None:
    if not (usages := get_memory_usages(comparison.scored_groups)):
        return None
    plot = Plot("peak memory of the whole process, while learning", "score", comparison.states)
    layouts = group_by(usages, lambda usage: usage.peak.storage)
    for members in layouts.values():
        _add_layout(plot, members, by_peak=True)
    for storage in layouts:
        plot.axes.plot([], _MARKERS[storage], color=GRAY, label=storage)
    usages.sort(key=lambda usage: usage.peak.peak_bytes)
    for group, peak in {usage.group: usage.peak for usage in usages}.items():  # its largest layout
        point = peak.peak_bytes, group.score.mean
        plot.axes.annotate(group.size, point, (5, -9), textcoords="offset points", size=7, c=GRAY)
    plot.axes.margins(x=0.08, y=0.1)
    peaks = [usage.peak.peak_bytes for usage in usages]
    best = np.maximum.accumulate([usage.group.score.mean for usage in usages])
    plot.axes.step(peaks, best, "k", where="post", alpha=0.2, lw=5, zorder=1, label="frontier")
    plot.set_log_x(format_short_size)
    random_score = comparison.scale.random  # as a line, it would compress the y axis
    return plot.render(
        f"{comparison.title}: score against memory",
        f"A line joins one state's buffers in one layout. {SEED_RANGE_CAPTION}",
        "" if random_score is None else f"Random play scores {random_score:,.1f}.",
        comparison.describe(),
        describe_memory(usages),
    )


def _generate_equal_budgets(analysis: Analysis) -> Iterator[Block]:
    for comparison in analysis.grids:
        if len(comparison.scored_groups) > 1 or get_memory_usages(comparison.scored_groups):
            yield Heading(comparison.title)
            yield _tabulate_by_transitions(comparison)
            yield _tabulate_by_bytes(comparison)
            if len(comparison.sizes) > 1:
                by_bytes = (_plot_by_bytes(comparison, storage) for storage in LAYOUTS)
                yield [_plot_by_transitions(comparison), *by_bytes]


def _plot_by_transitions(comparison: RunComparison) -> Figure:
    plot = Plot("transitions in the buffer", "score", comparison.states)
    for state, groups in group_by(comparison.scored_groups, lambda group: group.state).items():
        plot.add_seed_ranges([g.transitions for g in groups], groups, marker="o", label=state)
    plot.add_random_score(comparison.scale.random)
    ticks = sorted({round(group.transitions) for group in comparison.scored_groups})
    plot.set_log_x(lambda count: format_count(round(count)), ticks[:: 1 + len(ticks) // 6])
    title = f"{comparison.title}: equal transitions"
    return plot.render(title, SEED_RANGE_CAPTION, comparison.describe())


def _plot_by_bytes(comparison: RunComparison, storage: str) -> Figure | None:
    if not (usages := get_memory_usages(comparison.scored_groups, [storage])):
        return None
    plot = Plot("replay's memory", "score", comparison.states)
    _add_layout(plot, usages, by_peak=False)
    plot.add_random_score(comparison.scale.random)
    plot.set_log_x(format_short_size)
    title = f"{comparison.title}: equal bytes, {storage}"
    return plot.render(title, SEED_RANGE_CAPTION, comparison.describe(), describe_memory(usages))


def _tabulate_by_transitions(comparison: RunComparison) -> Table:
    rows = []
    for group in sorted(comparison.scored_groups, key=lambda g: comparison.sizes.index(g.size)):
        caveat = "" if all(run.was_full for run in group.records.values()) else " (never full)"
        row = {"buffer": group.size + caveat, "state": group.state, SCORE_COLUMN: str(group.score)}
        for usage in get_memory_usages([group]):
            row[usage.peak.storage] = format_memory(usage.replay_bytes, usage.peak.estimated)
        rows.append(row)
    if comparison.scale.random is not None:
        rows.append({"state": "random play", SCORE_COLUMN: format_score(comparison.scale.random)})
    caption = f"Equal transitions, with replay's memory in each layout. {comparison.describe()}"
    return Table(rows, caption)


def _tabulate_by_bytes(comparison: RunComparison) -> Table:
    """Compare the states at each size that the first of them was measured at."""
    states = [state for state in comparison.states if len(comparison.get_groups(state)) > 1]
    rows = []
    for storage in LAYOUTS if len(states) > 1 else ():
        usages = {s: get_memory_usages(comparison.get_groups(s), [storage]) for s in states}
        for size in sorted((usage.replay_bytes for usage in usages[states[0]]), reverse=True):
            scores = {state: _interpolate_score(size, usages[state]) for state in states}
            rows.append({"layout": storage, "replay's memory": format_size(size)} | scores)
    caption = (
        "Equal bytes: each state's mean score, interpolated between its buffers. A star marks one "
        "whose largest buffer takes less than that."
    )
    return Table(rows, caption)


def _interpolate_score(size: float, usages: list[MemoryUsage]) -> str:
    points = sorted((usage.replay_bytes, usage.group.score.mean) for usage in usages)
    if not points or size * _SIZE_TOLERANCE < points[0][0]:
        return "-"
    sizes, scores = zip(*points, strict=True)
    star = "*" if size > _SIZE_TOLERANCE * sizes[-1] else ""
    return format_score(float(np.interp(np.log(size), np.log(sizes), scores))) + star


SCORE_AGAINST_MEMORY = Section(
    "Score against memory",
    "The layouts are lossless, so each run has one score and three sizes: compressed, each frame "
    "once (frames), or two whole states a transition (states).",
    lambda analysis: [list(map(_plot_frontier, analysis.grids))],
)
EQUAL_BUDGETS = Section(
    "Equal transitions and equal bytes",
    "The same runs, compared at the same number of transitions and then in the same memory.",
    _generate_equal_budgets,
)
