"""A compressed recording of one environment's steps, read back one step at a time."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import zstandard

from edgeq.envs.base import Step, Task
from edgeq.replay.sizing import Footprint, measure_footprint
from edgeq.specs import ObservationSpec
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import check_integrity

BUNDLED_STEPS = 2_000  # at most

# A short window keeps the reader small, so that replaying hardly shows in a memory profile.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(6, window_log=17)


def _get_record_dtype(frame_shape: tuple[int, ...]) -> np.dtype[np.void]:
    flags = [(name, "?") for name in ("first", "terminal", "last")]
    return np.dtype([("actions", "u1"), ("frames", "u1", frame_shape), ("rewards", "<f4"), *flags])


def record_steps(play: Iterable[tuple[Array, Step]], max_bytes: int | None = None) -> bytes:
    """Compress the first environment's steps until `play` ends or `max_bytes` is reached."""
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compressobj()
    recording = io.BytesIO()
    for actions, step in play:
        record = np.array(
            (actions[0], *(field[0] for field in step)), _get_record_dtype(step.frames.shape[1:])
        )
        recording.write(compressor.compress(record.tobytes()))
        if max_bytes is not None and recording.tell() >= max_bytes:
            break
    return recording.getvalue() + compressor.flush()


def read_steps(recording: BinaryIO, frame_shape: tuple[int, int]) -> Iterator[tuple[Array, Step]]:
    """Yield each step in `recording`, with frames of `frame_shape`, after its action."""
    reader = zstandard.ZstdDecompressor(max_window_size=2**20).stream_reader(
        recording, closefd=False
    )
    layout = _get_record_dtype(frame_shape)
    while data := reader.read(layout.itemsize):
        record = np.frombuffer(data, layout)
        yield record["actions"], Step(*(record[name] for name in Step._fields))


def check_recording(recording: bytes, task: Task) -> None:
    """Raise `ValueError` unless a bundle's `recording` is valid for `task`."""
    steps, count = read_steps(io.BytesIO(recording), task.observation_spec.frame_shape), 0
    for count, (actions, _) in enumerate(steps, 1):
        check_integrity(count <= BUNDLED_STEPS, f"its play is over {BUNDLED_STEPS:,} steps")
        check_integrity(actions[0] < len(task.actions), "its play has an unknown action")
    check_integrity(count, "it has no play")


def measure_recording_footprint(
    recording: BinaryIO, storage: str, window: int, observation_spec: ObservationSpec
) -> Footprint:
    """Return the memory that a replay buffer of such steps takes.

    Args:
        recording: As `record_steps` returns it.
        storage: The buffer's layout.
        window: The frames in one state.
        observation_spec: The recording's frames.
    """
    shape = observation_spec.frame_shape
    play = itertools.islice(read_steps(recording, shape), 512)
    return measure_footprint((step.frames[0] for _, step in play), storage, window, 1, shape)
