"""How much of a Stable-Baselines3 agent's score `distill` keeps, and whether it then learns on.

The teacher is scored by Stable-Baselines3 in its own wrappers, and the student as an int8 bundle
by `edgeq eval`, both greedily. Run it from the repository's root. Arguments select rows by pattern.
Teachers are kept in runs/. Delete profiles/sb3-distillation.json to measure again.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import Results, chosen, edgeq, summarize
from sb3_teachers import RECIPES, Recipe
from stable_baselines3.common.evaluation import evaluate_policy

from edgeq import import_demos
from edgeq.inference.session import QFunction
from edgeq.replay.steps import TERMINAL
from edgeq.rl.acting import FrameWindow
from edgeq.storage.bundle import write_bundle
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.loop_directory import LoopDirectory

DIRECTORY = Path("runs", "sb3-distillation")
STUDENT_STEPS, DEVICE_STEPS, EPISODE_COUNT = 8_000, 4_000, 20


def score_teacher(recipe: Recipe, path: Path) -> dict:
    agent, envs = recipe.algorithm.load(path), recipe.open_envs(10, seed=1000)
    scores, _ = evaluate_policy(agent, envs, EPISODE_COUNT, return_episode_rewards=True)
    return summarize([*map(float, scores)])


def score_model(model: Path, env: str) -> dict:
    scored = edgeq("eval", model, "--env", env, "--episodes", EPISODE_COUNT, "--epsilon", 0)
    return summarize(scored["scores"])


def compare_values(path: Path) -> dict:
    """Return the student's mean state value in a loop's play, and what the rewards imply."""
    base, demos = LoopDirectory(path).load_base(), DemoFile(import_demos(path).path)
    spec, q_function, rows = base.task.observation_spec, QFunction.of(base), []
    window = FrameWindow(1, base.settings.window, spec)
    for episode in map(demos.read, range(len(demos.summaries))):
        action = None
        for frame, step in zip(episode.frames(spec.frame_shape), episode.steps, strict=False):
            value = q_function(window.push(frame[None], action or 0, np.array([action is None])))
            rows.append((value.max(), step["reward"], step["flags"] == TERMINAL))
            action = step["action"]
    value, reward, termination = np.mean(rows, axis=0).tolist()
    return {
        "state_value": round(value * base.reward_scale, 2),
        "discounted_return": round(reward / (1 - base.settings.discount * (1 - termination)), 2),
    }


def write_learner(path: Path) -> Path:
    """Bundle a loop's newest weights in fp32. Its trials would hide any harm that updates did."""
    loop, out = LoopDirectory(path), path.with_suffix(".edgeq")
    base, weights = loop.load_base(), loop.read_checkpoint().load_arrays("learner", "weights")
    write_bundle(replace(base, graphs={"policy": base.graphs["policy"].with_values(weights)}), out)
    return out


def measure_loop(path: Path, env: str) -> dict:
    scores = {"incumbent": score_model(path, env), "learner": score_model(write_learner(path), env)}
    return compare_values(path) | scores | {"swaps": edgeq("status", path)["swaps"]}


def measure_student(recipe: Recipe, name: str) -> dict:
    teacher, run = DIRECTORY / f"{name}.zip", DIRECTORY / name
    if not teacher.exists():
        recipe.train(teacher)
    options = ("--env", recipe.env, "--steps", STUDENT_STEPS, *recipe.distill_options)
    trained = edgeq("distill", teacher, *options, "--out", run)
    bundle, loop = run.with_suffix(".edgeq"), DIRECTORY / f"{name}-loop"
    edgeq("export", run, "--int8", "--episodes", 0, "--out", bundle)
    row = {"random": summarize(trained["random_scores"]), "teacher": score_teacher(recipe, teacher)}
    row["student"] = score_model(bundle, recipe.env)
    learned = edgeq(
        "run", bundle, "--learn", "--env", recipe.env, "--steps", DEVICE_STEPS, "--out", loop
    )
    row["on_device"] = {"updates": learned["updates"], "td_error": learned["learning"]["td_error"]}
    return row | measure_loop(loop, recipe.env)


torch.set_num_threads(1)
results = Results("sb3-distillation")
for index, (key, recipe) in enumerate(RECIPES.items()):
    if chosen(key):
        row = results.get_or_measure(key, measure_student, recipe, f"teacher-{index}")
        print(f"{key}: {row['student']['mean'] / row['teacher']['mean']:.1%}", json.dumps(row))
