"""The opening figure: the models of one task in order of memory, divided by the budgets."""

import math
from bisect import bisect_right

from edgeq.experiments.reports import formatting
from edgeq.experiments.reports.answers import Ranking
from edgeq.experiments.reports.candidates import Candidate
from edgeq.experiments.reports.document import Figure
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.plots import GRAY, Plot
from edgeq.experiments.results.records import Measurement
from edgeq.utils.units import format_short_size

_MAX_MODELS = 12
_MAX_NAME_LENGTH = 38
_ROW_INCHES = 0.38
_BEST_COLOR, _OTHER_COLOR, _BUDGET_COLOR = "#0072b2", "#b4b4b4", "#b84a00"


def plot_ranking(ranking: Ranking) -> Figure | None:
    """Plot each model's score as a bar from random play's. Return None if none has a score."""
    if not ranking.ranked:
        return None
    selections = (each for d in ranking.decisions for each in (d.learning, d.acting, d.next_size))
    decisive = [selection.candidate for selection in selections if selection]
    shown = list(dict.fromkeys(decisive + ranking.ranked))[:_MAX_MODELS]
    rows = {candidate: _find_smallest(ranking, candidate) for candidate in shown}
    sizes = {each: row.required_bytes if row else math.inf for each, row in rows.items()}
    shown.sort(key=lambda candidate: (sizes[candidate], -candidate.score.mean))
    known_sizes = sorted(size for size in sizes.values() if size < math.inf)
    # Each divider takes a short row of its own, after the models that fit its budgets.
    limits = ranking.budgets if known_sizes else []
    dividers = group_by(limits, lambda budget: bisect_right(known_sizes, budget))
    row_count = len(shown) + 0.5 * len(dividers)
    plot = Plot("score", "", left=0.04, height=0.8 + _ROW_INCHES * row_count, top_inches=0.3)
    best: Candidate | None = ranking.ranked[0]
    if ranking.decisions:
        best = chosen.candidate if (chosen := ranking.decisions[0].best) else None
    for index, candidate in enumerate(shown):
        y = index + 0.5 * sum(count <= index for count in dividers)
        _add_bar(plot, ranking, candidate, y, _BEST_COLOR if candidate is best else _OTHER_COLOR)
        _add_text(plot, 0, y + 0.42, _format_label(ranking, candidate, rows[candidate]))
    for number, (count, budgets) in enumerate(dividers.items()):
        y = count + 0.5 * number + 0.42
        plot.axes.axhline(y, color=_BUDGET_COLOR, linestyle="--", linewidth=0.8)
        label = f"↑ within {format_short_size(budgets[0])}"
        _add_text(plot, 1, y - 0.06, label, color=_BUDGET_COLOR, ha="right")
    if ranking.scale.random is not None:
        label = f"random play, {formatting.format_score(ranking.scale.random)}"
        plot.axes.axvline(ranking.scale.random, color=GRAY, ls=":", lw=1, label=label, zorder=1)
    plot.axes.use_sticky_edges = False
    plot.axes.set(ylim=(row_count + 0.1, 0), yticks=[])
    plot.axes.spines["left"].set_visible(False)
    plot.axes.grid(visible=False)
    return plot.render(
        f"{formatting.format_title(shown[0].task)}: score by model"
        + ", smallest first" * bool(known_sizes),
        _describe_plot(ranking, shown),
    )


def _find_smallest(ranking: Ranking, candidate: Candidate) -> Measurement | None:
    learning, acting = (candidate.find_smallest(ranking.hosts, learning=x) for x in (True, False))
    return learning or acting


def _add_bar(plot: Plot, ranking: Ranking, candidate: Candidate, y: float, color: str) -> None:
    score, start = candidate.shown_score, ranking.scale.random or 0
    plot.axes.barh(y + 0.68, score.mean - start, 0.32, left=start, color=color)
    if score.low is not None and score.high is not None:
        plot.axes.plot([score.low, score.high], [y + 0.68] * 2, "|-", color="black", lw=1, ms=4)


def _add_text(
    plot: Plot, x: float, y: float, text: str, color: str = "black", ha: str = "left"
) -> None:
    """Write `text` at the fraction `x` of the axes' width, on a box that hides any line."""
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.3}
    transform = plot.axes.get_yaxis_transform()
    plot.axes.text(x, y, text, transform=transform, size=8, color=color, ha=ha, bbox=box)


def _format_label(ranking: Ranking, candidate: Candidate, row: Measurement | None) -> str:
    parts = [formatting.shorten_name(candidate.name, _MAX_NAME_LENGTH)]
    if row:
        size = formatting.format_required_memory(row)
        parts.append(
            f"{size} to act" if not row.replay_bytes else "from " * (not candidate.is_study) + size
        )
    if ranking.is_too_slow(candidate):
        parts.append("too slow")
    return "  ·  ".join(parts + ["in training"] * (not candidate.is_evaluated))


def _describe_plot(ranking: Ranking, shown: list[Candidate]) -> str:
    hidden_count = len(ranking.ranked) - len(shown)
    hosts = [*ranking.hosts, *(run.host for each in shown for run in each.runs)]
    seeds = formatting.format_seed_counts(*(len(candidate.sample) for candidate in shown))
    return (
        "Whiskers are 95% intervals: across 3 or more seeds, or across a single model's episodes. "
        + "A size is the least memory that a model learns in. " * bool(ranking.decisions)
        + f"{hidden_count} other models are not shown. " * bool(hidden_count)
        + f"{ranking.protocol}; {seeds}; on {formatting.join_unique(hosts)}."
    )
