"""The actor and the trainer, which the desktop and the device share."""

import logging
import math
from dataclasses import dataclass, field
from typing import Annotated, Generic, Protocol, TypeVar

import msgspec
import numpy as np

from edgeq.config.fields import Fraction
from edgeq.config.settings import Settings
from edgeq.envs.base import Step
from edgeq.replay import Batch, ReplayBuffer
from edgeq.replay.steps import DEMONSTRATION_ID, EXPERIENCE_ID
from edgeq.rl.acting import (
    FrameWindow,
    QValues,
    RandomStream,
    State,
    choose_epsilon_greedy,
    create_rng,
)
from edgeq.rl.augmentation import augment_windows
from edgeq.rl.demonstrations import DemoBuffer
from edgeq.rl.evaluation import ReturnTracker
from edgeq.rl.reward_scale import compute_reward_scale, widen_action_gap
from edgeq.specs import ObservationSpec
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import Count

LOSS_INPUTS = (
    "windows",
    "actions",
    "returns",
    "discounts",
    "next_windows",
    "importance",
    "demonstrated",
)
WINDOW_INPUTS = ("windows", "next_windows")
MOMENTS = ("exp_avg", "exp_avg_sq")  # torch's names for Adam's, which both learners use
TD_ERROR_SMOOTHING = 0.02  # the weight of the newest batch in `Counters.td_error`
_DIVERGENCE_FACTOR = 10
_MIN_DEMO_FRACTION = 1 / 8  # of a batch, however few demonstrations there are

RewardScale = Annotated[float, msgspec.Meta(gt=0, le=1e39)]  # rewards are float32

log = logging.getLogger(__name__)


BatchT = TypeVar("BatchT", contravariant=True)  # a batch in the form that a learner takes


class Learner(Protocol[BatchT]):
    """A Q-network with its optimizer: torch on the desktop, onnxruntime on the device."""

    def update(self, batch: BatchT, learning_rate: float, /) -> Array:
        """Take one optimizer step on `batch`, and return the (batch,) TD errors."""

    def sync_target(self) -> None:
        """Copy the online network's weights to the target network."""


@dataclass
class Counters:
    """The progress of a run or a loop since it first began.

    Attributes:
        steps: Actions taken, summed over the parallel environments.
        updates: Gradient updates.
        scores: The return of each finished episode.
        td_error: An exponential moving average of the absolute TD error.
        beat_demos: Whether the demonstrations were dropped for being outperformed.
        reward_scale: The divisor of returns, or None if there is none yet.
        action_gap: The setting of that name, as widened for the first nonzero rewards.
    """

    steps: Count = 0
    updates: Count = 0
    scores: list[float] = field(default_factory=list)
    td_error: float = 0.0
    beat_demos: bool = False
    reward_scale: RewardScale | None = None
    action_gap: Fraction | None = None


class Actor:
    """Chooses epsilon-greedy actions, and counts steps and scores.

    Args:
        settings: The number of environments, the window and the exploration schedule.
        observation_spec: The frames that it observes.
        q_values: The policy's action values.
        counters: Updated in place.
        window: The frames to pass to `q_values`. Default: those of a state.
    """

    def __init__(
        self,
        settings: Settings,
        observation_spec: ObservationSpec,
        q_values: QValues,
        counters: Counters,
        window: int | None = None,
    ) -> None:
        self._settings, self._q_values, self._counters = settings, q_values, counters
        self._rng = create_rng(settings.seed, RandomStream.EXPLORATION, counters.steps)
        self._window = FrameWindow(settings.copies, window or settings.window, observation_spec)
        self._returns = ReturnTracker(settings.copies)
        self.actions = np.zeros(settings.copies, np.int64)  # the latest, unless overridden

    def observe(self, step: Step) -> None:
        """Add the frames of `step` to the window, and record any episode that it ends."""
        self._window.push(step.frames, self.actions, step.first)
        self._counters.scores += self._returns.add_step(step).tolist()

    def act(self) -> Array:
        """Return one action index for each environment, for the latest observed step."""
        epsilon = self._settings.get_epsilon(self._counters.steps)
        q_values = self._q_values(self._window.state)
        self.actions = choose_epsilon_greedy(q_values, epsilon, self._rng)
        self._counters.steps += len(self.actions)
        return self.actions


