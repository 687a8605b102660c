"""Random play before training, which gives the background frame and a baseline score."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from edgeq.config.schedules import get_warm_up_limit
from edgeq.config.settings import Settings
from edgeq.envs.base import Envs, Step
from edgeq.rl.acting import RandomStream, create_rng, generate_random_steps
from edgeq.rl.evaluation import ReturnTracker
from edgeq.utils.arrays import Array

WARM_UP_STEPS = 2048


class WarmUp(NamedTuple):
    """Random play: (steps, height, width) uint8 `frames`, and whole episodes' `scores`."""

    frames: Array
    scores: list[float]


def warm_up(envs: Envs, open_envs: Callable[[int], Envs], settings: Settings) -> WarmUp:
    """Play `envs` at random for up to `WARM_UP_STEPS` steps in all, and then pause them.

    Args:
        envs: The training environments.
        open_envs: Opens a given number of further copies. Several copies are a simulator, so one
            more plays on if their shares of the steps are shorter than an episode.
        settings: The run's seed, and its length: a short run has a short warm-up.
    """
    rng = create_rng(settings.seed, RandomStream.WARM_UP)
    total_steps = min(WARM_UP_STEPS, get_warm_up_limit(settings.steps))

    def play_steps(envs: Envs) -> list[Step]:
        step_count = max(16, total_steps // envs.copies)
        steps = [step for _, step in itertools.islice(generate_random_steps(envs, rng), step_count)]
        envs.pause()
        return steps

    steps = play_steps(envs)
    frames = np.stack([step.frames for step in steps], axis=1).reshape(
        -1, *envs.task.observation_spec.frame_shape
    )
    scores = _collect_scores(steps, envs.copies)
    if not scores and envs.copies > 1:
        with closing(open_envs(1)) as single:
            scores = _collect_scores(play_steps(single), 1)
    return WarmUp(frames, scores)


def _collect_scores(steps: Iterable[Step], copies: int) -> list[float]:
    """Take as many episodes from each environment: all that ended would favor the short ones."""
    tracker, scores_by_env = ReturnTracker(copies), [list[float]() for _ in range(copies)]
    for step in steps:
        for env_index, score in zip(step.last.nonzero()[0], tracker.add_step(step), strict=True):
            scores_by_env[env_index].append(float(score))
    return [score for scores in zip(*scores_by_env, strict=False) for score in scores]
