"""A few live frames from an environment, without moving a robot."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from edgeq.envs.base import Task
from edgeq.envs.factory import EnvFactory
from edgeq.envs.safety import SafetyOptions
from edgeq.utils.arrays import Array

_STEP_COUNT = 10  # lets the exposure settle, and passes an episode's atypical first image
_NO_SHIFTS = {"sticky": 0, "delay": 0, "brightness": 0, "flicker": 0}


class Capture(NamedTuple):
    """The result of `capture_frames`.

    Attributes:
        task: The task of the opened environment.
        frames: One or more consecutive frames.
        image: The uint8 RGB or gray image that the last frame was made from.
    """

    task: Task
    frames: list[Array]
    image: Array


def capture_frames(
    name: str | None, options: Mapping[str, Any], model_task: Task | None
) -> Capture:
    """Reset an environment, take a few steps with its safe action if it has one, and close it.

    Args:
        name: The environment, or None for that of `model_task`.
        options: The fields of `SafetyOptions`, and `EnvFactory`'s changes.
        model_task: The task whose preprocessing applies, without its artificial shifts.

    Raises:
        EdgeqError: An option is invalid, or the environment fails or does not match `model_task`.
    """
    changes = {**_NO_SHIFTS, **options}
    safety = SafetyOptions.pop_from(changes)
    with closing(EnvFactory(name, changes, model_task, safety).open(renders=True)) as envs:
        step, action = envs.reset(np.zeros(1, int)), envs.task.safe_index
        frames = [step.frames[0].copy()]
        while action is not None and len(frames) <= _STEP_COUNT and not step.last[0]:
            step = envs.step(np.array([action]))
            frames.append(step.frames[0].copy())
        return Capture(envs.task, frames, envs.get_image().copy())