class Trainer(Generic[BatchT]):
    """Stores steps in replay, and feeds batches from it to the learner.

    `update` touches only the learner, and the other methods only replay, so they may overlap.

    Args:
        settings: The batch size, the reward handling and the target period.
        observation_spec: The frames that it stores.
        replay: The buffer of the agent's own transitions.
        learner: Takes the updates.
        counters: Updated in place.

    Attributes:
        teacher: For distillation. Its (batch, actions) values replace a batch's `returns`.
    """

    def __init__(
        self,
        settings: Settings,
        observation_spec: ObservationSpec,
        replay: ReplayBuffer,
        learner: Learner[BatchT],
        counters: Counters,
    ) -> None:
        self.replay, self._learner, self._observation_spec = replay, learner, observation_spec
        self._settings, self._counters = settings, counters
        self._rng = create_rng(
            settings.seed, RandomStream.SAMPLING, counters.steps or counters.updates
        )
        self.demos: DemoBuffer | None = None
        self.teacher: QValues | None = None

    def keep(self, demos: DemoBuffer) -> None:
        """Sample from `demos` too, and take their size from replay, until they are outperformed."""
        demos.load_best_episodes()
        self.demos, replay = demos, self.replay
        self._original_limits = replay.capacity, replay.max_bytes
        replay.capacity = max(replay.streams, self._settings.buffer - len(demos.replay))
        if replay.max_bytes is not None:
            replay.max_bytes = max(replay.min_bytes, replay.max_bytes - demos.replay.nbytes)

    def store(self, actions: Array, step: Step) -> None:
        """Store `step`, with the `actions` that led to it."""
        if self.demos and step.first.any() and self.demos.is_outperformed_by(self._counters.scores):
            log.info(f"Dropping the demonstrations: recent scores beat {self.demos.score:g}")
            self.demos, self._counters.beat_demos = None, True
            self.replay.capacity, self.replay.max_bytes = self._original_limits
        rewards = step.rewards.clip(-1, 1) if self._settings.clip_rewards else step.rewards
        self.replay.add(step.frames, actions, rewards, terminal=step.terminal, first=step.first)

    def sample(self) -> Batch:
        """Draw a batch. With `scale_rewards`, its returns are in units of the reward scale.

        With `augment`, only its states are augmented: clean next states give steadier targets.
        """
        batch = self._sample_unscaled()
        returns = self.teacher(State.of(batch)) if self.teacher else self._scale_returns(batch)
        if self._settings.augment:
            augment_windows(batch.windows, self._observation_spec, self._rng)
        return batch._replace(returns=returns)

    def _scale_returns(self, batch: Batch) -> Array:
        if batch.returns.any():
            self.fit_reward_scale()
        scaled: Array = batch.returns / np.float32(self._counters.reward_scale or 1)
        return scaled

    def fit_reward_scale(self) -> None:
        """Set the reward scale and the action gap, if unset. A stored reward must be nonzero."""
        counters = self._counters
        if self._settings.scale_rewards and None in (counters.reward_scale, counters.action_gap):
            rewards = self.get_rewards()
            counters.reward_scale = counters.reward_scale or compute_reward_scale(rewards)
            counters.action_gap = widen_action_gap(self._settings.action_gap, rewards)

    def get_rewards(self) -> Array:
        """Return the stored rewards, those of the demonstrations included."""
        buffers = [self.replay] + ([self.demos.replay] if self.demos else [])
        return np.concatenate([buffer.get_rewards() for buffer in buffers])

    def has_diverged(self) -> bool:
        """Return whether the mean TD error is far beyond any value that the rewards allow."""
        counters, horizon = self._counters, 1 / max(1 - self._settings.discount, 1e-3)
        if self._settings.method == "distill":  # its targets are fixed, and its error is squared
            return not math.isfinite(counters.td_error)
        if counters.td_error <= _DIVERGENCE_FACTOR * horizon:  # the usual case reads no replay
            return False
        largest = np.abs(self.get_rewards()).max(initial=0) / (counters.reward_scale or 1)
        return not counters.td_error <= _DIVERGENCE_FACTOR * horizon * largest  # true for NaN

    def _sample_unscaled(self) -> Batch:
        size, sequences = self._settings.batch_size, self._settings.is_recurrent
        windows = math.ceil(size / self._settings.window) if sequences else size
        if self.demos is None:
            return self.replay.sample(windows, self._rng, sequences=sequences)
        demo_replay = self.demos.replay
        demo_fraction = len(demo_replay) / (len(demo_replay) + len(self.replay))
        count = math.ceil(max(demo_fraction, _MIN_DEMO_FRACTION) * windows)
        demo_batch = demo_replay.sample(count, self._rng, sequences=sequences)
        demo_batch.ids[:] = EXPERIENCE_ID if self.demos.is_experience else DEMONSTRATION_ID
        if count == windows:
            return demo_batch
        agent_batch = self.replay.sample(windows - count, self._rng, sequences=sequences)
        return Batch(*map(np.concatenate, zip(demo_batch, agent_batch, strict=True)))

    @property
    def can_sample(self) -> bool:
        """Whether replay or the demonstrations hold a transition."""
        return self.demos is not None or len(self.replay) > 0

    def update(self, batch: BatchT, learning_rate: float) -> Array:
        """Take one update on `batch`, sync the target when due, and return the TD errors."""
        errors, counters = self._learner.update(batch, learning_rate), self._counters
        counters.td_error += TD_ERROR_SMOOTHING * (float(np.abs(errors).mean()) - counters.td_error)
        self.count_update()
        return errors

    def count_update(self) -> None:
        """Record that the learner took an update, and sync its target when due."""
        self._counters.updates += 1
        is_due = self._counters.updates % self._settings.target_period == 0
        if is_due and self._settings.method in ("dqn", "offline"):
            self._learner.sync_target()

    def prioritize(self, batch: Batch, errors: Array) -> None:
        """Set the priorities of `batch` from its TD `errors`, if replay is prioritized."""
        if self._settings.prioritized:
            self.replay.prioritize(batch.ids, errors)
