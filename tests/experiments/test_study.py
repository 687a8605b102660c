"""Study files, and real studies of toy tasks on this machine and on a real Dask cluster."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from distributed import LocalCluster
from helpers import CATCH, ROOT, cli, cli_json, in_process, start, wait_for

import edgeq
from edgeq import EdgeqError
from edgeq.config.presets import PRESETS
from edgeq.experiments.results.records import Outcome
from edgeq.experiments.results.study_directory import StudyDirectory, read_cell
from edgeq.experiments.studies import cluster, executors, worker
from edgeq.experiments.studies.cell_process import Request
from edgeq.experiments.studies.grid import Grid
from edgeq.experiments.studies.study_file import read_study_file
from edgeq.utils.files import is_locked
from edgeq.utils.units import MIB

TOY = f"""
env = "{CATCH}"
steps = 480
buffer = 300
copies = 8
learning_starts = 200
update_every = 16
color = false
augment = false
action_history = false
episodes = 4
seeds = 1
"""


def cells_of(text, **changes):
    Path("mine.toml").write_bytes(text.encode())
    return Grid(read_study_file("mine.toml", changes)).cells


def outcomes(directory="out"):
    return {
        path.stem: read_cell(path).outcome
        for path in StudyDirectory(Path(directory)).list_cell_files()
    }


def test_paper_is_the_papers_protocol_and_paper_small_a_twentieth_of_its_buffers():
    paper = [cell for cell in Grid(read_study_file("paper", {})).cells if not cell.timed]
    assert {(c.task.env, c.settings.steps) for c in paper} == {
        ("Pong", 5e6),
        ("SpaceInvaders", 1e7),
    }
    assert Counter(cell.settings.buffer for cell in paper) == {1e6: 20, 250_000: 20, 50_000: 20}
    assert paper[0].settings == replace(PRESETS["paper"], buffer=1_000_000)
    small = Grid(read_study_file("paper-small", {})).cells
    assert Counter(cell.kind for cell in small) == {"trained": 51, "on the device": 18, "timed": 18}
    assert {cell.settings.buffer for cell in small} == {50_000, 12_500, 2_500}
    flicker = Grid(read_study_file("flicker", {"seeds": 1})).cells
    assert [(c.settings.state, c.settings.depth, c.task.shifts.flicker) for c in flicker] == [
        *(("stack", depth, 0.5) for depth in (1, 4, 10)),
        ("recurrent", 10, 0.5),
    ]


def test_cells_come_seed_by_seed_once_each_with_parents_first_and_timings_last():
    cells = cells_of(
        f"""{TOY}
        [[also]]
        timed = true
        [[also]]
        state = ["stack", "diff"]
        device.delay = 1
        """,
        seeds=2,
    )
    seed = [
        ("trained", "stack"),
        ("on the device", "stack"),
        ("trained", "diff"),
        ("on the device", "diff"),
    ]
    assert [(c.kind, c.settings.state) for c in cells] == [*seed, *seed, *[("timed", "stack")] * 2]
    assert [cell.seed for cell in cells] == [0, 0, 0, 0, 1, 1, 1, 1, 0, 1]
    assert len({cell.name for cell in cells}) == len(cells)


def test_a_file_reads_the_same_however_it_is_saved_or_spelled():
    plain = cells_of('env = "SpaceInvaders"\nbuffer = 12500\nn_step = 3\nsticky = 0.25\nseeds = 2')
    typed = (
        '\ufeffEnv = "space-invaders"\r\nbuffer = "12.5K"\r\nn-step = "3"\r\nsticky = "0.25"\r\n'
    )
    assert cells_of(typed + "seed = [0, 1]") == plain


def test_a_byte_budget_alone_decides_the_buffers_size():
    (cell,) = cells_of(TOY.replace("buffer = 300", 'buffer_bytes = "20MiB"'))
    assert (cell.settings.buffer, cell.settings.buffer_bytes) == (480, 20 * MIB)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing yet", "is empty"),
        ("buffer = 50k", "line 1"),
        ('bufer = "50k"', "did you mean 'buffer'"),
        ('state = "stack, diff"', "unknown state"),
        ("state = []", "no values"),
        ('[also]\nstate = "diff"', "double brackets"),
        ("[device]\ndelai = 1", "did you mean 'device.delay'"),
        ('[device]\nmodel = "missing.edgeq"', "does not exist"),
        ('state = "recurrent"\n[device]', "cannot learn there"),
        ("timed = true\n[device]", "leave out"),
        ('sticky = "0,25"', "must be a number"),
        ("delay = 1.5", "whole number"),
        ("buffer = 3", "too small"),
        ('env = "Pnog"', "did you mean 'Pong'"),
        ("state = " + "[" * 5000, "write TOML"),
        ("#" * 200_000, "larger than"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_file_is_refused_before_anything_is_written(text, message):
    Path("mine.toml").write_text(text)
    with pytest.raises(EdgeqError, match=message):
        edgeq.study("mine.toml")
    assert not Path("runs").exists()


def test_a_bundle_in_a_study_file_imports_nothing_that_the_file_does_not_name(catch_bundle):
    with pytest.raises(EdgeqError, match="give it as env"):
        cells_of(f'device.model = "{catch_bundle}"')
    assert len(cells_of(f'env = "{CATCH}"\ndevice.model = "{catch_bundle}"')) == 3


def test_the_plan_costs_more_for_more_work_and_writes_nothing(tmp_path):
    Path("mine.toml").write_text('steps = ["100k", "10M"]\nbuffer = "100k"\nstorage = "states"')
    short, long = edgeq.study("mine.toml", plan=True, seeds=1).cells
    assert long.estimated_seconds > 20 * short.estimated_seconds
    assert long.estimated_bytes > 100_000 * 56_448
    assert not Path("runs").exists()


@pytest.mark.parametrize("device", [None, "cuda"])
def test_the_device_reaches_training_only_if_given_and_is_no_part_of_a_cell(device, monkeypatch):
    calls = []

    def train(**arguments):
        calls.append(arguments)
        raise EdgeqError("not trained")

    def run_in_process(request, directory, *_):
        with pytest.raises(EdgeqError, match="not trained"):
            worker.run_cell(request, directory)
        return Outcome(problem="not trained")

    monkeypatch.setattr(edgeq, "train", train)
    monkeypatch.setattr(executors, "run_cell_process", run_in_process)
    cells = cells_of(TOY + "[[also]]\ntimed = true")
    result = edgeq.study("mine.toml", device=device)
    assert [call.get("device", "absent") for call in calls] == [device or "absent"] * 2
    assert result.path == Path("runs/study-mine")
    assert [status.name for status in result.cells] == [cell.name for cell in cells]


def test_a_device_table_is_still_the_files_key_and_an_unknown_device_is_refused():
    cells_of(TOY + "[device]")
    assert "device-200" in edgeq.study("mine.toml", plan=True, device={"buffer": 200}).cells[1].name
    assert "unknown device 'gpu'" in in_process("study", "mine.toml", "--device", "gpu").stderr


def test_cells_wait_for_memory_and_for_cores(monkeypatch):
    monkeypatch.setattr("edgeq.utils.memory.get_available_memory", lambda: 1000)
    monkeypatch.setattr(
        executors, "run_cell_process", lambda _, __, ___, stop, cores: wait_until(stop, cores)
    )

    def wait_until(stop, cores):
        while not stop():
            time.sleep(0.01)
        return cores

    def started(needs, jobs):
        machine = executors.LocalExecutor(jobs)
        futures = [machine.start(executors.Job(Request("", None, n), None, {})) for n in needs]
        machine.close()
        return [future.result() for future in futures if future]

    assert len(started([600, 600, 600], jobs=3)) == 1
    assert len(started([5000], jobs=3)) == 1
    first, second = started([100, 100, 100], jobs=2)
    assert {*first, *second} == os.sched_getaffinity(0)


def test_cells_fit_in_a_dask_workers_memory_limit(monkeypatch):
    running, concurrent_counts = [], []

    def run_cell(request, directory, *_):
        running.append(request)
        time.sleep(1)  # so that a second cell would overlap, if the worker admitted it
        concurrent_counts.append(len(running))
        running.remove(request)
        (directory / "log.txt").touch()
        return Outcome()

    monkeypatch.setattr(cluster, "run_cell_process", run_cell)
    monkeypatch.setattr("edgeq.utils.memory.get_available_memory", lambda: 2**40)
    monkeypatch.setattr("edgeq.utils.memory.get_rss_bytes", lambda: 100 * MIB)  # the worker's
    cell = next(iter(cells_of(TOY)))
    options = {
        "processes": False,
        "n_workers": 1,
        "threads_per_worker": 2,
        "host": "tcp://127.0.0.1",
    }
    with (
        LocalCluster(memory_limit="4GiB", dashboard_address="127.0.0.1:0", **options) as local,
        closing(cluster.Cluster(local.scheduler_address)) as place,
    ):
        requests = [Request("cell", cell, size_gib * 2**30) for size_gib in (3, 3, 5)]
        futures = [place.start(executors.Job(request, Path(), {})) for request in requests]
        problems = [future.result().problem for future in futures]
    assert concurrent_counts == [1, 1]
    assert not any(problems[:2])
    assert "memory limit is 4.0 GiB; start the workers with --memory-limit" in problems[2]


def test_a_study_survives_a_kill_shows_a_failure_and_takes_more_seeds(tmp_path):
    Path("mine.toml").write_text(
        f"""{TOY}
        [[also]]
        env = "fake_envs:Fragile-v0"
        timed = true
        [[also]]
        device = {{ delay = 1, buffer = 200, steps = 300 }}
        """
    )
    Path("broken").touch()
    command = ("study", "mine.toml", "--out", "out")
    process = start(*command, cwd=tmp_path)
    wait_for(lambda: any(Path().glob("out/work/*/run/metrics.csv")), process)
    process.kill()
    assert "3 of 3 cells to run" in process.communicate()[1]
    (run,) = Path().glob("out/work/*/run")
    while is_locked(run):  # its cell stops by itself
        time.sleep(0.05)
    assert outcomes() == {}

    failed = cli(*command, cwd=tmp_path)
    assert failed.returncode == 1
    assert "failed: RuntimeError: the <b>camera</b> fell off" in failed.stdout
    trained, learned, timed = outcomes().values()
    assert "Resuming" in (run.parent / "log.txt").read_text()
    assert {len(each) for each in (*trained.run.scores.values(), trained.run.random_scores)} == {4}
    assert [(m.storage, m.buffer, m.act_us) for m in trained.run.measurements] == [
        (storage, 300, None) for storage in ("compressed", "frames", "states")
    ]
    assert (learned.loop.task.shifts.delay, learned.loop.size, learned.loop.steps) == (
        1,
        "200",
        300,
    )
    assert learned.loop.peak_bytes < 200 * MIB  # so it had no torch
    assert edgeq.report("out").problems[0][1] == timed.problem

    Path("broken").unlink()
    Path("mine.toml").write_text(Path("mine.toml").read_text().rpartition("[[also]]")[0])
    before = {path: path.stat().st_mtime_ns for path in Path().glob("out/cells/catch*")}
    result = cli_json(*command, "--seeds", 2, cwd=tmp_path)
    assert [cell["status"] for cell in result["cells"]] == ["done"] * 4
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert sum(bool(each.timing) for each in outcomes().values()) == 2
    with pytest.raises(EdgeqError, match="holds the study 'mine'"):
        edgeq.study("flicker", out="out")


def test_a_cluster_with_no_shared_disk_finishes_after_a_worker_is_killed(tmp_path, catch_bundle):
    def dask(*arguments, cwd):
        (directory := tmp_path / cwd).mkdir()
        command = [
            sys.executable,
            "-m",
            "dask",
            *arguments,
            "--host",
            "127.0.0.1",
            "--no-dashboard",
        ]
        command += ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", tmp_path / "address"]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "TMPDIR": str(directory)}
        process = subprocess.Popen(
            command, cwd=directory, env=environment, stderr=subprocess.DEVNULL
        )
        running.callback(process.wait)
        running.callback(process.kill)
        return process

    Path("mine.toml").write_text(
        f"""{TOY}
        [[also]]
        device = {{ model = "{catch_bundle}", brightness = [0, 5], buffer = 200, steps = 300 }}
        """
    )
    with ExitStack() as running:
        scheduler = dask("scheduler", "--port", "0", cwd="scheduler")
        wait_for(lambda: Path("address").exists() and Path("address").stat().st_size, scheduler)
        workers = {n: dask("worker", "--nthreads", "1", "--no-nanny", cwd=n) for n in ("a", "b")}
        address = json.loads(Path("address").read_text())["address"]
        process = start("study", "mine.toml", "--out", "out", "--cluster", address, cwd=tmp_path)
        wait_for(lambda: any(Path().glob("[ab]/**/log.txt")), process)
        workers[next(Path().glob("[ab]/**/log.txt")).parts[0]].send_signal(signal.SIGKILL)
        out, err = process.communicate(timeout=300)
    assert "3 of 3 cells are done" in out, err
    (bundle,) = Path().glob("out/work/*/model.edgeq")
    assert edgeq.doctor(bundle).healthy
    assert not any(Path().glob("out/work/*/run"))
    assert all(np.mean(each.loop.frozen_scores) > 0 for each in outcomes().values() if each.loop)
