"""Reconstruction of a log's missing screens, by replaying its actions in the emulator.

A log does not record the emulator's initial state. Initial states are searched until the emulator's
rewards match the logged frames, and only the rows up to the last matching reward are kept.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import ale_py
import numpy as np

from edgeq.datasets.agc.logs import KEY_CODES, Log
from edgeq.utils.arrays import Array

MIN_MATCHED_REWARDS = 4  # consecutive matches that show a replay to be synchronized
_SEED_COUNT = 256
# Approximate prior weight of each offset. It is large if the player held the reset switch.
_OFFSET_PRIORS = dict.fromkeys(range(12, 64), 1) | dict.fromkeys(range(-3, 12), 6) | {-1: 60, 0: 60}
_RETRIED_OFFSETS = 3

# A reset does not clear two values in Space Invaders' RAM: the state of the random generator that
# aims the bombs, and the side that the first saucer enters from. Neither affects the first
# `_OPENING_FRAMES` frames.
_SEEDED_ROM, _SEED_ADDRESS, _SIDE_ADDRESS, _OPENING_FRAMES = "space_invaders", 0x6A, 0x18, 120

_ACTIONS = [ale_py.Action(code) for code in range(KEY_CODES)]


class InitialState(NamedTuple):
    """A candidate for the emulator's state at the start of a log."""

    offset: int  # the log row at which the episode began; negative if before the log
    seed: int  # Space Invaders only
    side: int = 0  # Space Invaders only


class ReplayMatch(NamedTuple):
    """How far a replay matches its log. A better match compares greater."""

    is_complete: bool  # every reward matched, and so did the end of the episode if it has one
    reward_count: int  # the number of rewards that matched
    row: int  # the last row that is known to be synchronized


class Emulator:
    """An ALE instance for `rom` that replays logs. `frame_count` counts the emulated frames."""

    def __init__(self, rom: str) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._ale, self.is_seeded = ale_py.ALEInterface(), rom == _SEEDED_ROM
        self._ale.setFloat("repeat_action_probability", 0.0)
        self._ale.setInt("random_seed", 0)
        self._ale.loadROM(str(ale_py.roms.get_rom_path(rom)))
        self._after_reset = self._ale.cloneState()
        self.clear_cache()

    def replay(
        self, log: Log, start: InitialState, use_cache: bool = False
    ) -> Iterator[tuple[int, int]]:
        """Replay `log` from `start`, and yield each row index with the emulator's reward.

        With `use_cache`, resume from the cached end of the opening frames, if there is one.
        """
        ale, first = self._ale, max(0, start.offset)
        if use_cache and start.offset in self._openings:
            ale.restoreState(self._openings[start.offset])
            first = start.offset + _OPENING_FRAMES
        else:
            ale.restoreState(self._after_reset)
            for _ in range(-start.offset):
                ale.act(ale_py.Action.NOOP)
        for row, code in enumerate(log.keys[first:-1].tolist(), first):
            if self.is_seeded and row == start.offset + _OPENING_FRAMES:
                self._openings[start.offset] = ale.cloneState()
                ale.setRAM(_SEED_ADDRESS, start.seed)
                ale.setRAM(_SIDE_ADDRESS, int(ale.getRAM()[_SIDE_ADDRESS]) ^ start.side)
            self.frame_count += 1
            yield row + 1, ale.act(_ACTIONS[code])

    def measure_match(self, log: Log, start: InitialState) -> ReplayMatch:
        """Replay `log` from `start` until a reward differs, and return how far it matched."""
        logged_rewards, match_count, last_row = log.rewards.tolist(), 0, 0
        if any(logged_rewards[: max(0, start.offset) + 1]):
            return ReplayMatch(False, 0, 0)
        for row, reward in self.replay(log, start, use_cache=True):
            if reward != logged_rewards[row]:
                return ReplayMatch(False, match_count, last_row)
            if reward:
                match_count, last_row = match_count + 1, row
            if self._ale.game_over():
                on_time = log.ends_at(row)
                return ReplayMatch(on_time, match_count, row if on_time else last_row)
        return ReplayMatch(not log.ended, match_count, last_row)

    def clear_cache(self) -> None:
        """Clear the cached openings and `frame_count`. Call it before replaying another log."""
        self._openings: dict[int, ale_py.ALEState] = {}
        self.frame_count = 0

    @property
    def lives(self) -> int:
        """The current number of lives."""
        return self._ale.lives()

    def get_screen(self) -> Array:
        """Return the current grayscale screen."""
        return self._ale.getScreenGrayscale()


