"""Conversion between a task's action indices and the actions in a Minari dataset."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from edgeq.envs.base import Task
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import check_integrity
from edgeq.utils.errors import format_single_line, require

log = logging.getLogger(__name__)


def create_action_space(task: Task) -> spaces.Space[Any]:
    """Return the action space of the environment of `task`."""
    if (grid := task.action_grid) is None:
        return spaces.Discrete(len(task.actions), start=task.first_action or 0)
    low, high = (grid.create_action(grid.get_values(index)) for index in (0, grid.count - 1))
    if grid.bins:
        return spaces.Box(low, high, dtype=low.dtype.type)
    if grid.dtype == "int8" and set(grid.levels) == {(0, 1)}:
        return spaces.MultiBinary(grid.shape[0] if len(grid.shape) == 1 else grid.shape)
    counts = np.reshape([*map(len, grid.levels)], grid.shape)
    return spaces.MultiDiscrete(counts, low.dtype.type, start=low)


def _get_limits(space: spaces.Space[Any]) -> Array:
    """Return the lowest and highest value of each dimension, as (2, dimensions)."""
    if isinstance(space, spaces.Box):
        return np.array([space.low.ravel(), space.high.ravel()], float)
    if isinstance(space, spaces.MultiDiscrete):
        return np.array([space.start.ravel(), (space.start + space.nvec - 1).ravel()], float)
    if isinstance(space, spaces.MultiBinary):
        return np.repeat([[0.0], [1.0]], math.prod(space.shape), axis=1)
    return np.empty((2, 0))


def _is_same_space(recorded: spaces.Space[Any], expected: spaces.Space[Any]) -> bool:
    if isinstance(expected, spaces.Discrete):
        return isinstance(recorded, spaces.Discrete) and bool(recorded.n == expected.n)
    # Other limits mean that a wrapper rescaled the actions.
    limits, expected_limits = _get_limits(recorded), _get_limits(expected)
    return limits.shape == expected_limits.shape and np.allclose(limits, expected_limits)


class ActionEncoder:
    """Maps a dataset's actions to the nearest action indices, and measures the rounding error.

    Args:
        space: The dataset's action space.
        task: The task that the indices belong to.
        path: The dataset, for messages.

    Raises:
        EdgeqError: `space` is not the action space of `task`.
    """

    def __init__(self, space: spaces.Space[Any], task: Task, path: Path) -> None:
        expected = create_action_space(task)
        require(
            _is_same_space(space, expected),
            f"{path} has the actions {format_single_line(space)} and {task.env} has "
            f"{format_single_line(expected)}; name its own environment with --env",
        )
        self._space, self._task, self._limits = space, task, _get_limits(expected)
        self._errors: list[Array] = []

    def encode(self, actions: Array, source: str) -> Array:
        """Return the (N,) indices of one episode's `actions`. `source` begins error messages."""
        grid, step_count = self._task.action_grid, len(actions)
        dimension_count = len(grid.levels) if grid else 1
        require(
            actions.size == step_count * dimension_count,
            f"{source} actions of shape {actions.shape}; expected {(step_count, dimension_count)}",
        )
        if grid is None:
            indices: Array = actions.ravel().astype(int) - int(getattr(self._space, "start", 0))
            is_in_space = 0 <= indices.min() <= indices.max() < len(self._task.actions)
            check_integrity(is_in_space, f"{source} an action outside its space")
            return indices
        rows, (low, high) = actions.reshape(step_count, -1).astype(float), self._limits
        check_integrity(np.isfinite(rows).all(), f"{source} an action that is not finite")
        indices = np.array([grid.find_nearest(row) for row in rows])
        nearest = np.array([grid.get_values(index) for index in indices.tolist()])
        if grid.bins:
            # A policy's raw output may exceed the limits, and environments clip it.
            errors = np.abs(rows.clip(low, high) - nearest) / np.where(high > low, high - low, 1)
            self._errors.append(errors)
        else:
            check_integrity((rows == nearest).all(), f"{source} an action outside its space")
        return indices

    def report_rounding_error(self) -> None:
        """Log how far the encoded actions were from the grid, unless all were on it."""
        if self._errors and (errors := np.concatenate(self._errors)).any():
            log.warning(
                f"Rounded the recorded actions to a grid of {len(self._task.actions)}, by "
                f"{errors.mean():.1%} of a dimension's range on average and {errors.max():.1%} at "
                "most; --action-bins sets the number of levels"
            )
