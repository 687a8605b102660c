"""The error rates of the promotion rule, on simulated rewards.

Usage: python benchmarks/promotion.py

It writes profiles/promotion.json. tests/online/test_promotion.py runs fewer seeds of the same.
"""

import itertools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgeq.online.scheduler import Origin, TrialScheduler, TrialState
from edgeq.online.scoring import BLOCK_STEPS, Block

BLOCK_COUNT = 100_000 // BLOCK_STEPS
SEEDS = range(1000, 1200)  # the thresholds were chosen on seeds below 1000


def draw_drifting(rng: np.random.Generator, size: int) -> np.ndarray:
    """Gaussian noise around a level that forgets its past in about 300 steps."""
    levels = itertools.accumulate(rng.normal(0, 0.1, size), lambda level, new: 0.7 * level + new)
    return BLOCK_STEPS * (1 + np.array([*levels])) + rng.normal(0, BLOCK_STEPS**0.5, size)


# Each draws the reward sums of `size` blocks, for a policy and for a better one.
REWARDS = {
    "dense": (
        lambda rng, size: rng.normal(1.0 * BLOCK_STEPS, BLOCK_STEPS**0.5, size),
        lambda rng, size: rng.normal(1.2 * BLOCK_STEPS, BLOCK_STEPS**0.5, size),
    ),
    "dense, autocorrelated": (
        draw_drifting,
        lambda rng, size: draw_drifting(rng, size) + 0.5 * BLOCK_STEPS,
    ),
    "sparse, 1 in 100 steps": (
        lambda rng, size: rng.binomial(BLOCK_STEPS, 0.01, size),
        lambda rng, size: rng.binomial(BLOCK_STEPS, 0.03, size),
    ),
    "sparse, 1 in 2,000 steps": (
        lambda rng, size: rng.binomial(BLOCK_STEPS, 0.0005, size),
        lambda rng, size: rng.binomial(BLOCK_STEPS, 0.01, size),
    ),
    "heavy-tailed rewards": (
        lambda rng, size: rng.pareto(1.5, (size, BLOCK_STEPS)).sum(axis=1),
        lambda rng, size: 2 * rng.pareto(1.5, (size, BLOCK_STEPS)).sum(axis=1),
    ),
    "heavy-tailed penalties": (
        lambda rng, size: -rng.pareto(1.5, (size, BLOCK_STEPS)).sum(axis=1),
        lambda rng, size: -0.25 * rng.pareto(1.5, (size, BLOCK_STEPS)).sum(axis=1),
    ),
}


class Outcome(NamedTuple):
    promotion_step: int | None
    trial_fraction: float


def generate_blocks(reward_sums: np.ndarray) -> Iterator[Block]:
    """Without episodes, a block's score is proportional to its rewards."""
    return (Block(value, value, 0) for value in reward_sums.tolist())


def simulate_loop(name: str, seed: int, *, is_better: bool, is_adapting: bool) -> Outcome:
    """Test candidates against the base policy, until the first promotion or for 100k steps."""
    rng, scheduler = np.random.default_rng(seed), TrialScheduler(TrialState())
    base = generate_blocks(REWARDS[name][0](rng, BLOCK_COUNT))
    candidates = generate_blocks(REWARDS[name][is_better](rng, BLOCK_COUNT))
    trial_count = 0
    for count in range(1, BLOCK_COUNT + 1):
        if is_adapting:  # throughout, which gives chance the most trials
            scheduler.state.adapting_blocks = BLOCK_COUNT
        if scheduler.is_due(Origin.LEARNER):
            scheduler.begin_trial(Origin.LEARNER, is_against_base=True)
        trial_count += scheduler.origin is not None
        result = scheduler.add_block(next(candidates if scheduler.origin else base))
        if result and result.is_promotion:
            return Outcome(count * BLOCK_STEPS, trial_count / count)
    return Outcome(None, trial_count / BLOCK_COUNT)


def measure_rule(name: str, seeds: range, is_adapting: bool) -> dict:
    equal, better = (
        [simulate_loop(name, seed, is_better=is_better, is_adapting=is_adapting) for seed in seeds]
        for is_better in (False, True)
    )
    steps = sorted(outcome.promotion_step or BLOCK_COUNT * BLOCK_STEPS for outcome in better)
    return {
        "runs": len(seeds),
        "false_promotions": sum(outcome.promotion_step is not None for outcome in equal),
        "trial_fraction": round(statistics.fmean(outcome.trial_fraction for outcome in equal), 3),
        "median_promotion_step": steps[len(steps) // 2],
        "p90_promotion_step": steps[len(steps) * 9 // 10],
    }


if __name__ == "__main__":
    from common import Results

    for name, phase in itertools.product(REWARDS, ("stable", "adapting")):
        arguments = name, SEEDS, phase == "adapting"
        row = Results("promotion").get_or_measure(f"{name}, {phase}", measure_rule, *arguments)
        print(name, phase, row)
