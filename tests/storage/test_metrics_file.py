"""A metrics.csv that was edited in a spreadsheet."""

import threading
from contextlib import closing
from pathlib import Path

import pytest
from released import unpack
from tensorboardX.record_writer import RecordWriter

from edgeq import EdgeqError
from edgeq.experiments.reports.sources import gather
from edgeq.storage.metrics_file import read_metrics
from edgeq.training.metrics import Metrics

HEADER = "steps,seconds,score,transitions\n"
ROWS = ["2000,1.5,-3.0,1900\n", "4000,2.5,7.0,3800\n", "10000,6.5,2.0,9500\n"]
EDITS = {
    "descending": [HEADER, *reversed(ROWS)],
    "by score": [HEADER, ROWS[1], ROWS[2], ROWS[0]],
    "header sorted too": sorted([HEADER, *ROWS]),
    "title": ["My run,,,\n", "\n", HEADER, *ROWS],
}


@pytest.mark.parametrize("edit", EDITS)
def test_row_order_changes_neither_a_report_nor_a_resume(edit):
    unpack("release-0.2.0.tar.xz")
    (path := Path("run/metrics.csv")).write_text("".join(EDITS[edit]))
    (run,) = gather(["run"]).runs
    assert (run.steps, run.seconds, run.transitions) == (10_000, 6.5, 9500)
    assert run.curve == [(2000, -3), (4000, 7), (10_000, 2)]
    Metrics(path.parent, HEADER.strip().split(","), completed=4000).close()
    assert path.read_text() == HEADER + ROWS[0] + ROWS[1]


def test_rounds_with_equal_steps_are_ordered_by_round():
    (path := Path("metrics.csv")).write_text(f"round,{HEADER}10,0,9,1,50\n2,0,3,4,50\n")
    assert [row["round"] for row in read_metrics(path)] == [2, 10]


def test_a_row_without_steps_is_refused_with_its_line_number():
    (path := Path("metrics.csv")).write_text(f"{HEADER}{ROWS[0]}\n,3.5,2,5066\n")
    with pytest.raises(EdgeqError, match="line 4: the steps cell is empty"):
        read_metrics(path)


def test_a_header_in_words_names_the_same_column():
    (path := Path("metrics.csv")).write_text(f"TD Error,{HEADER}0.5,{ROWS[0]}")
    assert read_metrics(path)[0]["td_error"] == 0.5


def test_a_full_disk_under_tensorboard_raises_in_the_caller_and_leaves_no_thread(monkeypatch):
    monkeypatch.setattr("edgeq.training.metrics.RecordWriter", lambda _: RecordWriter("/dev/full"))
    threads = threading.enumerate()
    with (
        pytest.raises(OSError, match="No space"),
        closing(Metrics(Path(), ["steps", "x"], 0)) as log,
    ):
        log.add(steps=1, x=0.5)
    assert threading.enumerate() == threads
