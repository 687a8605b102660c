"""The move of a slow simulator's instances from this process to worker processes."""

import logging
import os
import time
import zlib
from contextlib import ExitStack, closing
from typing import Any

from edgeq.envs.base import Envs, EnvWrapper, Step
from edgeq.envs.watchdog import Watchdog
from edgeq.envs.worker_envs import WORKERS_VARIABLE, WorkerEnvs
from edgeq.utils import memory
from edgeq.utils.arrays import Array
from edgeq.utils.errors import format_single_line, require
from edgeq.utils.host import get_cpu_count
from edgeq.utils.units import MIB

SLOW_STEP_SECONDS = 0.001  # per instance; a faster step gains less than the pipes cost
TRIAL_SECONDS = 1.0  # of stepping, which is about what starting the workers takes
_WAITING_CPU_FRACTION = 0.1  # a step that computes less than this mostly waits
_WAITING_WORKERS_PER_CPU = 4
_WORKER_BYTES = 256 * MIB

log = logging.getLogger(__name__)


class AutoParallelEnvs(EnvWrapper):
    """Times the first steps of `inner`, and if all are slow, continues in `WorkerEnvs`.

    The workers replay the seeds and actions so far, and take over only if they get the same frames
    and rewards. So the results of a seed do not depend on whether or when that happens.

    Args:
        inner: Several instances in this process, with their final task.
        watchdog: That of `inner`.
        scored: Whether `inner` gives episodes a time limit if they have none.

    Raises:
        EdgeqError: The environment variable that limits the workers is not a count.
    """

    def __init__(self, inner: Envs, watchdog: Watchdog, *, scored: bool) -> None:
        super().__init__(inner, inner.task)
        self._watchdog, self._scored = watchdog, scored
        limit = os.environ.get(WORKERS_VARIABLE, "").strip() or str(inner.copies)
        require(limit.isdecimal(), f"{WORKERS_VARIABLE} must be 0 or more, not {limit!r}")
        self._max_workers = min(int(limit), inner.copies)
        self._is_timing = self._max_workers > 1
        self._calls: list[tuple[str, Any]] = []
        self._checksum, self._step_count, self._seconds, self._cpu_seconds = 0, 0, 0.0, 0.0

    def reset(self, seeds: Array) -> Step:
        """Like `Envs.reset`."""
        self._seeds = seeds.copy()
        return self._record("reset", seeds, self._inner.reset(seeds))

    def step(self, actions: Array) -> Step:
        """Like `Envs.step`. The move restarts the episodes of a nondeterministic simulator."""
        if self._is_timing and self._seconds >= TRIAL_SECONDS:
            self._is_timing = False
            if not self._move_to_workers():
                return self._inner.reset(self._seeds)
        if not self._is_timing:
            return self._inner.step(actions)
        start_time, start_cpu_time = time.perf_counter(), time.thread_time()
        step = self._inner.step(actions)
        seconds, step_count = time.perf_counter() - start_time, int((~step.first).sum())
        self._cpu_seconds += time.thread_time() - start_cpu_time
        self._seconds, self._step_count = self._seconds + seconds, self._step_count + step_count
        # One fast step decides, since a busy machine only makes steps slower.
        self._is_timing = seconds >= SLOW_STEP_SECONDS * step_count
        return self._record("step", actions, step)

    def send(self, action: int) -> None:
        """Like `Envs.send`."""
        if self._is_timing:
            self._calls.append(("send", action))
        self._inner.send(action)

    def _record(self, method: str, argument: Array, step: Step) -> Step:
        if self._is_timing:
            self._calls.append((method, argument.copy()))
            self._checksum = _update_checksum(self._checksum, step)
        return step

    def _choose_worker_count(self) -> int:
        is_waiting = self._cpu_seconds < _WAITING_CPU_FRACTION * self._seconds
        cpu_limit = get_cpu_count() * (_WAITING_WORKERS_PER_CPU if is_waiting else 1)
        return min(self._max_workers, cpu_limit, memory.get_available_memory() // _WORKER_BYTES)

    def _move_to_workers(self) -> bool:
        """Replace `inner` if that is possible, and return whether the episodes can continue."""
        worker_count, name = self._choose_worker_count(), self.task.env
        if worker_count < 2:
            return True
        try:
            workers, checksum = self._replay_in_workers(worker_count)
            if not (is_reproduced := checksum == self._checksum):
                # Either no seed determines the results, or this process holds some of their state.
                workers.close()
                workers, second_checksum = self._replay_in_workers(worker_count)
                if second_checksum == checksum:
                    workers.close()
                    log.info(f"{name} gives other results in a new process, so it stays in one")
                    return True
        except Exception as error:
            log.info(
                f"{name} stays in one process, as a worker failed: {format_single_line(error)}"
            )
            return True
        previous, self._inner = self._inner, workers
        with closing(previous):
            if self.task.safe_index is not None:
                previous.send(self.task.safe_index)
        milliseconds = 1000 * self._seconds / max(1, self._step_count)
        log.log(
            logging.DEBUG if self._scored else logging.INFO,
            f"A step of {name} takes {milliseconds:.1f} ms, so its {self.copies} instances now "
            f"run in {worker_count} processes",
        )
        return is_reproduced

    def _replay_in_workers(self, worker_count: int) -> tuple[WorkerEnvs, int]:
        """Return new workers after the recorded calls, and the checksum of their steps."""
        with ExitStack() as on_error:
            workers = WorkerEnvs(
                self.task, self.copies, worker_count, self._watchdog, scored=self._scored
            )
            on_error.callback(workers.close)
            checksum = 0
            for method, argument in self._calls:
                if (step := getattr(workers, method)(argument)) is not None:
                    checksum = _update_checksum(checksum, step)
            on_error.pop_all()
        return workers, checksum


def _update_checksum(checksum: int, step: Step) -> int:
    for array in step:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum
