"""The section with the three figures of Bhardwaj and Chen, and the table of their scores."""

from collections.abc import Iterator

import numpy as np

from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.document import Block, Figure, Heading, Section, Table
from edgeq.experiments.reports.formatting import SCORE_COLUMN
from edgeq.experiments.reports.intervals import estimate_mean
from edgeq.experiments.reports.plots import GRAY, Plot, plot_curves
from edgeq.experiments.reports.warm_starts import WarmStartComparison

_Q_TITLE = "the Q-networks' {}, by their starting data"
# The learning curves: the method, the field of `Run`, the axis labels, and the title.
_CURVES = (
    ("dqn", "errors", ("steps", "mean TD error"), _Q_TITLE),
    ("dqn", "curve", ("steps", "score"), _Q_TITLE),
    ("fqi", "errors", ("epoch", "mean TD error"), _Q_TITLE),
    ("fqi", "curve", ("epoch", "score"), _Q_TITLE),
    ("dagger", "curve", ("round", "score"), "DAgger's rounds"),
)


def _generate_blocks(analysis: Analysis) -> Iterator[Block]:
    for comparison in analysis.warm_starts:
        yield Heading(comparison.title)
        if demos := comparison.demos:
            yield (
                f"The demonstrations scored {demos.source_score:,.0f} on average. {demos.frames:,} "
                f"of their {demos.source_frames:,} frames were kept, as {demos.transitions:,} "
                "transitions."
            )
        else:
            yield "It began without demonstrations."
        yield _tabulate_scores(comparison)
        if unscored := [model.name for model in comparison.models if not model.scores]:
            yield f"No fresh games of {', '.join(unscored)} were found; edgeq export plays some."
        yield [_plot_scores(comparison), *_plot_learning_curves(comparison)]


def _get_baselines(comparison: WarmStartComparison) -> list[tuple[str, float, str]]:
    """Return the name, score and line style of each baseline that was measured."""
    baselines = (
        ("random play", comparison.scale.random, ":"),
        ("one action held", comparison.constant_score, "-."),
        ("DAgger's expert", comparison.expert_score, "--"),
    )
    return [(name, score, style) for name, score, style in baselines if score is not None]


def _tabulate_scores(comparison: WarmStartComparison) -> Table:
    rows = []
    for model in comparison.scored_models:
        demos = [run.demos for run in model.runs if run.demos]
        row = {"model": model.name, SCORE_COLUMN: str(estimate_mean(model.scores))}
        row |= {"seeds": str(len(model.scores)), "updates": f"{model.update_count:,.0f}"}
        if demos and model.method != "dagger":  # DAgger learns from its own labeled episodes
            row["its data's score"] = f"{np.mean([each.source_score for each in demos]):,.0f}"
            row["its data's transitions"] = f"{np.mean([each.transitions for each in demos]):,.0f}"
        rows.append(row)
    for name, score, _ in _get_baselines(comparison) if rows else ():
        rows.append({"model": name, SCORE_COLUMN: f"{score:,.1f}"})
    return Table(rows, comparison.describe())


def _plot_learning_curves(comparison: WarmStartComparison) -> Iterator[Figure | None]:
    provenance = comparison.describe(training=True)
    for method, field, labels, subject in _CURVES:
        models = (model for model in comparison.models if model.method == method)
        series = {model.label: [getattr(run, field) for run in model.runs] for model in models}
        random_score = comparison.scale.random if field == "curve" else None
        title = f"{comparison.title}: {subject.format(labels[1])}"
        yield plot_curves(title, series, provenance, random_score, labels=labels)


def _plot_scores(comparison: WarmStartComparison) -> Figure | None:
    if not (models := comparison.scored_models):
        return None
    plot = Plot(
        "score", "", (m.label for m in models if m.is_q_network), left=0.27, top_inches=0.37
    )
    for y, model in enumerate(models):
        color = plot.colors[model.label] if model.is_q_network else "#bbb"
        plot.axes.barh(y, model.mean_score, 0.65, color=color, alpha=0.6)
        plot.axes.plot(model.scores, [y] * len(model.scores), ".", color="black")
    for name, score, style in _get_baselines(comparison):
        plot.axes.axvline(score, color=GRAY, linestyle=style, linewidth=1, label=name)
    plot.set_categories([model.name for model in models], horizontal=True)
    title = f"{comparison.title}: mean score by model"
    return plot.render(title, "Bars are means, and dots are seeds.", comparison.describe())


WARM_STARTS = Section(
    "Warm starts",
    "Behaviour cloning (BC), DAgger, and Q-networks that differ only in whose play they start "
    "from. Each is scored on fresh games, and not on those that chose its best round.",
    _generate_blocks,
)
