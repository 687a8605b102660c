"""Tests of the claims about memory, model size and speed. Each yields none if it lacks data."""

from collections.abc import Iterator, Sequence
from itertools import product
from statistics import geometric_mean

import numpy as np

from edgeq.experiments.papers import pairing
from edgeq.experiments.papers.pairing import RATIO_FORMAT, Cost
from edgeq.experiments.reports.comparisons import LoopComparison, RunComparison, TimingComparison
from edgeq.experiments.reports.formatting import format_score
from edgeq.experiments.reports.grouping import SeedGroup
from edgeq.experiments.reports.intervals import Estimate, compute_mean, estimate_ratio
from edgeq.experiments.reports.verdicts import REFUTED, Finding, judge_above, judge_below
from edgeq.experiments.results.records import Run
from edgeq.replay import LAYOUTS
from edgeq.utils.units import format_size

MAX_SIZE_RATIO = 0.9  # a larger ratio does not count as a saving
TARGET_FRACTION = 0.75  # of the best setting's gain over a random policy


def judge_bytes_per_transition(comparison: RunComparison) -> Iterator[Finding]:
    """Test in each layout that `diff` stores fewer bytes a transition, at the largest buffer."""
    for pair, storage in product(comparison.get_pairs()[:1], LAYOUTS):
        diff, stack = (
            [size / run.buffer for run in runs if (size := _get_replay_bytes(run, storage))]
            for runs in (group.records.values() for group in pair)
        )
        if diff and stack:
            subject, effect = f"{comparison.title}, {storage}", estimate_ratio(diff, stack)
            note = f"diff {np.mean(diff):,.0f} bytes, stack {np.mean(stack):,.0f}"
            finding = judge_below(subject, effect, MAX_SIZE_RATIO, RATIO_FORMAT, note)
            if storage == "compressed" and finding.verdict != REFUTED:
                finding = finding.add_caveat("both store the same frames, so a gap is in the play")
            yield finding


def _get_replay_bytes(run: Run, storage: str) -> int:
    return next((row.replay_bytes or 0 for row in run.get_measurements(storage)), 0)


def judge_bytes_to_target(comparison: RunComparison) -> Iterator[Finding]:
    """Test in each layout that `diff` needs less replay memory to reach a common score."""
    if len(pairs := comparison.get_pairs()) < 2 or (random := comparison.scale.random) is None:
        return
    best = max((group for pair in pairs for group in pair), key=lambda group: group.score.mean)
    target = random + TARGET_FRACTION * (best.score.mean - random)
    for storage in LAYOUTS:
        ascending = zip(*reversed(pairs), strict=True)
        diff, stack = ([*_interpolate_bytes(target, groups, storage)] for groups in ascending)
        if diff and stack:
            means = [format_size(geometric_mean(c.value for c in each)) for each in (diff, stack)]
            note = f"to reach {format_score(target)}, diff {means[0]} and stack {means[1]}"
            subject = f"{comparison.title}, {storage}"
            finding = pairing.judge_cost_ratio(subject, diff, stack, MAX_SIZE_RATIO, note)
            yield finding.add_caveat(comparison.scale.check_learning(best.sample))


def _interpolate_bytes(
    target: float, groups: Sequence[SeedGroup[Run]], storage: str
) -> Iterator[Cost]:
    """Yield the bytes for `target` of each seed that all `groups` have, smallest buffer first."""
    for seed in groups[0].scores:
        scores = [group.scores[seed] for group in groups if seed in group.scores]
        sizes = [_get_replay_bytes(g.records[seed], storage) for g in groups if seed in g.scores]
        if len(sizes) < len(groups) or not all(sizes):
            continue
        if scores[0] >= target:
            yield Cost(sizes[0], is_upper_bound=True)
        elif max(scores) < target:
            yield Cost(sizes[-1], is_lower_bound=True)
        else:
            index = next(index for index, score in enumerate(scores) if score >= target)
            bracket = slice(index - 1, index + 1)
            yield Cost(float(np.exp(np.interp(target, scores[bracket], np.log(sizes[bracket])))))


def judge_parameter_count(comparison: RunComparison) -> Iterator[Finding]:
    """Test that the `diff` network has about a quarter of the parameters."""
    runs = {g.state: run for g in comparison.groups for run in g.records.values() if run.parameters}
    if (diff := runs.get("diff")) and (stack := runs.get("stack")):
        ratio = (diff.parameters or 0) / (stack.parameters or 1)
        costs = [
            run.settings.count_multiply_adds(run.task.observation_spec) for run in (stack, diff)
        ]
        reduction = costs[0] / costs[1]
        note = f"diff {diff.parameters:,}, stack {stack.parameters:,}"
        note += f"; {reduction:.2f}x fewer multiply-adds"
        exact = Estimate(ratio, ratio, ratio, seeds=1)
        yield judge_below(comparison.title, exact, 0.3, RATIO_FORMAT, note)


def judge_training_speed(comparison: TimingComparison) -> Iterator[Finding]:
    """Test that `diff` trains at more steps per second."""
    for diff, stack in comparison.get_pairs():
        note = f"diff {diff.score.mean:,.0f} steps a second, stack {stack.score.mean:,.0f}"
        effect = estimate_ratio(diff.sample, stack.sample)
        finding = judge_above(comparison.title, effect, 1, RATIO_FORMAT, note)
        yield finding.add_caveat(None if comparison.was_exclusive else "the machine had other work")


def judge_device_memory(comparison: LoopComparison) -> Iterator[Finding]:
    """Test that a device loop with `diff` has a lower peak RSS."""
    pairs = comparison.get_pairs()[::-1]
    samples = pairing.average_over_buffers(
        pairs, lambda g: {s: loop.peak_bytes for s, loop in g.records.items() if loop.peak_bytes}
    )
    if samples:
        diff, stack = (format_size(compute_mean(sample)) for sample in samples)
        note = f"at {', '.join(group.size for group, _ in pairs)}: diff {diff}, stack {stack}"
        finding = judge_below(comparison.title, estimate_ratio(*samples), 1, RATIO_FORMAT, note)
        diff_hosts, stack_hosts = (
            {loop.host for group in groups for loop in group.records.values()}
            for groups in zip(*pairs, strict=True)
        )
        yield finding.add_caveat(None if diff_hosts == stack_hosts else "their hosts differ")
