"""The `.demos` file: an append-only tar of `demos.json` and one zip for each episode."""

import io
import json
import math
import os
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from edgeq.envs.base import Task
from edgeq.replay.compression import decompress_chunk, get_decoded_size
from edgeq.replay.layouts import CHUNK_ROWS
from edgeq.replay.segments import read_blocks, write_blocks
from edgeq.replay.steps import FIRST, MAX_PRIORITY, STEP
from edgeq.rl.episodes import DemoSummary, Episode, EpisodeSummary, rank_by_score
from edgeq.storage.migrations import FORMATS, read_stored
from edgeq.storage.model import read_task
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import (
    BoundedZip,
    add_checksum,
    check_integrity,
    convert_json,
    translate_corruption_errors,
)
from edgeq.utils.errors import require

SUFFIX = ".demos"
_DESCRIPTION, _SUMMARY = "demos.json", "episode.json"
_END = bytes(2 * tarfile.BLOCKSIZE)
_FIX = "copy it again, or make one with `edgeq demos import` or `edgeq demos record`"


@dataclass(frozen=True)
class DemoKind:
    """What all episodes of a file are. The defaults describe a file whose header has no `kind`.

    Attributes:
        is_experience: Whether they are a device's ordinary play, and not examples to imitate.
        has_clipped_rewards: Whether the rewards were limited to [-1, 1] before they were stored.
    """

    is_experience: bool = False
    has_clipped_rewards: bool = False

    def __str__(self) -> str:
        name = "experience" if self.is_experience else "demonstrations"
        return f"{name} with clipped rewards" if self.has_clipped_rewards else name


DEMONSTRATIONS = DemoKind()


@dataclass(frozen=True)
class PartialSummary(EpisodeSummary):
    """The summary of an episode that may lack its start or its end, so that it has no score.

    `score` and `source_score` are only the sum of the stored rewards.
    """

    is_partial: bool = True


def mark_partial(episode: Episode) -> Episode:
    """Return `episode` with a `PartialSummary`."""
    return episode._replace(summary=PartialSummary(**vars(episode.summary)))


def _parse_summary(content: dict[str, Any]) -> EpisodeSummary:
    """Convert the JSON `content` of a summary. Call it inside `translate_corruption_errors`."""
    return convert_json(content, PartialSummary if "is_partial" in content else EpisodeSummary)


class DemoWriter:
    """Appends to a `.demos` file, so that a kill at any moment leaves it valid.

    Args:
        file: Positioned at `DemoFile.end`, or empty.
        episodes: The number of episodes that it already holds.
        syncing: Whether to fsync each write.
    """

    def __init__(self, file: BinaryIO, episodes: int = 0, *, syncing: bool = True) -> None:
        self._file, self.episodes, self._syncing = file, episodes, syncing

    def describe(self, task: Task, *, imported: bool, kind: DemoKind = DEMONSTRATIONS) -> None:
        """Write the header of a new file: its `task`, whether it was `imported`, and its `kind`."""
        content = {"format": FORMATS["demos"], "imported": imported, "task": asdict(task)}
        content["kind"] = asdict(kind)
        self._append_member(_DESCRIPTION, json.dumps(add_checksum(content), indent=1).encode())

    def add(self, episode: Episode) -> None:
        """Append `episode`."""
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr(zipfile.ZipInfo(_SUMMARY), json.dumps(asdict(episode.summary)))
            write_blocks(archive, episode.blocks)
        self.episodes += 1
        self._append_member(f"episode-{self.episodes:06}.zip", packed.getvalue())

    def _append_member(self, name: str, data: bytes) -> None:
        """The header is written last. Until then, the zeros there end the archive."""
        member, start = tarfile.TarInfo(name), self._file.tell()
        member.size, data = len(data), data + bytes(-len(data) % tarfile.BLOCKSIZE)
        header = member.tobuf(tarfile.GNU_FORMAT)
        for offset, content in ((start + len(header), data + _END), (start, header)):
            self._file.seek(offset)
            self._file.write(content)
            if self._syncing:
                self._file.flush()
                os.fsync(self._file.fileno())
        self._file.seek(start + len(header) + len(data))


