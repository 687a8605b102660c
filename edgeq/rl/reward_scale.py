"""The parameters of the loss that are estimated from a task's first nonzero rewards."""

import math

import numpy as np

from edgeq.utils.arrays import Array

_MAX_ACTION_GAP = 0.95  # wider gaps are too slow to reverse


def compute_reward_scale(rewards: Array) -> float:
    """Return the root mean square of the nonzero `rewards`, of which there must be one."""
    return math.sqrt(np.square(rewards[rewards != 0], dtype=float).mean())


def widen_action_gap(action_gap: float, rewards: Array) -> float:
    """Return `action_gap`, raised if rare, large penalties dominate `rewards`. 0 stays 0.

    Their noise reaches every action value, and would hide the differences that typical rewards
    make. Advantage learning multiplies those differences by 1 / (1 - gap), at a cost in speed.
    Rare gains do not count: a good policy makes them common, as it does a race track's tiles.
    """
    magnitudes = np.sort(np.abs(rewards[rewards != 0]))
    typical = float(magnitudes[len(magnitudes) // 2])
    variance_ratio = (compute_reward_scale(rewards.clip(max=typical)) / typical) ** 2
    widened = min(_MAX_ACTION_GAP, 1 - (1 - action_gap) / variance_ratio)
    return action_gap and max(action_gap, widened)
