"""Validation of the dtype and shape of a user's images.

`source` begins each error message, as in "Robot-v0.step() returned".
"""

import numpy as np

from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError

_UINT8 = np.dtype(np.uint8)
_RANGE_TOLERANCE = 0.25  # of the range: added noise may overshoot it, and is clipped


def parse_image(observation: object, shape: tuple[int, ...], source: str, advice: str) -> Array:
    """Return `observation` as a uint8 array of `shape`, which it must have already.

    (height, width) and (height, width, 1) are equivalent. `advice` ends the message for any other
    difference in shape.
    """
    image = convert_to_uint8(observation, source)
    if image.shape == shape:
        return image
    if (*image.shape, 1)[:3] != (*shape, 1)[:3] or image.ndim > 3:
        raise EdgeqError(
            f"{source} an observation of shape {image.shape}; expected shape {shape}; {advice}"
        )
    return image.reshape(shape)


def convert_to_uint8(
    observation: object, source: str, value_range: tuple[float, float] | None = None
) -> Array:
    """Return `observation` as a uint8 array.

    It must hold integers in 0..255 of any dtype, or floats in `value_range` if there is one.
    """
    if type(observation) is np.ndarray and observation.dtype == _UINT8:
        return observation
    if observation is None or isinstance(observation, tuple | dict):
        found = "None" if observation is None else f"of type {type(observation).__name__}"
        raise EdgeqError(f"{source} observation {found}; an image must be an array")
    image = np.asarray(observation)
    if image.dtype.kind == "f" and value_range and image.size:
        return _quantize_floats(image, value_range, source)
    if image.dtype.kind not in "iu":
        # The values cannot tell the two ranges apart: a dark image fits both.
        raise EdgeqError(
            f"{source} an observation of dtype {image.dtype}; an image must be uint8 or another "
            "integer dtype; convert values in 0..1 with (image * 255).round().astype(np.uint8), "
            "and values in 0..255 with image.round().astype(np.uint8)"
        )
    if image.size and not 0 <= image.min() <= image.max() <= 255:
        raise EdgeqError(
            f"{source} an observation of dtype {image.dtype} with values in "
            f"{image.min()}..{image.max()}; rescale the pixels to 0..255"
        )
    return image.astype(np.uint8, copy=False)


def _quantize_floats(image: Array, value_range: tuple[float, float], source: str) -> Array:
    (black, white), low, high = value_range, image.min(), image.max()
    margin = _RANGE_TOLERANCE * (white - black)
    # A Box that omits its dtype declares floats in 0..255, whatever the environment returns.
    is_unscaled = white == 255 and 0 <= low < high <= 1 and (image % 1).any()
    if is_unscaled or not black - margin <= low <= high <= white + margin:
        raise EdgeqError(
            f"{source} an observation of dtype {image.dtype} with values in {low:g}..{high:g}, and "
            f"the declared range is {black:g}..{white:g}; rescale the pixels, or correct the Box"
        )
    levels: Array = np.subtract(image, black, dtype=np.float32)
    levels *= 255 / (white - black)
    return np.rint(levels, out=levels).clip(0, 255, out=levels).astype(np.uint8)