class InitialStateSearch:
    """Searches for the initial state of `log`. `start` and `match` hold the best one so far.

    The correct state matches the whole log, and one with only the correct offset matches a prefix.
    """

    def __init__(self, emulator: Emulator, log: Log) -> None:
        self._emulator, self._log = emulator, log
        self._matches: dict[InitialState, ReplayMatch] = {}
        self._best_counts = dict.fromkeys(_OFFSET_PRIORS, 0)  # of matched rewards, by offset
        self.start, self.match = InitialState(0, 0), ReplayMatch(False, 0, 0)
        emulator.clear_cache()

    def run(self, thorough: bool) -> None:
        """Search offsets. With `thorough`, use a larger frame budget and also search seeds."""
        self._try_offsets(MIN_MATCHED_REWARDS, max_frames=25_000)
        self._try_offsets(12, max_frames=40_000 if thorough else 7_000)
        for seed in range(_SEED_COUNT if thorough and self._emulator.is_seeded else 0):
            best_match = self.match
            if self._try_start(start := self.start._replace(seed=seed)) >= best_match:
                # A wrong offset or side fails equally for every seed, so try others on a tie too.
                ranked = sorted(self._best_counts, key=self._best_counts.__getitem__)
                for offset in (start.offset - 2, start.offset + 2, *ranked[-_RETRIED_OFFSETS:]):
                    self._try_start(start._replace(offset=offset))
                self._try_start(self.start._replace(side=1 - self.start.side))

    def _try_offsets(self, target_count: int, max_frames: int) -> None:
        """Try offsets by priority, each with a new seed, since a wrong seed can hide a match."""
        emulator, attempt_counts = self._emulator, Counter(start.offset for start in self._matches)
        first_reward = int(np.flatnonzero(self._log.rewards)[0])

        def compute_priority(offset: int) -> float:
            if (offset - first_reward) % 2 if emulator.is_seeded else attempt_counts[offset]:
                return 0  # Space Invaders scores on even frames; other games have no seed
            weight = _OFFSET_PRIORS[offset] * (1 + self._best_counts[offset]) ** 2
            return weight / math.pow(1 + attempt_counts[offset], 1.5)

        while self.match.reward_count < target_count and emulator.frame_count < max_frames:
            offset = max(_OFFSET_PRIORS, key=compute_priority)
            attempts = attempt_counts[offset]
            if self.match.is_complete or not compute_priority(offset) or attempts == _SEED_COUNT:
                return
            self._try_start(InitialState(offset, (offset + attempts) * 37 % _SEED_COUNT))
            attempt_counts[offset] += 1

    def _try_start(self, start: InitialState) -> ReplayMatch:
        if start not in self._matches and not self.match.is_complete:
            self._matches[start] = match = self._emulator.measure_match(self._log, start)
            best_count = self._best_counts.get(start.offset, 0)
            self._best_counts[start.offset] = max(best_count, match.reward_count)
            if match > self.match:
                self.start, self.match = start, match
        return self._matches.get(start, ReplayMatch(False, 0, 0))


class ReconstructedScreens:
    """The `FrameSequence` that `emulator` produces by replaying `log` from `start`."""

    def __init__(
        self, emulator: Emulator, log: Log, start: InitialState, match: ReplayMatch
    ) -> None:
        self.rows = range(max(0, start.offset) + 1, match.row + 1)
        self._emulator, self._replay, self._row = emulator, emulator.replay(log, start), -1

    @property
    def lives(self) -> int:
        """The number of lives at the most recently read screen."""
        return self._emulator.lives

    def read_screen(self, row: int) -> Array:
        """Advance the replay to `row`, and return its grayscale screen."""
        while self._row < row:
            self._row, _ = next(self._replay)
        return self._emulator.get_screen()
