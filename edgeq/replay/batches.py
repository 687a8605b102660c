"""What a replay buffer hands out: sampled transitions, and blocks in their stored form."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from edgeq.replay.steps import DEMONSTRATION_ID
from edgeq.utils.arrays import Array


class Batch(NamedTuple):
    """A sampled batch of n-step transitions.

    The TD target for `Q(windows, actions)` is `returns + discounts * V(next_windows)`.

    Attributes:
        windows: (batch, window, *frame_shape) uint8 states, oldest frame first.
        actions: (batch,) int64 action indices.
        returns: (batch,) float32 discounted sums of up to `n_step` rewards.
        discounts: (batch,) float32 discounts of the bootstrap value; 0 after a terminal step.
        next_windows: (batch, window, *frame_shape) uint8 states, up to `n_step` steps later.
        importance: (batch,) float32 loss weights with mean 1, which correct for priorities.
        ids: (batch,) int64 transition ids, for `ReplayBuffer.prioritize`.
        previous_actions: (batch, window) int64 action that led to each frame of `windows`, or -1
            for the first frame of an episode.
        next_previous_actions: The same for `next_windows`.
    """

    windows: Array
    actions: Array
    returns: Array
    discounts: Array
    next_windows: Array
    importance: Array
    ids: Array
    previous_actions: Array
    next_previous_actions: Array

    @property
    def demonstrated(self) -> Array:
        """(batch,) float32: 1 for a sample from demonstrations, else 0."""
        return (self.ids == DEMONSTRATION_ID).astype(np.float32)


class Blocks(NamedTuple):
    """Consecutive blocks of a buffer in their stored form. The last may be partly filled.

    Attributes:
        first_block: The index of the first block. A block is `CHUNK_ROWS` rows of every stream.
        steps: (rows, streams) `STEP` records.
        chunks: The encoded frames, one chunk per stream for each block.
    """

    first_block: int
    steps: Array
    chunks: Iterable[bytes]
