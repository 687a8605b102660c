"""Replay size and score with `--dead-band` on the noisy camera example, over three seeds."""

import itertools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

from common import CAMERA, PLAIN_DQN_FLAGS, ROOT, Results, edgeq, read_metrics

from edgeq.utils.host import get_cpu_count

STEPS, EPISODE_COUNT = "12k", 50


def measure(levels: int, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as out:
        options = f"--steps={STEPS} --set=explore_steps=6k --set=copies=16 --seed={seed}".split()
        options += ["--set=update_every=16", "--set=learning_starts=5k", "--set=target_period=100"]
        edgeq("train", CAMERA, "--dead-band", levels, "--out", out, *options, *PLAIN_DQN_FLAGS)
        last = read_metrics(out)[-1]
        scored = edgeq("eval", out, "--env", CAMERA, "--episodes", EPISODE_COUNT)
    size = round(int(last["replay_bytes"]) / int(last["transitions"]))
    return {"bytes_per_transition": size, "mean": scored["mean"], "protocol": scored["protocol"]}


os.chdir(ROOT)
results = Results("dead-band")
cases = {f"{n} levels, seed {s}": (n, s) for s, n in itertools.product(range(3), (0, 8, 100))}
with ThreadPoolExecutor(get_cpu_count()) as pool:
    jobs = {key: pool.submit(measure, *cases[key]) for key in cases if key not in results.rows}
    for key, job in jobs.items():
        results.add(key, job.result())
        print(key, job.result(), flush=True)
