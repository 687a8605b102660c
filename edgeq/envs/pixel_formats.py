"""Pixel formats: which one an array has, and views of its channels."""

from typing import NamedTuple

import numpy as np

from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, require, require_choice

CHANNEL_COUNTS = {"RGB": 3, "BGR": 3, "RGBA": 4, "BGRA": 4, "YUV420": 1, "GRAY": 1}
_ROW_ALIGNMENTS = (1, 16, 32, 64, 128, 256)  # camera drivers pad a row to a multiple of these bytes
_OPTION = "--pixel-format (pixel_format= in Python)"
_STACK_ADVICE = "remove any frame stacking, since edgeq stacks frames itself"


class ImageFormat(NamedTuple):
    """How an array holds an image.

    Attributes:
        pixel_format: A key of `CHANNEL_COUNTS`.
        size: The image's (height, width), without padding.
        channels_first: Whether the array's first axis is the channel.
    """

    pixel_format: str
    size: tuple[int, int]
    channels_first: bool = False

    @property
    def picture_shape(self) -> tuple[int, ...]:
        """The shape of the image as gray or RGB."""
        return self.size if self.pixel_format == "GRAY" else (*self.size, 3)

    def get_channels(self, array: Array) -> Array:
        """Return a view of `array` as (height, width, channels). For YUV420, that is the luma."""
        if array.ndim == 2:
            array = array[..., None]
        elif self.channels_first:
            array = array.transpose(1, 2, 0)
        return array[: self.size[0], : self.size[1]]

    def get_rgb_or_gray(self, channels: Array) -> Array:
        """Return a view of `channels`, (..., channels), in RGB order and without alpha."""
        return channels[..., 2::-1] if self.pixel_format.startswith("BGR") else channels[..., :3]

    def arrange_weights(self, rgb_weights: Array) -> Array:
        """Return the rows of `rgb_weights` in the order of the channels, with zeros for alpha.

        That is several times faster than reordering the pixels.
        """
        weights = np.zeros((4, *rgb_weights.shape[1:]), np.float32)
        weights[:3] = rgb_weights[::-1] if self.pixel_format.startswith("BGR") else rgb_weights
        return weights[: CHANNEL_COUNTS[self.pixel_format]]

    def get_chroma(self, array: Array) -> Array:
        """Return U and V of a YUV420 `array`, as (height / 2, width / 2, 2)."""
        height, width = self.size
        # Each chroma row has half the stride, so a row of the array holds two with their padding.
        planes = array.reshape(height * 3 // 2, -1)[height:].reshape(2, height // 2, -1)
        return planes[..., : width // 2].transpose(1, 2, 0)


def parse_pixel_format(name: str | None) -> str | None:
    """Return `name` in upper case, or None for None. Raises `EdgeqError` if it is unknown."""
    if name is None:
        return None
    require_choice("pixel format", str(name).upper(), CHANNEL_COUNTS)
    return name.upper()


def split_shape(shape: tuple[int, ...]) -> tuple[tuple[int, int], int, bool] | None:
    """Return the size, the channel count and whether channels are first, or None for no image."""
    if len(shape) not in (2, 3) or 0 in shape:
        return None
    if (channel_count := (*shape, 1)[2]) in CHANNEL_COUNTS.values():
        return (shape[0], shape[1]), channel_count, False
    return ((shape[1], shape[2]), shape[0], True) if shape[0] in CHANNEL_COUNTS.values() else None


def detect_format(
    shape: tuple[int, ...],
    source: str,
    chosen: str | None = None,
    stored: str | None = None,
    trained_size: tuple[int, ...] | None = None,
) -> ImageFormat:
    """Return the format of an image's array.

    Args:
        shape: The array's shape.
        source: Begins an error message, as in "Robot-v0 declares".
        chosen: The pixel format that the user named, which `shape` must fit.
        stored: The pixel format of the training images, which applies if `shape` fits it.
        trained_size: The (height, width) of the training images. It tells the padding of YUV420.

    Raises:
        EdgeqError: `shape` is not an image's, is ambiguous, or does not fit `chosen`.
    """
    prefix = f"{source} an observation of shape {shape}"
    if (parts := split_shape(shape)) is None:
        raise EdgeqError(
            f"{prefix}; expected a single image, (height, width) or with 1, 3 or 4 channels"
            + f"; {_STACK_ADVICE}" * (len(shape) > 2)
        )
    (height, width), channel_count, channels_first = parts
    fitting = [name for name, count in CHANNEL_COUNTS.items() if count == channel_count]
    if channel_count == 1 and (height % 3 or width % 2):
        fitting.remove("YUV420")
    choices = " or ".join(fitting)
    require(
        chosen in (None, *fitting), f"{prefix}, which is not {chosen}; set {_OPTION} to {choices}"
    )
    pixel_format = chosen or (stored if stored in fitting else None)
    may_be_yuv = trained_size and "YUV420" in fitting and 2 * height == 3 * trained_size[0]
    require(
        chosen or stored == "YUV420" or not may_be_yuv,
        f"{prefix}, and the model was trained from images of size {trained_size}; if it is "
        f"YUV420, set {_OPTION} to YUV420",
    )
    if pixel_format is None:
        is_rgb = channel_count == 3 and stored not in ("BGRA", "YUV420")
        require(
            is_rgb or channel_count == 1,
            f"{prefix}, whose channel order is ambiguous; set {_OPTION} to {choices}"
            + f", or {_STACK_ADVICE}" * (channel_count == 4),
        )
        pixel_format = "RGB" if is_rgb else "GRAY"
    if pixel_format == "YUV420":
        height = height * 2 // 3
        if trained_size and _is_padded(trained_size[1], stride=width):
            width = trained_size[1]
    return ImageFormat(pixel_format, (height, width), channels_first)


def _is_padded(width: int, stride: int) -> bool:
    return width % 2 == 0 and any(stride == width + -width % size for size in _ROW_ALIGNMENTS)


def require_color(image_format: ImageFormat, named: tuple[str | None, ...], source: str) -> None:
    """Raise `EdgeqError` for a gray image, unless GRAY is among the `named` pixel formats."""
    require(
        image_format.pixel_format != "GRAY" or "GRAY" in named,
        f"{source} a gray image, and the model sees color; use a color image, or set {_OPTION} "
        "to GRAY to run without color",
    )
