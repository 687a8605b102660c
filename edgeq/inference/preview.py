"""`edgeq preview`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeq.envs.capture import capture_frames
from edgeq.envs.color import render_frame
from edgeq.envs.sensors import decode_sensors
from edgeq.inference.frame_comparison import compare_frames
from edgeq.inference.loading import load_task
from edgeq.inference.preview_image import Panel, draw_preview
from edgeq.storage.resolve import find_model
from edgeq.storage.training_frames import read_training_frames
from edgeq.utils.errors import require
from edgeq.utils.files import (
    StrPath,
    has_signature,
    require_replaceable,
    reserve_output_file,
    write_atomically,
)

_TRAINING_FRAME_COUNT = 4


@dataclass(frozen=True)
class Preview:
    """The result of `preview`.

    Attributes:
        path: The PNG file.
        protocol: The environment and its preprocessing.
        sensors: The live values of each sensor, by its key.
        mismatch: How the live frames differ from the training frames and what to check, or None if
            they are alike or there is no model.
    """

    path: Path
    protocol: str
    sensors: dict[str, list[float]]
    mismatch: str | None


def preview(
    model: StrPath | None = None,
    *,
    env: str | None = None,
    out: StrPath | None = None,
    **options: Any,
) -> Preview:
    """Draw the camera's image, the network's input and frames from training, side by side.

    It resets the environment and takes up to ten steps with the safe action, or none if there is no
    safe action.

    Args:
        model: A bundle, a run directory or a loop directory. Without it, the image shows what
            `train` would see in `env`. With neither, it is the newest here, or the shipped Pong.
        env: An Atari game, a Gymnasium id or `module:Id`. Default: the model's, unless that is a
            `module:Id`.
        out: A `.png` path. Default: a new file in `runs/`.
        **options: As for `train`: `env_args`, `pixel_format`, `color`, `frame_size`, `crop`,
            `image_key`, `render`, `action_repeat`, `action_bins`, `hz`, `safe_action`, `forbid`
            and `step_timeout`.

    Returns:
        The file's path, the sensors' values and any mismatch with the training frames.

    Raises:
        EdgeqError: An argument is invalid, the model cannot be read, or the environment cannot be
            opened or is incompatible with the model.
    """
    if out is not None:
        require(Path(out).suffix.lower() == ".png", f"a preview is a PNG; end {out} with .png")
        require_replaceable(Path(out), "a PNG", lambda path: has_signature(path, b"\x89PNG"))
    model_path = find_model(model) if model is not None or env is None else None
    model_task = load_task(model_path) if model_path else None
    training = list(read_training_frames(model_path)) if model_path else []
    with reserve_output_file(out, "preview", ".png") as path:
        task, frames, image = capture_frames(env, options, model_task)
        layout, spec = task.layout, task.observation_spec
        found = compare_frames(training, frames, spec) if training else None
        mismatch = f"{found.cause}; {found.fix}" if found else None
        sensors = decode_sensors(spec.get_sensors(frames[-1]), layout.sensors)
        panels = [
            Panel(f"Camera, read as {layout.pixel_format or 'RGB'}", [image], layout.crop),
            Panel("Network input", [render_frame(frames[-1], spec)]),
        ]
        if training:
            indices = np.linspace(len(training) - 1, 0, _TRAINING_FRAME_COUNT, endpoint=False)
            examples = [render_frame(training[int(index)][0], spec) for index in indices]
            panels.append(Panel("Training frames", examples))
        result = Preview(path, str(task), sensors, mismatch)
        captions = [result.protocol]
        captions += [
            f"{key}: {', '.join(f'{v:.4g}' for v in each)}" for key, each in sensors.items()
        ]
        with write_atomically(path) as file:
            draw_preview(panels, captions + ([f"Warning: {mismatch}"] if found else [])).save(
                file, "PNG"
            )
    return result
