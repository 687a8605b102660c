"""From a Gymnasium action space to a task's actions and their names."""

import logging
import math
import re
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces

from edgeq.envs.actions import ActionDtype, ActionGrid
from edgeq.envs.construction import Env, iterate_wrappers
from edgeq.replay.steps import MAX_ACTIONS
from edgeq.utils.errors import EdgeqError, require

_DEFAULT_BINS = {1: 9, 2: 5, 3: 3, 4: 3, 5: 3}  # by dimensions; odd, to include the midpoint
_UNBOUNDED = 1e30  # some environments declare the largest float32 in place of infinity

log = logging.getLogger(__name__)


def describe_actions(name: str, env: Env, bins: int | None) -> dict[str, Any]:
    """Return the fields of `Task` that describe the actions of `env`.

    Args:
        name: The environment's name, for messages.
        env: The opened environment.
        bins: The levels for each dimension of a Box, or None for the default.

    Raises:
        EdgeqError: The space is unsupported or unbounded, or has too many actions.
    """
    space, meanings = env.action_space, _find_action_meanings(name, env)
    require(
        bins is None or isinstance(space, spaces.Box),
        f"{name} has the actions {space}, and --action-bins divides only a Box; leave it out",
    )
    if not isinstance(space, spaces.Discrete):
        grid = _create_grid(name, space, bins)
        labels = [re.sub(r"[\s,/=]+", "_", meaning) for meaning in meanings]
        names = grid.create_names(labels if len(labels) == len(grid.levels) else ())
        return {"actions": names, "unwrapped_actions": names, "action_grid": grid}
    start, count = int(space.start), int(space.n)
    _require_few_actions(name, count)
    if meanings and len(meanings) != count:
        log.warning(f"{name} has {len(meanings)} names for {count} actions, so they are numbered")

    def choose_names(names: list[str]) -> tuple[str, ...]:
        return tuple(names if len(names) == count else map(str, range(start, start + count)))

    return {
        "actions": choose_names(meanings),
        "unwrapped_actions": choose_names(_read_action_meanings(env.unwrapped)),
        "first_action": start,
    }


def _require_few_actions(name: str, count: int) -> None:
    require(
        count <= MAX_ACTIONS,
        f"{name} has {count:,} actions, and a DQN takes {MAX_ACTIONS} at most; "
        "choose the useful ones in an ActionWrapper",
    )


def _create_grid(name: str, space: gymnasium.Space[Any], bins: int | None) -> ActionGrid:
    if isinstance(space, spaces.Box):
        return _divide_box(name, space, bins)
    if isinstance(space, spaces.MultiBinary):
        ranges = [range(2)] * math.prod(space.shape)
    elif isinstance(space, spaces.MultiDiscrete):
        starts, counts = space.start.ravel().tolist(), space.nvec.ravel().tolist()
        ranges = [range(start, start + count) for start, count in zip(starts, counts, strict=True)]
    else:
        raise EdgeqError(
            f"{name} has {type(space).__name__} actions; expected Discrete, Box, MultiDiscrete or "
            "MultiBinary ones; convert them in an ActionWrapper"
        )
    _require_few_actions(name, math.prod(map(len, ranges)))
    levels = tuple(tuple(map(float, values)) for values in ranges)
    return ActionGrid(levels, space.shape, cast(ActionDtype, str(space.dtype)))


def _divide_box(name: str, space: spaces.Box, bins: int | None) -> ActionGrid:
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    require(
        space.is_bounded() and np.abs([low, high]).max() < _UNBOUNDED,
        f"{name} has the unbounded actions {space}; declare a finite low and high in its Box",
    )
    dimension_count = int((low < high).sum())
    bins = bins or _DEFAULT_BINS.get(dimension_count, 2)
    # Unlike `linspace`, this gives exactly 0 between symmetric limits.
    fractions = np.arange(bins)[:, None] / (bins - 1)
    table = np.clip(low * (1 - fractions) + high * fractions, low, high)
    table = table if np.issubdtype(space.dtype, np.floating) else np.rint(table)
    levels = tuple(tuple(map(float, np.unique(column))) for column in table.astype(space.dtype).T)
    count = math.prod(map(len, levels))
    if count > MAX_ACTIONS >= 2**dimension_count:
        max_bins = max(n for n in range(2, bins) if n**dimension_count <= MAX_ACTIONS)
        raise EdgeqError(
            f"{bins} levels in each of {name}'s {dimension_count} dimensions make {count:,} "
            f"actions, and a DQN takes {MAX_ACTIONS} at most; use --action-bins {max_bins}"
        )
    _require_few_actions(name, count)
    return ActionGrid(levels, space.shape, cast(ActionDtype, str(space.dtype)), bins)


def _read_action_meanings(env: Env) -> list[str]:
    names: Any = getattr(env, "get_action_meanings", list)()
    return [] if names is None else [str(name) for name in names]


def _find_action_meanings(name: str, env: Env) -> list[str]:
    """Return the outermost action names, or none if a wrapper outside them remaps the actions."""
    wrappers = list(iterate_wrappers(env))
    # dir() omits what a wrapper's __getattr__ forwards from the inner environment.
    owners = (wrapper for wrapper in wrappers if "get_action_meanings" in dir(wrapper))
    owner = next(owners, env.unwrapped)
    names = _read_action_meanings(owner)
    for wrapper in wrappers:
        if wrapper is owner or not names:
            break
        inner_space = getattr(wrapper.env, "action_space", None)
        only_repeats = isinstance(wrapper, gymnasium.wrappers.StickyAction)
        remaps = isinstance(wrapper, gymnasium.ActionWrapper) and not only_repeats
        if remaps or wrapper.action_space != inner_space:
            log.warning(
                f"{name} wraps its named actions in {type(wrapper).__name__}, so they are "
                "numbered; define get_action_meanings() on that wrapper to name them"
            )
            return []
    return names
