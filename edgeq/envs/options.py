"""The options that define a task's inputs and outputs, and their agreement with a stored task."""

import json
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from edgeq.envs.base import MAX_ACTION_REPEAT, Task
from edgeq.envs.observations import ObservationOptions
from edgeq.replay.steps import MAX_ACTIONS
from edgeq.utils.errors import EdgeqError, require

# Every command that opens an environment takes these. A model fixes the rest of `ENV_OPTIONS`.
CONNECTION_OPTIONS = ("env_args", "pixel_format")
_OBSERVATION_OPTIONS = tuple(each.name for each in fields(ObservationOptions))
ENV_OPTIONS = ("env_args", "action_repeat", "action_bins", "render", *_OBSERVATION_OPTIONS)


@dataclass(frozen=True)
class EnvOptions:
    """What the user chose about an environment. None means not given.

    Attributes:
        env_args: The keyword arguments of its constructor.
        action_repeat: The environment steps per agent step.
        action_bins: The levels for each dimension of a Box action space.
        render: Whether the image of `render()` replaces the observation.
        observations: How observations become frames.
    """

    env_args: dict[str, Any] = field(default_factory=dict)
    action_repeat: int | None = None
    action_bins: int | None = None
    render: bool | None = None
    observations: ObservationOptions = field(default_factory=ObservationOptions)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Read the `ENV_OPTIONS` in the keyword arguments `values`. Raises `EdgeqError`."""
        render = values.get("render")
        require(render in (None, True, False), f"render must be True or False, not {render!r}")
        return cls(
            _convert_env_args(values.get("env_args")),
            _parse_integer(values, "action_repeat", 1, MAX_ACTION_REPEAT),
            _parse_integer(values, "action_bins", 2, MAX_ACTIONS),
            None if render is None else bool(render),
            ObservationOptions(**{name: values.get(name) for name in _OBSERVATION_OPTIONS}),
        )

    def inherit(self, stored: Task, *, is_same_env: bool, is_atari: bool) -> Self:
        """Return a copy that is completed from the task of a model or of demonstrations.

        Args:
            stored: That task.
            is_same_env: Whether its environment is opened. Another has its own constructor, and
                its own camera in place of `render()`.
            is_atari: Whether an Atari game is opened. A user's wrapper of one skips frames itself.

        Raises:
            EdgeqError: A given option differs from the stored one.
        """
        inherited: dict[str, Any] = {}
        if stored.action_grid and stored.action_grid.bins:
            inherited["action_bins"] = stored.action_grid.bins
        if stored.is_atari == is_atari:
            inherited["action_repeat"] = stored.action_repeat
        if is_same_env:
            inherited["render"] = stored.render
        for name, value in inherited.items():
            require(
                (given := getattr(self, name)) in (None, value),
                f"the model or the demonstrations have {name} {value}, not {given}; "
                f"leave out {format_option(name)}",
            )
        env_args = stored.env_args | self.env_args if is_same_env else self.env_args
        return replace(self, env_args=env_args, **inherited)


def pop_connection_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `CONNECTION_OPTIONS` from the keyword arguments `options`, and return them."""
    return {name: options.pop(name, None) for name in CONNECTION_OPTIONS}


def format_option(name: str) -> str:
    """Return the command line's spelling of the keyword `name`."""
    return "--env-arg" if name == "env_args" else "--" + name.replace("_", "-")


def _parse_integer(values: Mapping[str, Any], name: str, low: int, high: int) -> int | None:
    if (value := values.get(name)) is None:
        return None
    is_valid = isinstance(value, int | np.integer) and low <= value <= high
    require(is_valid, f"{name} must be a whole number from {low} to {high}, not {value!r}")
    return operator.index(value)


def _convert_env_args(env_args: object) -> dict[str, Any]:
    """Return `env_args` as JSON data, so that the first command passes what later ones read."""
    if env_args is None:
        return {}
    if not isinstance(env_args, Mapping):
        raise EdgeqError(f"env_args must be a dict of constructor arguments, not {env_args!r}")

    def convert(value: object, key: object) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if isinstance(value, list | tuple):
            return [convert(item, key) for item in value]
        if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
            return {name: convert(item, key) for name, item in value.items()}
        require(
            isinstance(key, str) and isinstance(value, str | int | float | None),
            f"env_args[{key!r}] holds a {type(value).__name__}, which a model cannot store; use "
            "numbers, strings, lists and dicts with string keys, or gymnasium.register(kwargs=...)",
        )
        return json.loads(json.dumps(value))

    return {str(key): convert(value, key) for key, value in env_args.items()}
