"""The definition of a study's cell: every input that determines its result."""

import hashlib
import re
from dataclasses import dataclass, replace

import msgspec

from edgeq.config.settings import Settings
from edgeq.envs.base import Shifts, Task
from edgeq.experiments.results.inputs import describe_inputs
from edgeq.online.options import LoopOptions
from edgeq.utils.units import format_count, format_size

# Fixed, so that stored cells keep their identity and labels when the defaults of `run` change.
STUDY_LOOP_OPTIONS = LoopOptions(learning_rate=1e-3, update_every=8)


@dataclass(frozen=True)
class DevicePhase:
    """A cell's phase of learning on the device.

    Attributes:
        shifts: The changes to the environment that it learns under.
        steps: Its length.
        options: The options of `edgeq run --learn`.
        model: The SHA-256 of the user's bundle, if that replaces training.
    """

    shifts: Shifts
    steps: int
    options: LoopOptions
    model: str | None = None


@dataclass(frozen=True)
class DemoSource:
    """The demonstrations that a cell derives from.

    Attributes:
        demos: The SHA-256 of the user's file.
        top: How many of its best episodes are used.
        transitions: The transitions in those episodes, and in any data recorded instead of them.
        data: The initial data: `demos`, `random`, or the teacher's episodes, `bc` or `dagger`.
        teacher: The cell that records that data. For DAgger, the clone that it starts from.
        expert: The SHA-256 of DAgger's expert.
    """

    demos: str
    top: int
    transitions: int
    data: str = "demos"
    teacher: "Cell | None" = None
    expert: str | None = None


@dataclass(frozen=True)
class Cell:
    """One job of a study. Equal cells give the same result.

    Attributes:
        task: The environment and protocol of training.
        settings: The training settings.
        episodes: The number of evaluation episodes.
        timed: Whether it measures training speed instead of a score.
        device: The phase that follows training, if any.
        start: Its demonstrations, if any.
        inputs: `describe_inputs(task)`, so that cells with different cameras are not equal.
    """

    task: Task
    settings: Settings
    episodes: int
    timed: bool = False
    device: DevicePhase | None = None
    start: DemoSource | None = None
    inputs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", describe_inputs(self.task))

    @property
    def seed(self) -> int:
        """The seed of its last phase."""
        return self.device.options.seed if self.device else self.settings.seed

    @property
    def kind(self) -> str:
        """Its category in a study's plan."""
        return "on the device" if self.device else "timed" if self.timed else "trained"

    @property
    def parent(self) -> "Cell | None":
        """The cell whose bundle it needs, if any."""
        if self.device:
            return None if self.device.model else replace(self, device=None)
        return self.start.teacher if self.start else None

    @property
    def lineage(self) -> "list[Cell]":
        """Its ancestors, oldest first, and then itself."""
        return [*self.parent.lineage, self] if self.parent else [self]

    @property
    def teaching(self) -> str:
        """A checksum of its teachers' settings and its expert, which is equal for all seeds.

        It changes when `Settings` gains a field, so a stored value must not be compared.
        """
        teachers = [replace(each.settings, seed=0) for each in self.lineage[:-1]]
        experts = [each.start.expert for each in self.lineage if each.start]
        return hashlib.sha256(msgspec.json.encode([teachers, experts])).hexdigest()[:6]

    @property
    def name(self) -> str:
        """A readable file name that ends with a checksum of the whole definition."""
        settings = self.settings
        limit = settings.buffer_bytes
        size = format_size(limit) if limit else format_count(settings.buffer)
        parts = [self.task.short_name[:40], settings.state, "timed" if self.timed else size]
        if self.start:
            source = settings.method if settings.imitates else f"from-{self.start.data}"
            parts.insert(1, f"{source}-top{self.start.top}")
        if self.device:
            buffer = self.device.options.buffer
            parts[-1] = "device" + (f"-{format_count(int(buffer))}" if buffer else "")
        digest = hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:8]
        return re.sub(r"[^\w.-]", "", "-".join([*parts, f"seed{self.seed}", digest])).lower()
