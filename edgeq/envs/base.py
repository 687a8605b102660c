"""The environment interface, and the description of a task."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from edgeq.envs.actions import ActionGrid
from edgeq.envs.layout import ObservationLayout
from edgeq.specs import FULL_FRAMES, ActionSpec, ObservationSpec
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, require

ATARI_REPEAT = 4  # emulator frames per agent step
MAX_EPISODE_FRAMES = 108_000
MAX_ACTION_REPEAT = 1000
MAX_DELAY = 1000
MAX_DEAD_BAND = 127


def check_dead_band(levels: float) -> None:
    """Raise `EdgeqError` unless `levels`, in gray levels, is a valid dead band."""
    require(
        0 <= levels <= MAX_DEAD_BAND,
        f"the dead band must be from 0 to {MAX_DEAD_BAND} gray levels, not {levels}",
    )


@dataclass(frozen=True)
class Shifts:
    """Distribution shifts that apply to any environment. Raises `EdgeqError` if out of range."""

    sticky: float = 0.0  # the probability that the previous action replaces the new one
    delay: int = 0  # agent steps before an action takes effect
    brightness: int | float = 0  # gray levels added to each frame
    flicker: float = 0.0  # the probability that a frame is black

    def __post_init__(self) -> None:
        for name, low, high in (
            ("sticky", 0, 1),
            ("delay", 0, MAX_DELAY),
            ("brightness", -255, 255),
            ("flicker", 0, 1),
        ):
            value = getattr(self, name)
            require(low <= value <= high, f"{name} must be from {low} to {high}, not {value}")


@dataclass(frozen=True)
class Task:
    """An environment and its evaluation protocol. Scores are comparable only within one task.

    `str(task)` is the protocol string that is stored and printed with scores.

    Attributes:
        env: An Atari game, a Gymnasium id or `module:Id`.
        actions: The name of each action index.
        picture_shape: The shape of the environment's images, before preprocessing.
        action_repeat: Environment steps, or emulator frames, per agent step.
        pooled_pictures: A frame is the pixelwise maximum of this many last images of its step.
        max_noops: The maximum number of no-op actions at the start of an episode.
        step_seconds: The nominal duration of an agent step, if known.
        shifts: The distribution shifts in effect.
        dead_band: A pixel keeps its value until it changes by more than this many gray levels.
        forbidden: The names of masked actions. Every derived model inherits them.
        safe_action: The name of the safe action, if the user chose one.
        full_frames: Whether frames are 210x160 with no frame skip, for the flat network.
        layout: How observations become frames.
        unwrapped_actions: The action names of `env.unwrapped`. If None, `actions` may be those.
        env_args: The keyword arguments of the environment's constructor, as JSON data.
        render: Whether the image of `env.render()` replaces the observation.
        is_atari: Whether it runs on the Atari emulator. If None, only that repeats actions.
        first_action: The start of a Discrete action space. If None, numbered `actions` give it.
        action_grid: The values of the actions, unless the space is Discrete.
        safe_values: The exact safe action of an `action_grid`, which need not be on the grid.
    """

    env: str
    actions: tuple[str, ...]
    picture_shape: tuple[int, ...]
    action_repeat: int = 1
    pooled_pictures: int = 1
    max_noops: int = 0
    step_seconds: float | None = None
    shifts: Shifts = field(default_factory=Shifts)
    dead_band: int | float = 0
    forbidden: tuple[str, ...] = ()
    safe_action: str | None = None
    full_frames: bool = False
    layout: ObservationLayout = field(default_factory=ObservationLayout)
    unwrapped_actions: tuple[str, ...] | None = field(default=None, compare=False)
    env_args: dict[str, Any] = field(default_factory=dict, hash=False)
    render: bool = False
    is_atari: bool | None = field(default=None, compare=False)
    first_action: int | None = field(default=None, compare=False)
    action_grid: ActionGrid | None = None
    safe_values: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        check_dead_band(self.dead_band)
        if self.is_atari is None:
            object.__setattr__(self, "is_atari", self.action_repeat > 1)
        if self.first_action is None:
            object.__setattr__(self, "first_action", _find_first_number(self.actions))

    @property
    def short_name(self) -> str:
        """`env` without its `module:` prefix."""
        return self.env.split(":")[-1]

    @property
    def observation_spec(self) -> ObservationSpec:
        """The specification of the preprocessed frames."""
        return FULL_FRAMES if self.full_frames else self.layout.observation_spec

    @property
    def action_spec(self) -> ActionSpec:
        """The specification of the actions, with the forbidden and safe ones."""
        return ActionSpec(self.actions, self.forbidden, self.safe_action)

    @property
    def needs_import(self) -> bool:
        """Whether opening `env` imports a user's module."""
        return ":" in self.env

    @property
    def safe_index(self) -> int | None:
        """The safe action for `Envs`, if any. `len(actions)` stands for values off the grid."""
        if (name := self.action_spec.safe_action) is not None:
            return self.actions.index(name)
        return None if self.safe_values is None else len(self.actions)

    def get_safe_env_action(self) -> Any:
        """Return the safe action as the environment's `step` takes it, or None if there is none."""
        if self.action_grid and self.safe_values is not None:
            return self.action_grid.create_action(self.safe_values)
        return None if self.safe_index is None else self.decode_action(self.safe_index)

    def find_idle_action(self) -> int:
        """Return the allowed index that is nearest to the safe action, or else to doing nothing."""
        allowed = [index for index, name in enumerate(self.actions) if name not in self.forbidden]
        if grid := self.action_grid:
            values = [grid.get_values(index) for index in allowed]
            distances = np.abs(np.subtract(values, self.safe_values or 0)).sum(axis=1)
            return allowed[int(distances.argmin())]
        preferred = (self.safe_action, self.action_spec.idle_action)
        matches = (i for name in preferred for i in allowed if self.actions[i] == name)
        return next(matches, allowed[0])

    def decode_action(self, index: int) -> Any:
        """Return the action `index` as the environment's `step` takes it.

        That is an int for a Discrete space, and else a new array of the space's shape and dtype.

        Raises:
            EdgeqError: `index` is not an action's index.
        """
        if not (isinstance(index, int | np.integer) and 0 <= index < len(self.actions)):
            raise EdgeqError(
                f"an action index must be from 0 to {len(self.actions) - 1}, not {index!r}"
            )
        if grid := self.action_grid:
            return grid.create_action(grid.get_values(int(index)))
        return (self.first_action or 0) + int(index)

    def encode_action(self, action: Any, label: str = "the action") -> int:
        """Return the index that is nearest to `action`, as the environment's `step` takes it.

        Raises:
            EdgeqError: `action`, which the message calls `label`, has the wrong type or size.
        """
        if grid := self.action_grid:
            return grid.find_nearest(grid.parse_values(action, label))
        start, value = self.first_action or 0, np.asarray(action)
        stop = start + len(self.actions)
        if not (value.size == 1 and value.dtype.kind in "biu" and start <= value.item() < stop):
            raise EdgeqError(
                f"{label} is {action!r}; expected an integer from {start} to {stop - 1}"
            )
        return int(value.item()) - start

    def __str__(self) -> str:
        parts = [self.env]
        parts += [f"{key}={json.dumps(self.env_args[key])}" for key in sorted(self.env_args)]
        parts += ["rendered"] * self.render + self.layout.describe()
        if self.action_grid and self.action_grid.bins:
            parts += [f"{self.action_grid.bins} action bins"]
        has_frame_skip = self.is_atari and not self.full_frames
        if self.action_repeat > 1 and not self.is_atari:
            parts += [f"action repeat {self.action_repeat}"]
        if has_frame_skip:
            parts += [f"skip {self.action_repeat}", f"up to {self.max_noops} no-ops"]
            parts += ["no pooling"] * (self.pooled_pictures == 1)
        if self.full_frames:
            parts += ["full frames"] + [f"up to {self.max_noops} no-ops"] * bool(self.max_noops)
        # Atari scores are comparable only with `sticky`, so it is shown even at 0. Other
        # environments may have sticky actions of their own, so there a 0 is omitted.
        required = "sticky" if has_frame_skip or self.full_frames else None
        conditions = (vars(self.shifts) | {"dead band": self.dead_band}).items()
        parts += [f"{name} {value:g}" for name, value in conditions if value or name == required]
        return ", ".join(parts + [f"never {action}" for action in self.forbidden])

    def is_other_environment(self, other: "Task") -> bool:
        """Return whether `other` is known to be a different environment, ignoring protocols.

        It is False for a `module:Id`, since two ids may be the simulated and real forms of one
        task.
        """
        names = {re.sub(r"^ALE/|(NoFrameskip)?-v\d+$", "", task.env) for task in (self, other)}
        return len(names) > 1 and not (self.needs_import or other.needs_import)

    def has_actions_of(self, other: "Task") -> bool:
        """Return whether this stored task's action indices mean the same in `other`."""
        names_unwrapped = self.unwrapped_actions is None and self.env == other.env
        return self.actions in (other.actions, other.unwrapped_actions if names_unwrapped else None)

    def require_compatible(self, other: "Task") -> None:
        """Raise `EdgeqError` unless `other` has this task's actions and image size."""
        size, other_size = self.picture_shape[:2], other.picture_shape[:2]
        for matches, label, expected, actual in (
            (self.has_actions_of(other), "the actions", self.actions, other.actions),
            (size == other_size, "images of size", size, other_size),
        ):
            require(
                matches,
                f"the model was trained with {label} {expected} but {other.env} has {actual}; "
                f"use a model trained on {other.env}",
            )


