"""Steps and updates to +15 on Pong with a 10k buffer, cold and from 5k recorded transitions.

Usage: python benchmarks/warm_start.py [PATTERN...]

Patterns, such as `warm`, choose rows by name. Those already in profiles/warm-start.json are not run
again. Nothing is timed, so the machine need not be idle.
"""

import signal
import tempfile
from pathlib import Path

from common import PONG, Results, chosen, read_metrics

import edgeq

TARGET = 15
NOISE_BY_START = {"noisy": 0.1, "warm": 0.0, "cold": None}  # the `noise` of the recording
SETTINGS = {"buffer": "10k", "steps": "400k", "eval_every": "10k", "eval_games": 8}


def train_to_target(directory: Path, seed: int, noise: float | None) -> dict:
    """Train until an evaluation reaches `TARGET`, and score those weights on new episodes."""
    run, demos = directory / "run", None
    if noise is not None:  # three episodes fill the demonstrations' half of replay
        out = directory / "pong.demos"
        demos = edgeq.record_demos(PONG, episodes=3, seed=seed, noise=noise, out=out).path

    def read_evaluations() -> list[dict]:
        rows = read_metrics(run) if (run / "metrics.csv").exists() else []
        return [row for row in rows if row["eval_score"]]

    def stop_at_target(*_: object) -> None:
        if any(float(row["eval_score"]) >= TARGET for row in read_evaluations()):
            signal.raise_signal(signal.SIGTERM)

    trained = edgeq.train(out=run, demos=demos, seed=seed, progress=stop_at_target, **SETTINGS)
    return {
        "reached": trained.interrupted,
        "steps": trained.steps,
        "updates": trained.updates,
        "fresh_score": edgeq.evaluate(run, episodes=16).mean,
        "evaluations": [float(row["eval_score"]) for row in read_evaluations()],
    }


results = Results("warm-start")
for seed in range(3):
    for start, noise in NOISE_BY_START.items():
        if chosen(key := f"{start}, seed {seed}"):
            if key not in results.rows:
                with tempfile.TemporaryDirectory() as temp_directory:
                    results.add(key, train_to_target(Path(temp_directory), seed, noise))
            print(key, results.rows[key], flush=True)
