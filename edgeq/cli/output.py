"""Terminal output. Results go to stdout, and progress and logs to stderr, for `--json`."""

import dataclasses
import json
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from edgeq.utils.progress import ProgressCallback
from edgeq.utils.units import format_duration

_LOG_INTERVAL_SECONDS = 10
_BAR_WIDTH = 24


class _StatusLine(logging.Handler):
    """Prints log records and progress: a bar on a terminal, and else a line every 10 s."""

    def __init__(self) -> None:
        super().__init__()
        self._is_terminal = sys.stderr.isatty()
        self._shown_at = time.monotonic()
        self._rate_start: tuple[float, int] | None = None
        self._done = 0

    def emit(self, record: logging.LogRecord) -> None:
        self._write(record.getMessage() + "\n")

    def clear(self) -> None:
        self._write("")

    def _write(self, text: str) -> None:
        with suppress(OSError):  # a full disk or a closed pipe must not stop a robot
            print("\r\x1b[K" * self._is_terminal + text, end="", file=sys.stderr, flush=True)

    def update(self, done: int, total: int | None, note: str) -> None:
        now = time.monotonic()
        if self._rate_start is None or done < self._done:
            self._rate_start = now, done
        self._done = done
        if now - self._shown_at < (0.1 if self._is_terminal else _LOG_INTERVAL_SECONDS):
            return
        self._shown_at = now
        line = f"{done:,} {note}" if total is None else f"{done:,}/{total:,} {note}"
        if total is not None and done > self._rate_start[1]:
            seconds_per_item = (now - self._rate_start[0]) / (done - self._rate_start[1])
            line += f", {format_duration(max(0, total - done) * seconds_per_item)} left"
        if self._is_terminal and total is not None:
            line = ("━" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, "·") + " " + line
        self._write(line if self._is_terminal else line + "\n")


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Show edgeq's logs, and yield a progress callback. Stdout is redirected to stderr."""
    status, logger = _StatusLine(), logging.getLogger("edgeq")
    logger.setLevel(logging.INFO)
    logger.addHandler(status)
    try:
        with redirect_stdout(sys.stderr):
            yield status.update
    finally:
        status.clear()
        logger.removeHandler(status)


def print_result(
    result: Any, as_json: bool, formatter: Callable[[Any], str], **extra: object
) -> None:
    """Print the dataclass `result` through `formatter`, or as JSON with the `extra` keys."""
    fields = dataclasses.asdict(result) | extra
    print(json.dumps(fields, default=str) if as_json else formatter(result))


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as aligned columns: the first to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )
