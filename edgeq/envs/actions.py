"""The grid of discrete actions that stands for a Box, MultiDiscrete or MultiBinary space."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from edgeq.replay.steps import MAX_ACTIONS
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, require

_SEPARATOR = "/"  # between the values in a name, since commas separate the names in `--forbid`
_MAX_DIMENSIONS = 1024

ActionDtype = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64",
]  # fmt: skip


@dataclass(frozen=True)
class ActionGrid:
    """Every combination of one level per dimension, in row-major order.

    Attributes:
        levels: The ascending values of each dimension. The first and last are its limits.
        shape: The shape of the environment's action.
        dtype: The dtype of the environment's action.
        bins: The number of levels that a Box was divided into, or None for the other spaces.

    Raises:
        ValueError: The attributes are inconsistent, as in a damaged file.
    """

    levels: tuple[tuple[float, ...], ...]
    shape: tuple[int, ...]
    dtype: ActionDtype
    bins: int | None = None

    def __post_init__(self) -> None:
        if not (
            0 < len(self.levels) == math.prod(self.shape) <= _MAX_DIMENSIONS
            and all(length > 0 for length in self.shape)
            and 0 < self.count <= MAX_ACTIONS
            and (self.bins is None or 2 <= self.bins <= MAX_ACTIONS)
            and all(list(levels) == sorted(set(levels)) for levels in self.levels)
            and all(map(self._is_representable, itertools.chain(*self.levels)))
        ):
            raise ValueError("a bad action grid")

    @property
    def count(self) -> int:
        """The number of actions."""
        return math.prod(map(len, self.levels))

    def _is_representable(self, value: float) -> bool:
        dtype = np.dtype(self.dtype)
        if dtype.kind == "f":
            return abs(value) <= float(np.finfo(dtype).max)
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return low <= value <= high and value == int(value)

    def create_names(self, labels: Sequence[str] = ()) -> tuple[str, ...]:
        """Return each action's name, such as `-1/0.5`, or with `labels` `steer=-1/gas=0.5`."""
        prefixes = [f"{label}=" for label in labels] or [""] * len(self.levels)
        dimensions = [
            [prefix + text for text in _format_levels(levels)]
            for prefix, levels in zip(prefixes, self.levels, strict=True)
        ]
        return tuple(map(_SEPARATOR.join, itertools.product(*dimensions)))

    def get_values(self, index: int) -> tuple[float, ...]:
        """Return the value of each dimension in the action `index`."""
        values = []
        for levels in reversed(self.levels):
            index, level_index = divmod(index, len(levels))
            values.append(levels[level_index])
        return tuple(reversed(values))

    def create_action(self, values: Sequence[float]) -> Array:
        """Return `values` as a new array with the environment's shape and dtype."""
        return np.array(values, self.dtype).reshape(self.shape)

    def find_nearest(self, values: Sequence[float]) -> int:
        """Return the index of the action with the nearest level to each of `values`."""
        index = 0
        for levels, value in zip(self.levels, values, strict=True):
            index = index * len(levels) + int(np.abs(np.subtract(levels, value)).argmin())
        return index

    def find_matches(self, pattern: str) -> list[int]:
        """Return the indices of the actions that `pattern` names. `*` matches every level."""
        fields = _split_fields(pattern)
        if len(fields) != len(self.levels):
            return []
        matches = [
            [field == "*" or _is_same_number(field, text) for text in _format_levels(levels)]
            for field, levels in zip(fields, self.levels, strict=True)
        ]
        return [index for index, row in enumerate(itertools.product(*matches)) if all(row)]

    def parse_values(self, action: object, label: str) -> tuple[float, ...]:
        """Return one finite number per dimension from `action`: numbers, their text, or a name.

        `label` names the argument in the `EdgeqError` that anything else raises.
        """
        fields = _split_fields(action) if isinstance(action, str) else action
        try:
            values = np.asarray(fields, float).ravel()
        except (TypeError, ValueError):
            values = np.empty(0)
        if len(values) != len(self.levels) or not np.isfinite(values).all():
            raise EdgeqError(
                f"{label} is {action!r}; expected one number for each dimension of the action, "
                f"within {self._format_limits()}"
            )
        return tuple(values.tolist())

    def contains(self, values: Sequence[float]) -> bool:
        """Return whether `values` are an action of the environment, on the grid or not."""
        if len(values) != len(self.levels) or not all(map(self._is_representable, values)):
            return False
        rounded = self.create_action(values).ravel().tolist()
        return all(row[0] <= x <= row[-1] for row, x in zip(self.levels, rounded, strict=True))

    def require_contains(self, values: Sequence[float], label: str) -> None:
        """Raise `EdgeqError` unless `contains(values)`. `label` names the argument."""
        require(
            self.contains(values),
            f"{label} {list(values)} is outside the action space; expected {self.dtype} "
            f"values within {self._format_limits()}",
        )

    def format_levels(self) -> str:
        """Return the levels of each dimension, for messages."""
        return " / ".join(" ".join(_format_levels(levels)) for levels in self.levels)

    def _format_limits(self) -> str:
        return ", ".join(f"{levels[0]:g}..{levels[-1]:g}" for levels in self.levels)


def _format_levels(levels: Sequence[float]) -> list[str]:
    """Use four significant digits, or as many more as tell `levels` apart."""
    candidates = (
        [np.format_float_positional(x + 0.0, digits, fractional=False, trim="-") for x in levels]
        for digits in range(4, 18)
    )
    return next(texts for texts in candidates if len(set(texts)) == len(texts))


def _split_fields(text: str) -> list[str]:
    return [field.rpartition("=")[2].strip() for field in re.split(f"[,{_SEPARATOR}]", text)]


def _is_same_number(text: str, number: str) -> bool:
    try:
        return float(text) == float(number)
    except ValueError:
        return False
