"""A loop's replay as episodes, read from its checkpoint one chunk at a time, without its lock."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeq.datasets.source import ImportedEpisode
from edgeq.replay.batches import Blocks
from edgeq.replay.layouts import CHUNK_ROWS, CompressedFrameStore
from edgeq.replay.segments import read_blocks
from edgeq.replay.steps import FIRST, STEP, TERMINAL
from edgeq.rl.episodes import EpisodeRecorder
from edgeq.storage.checkpoints import Checkpoint, open_zip
from edgeq.storage.demo_file import DemoKind, mark_partial
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import check_integrity, translate_corruption_errors
from edgeq.utils.errors import EdgeqError
from edgeq.utils.files import decode_path_text

# An episode is held in memory while it is written, and a task without episodes is one long one.
MAX_PARTIAL_TRANSITIONS = 2_000


class _Span(NamedTuple):
    """The replay rows of an episode's first and last frames, and its score: -inf if partial."""

    first_row: int
    last_row: int
    score: float = -math.inf


class LoopSource:
    """The `Source` for the replay in the newest checkpoint of `loop`.

    Raises:
        EdgeqError: The loop is corrupt, or has no checkpoint.
    """

    def __init__(self, loop: LoopDirectory) -> None:
        self._path, base = loop.path, loop.load_base()
        self.task = base.task
        self.kind = DemoKind(is_experience=True, has_clipped_rewards=base.settings.clip_rewards)
        with translate_corruption_errors(loop.path):
            checkpoint, self._open_block = _read_newest_checkpoint(loop)
            self._segment_paths, self._first_row, self._steps = _index_segments(
                checkpoint, self._open_block
            )
            max_action = self._steps["action"].max(initial=0)
            check_integrity(max_action < len(self.task.actions), "an unknown action")
        # The oldest transition starts from the frame in the row before it.
        start_row = max(self._first_row, checkpoint.oldest_row - 1)
        logged_scores = np.unique(checkpoint.read_counters().scores)
        self._spans = list(self._find_spans(start_row, logged_scores))
        self.scores = [span.score for span in self._spans]

    def _get_steps(self, start_row: int, stop_row: int | None = None) -> Array:
        stop = None if stop_row is None else stop_row - self._first_row
        return self._steps[start_row - self._first_row : stop]

    def _find_spans(self, start_row: int, logged_scores: Array) -> Iterator[_Span]:
        """Split the rows from `start_row` on into episodes.

        Replay marks a time limit, a restart and dropped steps alike. So an episode is whole only
        if it terminates or is as long as the longest, and the loop logged a return like its own.
        """
        is_first = self._get_steps(start_row)["flags"] & FIRST > 0
        bounds = start_row + np.unique([0, *np.flatnonzero(is_first), len(is_first)])
        max_row_count = np.diff(bounds).max(initial=0)
        for first_row, stop_row in itertools.pairwise(bounds.tolist()):
            steps, last_row = self._get_steps(first_row, stop_row), stop_row - 1
            score = float(steps["reward"][1:].sum(dtype=float))
            is_logged = np.isclose(logged_scores, score, atol=1e-5).any()
            if steps["flags"][-1] & TERMINAL:
                is_whole = is_logged or self.kind.has_clipped_rewards
            else:
                is_whole = is_logged and len(steps) == max_row_count
            if is_whole and steps["flags"][0] & FIRST and last_row > first_row:
                yield _Span(first_row, last_row, score)
                continue
            for row in range(first_row, last_row, MAX_PARTIAL_TRANSITIONS):
                yield _Span(row, min(row + MAX_PARTIAL_TRANSITIONS, last_row))

    def read_episodes(
        self, indices: Sequence[int], temp_directory: Path
    ) -> Iterator[ImportedEpisode]:
        """Yield the episodes at the ascending `indices`. See `Source.read_episodes`."""
        frames = self._iterate_frames()
        row, frame = next(frames)
        for span in map(self._spans.__getitem__, indices):
            name = decode_path_text(f"{self._path}, frame {span.first_row}")
            steps = self._get_steps(span.first_row, span.last_row + 1).tolist()
            for expected_row, (reward, action, flags, _) in enumerate(steps, span.first_row):
                while row < expected_row:
                    row, frame = next(frames)
                if row > expected_row:
                    yield name, "the running loop evicted them during the import"
                    break
                if row == span.first_row:
                    recorder = EpisodeRecorder(frame)
                else:
                    recorder.add(frame, action, reward, bool(flags & TERMINAL))
            else:
                episode = recorder.finish(name, "model", len(recorder) * self.task.action_repeat)
                yield episode if math.isfinite(span.score) else mark_partial(episode)

    def _iterate_frames(self) -> Iterator[tuple[int, Array]]:
        """Yield each frame with its row, except those of segments that have been deleted."""
        shape = self.task.observation_spec.frame_shape
        with translate_corruption_errors(self._path):
            for path in self._segment_paths:
                with suppress(FileNotFoundError), open_zip(path) as archive:
                    yield from _decode_frames(read_blocks(archive), shape)
            yield from _decode_frames(self._open_block, shape)
            raise ValueError("frames are missing")


def _read_newest_checkpoint(loop: LoopDirectory) -> tuple[Checkpoint, Blocks]:
    """Return the checkpoint and its open block. A running loop may delete it between the reads."""
    while True:
        if (checkpoint := loop.read_checkpoint()) is None:
            raise EdgeqError(
                f"{loop.path} has saved no replay; a loop with --learn saves every few minutes "
                "and when it stops"
            )
        with suppress(FileNotFoundError), open_zip(checkpoint.path) as archive:
            blocks = read_blocks(archive)
            return checkpoint, blocks._replace(chunks=list(blocks.chunks))


def _index_segments(checkpoint: Checkpoint, open_block: Blocks) -> tuple[list[Path], int, Array]:
    """Return the segments after the last unreadable one, their first row, and all later steps."""
    paths, step_arrays, first_block = [], [open_block.steps], open_block.first_block
    with suppress(FileNotFoundError):  # a running loop deletes its oldest segments
        for path in reversed(checkpoint.find_intact_segments().values()):
            with open_zip(path) as archive:
                blocks = read_blocks(archive)
            row_count = (first_block - blocks.first_block) * CHUNK_ROWS
            check_integrity(len(blocks.steps) == row_count, "steps are missing")
            paths.append(path)
            step_arrays.append(blocks.steps)
            first_block = blocks.first_block
    steps = np.concatenate(step_arrays[::-1])
    check_integrity(steps.dtype == STEP and steps.shape[1:] == (1,), "steps have another type")
    return paths[::-1], first_block * CHUNK_ROWS, steps[:, 0]


def _decode_frames(blocks: Blocks, shape: tuple[int, int]) -> Iterator[tuple[int, Array]]:
    for block, chunk in enumerate(blocks.chunks, blocks.first_block):
        store = CompressedFrameStore(streams=1, window=1, frame_shape=shape)
        check_integrity(store.is_valid_block([chunk]), "frames have another size")
        store.extend([chunk])
        yield from enumerate(store.read_chunk(0, 0), block * CHUNK_ROWS)