class DemoFile:
    """The `.demos` file at `path`. Episodes are read on demand, one chunk at a time.

    Attributes:
        task: The environment and protocol of every episode.
        kind: What every episode is.
        summaries: One for each episode.
        stored_bytes: The size of each episode in the file.
        end: The file offset of the next episode.

    Raises:
        EdgeqError: The file is missing or corrupt.
    """

    def __init__(self, path: Path) -> None:
        require(path.is_file(), f"{path} is not a file; name a {SUFFIX} file")
        self.path = path
        with self._open_tar() as archive:
            description = read_stored("demos", _extract(archive, _DESCRIPTION), path)
            self.task, self.was_imported = read_task(description), description["imported"]
            self.kind = convert_json(description.get("kind", {}), DemoKind)
            self._members, self.summaries = archive.getmembers()[1:], []
            self.stored_bytes = [member.size for member in self._members]
            self.end = archive.offset
            for member in self._members:
                with _unzip(archive, member) as episode:
                    self.summaries.append(_parse_summary(json.loads(episode.read(_SUMMARY))))
        with self._translate_errors(), path.open("rb") as file:
            file.seek(self.end)  # tarfile takes a cut or a bad header for the end
            check_integrity(
                file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE), "it has no proper end"
            )

    def require_episodes(self) -> Self:
        """Return self. Raises `EdgeqError` if the file has no episode."""
        require(self.summaries, f"{self.path} holds no episode; record one or more")
        return self

    @property
    def is_experience(self) -> bool:
        """Whether the episodes are a device's ordinary play, and not examples to imitate."""
        return self.kind.is_experience

    @property
    def transitions(self) -> int:
        """The number of transitions in all episodes."""
        return sum(each.transitions for each in self.summaries)

    @property
    def material(self) -> DemoSummary:
        """The totals of all episodes."""
        return self.summarize_best(len(self.summaries))

    def summarize_best(self, count: int) -> DemoSummary:
        """Return the totals of the `count` episodes with the highest scores.

        The mean score leaves out partial episodes, unless there are no others.
        """
        chosen = [self.summaries[index] for index in rank_by_score(self.summaries)[:count]]
        whole = [each for each in chosen if not isinstance(each, PartialSummary)]
        score = DemoSummary.of(whole or chosen, self.task.action_repeat).source_score
        return replace(DemoSummary.of(chosen, self.task.action_repeat), source_score=score)

    def count_actions(self) -> Array:
        """Return the number of transitions that took each action."""
        counts = np.zeros(len(self.task.actions), int)
        for index in range(len(self.summaries)):
            counts += np.bincount(self.read(index).steps["action"], minlength=len(counts))
        return counts

    def read(self, index: int) -> Episode:
        """Return episode `index`, whose chunks can be iterated once."""
        summary = self.summaries[index]
        with self._open_tar() as archive, _unzip(archive, self._members[index]) as episode:
            blocks = read_blocks(episode)
            check_integrity(blocks.steps.dtype == STEP, "its steps have another type")
            steps, count = blocks.steps, summary.transitions
            check_integrity(
                steps.shape == (count + CHUNK_ROWS - count % CHUNK_ROWS, 1), "steps are missing"
            )
            is_transition = steps["flags"] & FIRST == 0
            check_integrity(
                is_transition[1:][:count].sum() == is_transition.sum() == count, "a bad flag"
            )
            check_integrity(steps["action"].max() < len(self.task.actions), "an unknown action")
            check_integrity(np.isfinite(steps["reward"]).all(), "a reward is not finite")
            steps["priority"] = is_transition * MAX_PRIORITY
        return Episode(summary, blocks._replace(chunks=self._read_chunks(index, len(steps))))

    def _read_chunks(self, index: int, rows: int) -> Iterator[bytes]:
        size = CHUNK_ROWS * math.prod(self.task.observation_spec.frame_shape)
        with self._open_tar() as archive, _unzip(archive, self._members[index]) as episode:
            # Every chunk is checked before any is used, and the zip's checksum comes last.
            for chunk in read_blocks(episode).chunks:
                check_integrity(get_decoded_size(chunk) == size, "frames have another size")
                rows -= len(decompress_chunk(chunk)) * CHUNK_ROWS // size
            check_integrity(rows == 0, "frames are missing")
            yield from read_blocks(episode).chunks

    @contextmanager
    def _open_tar(self) -> Iterator[tarfile.TarFile]:
        with (
            self.path.open("rb") as file,
            self._translate_errors(),
            tarfile.TarFile(fileobj=file) as archive,
        ):
            yield archive

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        with translate_corruption_errors(self.path, _FIX):
            try:
                yield
            except tarfile.TarError as error:
                raise ValueError(error) from None


def _extract(archive: tarfile.TarFile, member: str | tarfile.TarInfo) -> BinaryIO:
    member = archive.getmember(member) if isinstance(member, str) else member
    check_integrity(
        member.type == tarfile.REGTYPE and not member.issparse(), f"{member.name} is no file"
    )
    return archive.extractfile(member)  # type: ignore[return-value]


def _unzip(archive: tarfile.TarFile, member: tarfile.TarInfo) -> zipfile.ZipFile:
    """No member is compressed, so none may be larger than the file."""
    return BoundedZip(_extract(archive, member), member.size)
