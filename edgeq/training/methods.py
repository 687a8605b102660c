"""The training methods: the environments, the initial data and the loop of each."""

import pkgutil
from abc import ABC, abstractmethod
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace

from edgeq.config.settings import Settings
from edgeq.envs.base import Envs
from edgeq.envs.dead_band import DeadBandWrapper
from edgeq.envs.factory import EnvFactory, choose_env_count
from edgeq.envs.safety import SafetyWrapper
from edgeq.inference.session import QFunction
from edgeq.replay import ReplayBuffer
from edgeq.specs import FULL_FRAMES
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.demo_selection import require_matching_rewards
from edgeq.training import dqn, rounds
from edgeq.training.experts import Expert, LabelingWrapper
from edgeq.training.run_state import RunState
from edgeq.training.sb3_teacher import Sb3Teacher
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.host import get_cpu_count
from edgeq.utils.progress import ProgressCallback
from edgeq.utils.signals import StopRequested, is_stop_requested

_NEEDS_DEMOS = "this preset learns from demonstrations; name a file of them with --demos"


def _get_learner_thread_count() -> int:
    return min(4, max(1, get_cpu_count() // 2))


@dataclass
class Method(ABC):
    """The base class of a training method.

    Args:
        settings: The run's settings.
        env: Opens its environments.
        demos: Its demonstrations, if any.
        expert: DAgger's expert, or the teacher.

    Raises:
        EdgeqError: The method lacks an input that it needs.
    """

    settings: Settings
    env: EnvFactory
    demos: DemoFile | None
    expert: Expert | None

    needs_envs = True

    def __post_init__(self) -> None:
        require(self.demos or not self.settings.pretrain, _NEEDS_DEMOS)
        if self.demos:
            require_matching_rewards(self.demos, self.settings)
        self.check_inputs()

    @property
    def torch_threads(self) -> int:
        """The threads for torch. The other cores step the environments."""
        return (
            get_cpu_count()
            if self.settings.observation_spec == FULL_FRAMES
            else _get_learner_thread_count()
        )

    def check_inputs(self) -> None:  # noqa: B027
        """Raise `EdgeqError` if a required input is missing."""

    def fill_replay(self, replay: ReplayBuffer) -> None:  # noqa: B027
        """Add a new run's initial data to `replay`."""

    @abstractmethod
    def open(self, copies: int | None = None) -> Envs:
        """Open `copies` environments, by default as many as the method trains on."""

    @abstractmethod
    def learn(self, run: RunState, envs: Envs | None, progress: ProgressCallback) -> None:
        """Continue `run` until it ends or a stop is requested, in `envs` if `needs_envs`."""


class DeepQLearning(Method):
    """DQN, after any pre-training on demonstrations."""

    def open(self, copies: int | None = None) -> Envs:
        """Open the training environments, on the cores that torch leaves."""
        threads = max(1, get_cpu_count() - _get_learner_thread_count())
        return self.env.open(copies or self.settings.copies, threads=threads)

    def learn(self, run: RunState, envs: Envs | None, progress: ProgressCallback) -> None:
        """Pre-train if there are demonstrations, and then run the DQN loop."""
        assert isinstance(envs, SafetyWrapper)
        if self.demos and not run.counters.beat_demos:
            dqn.pretrain(run, self.demos, progress)
        if not is_stop_requested():
            dqn.train_dqn(run, envs, self.env, progress)


class Distillation(DeepQLearning):
    """The DQN loop, with a teacher's action values as the targets."""

    def check_inputs(self) -> None:
        """Require a teacher whose state is part of the student's."""
        if self.expert is None or not (self.expert.model or self.expert.agent):
            raise EdgeqError("distillation needs its teacher; use `edgeq distill TEACHER`")
        model = self.expert.model
        require(
            not (self.settings.is_recurrent or (model and model.settings.is_recurrent)),
            "a recurrent model cannot be a teacher or a student; use `edgeq imitate dagger`",
        )
        if model is None:
            return
        require(
            model.settings.window <= self.settings.window,
            f"the teacher sees {model.settings.window} frames and the student "
            f"{self.settings.window}; use --state stack --depth {model.settings.window}",
        )
        require(
            model.settings.observation_spec == self.settings.observation_spec,
            "only one of the teacher and the student is flat; use `edgeq imitate dagger`",
        )

    def open(self, copies: int | None = None) -> Envs:
        """Open the environments. A Stable-Baselines3 teacher has no task to check before that."""
        with ExitStack() as on_error:
            envs = on_error.enter_context(closing(super().open(copies)))
            if self.expert and self.expert.agent:
                self._sb3_teacher = Sb3Teacher(self.expert.agent, envs.task, self.settings)
            on_error.pop_all()
        return envs

    def learn(self, run: RunState, envs: Envs | None, progress: ProgressCallback) -> None:
        """Run the DQN loop. The teacher sees each state before its augmentation."""
        assert self.expert is not None
        assert envs is not None
        if model := self.expert.model:
            q_function, window = QFunction(model.graphs["policy"]), model.settings.window
            run.counters.reward_scale = model.reward_scale
            run.trainer.teacher = lambda state: q_function(state.select_newest(window))
        else:
            run.trainer.teacher = self._sb3_teacher
            with suppress(StopRequested):
                self._sb3_teacher.calibrate(run, envs, progress)
        super().learn(run, envs, progress)


class RoundBasedMethod(Method):
    """The base class of the methods that alternate fitting with evaluation."""

    def check_inputs(self) -> None:
        """Require demonstrations."""
        require(self.demos, _NEEDS_DEMOS)

    def get_validation_indices(self) -> set[int]:
        """Return the demonstrated episodes that are held out of training."""
        return set()

    def fill_replay(self, replay: ReplayBuffer) -> None:
        """Add the demonstrations that are not held out."""
        if self.demos:
            indices = set(range(len(self.demos.summaries))) - self.get_validation_indices()
            rounds.fill_replay(replay, self.demos, indices, self.settings)

    def open(self, copies: int | None = None) -> Envs:
        """Open environments whose episodes end, as each round scores whole ones."""
        copies = copies or choose_env_count(self.env.name, self.settings.eval_games)
        return self.env.open(copies, threads=get_cpu_count(), scored=True)

    @abstractmethod
    def create_evaluator(self, envs: Envs | None) -> rounds.RoundEvaluator:
        """Return the function that scores each round, in `envs` if the method needs them."""

    def learn(self, run: RunState, envs: Envs | None, progress: ProgressCallback) -> None:
        """Run the remaining rounds."""
        rounds.train_in_rounds(run, self.create_evaluator(envs), progress)


class Cloning(RoundBasedMethod):
    """Behavior cloning, which needs no environment."""

    needs_envs = False

    def get_validation_indices(self) -> set[int]:
        """Return a seeded tenth of the episodes."""
        assert self.demos is not None
        return rounds.choose_validation_episodes(self.demos, self.settings)

    def check_inputs(self) -> None:
        """Require enough demonstrations to hold one episode out."""
        super().check_inputs()
        enough = self.demos and len(self.demos.summaries) >= 2
        require(enough, "cloning validates on whole episodes, and needs 2 or more; record another")

    def create_evaluator(self, envs: Envs | None) -> rounds.RoundEvaluator:
        """Score each round on the held-out episodes."""
        assert self.demos is not None
        return rounds.create_validation_evaluator(
            self.demos, self.get_validation_indices(), self.settings
        )

    def learn(self, run: RunState, envs: Envs | None, progress: ProgressCallback) -> None:
        """Set the action prior if `balanced`, and run the remaining rounds."""
        if self.demos and self.settings.balanced:
            run.learner.set_action_prior(self.demos.count_actions())
        super().learn(run, envs, progress)


class Dagger(RoundBasedMethod):
    """DAgger: an expert labels the states that the learner visits."""

    def check_inputs(self) -> None:
        """Require an expert."""
        require(self.expert, "DAgger needs its expert; use `edgeq imitate dagger` with --expert")

    def fill_replay(self, replay: ReplayBuffer) -> None:
        """Add nothing: another player's demonstrations would contradict the expert."""

    def open(self, copies: int | None = None) -> Envs:
        """Open environments whose frames the expert sees before the learner's dead band."""
        assert self.expert is not None
        renders = self.expert.takes_images
        copies = copies or (
            1 if renders else choose_env_count(self.env.name, self.settings.eval_games)
        )
        raw_factory = replace(self.env, changes={**self.env.changes, "dead_band": 0})
        raw_envs = raw_factory.open(copies, threads=get_cpu_count(), scored=True, renders=renders)
        with ExitStack() as on_error:
            labeler = LabelingWrapper(on_error.enter_context(closing(raw_envs)), self.expert)
            on_error.pop_all()
        return _LabeledEnvs(labeler, self.env.dead_band)

    def create_evaluator(self, envs: Envs | None) -> rounds.RoundEvaluator:
        """Score each round on episodes, and store them with the expert's actions."""
        assert isinstance(envs, _LabeledEnvs)
        return rounds.create_episode_evaluator(envs, envs.labeler)


class _LabeledEnvs(DeadBandWrapper):
    def __init__(self, labeler: LabelingWrapper, dead_band: int) -> None:
        super().__init__(labeler, dead_band)
        self.labeler = labeler


# By name, so that a method can be defined in a higher package and is imported only when used.
_METHODS = {
    "dqn": f"{__name__}:DeepQLearning",
    "distill": f"{__name__}:Distillation",
    "bc": f"{__name__}:Cloning",
    "dagger": f"{__name__}:Dagger",
    "offline": "edgeq.training.offline:OfflineQLearning",
    "fqi": "edgeq.experiments.papers.fitted_q:FittedQIteration",
}


def get_method_class(name: str) -> type[Method]:
    """Return the class for the setting `method` with the value `name`."""
    method_class: type[Method] = pkgutil.resolve_name(_METHODS[name])
    return method_class
