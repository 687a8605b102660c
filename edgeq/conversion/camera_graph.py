"""`FrameConverter` as ONNX nodes, from a camera's uint8 array to the image of a frame."""

from typing import NamedTuple, Self

import numpy as np
from onnx import TensorProto

from edgeq.conversion.graph_editing import NodeList
from edgeq.envs.base import Task
from edgeq.envs.color import RGB_TO_YCBCR
from edgeq.envs.pixel_formats import CHANNEL_COUNTS, ImageFormat, detect_format, parse_pixel_format
from edgeq.envs.resizing import LUMA, resize_channels
from edgeq.specs import NEUTRAL_CHROMA
from edgeq.utils.errors import require

_Size = tuple[int, int]


class Camera(NamedTuple):
    """The `shape` of a camera's array, and the `image_format` that it has."""

    shape: tuple[int, ...]
    image_format: ImageFormat

    @classmethod
    def of(cls, task: Task, pixel_format: str | None) -> Self:
        """Return the training camera of `task`, or one of its size with `pixel_format`.

        Raises:
            EdgeqError: `pixel_format` is unknown, or impossible at that size.
        """
        layout, (height, width) = task.layout, task.picture_shape[:2]
        shape = layout.array_shape or task.picture_shape
        trained = detect_format(shape, "the model has", layout.pixel_format, None, (height, width))
        name = parse_pixel_format(pixel_format) or trained.pixel_format
        if name == trained.pixel_format:
            return cls(shape, trained)
        require(
            name != "YUV420" or height % 2 == width % 2 == 0,
            f"YUV420 needs an even width and height, and the model has {width}x{height}; "
            "choose another --pixel-format",
        )
        planar_shapes = {"GRAY": (height, width), "YUV420": (height * 3 // 2, width)}
        shape = planar_shapes.get(name, (height, width, CHANNEL_COUNTS[name]))
        return cls(shape, ImageFormat(name, (height, width)))


def add_preprocessing(nodes: NodeList, images: list[str], camera: Camera, task: Task) -> str:
    """Add the nodes that crop, convert, max-pool and resize `images`, each (1, *camera.shape).

    Returns:
        The name of the result: (1, 1, *image_shape) whole levels, as float32.
    """
    spec, image_format = task.observation_spec, camera.image_format
    x, y, width, height = task.layout.crop or (0, 0, *image_format.size[::-1])
    region = slice(y, y + height), slice(x, x + width)
    arrays = [nodes.add("Cast", image, to=TensorProto.FLOAT) for image in images]
    if spec.color:
        return _add_color_image(nodes, _add_maximum(nodes, arrays), camera, region, spec.size)
    planes = [_add_planes(nodes, array, camera, region) for array in arrays]
    if CHANNEL_COUNTS[image_format.pixel_format] > 1:
        weights = image_format.arrange_weights(LUMA).reshape(1, -1, 1, 1)
        planes = [nodes.add("Round", nodes.add("Conv", each, weights)) for each in planes]
    return nodes.add("Round", _add_resizing(nodes, _add_maximum(nodes, planes), region, spec.size))


def _add_color_image(
    nodes: NodeList, array: str, camera: Camera, region: tuple[slice, slice], size: _Size
) -> str:
    image_format, (height, width) = camera.image_format, size
    luma = _add_resizing(nodes, _add_planes(nodes, array, camera, region), region, size)
    half_size = height // 2, width // 2
    if image_format.pixel_format == "GRAY":
        chroma = nodes.add_constant(np.full((1, 2, *half_size), NEUTRAL_CHROMA, np.float32))
    elif image_format.pixel_format == "YUV420":
        # The array is six planes of a quarter of the luma's size, of which U and V are the last.
        quarters = nodes.add("Reshape", array, np.array([1, 6, image_format.size[0] // 2, -1]))
        rows, columns = (slice(part.start // 2, (part.stop + 1) // 2) for part in region)
        chroma = _add_crop(nodes, nodes.add_slice(quarters, 1, 4, 6), (rows, columns))
        chroma = _add_resizing(nodes, chroma, (rows, columns), half_size)
    else:
        weights = image_format.arrange_weights(RGB_TO_YCBCR).T[..., None, None]
        offsets = np.array([0, NEUTRAL_CHROMA, NEUTRAL_CHROMA], np.float32)
        ycbcr = nodes.add("Conv", luma, weights, offsets)
        luma, chroma = nodes.add_slice(ycbcr, 1, 0, 1), nodes.add_slice(ycbcr, 1, 1, 3)
        chroma = nodes.add("AveragePool", chroma, kernel_shape=[2, 2], strides=[2, 2])
    # Each pair of luma rows is followed by a row of alternating Cb and Cr.
    parts = luma, nodes.add("Transpose", chroma, perm=[0, 2, 3, 1])
    groups = [nodes.add("Reshape", part, np.array([1, height // 2, -1])) for part in parts]
    image = nodes.add("Reshape", nodes.add("Concat", *groups, axis=2), np.array([1, 1, -1, width]))
    return nodes.add("Min", nodes.add("Round", image), np.array(255, np.float32))


def _add_maximum(nodes: NodeList, inputs: list[str]) -> str:
    return inputs[0] if len(inputs) == 1 else nodes.add("Max", *inputs)


def _add_planes(nodes: NodeList, array: str, camera: Camera, region: tuple[slice, slice]) -> str:
    """Return `region` as (1, channels, height, width). For YUV420 that is the luma."""
    if len(camera.shape) == 2:
        array = nodes.add("Unsqueeze", array, np.array([1]))
    elif not camera.image_format.channels_first:
        array = nodes.add("Transpose", array, perm=[0, 3, 1, 2])
    return _add_crop(nodes, array, region)


def _add_crop(nodes: NodeList, planes: str, region: tuple[slice, slice]) -> str:
    rows, columns = region
    bounds = [[rows.start, columns.start], [rows.stop, columns.stop], [2, 3]]
    return nodes.add("Slice", planes, *np.array(bounds))


def _add_resizing(nodes: NodeList, planes: str, region: tuple[slice, slice], size: _Size) -> str:
    """`Resize` cannot average by area, so each axis is multiplied by its resized identity."""
    height, width = (part.stop - part.start for part in region)
    if height != size[0]:
        matrix = resize_channels(np.eye(height, dtype=np.uint8)[..., None], (size[0], height))
        planes = nodes.add("MatMul", matrix[..., 0], planes)
    if width != size[1]:
        matrix = resize_channels(np.eye(width, dtype=np.uint8)[..., None], (width, size[1]))
        planes = nodes.add("MatMul", planes, matrix[..., 0])
    return planes
