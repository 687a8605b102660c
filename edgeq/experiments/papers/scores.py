"""Tests of the claims about scores and learning curves. Each yields none if it lacks data."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from operator import mul
from typing import Any

import numpy as np

from edgeq.experiments.papers import pairing
from edgeq.experiments.papers.pairing import LARGE_FRACTION, Cost
from edgeq.experiments.reports.comparisons import Comparison, LoopComparison, RunComparison
from edgeq.experiments.reports.grouping import SeedGroup, group_by, group_by_frames
from edgeq.experiments.reports.intervals import (
    compute_mean,
    estimate_difference,
    estimate_mean,
    get_score_format,
)
from edgeq.experiments.reports.learning import SCORE_MARGIN, check_baseline
from edgeq.experiments.reports.verdicts import Finding, judge_above
from edgeq.experiments.results.records import Run

CONVERGED_FRACTION = 0.9  # of the final gain over a random policy
EPOCH_UPDATES = 2_500  # as in the paper
_SMOOTHING_FRACTION = 0.1  # of a curve's length
_PERCENT_FORMAT = "+.0%"


def judge_score(comparison: Comparison[Any], state: str) -> Iterator[Finding]:
    """Test that `state` scores no worse than `stack`, within a margin."""
    if samples := pairing.average_over_buffers(comparison.get_pairs(state)):
        means, random = [compute_mean(sample) for sample in samples], comparison.scale.random
        style = get_score_format(*means)
        note, margin = f"{state} {means[0]:{style}}, stack {means[1]:{style}}", 0.0
        if random is not None:
            margin = SCORE_MARGIN * max(0, max(means) - random)
            note += f", random play {random:{style}}; the bar is {-margin:{style}}"
        effect = estimate_difference(*samples)
        finding = judge_above(comparison.title, effect, -margin, "+" + style, note)
        yield finding.add_caveat(comparison.scale.check_learning(*samples))


def judge_device_score(comparison: LoopComparison) -> Iterator[Finding]:
    """Test that `diff` scores no worse than `stack` after learning on the device."""
    sizes = ", ".join(group.size for group, _ in reversed(comparison.get_pairs()))
    return (replace(f, note=f"at {sizes}: {f.note}") for f in judge_score(comparison, "diff"))


def _smooth_curve(run: Run) -> dict[int, float]:
    """Return the moving average of the score by step, so that one outlier decides nothing."""
    steps, scores = zip(*run.curve, strict=True)
    width = max(1, round(len(steps) * _SMOOTHING_FRACTION))
    means = np.convolve(scores, np.ones(width) / width, "valid")
    return dict(zip(steps[width - 1 :], means.tolist(), strict=True))


def _get_smoothed_scores(group: SeedGroup[Run]) -> list[list[float]]:
    return [list(_smooth_curve(run).values()) for run in group.records.values() if run.curve]


def judge_convergence(comparison: RunComparison) -> Iterator[Finding]:
    """Test that `diff` converges in fewer epochs, at the buffer sizes where both states learn."""
    if (random := comparison.scale.random) is None:
        return
    targets = {}  # the score that counts as converged, by buffer size
    for pair in comparison.get_pairs():
        finals = [[scores[-1] for scores in _get_smoothed_scores(group)] for group in pair]
        if all(f and np.mean(f) > random and not check_baseline(random, f) for f in finals):
            gain = min(map(compute_mean, finals)) - random
            targets[pair[0].size] = random + CONVERGED_FRACTION * gain
    diff, stack = ([*_count_epochs(comparison.get_groups(s), targets)] for s in ("diff", "stack"))
    if diff and stack:
        means = [compute_mean(cost.value for cost in costs) for costs in (diff, stack)]
        note = f"at {', '.join(targets)}: diff {means[0]:.1f} epochs, stack {means[1]:.1f}"
        finding = pairing.judge_cost_ratio(comparison.title, diff, stack, 1, note)
        samples = (g.sample for pair in comparison.get_pairs() for g in pair if g.size in targets)
        yield finding.add_caveat(comparison.scale.check_learning(*samples))


def _count_epochs(groups: list[SeedGroup[Run]], targets: dict[str, float]) -> Iterator[Cost]:
    """Yield the mean epochs to reach `targets`, for each seed that has a curve at every size."""
    costs: dict[int, list[Cost]] = {}
    for group in (group for group in groups if group.size in targets):
        for run in (run for run in group.records.values() if run.curve):
            curve = _smooth_curve(run)
            steps = next((step for step in curve if curve[step] >= targets[group.size]), None)
            epochs = max(1, run.settings.get_update_count(steps or run.steps)) / EPOCH_UPDATES
            costs.setdefault(run.seed, []).append(Cost(epochs, is_lower_bound=steps is None))
    for each in (each for each in costs.values() if len(each) == len(targets)):
        yield Cost(compute_mean(c.value for c in each), any(c.is_lower_bound for c in each))


def judge_buffer_sensitivity(comparison: RunComparison) -> Iterator[Finding]:
    """Test that `diff` loses a smaller fraction of its gain at the smallest buffer."""
    if len(pairs := comparison.get_pairs()) < 2 or (random := comparison.scale.random) is None:
        return
    samples = []
    for largest, smallest in zip(pairs[0], pairs[-1], strict=True):
        gain = largest.score.mean - random
        seeds = largest.scores.keys() & smallest.scores.keys() if gain > 0 else ()
        samples.append([(smallest.scores[seed] - largest.scores[seed]) / gain for seed in seeds])
    if all(samples):
        note = "diff {:+.0%}, stack {:+.0%}".format(*map(np.mean, samples))
        effect = estimate_difference(*samples)
        caveats = [comparison.scale.check_learning(group.sample) for group in pairs[0]]
        finding = judge_above(comparison.title, effect, 0, _PERCENT_FORMAT, note)
        yield finding.add_caveat(caveats[0] or caveats[1])


def judge_small_buffer_loss(comparison: RunComparison) -> Iterator[Finding]:
    """Test for each state that the smallest buffer keeps most of the largest buffer's gain."""
    for state in comparison.states:
        groups, random = comparison.get_groups(state), comparison.scale.random
        if len(groups) > 1 and random is not None and groups[0].score.mean > random:
            largest, smallest = groups[0], groups[-1]
            change = estimate_difference(smallest.sample, largest.sample)
            effect = change.transform(partial(mul, 1 / (largest.score.mean - random)))
            note = f"{smallest.size} against {largest.size}"
            note += f", shared by {comparison.records[0].settings.copies} environments"
            subject = f"{comparison.title}, {state}"
            finding = judge_above(subject, effect, -LARGE_FRACTION, _PERCENT_FORMAT, note)
            yield finding.add_caveat(comparison.scale.check_learning(largest.sample))


