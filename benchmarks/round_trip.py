"""The commands of docs/round-trip.md for three seeds, scored on a camera that took no part.

Usage: python benchmarks/round_trip.py

Seeds already in profiles/round-trip.json are not run again.
"""

import contextlib
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import edgeq

TUTORIAL = Path(__file__).parents[1] / "docs" / "round-trip.md"
LOOPS = ("runs/robot-a", "runs/robot-b")
SEED_COUNT, T_QUANTILE = 3, 4.303  # of a 95% interval over that many seeds


def run_tutorial(run_command: Callable, start_command: Callable) -> dict:
    """Run the tutorial in the working directory, until both trials have ended.

    Args:
        run_command: Runs a list of arguments to its end, and returns its JSON result.
        start_command: Starts a list of arguments in the background, and returns its process.

    Returns:
        The `scores` of each model by file name, and each loop's `deployments` state.
    """
    scores, robots = {}, []
    with contextlib.ExitStack() as stack:
        for line, is_background in re.findall(r"^edgeq (.+?)( &)?$", TUTORIAL.read_text(), re.M):
            arguments = shlex.split(line)
            if is_background:
                robots.append(stack.enter_context(start_command(arguments)))
                stack.callback(robots[-1].terminate)
                wait_until(lambda path=arguments[-1]: edgeq.status(path).running, robots)
            elif arguments[0] == "eval":
                scores[arguments[1]] = run_command(arguments)["scores"]
            else:
                run_command(arguments)
        wait_until(lambda: "pending" not in get_deployment_states(), robots)
        return {"scores": scores, "deployments": get_deployment_states()}


def get_deployment_states() -> list[str]:
    return [edgeq.status(loop).deployment["state"] for loop in LOOPS]


def wait_until(condition: Callable, robots: list[subprocess.Popen]) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, "the robots made no progress"
        assert all(robot.poll() is None for robot in robots), "a robot stopped"
        time.sleep(0.2)


def measure_seed(seed: int) -> dict:
    from common import ROOT, summarize
    from common import edgeq as run_edgeq

    def run_command(arguments: list[str]) -> dict:
        options = ["--seed", seed] if arguments[0] in ("train", "run", "eval") else []
        return run_edgeq(*arguments, *options, *["--episodes", 30] * (arguments[0] == "eval"))

    def start_command(arguments: list[str]) -> subprocess.Popen:
        return subprocess.Popen([sys.executable, "-m", "edgeq", *arguments])

    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        Path("examples").symlink_to(ROOT / "examples")
        result = run_tutorial(run_command, start_command)
    scores = {name: summarize(each) for name, each in result["scores"].items()}
    return scores | {"deployments": result["deployments"]}


if __name__ == "__main__":
    from common import Results

    results = Results("round-trip")
    rows = [results.get_or_measure(f"seed {n}", measure_seed, n) for n in range(SEED_COUNT)]
    original, tuned = (
        [row[f"{name}.edgeq"]["mean"] for row in rows] for name in ("original", "tuned")
    )
    gains = [after - before for before, after in zip(original, tuned, strict=True)]
    for name, values in (("original", original), ("tuned", tuned), ("gain", gains)):
        margin = T_QUANTILE * statistics.stdev(values) / SEED_COUNT**0.5
        print(f"{name}: {statistics.fmean(values):.1f} ± {margin:.1f}, by seed {values}")
