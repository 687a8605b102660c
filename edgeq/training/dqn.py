"""Deep Q-learning: the training loop, its pre-training and its periodic evaluation."""

import logging
import time
from contextlib import ExitStack, closing

import numpy as np

from edgeq.envs.factory import EnvFactory
from edgeq.envs.safety import SafetyWrapper
from edgeq.rl.acting import RandomStream, create_rng, start_episodes
from edgeq.rl.demonstrations import DemoBuffer
from edgeq.rl.episodes import EpisodeSource
from edgeq.rl.evaluation import score_episodes
from edgeq.rl.trainer import Actor
from edgeq.training.metrics import Metrics
from edgeq.training.run_state import RunState
from edgeq.utils.progress import (
    ProgressCallback,
    compute_recent_score,
    format_progress_note,
    format_score,
)
from edgeq.utils.signals import StopRequested, is_stop_requested

_COLUMNS = ["steps", "updates", "seconds", "games", "score", "eval_score", "td_error", "epsilon"]
_COLUMNS += ["transitions", "replay_bytes"]
_METRICS_PERIOD = 2_000  # steps
_PROGRESS_SECONDS = 10  # for an environment too slow to reach the next row sooner
_MAX_EVALUATION_STEPS = 10_000  # on a shared instance, whose episodes may never end
_PRETRAIN_CHUNK = 20  # updates
_STREAMING_FRACTION = 0.75  # of the pre-training; the rest uses only the best episodes

log = logging.getLogger(__name__)


def train_dqn(
    run: RunState, envs: SafetyWrapper, env_factory: EnvFactory, progress: ProgressCallback
) -> None:
    """Act and learn until the run's last step or a stop request.

    Args:
        run: The run to continue.
        envs: Its parallel environments.
        env_factory: Opens the environments for periodic evaluation.
        progress: Receives the step count.
    """
    settings, task, counters = run.model.settings, run.model.task, run.counters
    updates, action_mask = run.updates, task.action_spec.mask
    actor = Actor(
        settings,
        task.observation_spec,
        lambda state: updates.compute_q_values(state) + action_mask,
        counters,
        updates.acting_window,
    )

    def reset_envs() -> None:
        rng = create_rng(settings.seed, RandomStream.TRAINING, counters.steps)
        step = start_episodes(envs, rng)
        run.trainer.store(actor.actions, step)
        actor.observe(step)

    def has_reached(period: int) -> bool:
        return period > 0 and counters.steps % period < settings.copies

    with closing(_Monitor(run, progress)) as monitor:
        try:
            reset_envs()
            while not run.is_finished:
                # Learn in the background, while this thread acts.
                update_count = settings.get_update_count(counters.steps + settings.copies)
                update_count -= settings.get_update_count(counters.steps)
                if update_count and run.trainer.can_sample:
                    updates.submit(update_count, settings.get_learning_rate(counters.steps))

                # Act, and store the transitions. None may span a safe action.
                actions = actor.act()
                step = envs.step(actions)
                is_first = step.first | np.bool(envs.follows_safe_action)
                run.trainer.store(actions, step._replace(first=is_first))
                actor.observe(step)

                # Evaluate, log and save.
                if has_reached(settings.eval_every):
                    envs.pause()
                    monitor.add_row(_evaluate(run, envs, env_factory))
                    if envs.copies == 1 and not run.is_finished:
                        reset_envs()
                elif has_reached(_METRICS_PERIOD):
                    monitor.add_row()
                monitor.report_if_due()
                if run.is_rounding_due:
                    envs.pause()
                    run.start_rounding()
                elif has_reached(_METRICS_PERIOD):
                    run.refresh_rounding()
                if run.is_save_due:
                    # Without a control rate, a step that the clock adds would break the seeding.
                    if env_factory.safety.finite_hz:
                        envs.pause()
                    run.save()
        except StopRequested:
            pass
        envs.pause()
        monitor.add_row()


def pretrain(run: RunState, episodes: EpisodeSource, progress: ProgressCallback) -> None:
    """Learn from all `episodes`, and leave the best in the replay of `run`."""
    settings, counters = run.model.settings, run.counters
    run.trainer.demos = demos = DemoBuffer(episodes, settings, run.replay.max_bytes)
    while (remaining := settings.pretrain - counters.updates) > 0 and not is_stop_requested():
        demos.stream_until(counters.updates / settings.pretrain / _STREAMING_FRACTION)
        run.updates.run(min(remaining, _PRETRAIN_CHUNK), settings.learning_rate)
        progress(counters.updates, settings.pretrain, "updates of pre-training")
        run.save_if_due()
    run.trainer.keep(demos)
    log.info(f"The buffer keeps {len(demos.replay):,} demonstrated transitions")


def _evaluate(run: RunState, training_envs: SafetyWrapper, env_factory: EnvFactory) -> float | None:
    """Return the mean score, or None if no episode ended."""
    settings, steps = run.model.settings, run.counters.steps
    rng, count = create_rng(settings.seed, RandomStream.MONITORING, steps), settings.eval_games
    run.updates.finish()
    with ExitStack() as stack:
        if training_envs.copies == 1:  # it may be a machine that cannot be opened twice
            envs, max_steps = training_envs, _MAX_EVALUATION_STEPS
            stack.callback(envs.pause)
        else:
            envs = env_factory.open_for_scoring(count, max_instances=training_envs.copies)
            stack.enter_context(closing(envs))
            max_steps = None
        q_function = run.learner.create_q_function()
        result = score_episodes(envs, q_function, settings.window, count, rng, max_steps=max_steps)
    if not result.scores:
        log.info(f"Step {steps:,}: no evaluation episode ended in {max_steps:,} steps")
        return None
    mean = format_score(result.mean, 1)
    log.info(f"Step {steps:,}: {mean} over {len(result.scores)} episodes ({result.protocol})")
    return result.mean


class _Monitor:
    """Writes at most one row of metrics for each step count, and reports progress."""

    def __init__(self, run: RunState, progress: ProgressCallback) -> None:
        self._run, self._progress, self._logged_steps = run, progress, run.counters.steps
        self._metrics = Metrics(run.directory.path, _COLUMNS, run.counters.steps)
        self._next_report_time = time.monotonic() + _PROGRESS_SECONDS

    def add_row(self, eval_score: float | None = None) -> None:
        run, counters = self._run, self._run.counters
        run.updates.finish()
        if counters.steps > self._logged_steps:
            self._metrics.add(
                **run.collect_metrics(),
                games=len(counters.scores),
                score=compute_recent_score(counters.scores),
                eval_score=eval_score,
                td_error=counters.td_error,
                epsilon=run.model.settings.get_epsilon(counters.steps),
            )
            self._logged_steps = counters.steps
            self._report()

    def report_if_due(self) -> None:
        if time.monotonic() > self._next_report_time:
            self._report()

    def _report(self) -> None:
        counters, total_steps = self._run.counters, self._run.model.settings.steps
        self._next_report_time = time.monotonic() + _PROGRESS_SECONDS
        self._progress(counters.steps, total_steps, format_progress_note(counters.scores))

    def close(self) -> None:
        self._metrics.close()
