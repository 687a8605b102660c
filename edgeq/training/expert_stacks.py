"""Frame stacks in the layouts that Stable-Baselines3 models observe."""

import math
from typing import NamedTuple, Self

import numpy as np

from edgeq.envs.base import Task
from edgeq.envs.color import convert_to_rgb
from edgeq.envs.resizing import resize_channels
from edgeq.replay.steps import NO_ACTION
from edgeq.rl.acting import State
from edgeq.specs import ObservationSpec
from edgeq.utils.arrays import Array
from edgeq.utils.errors import require

Shape = tuple[int, ...]


def fits_stack(stack_shape: Shape, image_shape: Shape) -> bool:
    """Whether an observation of `stack_shape` holds one or more whole images of `image_shape`."""
    size = image_shape[:2]
    if len(stack_shape) != 3:
        return image_shape in (stack_shape, stack_shape[1:]) or image_shape == (*stack_shape, 1)
    has_whole_images = math.prod(stack_shape) % math.prod(image_shape) == 0
    return has_whole_images and size in (stack_shape[1:], stack_shape[:2])


def split_stack_shape(stack_shape: Shape) -> tuple[tuple[int, int], int]:
    """Return the (height, width) of the images in a stack, and its channel count in all."""
    is_size_first = len(stack_shape) < 4 and min(stack_shape[:2]) > math.prod(stack_shape[2:])
    height, width = stack_shape[:2] if is_size_first else stack_shape[1:3]
    return (height, width), math.prod(stack_shape) // (height * width)


def _arrange_stacks(images: Array, stack_shape: Shape, image_shape: Shape) -> Array:
    """Map (batch, depth, height, width, channels) `images` to (batch, *stack_shape).

    `VecFrameStack` concatenates channels, first or last. `FrameStackObservation` adds an axis.
    """
    if stack_shape[1:] != image_shape:
        is_channels_last = stack_shape[:2] == image_shape[:2]
        images = images.transpose((0, 2, 3, 1, 4) if is_channels_last else (0, 1, 4, 2, 3))
    return images.copy().reshape(-1, *stack_shape)


class ImageStack:
    """One environment's latest images of `image_shape`, oldest first, in `stack_shape`.

    `VecFrameStack` pads an episode's start with zeros, and `FrameStackObservation` with its first
    image.
    """

    def __init__(self, stack_shape: Shape, image_shape: Shape) -> None:
        depth = math.prod(stack_shape) // math.prod(image_shape)
        self._images = np.zeros((depth, *(*image_shape, 1)[:3]), np.uint8)
        self._shapes, self._is_empty = (stack_shape, image_shape), True
        self._has_time_axis = stack_shape[1:] == image_shape

    def reset(self) -> None:
        """Begin a new episode with the next image."""
        self._is_empty = True

    def push(self, image: Array) -> Array:
        """Append `image`, and return a copy of the stack."""
        image = np.atleast_3d(image)
        if self._is_empty:
            self._images[:], self._is_empty = image if self._has_time_axis else 0, False
        self._images[:-1] = self._images[1:]
        self._images[-1] = image
        stack: Array = _arrange_stacks(self._images[None], *self._shapes)[0]
        return stack


class StackFormat(NamedTuple):
    """How to make an agent's observations of `stack_shape` from frames of `spec`.

    Attributes:
        stack_shape: The shape of one observation.
        image_shape: The shape of each image in it, with a channel axis unless it had none.
        spec: The frames.
        channel_order: "RGB", "BGR" or "gray".
    """

    stack_shape: Shape
    image_shape: Shape
    spec: ObservationSpec
    channel_order: str

    @classmethod
    def of(cls, stack_shape: Shape, task: Task) -> Self:
        """Return the format in `task`. A stack has color if the frames do, and its shape can.

        Raises:
            EdgeqError: The stack has an axis for the channels, and the frames cannot fill it.
        """
        (size, channel_count), spec = split_stack_shape(stack_shape), task.observation_spec
        has_color = spec.color and channel_count % 3 == 0 and stack_shape[3:] != (1,)
        has_no_channel_axis = len(task.picture_shape) == 2 and len(stack_shape) < 4
        image_shape = size if has_no_channel_axis else (*size, 3 if has_color else 1)
        require(
            fits_stack(stack_shape, image_shape),
            f"the teacher observes shape {stack_shape}, which is not a stack of {image_shape} "
            "images; it must see gray images, or with --color RGB or BGR ones",
        )
        color_order = "BGR" if (task.layout.pixel_format or "").startswith("BGR") else "RGB"
        return cls(stack_shape, image_shape, spec, color_order if has_color else "gray")

    @property
    def depth(self) -> int:
        """The number of images in a stack."""
        return math.prod(self.stack_shape) // math.prod(self.image_shape)

    def __str__(self) -> str:
        height, width = self.image_shape[:2]
        return (
            f"{self.depth} {self.channel_order} image{'s' * (self.depth > 1)} of {width}x{height}"
        )

    def build(self, state: State) -> Array:
        """Return the (batch, *stack_shape) uint8 observations, padded as `ImageStack` pads them."""
        windows, previous_actions, _ = state.select_newest(self.depth)
        spec, (height, width) = self.spec, self.image_shape[:2]
        # All the frames are converted as one tall image.
        images: Array = spec.get_luma(windows).reshape(-1, spec.size[1])
        if self.channel_order != "gray":
            images = convert_to_rgb(
                images, spec.get_chroma(windows).reshape(len(images) // 2, -1, 2)
            )
        images = images.reshape(previous_actions.size, *spec.size, -1)
        if spec.size != (height, width):
            images = np.rint([resize_channels(image, (height, width)) for image in images])
        images = images.astype(np.uint8).reshape(len(windows), self.depth, height, width, -1)
        if self.stack_shape[1:] != self.image_shape:
            # A frame is padding if the one after it starts the episode too.
            images[:, :-1][previous_actions[:, 1:] == NO_ACTION] = 0
        images = images[..., ::-1] if self.channel_order == "BGR" else images
        return _arrange_stacks(images, self.stack_shape, self.image_shape)
