"""A check of a candidate on the newest transitions, before it may act."""

import numpy as np

from edgeq.online.selector import Candidate
from edgeq.replay import Batch, ReplayBuffer
from edgeq.rl.acting import State
from edgeq.utils.arrays import Array

_NEWEST_ROWS = 1_000  # the incumbent took these steps, under the current conditions
_BATCH_SIZE, _BATCH_COUNT = 4, 32  # small batches barely add to the peak memory
_MAX_ERROR_RATIO, _ERROR_TOLERANCE = 2.0, 0.05  # the tolerance is in units of the reward scale


def screen_candidate(
    candidate: Candidate,
    incumbent: Candidate,
    replay: ReplayBuffer,
    action_mask: Array,
    reward_scale: float,
) -> bool:
    """Return whether the values of `candidate` fit the rewards about as well as the incumbent's.

    It compares the TD errors of the state values, which no action gap distorts. They are large if
    the learner has diverged or forgotten, or if quantization has failed.

    Args:
        candidate: The policy to screen.
        incumbent: The policy that it would replace.
        replay: It must hold a transition.
        action_mask: (actions,), -inf for a forbidden action.
        reward_scale: The unit of both policies' values.
    """
    rng, errors = np.random.default_rng(0), []
    for _ in range(_BATCH_COUNT):
        batch = replay.sample_newest(_BATCH_SIZE, rng, _NEWEST_ROWS)
        batch = batch._replace(returns=batch.returns / reward_scale)
        errors.append(
            [_compute_errors(each, batch, action_mask) for each in (candidate, incumbent)]
        )
    candidate_rms, incumbent_rms = np.sqrt(np.square(errors, dtype=float).mean(axis=(0, 2)))
    return bool(candidate_rms <= _MAX_ERROR_RATIO * incumbent_rms + _ERROR_TOLERANCE)  # not NaN


def _compute_errors(policy: Candidate, batch: Batch, action_mask: Array) -> Array:
    values, next_values = (
        _compute_values(policy, State.of(batch, is_next=is_next), action_mask)
        for is_next in (False, True)
    )
    errors: Array = batch.returns + batch.discounts * next_values - values
    return errors


def _compute_values(policy: Candidate, states: State, action_mask: Array) -> Array:
    """One state at a time: a larger batch would permanently grow the memory of the session."""
    rows = map(State, *(array[:, None] for array in states))
    return np.array([(policy.q_function(state) + action_mask).max() for state in rows])
