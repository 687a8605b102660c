"""The replay buffer: insertion, eviction, n-step sampling and snapshots."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from edgeq.replay.batches import Batch, Blocks
from edgeq.replay.layouts import CHUNK_ROWS, LAYOUTS, StateStore
from edgeq.replay.returns import compute_n_step_returns
from edgeq.replay.steps import (
    FIRST,
    MAX_ACTIONS,
    MAX_PRIORITY,
    NO_ACTION,
    STEP,
    TERMINAL,
    StepQueue,
    compute_priorities,
    count_transitions,
)
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import check_integrity
from edgeq.utils.errors import EdgeqError, require, require_choice
from edgeq.utils.units import format_size

PARTIAL_CORRECTION = 0.4  # Schaul et al.'s initial value


class ReplayBuffer:
    """An n-step replay buffer over one or more streams of uint8 frames.

    It keeps the newest `capacity` transitions that fit in `max_bytes`. A window that extends before
    the start of its episode repeats the first frame. An n-step return is truncated at the end of an
    episode or of the buffer, and bootstraps from there unless the step was terminal. Threads may
    sample concurrently, but not during `add` or `prioritize`.

    Args:
        capacity: The maximum number of transitions, or None for no limit.
        max_bytes: The maximum of `nbytes`, or None for no limit. One of the two limits is required.
        window: The number of consecutive frames in a state.
        n_step: The maximum number of rewards in a return.
        discount: The discount factor per step, from 0 to 1.
        storage: "compressed" stores each frame once, losslessly compressed; "frames" stores each
            frame once, uncompressed; "states" stores both windows of every transition.
        streams: The number of parallel environments that `add` receives frames from.
        frame_shape: The shape of one frame.
        priority_correction: The exponent of the importance weights. At 1 they remove the bias of
            prioritized sampling.

    Attributes:
        hit_byte_limit: Whether `max_bytes` has caused an eviction.
        newest_fraction: The fraction of each batch, rounded down, that `sample` fills with the
            newest transitions whose n-step returns are complete. It is 0 unless you set it.

    Raises:
        EdgeqError: An argument is out of range, `capacity` is below `streams`, or `max_bytes` is
            below `min_bytes`.
    """

    def __init__(
        self,
        capacity: int | None = None,
        *,
        max_bytes: int | None = None,
        window: int = 4,
        n_step: int = 1,
        discount: float = 0.99,
        storage: str = "compressed",
        streams: int = 1,
        frame_shape: tuple[int, ...] = (84, 84),
        priority_correction: float = PARTIAL_CORRECTION,
    ) -> None:
        require_choice("storage", storage, LAYOUTS)
        require(min(window, n_step, streams) >= 1, "window, n_step and streams must be 1 or more")
        require(0 <= discount <= 1, f"discount must be from 0 to 1, not {discount}")
        require((capacity, max_bytes) != (None, None), "give the buffer a capacity or max_bytes")
        require(
            capacity is None or capacity >= streams,
            f"a buffer of {capacity} is too small; it needs {streams} or more",
        )
        self.capacity, self.max_bytes = capacity, max_bytes
        self.window, self.n_step, self.discount, self.streams = window, n_step, discount, streams
        self._frames = LAYOUTS[storage](streams, window, tuple(frame_shape))
        self._steps = StepQueue(streams)
        self._transition_count, self._priority_correction = 0, priority_correction
        self.hit_byte_limit, self.newest_fraction = False, 0.0
        self.oldest_row = 0  # earlier rows are kept only while a window includes their frames
        if max_bytes is not None and max_bytes < self.min_bytes:
            raise EdgeqError(
                f"{format_size(max_bytes)} is too little for this buffer; "
                f"allow it {self.min_bytes:,} bytes or more"
            )

    def __len__(self) -> int:
        """Return the number of stored transitions. An episode's first frame adds none."""
        return self._transition_count

    @property
    def nbytes(self) -> int:
        """The memory in use, in bytes: frames, steps, unfinished chunks and object overhead."""
        return self._frames.nbytes + self._steps.nbytes

    @property
    def min_bytes(self) -> int:
        """The smallest valid `max_bytes`, which holds a few incompressible transitions."""
        blocks = 3 + -(-self.window // CHUNK_ROWS)  # open, incoming, stored, and a window's span
        step_rows = (2 * blocks + 6) * CHUNK_ROWS
        return blocks * self._frames.max_block_bytes + step_rows * self.streams * STEP.itemsize

    @property
    def rows(self) -> int:
        """The number of calls to `add`, including evicted rows."""
        return self._steps.stop

    @property
    def first_block(self) -> int:
        """The index of the oldest stored block."""
        return self._frames.first_block

    def add(
        self,
        frame: Array,
        action: ArrayLike = 0,
        reward: ArrayLike = 0.0,
        *,
        terminal: ArrayLike = False,
        first: ArrayLike = False,
    ) -> None:
        """Store one step of every stream, and evict the oldest transitions if a limit is reached.

        With several streams, `frame` has a leading axis of length `streams`, and each other
        argument is a scalar or has shape (streams,).

        Args:
            frame: The uint8 observation after the step, of shape `frame_shape`.
            action: The index, from 0 to 255, of the action that led to `frame`.
            reward: The finite reward that came with `frame`.
            terminal: Whether `frame` is terminal, so that no value is bootstrapped from it. Leave
                it False at a time limit.
            first: Whether `frame` starts an episode, in which case no transition leads to it. A
                buffer's first frame always does.

        Raises:
            EdgeqError: `frame` has another shape or dtype, or `action` or `reward` is out of range.
        """
        shape = (self.streams, *self._frames.frame_shape)
        frames = np.asarray(frame)
        frames = frames[None] if frames.shape == shape[1:] else frames
        if frames.shape != shape or frames.dtype != np.uint8:
            raise EdgeqError(
                f"this buffer takes uint8 frames of shape {shape[self.streams == 1 :]}, "
                f"not {frames.dtype} of shape {np.shape(frame)}"
            )
        row = np.empty(self.streams, STEP)
        row["reward"], row["action"] = reward, np.asarray(action).astype(np.uint8)
        if (row["action"] != action).any() or not np.isfinite(row["reward"]).all():
            raise EdgeqError(
                f"actions must be whole numbers from 0 to {MAX_ACTIONS - 1} and rewards finite, "
                f"not {np.asarray(action)} and {np.asarray(reward)}"
            )
        is_first = np.zeros(self.streams, bool)
        is_first[:] = True if self.rows == 0 else first
        row["flags"] = np.where(is_first, FIRST, np.asarray(terminal, bool) * TERMINAL)
        row["priority"] = ~is_first * MAX_PRIORITY

        self._frames.write(self.rows, frames, is_first)
        self._steps.append(row[None])
        if self.rows > self.oldest_row:  # false just after a restore without earlier frames
            self._transition_count += self.streams - int(np.count_nonzero(is_first))
        if self.rows % CHUNK_ROWS == 0:
            self._frames.extend(self._frames.pack_open_block())
        self.evict()

    def evict(self) -> None:
        """Apply a lowered `capacity` or `max_bytes` now, instead of at the next `add`."""
        while self.capacity is not None and self._transition_count > self.capacity:
            self._evict_until(self.oldest_row + max(1, (len(self) - self.capacity) // self.streams))
        if self.max_bytes is not None:
            # Reserve space for the next block in advance, so the limit is never exceeded.
            limit = self.max_bytes - self._frames.max_block_bytes - self._steps.growth_bytes
            while self.nbytes > limit:
                next_block = (self.first_block + 1) * CHUNK_ROWS + self.window
                if next_block >= self.rows:
                    break
                self._evict_until(next_block)
                self.hit_byte_limit = True

    def _evict_until(self, row: int) -> None:
        self._transition_count -= count_transitions(self._steps.copy_rows(self.oldest_row, row))
        self.oldest_row = row
        self._frames.drop_before((row - self.window) // CHUNK_ROWS)
        self._steps.drop_before(self.first_block * CHUNK_ROWS)

    def sample(
        self, batch_size: int, rng: np.random.Generator, *, sequences: bool = False
    ) -> Batch:
        """Draw transitions independently, with replacement. Uniform until `prioritize` is called.

        Args:
            batch_size: The number of windows.
            rng: The source of randomness.
            sequences: Whether every frame of a window is a sample, for a recurrent network. The
                fields with one value for each sample then have `batch_size * window` entries,
                and padding has importance 0.

        Returns:
            A `Batch` of new arrays.

        Raises:
            EdgeqError: The buffer is empty.
        """
        require(self._transition_count, "the buffer holds no transition yet; add 2 or more frames")
        # Rejection sampling is exact, and needs 1 byte per transition where a sum tree needs 16.
        ids = self._find_newest_ids(int(batch_size * self.newest_fraction))
        while len(ids) < batch_size:
            candidates = rng.integers(
                self.oldest_row * self.streams, self.rows * self.streams, 8 * batch_size
            )
            priorities = self._steps.take(*np.divmod(candidates, self.streams))["priority"]
            is_accepted = rng.integers(MAX_PRIORITY, size=len(candidates)) < priorities
            ids = np.append(ids, candidates[is_accepted])
        return self._gather(ids[:batch_size], sequences)

    def sample_newest(self, batch_size: int, rng: np.random.Generator, row_count: int) -> Batch:
        """Draw uniformly, with replacement, from the transitions of the latest steps.

        Args:
            batch_size: The number of windows.
            rng: The source of randomness.
            row_count: The number of latest calls to `add` to draw from.

        Returns:
            A `Batch` of new arrays, as from `sample` if those steps hold no transition.
        """
        if len(ids := self._list_ids(self.rows - row_count, self.rows)) == 0:
            return self.sample(batch_size, rng)
        batch = self._gather(rng.choice(ids, batch_size), False)
        return batch._replace(importance=np.ones_like(batch.importance))

    def _find_newest_ids(self, count: int) -> Array:
        if count == 0:
            return np.empty(0, np.int64)
        stop = self.rows - self.n_step + 1
        return self._list_ids(stop - count, stop)[-count:]

    def _list_ids(self, start: int, stop: int) -> Array:
        """Return the ids of the stored transitions in the rows from `start` up to `stop`."""
        start = max(start, self.oldest_row)
        flags = self._steps.copy_rows(start, max(start, stop))["flags"]
        return start * self.streams + np.flatnonzero(flags & FIRST == 0)

    def reconfigure(
        self, *, window: int, n_step: int, discount: float, priority_correction: float
    ) -> None:
        """Sample the stored frames for another model, unless the storage is "states".

        A longer window evicts the few oldest transitions, whose earlier frames are gone.

        Args:
            window: As for the constructor.
            n_step: As for the constructor.
            discount: As for the constructor.
            priority_correction: As for the constructor.
        """
        require(not isinstance(self._frames, StateStore), "stored states cannot be reconfigured")
        self.window = self._frames.window = window
        self.n_step, self.discount = n_step, discount
        self._priority_correction = priority_correction
        first_row = self._steps.start + window if self._steps.start else 0
        if first_row > self.oldest_row:
            evicted = self._steps.copy_rows(self.oldest_row, min(first_row, self.rows))
            self._transition_count -= count_transitions(evicted)
            self.oldest_row = first_row

    def prioritize(self, ids: Array, errors: Array) -> None:
        """Set the sampling priorities of transitions from their TD errors.

        A priority is `min(abs(error) + 0.01, 1) ** 0.6`, stored in 8 bits. New transitions have
        priority 1.

        Args:
            ids: (batch,) `Batch.ids`. Transitions that have since been evicted are ignored.
            errors: (batch,) TD errors.
        """
        is_stored = ids >= self.oldest_row * self.streams
        priorities = compute_priorities(np.nan_to_num(errors[is_stored], nan=1))
        rows, streams = np.divmod(ids[is_stored], self.streams)
        self._steps.set_priorities(rows, streams, priorities)

    def _gather(self, ids: Array, sequences: bool) -> Batch:
        rows, streams = np.divmod(ids, self.streams)
        offsets = np.arange(1 - self.window, 1)
        state_rows = np.maximum(rows[:, None] - 1 + offsets, self._steps.start)
        is_first = self._steps.take(state_rows, streams[:, None])["flags"] & FIRST > 0
        episode_start = (state_rows * is_first).max(axis=1)
        returns = compute_n_step_returns(
            self._steps, rows, streams, np.array(self.n_step), self.discount
        )
        newest = np.stack([rows - 1, rows - 1 + returns.lengths], axis=1)
        window_rows = np.maximum(newest[:, :, None] + offsets, episode_start[:, None, None])
        windows, next_windows = self._frames.read_windows(window_rows, streams)
        steps = self._steps.take(window_rows.swapaxes(0, 1), streams[:, None])
        histories = np.where(steps["flags"] & FIRST, np.int64(NO_ACTION), steps["action"])
        weights = returns.steps["priority"].astype(np.float32) ** -self._priority_correction
        if sequences:
            sequence_rows = rows[:, None] + offsets
            first_rows = np.maximum(episode_start + 1, self.oldest_row)
            valid_rows = np.maximum(sequence_rows, first_rows[:, None])
            weights = (weights[:, None] * (valid_rows == sequence_rows)).ravel()
            # Every step uses the horizon of the last one, so they can share `next_windows`.
            streams, max_lengths = streams.repeat(self.window), returns.lengths.repeat(self.window)
            returns = compute_n_step_returns(
                self._steps, valid_rows.ravel(), streams, max_lengths, self.discount
            )
            ids = valid_rows.ravel() * self.streams + streams
        return Batch(
            windows,
            returns.steps["action"].astype(np.int64),
            returns.sums.astype(np.float32),
            returns.discounts.astype(np.float32),
            next_windows,
            weights / weights.mean(),
            ids,
            *np.ascontiguousarray(histories),
        )

    def get_rewards(self) -> Array:
        """Return the reward of each stored transition, as a flat float32 array."""
        steps = self._steps.copy_rows(self.oldest_row, self.rows)
        rewards: Array = steps["reward"][steps["flags"] & FIRST == 0]
        return rewards

    def iterate_newest(self, rows: int) -> Iterator[tuple[Array, Array]]:
        """Yield the last `rows` frames of stream 0, oldest first, each with its `STEP` record."""
        for row in range(max(self.oldest_row, self.rows - rows), self.rows):
            yield self._frames.read_frame(row, 0), self._steps.copy_rows(row, row + 1)[0, 0]

    def get_sealed_blocks(self, since: int = 0) -> Blocks:
        """Return the complete blocks from index `since` on. Their chunks are shared, not copied."""
        since = max(since, self.first_block)
        steps = self._steps.copy_rows(since * CHUNK_ROWS, self.rows - self.rows % CHUNK_ROWS)
        return Blocks(
            since, steps, self._frames.chunks[(since - self.first_block) * self.streams :]
        )

    def get_open_block(self) -> Blocks:
        """Return the partly filled block that `add` is writing to, encoded as a snapshot."""
        block = self.rows // CHUNK_ROWS
        steps = self._steps.copy_rows(block * CHUNK_ROWS, self.rows)
        return Blocks(block, steps, self._frames.pack_open_block())

    def restore(self, snapshots: Iterable[Blocks], oldest_row: int) -> None:
        """Fill an empty buffer from snapshots, one block at a time, within its limits.

        Args:
            snapshots: Consecutive results of `get_sealed_blocks` and `get_open_block`.
            oldest_row: The saved buffer's `oldest_row`. Earlier transitions are dropped.

        Raises:
            EdgeqError: The buffer is not empty.
            ValueError: The snapshots are inconsistent, or have another layout.
        """
        require(self.rows == 0, "only an empty buffer can be restored")
        for first_block, steps, chunks in snapshots:
            chunks = iter(chunks)
            for offset in range(0, len(steps), CHUNK_ROWS):
                start = first_block * CHUNK_ROWS + offset
                block_chunks = list(itertools.islice(chunks, self.streams))
                if start + CHUNK_ROWS + self.window > oldest_row:
                    self._restore_block(
                        start, steps[offset:][:CHUNK_ROWS], block_chunks, oldest_row
                    )

    def extend(self, blocks: Blocks) -> None:
        """Append complete `blocks` from a buffer with the same layout, without decoding them.

        `rows` must be a multiple of `CHUNK_ROWS`. Raises `ValueError` if the blocks are
        inconsistent.
        """
        assert self.rows % CHUNK_ROWS == len(blocks.steps) % CHUNK_ROWS == 0
        chunks = iter(blocks.chunks)
        for offset in range(0, len(blocks.steps), CHUNK_ROWS):
            steps = blocks.steps[offset:][:CHUNK_ROWS]
            self._restore_block(self.rows, steps, [*itertools.islice(chunks, self.streams)], 0)

    def _restore_block(
        self, start: int, steps: Array, chunks: list[bytes], oldest_row: int
    ) -> None:
        check_integrity(self._frames.is_valid_block(chunks), "frames are missing or the wrong size")
        check_integrity(
            steps.dtype == STEP and steps.shape[1:] == (self.streams,), "steps have another type"
        )
        check_integrity(
            (steps["priority"] | steps["flags"] & FIRST).all(), "a step can never be sampled"
        )
        check_integrity(self.rows in (0, start), "steps are missing")
        if self.rows == 0:
            self._steps = StepQueue(self.streams, start)
            self._frames.first_block = start // CHUNK_ROWS
            self.oldest_row = max(oldest_row, start + self.window if start else 0)
        self._steps.append(steps)
        self._transition_count += count_transitions(steps[max(0, self.oldest_row - start) :])
        self._frames.extend(chunks)
        if len(steps) < CHUNK_ROWS:
            self._frames.reopen_last_block()
        self.evict()
