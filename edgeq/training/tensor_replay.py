"""Replay that a GPU samples from without the host."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgeq.replay import Batch, ReplayBuffer
from edgeq.replay.batches import Blocks
from edgeq.replay.layouts import CHUNK_ROWS
from edgeq.replay.returns import sum_rewards
from edgeq.replay.steps import FIRST, NO_ACTION, compute_priorities
from edgeq.utils.arrays import Array

_RECORD_FIELDS = ("reward", "action", "flags", "priority")


def count_ring_rows(capacity: int, streams: int, window: int) -> int:
    """Return the rows for `capacity` transitions. An eighth more holds episodes' first frames."""
    return math.ceil(capacity * 9 / 8 / streams) + window + CHUNK_ROWS


class TensorReplay(ReplayBuffer):
    """A `ReplayBuffer` that also keeps its steps, uncompressed, in a ring of tensors.

    The base class still decides what is evicted, and is what checkpoints and `nbytes` describe.
    The methods on tensors have static shapes and never synchronize, as a CUDA graph requires.

    Args:
        capacity: As for `ReplayBuffer`, like `options`.
        device: Where the tensors are.
    """

    def __init__(self, capacity: int, *, device: torch.device, **options: Any) -> None:
        super().__init__(capacity, **options)
        self._ring_rows = count_ring_rows(capacity, self.streams, self.window)
        shape = self._ring_rows, self.streams
        self._ring = torch.zeros(
            *shape, *self._frames.frame_shape, dtype=torch.uint8, device=device
        )
        self._records = torch.zeros(*shape, len(_RECORD_FIELDS), device=device)
        self._priorities = self._records.flatten(0, 1)[:, -1]
        self._bounds = torch.zeros(2, dtype=torch.long, device=device)  # first row, and `rows`
        self._window_offsets = torch.arange(1 - self.window, 1, device=device)
        self._return_offsets = torch.arange(self.n_step, device=device)
        self.has_reward = False

    def add(self, frame: Array, *arguments: Any, **keywords: Any) -> None:
        """Store one step of every stream, as `ReplayBuffer.add` does."""
        super().add(frame, *arguments, **keywords)
        self._upload(self.rows - 1, np.ascontiguousarray(frame))

    def restore(self, snapshots: Iterable[Blocks], oldest_row: int) -> None:
        """Fill an empty buffer, as `ReplayBuffer.restore` does."""
        super().restore(snapshots, oldest_row)
        for block in range(self.first_block, math.ceil(self.rows / CHUNK_ROWS)):
            chunks = [self._frames.read_chunk(block, stream) for stream in range(self.streams)]
            rows = range(block * CHUNK_ROWS, self.rows)
            for row, stored in zip(rows, np.stack(chunks, axis=1), strict=False):
                # The layout `states` holds several frames in a row.
                self._upload(row, stored.reshape(self.streams, -1, *self._ring.shape[2:])[:, -1])

    def _upload(self, row: int, frames: Array) -> None:
        steps = self._steps.copy_rows(row, row + 1)[0]
        records = np.stack([steps[name] for name in _RECORD_FIELDS], axis=1, dtype=np.float32)
        self.has_reward |= bool(steps["reward"][steps["flags"] & FIRST == 0].any())
        self._ring[row % self._ring_rows] = torch.from_numpy(frames)
        self._records[row % self._ring_rows] = torch.from_numpy(records)
        self._bounds.copy_(torch.tensor([self._first_row, self.rows]))

    @property
    def _first_row(self) -> int:
        return max(self.oldest_row, self.rows - self._ring_rows + self.window)

    def get_sealed_blocks(self, since: int = 0) -> Blocks:
        """Copy the priorities to the base class, and return its blocks."""
        rows = np.arange(self._first_row, self.rows)[:, None]
        priorities = self._priorities.view(-1, self.streams).cpu().numpy()
        streams = np.arange(self.streams)
        self._steps.set_priorities(rows, streams, priorities[rows % self._ring_rows, streams])
        return super().get_sealed_blocks(since)

    def sample_tensors(self, uniform: Tensor) -> Batch:
        """Return a `Batch` of tensors, with a transition for each float64 from 0 up to 1."""
        first_row, row_count = self._bounds
        slots = torch.arange(self._ring_rows, device=uniform.device)
        slot_rows = row_count - 1 - (row_count - 1 - slots) % self._ring_rows
        priorities = self._priorities.view(-1, self.streams) * (slot_rows >= first_row)[:, None]
        cumulative = priorities.flatten().cumsum(0, dtype=torch.long)
        indices = torch.searchsorted(cumulative, (uniform * cumulative[-1]).long(), right=True)
        return self._gather_tensors(slot_rows[indices // self.streams], indices % self.streams)

    def _gather_tensors(self, rows: Tensor, streams: Tensor) -> Batch:
        future_rows = rows[:, None] + self._return_offsets
        rewards, actions, flags, priorities = self._read_records(future_rows, streams)
        is_stored = future_rows < self._bounds[1]
        returns, discounts, lengths = sum_rewards(
            rewards, flags.long(), is_stored, self._return_offsets, self.discount
        )
        windows, previous_actions = self.read_states(rows - 1, streams)
        next_windows, next_previous_actions = self.read_states(rows - 1 + lengths, streams)
        weights = priorities[:, 0] ** -self._priority_correction
        fields: Any = (windows, actions[:, 0].long(), returns, discounts, next_windows)
        fields += (weights / weights.mean(), rows * self.streams + streams)
        return Batch._make((*fields, previous_actions, next_previous_actions))

    def read_states(self, rows: Tensor, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Return the windows that end at the (batch,) `rows`, and their previous actions."""
        window_rows = (rows[:, None] + self._window_offsets).clamp(min=0)
        is_first = self._read_records(window_rows, streams)[2].long() & FIRST
        window_rows = window_rows.maximum((window_rows * is_first).amax(dim=1, keepdim=True))
        _, actions, flags, _ = self._read_records(window_rows, streams)
        previous_actions = torch.where(flags.long() & FIRST > 0, NO_ACTION, actions.long())
        return self._ring[window_rows % self._ring_rows, streams[:, None]], previous_actions

    def read_newest_states(self) -> tuple[Tensor, Tensor]:
        """Return `read_states` for the last `add` of every stream."""
        streams = torch.arange(self.streams, device=self._bounds.device)
        return self.read_states((self._bounds[1] - 1).expand(self.streams), streams)

    def _read_records(self, rows: Tensor, streams: Tensor) -> tuple[Tensor, ...]:
        return self._records[rows % self._ring_rows, streams[:, None]].unbind(2)

    def prioritize_tensors(self, ids: Tensor, errors: Tensor) -> None:
        """Like `prioritize`, for a batch with no `add` since it was sampled."""
        priorities = compute_priorities(errors.nan_to_num(1)).floor()
        indices = ids % len(self._priorities)
        # Unlike an assignment, this is deterministic for a transition that was drawn twice.
        self._priorities.scatter_reduce_(0, indices, priorities, "amax", include_self=False)
