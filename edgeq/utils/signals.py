"""Handling of SIGINT, SIGTERM and SIGHUP as a request to stop at the next safe point."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any


class StopRequest:
    """A flag that a stop signal sets. An `Event` could deadlock on its lock in a signal handler."""

    def __init__(self) -> None:
        self.is_set = False

    def handle(self, signal_number: int, frame: FrameType | None) -> None:
        """Set the flag. If it is already set, SIGINT raises `KeyboardInterrupt`."""
        if self.is_set and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.is_set = True


class StopRequested(BaseException):
    """Raised by an environment's `reset` or `step` once a stop has been requested."""


_active_requests: list[StopRequest] = []  # global, as signal handlers are


def is_stop_requested() -> bool:
    """Return whether a signal has arrived inside `handle_stop_signals`."""
    return any(request.is_set for request in _active_requests)


def sleep_until(deadline: float) -> None:
    """Sleep until `time.monotonic()` reaches `deadline`, or a stop is requested."""
    while not is_stop_requested() and (seconds := deadline - time.monotonic()) > 0:
        time.sleep(min(seconds, 0.05))


def get_stop_signals() -> list[signal.Signals]:
    """Return SIGINT and SIGTERM, and SIGHUP unless it is ignored, as under `nohup`."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM] + ([] if under_nohup else [signal.SIGHUP])


@contextmanager
def handle_stop_signals() -> Iterator[StopRequest]:
    """Yield a `StopRequest` that the stop signals set. A second Ctrl-C interrupts immediately.

    Outside the main thread no handler is installed.
    """
    request = StopRequest()
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            _active_requests.append(request)
            restore.callback(_active_requests.remove, request)
            for signal_number in get_stop_signals():
                previous = signal.signal(signal_number, request.handle)
                restore.callback(signal.signal, signal_number, previous)
        yield request


_received_signals: list[int] = []


def _raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
    _received_signals.append(signal_number)
    # A second signal, such as one forwarded by the parent, must not interrupt the cleanup.
    if not isinstance(sys.exception(), KeyboardInterrupt):
        raise KeyboardInterrupt


def _restore_default_handlers() -> None:
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is _raise_interrupt:
            signal.signal(signal_number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_default_handlers)


@contextmanager
def unwind_on_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP end the process only after cleanup, unless they have a handler."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, _raise_interrupt)
    try:
        yield
    finally:
        _restore_default_handlers()
        if _received_signals:
            signal.raise_signal(_received_signals[0])


def run_subprocess(
    command: list[str], stdin_text: str = "", **popen_options: Any
) -> tuple[int, str]:
    """Run `command`. On Ctrl-C, terminate it and wait, where `subprocess.run` would kill it.

    Args:
        command: The program and its arguments.
        stdin_text: Written to its standard input.
        **popen_options: Passed to `subprocess.Popen`.

    Returns:
        The exit status, and the standard error if it was piped.
    """
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, **popen_options) as child:
        try:
            stderr = child.communicate(stdin_text)[1]
        except KeyboardInterrupt:
            child.terminate()
            child.communicate()
            raise
    return child.returncode, stderr or ""
