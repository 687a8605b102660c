"""Training in rounds: fit the data, evaluate the result, and keep the best round.

Cloning is evaluated on held-out episodes. DAgger and fitted Q-iteration are evaluated on new
episodes, which then join the data, in DAgger with the expert's actions.
"""

import math
from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np

from edgeq.config.settings import Settings
from edgeq.envs.base import Envs
from edgeq.replay import ReplayBuffer
from edgeq.replay.factory import create_replay
from edgeq.rl.acting import RandomStream, create_rng, generate_steps
from edgeq.rl.episodes import EpisodeSource, rank_by_score, record_episodes
from edgeq.training.experts import LabelingWrapper
from edgeq.training.metrics import Metrics
from edgeq.training.run_state import Round, RunState
from edgeq.utils.arrays import select_by_prefix
from edgeq.utils.progress import ProgressCallback
from edgeq.utils.signals import StopRequested, is_stop_requested

COLUMNS = ["round", "steps", "updates", "seconds", "score", "error", "validation_loss", "accuracy"]
COLUMNS += ["transitions", "replay_bytes"]
_MIN_ROUND_UPDATES = 100  # updates, unless a number is given
_VALIDATION_FRACTION = 0.1  # of the episodes
_VALIDATION_SAMPLES, _VALIDATION_BATCH = 4_096, 128

RoundEvaluator = Callable[[RunState], Round]


def choose_validation_episodes(episodes: EpisodeSource, settings: Settings) -> set[int]:
    """Return the indices of whole `episodes` to hold out: adjacent frames are too alike."""
    count = len(episodes.summaries)
    order = create_rng(settings.seed, RandomStream.VALIDATION).permutation(count)
    return set(order[: max(1, round(_VALIDATION_FRACTION * count))].tolist())


def fill_replay(
    replay: ReplayBuffer, episodes: EpisodeSource, indices: set[int], settings: Settings
) -> None:
    """Add the `episodes` at `indices` to `replay`, the best last so that they are evicted last."""
    for index in reversed(rank_by_score(episodes.summaries)):
        if index in indices:
            episodes.read(index).add_to(replay, settings.clip_rewards)


def create_validation_evaluator(
    episodes: EpisodeSource, validation_indices: set[int], settings: Settings
) -> RoundEvaluator:
    """Return an evaluator that measures the cloning loss on `validation_indices`."""
    fill_replay(
        replay := create_replay(settings, episodes.task.observation_spec),
        episodes,
        validation_indices,
        settings,
    )
    size = _VALIDATION_BATCH // (settings.window if settings.is_recurrent else 1)

    def evaluate_round(run: RunState) -> Round:
        rng = create_rng(
            settings.seed, RandomStream.VALIDATION, 1
        )  # the same samples in every round
        batches = (
            replay.sample(size, rng, sequences=settings.is_recurrent)
            for _ in range(_VALIDATION_SAMPLES // _VALIDATION_BATCH)
        )
        loss, accuracy = np.mean([*map(run.learner.assess_cloning, batches)], axis=0).tolist()
        return Round(-loss, accuracy)

    return evaluate_round


def create_episode_evaluator(envs: Envs, labeler: LabelingWrapper | None) -> RoundEvaluator:
    """Return an evaluator that plays `envs`, and stores the actions of `labeler` if given."""

    def evaluate_round(run: RunState) -> Round:
        settings, number = run.model.settings, len(run.rounds) + 1
        rng = create_rng(settings.seed, RandomStream.TRAINING, number)
        steps = generate_steps(
            envs, run.learner.create_q_function(), settings.window, settings.final_epsilon, rng
        )
        if labeler is not None:
            steps = ((labeler.previous_labels, step) for _, step in steps)
        episodes = list(record_episodes(steps, envs, settings.eval_games))
        envs.pause()
        if number % settings.collect_every == 0 or len(run.replay) == 0:
            for episode in episodes:
                episode.add_to(run.replay, settings.clip_rewards)
        run.counters.steps += sum(episode.summary.transitions for episode in episodes)
        run.counters.scores += (scores := [episode.summary.score for episode in episodes])
        return Round(float(np.mean(scores)))

    return evaluate_round


def train_in_rounds(
    run: RunState, evaluate_round: RoundEvaluator, progress: ProgressCallback
) -> None:
    """Continue `run` to its last round. A stop keeps the finished rounds and the weights."""
    settings = run.model.settings
    with (
        closing(Metrics(run.directory.path, COLUMNS, len(run.rounds))) as metrics,
        suppress(StopRequested),
    ):
        while (done := len(run.rounds)) < settings.rounds:
            if done or settings.method != "dagger":  # whose first round scores the clone
                one_pass = math.ceil(len(run.replay) / settings.batch_size)
                updates = settings.round_updates or max(one_pass, _MIN_ROUND_UPDATES)
                rate = settings.get_learning_rate(settings.steps * done // settings.rounds)
                run.learner.sync_target()
                run.updates.run(updates, rate)
            run.collect_metrics()  # raises before diverged weights act
            if is_stop_requested():
                break
            result = evaluate_round(run)
            merits = (each.merit for each in run.rounds if each.merit is not None)
            if result.merit is not None and result.merit > max(merits, default=-math.inf):
                run.best = select_by_prefix("weights", run.learner.get_state())
            run.rounds.append(result)
            values = {} if result.merit is None else {"score": result.merit}
            if result.merit is not None and result.accuracy is not None:
                values = {"validation_loss": -result.merit, "accuracy": result.accuracy}
            error = run.counters.td_error if run.counters.updates else None
            metrics.add(round=done + 1, error=error, **values, **run.collect_metrics())
            notes = (f"{name.replace('_', ' ')} {x:.4g}" for name, x in values.items())
            progress(done + 1, settings.rounds, ", ".join(["rounds", *notes]))
            run.save_if_due()
