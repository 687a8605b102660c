"""Whole episodes in replay's compressed format, which a buffer appends without decoding."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from edgeq.envs.base import Envs, Step, Task
from edgeq.replay import ReplayBuffer
from edgeq.replay.batches import Blocks
from edgeq.replay.layouts import CHUNK_ROWS, CompressedFrameStore
from edgeq.rl.evaluation import split_episode_count
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import Finite, Positive


@dataclass(frozen=True)
class EpisodeSummary:
    """The origin, length and return of one episode.

    Attributes:
        source: The model, dataset entry or input device that it came from.
        player: "human", "model", "random" or "unknown".
        source_frames: Its length in the source, before frame skipping.
        source_score: Its return in the source.
        transitions: The number of stored transitions, which may cover only part of the source.
        score: The return over the stored transitions.
    """

    source: str
    player: str
    source_frames: Positive
    source_score: Finite
    transitions: Positive
    score: Finite

    def frames(self, action_repeat: int) -> int:
        """Return how many source frames are covered, at `action_repeat` frames per transition."""
        return min(self.source_frames, self.transitions * action_repeat)


@dataclass(frozen=True)
class DemoSummary:
    """Totals over a set of demonstration episodes. See `EpisodeSummary`."""

    player: str
    episodes: int
    transitions: int
    source_score: float  # the mean over episodes
    frames: int  # source frames that the transitions cover
    source_frames: int

    @classmethod
    def of(cls, summaries: Sequence[EpisodeSummary], action_repeat: int) -> Self:
        """Aggregate `summaries`, recorded with `action_repeat` frames per transition."""
        return cls(
            player=" and ".join(sorted({summary.player for summary in summaries})),
            episodes=len(summaries),
            transitions=sum(summary.transitions for summary in summaries),
            source_score=round(float(np.mean([summary.source_score for summary in summaries])), 2),
            frames=sum(summary.frames(action_repeat) for summary in summaries),
            source_frames=sum(summary.source_frames for summary in summaries),
        )


class Episode(NamedTuple):
    """One episode's summary and its compressed steps."""

    summary: EpisodeSummary
    blocks: Blocks  # rewards are unclipped; `FIRST` rows pad the last block

    @property
    def steps(self) -> Array:
        """The (transitions,) `STEP` records."""
        return self.blocks.steps[1 : 1 + self.summary.transitions, 0]

    def frames(self, shape: tuple[int, int]) -> Iterator[Array]:
        """Decode the `transitions + 1` uint8 frames, each of `shape`."""
        store = CompressedFrameStore(streams=1, window=1, frame_shape=shape)
        store.extend(self.blocks.chunks)
        chunks = (store.read_chunk(block, 0) for block in range(len(store.chunks)))
        return itertools.islice(itertools.chain.from_iterable(chunks), self.summary.transitions + 1)

    def add_to(self, replay: ReplayBuffer, clip_rewards: bool) -> None:
        """Append the episode to `replay`, with rewards limited to [-1, 1] if `clip_rewards`."""
        steps = self.blocks.steps.copy()
        if clip_rewards:
            steps["reward"] = steps["reward"].clip(-1, 1)
        replay.extend(self.blocks._replace(steps=steps))


class EpisodeSource(Protocol):
    """Random access to stored episodes, such as a `.demos` file."""

    task: Task
    summaries: list[EpisodeSummary]
    stored_bytes: list[int]

    @property
    def is_experience(self) -> bool:
        """Whether the episodes are ordinary play, and not examples to imitate."""

    def read(self, index: int) -> Episode:
        """Return episode `index`. Its chunks may be iterable only once."""


def rank_by_score(summaries: Sequence[EpisodeSummary]) -> list[int]:
    """Return the indices of `summaries`, highest `source_score` first.

    That score reflects the player's skill even if only part of the episode was stored.
    """
    return sorted(range(len(summaries)), key=lambda index: -summaries[index].source_score)


class EpisodeRecorder:
    """Compresses one episode as it runs. `frame` is its first observation."""

    def __init__(self, frame: Array) -> None:
        self._replay = ReplayBuffer(2**62, window=1, frame_shape=frame.shape)
        self._replay.add(frame)
        self._last_frame, self._score = frame, 0.0

    def __len__(self) -> int:
        return len(self._replay)

    def add(self, frame: Array, action: int, reward: float, terminal: bool) -> None:
        """Append a transition. The arguments are those of `ReplayBuffer.add`."""
        self._replay.add(frame, action, reward, terminal=terminal)
        self._last_frame, self._score = frame, self._score + float(reward)

    def finish(
        self, source: str, player: str, source_frames: int, source_score: float | None = None
    ) -> Episode:
        """Return the episode. See `EpisodeSummary`; `source_score` defaults to the reward sum."""
        while self._replay.rows % CHUNK_ROWS:
            self._replay.add(self._last_frame, first=True)
        score = self._score if source_score is None else source_score
        summary = EpisodeSummary(source, player, source_frames, score, len(self), self._score)
        return Episode(summary, self._replay.get_sealed_blocks())


def record_episodes(
    steps: Iterable[tuple[Array, Step]],
    envs: Envs,
    episode_count: int,
    source: str = "",
    player: str = "model",
) -> Iterator[Episode]:
    """Yield each episode as it ends, until there are `episode_count` or `steps` is exhausted.

    `steps` is a `generate_steps` rollout in `envs`. `source` and `player` go into each summary.
    """
    remaining = split_episode_count(episode_count, envs.copies)
    recorders: dict[int, EpisodeRecorder] = {}
    for actions, step in steps:
        for index in np.flatnonzero(remaining).tolist():
            if step.first[index]:
                recorders[index] = EpisodeRecorder(step.frames[index])
                continue
            recorder = recorders[index]
            frame, reward = step.frames[index], step.rewards[index]
            recorder.add(frame, actions[index], reward, step.terminal[index])
            if step.last[index]:
                remaining[index] -= 1
                yield recorder.finish(source, player, len(recorder) * envs.task.action_repeat)
        if not any(remaining):
            return
