"""Evaluation of a Q-function on whole episodes."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from edgeq.envs.base import Envs, Step
from edgeq.rl.acting import EVAL_EPSILON, QValues, generate_steps
from edgeq.utils.arrays import Array
from edgeq.utils.progress import ProgressCallback, ignore_progress

_PROGRESS_INTERVAL_STEPS = 64


@dataclass(frozen=True)
class Evaluation:
    """The result of an evaluation.

    Attributes:
        scores: The undiscounted, unclipped return of each episode.
        protocol: The environment and the conditions that the scores were measured under.
        random_scores: Returns of a random policy, from the warm-up of the model's training. It is
            empty if none were recorded, or if they are from another environment.
    """

    scores: list[float]
    protocol: str
    random_scores: list[float] = field(default_factory=list)

    @property
    def mean(self) -> float:
        """The mean of `scores`."""
        return float(np.mean(self.scores))


class ReturnTracker:
    """Sums the unclipped rewards of the current episode in each of `copies` environments."""

    def __init__(self, copies: int) -> None:
        self._returns = np.zeros(copies)

    def add_step(self, step: Step) -> Array:
        """Add the rewards of `step`, and return the returns of the episodes that it ends."""
        self._returns[step.first] = 0
        self._returns += step.rewards
        scores: Array = self._returns[step.last]
        return scores


def split_episode_count(episode_count: int, env_count: int) -> list[int]:
    """Return a fixed episode quota for each of `env_count` environments.

    Taking the first `episode_count` episodes to end would favor short ones.
    """
    return [len(range(env_index, episode_count, env_count)) for env_index in range(env_count)]


def score_episodes(
    envs: Envs,
    q_values: QValues,
    window: int,
    episode_count: int,
    rng: np.random.Generator,
    *,
    epsilon: float = EVAL_EPSILON,
    on_step: Callable[[Step], None] | None = None,
    max_steps: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Evaluate an epsilon-greedy policy.

    Args:
        envs: The environments, which are reset first.
        q_values: The Q-function.
        window: The number of frames in its input.
        episode_count: The number of episodes to score.
        rng: Seeds the environments and draws the random actions.
        epsilon: The probability of a random action.
        on_step: Called with every step.
        max_steps: A limit on the steps of each environment. If reached, there are fewer scores.
        progress: Receives the number of finished episodes.
    """
    quotas = split_episode_count(episode_count, envs.copies)
    scores: list[list[float]] = [[] for _ in quotas]
    tracker = ReturnTracker(envs.copies)
    steps = itertools.islice(generate_steps(envs, q_values, window, epsilon, rng), max_steps)
    for step_count, (_, step) in enumerate(steps):
        if on_step:
            on_step(step)
        for env_index, score in zip(step.last.nonzero()[0], tracker.add_step(step), strict=True):
            if len(scores[env_index]) < quotas[env_index]:
                scores[env_index].append(float(score))
        finished_count = sum(map(len, scores))
        # Report within episodes too, since one may last 27,000 steps.
        if finished_count == episode_count or step_count % _PROGRESS_INTERVAL_STEPS == 0:
            progress(finished_count, episode_count, f"episodes, {step_count * envs.copies:,} steps")
        if finished_count == episode_count:
            break
    protocol = f"{envs.task}, epsilon {epsilon:g}"
    return Evaluation([score for env_scores in scores for score in env_scores], protocol)
