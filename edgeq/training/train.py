"""`edgeq train`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from edgeq.inference.loading import load_model
from edgeq.storage.run_directory import RunDirectory
from edgeq.training.distillation import distill
from edgeq.training.job import TrainingJob, TrainingResult
from edgeq.utils.files import StrPath
from edgeq.utils.progress import ProgressCallback, ignore_progress

log = logging.getLogger(__name__)


def train(
    env: str | None = None,
    *,
    preset: str | None = None,
    out: StrPath | None = None,
    demos: StrPath | None = None,
    init: StrPath | None = None,
    progress: ProgressCallback = ignore_progress,
    **changes: Any,
) -> TrainingResult:
    """Train a DQN, or resume the run in `out`. Ctrl-C saves it and returns.

    Args:
        env: An Atari game, a Gymnasium id or `module:Id`. Default: that of `demos`, or else Pong.
        preset: `fast` (the default), `strong`, `warm` (the default with `demos`), `paper` or
            `dink`.
        out: The run's directory. Default: a new one in `runs/`.
        demos: A `.demos` file to fill the buffer with first. If it holds a device's experience and
            `env` is None, the default preset is `offline`, which opens no environment.
        init: A bundle, run or loop to fine-tune. The run takes its weights, its network, its frames
            and its loss, and by default its environment.
        progress: Called with the steps done, the total and a short note.
        **changes: Any setting, such as `state="diff"` or `steps="1M"`; the conditions and safety
            options of `evaluate`; and the keyword arguments below. The model stores them, and a
            run on `demos` takes the file's.

    Keyword Args:
        device (str): Where torch runs: `auto` (the default), `cpu`, `cuda` or `mps`.
        env_args (dict): The keyword arguments of the environment's constructor, as numbers,
            strings, lists and dicts.
        action_repeat (int): The environment steps that each action is repeated for, whose rewards
            are summed. Default: 1, or 4 on Atari.
        action_bins (int): The levels for each dimension of a Box action space, including both
            limits. Default: 9 for one dimension, 5 for two, 3 for up to five, and else 2.
        render (bool): Whether the image of `env.render()` replaces the observation. Default: False.
        image_key (str | int): The entry of a Dict or Tuple observation that is the image. Default:
            the only one with the shape of an image.
        pixel_format (str): RGB, BGR, RGBA, BGRA, YUV420 or GRAY, as the camera delivers it.
        color (bool): Whether the network sees color. Default: if the image has it, except on Atari.
        frame_size (str | tuple): The network's image, as "WxH" or (width, height). Default: 84x84.
        crop (str | tuple): The region of the image to keep, as "X,Y,W,H" or four integers, in the
            camera's pixels. Default: all of it.
        augment (bool): Whether to train with random brightness, contrast, noise and translation.
            Default: True, except on Atari.

    Raises:
        EdgeqError: An argument is invalid, the buffer does not fit in memory, or training diverged.
    """
    start = None if init is None else load_model(Path(init))
    result = TrainingJob(env, preset, out, demos, changes, start=start).execute(progress)
    return result if result.interrupted else _distill_if_too_large(result, env, changes, progress)


def _distill_if_too_large(
    teacher: TrainingResult, env: str | None, changes: Mapping[str, Any], progress: ProgressCallback
) -> TrainingResult:
    model = RunDirectory(teacher.path).read()
    settings = model.settings
    can_distill = settings.student and not (settings.is_recurrent or settings.imitates)
    if not (can_distill and settings.is_too_large_for_device(model.task.observation_spec)):
        return teacher
    log.info(f"{settings.network} is too large for a device; distilling it into {settings.student}")
    inherited = ("state", "depth", "augment", "action_history", "seed", "buffer", "buffer_bytes")
    options = {name: getattr(settings, name) for name in inherited}
    options |= {name: changes.get(name) for name in ("device", "hz", "step_timeout")}
    # Named for the teacher's length, since a teacher that trains further needs a new student.
    out = teacher.path / f"student-{teacher.steps}"
    options |= {"network": settings.student, "steps": max(1, settings.steps // 4)}
    return distill(teacher.path, env=env, out=out, progress=progress, **options)
