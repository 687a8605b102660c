"""The options of `train` that reproduce a task's inputs and outputs, and labels for them."""

import json
from typing import Any

from edgeq.envs.base import Task
from edgeq.envs.layout import format_key


def get_input_options(task: Task) -> dict[str, Any]:
    """Return the `ENV_OPTIONS` that open `task` again. Those that do not apply are left out."""
    layout = task.layout
    options: dict[str, Any] = {"color": layout.color}
    if not task.full_frames:
        options["frame_size"] = "{1}x{0}".format(*layout.frame_size)
    if not (task.is_atari and task.full_frames):
        options["action_repeat"] = task.action_repeat
    if task.is_atari:
        return options
    optional = {
        "crop": ",".join(map(str, layout.crop or ())),
        "image_key": format_key(layout.image_key),
        "pixel_format": layout.pixel_format,
        "render": task.render,
        "action_bins": task.action_grid and task.action_grid.bins,
        "env_args": task.env_args,
    }
    return options | {name: value for name, value in optional.items() if value}


def describe_inputs(task: Task) -> tuple[str, ...]:
    """Return a label for each input option of `task`, such as `frame_size 64x48`.

    Tasks that differ only in their image key or pixel format are equal, so that a model can run on
    another camera. Results are comparable only if these labels are equal too.
    """
    options = get_input_options(task)
    labels = ["color" if options.pop("color") else "gray"] + ["render"] * task.render
    options.pop("render", None)
    if options.get("pixel_format") in ("GRAY", "RGB"):  # 0.2.0 implied them
        del options["pixel_format"]
    env_args = sorted(options.pop("env_args", {}).items())
    labels += [f"{name} {value}" for name, value in options.items()]
    return (*labels, *(f"{key}={json.dumps(value, sort_keys=True)}" for key, value in env_args))
