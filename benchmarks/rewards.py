"""`edgeq train` with the default loss, on tasks whose best policy depends on the size of rewards.

Usage: python benchmarks/rewards.py [PATTERN...]

Patterns, such as `Cliff`, choose rows by name. Those already in profiles/rewards.json are not run
again.
"""

import itertools
import os
import statistics
import tempfile

from common import PLAIN_DQN_FLAGS, ROOT, Results, chosen, edgeq
from reward_tasks import UNITS, Cliff, RarePenalty

EPISODE_COUNT = 1000  # one episode of RarePenalty has a standard deviation near 10

os.chdir(ROOT / "benchmarks")
results = Results("rewards")
for task, (prefix, unit), seed in itertools.product((RarePenalty, Cliff), UNITS.items(), range(3)):
    if not chosen(key := f"{task.__name__}, rewards x{unit}, seed {seed}"):
        continue
    if key not in results.rows:
        env = f"reward_tasks:{prefix}{task.__name__}-v0"
        with tempfile.TemporaryDirectory() as output_directory:
            edgeq("train", env, "--seed", seed, "--out", output_directory, *PLAIN_DQN_FLAGS)
            scored = edgeq("eval", output_directory, "--env", env, "--episodes", EPISODE_COUNT)
        row = {
            "mean": scored["mean"],
            "standard_error": statistics.stdev(scored["scores"]) / EPISODE_COUNT**0.5,
            "random": statistics.fmean(scored["random_scores"]),
        }
        results.add(key, {name: round(value / unit, 2) for name, value in row.items()})
    print(f"{key}: {results.rows[key]} of {task.BEST_RETURN}", flush=True)
