"""Conversion of a 60 Hz log to agent steps."""

from collections import Counter
from typing import Protocol

import ale_py

from edgeq.datasets.agc.logs import KEY_CODES, Log
from edgeq.envs.base import Task
from edgeq.envs.preprocessing import to_frame
from edgeq.rl.episodes import Episode, EpisodeRecorder
from edgeq.utils.arrays import Array


class FrameSequence(Protocol):
    """The screens of one log, read in order."""

    rows: range  # the log rows that have a screen

    @property
    def lives(self) -> int:
        """The number of lives at the most recently read screen."""

    def read_screen(self, row: int) -> Array:
        """Return the grayscale screen at `row`, which must not decrease between calls."""


def apply_frame_skip(log: Log, screens: FrameSequence, task: Task) -> Episode:
    """Apply the frame skip and preprocessing of `task` to `log` and its `screens`.

    A step's action is the one held for the most frames after its observation, or the first of a
    tie.
    """
    names = [ale_py.Action(code).name for code in range(KEY_CODES)]
    indices = [task.actions.index(name if name in task.actions else "NOOP") for name in names]
    actions, first, last = [indices[code] for code in log.keys], screens.rows[0], screens.rows[-1]

    def read_frame(row: int) -> Array:
        rows = range(max(first, row + 1 - task.pooled_pictures), row + 1)
        return to_frame(*map(screens.read_screen, rows), shape=task.observation_spec.frame_shape)

    recorder, next_reward_row = EpisodeRecorder(read_frame(first)), 0
    for start in range(first, last, task.action_repeat):
        end, lives = min(start + task.action_repeat, last), screens.lives
        [(action, _)] = Counter(actions[start:end]).most_common(1)
        next_frame, reward = read_frame(end), log.rewards[next_reward_row : end + 1].sum()
        next_reward_row = end + 1
        game_over = end == last and log.ends_at(end)
        recorder.add(next_frame, action, reward, terminal=game_over or screens.lives < lives)
    return recorder.finish(log.name, "human", len(log), float(log.score))
