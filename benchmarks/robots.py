"""`edgeq train` on tasks that need color, a sensor or continuous actions, scored in int8.

Usage: python benchmarks/robots.py [PATTERN...]

Patterns, such as `Rover`, choose rows by name. Those already in profiles/robots.json are not run
again, and an interrupted run resumes from runs/robots. CarRacing needs gymnasium[box2d].
"""

import os
from pathlib import Path

from common import ROOT, Results, chosen, edgeq, score_in_int8

# name: environment, steps (and those of a resume), seeds, episodes to score, other options
TASKS = {
    "TrafficLight": ("benchmarks.input_tasks:TrafficLight-v0", "3k", 3, 200, ""),
    "CruiseControl": ("benchmarks.input_tasks:CruiseControl-v0", "12k", 3, 200, ""),
    "Rover": ("examples.rover:Rover-v0", "12k", 1, 50, "--action-bins 3 --safe-action 0,0"),
    "CarRacing": ("CarRacing-v3", "120k 200k", 1, 30, "--action-repeat 4"),  # 100 minutes
}
TRAINING_ENVS = {"CarRacing-v3": "benchmarks.car_racing:SparselyDrawnCarRacing-v3"}
VGA_CAMERA = "benchmarks.input_tasks:VgaCamera-v0"
WORK = Path("runs", "robots")


def measure_score(name: str, seed: int) -> dict:
    (env, steps, _, episode_count, options), run = TASKS[name], WORK / f"{name}-{seed}"
    train = "train", TRAINING_ENVS.get(env, env), "--seed", seed, "--out", run, *options.split()
    for length in steps.split():
        trained = edgeq(*train, "--steps", length)
    return {"steps": trained["steps"]} | score_in_int8(run, env, episode_count)


def measure_vga_loop() -> dict:
    """Fill the buffer as fast as possible, and then keep learning at 30 Hz. Use an idle machine."""
    run, bundle = WORK / "vga", WORK / "vga.edgeq"
    edgeq("train", VGA_CAMERA, "--steps", 500, "--out", run)
    edgeq("export", run, "--int8", "--episodes", 0, "--out", bundle)
    loop = ("run", bundle, "--learn", "--env", VGA_CAMERA, "--out", WORK / "vga-loop")
    filled = edgeq(*loop, "--buffer", "10k", "--memory", "256MiB", "--steps", "10.5k")
    paced = edgeq(*loop, "--hz", 30, "--steps", "13.5k")
    updates_per_second = (paced["updates"] - filled["updates"]) / paced["seconds"]
    return {"filled": filled["learning"], "updates_per_second": updates_per_second} | {
        name: paced[name] for name in ("deadlines", "learning")
    }


os.chdir(ROOT)
results = Results("robots")
for name, (_, _, seed_count, *_) in TASKS.items():
    for seed in range(seed_count):
        if chosen(key := f"{name}, seed {seed}"):
            print(key, results.get_or_measure(key, measure_score, name, seed), flush=True)
if chosen(key := "640x480 at 30 Hz"):
    print(key, results.get_or_measure(key, measure_vga_loop))
