"""Conversion between a task's frames and the observations in a Minari dataset."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from minari import EpisodeData

from edgeq.envs.base import Task
from edgeq.envs.color import render_frame
from edgeq.envs.layout import format_key
from edgeq.envs.observations import ObservationOptions, describe_observations
from edgeq.envs.preprocessing import FrameConverter
from edgeq.specs import ObservationSpec
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import check_integrity
from edgeq.utils.errors import require

# Conversion to RGB rounds and clips, so an export has the stored color image in `infos` too.
_YCBCR_KEY = "ycbcr"

log = logging.getLogger(__name__)


def create_observation_space(spec: ObservationSpec) -> spaces.Space[Any]:
    """Return the space of the observations that `export_frames` makes from frames of `spec`."""
    image = spaces.Box(0, 255, spec.size + (3,) * spec.color, np.uint8)
    if not spec.sensor_count:
        return image
    sensors = spaces.Box(-np.inf, np.inf, (spec.sensor_count,), np.float32)
    return spaces.Dict({"image": image, "sensors": sensors})


def export_frames(frames: Array, spec: ObservationSpec) -> tuple[Any, dict[str, Array]]:
    """Return Minari's `observations` and `infos` for one episode's `frames` of `spec`."""
    images = np.stack([render_frame(frame, spec) for frame in frames])
    infos = {_YCBCR_KEY: spec.get_images(frames)} if spec.color else {}
    if not spec.sensor_count:
        return images, infos
    return {"image": images, "sensors": spec.get_sensors(frames)}, infos


def restore_frames(episode: EpisodeData, spec: ObservationSpec) -> Array:
    """Return the frames of `spec` that `export_frames` made `episode` from."""
    frames = np.zeros((len(episode.rewards) + 1, *spec.frame_shape), np.uint8)

    def fill_view(view: Array, values: Array) -> None:
        is_valid = (values.shape, values.dtype) == (view.shape, view.dtype)
        check_integrity(is_valid and np.isfinite(values).all(), "its frames have another layout")
        view[:] = values

    images = episode.observations
    if spec.sensor_count:
        fill_view(spec.get_sensors(frames), images["sensors"])
        images = images["image"]
    fill_view(spec.get_images(frames), (episode.infos or {})[_YCBCR_KEY] if spec.color else images)
    return frames


class ObservationConverter:
    """Converts the observations of a dataset that edgeq did not export to frames.

    Args:
        space: The dataset's observation space.
        task: The task of the environment that it was recorded in.
        path: The dataset, for messages.
        requires_color: Whether gray images are an error.

    Attributes:
        task: `task`, without the color and the sensors that the dataset lacks.

    Raises:
        EdgeqError: `space` has no single image of the environment's or the frame's size.
    """

    def __init__(
        self, space: spaces.Space[Any], task: Task, path: Path, *, requires_color: bool
    ) -> None:
        layout, image_size = task.layout, task.picture_shape[:2]
        # The environment's image key and pixel format apply where they fit the dataset.
        camera = replace(layout, color=False, crop=None, sensors=())
        shape, recorded = describe_observations(
            str(path), space, ObservationOptions(), camera, image_size
        )
        _check_image_size(shape[:2], task, path)
        has_color = recorded.pixel_format != "GRAY"
        require(has_color or not requires_color, f"{path} has gray images; remove --color")
        options = ObservationOptions(
            image_key=format_key(recorded.image_key) or None, pixel_format=recorded.pixel_format
        )
        # Under the environment's name, an unusable entry of both is reported once.
        available = describe_observations(task.env, space, options, None)[1].sensors
        if unmatched := {format_key(each.key) for each in {*available} ^ {*layout.sensors}}:
            log.warning(
                f"The policy does not see these sensors, since {path} and {task.env} do not "
                f"declare them alike: {', '.join(sorted(unmatched))}"
            )
        inputs: dict[str, Any] = {
            "color": layout.color and has_color,
            "crop": layout.crop,
            "sensors": tuple(sensor for sensor in layout.sensors if sensor in available),
        }
        self.task = replace(task, layout=replace(layout, **inputs))
        recorded_task = replace(task, layout=replace(recorded, **inputs))
        self._converter = FrameConverter(recorded_task, source=f"{path} declares")

    def convert(self, episode: EpisodeData, source: str) -> Iterator[Array]:
        """Return the frames of `episode`. `source` begins error messages."""
        self._converter.source = source
        observations = _split_steps(episode.observations, len(episode.actions), source)
        return map(self._converter.convert, observations)


def _check_image_size(size: tuple[int, ...], task: Task, path: Path) -> None:
    """A dataset has the environment's images, or those already resized to the frame's size."""
    if size == task.picture_shape[:2]:
        return
    difference = "{} has images of {}x{}, and {} has {}x{}".format(
        path, *size[::-1], task.env, *task.picture_shape[1::-1]
    )
    require(not task.layout.crop, f"{difference}; --crop needs the environment's own images")
    require(
        size == task.observation_spec.size,
        f"{difference}; if they were resized, use --frame-size {size[1]}x{size[0]}, and else "
        "name its own environment with --env",
    )


def _split_steps(batch: Any, step_count: int, source: str) -> list[Any]:
    """Return each observation in `batch`, which has one array for each entry of a Dict or Tuple."""
    if isinstance(batch, dict):
        rows = _split_steps(tuple(batch.values()), step_count, source)
        return [dict(zip(batch, row, strict=True)) for row in rows]
    if isinstance(batch, tuple):
        columns = [_split_steps(entry, step_count, source) for entry in batch]
        return [tuple(column[index] for column in columns) for index in range(step_count + 1)]
    require(
        len(batch) == step_count + 1,
        f"{source} {len(batch)} observations for {step_count} actions; expected "
        f"{step_count + 1}; record both the observation from reset() and the final one",
    )
    return list(batch)
