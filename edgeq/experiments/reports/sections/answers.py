"""The opening section, on the best model for each budget, and the section that lists all models."""

from collections.abc import Iterator

from edgeq.experiments.reports import formatting
from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.answers import Decision, Ranking, Selection
from edgeq.experiments.reports.candidates import MIN_BUFFER, Candidate, Latency
from edgeq.experiments.reports.document import Block, Heading, Section, Table
from edgeq.experiments.reports.formatting import format_required_memory
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.sections.ranking_plot import plot_ranking
from edgeq.experiments.results.records import Measurement
from edgeq.profiling.boards import SYSTEM_RESERVE
from edgeq.utils.units import format_count, format_short_size


def _format_heading(ranking: Ranking) -> Heading:
    task = ranking.candidates[0].task
    arguments = (f"{name}={value}" for name, value in task.env_args.items())
    return Heading(formatting.format_title(task, *arguments))


def _generate_answers(analysis: Analysis) -> Iterator[Block]:
    for ranking in analysis.rankings:
        yield _format_heading(ranking)
        yield from analysis.summaries[ranking.protocol]
        yield [plot_ranking(ranking)]
        yield _tabulate_decisions(ranking)


def _tabulate_decisions(ranking: Ranking) -> Table:
    """Budgets with equal rows share one."""
    entries = []  # the budget, whether the row is an alternative that only acts, and its cells
    for decision in ranking.decisions:
        entries.append((decision, False, _format_selection(ranking, decision, decision.best)))
        if decision.learning and decision.acting:
            entries.append((decision, True, _format_selection(ranking, decision, decision.acting)))
    groups = group_by(entries, lambda entry: (entry[0].board is None, entry[1], str(entry[2])))
    rows = []
    for members in groups.values():
        _, is_alternative, cells = members[0]
        budgets = ", ".join(decision.label for decision, *_ in members)
        rows.append({"memory": budgets + ", without learning" * is_alternative} | cells)
    selected = [each.row for d in ranking.decisions for each in (d.learning, d.acting) if each]
    caption = (
        f"A Pi keeps {format_short_size(SYSTEM_RESERVE)} for its system. Without a profile from "
        "that board, its row has another host's memory and no latency."
    )
    return Table(rows, " ".join([*_generate_memory_notes(ranking, selected), caption]))


def _format_selection(
    ranking: Ranking, decision: Decision, selection: Selection | None
) -> dict[str, str]:
    if selection is None:
        return {"best model": "none is known to fit"}
    choice, row = ranking.build_choice(selection, decision.board), selection.row
    cells = {
        "best model": choice.name,
        formatting.SCORE_COLUMN: str(selection.candidate.shown_score),
        "needs": format_required_memory(row),
        "device's buffer": formatting.format_buffer_size(row) if choice.buffer else "acts only",
    }
    if choice.latency:
        cells["action, p99"] = formatting.format_latency(choice.latency.p99_us)
    if choice.update_ms and choice.buffer:
        cells["update"] = f"{choice.update_ms:.1f} ms"
    return cells | _format_hosts(ranking, row, choice.latency)


def _format_hosts(ranking: Ranking, *sources: Measurement | Latency | None) -> dict[str, str]:
    """Return a column that tells the rows' hosts apart, if the ranking has several."""
    names = formatting.join_unique(source.host for source in sources if source)
    return {"measured on": names} if names and len(ranking.hosts) > 1 else {}


def _generate_memory_notes(ranking: Ranking, rows: list[Measurement]) -> Iterator[str]:
    if len(ranking.hosts) == 1:
        yield f"Measurements are from {ranking.hosts[0]}."
    if any(row.estimated for row in rows):
        yield '"About" marks an estimate, which edgeq profile BUNDLE --buffer N can measure.'
    if any(row.budget_bytes is None for row in rows):
        yield "Some peaks were profiled by an earlier release, which needed more memory."


def _generate_models(analysis: Analysis) -> Iterator[Block]:
    for ranking in analysis.rankings:
        yield _format_heading(ranking)
        unscored = (candidate for candidate in ranking.candidates if not candidate.sample)
        rows = [_format_candidate(ranking, each) for each in (*ranking.ranked, *unscored)]
        if rows and (score := ranking.scale.random) is not None:
            rows += [
                {"model": "random play", formatting.SCORE_COLUMN: formatting.format_score(score)}
            ]
        yield Table(rows, f"All models of {ranking.protocol}.", collapsible=True)


def _format_candidate(ranking: Ranking, candidate: Candidate) -> dict[str, str]:
    learning, acting = (candidate.find_smallest(ranking.hosts, learning=x) for x in (True, False))
    latency, episode_count = candidate.get_latency(ranking.hosts), len(candidate.episode_scores)
    basis = formatting.format_seed_counts(len(candidate.sample))
    basis = f"{episode_count} episodes" if episode_count else basis
    cells = {
        formatting.SCORE_COLUMN: candidate.sample and str(candidate.shown_score),
        "over": candidate.sample and basis + ", in training" * (not candidate.is_evaluated),
        "in int8": candidate.int8_score is not None
        and formatting.format_score(candidate.int8_score),
        "to learn": learning and format_required_memory(learning),
        "to act": acting and format_required_memory(acting),
        "action, p99": latency and formatting.format_latency(latency.p99_us),
    }
    row = {"model": candidate.name} | {name: text or "-" for name, text in cells.items()}
    return row | _format_hosts(ranking, learning, acting, latency)


BEST_MODELS = Section("Best model", "", _generate_answers)
ALL_MODELS = Section(
    "All models",
    "Scores are in fp32. The best of several noisy means is biased upward, and a model inside its "
    "interval may be as good. The memory to learn is that of the whole process, with a buffer of "
    f"{format_count(MIN_BUFFER)} or, in a study, the buffer that it trained with.",
    _generate_models,
)
