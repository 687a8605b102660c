"""A run's learning curve, as CSV and for TensorBoard."""

import csv
import io
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from edgeq.storage.metrics_file import NAME, read_metrics
from edgeq.utils.files import make_directory, write_atomically


class Metrics:
    """Appends rows to `metrics.csv` and to TensorBoard.

    Args:
        directory: The run's directory.
        columns: The column names. The first is the step or round count.
        completed: Stored rows past this count are dropped, since a resumed run repeats them.
    """

    def __init__(self, directory: Path, columns: Sequence[str], completed: int) -> None:
        self._path = directory / NAME
        rows = [row for row in read_metrics(self._path) if row.get(columns[0], 0) <= completed]
        self._columns = [*dict.fromkeys([*columns, *(name for row in rows for name in row)])]
        writer = self._create_writer(text := io.StringIO())
        writer.writeheader()
        writer.writerows(rows)
        with write_atomically(self._path) as file:
            file.write(text.getvalue().encode())
        # SummaryWriter's own thread would end in a traceback on a full disk.
        make_directory(log_directory := directory.absolute() / "tensorboard")
        self._tensorboard = RecordWriter(f"{log_directory}/events.out.tfevents.{time.time():.6f}")
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=completed + 1, session_log=SessionLog(status=SessionLog.START))

    def _write_event(self, **fields: Any) -> None:
        self._tensorboard.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def _create_writer(self, file: TextIO) -> "csv.DictWriter[str]":
        return csv.DictWriter(file, self._columns, lineterminator="\n")

    def add(self, **row: float | None) -> None:
        """Append `row`, by column name. None leaves a cell empty."""
        values = {name: round(value, 6) for name, value in row.items() if value is not None}
        with self._path.open("a", encoding="utf-8", newline="") as file:
            self._create_writer(file).writerow(values)
        count = values.pop(self._columns[0])
        for name, value in values.items():
            self._write_event(step=count, summary=scalar(name, value))
        self._tensorboard.flush()

    def close(self) -> None:
        """Flush and close TensorBoard's writer."""
        self._tensorboard.close()