def _find_first_number(names: tuple[str, ...]) -> int:
    """Return the first of `names` if they are consecutive integers, and else 0."""
    start = int(names[0]) if names and re.fullmatch(r"-?[0-9]{1,18}", names[0]) else 0
    return start if list(names) == [str(start + i) for i in range(len(names))] else 0


class Step(NamedTuple):
    """The result of one step of all parallel environments.

    The step after a `last` one ignores its action, and returns the `first` frame of a new episode.

    Attributes:
        frames: (copies, *frame_shape) uint8 preprocessed observations.
        rewards: (copies,) unclipped rewards.
        first: (copies,) bool: the frame starts an episode.
        terminal: (copies,) bool: the episode terminated or a life was lost, so no value is
            bootstrapped from the frame.
        last: (copies,) bool: the episode terminated or was truncated.
    """

    frames: Array
    rewards: Array
    first: Array
    terminal: Array
    last: Array


class Envs(Protocol):
    """`copies` parallel environments that run `task`, and reset automatically."""

    task: Task
    copies: int

    def reset(self, seeds: Array) -> Step:
        """Start an episode in every environment, from the (copies,) integer `seeds`."""

    def step(self, actions: Array) -> Step:
        """Apply the (copies,) action indices `actions`, which may be `Task.safe_index`."""

    def send(self, action: int) -> None:
        """Apply `action` to every environment now, bypassing shifts and automatic resets."""

    def pause(self) -> None:
        """Stop the actuators until the next `reset` or `step`. `SafetyWrapper` implements it."""
        return

    def get_observation(self) -> Any:
        """Return the latest observation of environment 0, unprocessed. It requires `renders`."""
        return self.get_image()

    def get_image(self) -> Array:
        """Return the latest image of environment 0, as uint8 RGB or gray. It requires `renders`."""

    def close(self) -> None:
        """Release the environments."""


class EnvWrapper:
    """Base class of wrappers around `inner`. Subclasses add `reset` and `step`."""

    def __init__(self, inner: Envs, task: Task) -> None:
        self._inner, self.task, self.copies = inner, task, inner.copies

    def send(self, action: int) -> None:
        """Forward `Envs.send`."""
        self._inner.send(action)

    def pause(self) -> None:
        """Forward `Envs.pause`."""
        self._inner.pause()

    def get_observation(self) -> Any:
        """Forward `Envs.get_observation`."""
        return self._inner.get_observation()

    def get_image(self) -> Array:
        """Forward `Envs.get_image`."""
        return self._inner.get_image()

    def close(self) -> None:
        """Forward `Envs.close`."""
        self._inner.close()
