"""Storage layouts for frames: compressed, uncompressed, or whole stacked states."""

import math
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from edgeq.replay.compression import CHUNK_ROWS as CHUNK_ROWS
from edgeq.replay.compression import (
    compress_chunk,
    decompress_chunk,
    decompress_part,
    get_decoded_size,
    get_part_bounds,
)
from edgeq.utils.arrays import Array
from edgeq.utils.host import get_cpu_count

_STREAMS_PER_THREAD = 24  # that compresses a block; a GPU waits for it
_CHUNK_OVERHEAD = sys.getsizeof(b"") + 16 + 9  # object header, malloc overhead, list slot


class FrameStore:
    """Stores each frame once, uncompressed.

    A row is one frame of every stream. `CHUNK_ROWS` consecutive frames of one stream form an
    immutable chunk, and the chunks of all streams for the same rows form a block. New rows are
    written to the open block.

    Args:
        streams: The number of parallel environments.
        window: The number of frames in a state.
        frame_shape: The shape of one uint8 frame.
    """

    def __init__(self, streams: int, window: int, frame_shape: tuple[int, ...]) -> None:
        self.streams, self.window, self.frame_shape = streams, window, frame_shape
        self.first_block = 0
        self.chunks: list[bytes] = []
        self._chunk_bytes = 0
        self._open_block = np.zeros((streams, CHUNK_ROWS, *self._get_row_shape()), np.uint8)

    def _get_row_shape(self) -> tuple[int, ...]:
        return self.frame_shape

    def _pack(self, rows: Array) -> bytes:
        return rows.tobytes()

    def _unpack(self, chunk: bytes) -> bytes:
        return chunk

    def _get_unpacked_size(self, chunk: bytes) -> int:
        return len(chunk)

    def _unpack_from(self, chunk: bytes, offset: int) -> tuple[memoryview, int]:
        """Return rows of `chunk` that include the row `offset`, and the first one's offset."""
        return memoryview(chunk), 0

    def is_valid_block(self, chunks: list[bytes]) -> bool:
        """Return whether `chunks` has one chunk of the expected decoded size for each stream."""
        sizes = [*map(self._get_unpacked_size, chunks)]
        return sizes == [self._open_block[0].nbytes] * self.streams

    def _as_rows(self, unpacked: bytes) -> Array:
        return np.ndarray(self._open_block.shape[1:], np.uint8, unpacked)

    @property
    def nbytes(self) -> int:
        """The memory in use, in bytes, including the open block and object overhead."""
        return self._open_block.nbytes + self._chunk_bytes + len(self.chunks) * _CHUNK_OVERHEAD

    @property
    def max_block_bytes(self) -> int:
        """The size of an incompressible block, including zstd's headers."""
        return self._open_block.nbytes * 257 // 256 + self.streams * (64 + _CHUNK_OVERHEAD)

    def write(self, row: int, frames: Array, first: Array) -> None:
        """Write `frames`, (streams, *frame_shape), to `row`. `first` marks episode starts."""
        self._open_block[:, row % CHUNK_ROWS] = frames

    def pack_open_block(self) -> list[bytes]:
        """Encode the open block as one chunk per stream."""
        thread_count = min(get_cpu_count(), self.streams // _STREAMS_PER_THREAD)
        if thread_count < 2:
            return [self._pack(rows) for rows in self._open_block]
        with ThreadPoolExecutor(thread_count) as pool:
            return [*pool.map(self._pack, self._open_block)]

    def extend(self, chunks: Iterable[bytes]) -> None:
        """Append encoded `chunks`, ordered by block and then by stream."""
        for chunk in chunks:
            self.chunks.append(chunk)
            self._chunk_bytes += len(chunk)

    def reopen_last_block(self) -> None:
        """Decode the last block into the open block, to continue a partly filled snapshot."""
        for stream in reversed(range(self.streams)):
            self._chunk_bytes -= len(self.chunks[-1])
            self._open_block[stream] = self._as_rows(self._unpack(self.chunks.pop()))

    def drop_before(self, block: int) -> None:
        """Free the blocks whose index is below `block`."""
        if (count := (block - self.first_block) * self.streams) > 0:
            self._chunk_bytes -= sum(map(len, self.chunks[:count]))
            del self.chunks[:count]
            self.first_block = block

    def read_chunk(self, block: int, stream: int) -> Array:
        """Return the `CHUNK_ROWS` decoded rows of `stream` in `block`, which may be open."""
        chunk_index = (block - self.first_block) * self.streams + stream
        if chunk_index < len(self.chunks):
            return self._as_rows(self._unpack(self.chunks[chunk_index]))
        rows: Array = self._open_block[stream]
        return rows

    def _read_rows(self, chunk_index: int, offset: int) -> tuple[memoryview, int]:
        if chunk_index < len(self.chunks):
            return self._unpack_from(self.chunks[chunk_index], offset)
        return self._open_block[chunk_index - len(self.chunks)].data.cast("B"), 0

    def read_frame(self, row: int, stream: int) -> Array:
        """Return the frame of `stream` at `row`."""
        stored = self.read_chunk(row // CHUNK_ROWS, stream)[row % CHUNK_ROWS]
        # `StateStore` holds several per row.
        newest: Array = stored.reshape(-1, *self.frame_shape)[-1]
        return newest

    def read_windows(self, rows: Array, streams: Array) -> list[Array]:
        """Gather the states and next states of a batch.

        Args:
            rows: (batch, 2, window) row of each frame of the state and of the next state.
            streams: (batch,) stream of each sample.

        Returns:
            Two uint8 arrays of shape (batch, window, *frame_shape).
        """
        shape = (len(rows), self.window, *self.frame_shape)
        batches = [np.empty(shape, np.uint8) for _ in range(2)]
        # Memoryviews copy a frame in half the time that numpy takes.
        views, size = [side.data.cast("B") for side in batches], math.prod(self.frame_shape)
        blocks, offsets = np.divmod(rows, CHUNK_ROWS)
        chunk_indices = (blocks - self.first_block) * self.streams + streams[:, None, None]
        # In this order, nothing is decoded twice.
        order = (chunk_indices * CHUNK_ROWS + offsets).argsort(axis=None)
        sample, side, position = np.unravel_index(order, rows.shape)
        transfers = (
            chunk_indices.take(order),
            offsets.take(order),
            side,
            (sample * self.window + position) * size,
        )
        current_index, start, stop = -1, 0, 0
        columns = (column.tolist() for column in transfers)
        for chunk_index, offset, view_index, target in zip(*columns, strict=True):
            if chunk_index != current_index or offset >= stop:
                decoded, start = self._read_rows(chunk_index, offset)
                current_index, stop = chunk_index, start + len(decoded) // size
            source = (offset - start) * size
            views[view_index][target : target + size] = decoded[source : source + size]
        return batches


class CompressedFrameStore(FrameStore):
    """Stores each frame once, with zstd, which matches it against earlier frames of its chunk."""

    def _pack(self, rows: Array) -> bytes:
        return compress_chunk(rows)

    def _unpack(self, chunk: bytes) -> bytes:
        return decompress_chunk(chunk)

    def _get_unpacked_size(self, chunk: bytes) -> int:
        return get_decoded_size(chunk)

    def _unpack_from(self, chunk: bytes, offset: int) -> tuple[memoryview, int]:
        bounds = get_part_bounds(chunk)
        index = offset if len(bounds) > 2 else 0
        return memoryview(decompress_part(chunk[bounds[index] : bounds[index + 1]])), index


class StateStore(FrameStore):
    """Stores the whole state and next state of every transition, as Stable-Baselines3 does."""

    def _get_row_shape(self) -> tuple[int, ...]:
        return (2, self.window, *self.frame_shape)

    def write(self, row: int, frames: Array, first: Array) -> None:
        """Write the previous state, and the next state that ends in `frames`, to `row`."""
        state, next_state = self._open_block[:, row % CHUNK_ROWS].swapaxes(0, 1)
        block, offset = divmod(row - 1, CHUNK_ROWS)
        for stream in range(self.streams) if block >= self.first_block else ():
            state[stream] = self.read_chunk(block, stream)[offset, 1]
        state[first] = frames[first, None]
        next_state[:, :-1] = state[:, 1:]
        next_state[:, -1] = frames

    def read_windows(self, rows: Array, streams: Array) -> list[Array]:
        """Like `FrameStore.read_windows`. Only the last row of each window is used."""
        windows = np.empty((2, len(rows), self.window, *self.frame_shape), np.uint8)
        # A state is stored with the step taken from it, one row after its newest frame.
        stored_rows = (rows[:, :, -1] + [1, 0]).tolist()
        for sample, (pair, stream) in enumerate(zip(stored_rows, streams.tolist(), strict=True)):
            for side, row in enumerate(pair):
                block, offset = divmod(row, CHUNK_ROWS)
                windows[side, sample] = self.read_chunk(block, stream)[offset, side]
        return list(windows)


LAYOUTS: dict[str, type[FrameStore]] = {
    "compressed": CompressedFrameStore,
    "frames": FrameStore,
    "states": StateStore,
}
