"""What `edgeq run --learn` achieves: recovery, steadiness, memory and deadlines.

Usage, from the checkout: python benchmarks/on_device.py [PATTERN...]

Patterns, such as "delay 1, seed 1" or "^kills", choose rows by name. Rows already in
profiles/on-device.json are not run again, and an interrupted row resumes.
"""

import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from common import CAMERA, PONG, Results, chosen, edgeq, summarize

from edgeq.storage.loop_directory import LoopDirectory

WORK = Path("runs", "on-device")
RETURN_STEPS = 10_000
# The options that give each task its original conditions.
ORIGINAL = {"Pong": ("--delay", 0), "camera": ("--env", CAMERA)}
SHIFTS = {
    "no shift": (),
    "delay 1": ("--delay", 1),
    "delay 2": ("--delay", 2),
    "permuted actions": ("--env", "benchmarks.device_tasks:PermutedActions-v0"),
    "inverted image": ("--env", "benchmarks.device_tasks:InvertedImage-v0"),
}


class Experiment(NamedTuple):
    """Rows of learning, one for each seed. The defaults were chosen on seeds 0, 1, and 100 up."""

    task: str
    shift: str
    buffer: str
    steps: int
    seed_count: int
    removal_count: int = 0  # the seeds that go on without the shift
    has_demos: bool = False

    @property
    def name(self) -> str:
        buffer = [f"buffer {self.buffer}"] * (self.shift == "no shift")
        return ", ".join([self.task, self.shift, *buffer, *["demos"] * self.has_demos])


EXPERIMENTS = [
    *(
        Experiment(task, "no shift", buffer, 100_000, 1)
        for task in ORIGINAL
        for buffer in ("2k", "10k", "50k")
    ),
    Experiment("Pong", "delay 1", "10k", 75_000, 8, 3),
    Experiment("Pong", "delay 2", "10k", 150_000, 3),
    Experiment("camera", "permuted actions", "10k", 40_000, 3, 1),
    Experiment("camera", "inverted image", "10k", 40_000, 3, 1),
    Experiment("camera", "inverted image", "10k", 40_000, 3, has_demos=True),
]

results = Results("on-device")


def get_bundle(task: str) -> Path:
    """Return the task's bundle, which has never seen a shift. The first call creates it."""
    if not (path := WORK / f"{task.lower()}.edgeq").exists():
        if task == "Pong":
            subprocess.run(
                [sys.executable, "-m", "benchmarks.device_tasks", PONG, path], check=True
            )
        else:
            run = WORK / "camera-run"
            edgeq("train", CAMERA, "--frame-size", "40x32", "--steps", "15k", "--out", run)
            edgeq("export", run, "--int8", "--episodes", 0, "--out", path)
    return path


def get_directory(key: str) -> Path:
    return WORK / key.replace(",", "").replace(" ", "-").lower()


def get_conditions(task: str, shift: str) -> tuple:
    return SHIFTS[shift] or ORIGINAL[task]


def evaluate(model: Path | None, task: str, shift: str, *options: object) -> dict:
    """Score `model`, or the task's bundle if it is None, on new episodes."""
    episode_count = 16 if SHIFTS[shift] and task == "Pong" else 32
    conditions = *get_conditions(task, shift), *options
    scored = edgeq("eval", model or get_bundle(task), "--episodes", episode_count, *conditions)
    return summarize(scored["scores"]) | {"protocol": scored["protocol"]}


def run_loop(out: Path, *options: object) -> dict:
    result = edgeq("run", "--learn", "--out", out, *options)
    reports = [json.loads(line) for line in (out / "history.jsonl").read_text().splitlines()]
    result["history"] = [
        [report["steps"], report["recent_score"], report["learning"]["rss_bytes"]]
        for report in reports
    ]
    result["scores"] = [round(score, 1) for score in result["scores"]]
    newest = (max(out.glob(f"checkpoints/{kind}-*.zip")) for kind in ("checkpoint", "replay"))
    return result | {"last_save_bytes": sum(path.stat().st_size for path in newest)}


