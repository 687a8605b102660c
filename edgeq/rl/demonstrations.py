"""The part of replay that is reserved for demonstrations until the agent outperforms them."""

import itertools
import math
from dataclasses import replace

import numpy as np

from edgeq.config.settings import Settings
from edgeq.replay.factory import create_replay
from edgeq.rl.episodes import EpisodeSource, rank_by_score
from edgeq.utils.progress import RECENT_EPISODE_COUNT, compute_recent_score

_MAX_DISK_TO_MEMORY_RATIO = 4  # the largest ratio of disk to memory size, for a very short episode


class DemoBuffer:
    """A replay buffer that loads episodes from worst to best, so eviction keeps the best.

    Args:
        source: The demonstrations.
        settings: The buffer gets `demo_share` of their capacity and byte limit.
        max_bytes: An additional limit on the buffer's size.
    """

    def __init__(
        self, source: EpisodeSource, settings: Settings, max_bytes: int | None = None
    ) -> None:
        self._source, self._clip_rewards = source, settings.clip_rewards
        self.is_experience = source.is_experience
        demo_settings = replace(
            settings,
            buffer=max(1, int(settings.buffer * settings.demo_share)),
            buffer_bytes=int(settings.buffer_bytes * settings.demo_share),
            storage="compressed",
            copies=1,
        )
        self.replay = create_replay(demo_settings, source.task.observation_spec, max_bytes)
        self._pending_indices = rank_by_score(source.summaries)
        self._best_first = [source.summaries[index] for index in self._pending_indices]
        self._total_count = sum(summary.transitions for summary in source.summaries)
        self._read_count = 0
        self.stream_until(0)

    def stream_until(self, fraction: float) -> None:
        """Load episodes until the buffer is full and `fraction` of the transitions are read."""
        while self._pending_indices and (
            len(self.replay) == self._read_count or self._read_count < fraction * self._total_count
        ):
            episode = self._source.read(self._pending_indices.pop())
            episode.add_to(self.replay, self._clip_rewards)
            self._read_count += episode.summary.transitions

    def load_best_episodes(self) -> None:
        """Load the remaining episodes, skipping those that better ones would evict."""
        source, transitions, disk_bytes = self._source, 0, 0
        max_disk_bytes = _MAX_DISK_TO_MEMORY_RATIO * (self.replay.max_bytes or math.inf)
        for count, index in enumerate(self._pending_indices):
            if transitions >= (self.replay.capacity or math.inf) or disk_bytes >= max_disk_bytes:
                del self._pending_indices[count:]
                break
            transitions += source.summaries[index].transitions
            disk_bytes += source.stored_bytes[index]
        self.stream_until(1)

    @property
    def score(self) -> float:
        """The mean source score of the best episodes, as many as the buffer holds."""
        ends = list(itertools.accumulate(summary.transitions for summary in self._best_first))
        stored = self._best_first[: 1 + int(np.searchsorted(ends, len(self.replay)))]
        return float(np.mean([summary.source_score for summary in stored]))

    def is_outperformed_by(self, scores: list[float]) -> bool:
        """Return whether the last `RECENT_EPISODE_COUNT` of `scores` have a mean above `score`.

        Experience is never outperformed: it is kept for the conditions that it shows.
        """
        if self.is_experience or len(scores) < RECENT_EPISODE_COUNT:
            return False
        return (compute_recent_score(scores) or 0) > self.score
