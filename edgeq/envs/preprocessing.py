"""Conversion of observations to the frames that the network receives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgeq.envs.base import Task
from edgeq.envs.color import convert_to_rgb, render_frame, write_color_image
from edgeq.envs.images import convert_to_uint8, parse_image
from edgeq.envs.pixel_formats import ImageFormat, detect_format, parse_pixel_format, require_color
from edgeq.envs.resizing import LUMA, to_frame
from edgeq.envs.sensors import get_entry, read_sensors
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, require

__all__ = ["FrameConverter", "compute_median_frame", "create_blank_observation", "to_frame"]

_MODE_ADVICE = "keep the camera in the mode of the earlier images"
_DECLARED_ADVICE = (
    "return the shape that observation_space declares, and keep the camera in one mode"
)


class FrameConverter:
    """Converts one camera's observations to frames. The first image fixes their shape.

    Args:
        task: Its `layout` says how.
        pixel_format: The camera's pixel format. Default: that of the training images.
        source: For the task's own environment, the start of error messages, as in
            "Robot-v0.step() returned"; it may be reassigned. Images must then have the declared
            shape. Without it they may have any format, and a preprocessed frame is accepted too.

    Raises:
        EdgeqError: `pixel_format` is unknown.
    """

    def __init__(
        self, task: Task, pixel_format: str | None = None, source: str | None = None
    ) -> None:
        self.source = source or "edgeq received"
        self._layout, self._spec = task.layout, task.observation_spec
        self._picture_shape, self._frame_shape = task.picture_shape, self._spec.frame_shape
        self._pixel_format = parse_pixel_format(pixel_format)
        self._shape_advice = _DECLARED_ADVICE if source else _MODE_ADVICE
        self._array_shape: tuple[int, ...] | None = None
        self._format: ImageFormat | None = None  # stays None for preprocessed frames
        if source:
            self._detect_format(task.layout.array_shape or task.picture_shape)

    def convert(self, observation: Any, previous: Any = None) -> Array:
        """Return the uint8 frame for `observation`, max-pooled with the image of `previous`.

        Raises:
            EdgeqError: The image or a sensor is missing or invalid.
        """
        arrays = [self._read_array(observation, self._shape_advice)]
        if previous is not None:
            arrays.append(self._read_array(previous, "pass `previous` in the same shape"))
        spec, crop = self._spec, self._layout.crop
        if (image_format := self._format) is None:
            frame = arrays[0].copy()
            if previous is not None:
                spec.get_images(frame)[:] = spec.get_images(np.maximum(frame, arrays[1]))
            return frame
        frame = np.zeros(self._frame_shape, np.uint8)
        x, y, width, height = crop or (0, 0, *image_format.size[::-1])
        region = slice(y, y + height), slice(x, x + width)
        if spec.color:
            array = arrays[0] if previous is None else np.maximum(arrays[0], arrays[1])
            write_color_image(frame, spec, array, image_format, region)
        else:
            images = [image_format.get_channels(array)[region] for array in arrays]
            luma = image_format.arrange_weights(LUMA)
            spec.get_images(frame)[:] = to_frame(*images, shape=spec.size, luma=luma)
        if self._layout.sensors:
            read_sensors(observation, self._layout.sensors, spec.get_sensors(frame), self.source)
        return frame

    def get_image(self, observation: Any) -> Array:
        """Return the image of `observation` before cropping, as uint8 RGB or gray."""
        array = self._read_array(observation, self._shape_advice)
        if (image_format := self._format) is None:
            return render_frame(array, self._spec)
        channels = image_format.get_channels(array)
        if image_format.pixel_format == "YUV420":
            return convert_to_rgb(channels[..., 0], image_format.get_chroma(array))
        if image_format.pixel_format == "GRAY" and len(self._picture_shape) == 2:
            return channels[..., 0]
        return image_format.get_rgb_or_gray(channels)

    def _read_array(self, observation: Any, advice: str) -> Array:
        layout = self._layout
        if layout.image_key and isinstance(observation, Mapping | tuple | list):
            observation = get_entry(observation, layout.image_key, self.source)
        array = convert_to_uint8(observation, self.source, layout.value_range)
        shape = self._array_shape or self._detect_format(array.shape)
        array = parse_image(array, shape, self.source, advice)
        return array if self._format else array.reshape(self._frame_shape)

    def _detect_format(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Fix the format and the shape of the arrays, given the `shape` of the first."""
        try:
            self._format = self._check_format(shape)
        except EdgeqError:
            if shape not in (self._frame_shape, (*self._frame_shape, 1)):
                raise
        self._array_shape = shape
        return shape

    def _check_format(self, shape: tuple[int, ...]) -> ImageFormat:
        layout, trained = self._layout, self._picture_shape[:2]
        named = self._pixel_format, layout.pixel_format
        image_format = detect_format(shape, self.source, *named, trained)
        # A crop refers to the pixels of the training images, so it allows no other size.
        sizes = dict.fromkeys([trained] if layout.crop else [trained, self._spec.size])
        require(
            image_format.size in sizes,
            "this image is {}x{} (height x width) and the model was trained from {}x{}; ".format(
                *image_format.size, *trained
            )
            + "pass "
            + " or ".join(f"{height}x{width}" for height, width in sizes),
        )
        layout.check_crop(image_format.size)
        if self._spec.color:
            require_color(image_format, named, self.source)
        return image_format


def create_blank_observation(task: Task) -> Any:
    """Return an observation of zeros that `FrameConverter(task)` accepts, to measure costs with."""
    layout = task.layout
    image = np.zeros(layout.array_shape or task.picture_shape, np.uint8)
    if not layout.image_key:
        return image
    entries: dict[Any, Any] = {layout.image_key: image}
    for sensor in layout.sensors:
        start = sensor.one_hot_start
        entries[sensor.key] = np.zeros(sensor.size, np.float32) if start is None else start
    observation: dict[Any, Any] = {}
    for (*parents, last), value in entries.items():
        node = observation
        for part in parents:
            node = node.setdefault(part, {})
        node[last] = value
    return observation


def compute_median_frame(frames: Array) -> Array:
    """Return the pixelwise lower median of `frames`, of shape (count, height, width)."""
    background: Array = np.quantile(frames, 0.5, axis=0, method="lower")
    return background
