"""The small files that a loop writes for `edgeq status`."""

import json
import logging
import time
from collections import deque
from contextlib import suppress
from typing import Any

from edgeq.storage.loop_directory import BASE_ID_KEY, STATUS, LoopDirectory
from edgeq.utils.deserialize import convert_json, translate_corruption_errors
from edgeq.utils.errors import EdgeqError

HISTORY_BYTES = 1_000_000  # and one older file of the same size
HISTORY, OLD_HISTORY = "history.jsonl", "history.old.jsonl"
TRIAL_STATE_KEY = "trial_state"
_MAX_PROBLEM_COUNT = 10


def drop_private_keys(report: dict[str, Any]) -> dict[str, Any]:
    """Return `report` without the state that only a restart needs."""
    return {k: value for k, value in report.items() if k not in (TRIAL_STATE_KEY, BASE_ID_KEY)}


def _list_handlers(logger: logging.Logger) -> list[logging.Handler]:
    """Return the handlers that a record of `logger` reaches, in order."""
    inherited = _list_handlers(logger.parent) if logger.propagate and logger.parent else []
    return logger.handlers + inherited


class StatusWriter(logging.Handler):
    """Writes a loop's latest report and a bounded history of them in `directory`.

    As a logging handler it collects the warnings for `Status.problems`, from any thread.
    """

    def __init__(self, directory: LoopDirectory) -> None:
        super().__init__(logging.WARNING)
        self._directory = directory.path
        self._problems = deque[str](maxlen=_MAX_PROBLEM_COUNT)
        # A service restarts at once, and the cause must outlive the restart.
        with suppress(OSError, EdgeqError), translate_corruption_errors(directory.path):
            stored = json.loads((directory.path / STATUS).read_bytes())["problems"]
            self._problems += convert_json(stored, list[str])

    def emit(self, record: logging.LogRecord) -> None:
        """Add `record` to the problems."""
        self.add_problem(record.getMessage())
        # Any handler turns off logging's default output to stderr, and this one prints nothing.
        handlers = _list_handlers(logging.getLogger(record.name))
        is_unconfigured = all(isinstance(handler, StatusWriter) for handler in handlers)
        if is_unconfigured and self in handlers[:1] and logging.lastResort:
            logging.lastResort.handle(record)

    def add_problem(self, problem: str) -> None:
        """Add `problem`, with the local time, to the following reports."""
        self._problems.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {problem}")

    def write(self, report: dict[str, Any]) -> None:
        """Replace the status file with `report`, and append it to the history."""
        partial, history = self._directory / ".status.partial", self._directory / HISTORY
        partial.write_text(json.dumps(report | {"problems": list(self._problems)}))
        partial.replace(self._directory / STATUS)
        if history.exists() and history.stat().st_size > HISTORY_BYTES:
            history.replace(self._directory / OLD_HISTORY)
        with history.open("a") as file:
            print(json.dumps(drop_private_keys(report)), file=file)
