"""The grouped results, the rankings and the verdicts: the input of every section."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from edgeq.envs.base import Task
from edgeq.envs.factory import can_open
from edgeq.experiments.papers.catalog import judge_state_claims
from edgeq.experiments.papers.warm_starts import judge_warm_start_claims
from edgeq.experiments.reports import comparisons
from edgeq.experiments.reports.answers import Ranking
from edgeq.experiments.reports.candidates import Candidate, collect_candidates, get_protocol
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.intervals import compute_mean, compute_pooled_mean
from edgeq.experiments.reports.learning import ScoreScale, create_scale
from edgeq.experiments.reports.sources import Results
from edgeq.experiments.reports.summary import summarize_ranking
from edgeq.experiments.reports.warm_starts import compare_warm_starts
from edgeq.experiments.results.baselines import score_random_policy

_BASELINE_EPISODES = 10
_PAPER_STUDIES = ("paper", "paper-small", "flicker", "dink", "dink-conv")


class Analysis:
    """All that a report computes. It may step an Atari emulator, to score a random policy.

    Args:
        results: The records to analyze.
        budgets: The memory limits to find answers for, in bytes and in increasing order.
        hz: The control rate that the answers must allow, if any.

    Attributes:
        runs: The comparisons of DQN runs. `loops`, `timings` and `warm_starts` have the others.
        grids: Those of `runs` that come from a study or have several buffer sizes.
        rankings: The models of each task, whatever their inputs and settings.
        summaries: The answer for each ranking's protocol, as text.
        state_claims: The claims of Senecal, Khante and Hess.
        warm_start_claims: The claims of Bhardwaj and Chen.
    """

    def __init__(
        self, results: Results, budgets: Sequence[int] = (), hz: float | None = None
    ) -> None:
        self.results = results
        self.runs = comparisons.compare_runs(results.runs)
        self.grids = [each for each in self.runs if each.is_study or len(each.sizes) > 1]
        self.loops = comparisons.compare_loops(results.loops)
        self.timings = comparisons.compare_timings(results.timings)
        self.warm_starts = compare_warm_starts(results.runs)
        candidates = collect_candidates(results, self.runs, self.warm_starts)
        groups = group_by(candidates, lambda candidate: get_protocol(candidate.task))
        scales = {protocol: _create_scale(members) for protocol, members in groups.items()}
        for comparison in self.runs:
            comparison.scale = scales[get_protocol(comparison.task)]
        for warm_start in self.warm_starts:
            warm_start.scale = scales[get_protocol(warm_start.task)]
        self.rankings = [Ranking(groups[key], scales[key], budgets, hz) for key in groups]
        self.answers = [each.build_answer(d) for each in self.rankings for d in each.decisions]
        self.summaries = {each.protocol: summarize_ranking(each) for each in self.rankings}
        self.state_claims = judge_state_claims(self.runs, self.loops, self.timings)
        self.warm_start_claims = judge_warm_start_claims(self.warm_starts)
        self.claims = self.state_claims + self.warm_start_claims

    def select_paper_studies(self) -> "Analysis":
        """Return the analysis of the environments that were run in the papers' studies."""
        results = self.results
        envs = {run.task.env for run in results.runs if run.study in _PAPER_STUDIES}
        selected = replace(
            results,
            runs=[run for run in results.runs if run.task.env in envs],
            loops=[loop for loop in results.loops if loop.task.env in envs],
            timings=[timing for timing in results.timings if timing.task.env in envs],
            extra_models=[],
        )
        return self if selected == results else Analysis(selected)


def _create_scale(candidates: Sequence[Candidate]) -> ScoreScale:
    """Prefer a study's random episodes to those of training's warm-up, which are few."""
    task, runs = candidates[0].task, [run for each in candidates for run in each.runs]
    study_samples = [run.random_scores for run in runs if run.study]
    samples = study_samples or [run.random_scores for run in runs]
    random_score = compute_pooled_mean(samples)
    is_too_few = not any(study_samples) and sum(map(len, samples)) < _BASELINE_EPISODES
    if is_too_few and task.is_atari and can_open(task):  # any other environment may be a robot
        random_score = _measure_random_score(task)
    scores = [each.score.mean for each in candidates if each.sample]
    if (expert_score := compute_pooled_mean(run.expert_scores for run in runs)) is not None:
        scores.append(expert_score)
    return create_scale(task, random_score, scores)


@functools.lru_cache(maxsize=64)
def _measure_random_score(task: Task) -> float:
    return compute_mean(score_random_policy(task, _BASELINE_EPISODES))
