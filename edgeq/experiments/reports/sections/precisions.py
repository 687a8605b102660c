"""The section on the score that int8 quantization costs."""

from collections.abc import Iterable, Iterator

from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.comparisons import RunComparison
from edgeq.experiments.reports.document import Block, Figure, Section, Table
from edgeq.experiments.reports.formatting import format_score
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.intervals import compute_mean, estimate_mean
from edgeq.experiments.reports.plots import GRAY, Plot
from edgeq.experiments.results.records import Run


def _generate_blocks(analysis: Analysis) -> Iterator[Block]:
    comparisons = [each for each in analysis.runs if _select_quantized(each.records)]
    yield Table(map(_format_comparison, comparisons))
    yield [_plot_precisions(each) for each in comparisons if each in analysis.grids]


def _select_quantized(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if "int8" in run.scores]


def _get_means(runs: list[Run]) -> list[list[float]]:
    """Return each run's mean score in fp32, and then in int8."""
    return [[compute_mean(run.scores[precision]) for run in runs] for precision in ("fp32", "int8")]


def _format_comparison(comparison: RunComparison) -> dict[str, str]:
    runs = _select_quantized(comparison.records)
    fp32, int8 = map(compute_mean, _get_means(runs))
    by_seed = (map(compute_mean, _get_means(r)) for r in group_by(runs, lambda r: r.seed).values())
    return {
        "where": comparison.title,
        "fp32": format_score(fp32),
        "int8": format_score(int8),
        "change (95% interval)": str(estimate_mean([after - before for before, after in by_seed])),
        "same action": f"{compute_mean(run.agreement or 0 for run in runs):.1%}",
        "runs": str(len(runs)),
    }


def _plot_precisions(comparison: RunComparison) -> Figure:
    plot = Plot("fp32 score", "int8 score", comparison.states)
    for group in comparison.groups:
        if runs := _select_quantized(group.records.values()):
            color = plot.colors[group.state]
            plot.axes.plot(*_get_means(runs), "o", color=color, alpha=0.7, label=group.state)
    low, *_, high = sorted([*plot.axes.get_xlim(), *plot.axes.get_ylim()])
    plot.axes.set(xlim=(low, high), ylim=(low, high))
    plot.axes.axline((low, low), slope=1, color=GRAY, linewidth=1, label="equal")
    title = f"{comparison.title}: int8 against fp32"
    return plot.render(title, "Dots are runs.", comparison.describe())


PRECISIONS = Section(
    "fp32 against int8",
    "The scores of trained runs elsewhere are fp32's, unless they say otherwise.",
    _generate_blocks,
)
