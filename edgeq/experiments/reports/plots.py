"""Plots. Each is one small SVG, so that the page can lay them out for any width."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib.figure
import matplotlib.style
import numpy as np
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from edgeq.experiments.reports.document import Figure
from edgeq.experiments.reports.grouping import SeedGroup
from edgeq.experiments.results.records import Curve
from edgeq.utils.units import format_count

# Okabe and Ito's palette, which color-blind readers can distinguish.
_FIXED_COLORS = {"stack": "#0072b2", "diff": "#d55e00", "hybrid": "#009e73"}
_FIXED_COLORS |= {"BC": "#e69f00", "DAgger": "#56b4e9", "random": "#000000"}
EXTRA_COLORS = ("#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
GRAY = "#666666"
SEED_RANGE_CAPTION = "Points are means, and bars span the seeds."

_BOTTOM_INCHES = 0.465  # for the x axis
_LEGEND_CHARACTERS = 64  # that fit in one row
_STYLE: dict[str, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.5,
    "lines.markersize": 5,
    "svg.fonttype": "none",
    "svg.hashsalt": "edgeq",  # so that equal figures are equal files
    "text.parse_math": False,  # users' names may contain dollar signs
}


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the report's matplotlib style to the plots that are drawn in this context."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts render the text
        yield


class Plot:
    """A figure that is being drawn. Its margins are fixed: automatic layout is too slow.

    Args:
        x_label: The label of the horizontal axis.
        y_label: The label of the vertical axis.
        series: The names that need a color.
        left: The left edge of the axes, as a fraction of the width.
        top_inches: The space above the axes, for a legend.
        height: The figure's height, in inches.

    Attributes:
        axes: The matplotlib axes to draw on.
        colors: The color of each name in `series`.
    """

    def __init__(
        self,
        x_label: str,
        y_label: str,
        series: Iterable[str] = (),
        left: float = 0.17,
        top_inches: float = 0.5,
        height: float = 3.1,
    ) -> None:
        self.figure = matplotlib.figure.Figure(figsize=(4.4, height))
        bottom = _BOTTOM_INCHES / height
        bounds = left, bottom, 0.96 - left, 1 - top_inches / height - bottom
        self.axes = self.figure.add_axes(bounds, xlabel=x_label, ylabel=y_label)
        self.axes.xaxis.set_major_locator(MaxNLocator(5))
        self.axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        other_names = (name for name in series if name not in _FIXED_COLORS)
        self.colors = _FIXED_COLORS | dict(zip(other_names, cycle(EXTRA_COLORS)))

    def set_log_x(self, formatter: Callable[[float], str], ticks: Sequence[float] = ()) -> None:
        """Make the x axis logarithmic, labeled by `formatter` at `ticks` or at powers of 2."""
        self.axes.set_xscale("log")
        low, high = self.axes.dataLim.intervalx
        if not ticks and 2 ** math.ceil(math.log2(low)) > high:  # no power of 2 to label
            ticks = [low, high]
        if ticks:
            self.axes.set_xticks(ticks)
        else:
            self.axes.xaxis.set_major_locator(LogLocator(2, numticks=5))
        self.axes.xaxis.set_minor_locator(NullLocator())
        self.axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: formatter(value)))

    def set_categories(
        self, labels: Sequence[str], *, horizontal: bool = False, **text: Any
    ) -> None:
        """Label the bars at 0, 1, 2... Horizontal bars run downward. `text` styles the labels."""
        axis = self.axes.yaxis if horizontal else self.axes.xaxis
        axis.set_ticks(range(len(labels)), labels, **text)
        axis.set_inverted(horizontal)
        axis.grid(visible=False)

    def add_seed_ranges(
        self, x: Sequence[float], groups: Sequence[SeedGroup[Any]], **style: Any
    ) -> None:
        """Draw a line through the mean scores of one state's `groups` at `x`, with their ranges."""
        samples, color = [group.sample for group in groups], self.colors[groups[0].state]
        self.axes.plot(x, [group.score.mean for group in groups], lw=1, color=color, **style)
        self.axes.vlines(x, [*map(min, samples)], [*map(max, samples)], color=color, alpha=0.3)

    def add_seed_bar(self, name: str, x: float, sample: Sequence[float], width: float) -> None:
        """Draw a bar of the series `name` for the mean of `sample`, and a dot for each value."""
        self.axes.bar(x, np.mean(sample), width, color=self.colors[name], label=name)
        self.axes.plot([x] * len(sample), sample, ".", color="black")

    def add_random_score(self, score: float | None) -> None:
        """Draw a horizontal line at a random policy's `score`, unless it is None."""
        if score is not None:
            self.axes.axhline(score, color=GRAY, linestyle=":", linewidth=1, label="random play")

    def render(self, title: str, *captions: str, legend: bool = True) -> Figure:
        """Return the figure, with `captions` joined, and a legend of the labeled series."""
        handles, labels = self.axes.get_legend_handles_labels()
        if legend and (entries := dict(zip(labels, handles, strict=True))):
            columns = min(4, max(1, _LEGEND_CHARACTERS // (4 + max(map(len, entries)))))
            self.figure.legend(entries.values(), entries, loc="upper center", ncols=columns)
        svg = io.BytesIO()
        self.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return Figure(title, " ".join(filter(None, captions)), svg.getvalue())


def plot_curves(
    title: str,
    series: Mapping[str, Sequence[Curve]],
    provenance: str,
    random_score: float | None = None,
    y_values: Sequence[float] = (),
    labels: tuple[str, str] = ("steps", "score"),
) -> Figure | None:
    """Plot the mean and range of learning curves. Return None if all are empty.

    Args:
        title: The figure's title.
        series: For each legend entry, one curve for each seed. They are cut to their common steps.
        provenance: The end of the caption.
        random_score: The score of a random policy, if it is known.
        y_values: Values that the y axis must include.
        labels: The labels of the x and y axes.
    """
    if not (series := {name: curves for name, curves in series.items() if any(curves)}):
        return None
    plot = Plot(*labels, series)
    for name, curves in series.items():
        arrays = [np.array(curve).T for curve in curves if curve]
        start, stop = max(array[0, 0] for array in arrays), min(array[0, -1] for array in arrays)
        steps = np.linspace(start, max(start, stop), 100)
        scores = np.stack([np.interp(steps, *array) for array in arrays])
        color, marker = plot.colors[name], "o" if start >= stop else ""
        plot.axes.plot(steps, scores.mean(0), color=color, label=name, marker=marker)
        plot.axes.fill_between(steps, scores.min(0), scores.max(0), color=color, alpha=0.15, lw=0)
    plot.add_random_score(random_score)
    plot.axes.update_datalim([(0, value) for value in y_values])
    plot.axes.autoscale_view()
    plot.axes.set_xlim(left=0)
    plot.axes.xaxis.set_major_formatter(FuncFormatter(lambda steps, _: format_count(round(steps))))
    return plot.render(title, "Lines are means, and bands span the seeds.", provenance)
