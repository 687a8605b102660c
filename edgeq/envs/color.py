"""Conversion between camera images and color frames, which are full-range YCbCr as in JPEG."""

import numpy as np

from edgeq.envs.pixel_formats import ImageFormat
from edgeq.envs.resizing import resize_channels
from edgeq.specs import NEUTRAL_CHROMA, ObservationSpec
from edgeq.utils.arrays import Array

# One row for each of R, G and B, and one column for each of Y, Cb and Cr.
RGB_TO_YCBCR = np.array(
    [[0.299, -0.168736, 0.5], [0.587, -0.331264, -0.418688], [0.114, 0.5, -0.081312]], np.float32
)
_CHROMA_TO_RGB = np.array([[0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


def write_color_image(
    frame: Array,
    spec: ObservationSpec,
    array: Array,
    image_format: ImageFormat,
    region: tuple[slice, slice],
) -> None:
    """Resize a region of a camera's image, and write its luma and chroma to `frame`.

    Args:
        frame: The uint8 frame to write to.
        spec: The specification of `frame`.
        array: The camera's uint8 array.
        image_format: The format of `array`.
        region: The rows and columns of the image to keep.
    """
    # Both operations are linear, so resizing first leaves far fewer pixels to convert.
    resized = resize_channels(image_format.get_channels(array)[region], spec.size)
    chroma: Array | int
    if image_format.pixel_format == "GRAY":
        luma, chroma = resized, NEUTRAL_CHROMA
    elif image_format.pixel_format == "YUV420":
        rows, columns = (slice(part.start // 2, (part.stop + 1) // 2) for part in region)
        planes = image_format.get_chroma(array)[rows, columns]
        luma, chroma = resized, resize_channels(planes, (spec.size[0] // 2, spec.size[1] // 2))
    else:
        ycbcr = resized @ image_format.arrange_weights(RGB_TO_YCBCR)
        row_sums = ycbcr[::2] + ycbcr[1::2]
        block_sums = row_sums[:, ::2] + row_sums[:, 1::2]
        luma, chroma = ycbcr[..., 0], (block_sums / 4 + NEUTRAL_CHROMA)[..., 1:]
    spec.get_luma(frame)[:] = np.rint(luma).reshape(-1, 2, spec.size[1])
    spec.get_chroma(frame)[:] = np.minimum(np.rint(chroma), 255)


def compute_rgb_offsets(chroma: Array) -> Array:
    """Return what Cb and Cr in `chroma`, (..., 2), add to the luma to give R, G and B."""
    offsets: Array = (chroma.astype(np.float32) - NEUTRAL_CHROMA) @ _CHROMA_TO_RGB
    return offsets


def convert_to_rgb(luma: Array, chroma: Array) -> Array:
    """Return the uint8 RGB image of `luma`, (height, width), and half-size `chroma`, (..., 2)."""
    rgb: Array = compute_rgb_offsets(chroma).repeat(2, axis=0).repeat(2, axis=1) + luma[..., None]
    return np.rint(rgb, out=rgb).clip(0, 255, out=rgb).astype(np.uint8)


def render_frame(frame: Array, spec: ObservationSpec) -> Array:
    """Return the image in one `frame` of `spec` as uint8 RGB, or as gray if it has no color."""
    luma = spec.get_luma(frame).reshape(spec.size)
    return convert_to_rgb(luma, spec.get_chroma(frame)) if spec.color else luma
