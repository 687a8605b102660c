"""`edgeq distill`."""

import os
from pathlib import Path
from typing import Any

from edgeq.config.settings import VALUE_FIELDS, Settings
from edgeq.envs.layout import MAX_FRAME_SIDE
from edgeq.inference.loading import load_model
from edgeq.storage.run_directory import RunDirectory
from edgeq.training.expert_stacks import split_stack_shape
from edgeq.training.experts import Expert, find_expert, is_sb3_file, wrap_agent, wrap_model
from edgeq.training.job import TrainingJob, TrainingResult
from edgeq.training.sb3_agents import wrap_sb3_model
from edgeq.utils.errors import require
from edgeq.utils.files import StrPath
from edgeq.utils.progress import ProgressCallback, ignore_progress

_MAX_DISCOUNT = 0.999  # values must be finite in a task that never terminates


def distill(
    teacher: Any,
    *,
    env: str | None = None,
    out: StrPath | None = None,
    progress: ProgressCallback = ignore_progress,
    **changes: Any,
) -> TrainingResult:
    """Train a student on a teacher's action values, in the states that the student visits.

    Args:
        teacher: A bundle, a run or a loop, whose frames, actions and loss the student takes. Or a
            Stable-Baselines3 DQN or PPO, as an object or as the path of its `.zip`, whose image
            size and discount the student takes. No pickle in that file is loaded.
        env: The environment. Default: the teacher's, unless that is a `module:Id`. A
            Stable-Baselines3 teacher needs it, without the wrappers that resize or stack images.
        out: The run's directory, which is resumed if it exists. Default: a new one in `runs/`.
        progress: Called with the steps done, the total and a short note.
        **changes: As for `train`, such as `network`, `state`, `augment` or `steps`.

    Raises:
        EdgeqError: An argument is invalid, or the teacher does not fit the student's states.
    """
    expert, preset = _load_teacher(teacher), None
    if out is not None and RunDirectory(Path(out)).exists():
        method = RunDirectory(Path(out)).read_method()
        require(method == "distill", f"{out} holds a {method} run; choose another --out")
    else:
        require(env or expert.model, "a Stable-Baselines3 agent names no environment; add --env")
        given = {name: value for name, value in changes.items() if value is not None}
        preset, changes = "distill", _get_inherited_options(expert) | given
    return TrainingJob(env, preset, out, None, changes, expert=expert).execute(progress)


def _load_teacher(teacher: Any) -> Expert:
    if is_sb3_file(teacher):
        return find_expert(teacher)
    if isinstance(teacher, str | os.PathLike):
        return wrap_model(load_model(Path(teacher)))
    return wrap_agent(wrap_sb3_model(teacher))


def _get_inherited_options(teacher: Expert) -> dict[str, Any]:
    """Return the student's settings and frames that follow from `teacher`."""
    if model := teacher.model:
        return {name: getattr(model.settings, name) for name in VALUE_FIELDS}
    assert teacher.agent is not None
    size, channel_count = split_stack_shape(teacher.agent.observation_space.shape)
    options: dict[str, Any] = {"discount": min(teacher.agent.discount, _MAX_DISCOUNT)}
    # The teacher's images are made from the student's frames, so those should lose no detail.
    options["frame_size"] = [min(side + side % 2, MAX_FRAME_SIDE) for side in reversed(size)]
    if channel_count % 3:
        options |= {"color": False, "depth": max(Settings.depth, channel_count)}
    return options
