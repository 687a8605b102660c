"""Specifications of a model's inputs and outputs. Other modules read all sizes from these."""

import math
from dataclasses import dataclass

import numpy as np

from edgeq.utils.arrays import Array


@dataclass(frozen=True)
class ObservationSpec:
    """The layout of a frame: one preprocessed observation, as a two-dimensional uint8 array.

    A gray image is its rows of luma. A color image has a third row after every two, with the
    chroma of their 2x2 blocks as alternating Cb and Cr. So color takes 1.5 times the bytes, and a
    convolution with a taller kernel reads it as it is stored. The bytes of the float32 sensor
    values fill any further rows.

    Args:
        size: (height, width) of the image in pixels. Both are even for color.
        color: Whether the image has chroma.
        sensor_count: The number of sensor values.
    """

    size: tuple[int, int]
    color: bool = False
    sensor_count: int = 0

    @property
    def image_shape(self) -> tuple[int, int]:
        """The (rows, columns) of a frame that hold its image."""
        height, width = self.size
        return height * 3 // 2 if self.color else height, width

    @property
    def frame_shape(self) -> tuple[int, int]:
        """The (rows, columns) of a whole frame."""
        rows, width = self.image_shape
        return rows + math.ceil(4 * self.sensor_count / width), width

    @property
    def is_chroma_row(self) -> Array:
        """(rows,) bool, for each row of `image_shape`."""
        return self.color & (np.arange(self.image_shape[0]) % 3 == 2)

    def get_images(self, frames: Array) -> Array:
        """Return a view of the images in `frames`, of shape (..., *image_shape)."""
        return frames[..., : self.image_shape[0], :]

    def get_luma(self, frames: Array) -> Array:
        """Return a view of the luma in `frames`: (..., height, width), or row pairs for color.

        For color the shape is (..., height / 2, 2, width), since a view cannot skip a row.
        """
        return self._get_row_groups(frames)[..., :2, :] if self.color else self.get_images(frames)

    def get_chroma(self, frames: Array) -> Array:
        """Return a view of Cb and Cr in color `frames`, as (..., height / 2, width / 2, 2)."""
        rows = self._get_row_groups(frames)[..., 2, :]
        return rows.reshape(*rows.shape[:-1], -1, 2)

    def _get_row_groups(self, frames: Array) -> Array:
        return self.get_images(frames).reshape(*frames.shape[:-2], -1, 3, self.size[1])

    def get_sensors(self, frames: Array) -> Array:
        """Return a float32 view of the sensor values in `frames`, as (..., sensor_count)."""
        start = math.prod(self.image_shape)
        flat = frames.reshape(*frames.shape[:-2], -1)
        return flat[..., start : start + 4 * self.sensor_count].view("<f4")


NEUTRAL_CHROMA = 128  # full-range YCbCr, as in JPEG
DQN_FRAMES = ObservationSpec((84, 84))  # the default, as in the DQN papers
FULL_FRAMES = ObservationSpec((210, 160))  # the whole Atari screen, for DINK's flat network


@dataclass(frozen=True)
class ActionSpec:
    """The discrete actions that a policy chooses from, by index.

    Args:
        names: One name for each action index.
        forbidden: The names of actions that are never taken.
        chosen_safe_action: The name of the safe action, if the user chose one.
    """

    names: tuple[str, ...]
    forbidden: tuple[str, ...] = ()
    chosen_safe_action: str | None = None

    @property
    def count(self) -> int:
        """The number of actions, including forbidden ones."""
        return len(self.names)

    @property
    def mask(self) -> Array:
        """(count,) float32 to add to action values: -inf for a forbidden action, and else 0."""
        return np.array([-np.inf if n in self.forbidden else 0 for n in self.names], np.float32)

    @property
    def idle_action(self) -> str | None:
        """The action named STOP, or else NOOP. A robot's NOOP may leave its motors running."""
        matches = (name for idle in ("STOP", "NOOP") for name in self.names if name.upper() == idle)
        return next(matches, None)

    @property
    def safe_action(self) -> str | None:
        """The action to send before a pause or an exit."""
        return self.chosen_safe_action or self.idle_action
