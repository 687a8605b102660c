"""The records. Their field names are stored; a field is empty if it was not measured."""

from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Self

import msgspec
import numpy as np

from edgeq.config.settings import Settings
from edgeq.envs.base import Task
from edgeq.rl.episodes import DemoSummary
from edgeq.utils.deserialize import Count, Finite, Positive

Curve = list[tuple[Count, Finite]]  # the step or round, and a mean over recent episodes


@dataclass(frozen=True)
class Measurement:
    """A row of a profile.

    Attributes:
        model: The bundle's name.
        host: The machine that was profiled.
        buffer: Replay's capacity in transitions.
        storage: Replay's layout.
        replay_bytes: Replay's size.
        peak_bytes: The peak RSS of the whole process.
        estimated: Whether the sizes are extrapolated, because the buffer was too large to profile.
        parts: The growth of the RSS for each component, in bytes.
        act_us: The median time to choose an action, in microseconds.
        update_ms: The median time of an update, in milliseconds.
        act_p99_us: The 99th percentile of the time to choose an action, in microseconds.
        acting_bytes: The peak RSS of a process that only acts.
        budget_bytes: About the smallest `--memory` that holds `peak_bytes`. Profiles from 0.2.0
            have none, and their peak includes library pages that a loop now unmaps.
    """

    model: str
    host: str
    buffer: Positive
    storage: str
    replay_bytes: Count | None
    peak_bytes: Positive
    estimated: bool
    parts: dict[str, int] = field(default_factory=dict)
    act_us: Finite | None = None
    update_ms: Finite | None = None
    act_p99_us: Finite | None = None
    acting_bytes: Positive | None = None
    budget_bytes: Positive | None = None

    @property
    def required_bytes(self) -> int:
        """The memory budget that it needs."""
        return self.budget_bytes or self.peak_bytes


@dataclass(frozen=True)
class Motion:
    """How much of a policy's observations a difference frame preserves.

    Attributes:
        objects: The fraction of pixels that differ from the median frame.
        cancelled: The fraction of those that are zero in the difference frame.
        example: Two typical consecutive frames, side by side in one PNG.
    """

    objects: Finite
    cancelled: Finite
    example: bytes = field(repr=False)


