"""Scores of the acting policy in blocks of steps, and z-scores between two series of blocks."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from edgeq.storage.bundle import Bundle
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import Finite

BLOCK_STEPS = 100
_WARM_UP_BLOCKS = 3  # until the eligibility trace has converged
_AUTOCORRELATION_BLOCKS = 10
_DISCOUNT = 0.99
_RESOLUTION = 0.001  # the smallest standard error, as a fraction of the scores' magnitude


class Block(NamedTuple):
    """The outcome of `BLOCK_STEPS` consecutive steps.

    Attributes:
        score: Their mean discounted return. Without episodes, that is proportional to the reward
            per step. With them, it also penalizes an early termination.
        reward_sum: Their total reward.
        episode_count: The episodes that ended in them.
    """

    score: Finite
    reward_sum: Finite
    episode_count: Finite


class BlockScorer:
    """Turns steps into blocks. It discards those of the warm-up."""

    def __init__(self) -> None:
        self._trace = 0.0  # the discounted count of the steps whose returns include a reward
        self._warm_up_blocks = _WARM_UP_BLOCKS
        self.restart_block()

    @property
    def is_warm(self) -> bool:
        """Whether the next block will be scored."""
        return self._warm_up_blocks <= 0

    def restart_block(self) -> None:
        """Discard the unfinished block, because another policy acts from now on."""
        self._step_count, self._return_sum, self._reward_sum, self._episode_count = 0, 0.0, 0.0, 0

    def add_step(self, reward: float, terminal: bool, last: bool) -> Block | None:
        """Record the fields of one `Step`, and return the block if this completes it."""
        self._trace = 1 + _DISCOUNT * self._trace
        self._return_sum += reward * self._trace
        self._trace *= not terminal
        self._reward_sum += reward
        self._episode_count += last
        self._step_count += 1
        if self._step_count < BLOCK_STEPS:
            return None
        block = Block(self._return_sum / BLOCK_STEPS, self._reward_sum, self._episode_count)
        self.restart_block()
        self._warm_up_blocks -= 1
        return block if self._warm_up_blocks < 0 else None


def estimate_score(bundle: Bundle) -> float | None:
    """Return the `Block.score` that the values of `bundle` predict for its recorded training play.

    It is None if they are not returns at the same discount.
    """
    if bundle.settings.imitates or bundle.settings.discount != _DISCOUNT:
        return None
    values = (bundle.arrays["expected/fp32"] + bundle.task.action_spec.mask).max(axis=1)
    return float(values.mean()) * (bundle.reward_scale or 1)


def compare_scores(
    blocks: Sequence[Block], reference: Sequence[Block], *, is_conservative: bool = True
) -> float:
    """Return by how many standard errors the mean score of `blocks` exceeds that of `reference`.

    With `is_conservative` the larger of the two variances applies to both, so one outlier on either
    side is at most about one standard error. Otherwise only the variance of `reference` applies.
    """
    scores, expected = (np.array([block.score for block in each]) for each in (blocks, reference))
    return _compute_z(scores, expected, is_conservative)


def compute_relative_gain(blocks: Sequence[Block], reference: Sequence[Block]) -> float:
    """Return the difference of the mean scores, which must differ, over the larger magnitude."""
    mean, reference_mean = (fmean(block.score for block in each) for each in (blocks, reference))
    return (mean - reference_mean) / max(abs(mean), abs(reference_mean))


def compare_episode_returns(blocks: Sequence[Block], reference: Sequence[Block]) -> float:
    """Return the conservative z-score of the undiscounted return per episode, or 0 without any.

    Each episode that ends is charged the mean return of both series. What remains of a block's
    rewards is positive if its policy's episodes are better, so unfinished episodes count too.
    """
    _, reward_sums, episode_counts = np.array([*blocks, *reference]).T
    if not episode_counts.any():
        return 0.0
    excess = reward_sums - episode_counts * reward_sums.sum() / episode_counts.sum()
    resolution = _RESOLUTION * abs(reward_sums.mean())
    return _compute_z(excess[: len(blocks)], excess[len(blocks) :], True, resolution)


def _compute_z(
    values: Array, reference: Array, is_conservative: bool, resolution: float = 0.0
) -> float:
    mean, reference_mean = float(values.mean()), float(reference.mean())
    deviation = max(_estimate_std(reference), _estimate_std(values) if is_conservative else 0)
    standard_error = max(
        deviation * math.sqrt(1 / len(values) + 1 / len(reference)),
        resolution or _RESOLUTION * max(abs(mean), abs(reference_mean)),
    )
    return (mean - reference_mean) / standard_error if standard_error else 0.0


def _estimate_std(values: Array) -> float:
    """Return the standard deviation of a block's value, increased for any autocorrelation."""
    deviations, count = values - values.mean(), len(values)
    window = min(_AUTOCORRELATION_BLOCKS, count)
    window_sums = np.convolve(deviations, np.ones(window))
    # Bartlett's estimate. Subtracting the sample's own mean shrinks it by this factor.
    bias = 1 - window / count + (window / count) ** 2 / 3
    long_run_variance = window_sums @ window_sums / window / count / bias
    return math.sqrt(max(deviations @ deviations / (count - 1), long_run_variance))
