"""Ablations of the preset `strong`, with sticky actions. Each variant changes one thing.

Usage: python benchmarks/recipes.py [PATTERN...]

Patterns, such as `Breakout`, choose rows by name. Those already in profiles/recipes.json are not
run again, and an interrupted run resumes from runs/recipes. On two cores a row takes over an hour.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace

from common import ROOT, Results, chosen, summarize

import edgeq
from edgeq.config.networks import NETWORKS, Conv
from edgeq.utils.host import get_cpu_count

NETWORKS["wide"] = replace(
    NETWORKS["pooled"], layers=(Conv(32, 8, 4), *NETWORKS["pooled"].layers[1:])
)
# The schedules are given, so that every host does the same work.
BASE = {"steps": "500k", "copies": 64, "batch_size": 128, "update_every": 32, "buffer": "250k"}
BASE |= {"explore_steps": "50k", "network": "pooled", "value_bins": 121, "sticky": 0.25}
VARIANTS = {
    "pooled, categorical": {},
    "paper network": {"network": "paper"},
    "Huber loss": {"value_bins": 0},
    "Munchausen": {"temperature": 0.03, "action_gap": 0.9},
    "augmentation": {"augment": True},
    "wide first layer": {"network": "wide"},
}
GAMES, SEEDS, EPISODE_COUNT = ("Breakout", "SpaceInvaders"), (0, 1), 48


def measure_score(game: str, variant: str, seed: int) -> dict:
    out = ROOT / "runs" / "recipes" / f"{game}-{variant.split()[0].strip(',')}-{seed}"
    edgeq.train(game, preset="strong", out=out, seed=seed, **BASE | VARIANTS[variant])
    return summarize(edgeq.evaluate(out, episodes=EPISODE_COUNT).scores)


if __name__ == "__main__":
    results, context = Results("recipes"), multiprocessing.get_context("spawn")
    rows = {
        f"{game}, {variant}, seed {seed}": (game, variant, seed)
        for seed in SEEDS
        for game in GAMES
        for variant in VARIANTS
    }
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(max(1, get_cpu_count() // 4), context) as pool:
        keys = (key for key in rows if chosen(key) and key not in results.rows)
        futures = {pool.submit(measure_score, *rows[key]): key for key in keys}
        for future in as_completed(futures):
            results.add(futures[future], future.result())
            print(futures[future], future.result(), flush=True)