def record_demos(experiment: Experiment, seed: int) -> Path:
    """Record a policy that has recovered from the shift, at another seed, as the demonstrator."""
    path = WORK / f"{get_directory(experiment.name).name}-{seed}.demos"
    if not path.exists():
        plain, other_seed = experiment._replace(has_demos=False), seed % experiment.seed_count + 1
        key = f"{plain.name}, seed {other_seed}"
        if not get_directory(key).exists():
            learn(key, plain, other_seed)
        conditions = get_conditions(experiment.task, experiment.shift)
        edgeq("demos", "record", get_directory(key), *conditions, "--noise", 0.1, "--out", path)
    return path


def learn(key: str, experiment: Experiment, seed: int) -> dict:
    task, shift, buffer, steps, *_, has_demos = experiment
    options = ["--buffer", buffer, "--steps", steps, "--seed", seed, *get_conditions(task, shift)]
    options += ["--demos", record_demos(experiment, seed)] if has_demos else []
    options += ["--memory", "128MiB"] if task == "Pong" else []
    row = run_loop(get_directory(key), get_bundle(task), *options)
    return row | {"learned": evaluate(get_directory(key), task, shift)}


def remove_shift(key: str, experiment: Experiment, seed: int) -> dict:
    """Continue a copy of a recovered loop under the original conditions."""
    shifted_key, out = f"{experiment.name}, seed {seed}", get_directory(key)
    if not out.exists():
        if not get_directory(shifted_key).exists():
            learn(shifted_key, experiment, seed)
        shutil.copytree(get_directory(shifted_key), out)
    row = run_loop(out, *ORIGINAL[experiment.task], "--steps", experiment.steps + RETURN_STEPS)
    row["history"] = [each for each in row["history"] if each[0] > experiment.steps]
    return row | {"learned": evaluate(out, experiment.task, "no shift")}


def kill_repeatedly(count: int) -> dict:
    rng, clean_count, saved_steps = random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as out:
        options = ["--learn", "--buffer", "2k", "--out", out, "--checkpoint-seconds", "0.1"]
        for kill in range(count + 1):
            command = [sys.executable, "-m", "edgeq", "run", PONG, *options]
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            first_line = process.stderr.readline()
            time.sleep(rng.uniform(0, 0.6))
            was_alive = process.poll() is None
            process.kill()
            stderr = first_line + process.communicate()[1]
            has_resumed = f"from step {saved_steps:,}:" in stderr and "damaged" not in stderr
            clean_count += kill > 0 and was_alive and has_resumed
            checkpoint = LoopDirectory(Path(out)).open_checkpoints().read_newest()
            saved_steps = checkpoint.notes["counters"]["steps"] if checkpoint else 0
    return {"kills": count, "clean_resumes": clean_count, "steps": saved_steps}


def list_rows() -> Iterator[tuple[str, Callable, tuple]]:
    """Yield each row's name, with the function that measures it and its arguments."""
    for task in ORIGINAL:
        yield f"{task}, no shift, random", evaluate, (None, task, "no shift", "--epsilon", 1)
    for experiment in EXPERIMENTS:
        task, shift = experiment[:2]
        yield f"{task}, {shift}, frozen", evaluate, (None, task, shift)
        for seed in range(1, experiment.seed_count + 1):
            key = f"{experiment.name}, seed {seed}"
            yield key, learn, (key, experiment, seed)
            if seed <= experiment.removal_count:
                yield f"{key}, removed", remove_shift, (f"{key}, removed", experiment, seed)
    yield "kills", kill_repeatedly, (100,)
    # It saves nine times as often as the default, to time more saves. Use an idle machine.
    real_time = PONG, "--hz", 60, "--steps", "10k", "--checkpoint-seconds", 30
    yield "60 Hz", run_loop, (get_directory("60 Hz"), *real_time)
    # The paper's buffer fills, and then wraps.
    yield "soak", run_loop, (get_directory("soak"), PONG, "--buffer", "1M", "--steps", "1.15M")


if __name__ == "__main__":
    for key, measure, arguments in list_rows():
        if chosen(key):
            results.get_or_measure(key, measure, *arguments)
            print("done:", key, flush=True)
