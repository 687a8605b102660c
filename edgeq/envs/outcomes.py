"""Validation of the reward and the termination flags that a user's step reports."""

import math
from typing import Any

import numpy as np

from edgeq.utils.errors import EdgeqError

_CONTAINERS = (np.ndarray, list)


def parse_outcome(
    has_observation: bool, reward: Any, terminated: Any, truncated: Any, source: str
) -> tuple[float, bool, bool]:
    """Return `reward`, `terminated` and `truncated` as Python scalars.

    Each may be a numpy scalar or an array of one element. Only a `terminated` step may lack an
    observation. `source` begins each error message, as in "Robot-v0.step() returned".
    """
    if isinstance(reward, _CONTAINERS):
        reward = _extract_scalar(reward, "reward", source)
    if isinstance(terminated, _CONTAINERS):
        terminated = _extract_scalar(terminated, "terminated", source)
    if isinstance(truncated, _CONTAINERS):
        truncated = _extract_scalar(truncated, "truncated", source)
    try:
        is_finite = math.isfinite(reward)
    except (TypeError, ValueError):
        is_finite = False
    if not is_finite:
        raise EdgeqError(f"{source} reward {reward!r}; expected a finite number, 0 for no reward")
    if not (has_observation or terminated):
        raise EdgeqError(
            f"{source} observation None with terminated=False and truncated={bool(truncated)}; "
            "expected an image, since values bootstrap from it unless terminated=True"
        )
    return float(reward), bool(terminated), bool(truncated)


def _extract_scalar(value: Any, name: str, source: str) -> Any:
    array = np.asarray(value)
    if array.size != 1:
        raise EdgeqError(f"{source} {name} of shape {array.shape}; expected a scalar or shape (1,)")
    return array.item()
