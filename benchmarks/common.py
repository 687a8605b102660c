"""Helpers of the benchmark scripts."""

import csv
import json
import multiprocessing
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np

from edgeq import Policy
from edgeq.utils import memory
from edgeq.utils.files import write_atomically
from edgeq.utils.host import describe_host, format_host_name
from edgeq.utils.timing import time_calls

ROOT = Path(__file__).parents[1]
PONG = ROOT / "export" / "pong-stack.edgeq"
CAMERA = "examples.line_follower:LineFollower-v0"
# The inputs and the network of the DQN papers, which the other libraries get too.
PLAIN_DQN = {"color": False, "augment": False, "action_history": False, "network": "paper"}
PLAIN_DQN_FLAGS = ("--gray", "--no-augment", "--set=action_history=false", "--network=paper")


def edgeq(*arguments: object) -> dict:
    """Run a command in a subprocess. Return its JSON result, plus `wall_seconds` until exit."""
    start = time.monotonic()
    command = [sys.executable, "-m", "edgeq", *map(str, arguments), "--json"]
    process = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout) | {"wall_seconds": round(time.monotonic() - start, 2)}


def summarize(scores: Sequence[float]) -> dict:
    standard_error = statistics.stdev(scores) / len(scores) ** 0.5
    mean = statistics.fmean(scores)
    return {"mean": round(mean, 3), "standard_error": round(standard_error, 3), "n": len(scores)}


def score_in_int8(run: Path, env: str, episode_count: int) -> dict:
    """Export `run` beside itself, and score the bundle."""
    bundle = run.with_suffix(".edgeq")
    edgeq("export", run, "--int8", "--episodes", 0, "--out", bundle)
    scored = edgeq("eval", bundle, "--env", env, "--episodes", episode_count)
    return summarize(scored["scores"]) | {"protocol": scored["protocol"]}


def score_raw_images(policy: Policy, act: Callable, episode_count: int) -> list[float]:
    """Play Atari's RGB screens with `act(image, previous, executed_action)` and epsilon 0.01."""
    task, rng, scores = policy.task, np.random.default_rng(0), []
    env = gymnasium.make(f"ale_py:{task.env}NoFrameskip-v4")
    for seed in range(episode_count):
        image, _ = env.reset(seed=seed)
        for _ in range(rng.integers(task.max_noops + 1)):
            image, *_ = env.step(0)
        policy.reset()
        previous, action, score, terminated, truncated = image, None, 0.0, False, False
        while not (terminated or truncated):
            action = act(image, previous, action)
            action = rng.integers(len(task.actions)) if rng.random() < 0.01 else action
            for _ in range(task.action_repeat):
                previous, (image, reward, terminated, truncated, _) = image, env.step(action)
                score += reward
        scores.append(score)
    return scores


def chosen(key: str) -> bool:
    """Return whether the row name `key` matches a command-line pattern, or there is none."""
    return bool(re.search("|".join(sys.argv[1:]), key))


def read_metrics(run: str) -> list[dict]:
    with Path(run, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def in_fresh_process(function: Callable, *arguments: object) -> dict:
    """Call `function` in a new process that has edgeq's allocator settings.

    Other libraries get them too: they make SB3's sampling several times faster.
    """
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context, memory.set_heap_reuse_limit) as pool:
        return pool.submit(_call_and_round, function, *arguments).result()


def _call_and_round(function: Callable, *arguments: object) -> dict:
    exact = json.dumps(function(*arguments))
    return json.loads(exact, parse_float=lambda text: float(f"{float(text):.4g}"))


def race(functions: dict[str, Callable], inputs: Sequence, per_second: float) -> dict:
    """Return each function's median time per call. Interleaving spreads drift over all of them."""
    times = {name: [] for name in functions}
    for _ in range(10):
        for name, function in functions.items():
            times[name] += time_calls(function, inputs)
    return {name: statistics.median(seconds) * per_second for name, seconds in times.items()}


class Results:
    """A JSON file in `profiles/`, saved after each row, so that scripts can skip finished rows."""

    def __init__(self, name: str) -> None:
        self.path = ROOT / "profiles" / f"{name}.json"

    def _read(self) -> dict:
        return json.loads(self.path.read_text()) if self.path.exists() else {"rows": {}}

    @property
    def rows(self) -> dict:
        return self._read()["rows"]

    def get_host_name(self, key: str) -> str:
        """Return the label of the host that measured the row `key`."""
        saved = self._read()
        return format_host_name(saved["rows"][key].get("host", saved["host"]))

    def get_or_measure(self, key: str, measure: Callable, *arguments: object) -> dict:
        """Return the row `key`. If there is none, `measure(*arguments)` gives it."""
        if key not in self.rows:
            self.add(key, measure(*arguments))
        return self.rows[key]

    def add(self, key: str, row: dict) -> None:
        """Save `row` on one line, which keeps the file short and its diffs readable."""
        saved, host = self._read(), describe_host()
        file_host = saved["host"] if saved["rows"] else host
        # A row records its host only if it differs from the file's, ignoring temperature.
        if host | {"temperature_c": file_host["temperature_c"]} != file_host:
            row = row | {"host": host}
        saved["rows"][key] = row
        rows = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in saved["rows"].items())
        head = json.dumps({"format": 1, "host": file_host})[:-1]
        with write_atomically(self.path) as file:
            file.write((head + ', "rows": {\n' + ",\n".join(rows) + "\n}}\n").encode())
