"""A thread that detects a stalled policy and interrupts a hung call to an environment."""

import math
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto

from edgeq.utils.signals import is_stop_requested

# Timeouts in seconds. With a control rate, the first three last `MIN_PERIODS` at least.
STALL_SECONDS = 0.5  # between two steps
REAL_TIME_STEP_SECONDS = 5.0
SHUTDOWN_SECONDS = 10.0  # for the safe action, and again for `close`, after a failure or a stop
STEP_SECONDS = 60.0  # without a control rate
STOP_SECONDS = 2.0  # for a call in progress when a stop is requested
MIN_PERIODS = 4
_POLL_SECONDS = 0.125
_INTERRUPT_SIGNAL = signal.SIGURG  # otherwise unused, and ignored if it arrives late


class Activity(Enum):
    """What the control thread is doing."""

    PAUSED = auto()
    DECIDING = auto()  # the environment is idle, so the watchdog thread may call it
    STEPPING = auto()
    RESETTING = auto()  # has no timeout, since it may wait for a person
    STOPPING = auto()  # sending the safe action
    CLOSING = auto()


class CallTimeoutError(BaseException):
    """Raised inside a hung call. The environment's `except Exception` must not catch it."""


class Watchdog:
    """Times the activities of the thread that created it. Only a main thread can be interrupted.

    Args:
        hz: The control rate, or None. A policy can stall only if there is one.
        step_timeout: Seconds that one `step` may take, or None for the default.
    """

    def __init__(self, hz: float | None, step_timeout: float | None) -> None:
        self._min_seconds = MIN_PERIODS / hz if hz else 0.0
        self._stall_timeout = max(STALL_SECONDS, self._min_seconds) if hz else math.inf
        default_timeout = max(REAL_TIME_STEP_SECONDS, self._min_seconds) if hz else STEP_SECONDS
        self.step_timeout = step_timeout or default_timeout
        self.has_failed = False
        self.on_healthy: Callable[[], None] = lambda: None  # called at each poll with no overrun
        self._control_thread, self._lock = threading.current_thread(), threading.RLock()
        self._state, self._stop_time = (Activity.PAUSED, 0.0), math.inf
        self._cleanup: ExitStack | None = None

    def start(self, on_stall: Callable[[], None]) -> None:
        """Start the thread, once. It calls `on_stall` while `begin` blocks the control thread."""
        if self._cleanup is not None:
            return
        self._cleanup, finished = ExitStack(), threading.Event()
        if self._control_thread is threading.main_thread():
            previous = signal.signal(_INTERRUPT_SIGNAL, self._interrupt)
            self._cleanup.callback(signal.signal, _INTERRUPT_SIGNAL, previous)

        def poll_until_finished() -> None:
            self._poll(on_stall)
            while not finished.wait(_POLL_SECONDS):
                self._poll(on_stall)

        thread = threading.Thread(target=poll_until_finished, name="edgeq-watchdog", daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(finished.set)

    def begin(self, activity: Activity) -> None:
        """Restart the timer for `activity`."""
        with self._lock:
            self._state = activity, time.monotonic()

    def close(self) -> None:
        """Stop the thread and restore the signal handler."""
        if self._cleanup is not None:
            self._cleanup.close()

    def _poll(self, on_stall: Callable[[], None]) -> None:
        if is_stop_requested():
            self._stop_time = min(self._stop_time, time.monotonic())
        with self._lock:
            if not self._is_overdue():
                self.on_healthy()
            elif self._state[0] is Activity.DECIDING:
                stalled_state = self._state
                on_stall()
                self._state = stalled_state  # overdue until the control thread returns
            else:
                signal.pthread_kill(self._control_thread.ident or 0, _INTERRUPT_SIGNAL)

    def _is_overdue(self) -> bool:
        (activity, start_time), now = self._state, time.monotonic()
        in_episode = activity in (Activity.STEPPING, Activity.RESETTING)
        if in_episode and now - max(start_time, self._stop_time) > STOP_SECONDS:
            return True
        return now - start_time > self._get_timeout(activity)

    def _get_timeout(self, activity: Activity) -> float:
        is_shutdown = activity in (Activity.STOPPING, Activity.CLOSING)
        if is_shutdown and (self.has_failed or is_stop_requested()):
            return max(SHUTDOWN_SECONDS, self._min_seconds)
        timeouts = {
            Activity.DECIDING: self._stall_timeout,
            Activity.STEPPING: self.step_timeout,
            Activity.STOPPING: max(STEP_SECONDS, self.step_timeout),
        }
        return timeouts.get(activity, math.inf)

    def _interrupt(self, *_: object) -> None:
        # The call may have returned since the signal was sent.
        if self._state[0] is not Activity.DECIDING and self._is_overdue():
            self._state, self.has_failed = (self._state[0], time.monotonic()), True
            raise CallTimeoutError
