"""The training settings, in groups. docs/settings.md explains each one to users.

The defaults here may improve: `storage/migrations.py` keeps stored runs as they were.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from edgeq.config.fields import (
    ByteCount,
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    check_field,
    limit_count,
    parse_fields,
)
from edgeq.config.networks import NetworkSettings
from edgeq.utils.errors import require

NETWORK_FIELDS = tuple(field.name for field in fields(NetworkSettings))


@dataclass(frozen=True, kw_only=True)
class ReplaySettings:
    """What replay stores, and how it is sampled.

    Args:
        buffer: The capacity, in transitions.
        buffer_bytes: A further limit in bytes, or 0 for none.
        storage: The layout of the frames.
        n_step: The most rewards that one return sums.
        prioritized: Whether to sample by TD error.
        priority_correction: The exponent of the importance weights.
    """

    buffer: PositiveCount = 50_000
    buffer_bytes: ByteCount = 0
    storage: Literal["compressed", "frames", "states"] = "compressed"
    n_step: Annotated[int, limit_count(100)] = 5
    prioritized: bool = True
    priority_correction: Fraction = 0.4


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """The temporal-difference loss.

    Args:
        discount: The weight of the next step's value.
        double: Whether the online network chooses the action to bootstrap from (Double DQN).
        action_gap: The coefficient of advantage learning, or 0 for none.
        temperature: That of a soft maximum over actions, as in Munchausen DQN, or 0 for none.
        huber: Whether the loss is Huber's instead of the squared error.
        clip_rewards: Whether replay stores rewards clipped to -1..1.
        scale_rewards: Whether returns are divided by the reward scale.
        margin: How far a demonstrated action's value should lead the others, or 0 for no such loss.
    """

    discount: Fraction = 0.99
    double: bool = False
    action_gap: Fraction = 0.3
    temperature: NonNegative = 0.0
    huber: bool = True
    clip_rewards: bool = True
    scale_rewards: bool = False
    margin: NonNegative = 0.8


LOSS_FIELDS = tuple(field.name for field in fields(LossSettings))
# These define what an action value means, so a model that continues another's values keeps them.
VALUE_FIELDS = (*LOSS_FIELDS, "priority_correction")


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    """How long a run acts, explores and evaluates. A step is one action in one environment.

    Args:
        steps: The length of the run.
        copies: The number of parallel environments.
        seed: The seed of every random stream.
        explore_steps: The steps over which epsilon falls from 1.
        final_epsilon: The probability of a random action after that.
        learning_starts: The steps before the first update.
        update_every: The steps for each update.
        eval_every: The steps between evaluations, or 0 for none.
        eval_games: The episodes in an evaluation or a round.
    """

    steps: PositiveCount = 300_000
    copies: Annotated[int, limit_count(1024)] = 32
    seed: Count = 0
    explore_steps: Count = 25_000
    final_epsilon: Fraction = 0.01
    learning_starts: Count = 5_000
    update_every: PositiveCount = 16
    eval_every: Count = 100_000
    eval_games: PositiveCount = 2

    def get_epsilon(self, steps: int) -> float:
        """Return the probability of a random action after `steps` steps."""
        explored = steps / self.explore_steps if steps < self.explore_steps else 1.0
        return 1 + (self.final_epsilon - 1) * explored

    def get_update_count(self, steps: int) -> int:
        """Return the number of updates that are due after `steps` steps."""
        return max(0, steps - self.learning_starts) // self.update_every


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """Adam and the target network.

    Args:
        batch_size: The transitions in one update.
        learning_rate: The initial step size.
        adam_epsilon: The constant in Adam's denominator.
        decay_share: The last fraction of the run, over which the rate falls to 0.
        cooling_steps: The steps after which the rate falls as 1 / steps, or 0 for never.
        quantize_share: The last fraction of a DQN or distillation run, with weights as in int8.
        target_period: The updates between copies to the target network.
    """

    batch_size: Annotated[int, limit_count(4096)] = 64
    learning_rate: Positive = 5e-4
    adam_epsilon: Positive = 1.5e-4
    decay_share: Fraction = 0.4
    cooling_steps: Count = 0
    quantize_share: Fraction = 0.0
    target_period: PositiveCount = 100


@dataclass(frozen=True, kw_only=True)
class MethodSettings:
    """The training method, and its use of demonstrations.

    Args:
        method: DQN, distillation, offline Q-learning, fitted Q-iteration, cloning or DAgger.
        demo_share: The largest fraction of the buffer that demonstrations keep.
        pretrain: The updates on demonstrations before the first step.
        rounds: The length of a run in rounds.
        round_updates: The updates in a round, or 0 for one pass over the data.
        collect_every: The rounds between additions of episodes to the data.
        conservatism: Offline, the weight of the penalty on actions that the data lacks.
        student: The network that a finished DQN run is distilled into, if its own is too large
            for a device. Empty for none.
        balanced: Whether cloning corrects for the frequency of each action.
    """

    method: Literal["dqn", "distill", "offline", "fqi", "bc", "dagger"] = "dqn"
    demo_share: Annotated[float, Meta(gt=0, lt=1, description="between 0 and 1")] = 0.5
    pretrain: Count = 0
    rounds: PositiveCount = 25
    round_updates: Count = 0
    collect_every: PositiveCount = 1
    conservatism: NonNegative = 0.1
    student: str = ""
    balanced: bool = False

    @property
    def works_in_rounds(self) -> bool:
        """Whether the run alternates fitting with evaluation, instead of learning as it acts."""
        return self.method not in ("dqn", "distill")

    @property
    def imitates(self) -> bool:
        """Whether the loss is the cross-entropy of demonstrated actions."""
        return self.method in ("bc", "dagger")


@dataclass(frozen=True, kw_only=True)
class Settings(
    MethodSettings,
    OptimizerSettings,
    LossSettings,
    ScheduleSettings,
    ReplaySettings,
    NetworkSettings,
):
    """All groups in one flat namespace, as `--set` and the stored formats have them.

    Raises:
        EdgeqError: A value is out of range, or two values conflict.
    """

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "network":  # a stored model needs no row; `changed` checks a new name
                check_field(Settings, name, value)
        self.check_network()
        require(
            not self.works_in_rounds or self.storage == "compressed",
            f"{self.method} keeps its data compressed; leave out storage",
        )

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes`, whose values may be text such as `50k`. None is skipped."""
        return replace(self, **parse_changes(changes))

    @property
    def streams(self) -> int:
        """The streams in replay. Methods that work in rounds store one episode after another."""
        return 1 if self.works_in_rounds else self.copies

    def is_finished(self, steps: int, rounds: int) -> bool:
        """Return whether a run is complete after `steps` steps and `rounds` rounds."""
        return rounds >= self.rounds if self.works_in_rounds else steps >= self.steps

    def rounds_weights_at(self, steps: int) -> bool:
        """Return whether the weights are kept on int8's grid after `steps` steps."""
        has_begun = steps >= max((1 - self.quantize_share) * self.steps, self.learning_starts)
        return self.quantize_share > 0 and has_begun and bool(self.architecture.layers)

    def get_learning_rate(self, steps: int) -> float:
        """Return the learning rate after `steps` steps."""
        ending = max(0, 1 - steps / self.steps) / self.decay_share if self.decay_share else 1
        cooled = self.cooling_steps / steps if 0 < self.cooling_steps < steps else 1
        return self.learning_rate * min(ending, cooled)


def check_device(name: str | None) -> None:
    """Raise `EdgeqError` unless `name` is a value of `--device`. No run stores it."""
    is_known = name in (None, "auto", "cpu", "cuda", "mps")
    require(is_known, f"unknown device {name!r}; choose auto, cpu, cuda or mps")


def parse_changes(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Convert and check the settings in `changes`. Raises `EdgeqError` for a bad name or value."""
    return parse_fields(Settings, changes)
