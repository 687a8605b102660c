"""A task's answer in a few sentences, with which the page and the terminal's output begin."""

from collections.abc import Iterator

from edgeq.experiments.reports.answers import Decision, Ranking, Selection
from edgeq.experiments.reports.candidates import Candidate
from edgeq.experiments.reports.formatting import (
    format_buffer_size,
    format_latency,
    format_required_memory,
    format_score,
)
from edgeq.experiments.reports.verdicts import INCONCLUSIVE, REFUTED, SUPPORTED

_CHANGE_VERDICTS = {
    SUPPORTED: "a significant gain",
    REFUTED: "a significant loss",
    INCONCLUSIVE: INCONCLUSIVE,
}
_SCORING_HINT = "edgeq export RUN --env ID scores a model"


def summarize_ranking(ranking: Ranking) -> list[str]:
    """Return paragraphs on the smallest budget: the best model, the next size up, and caveats."""
    if not ranking.ranked:
        return [f"No model has a score yet. {_SCORING_HINT}."]
    if not ranking.decisions:
        best = ranking.ranked[0]
        return [
            f"The best model is {best.name}. {_describe_score(ranking, best)}",
            "No model's memory is known. To add it, pass their bundles or their profiles too.",
        ]
    decision = ranking.decisions[0]
    paragraphs = [
        _describe_best(ranking, decision),
        _describe_next_size(ranking, decision),
        " ".join(_generate_exclusions(ranking, decision)),
    ]
    return [paragraph for paragraph in paragraphs if paragraph]


def _describe_best(ranking: Ranking, decision: Decision) -> str:
    limits = f"Within {decision.label}" + (f" at {ranking.hz:g} Hz" if ranking.hz else "")
    if not (best := decision.best):
        if all(ranking.is_too_slow(candidate) for candidate in ranking.ranked):
            return f"{limits}, no scored model is fast enough."
        return f"{limits}, no scored model is known to fit."
    candidate, opening = best.candidate, f"{limits}, the best model is"
    if not decision.learning:
        opening = (
            f"{limits}, no scored model is known to fit while it learns. The best that can act is"
        )
    text = f"{opening} {candidate.name}. {_describe_score(ranking, candidate)} "
    text += f"It needs {_describe_memory(best)}"
    if latency := candidate.get_latency(ranking.hosts):
        return f"{text}, and chooses an action in {format_latency(latency.p99_us)} at p99."
    return f"{text}." + " Its latency was not measured; edgeq profile does that." * bool(ranking.hz)


def _describe_score(ranking: Ranking, candidate: Candidate) -> str:
    text = f"It scores {candidate.shown_score}" + " in training" * (not candidate.is_evaluated)
    if ranking.scale.random is None:
        return f"{text}; no score of random play was recorded."
    caveat = ranking.scale.check_learning(candidate.episode_scores or candidate.sample)
    text += f", where random play scores {format_score(ranking.scale.random)}"
    return f"{text} ({caveat})." if caveat else f"{text}."


def _describe_memory(selection: Selection) -> str:
    row = selection.row
    text = f"{format_required_memory(row)} to {'learn' if row.replay_bytes else 'act'}"
    if row.replay_bytes and not selection.candidate.is_study:  # a cell's name has its buffer
        return f"{text} with a buffer of {format_buffer_size(row)}"
    return text


def _describe_next_size(ranking: Ranking, decision: Decision) -> str:
    """Describe the next size up. If there is none, describe the next size down."""
    current, other, opening = decision.learning, decision.next_size, "The next size up is"
    if not current:
        opening = "The smallest that can learn is"
    elif not other:
        other = ranking.find_size_below(current.candidate)
        is_best = current.candidate.rank == ranking.ranked[0].rank
        opening = "No model here scores more. " * is_best + "The next size down is"
    if not other:
        return ""
    text = f"{opening} {other.candidate.name}, which needs {_describe_memory(other)}."
    if not (change := current and ranking.judge_change(current.candidate, other.candidate)):
        is_described = (
            decision.acting and not current and decision.acting.candidate is other.candidate
        )
        return text if is_described else f"{text} {_describe_score(ranking, other.candidate)}"
    reason = f" ({change.note})" if change.note else ""
    verdict = _CHANGE_VERDICTS[change.verdict] + reason
    return f"{text} It changes the score by {change.effect:{change.style}}, which is {verdict}."


def _generate_exclusions(ranking: Ranking, decision: Decision) -> Iterator[str]:
    """Yield a sentence for the best model that each other rule leaves out."""
    if decision.learning and (acting := decision.acting):
        yield (
            f"Without learning on the device, {acting.candidate.name} fits too: it scores "
            f"{acting.candidate.shown_score} and needs {_describe_memory(acting)}."
        )
    chosen = decision.best
    better = [each for each in ranking.ranked if not chosen or each.rank > chosen.candidate.rank]
    slow = next((each for each in better if ranking.is_too_slow(each)), None)
    if slow and (latency := slow.get_latency(ranking.hosts)):
        yield (
            f"{slow.name} scores {slow.shown_score}, but its {format_latency(latency.p99_us)} at "
            "p99 exceed the control period."
        )
    if (larger := decision.next_size) and larger.row.budget_bytes is None:
        yield (
            "The next size may fit today: it was profiled by an earlier release, which needed more "
            "memory to learn."
        )
    if unmeasured := next((each for each in better if not each.measurements), None):
        yield f"{unmeasured.name} scores {unmeasured.shown_score}, but its memory is not known."
    if unscored := [each.name for each in ranking.candidates if not each.sample]:
        more = f" and {len(unscored) - 1} more" * (len(unscored) > 1)
        yield f"There is no score for {unscored[0]}{more}; {_SCORING_HINT}."
