"""The side of `WorkerEnvs` that runs in each worker process."""

import multiprocessing
import pickle
import signal
import traceback
from typing import Any, NamedTuple

import gymnasium

from edgeq.envs.base import Task
from edgeq.envs.gym import GymEnvs
from edgeq.envs.safety import SafetyWrapper
from edgeq.envs.watchdog import Watchdog
from edgeq.utils.errors import format_user_traceback


class Failure(NamedTuple):
    """An exception in a worker, with the tracebacks that pickling it would lose."""

    error: Exception
    traceback: str
    user_traceback: str


class WorkerRequest(NamedTuple):
    """What every worker opens.

    Attributes:
        task: The task, with its safe action.
        scored: Whether to give episodes a time limit if they have none.
        step_timeout: The seconds that one `step` of one instance may take.
        pickled_spec: The registration of an id that names no module, or else None.
    """

    task: Task
    scored: bool
    step_timeout: float
    pickled_spec: bytes | None


class EnvGroup(gymnasium.Env[Any, Any]):
    """Some of the parallel environments, as one sub-environment of an `AsyncVectorEnv`.

    It has a watchdog and a safe stop of its own, so it stops its instances even if the parent
    process is killed. It opens nothing until asked, since the parent constructs one too.

    Args:
        indices: Which of the parallel environments it holds.
    """

    observation_space = action_space = gymnasium.spaces.Discrete(1)  # `execute` carries the data

    def __init__(self, indices: range) -> None:
        self._indices = slice(indices.start, indices.stop)
        self._copies = len(indices)
        self._envs: SafetyWrapper | None = None
        self._is_exiting = False

    def execute(self, method: str, *arguments: Any) -> Any:
        """Call `open`, or `method` of `Envs` with this group's part of each array in `arguments`.

        An exception is returned as a `Failure`: raising it would end the worker.
        """
        try:
            if method == "open":
                return self._open(*arguments)
            return getattr(self._envs, method)(*(array[self._indices] for array in arguments))
        except Exception as error:
            return Failure(
                _make_picklable(error), traceback.format_exc(), format_user_traceback(error)
            )

    def _open(self, request: WorkerRequest) -> None:
        multiprocessing.current_process().daemon = False  # a simulator may start processes
        # A terminal signals the whole process group, and the parent decides what follows. Unlike
        # SIG_IGN, a handler is not inherited by the simulator's own processes.
        for signal_number in (signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                signal.signal(signal_number, lambda *_: None)
        signal.signal(signal.SIGTERM, self._exit)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        if request.pickled_spec is not None:
            gymnasium.registry[request.task.env] = pickle.loads(request.pickled_spec)()
        watchdog = Watchdog(None, request.step_timeout)
        envs = GymEnvs(request.task, self._copies, watchdog, scored=request.scored)
        self._envs = SafetyWrapper(envs, None, watchdog, is_emulator=False)

    def _exit(self, *_: object) -> None:
        """Unwind to the worker's `finally`, which calls `close`. Nothing interrupts that."""
        if not self._is_exiting:
            self._is_exiting = True
            raise SystemExit

    def close(self) -> None:
        """Send the safe action if it is due, and close the instances."""
        self._is_exiting = True
        if self._envs is not None:
            self._envs.close()


def _make_picklable(error: Exception) -> Exception:
    try:
        copied: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copied
