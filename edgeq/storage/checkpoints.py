"""Checkpoints that survive a kill or a power cut, and write each part of the replay only once.

A directory holds the two newest `checkpoint-N.zip` files and the `replay-N.zip` segments they name.
A segment is on the disk before the checkpoint that names it, and zip's checksums expose damage.
"""

import json
import logging
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from edgeq.replay import ReplayBuffer
from edgeq.replay.batches import Blocks
from edgeq.replay.layouts import CHUNK_ROWS
from edgeq.replay.segments import read_blocks, write_blocks
from edgeq.rl.trainer import Counters
from edgeq.storage.migrations import FORMATS, read_stored
from edgeq.utils.arrays import NamedArrays, read_arrays, write_array
from edgeq.utils.deserialize import (
    ZIP_ERRORS,
    BoundedZip,
    convert_json,
    translate_corruption_errors,
)
from edgeq.utils.errors import EdgeqError
from edgeq.utils.files import write_atomically

log = logging.getLogger(__name__)


class Segment(NamedTuple):
    """The file `replay-{number}.zip`, which holds the blocks before `stop_block`."""

    number: int
    stop_block: int


class Checkpoint(NamedTuple):
    """The index of one intact checkpoint file.

    Attributes:
        path: The file.
        notes: The JSON that its writer passed, with the counters.
        segments: The replay segments that it needs, oldest first.
        oldest_row: The first replay row that was still sampled.
        arrays_path: The file with its weights. That is `path`, unless a loop has changed its model
            since the save: then it is an earlier checkpoint of the new model, or None.
    """

    path: Path
    notes: dict[str, Any]
    segments: list[Segment]
    oldest_row: int
    arrays_path: Path | None

    def read_counters(self) -> Counters:
        """Return the training counters at the time of the save."""
        with translate_corruption_errors(self.path):
            return convert_json(self.notes["counters"], Counters)

    def load_arrays(self, *directories: str) -> NamedArrays:
        """Load the arrays under the name prefix `directories`, to bound the peak memory."""
        if (path := self.arrays_path) is None:
            return {}
        with translate_corruption_errors(path), open_zip(path) as archive:
            return read_arrays(archive, "/".join(["arrays", *directories]))

    def find_intact_segments(self) -> dict[Segment, Path]:
        """Return the segments after the last corrupt one, oldest first, each with its file."""
        intact = []
        for segment in reversed(self.segments):
            if not _is_intact(path := _get_path(self.path.parent, "replay", segment.number)):
                log.warning(f"{path} is damaged or deleted; using the replay that came after it")
                break
            intact.append((segment, path))
        return dict(reversed(intact))


class Checkpoints:
    """The checkpoint files in `directory`, which need not exist yet."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._segments: list[Segment] = []  # of the checkpoint that was last read or written
        self._fallback: Path | None = None

    def write(self, notes: dict[str, Any], arrays: NamedArrays, replay: ReplayBuffer) -> None:
        """Write a checkpoint, and delete all but the previous one.

        Args:
            notes: JSON data, with the key `counters`.
            arrays: Weights and optimizer state, by name.
            replay: Only its blocks since the last save are written.

        Raises:
            OSError: As on a full disk. All earlier checkpoints are unchanged.
        """
        number = 1 + max(map(_parse_number, self._list_files("*")), default=0)
        segments = [each for each in self._segments if each.stop_block > replay.first_block]
        new = replay.get_sealed_blocks(since=segments[-1].stop_block if segments else 0)
        segment_path = _get_path(self._directory, "replay", number)
        path = _get_path(self._directory, "checkpoint", number)
        try:
            if len(new.steps):
                segments.append(Segment(number, new.first_block + len(new.steps) // CHUNK_ROWS))
                with write_atomically(segment_path) as file, zipfile.ZipFile(file, "w") as archive:
                    write_blocks(archive, new)
            index = {
                "format": FORMATS["checkpoint"],
                "segments": segments,
                "oldest_row": replay.oldest_row,
            }
            with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
                # A plain name would be dated by the clock, and zip has no date before 1980.
                archive.writestr(
                    zipfile.ZipInfo("index.json"), json.dumps(index | {"notes": notes})
                )
                for name, array in arrays.items():
                    write_array(archive, f"arrays/{name}", array)
                write_blocks(archive, replay.get_open_block())
        except OSError:
            path.unlink(missing_ok=True)
            segment_path.unlink(missing_ok=True)
            raise

        numbers = {each.number for each in segments + self._segments}
        needed = {_get_path(self._directory, "replay", each) for each in numbers}
        needed |= {path, self._fallback or path}
        self._segments, self._fallback = segments, path
        legacy_partials = self._directory.glob(".*.zip.partial")  # as 0.2.0 named them
        for stale in {*self._list_files("*"), *legacy_partials} - needed:
            stale.unlink()

    def exists(self) -> bool:
        """Return whether there is a checkpoint file, intact or not."""
        return bool(self._list_files("checkpoint"))

    def read_newest(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None. Raises `EdgeqError` if all are corrupt."""
        paths = sorted(self._list_files("checkpoint"), key=_parse_number, reverse=True)
        for path in paths:
            if checkpoint := read_checkpoint_file(path):
                return checkpoint
            log.warning(f"{path} is damaged; trying the checkpoint before it")
        if paths:
            raise EdgeqError(
                f"every checkpoint in {self._directory} is damaged; "
                "restore the directory from a copy, or start again with another --out"
            )
        return None

    def restore(self, checkpoint: Checkpoint, replay: ReplayBuffer) -> None:
        """Fill `replay` from `checkpoint`, and build the next checkpoint on it."""
        segments = checkpoint.find_intact_segments()
        self._segments, self._fallback = list(segments), checkpoint.path
        paths = [*segments.values(), checkpoint.path]
        with translate_corruption_errors(self._directory):
            replay.restore(_read_segments(paths), checkpoint.oldest_row)

    def _list_files(self, kind: str) -> list[Path]:
        found = self._directory.glob(f"{kind}-*.zip")
        return [path for path in found if re.fullmatch(r"(checkpoint|replay)-\d+", path.stem)]


def _get_path(directory: Path, kind: str, number: int) -> Path:
    return directory / f"{kind}-{number:06}.zip"


def read_checkpoint_file(path: Path) -> Checkpoint | None:
    """Return the checkpoint at `path`, or None if it is missing or fails its checksums."""
    if not _is_intact(path):
        return None
    with translate_corruption_errors(path), open_zip(path) as archive:
        limit = path.stat().st_size  # the index grows with each episode's score
        index = read_stored("checkpoint", archive.open("index.json"), path, limit)
        segments = convert_json(index["segments"], list[Segment])
        oldest_row = convert_json(index["oldest_row"], int)
        return Checkpoint(path, dict(index["notes"]), segments, oldest_row, path)


def _parse_number(path: Path) -> int:
    return int(path.stem.split("-")[1])


def open_zip(path: Path) -> BoundedZip:
    """Open a checkpoint or a segment. No member is compressed, so none may exceed the file."""
    return BoundedZip(path, path.stat().st_size)


def _is_intact(path: Path) -> bool:
    try:
        with open_zip(path) as archive:
            return "replay/first_block.npy" in archive.namelist() and archive.testzip() is None
    except PermissionError:
        raise
    except (*ZIP_ERRORS, OSError, ValueError, OverflowError):
        return False


def _read_segments(paths: list[Path]) -> Iterator[Blocks]:
    for path in paths:
        with open_zip(path) as archive:
            yield read_blocks(archive)
