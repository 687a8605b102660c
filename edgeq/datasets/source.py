"""The interface of everything that `demos import` reads."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from edgeq.envs.base import Task
from edgeq.rl.episodes import Episode
from edgeq.storage.demo_file import DemoKind

ImportedEpisode = Episode | tuple[str, str]  # or else a skipped episode's name, and the reason


class Source(Protocol):
    """A dataset to import from. `scores` has each episode's return, or -inf if it is partial."""

    task: Task
    kind: DemoKind
    scores: list[float]

    def read_episodes(
        self, indices: Sequence[int], temp_directory: Path
    ) -> Iterator[ImportedEpisode]:
        """Yield each episode at `indices`, or its name and the reason for skipping it.

        Temporary files go in `temp_directory`.
        """