def judge_collapse(comparison: RunComparison) -> Iterator[Finding]:
    """Test for each state that the score ends far below its peak, at the smallest buffer."""
    for state in comparison.states:
        groups, random = comparison.get_groups(state), comparison.scale.random
        if len(groups) < 2 or random is None:
            continue
        curves = _get_smoothed_scores(groups[-1])
        if drops := [(max(c) - c[-1]) / (max(c) - random) for c in curves if max(c) > random]:
            count = sum(drop > LARGE_FRACTION for drop in drops)
            note = f"{count} of {len(drops)} runs fell that far at {groups[-1].size}"
            if comparison.records[0].settings.decay_share:
                note += "; this recipe's learning rate falls to 0, which works against a collapse"
            subject = f"{comparison.title}, {state}"
            finding = judge_above(subject, estimate_mean(drops), LARGE_FRACTION, ".0%", note)
            yield finding.add_caveat(comparison.scale.check_learning([*map(max, curves)]))


def judge_recurrence(comparison: RunComparison) -> Iterator[Finding]:
    """Test that each recurrent state scores more than each stack."""
    for state, baseline in product(comparison.states, repeat=2):
        is_relevant = state.startswith("recurrent") and baseline.startswith("stack")
        pairs = comparison.get_pairs(state, baseline) if is_relevant else []
        if samples := pairing.average_over_buffers(pairs):
            subject = f"{comparison.title}, {state} against {baseline}"
            style = "+" + get_score_format(compute_mean(samples[0]))
            finding = judge_above(subject, estimate_difference(*samples), 0, style)
            yield finding.add_caveat(comparison.scale.check_learning(*samples))


def judge_cancellation(comparisons: Sequence[RunComparison]) -> Iterator[Finding]:
    """Test that more object pixels cancel in each environment than in the one with the fewest."""
    runs = (r for c in comparisons for r in c.records if r.motion and not r.task.shifts.flicker)
    for comparable in group_by(runs, _get_image_format).values():
        yield from _compare_cancellation(comparable)


def _get_image_format(run: Run) -> object:
    return run.task.layout.frame_size, run.task.layout.color, run.task.layout.crop


def _compare_cancellation(runs: list[Run]) -> Iterator[Finding]:
    objects, cancelled = {}, {}  # by environment: the mean over seeds, and each seed's value
    for env, env_runs in group_by_frames(runs).items():
        seeds = group_by(env_runs, lambda run: run.seed).values()
        motions = [[run.motion for run in seed_runs if run.motion] for seed_runs in seeds]
        objects[env] = compute_mean(compute_mean(m.objects for m in each) for each in motions)
        cancelled[env] = [compute_mean(m.cancelled for m in each) for each in motions]
    envs = sorted(objects, key=objects.__getitem__)
    for env in envs[1:]:
        note = "; ".join(
            f"{name}: objects cover {objects[name]:.1%}, and {np.mean(cancelled[name]):.0%} of "
            "them cancel"
            for name in (env, envs[0])
        )
        effect = estimate_difference(cancelled[env], cancelled[envs[0]])
        yield judge_above(env, effect, 0, _PERCENT_FORMAT, note)
