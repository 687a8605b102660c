"""The active tiles of a batch of windows, so that a network can skip the others.

Cut a convolution's input into tiles as wide as its stride. The kernel is then a few taps, one for
each tile that it covers, and an output is the sum of one product from each of those tiles. With a
fixed camera most tiles are inactive and have the same products. So a layer multiplies a table of
the active tiles, with row 0 for all the others, and its result equals the dense convolution's.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgeq.config.networks import Conv, Layer, measure_layers
from edgeq.specs import ObservationSpec
from edgeq.utils.arrays import Array

_TILE_SIZE = 4  # in the first layer, so that a row of a tile is one uint32 word
_CHUNK_SIZE = 1024  # tiles at a time, since their indices take twice the memory of their pixels


class TiledConv(NamedTuple):
    """A convolution's geometry: `stride` is a tile's side, and `span` the kernel's, in tiles."""

    stride: int
    span: int


def plan_tiling(layers: Sequence[Layer], observation_spec: ObservationSpec) -> list[TiledConv]:
    """Return the geometry of each layer, or an empty list if the network does not qualify.

    It qualifies if every layer is an unpadded `Conv` with a ReLU, every stride divides its kernel
    and its input, the first stride is 4, and the frames are gray.
    """
    if observation_spec.color:
        return []
    shape, tiling = (1, *observation_spec.size), []
    for layer in layers:
        if not isinstance(layer, Conv) or layer.padding or not layer.relu:
            return []
        if any(size % layer.stride for size in (layer.kernel, *shape[1:])):
            return []
        tiling.append(TiledConv(layer.stride, layer.kernel // layer.stride))
        shape, _ = measure_layers([layer], shape)
    return tiling if tiling and tiling[0].stride == _TILE_SIZE else []


def find_tiles(
    windows: Array, background: Array | None, tiling: Sequence[TiledConv]
) -> list[Array]:
    """Return the sparse inputs of `QNetwork`.

    Args:
        windows: (batch, frames, height, width) uint8.
        background: (1, 1, height, width). If None, a tile is active if it differs between frames.
        tiling: The result of `plan_tiling`.

    Returns:
        The table of tiles and the background of each. Then two lookups for each convolution: the
        products that each output sums, and the output that each product contributes to.
    """
    frames, reference, is_active = _compare_frames(windows, background)
    _, row_count, column_count = is_active.shape
    sample, position = np.divmod(np.flatnonzero(is_active), row_count * column_count)
    corners = _get_offsets((row_count, _TILE_SIZE * column_count), (column_count, 1))[position]
    tiles = _gather_tiles(frames, sample * frames[0].size + corners)
    inputs = [tiles, tiles[:, :1] if background is None else _gather_tiles(reference, corners)]
    for conv, next_conv in zip(tiling, (*tiling[1:], None), strict=True):
        lookups, is_active = _build_lookups(is_active, conv.span, next_conv)
        inputs += lookups
    return inputs


def get_active_fraction(windows: Array, background: Array | None) -> float:
    """Return the fraction of first-layer tiles that are active. Arguments are as `find_tiles`'s."""
    return float(_compare_frames(windows, background)[-1].mean())


def _compare_frames(windows: Array, background: Array | None) -> tuple[Array, Array, Array]:
    """Return the frames and their reference as words, and the mask of active tiles."""
    frames = windows.view(np.uint32)
    if background is None:
        reference = frames[:, :1]
    else:
        reference = background.astype(np.uint8).view(np.uint32).reshape(1, 1, *frames.shape[2:])
    is_changed = (frames != reference).any(axis=1)
    return frames, reference, _pool_any(is_changed, _TILE_SIZE, _TILE_SIZE, axis=1)


def _gather_tiles(frames: Array, corners: Array) -> Array:
    """Return (1 + corners, frames, 16) gray levels."""
    _, frame_count, height, word_count = frames.shape
    rows = _get_offsets((frame_count, height * word_count), (_TILE_SIZE, word_count))
    table = np.zeros((1 + len(corners), len(rows)), np.uint32)
    for start in range(0, len(corners), _CHUNK_SIZE):
        indices, out = corners[start:][:_CHUNK_SIZE, None] + rows, table[1 + start :][:_CHUNK_SIZE]
        frames.take(indices, out=out, mode="clip")  # avoids a buffer; nothing is clipped
    return table.view(np.uint8).reshape(len(table), frame_count, -1)


def _build_lookups(
    is_active: Array, span: int, next_conv: TiledConv | None
) -> tuple[list[Array], Array]:
    """Return a layer's two lookups, and the mask of the next layer's active tiles.

    The outputs are ordered by tile, so that they are the next table. The last layer has them all.
    """
    _, height, width = is_active.shape
    taps, stride = span**2, next_conv.stride if next_conv else 1
    rows = np.flatnonzero(is_active)
    first_products = np.zeros(is_active.size, np.int32)
    first_products[rows] = np.arange(taps, taps * (1 + len(rows)), taps)
    covered = _get_offsets((stride, width), (stride, 1), (span, width), (span, 1))
    if next_conv is None:
        corners = _get_offsets((height - span + 1, width), (width - span + 1, 1))
        products = first_products.reshape(len(is_active), -1).take(corners[:, None] + covered, 1)
    else:
        for axis in (1, 2):
            is_active = _pool_any(is_active, stride + span - 1, stride, axis)
        _, row_count, column_count = is_active.shape
        sample, position = np.divmod(np.flatnonzero(is_active), row_count * column_count)
        corners = _get_offsets((row_count, stride * width), (column_count, stride))[position]
        corners += sample * (height * width)
        products = np.zeros((1 + len(corners), len(covered)), np.int32)
        first_products.take(corners[:, None] + covered, out=products[1:], mode="clip")
    products = products.reshape(-1, taps)
    # Index 0 means no output. Index 1 + tap means all outputs that the inactive tile's tap feeds.
    outputs = np.zeros((1 + len(rows)) * taps, np.int32)
    output_indices = np.arange(1 + taps, 1 + taps + len(products), dtype=np.int32)
    for tap, column in enumerate(products.T):
        column += tap
        outputs[column] = output_indices
        outputs[tap] = 1 + tap
    return [products, outputs], is_active


def _pool_any(mask: Array, length: int, stride: int, axis: int) -> Array:
    """Return the logical OR over each sliding window of `length` along `axis`."""
    swapped, end = mask.swapaxes(1, axis), mask.shape[axis] - length + 1
    slices = (swapped[:, start : start + end : stride] for start in range(length))
    return functools.reduce(np.logical_or, slices).swapaxes(1, axis)


@functools.cache
def _get_offsets(*axes: tuple[int, int]) -> Array:
    """Return the flat offsets of a block whose axes each have a length and a stride."""
    positions = np.indices([length for length, _ in axes]).reshape(len(axes), -1)
    offsets: Array = np.array([stride for _, stride in axes]) @ positions
    return offsets
