"""Parallel environments in worker processes, on Gymnasium's `AsyncVectorEnv`."""

import functools
import itertools
import multiprocessing.connection
import pickle
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv
from gymnasium.vector.utils import CloudpickleWrapper

from edgeq.envs.base import Envs, Step, Task
from edgeq.envs.watchdog import SHUTDOWN_SECONDS, Activity, Watchdog
from edgeq.envs.worker import EnvGroup, Failure, WorkerRequest
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, attach_user_traceback

WORKERS_VARIABLE = "EDGEQ_MAX_WORKERS"
_POLL_SECONDS = 0.25


class WorkerExitError(EdgeqError):
    """A worker process ended without being asked to."""


class WorkerEnvs(Envs):
    """Steps `copies` instances in `worker_count` processes, which also preprocess. See `Envs`.

    Args:
        task: The task, with its safe action.
        copies: The number of instances.
        worker_count: The number of processes, at most `copies`.
        watchdog: Interrupts a wait after a stop request. Each worker applies its step timeout.
        scored: Whether to give episodes a time limit if they have none.

    Raises:
        WorkerExitError: A worker died. A worker's exception is raised as it is.
    """

    def __init__(
        self, task: Task, copies: int, worker_count: int, watchdog: Watchdog, *, scored: bool
    ) -> None:
        self.task, self.copies, self._watchdog = task, copies, watchdog
        request = WorkerRequest(task, scored, watchdog.step_timeout, _pickle_spec(task))
        bounds = [copies * index // worker_count for index in range(worker_count + 1)]
        groups = [functools.partial(EnvGroup, range(*pair)) for pair in itertools.pairwise(bounds)]
        watchdog.begin(Activity.RESETTING)
        with _isolate_new_processes():  # spawned, since a fork would copy torch's locks
            self._vector_env = AsyncVectorEnv(groups, shared_memory=False, context="spawn")
        self._is_synchronized = True  # every request so far has had its replies
        with ExitStack() as on_error:
            on_error.callback(self._release_workers)
            self._call("open", request)
            on_error.pop_all()

    def reset(self, seeds: Array) -> Step:
        """Start an episode in every instance, from the (copies,) integer `seeds`."""
        return self._advance("reset", seeds)

    def step(self, actions: Array) -> Step:
        """Apply the (copies,) `actions`. An instance whose episode has ended is reset instead."""
        return self._advance("step", actions)

    def _advance(self, method: str, argument: Array) -> Step:
        self._watchdog.begin(Activity.RESETTING)  # no timeout: a worker times each instance
        return Step(*map(np.concatenate, zip(*self._call(method, argument), strict=True)))

    def send(self, action: int) -> None:
        """Send the task's safe action, which `action` must be."""
        assert action == self.task.safe_index
        if self._is_synchronized:
            self._call_unless_terminated("pause")
        else:
            self._terminate_workers()

    def get_image(self) -> Array:
        """Return the latest image of instance 0, as uint8 RGB or gray."""
        image: Array = self._call("get_image")[0]
        return image

    def close(self) -> None:
        """Close every instance, and end the workers."""
        try:
            if self._is_synchronized:
                self._call_unless_terminated("close")
        finally:
            self._release_workers()

    def _call_unless_terminated(self, method: str) -> None:
        """A worker that exits on SIGTERM has sent the safe action and closed its instances."""
        try:
            self._call(method)
        except WorkerExitError:
            if self._find_crash_code() is not None:
                raise

    def _call(self, method: str, *arguments: Any) -> tuple[Any, ...]:
        """Return each worker's result of `EnvGroup.execute`."""
        self._is_synchronized = False
        try:
            self._vector_env.call_async("execute", method, *arguments)
            self._wait_for_replies()
            replies = self._vector_env.call_wait()
        except (EOFError, ConnectionError):
            raise self._explain_exit() from None
        self._is_synchronized = True
        for reply in replies:
            if isinstance(reply, Failure):
                reply.error.add_note(f"In a worker process:\n{reply.traceback}")
                attach_user_traceback(reply.error, reply.user_traceback)
                raise reply.error
        return replies

    def _wait_for_replies(self) -> None:
        """Raise `EOFError` if a worker dies, even if a child of it keeps the pipe open."""
        pending = set(self._vector_env.parent_pipes)
        while pending:
            pending.difference_update(multiprocessing.connection.wait(pending, _POLL_SECONDS))
            if not all(process.is_alive() for process in self._vector_env.processes):
                raise EOFError

    def _explain_exit(self) -> WorkerExitError:
        self._terminate_workers()
        if (code := self._find_crash_code()) is None:
            return WorkerExitError(f"a worker process of {self.task.env} was terminated")
        cause = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit status {code}"
        return WorkerExitError(
            f"a worker process of {self.task.env} ended ({cause}); check the simulator and the "
            f"free memory, or set {WORKERS_VARIABLE}=0 to step it in this process"
        )

    def _find_crash_code(self) -> int | None:
        """A second SIGTERM may reach a worker after it has closed, while Python exits."""
        codes = (process.exitcode for process in self._vector_env.processes)
        return next((code for code in codes if code and code != -signal.SIGTERM), None)

    def _terminate_workers(self) -> None:
        """On SIGTERM a worker interrupts its call, sends the safe action, and closes."""
        self._is_synchronized = False
        for process in self._vector_env.processes:
            process.terminate()
        deadline = time.monotonic() + 2 * SHUTDOWN_SECONDS
        for process in self._vector_env.processes:
            process.join(max(0, deadline - time.monotonic()))

    def _release_workers(self) -> None:
        """`AsyncVectorEnv.close` would wait forever for a hung worker, and fail on a dead one."""
        vector_env = self._vector_env
        try:
            self._terminate_workers()
        finally:
            for process, pipe in zip(vector_env.processes, vector_env.parent_pipes, strict=True):
                process.kill()
                process.join()
                pipe.close()
            vector_env.closed = True
            vars(vector_env).pop("error_queue", None)  # an exit by signal would leak its semaphores


def _pickle_spec(task: Task) -> bytes | None:
    """Pickle by value whatever the caller's script defines, since a worker does not run it."""
    if task.needs_import:
        return None
    spec = gymnasium.spec(task.env)
    return pickle.dumps(CloudpickleWrapper(lambda: spec))


@contextmanager
def _isolate_new_processes() -> Iterator[None]:
    """Keep a spawned process from running the caller's script, and from Ctrl-C while it starts.

    A script that calls `train` need not have an `if __name__ == "__main__"` guard.
    """
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
