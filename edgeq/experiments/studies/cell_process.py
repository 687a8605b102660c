"""Running one cell in its own process, on this machine or on a cluster's worker."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from edgeq.experiments.results.cells import Cell
from edgeq.experiments.results.records import Outcome
from edgeq.utils.files import write_atomically

REQUEST, OUTCOME, BUNDLE, LOG = "request.json", "outcome.json", "model.edgeq", "log.txt"
DEMOS, TEACHER, EXPERT = "given.demos", "teacher.edgeq", "expert.edgeq"
_WORKER_MODULE = "edgeq.experiments.studies.worker"


@dataclass(frozen=True)
class Request:
    """A cell's `name` and definition, its `memory` limit in bytes, and torch's `device`."""

    name: str
    cell: Cell
    memory: int
    device: str | None = None


def run_cell_process(
    request: Request,
    directory: Path,
    inputs: Mapping[str, bytes],
    should_stop: Callable[[], bool],
    cores: Collection[int],
) -> Outcome | None:
    """Run a cell and return its outcome, or None if it was stopped.

    Args:
        request: The cell.
        directory: Its work directory.
        inputs: Files to write there first, by name. A missing parent's bundle is trained again.
        should_stop: Polled twice a second.
        cores: The CPUs that the process may use.
    """
    for name, content in {REQUEST: msgspec.json.encode(request), **inputs}.items():
        with write_atomically(directory / name) as file:
            file.write(content)
    command = [sys.executable, "-P", "-u", "-m", _WORKER_MODULE, str(directory.absolute())]
    with (
        (directory / LOG).open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        ) as process,  # exiting closes its stdin, which stops it, and waits
    ):
        os.sched_setaffinity(process.pid, cores)
        while process.poll() is None and not should_stop():
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    if process.returncode == 0:
        return msgspec.json.decode((directory / OUTCOME).read_bytes(), type=Outcome)
    if should_stop():
        return None
    if process.returncode < 0:
        return Outcome(problem=f"its process was ended: {signal.strsignal(-process.returncode)}")
    last_line = (directory / LOG).read_text(errors="replace").strip().rpartition("\n")[2]
    return Outcome(problem=last_line.removeprefix("edgeq: "))
