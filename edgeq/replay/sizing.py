"""Estimation of a buffer's memory use before it is filled."""

from collections.abc import Iterable
from typing import NamedTuple

from edgeq.replay.buffer import ReplayBuffer
from edgeq.utils.arrays import Array


class Footprint(NamedTuple):
    """A linear model of a buffer's memory use."""

    fixed_bytes: int
    bytes_per_transition: float

    def get_required_bytes(self, transitions: int) -> int:
        """Return the bytes needed to store `transitions` transitions."""
        return self.fixed_bytes + round(self.bytes_per_transition * transitions)

    def get_max_transitions(self, size: int) -> int:
        """Return how many transitions fit in `size` bytes."""
        return max(0, int((size - self.fixed_bytes) / self.bytes_per_transition))


def measure_footprint(
    frames: Iterable[Array], storage: str, window: int, streams: int, shape: tuple[int, ...]
) -> Footprint:
    """Store the consecutive `frames`, each of `shape`, and extrapolate their memory use.

    `storage`, `window` and `streams` describe the `ReplayBuffer` to estimate for.
    """
    sample = ReplayBuffer(2**62, storage=storage, window=window, frame_shape=shape)
    empty_bytes = sample.nbytes
    for frame in frames:
        sample.add(frame)
    sealed_row_count = max(1, len(sample.get_sealed_blocks().steps))
    return Footprint(sample.min_bytes * streams, (sample.nbytes - empty_bytes) / sealed_row_count)
