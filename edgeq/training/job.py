"""The setup that every training method shares: a new or resumed run, and its result."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeq.conversion.tracing import build_policy_graph
from edgeq.envs.base import Envs, Task
from edgeq.envs.factory import CONDITIONS, EnvFactory, is_atari
from edgeq.envs.options import ENV_OPTIONS
from edgeq.envs.safety import SafetyOptions
from edgeq.models.network import QNetwork, create_network
from edgeq.models.tuning import configure_torch
from edgeq.replay import ReplayBuffer
from edgeq.replay.factory import create_replay
from edgeq.specs import FULL_FRAMES
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.demo_selection import choose_demos, require_matching_demos
from edgeq.storage.model import Model
from edgeq.storage.run_directory import RunDirectory
from edgeq.training import planning
from edgeq.training.devices import select_device
from edgeq.training.experts import Expert, wrap_model
from edgeq.training.learner import TorchLearner
from edgeq.training.methods import get_method_class
from edgeq.training.run_state import Round, RunState
from edgeq.training.tensor_replay import TensorReplay
from edgeq.training.warm_up import WarmUp, warm_up
from edgeq.utils import memory
from edgeq.utils.deserialize import convert_json, translate_corruption_errors
from edgeq.utils.errors import require
from edgeq.utils.files import StrPath, create_output_directory, lock_directory
from edgeq.utils.progress import ProgressCallback
from edgeq.utils.signals import handle_stop_signals

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingResult:
    """The result of `train`, `distill` or `imitate`.

    Attributes:
        path: The run's directory.
        steps: The steps since the run first began.
        updates: The gradient updates since the run first began.
        seconds: The duration of this call.
        scores: The return of each training episode.
        protocol: The environment and the conditions of those scores.
        interrupted: Whether the run stopped before its end.
        method: `dqn`, `distill`, `offline`, `fqi`, `bc` or `dagger`.
        module_env: A `module:Id` environment, which later commands must be given again.
        rounds: One for each round, and none for a DQN. The policy is that of the highest merit.
        random_scores: The return of each episode of random play in the warm-up.
        hz: The control rate, if any.
    """

    path: Path
    steps: int
    updates: int
    seconds: float
    scores: list[float]
    protocol: str
    interrupted: bool
    method: str
    module_env: str | None
    rounds: list[Round]
    random_scores: list[float]
    hz: float | None


class TrainingJob:
    """A training command, whose arguments are checked before anything is opened or written.

    Args:
        env: As for `train`.
        preset: As for `train`.
        out: As for `train`.
        demos: As for `train`.
        changes: As for `train`.
        start: A model whose weights a new run starts from.
        expert: DAgger's expert, or the teacher.
    """

    def __init__(
        self,
        env: str | None,
        preset: str | None,
        out: StrPath | None,
        demos: StrPath | None,
        changes: Mapping[str, Any],
        *,
        start: Model | None = None,
        expert: Expert | None = None,
    ) -> None:
        self._started, self._start = time.monotonic(), start
        self._directory = None if out is None else RunDirectory(Path(out))
        self._stored = stored = (
            planning.read_stored_model(self._directory) if self._directory else None
        )
        self._demos = choose_demos(
            demos, self._directory.demos if self._directory and stored else None
        )
        if preset is None and stored is None:
            preset = planning.choose_preset(self._demos, env)
        given = dict(changes)
        self._device = select_device(given.pop("device", None))
        conditions = {name: given.pop(name, None) for name in (*CONDITIONS, *ENV_OPTIONS)}
        # DAgger's expert may have other frames than its learner, which always has a start.
        source = stored or start or self._demos or (expert.model if expert else None)
        safety = SafetyOptions.pop_from(given)
        own = source.task if source else None
        self._settings = settings = planning.choose_settings(
            stored,
            preset,
            given,
            start,
            is_atari=is_atari(EnvFactory(env, model_task=own).name),
            has_gpu=self._device.type == "cuda",
        )
        self._has_env_options = env is not None or any(
            each is not None for each in conditions.values()
        )
        env_factory = EnvFactory(
            env,
            conditions | {"full_frames": settings.observation_spec == FULL_FRAMES},
            own,
            safety,
            checks_compatibility=source is not self._demos,  # demonstrations have their own check
        )
        self._method = get_method_class(settings.method)(settings, env_factory, self._demos, expert)

    def check_task(self) -> Task:
        """Check and return the task without stepping it. One copy is the quickest to open."""
        with closing(self._method.open(copies=1)) as envs:
            self._require_compatible(envs.task)
            return envs.task

    def execute(self, progress: ProgressCallback) -> TrainingResult:
        """Create or restore the run, train it, and save it."""
        settings, method = self._settings, self._method
        memory.set_heap_reuse_limit()
        with configure_torch(method.torch_threads), ExitStack() as stack:
            run, envs = self._create_run(stack)
            counters = run.counters
            if run.is_finished:
                more = "rounds" if run.rounds else "--steps"
                log.info(f"This run is complete; raise {more} to train it further")
            else:
                if envs is None and method.needs_envs:
                    envs = stack.enter_context(closing(method.open()))
                self._learn_and_save(run, envs, progress)
        if run.replay.hit_byte_limit and not settings.buffer_bytes:
            log.warning(f"Memory ran short, so the buffer held {len(run.replay):,} transitions")
        epsilon = settings.final_epsilon if run.rounds else settings.get_epsilon(counters.steps)
        return TrainingResult(
            path=run.directory.path,
            steps=counters.steps,
            updates=counters.updates,
            seconds=time.monotonic() - self._started,
            scores=counters.scores,
            protocol=f"{run.model.task}, epsilon {epsilon:.2g}",
            interrupted=not run.is_finished,
            method=settings.method,
            module_env=run.model.task.env if run.model.task.needs_import else None,
            rounds=run.rounds,
            random_scores=run.model.random_scores,
            hz=method.env.safety.finite_hz,
        )

    def _learn_and_save(self, run: RunState, envs: Envs | None, progress: ProgressCallback) -> None:
        """Stop the robot and save, however learning ends. A second Ctrl-C saves nothing."""
        with handle_stop_signals(), ExitStack() as on_exit:
            on_exit.push(lambda _, error, __: _save_after(run, error))
            if envs is not None:
                on_exit.callback(envs.pause)
            self._method.learn(run, envs, progress)

    def _create_run(self, stack: ExitStack) -> tuple[RunState, Envs | None]:
        """Return the run, and its environments if a warm-up opened them."""
        settings, stored, method, checkpoint = self._settings, self._stored, self._method, None
        if self._directory and stored:
            stack.enter_context(lock_directory(self._directory.path))
            checkpoint = planning.find_checkpoint(self._directory)
        if checkpoint:
            with translate_corruption_errors(checkpoint.path):
                timing = convert_json(checkpoint.notes.get("timing", {}), SafetyOptions)
            method.env = replace(method.env, safety=method.env.safety.with_timing_of(timing))
        task, sample, envs = self._sample_environment(stack, is_resumed=checkpoint is not None)
        replay_budget = planning.get_replay_budget()
        replay, teacher = self._create_replay(task, replay_budget)
        if sample:
            planning.require_replay_fits(settings, sample.frames, replay_budget)
        specs = task.observation_spec, task.action_spec
        network = create_network(settings, *specs, sample.frames if sample else None)
        if self._start:
            network.load_weights(self._start.graphs["policy"].values())
        graph = stored.graphs["policy"] if stored else build_policy_graph(settings, *specs)
        random_scores = stored.random_scores if stored else sample.scores if sample else []
        scale = self._start.reward_scale if self._start and settings.scale_rewards else None
        model = Model(
            task, settings, {"policy": graph}, random_scores=random_scores, reward_scale=scale
        )

        kind = settings.state if settings.method == "dqn" else settings.method
        directory = self._directory or RunDirectory(
            create_output_directory(f"{task.short_name}-{kind}")
        )
        if not stored:
            stack.enter_context(lock_directory(directory.path))
        learner = TorchLearner(network, settings, self._device, task.action_spec.mask)
        safety = method.env.safety
        run = RunState(
            directory, model, replay, learner, checkpoint, self._started, safety, teacher
        )
        stack.callback(run.close)
        identity = method.expert.identity if method.expert else None
        start = wrap_model(self._start).identity if self._start else None
        if checkpoint:
            require(
                start in (None, run.start),
                f"{directory.path} began with other weights; leave out --init to resume it, "
                "or choose another --out",
            )
            require(
                run.expert == identity,
                f"{directory.path} began with another expert; name it, or choose another --out",
            )
            if frames := [frame for frame, _ in replay.iterate_newest(256)]:
                planning.require_replay_fits(settings, np.stack(frames), replay_budget)
        else:
            run.expert, run.start = identity, start
            method.fill_replay(run.replay)
            directory.keep_demos(self._demos.path if self._demos else None)
            if self._demos:  # the user's file may be moved or added to from here on
                method.demos = DemoFile(directory.demos)
            run.save()
        return run, envs

    def _create_replay(self, task: Task, max_bytes: int) -> tuple[ReplayBuffer, QNetwork | None]:
        """Return an empty buffer, and any teacher's network if the batches are tensors."""
        settings, expert, spec = self._settings, self._method.expert, task.observation_spec
        if self._demos or not planning.can_sample_on_device(settings, task, self._device, expert):
            return create_replay(settings, spec, max_bytes), None
        replay = create_replay(
            settings, spec, max_bytes, partial(TensorReplay, device=self._device)
        )
        return replay, planning.create_teacher(expert.model) if expert and expert.model else None

    def _sample_environment(
        self, stack: ExitStack, *, is_resumed: bool
    ) -> tuple[Task, WarmUp | None, Envs | None]:
        """Return the checked task, a sample of play for a new run, and any open environments."""
        method = self._method
        if self._demos and not (
            method.needs_envs or self._has_env_options
        ):  # the robot need not be at hand
            self._require_compatible(
                task := method.env.safety.constrain(
                    (self._stored or self._start or self._demos).task
                )
            )
            return task, WarmUp(planning.read_first_frames(self._demos), []), None
        if is_resumed:  # its checkpoint has the background, so nothing moves at random
            return self.check_task(), None, None
        envs = stack.enter_context(closing(method.open()))
        self._require_compatible(envs.task)
        return envs.task, warm_up(envs, method.open, self._settings), envs

    def _require_compatible(self, task: Task) -> None:
        if self._stored:
            planning.require_same_task(self._stored.task, task)
        if self._demos:
            require_matching_demos(self._demos, task)
            require(
                task.full_frames == (self._settings.observation_spec == FULL_FRAMES),
                f"{self._demos.path} has frames of {task.observation_spec.frame_shape}, which this "
                "network does not take; a flat one needs --full-frames, and the others need "
                "demonstrations without",
            )


def _save_after(run: RunState, error: BaseException | None) -> None:
    if error is None:
        run.save()
    elif isinstance(error, Exception):
        with suppress(Exception):  # as when training diverged; the first error is the one to report
            run.save()
            path, steps = run.directory.path, run.counters.steps
            log.info(f"Saved {path} at step {steps:,}; the same --out resumes it")
