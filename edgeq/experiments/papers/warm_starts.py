"""The claims of Bhardwaj and Chen, and the controls that their paper lacks."""

from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise, product

from edgeq.experiments.papers.pairing import LARGE_FRACTION
from edgeq.experiments.reports import verdicts
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.intervals import estimate_difference, estimate_mean, get_score_format
from edgeq.experiments.reports.learning import check_baseline
from edgeq.experiments.reports.verdicts import Claim, Finding, collect_findings
from edgeq.experiments.reports.warm_starts import ModelResult, WarmStartComparison

_MAX_UPDATE_RATIO = 1.05  # update counts within this factor count as equal


def judge_warm_start_claims(comparisons: Sequence[WarmStartComparison]) -> list[Claim]:
    """Return every claim, with the findings from `comparisons`."""
    sign_rule = "Supported above 0, and refuted below it."
    return [
        Claim(
            "The starting data does not matter",
            "the better start less the worse, in points",
            "Among the Q-networks that began with the demonstrations, BC's play and DAgger's. Two "
            f"are alike within {LARGE_FRACTION:.0%} of the better one's gain over random play. "
            "Supported if every pair is shown to be alike, and refuted if one is shown not to be. "
            "The row is the pair that decides.",
            collect_findings(_judge_equivalence, comparisons),
        ),
        Claim(
            "The demonstrations are the best start, then DAgger's play, then BC's",
            "the first less the second, in points",
            f"The paper's hypothesis. {sign_rule}",
            collect_findings(_judge_ranking, comparisons),
        ),
        Claim(
            "A warm start beats random data",
            "less the Q-network from random play, in points",
            f"At equal updates. {sign_rule}",
            collect_findings(_judge_against_random_data, comparisons),
        ),
        Claim(
            "DAgger improves on cloning",
            "DAgger less BC, in points",
            sign_rule,
            collect_findings(_judge_dagger, comparisons),
        ),
        Claim(
            "The models beat random play",
            "less random play, in points",
            sign_rule,
            collect_findings(lambda c: _judge_against_baseline(c, c.scale.random), comparisons),
        ),
        Claim(
            "The models beat holding one action",
            "less the best action held, in points",
            "That is the action that scored best in other games, held at the models' epsilon. A "
            f"network that ignores the screen can do as well. {sign_rule}",
            collect_findings(lambda c: _judge_against_baseline(c, c.constant_score), comparisons),
        ),
    ]


def _get_format(*models: ModelResult) -> str:
    return "+" + get_score_format(*(model.mean_score for model in models))


def _judge_lead(comparison: WarmStartComparison, model: ModelResult, other: ModelResult) -> Finding:
    subject, note = f"{comparison.title}: {model.name}", f"against {other.name}"
    effect = estimate_difference(model.scores, other.scores)
    finding = verdicts.judge_above(subject, effect, 0, _get_format(model, other), note)
    return finding.add_caveat(comparison.scale.check_learning(model.scores, other.scores))


def _group_q_networks(comparison: WarmStartComparison) -> Iterator[dict[str, ModelResult]]:
    """Yield the Q-networks of each recipe, by the policy that produced their initial data."""
    q_networks = (model for model in comparison.scored_models if model.is_q_network)
    for models in group_by(q_networks, lambda model: (model.method, model.variant)).values():
        yield {model.player: model for model in models}


def _judge_equivalence(comparison: WarmStartComparison) -> Iterator[Finding]:
    for by_player in _group_q_networks(comparison):
        by_player.pop("random", None)
        models = sorted(by_player.values(), key=lambda model: -model.mean_score)
        if findings := [_judge_pair(comparison, *pair) for pair in combinations(models, 2)]:
            priority = (verdicts.REFUTED, verdicts.INCONCLUSIVE, verdicts.SUPPORTED)
            finding = min(findings, key=lambda f: (priority.index(f.verdict), -f.effect.mean))
            samples = [model.scores for model in models]
            finding = finding.add_caveat(comparison.scale.check_learning(*samples))
            if (score := comparison.constant_score) is not None:
                caveat = check_baseline(score, *samples, name="holding one action")
                finding = finding.add_caveat(caveat, only_if=verdicts.SUPPORTED)
            yield finding


def _judge_pair(
    comparison: WarmStartComparison, better: ModelResult, worse: ModelResult
) -> Finding:
    """Test equivalence. The difference is positive, so the interval's upper limit decides."""
    gain = 0 if comparison.scale.random is None else better.mean_score - comparison.scale.random
    threshold, style = LARGE_FRACTION * max(0, gain), _get_format(better, worse)
    note = f"{better.name} against {worse.name}; the bar is {threshold:{style}}"
    effect = estimate_difference(better.scores, worse.scores)
    return verdicts.judge_below(comparison.title, effect, threshold, style, note)


def _judge_ranking(comparison: WarmStartComparison) -> Iterator[Finding]:
    ranking = (comparison.demos.player if comparison.demos else "", "dagger", "bc")
    for by_player in _group_q_networks(comparison):
        for pair in pairwise(by_player[player] for player in ranking if player in by_player):
            yield _judge_lead(comparison, *pair)


def _judge_against_random_data(comparison: WarmStartComparison) -> Iterator[Finding]:
    for by_player in _group_q_networks(comparison):
        if control := by_player.pop("random", None):
            for model in by_player.values():
                fewer, more = sorted([model.update_count, control.update_count])
                caveat = "their updates differ" if more > _MAX_UPDATE_RATIO * fewer else None
                yield _judge_lead(comparison, model, control).add_caveat(caveat)


def _judge_dagger(comparison: WarmStartComparison) -> Iterator[Finding]:
    methods = group_by(comparison.scored_models, lambda model: model.method)
    for pair in product(methods.get("dagger", []), methods.get("bc", [])):
        yield _judge_lead(comparison, *pair)


def _judge_against_baseline(
    comparison: WarmStartComparison, baseline: float | None
) -> Iterator[Finding]:
    if baseline is not None:
        for model in comparison.scored_models:
            subject = f"{comparison.title}: {model.name}"
            gain = estimate_mean([score - baseline for score in model.scores])
            yield verdicts.judge_above(subject, gain, 0, _get_format(model))
