"""Conversion of one Atari game's logs and screens to episodes."""

import functools
import multiprocessing
import os
import signal
import tempfile
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

import ale_py
import numpy as np

from edgeq.datasets.agc.archive import Member, is_unpacked, visit_members
from edgeq.datasets.agc.frame_skip import FrameSequence, apply_frame_skip
from edgeq.datasets.agc.logs import GAMES, Log, read_log
from edgeq.datasets.agc.reconstruction import (
    MIN_MATCHED_REWARDS,
    Emulator,
    InitialState,
    InitialStateSearch,
    ReconstructedScreens,
)
from edgeq.datasets.agc.screens import ALIGNMENT_ROW, RecordedScreens, decode_screen
from edgeq.datasets.source import ImportedEpisode
from edgeq.envs.factory import find_rom, open_envs
from edgeq.storage.demo_file import DEMONSTRATIONS
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.host import get_cpu_count


class Dataset:
    """The `Source` for one game of the Atari Grand Challenge.

    Args:
        path: A directory, a tar or zip archive, or one log.
        env: The game to import. It may be None if `path` holds only one.
        full_frames: Whether frames are 210x160 with no frame skip.
        search: How many of the first selected logs get the thorough initial-state search.

    Raises:
        EdgeqError: `path` has no log of the game, a malformed log, or several games and no `env`.
    """

    kind = DEMONSTRATIONS

    def __init__(self, path: Path, env: str | None, full_frames: bool, search: int) -> None:
        self._path, self._thorough_count = path, search
        self._rom = env and find_rom(env)
        require(
            env is None or self._rom in _get_games_by_rom(),
            f"the dataset has no {env}; {_format_advice(GAMES)}",
        )
        self._games: set[str] = set()
        self._logs: dict[int, Log] = {}
        self._screens: dict[int, array[int]] = defaultdict(lambda: array("i"))  # frame numbers
        self._screen_directories: dict[int, Path] = {}
        visit_members(path, self._index_member)
        if len(self._games) > 1:  # no log may have been read, depending on the order of the files
            raise EdgeqError(f"{path} holds several games; {_format_advice(self._games)}")
        require(
            self._logs,
            f"{path} holds no log{f' of {env}' * bool(env)}; expected trajectories/GAME/N.txt, "
            f"where GAME is one of {', '.join(GAMES)}",
        )
        with closing(open_envs(GAMES[min(self._games)], 1, {"full_frames": full_frames})) as envs:
            self.task = envs.task
        self._numbers = sorted(self._logs)
        self.scores = [float(self._logs[number].score) for number in self._numbers]

    def _index_member(self, member: Member) -> None:
        if self._rom and _get_games_by_rom()[self._rom] != member.game:
            return
        self._games.add(member.game)
        if member.frame is not None:
            self._screens[member.number].append(member.frame)
            if member.number not in self._screen_directories:
                self._screen_directories[member.number] = Path(member.location).parent
        elif len(self._games) == 1:
            require(
                member.number not in self._logs,
                f"{member.location} duplicates log {member.number}; remove one of them",
            )
            self._logs[member.number] = read_log(
                member.read(), f"{member.game}/{member.number}", member.location
            )

    def read_episodes(
        self, indices: Sequence[int], temp_directory: Path
    ) -> Iterator[ImportedEpisode]:
        """Convert the logs at `indices` in worker processes. See `Source.read_episodes`."""
        numbers = [self._numbers[index] for index in indices]
        jobs = [(number, rank < self._thorough_count) for rank, number in enumerate(numbers)]
        with ExitStack() as stack:
            with_screens = set(numbers) & self._screens.keys()
            self._read = self._create_screen_reader(with_screens, temp_directory, stack)
            self._emulator = Emulator(str(find_rom(self.task.env)))
            # The emulator holds the GIL, so use processes. Unlike spawn, fork needs no `__main__`
            # guard in the caller's script.
            fork = multiprocessing.get_context("fork")
            self.is_active = fork.RawValue("b", True)
            pool = ProcessPoolExecutor(min(get_cpu_count(), len(jobs)), fork, _init_worker, (self,))
            try:
                yield from pool.map(_run_job, jobs)
            except BrokenExecutor:
                raise EdgeqError(
                    "a worker was killed, as when memory runs out; free some and import again"
                ) from None
            finally:
                self.is_active.value = False
                pool.shutdown(cancel_futures=True)

    def convert_log(self, number: int, thorough: bool) -> ImportedEpisode:
        """Convert log `number`, or return its name and the reason for skipping it."""
        log = self._logs[number]
        if min(len(log), len(self._screens.get(number, log))) < 2:
            return log.name, "it has fewer than 2 frames"
        if number in self._screens:
            return apply_frame_skip(log, self._load_screens(number), self.task)
        if np.count_nonzero(log.rewards) < MIN_MATCHED_REWARDS:
            return log.name, f"it has fewer than {MIN_MATCHED_REWARDS} rewards to synchronize on"
        (search := InitialStateSearch(self._emulator, log)).run(thorough)
        if search.match.reward_count < MIN_MATCHED_REWARDS:
            return log.name, f"no initial state reproduces its first {MIN_MATCHED_REWARDS} rewards"
        screens = ReconstructedScreens(self._emulator, log, search.start, search.match)
        return apply_frame_skip(log, screens, self.task)

    def _load_screens(self, number: int) -> FrameSequence:
        log, frame_numbers = self._logs[number], np.unique(self._screens[number])
        first, directory = min(1, int(frame_numbers[0])), self._screen_directories[number]
        if gaps := np.flatnonzero(frame_numbers != first + np.arange(len(frame_numbers))).tolist():
            raise EdgeqError(f"{log.name} lacks screen {first + gaps[0]}; download it again")

        def read(row: int) -> Array:
            return decode_screen(
                self._read(number, first + row), str(directory / f"{first + row}.png")
            )

        noops = np.full(ALIGNMENT_ROW + 1, ale_py.Action.NOOP.value)
        idle_log = Log("", np.zeros(0), noops, 0, False)
        for _ in self._emulator.replay(idle_log, InitialState(0, 0)):
            pass
        return RecordedScreens(log, read, len(frame_numbers), self._emulator.get_screen())

    def _create_screen_reader(
        self, numbers: set[int], temp_directory: Path, stack: ExitStack
    ) -> Callable[[int, int], bytes]:
        """Return a reader of (log, frame). An archive's screens are unordered, so spool them."""
        if is_unpacked(self._path) or not numbers:
            return lambda log, frame: (self._screen_directories[log] / f"{frame}.png").read_bytes()
        spool: BinaryIO = stack.enter_context(tempfile.TemporaryFile(dir=temp_directory))  # noqa: SIM115
        extents = {log: np.zeros((len(self._screens[log]) + 1, 2), np.int64) for log in numbers}

        def spool_screen(member: Member) -> None:
            if member.game not in self._games or member.number not in numbers:
                return
            if member.frame is not None and member.frame < len(extents[member.number]):
                extents[member.number][member.frame] = len(data := member.read()), spool.tell()
                spool.write(data)

        visit_members(self._path, spool_screen)
        spool.flush()
        return lambda log, frame: os.pread(spool.fileno(), *extents[log][frame].tolist())


_worker_dataset: list[Dataset] = []  # set in each worker process


def _init_worker(dataset: Dataset) -> None:
    os.setpgid(0, 0)  # only the parent receives Ctrl-C, and it lets running jobs finish
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the pool sends it when a worker has died
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _worker_dataset.append(dataset)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_job(job: tuple[int, bool]) -> ImportedEpisode:
    (dataset,) = _worker_dataset
    return dataset.convert_log(*job) if dataset.is_active.value else ("", "the import has ended")


@functools.cache
def _get_games_by_rom() -> dict[str | None, str]:
    return {find_rom(name): game for game, name in GAMES.items()}


def _format_advice(games: Collection[str]) -> str:
    return f"choose one with --env: {', '.join(GAMES[game] for game in sorted(games))}"
