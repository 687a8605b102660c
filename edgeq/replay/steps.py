"""Per-step records: the reward, action, flags and priority, without the frame."""

from typing import Any

import numpy as np

from edgeq.utils.arrays import Array

# `action` led to this step's frame, and `reward` came with it.
STEP = np.dtype([("reward", "<f4"), ("action", "u1"), ("flags", "u1"), ("priority", "u1")])
MAX_PRIORITY = 255
MAX_ACTIONS = 256
NO_ACTION = -1  # the previous action of an episode's first frame
DEMONSTRATION_ID, EXPERIENCE_ID = -1, -2  # in `Batch.ids`, for samples from a file
FIRST = 1  # the frame starts an episode, so no transition leads to it
TERMINAL = 2  # no value is bootstrapped from the frame


def compute_priorities(errors: Any) -> Any:
    """Map TD `errors` to priorities up to `MAX_PRIORITY`, for numpy and torch alike."""
    # Schaul et al.'s constants for proportional prioritized replay.
    return MAX_PRIORITY * (abs(errors) + 0.01).clip(max=1) ** 0.6


def count_transitions(steps: Array) -> int:
    """Return how many of the `STEP` records `steps` do not start an episode."""
    return int(steps.size - np.count_nonzero(steps["flags"] & FIRST))


class StepQueue:
    """A queue of `STEP` records with one column per stream, indexed by absolute row number.

    It holds the rows from `start` up to `stop`. A byte limit does not fix the number of rows, so it
    is a growing array instead of a ring buffer.
    """

    def __init__(self, streams: int, start: int = 0) -> None:
        self._rows = np.zeros((0, streams), STEP)
        self._base = start  # the row number of `_rows[0]`
        self.start = self.stop = start

    @property
    def nbytes(self) -> int:
        """The allocated size in bytes, including spare rows."""
        return self._rows.nbytes

    @property
    def growth_bytes(self) -> int:
        """The most that appending one row can add to `nbytes`."""
        return self._get_spare_row_count() * self._rows.shape[1] * STEP.itemsize

    def _get_spare_row_count(self) -> int:
        return 16 + (self.stop - self.start) // 32

    def append(self, rows: Array) -> None:
        """Append `rows`, of shape (count, streams)."""
        if self.stop + len(rows) - self._base > len(self._rows):
            self._reallocate(len(rows))
        self._rows[self.stop - self._base :][: len(rows)] = rows
        self.stop += len(rows)

    def drop_before(self, row: int) -> None:
        """Drop the rows below `row`, and shrink the array if it is mostly unused."""
        self.start = row
        if len(self._rows) > 2 * (self.stop - self.start) + 64:
            self._reallocate(0)

    def _reallocate(self, new_row_count: int) -> None:
        streams = self._rows.shape[1]
        row_count, dropped_count = self.stop - self.start, self.start - self._base
        # Moving flat bytes and resizing in place avoid a second copy of the queue.
        flat, row_bytes = self._rows.reshape(-1).view(np.uint8), streams * STEP.itemsize
        flat[: row_count * row_bytes] = flat[dropped_count * row_bytes :][: row_count * row_bytes]
        self._base = self.start
        capacity = row_count + max(new_row_count, self._get_spare_row_count())
        self._rows.resize((capacity, streams), refcheck=False)

    def take(self, rows: Array, streams: Array) -> Array:
        """Return the records at the broadcast index arrays `rows` and `streams`."""
        steps: Array = self._rows[rows - self._base, streams]
        return steps

    def set_priorities(self, rows: Array, streams: Array, priorities: Array) -> None:
        """Set `priorities`, from 0 to `MAX_PRIORITY`, at the index arrays `rows` and `streams`."""
        self._rows["priority"][rows - self._base, streams] = priorities

    def copy_rows(self, start: int, stop: int) -> Array:
        """Return a copy of the rows from `start` up to `stop`, of shape (count, streams)."""
        return self._rows[start - self._base : stop - self._base].copy()
