"""N-step returns."""

from typing import Any, NamedTuple

import numpy as np

from edgeq.replay.steps import FIRST, TERMINAL, StepQueue
from edgeq.utils.arrays import Array


class Returns(NamedTuple):
    """The n-step returns of a batch. Each field has shape (batch,)."""

    steps: Array  # the first `STEP` record of each return
    sums: Array
    discounts: Array  # 0 after a terminal step
    lengths: Array  # the number of rewards in each sum


def compute_n_step_returns(
    queue: StepQueue, rows: Array, streams: Array, max_lengths: Array, discount: float
) -> Returns:
    """Compute returns, truncated at a terminal step, an episode start or the end of `queue`.

    Args:
        queue: The stored steps.
        rows: (batch,) row of each return's first reward.
        streams: (batch,) stream of each return.
        max_lengths: The maximum number of rewards, as a scalar or (batch,) array.
        discount: The discount factor per step.
    """
    offsets = np.arange(max_lengths.max())
    future_rows = rows[:, None] + offsets
    steps = queue.take(np.minimum(future_rows, queue.stop - 1), streams[:, None])
    is_stored = future_rows < np.minimum(rows + max_lengths, queue.stop)[:, None]
    sums = sum_rewards(steps["reward"], steps["flags"], is_stored, offsets, discount)
    return Returns(steps[:, 0], *sums)


def sum_rewards(
    rewards: Any, flags: Any, is_stored: Any, offsets: Any, discount: float
) -> tuple[Any, Any, Any]:
    """Return the `sums`, `discounts` and `lengths` of `Returns`, for numpy and torch alike.

    Args:
        rewards: (batch, n) rewards of consecutive steps.
        flags: (batch, n) flags of those steps.
        is_stored: (batch, n) bool, false for a step that may not be used.
        offsets: The integers from 0 up to n.
        discount: The discount factor per step.
    """
    terminal = flags & TERMINAL > 0
    is_past_end = ~is_stored | (flags & FIRST > 0)
    is_past_end[:, 1:] |= terminal[:, :-1]
    is_included = is_past_end.cumsum(1) == 0
    lengths = is_included.sum(1)
    sums = (rewards * is_included * discount**offsets).sum(1)
    return sums, discount**lengths * ~(terminal & is_included).any(1), lengths
