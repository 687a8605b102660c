"""Records with known scores and sizes, for the tests of reports."""

from pathlib import Path

import numpy as np

from edgeq.config.settings import Settings
from edgeq.envs.base import Task
from edgeq.experiments.reports.analysis import Analysis
from edgeq.experiments.reports.sources import Results
from edgeq.experiments.results.cells import Cell
from edgeq.experiments.results.records import Measurement, Outcome, Run
from edgeq.experiments.results.study_directory import (
    CellResult,
    Description,
    StudyDirectory,
)
from edgeq.utils.units import MIB

TASK = Task("Game", ("LEFT", "RIGHT"), (84, 84), action_repeat=4)
BUFFERS = (40_000, 10_000, 2_500)
PI_HOST = "Raspberry Pi 4 Model B Rev 1.4"


def make_run(
    state, buffer, seed, score, *, rise_steps=50_000, final_score=None, noise=1.0, task=TASK
):
    """Return a finished run whose score rises to `score`. A random policy scores 0."""
    rng = np.random.default_rng([seed, buffer, len(state)])
    settings = Settings(state=state, buffer=buffer, seed=seed, steps=200_000)
    score += noise * rng.normal()
    knots = [0, rise_steps * rng.uniform(0.95, 1.05), 150_000, 180_000]
    levels = [0, score, score, score if final_score is None else final_score]
    sizes = {"compressed": 60, "frames": 7056, "states": 2 * 7056 * settings.window}
    base = (108 if state == "diff" else 118) * MIB
    return Run(
        *(f"{state}-{buffer}-{seed}", task, settings, 200_000, "a desktop", 100.0, buffer),
        parameters=600_000 + 1024 * len(settings.mixing),
        curve=[(s, float(np.interp(s, knots, levels))) for s in range(2_000, 200_001, 2_000)],
        scores={"fp32": [score] * 20, "int8": [score - 1] * 20},
        agreement=0.9,
        random_scores=[-1.0, 1.0],
        measurements=[
            Measurement(
                "",
                "a desktop",
                buffer,
                name,
                each * buffer,
                base + each * buffer,
                False,
                {"replay": each * buffer},
            )
            for name, each in sizes.items()
        ],
    )


def make_grid(scores, seeds=3, **options):
    return [
        make_run(state, buffer, seed, score, **options)
        for state, each in scores.items()
        for buffer, score in zip(BUFFERS, each, strict=False)
        for seed in range(seeds)
    ]


def get_verdicts(runs, title_text, **others):
    claims = Analysis(Results(runs, **others)).state_claims
    (claim,) = (each for each in claims if title_text in each.title)
    return [finding.verdict for finding in claim.findings]


def write_study(runs, name="synthetic", problems=()):
    directory = StudyDirectory(Path("study"))
    directory.describe(Description(name, name, ["a pending cell"]))
    outcomes = [Outcome(run=run) for run in runs] + [Outcome(problem=each) for each in problems]
    for number, outcome in enumerate(outcomes):
        directory.save(str(number), CellResult(Cell(TASK, Settings(), 1), outcome))
    return directory.path