@dataclass(frozen=True)
class Run:
    """One trained model.

    Attributes:
        name: Its label in reports.
        task: Its environment and protocol.
        settings: Its training settings.
        steps: The environment steps that it trained for.
        host: The machine that trained it.
        seconds: The training time.
        transitions: The transitions in its buffer at the end.
        parameters: The network's parameter count.
        curve: The score during training.
        scores: The score of each evaluation episode, by precision.
        agreement: The fraction of states in which int8 and fp32 choose the same action.
        random_scores: The episode scores of a random policy.
        motion: Statistics of its difference frames.
        measurements: The rows of its profiles.
        updates: The number of gradient steps.
        rounds: The number of rounds. If it is not 0, the curves count rounds instead of steps.
        errors: The mean error during training, if it began with demonstrations.
        demos: The demonstrations that it began with.
        basis: The study's original demonstrations, from which `demos` derive.
        teaching: `Cell.teaching`, which `read_outcome` recomputes.
        expert_scores: The episode scores of DAgger's expert.
        held_scores: The episode scores of the best constant action.
        estimate: Its memory as estimated from its bundle, with the latency that `export` measured.
        device_steps: The steps that it then learned for on a device, if a loop exported it.
        study: The name of the study that it was read from.
    """

    name: str
    task: Task
    settings: Settings
    steps: Count
    host: str
    seconds: Finite | None = None
    transitions: Count | None = None
    parameters: Positive | None = None
    curve: Curve = field(default_factory=list)
    scores: dict[str, list[Finite]] = field(default_factory=dict)
    agreement: Finite | None = None
    random_scores: list[Finite] = field(default_factory=list)
    motion: Motion | None = None
    measurements: list[Measurement] = field(default_factory=list)
    updates: Count | None = None
    rounds: Count = 0
    errors: Curve = field(default_factory=list)
    demos: DemoSummary | None = None
    basis: DemoSummary | None = None
    teaching: str = ""
    expert_scores: list[Finite] = field(default_factory=list)
    held_scores: list[Finite] = field(default_factory=list)
    estimate: Measurement | None = None
    device_steps: Count | None = None
    study: str = ""

    @property
    def seed(self) -> int:
        """The training seed."""
        return self.settings.seed

    @property
    def mean_score(self) -> float | None:
        """The mean evaluation score in fp32."""
        return float(np.mean(self.scores["fp32"])) if self.scores.get("fp32") else None

    @property
    def final_score(self) -> float | None:
        """The last point of `curve`."""
        return self.curve[-1][1] if self.curve else None

    @property
    def is_warm_start(self) -> bool:
        """Whether it used demonstrations, or a method other than DQN."""
        return self.demos is not None or self.settings.works_in_rounds

    @property
    def is_finished(self) -> bool:
        """Whether it trained for as long as its settings specify."""
        return self.settings.is_finished(self.steps, self.rounds)

    @property
    def buffer(self) -> int:
        """The buffer's size in transitions. With a limit in bytes, the count at the end."""
        limited = self.settings.buffer_bytes and self.transitions
        return (self.transitions or 0) if limited else self.settings.buffer

    @property
    def was_full(self) -> bool:
        """Whether the buffer filled. If not, the score is no evidence about that buffer size."""
        stored = self.steps if self.transitions is None else self.transitions
        return stored >= 0.9 * self.buffer

    def get_measurements(self, storage: str) -> list[Measurement]:
        """Return the rows for the layout `storage`, at the buffer size that it was trained with."""
        rows = (row for row in self.measurements if row.replay_bytes)
        return [row for row in rows if (row.storage, row.buffer) == (storage, self.buffer)]

    def merge(self, other: Self) -> Self:
        """Return a copy with empty fields filled from `other`, a record of the same model."""
        missing = [each.name for each in fields(self) if not getattr(self, each.name)]
        added = [each for each in other.measurements if each not in self.measurements]
        filled = {name: getattr(other, name) for name in missing}
        return replace(replace(self, **filled), measurements=self.measurements + added)


@dataclass(frozen=True)
class Loop:
    """A period of learning on the device.

    Attributes:
        name: Its label in reports.
        task: Its environment and protocol, with the shifts that it learned under.
        settings: The settings that its bundle was trained with.
        steps: The environment steps on the device.
        host: The machine that ran it.
        seed: The loop's own seed.
        options: Its non-default options, except the buffer limits and the seed.
        size: A label for its buffer limits, in transitions and in bytes.
        transitions: The transitions in its buffer at the end.
        stopped_learning: Whether its learner failed.
        peak_bytes: The peak RSS of the whole process.
        kept: The number of candidate weights that were promoted.
        curve: The score during learning.
        scores: The score of each evaluation episode after learning.
        frozen_scores: The same for the bundle before learning. Only a study measures them.
        random_scores: The same for a random policy.
    """

    name: str
    task: Task
    settings: Settings
    steps: Count
    host: str
    seed: Count = 0
    options: str = ""
    size: str = ""
    transitions: Count = 0
    stopped_learning: bool = False
    peak_bytes: Positive | None = None
    kept: Count | None = None
    curve: Curve = field(default_factory=list)
    scores: list[Finite] = field(default_factory=list)
    frozen_scores: list[Finite] = field(default_factory=list)
    random_scores: list[Finite] = field(default_factory=list)

    @property
    def final_score(self) -> float | None:
        """The last point of `curve`."""
        return self.curve[-1][1] if self.curve else None


@dataclass(frozen=True)
class Timing:
    """A measurement of training speed. `was_alone` is whether the host was otherwise idle."""

    name: str
    task: Task
    settings: Settings
    host: str
    steps_per_second: Annotated[float, msgspec.Meta(gt=0)]
    was_alone: bool


@dataclass(frozen=True)
class Outcome:
    """The result of a study's cell: one record, or else an error message in `problem`."""

    run: Run | None = None
    loop: Loop | None = None
    timing: Timing | None = None
    problem: str | None = None

    @property
    def record(self) -> Run | Loop | Timing | None:
        """The record, unless the cell failed."""
        return self.run or self.loop or self.timing
