"""Episodes that are run for a record. They import the module that the task names."""

import itertools
from contextlib import closing

import numpy as np

from edgeq.envs.base import Step, Task
from edgeq.envs.factory import EnvFactory, open_task_env
from edgeq.inference.evaluate import generate_policy_steps
from edgeq.rl.acting import EVAL_EPSILON, RandomStream, create_rng
from edgeq.rl.evaluation import Evaluation, score_episodes
from edgeq.storage.model import Model

_SELECTION_EPISODES = 8


def score_random_policy(task: Task, episode_count: int, seed: int = 0) -> list[float]:
    """Return the scores of `episode_count` episodes of uniformly random actions."""
    rng = create_rng(seed, RandomStream.EVALUATION)
    return _evaluate_action(task, 0, episode_count, rng, epsilon=1).scores


def score_constant_policy(task: Task, episode_count: int, seed: int = 0) -> list[float]:
    """Return the scores of `episode_count` episodes of the best constant action.

    A network that ignores its input can match them. Separate episodes select the action.
    """
    trial_count = min(episode_count, _SELECTION_EPISODES)
    means = [
        _evaluate_action(task, action, trial_count, create_rng(seed, RandomStream.MONITORING)).mean
        for action in range(len(task.actions))
    ]
    rng = create_rng(seed, RandomStream.EVALUATION)
    return _evaluate_action(task, int(np.argmax(means)), episode_count, rng).scores


def _evaluate_action(
    task: Task, action: int, episodes: int, rng: np.random.Generator, epsilon: float = EVAL_EPSILON
) -> Evaluation:
    with closing(EnvFactory(task.env, model_task=task).open_for_scoring(episodes)) as envs:
        q_values = np.eye(len(task.actions))[[action] * envs.copies]
        return score_episodes(envs, lambda *_: q_values, 1, episodes, rng, epsilon=epsilon)


def collect_policy_steps(model: Model, count: int) -> list[Step]:
    """Return the first `count` steps of `model` acting in its own task."""
    with closing(open_task_env(model.task, model.task.env)) as envs:
        steps = generate_policy_steps(model, envs, model.settings.seed)
        return [step for _, step in itertools.islice(steps, count)]
