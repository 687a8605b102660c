"""Resizing by area, in strips that keep the temporary arrays small."""

import functools
from collections.abc import Sequence

import numpy as np

from edgeq.utils.arrays import Array

LUMA = np.array([0.2989, 0.587, 0.114], np.float32)  # the emulator's own weights
_STRIP_PIXELS = 40_960  # 640 KiB as float32 RGB and gray; every Atari screen fits in one strip


def to_frame(*images: Array, shape: tuple[int, int], luma: Array = LUMA) -> Array:
    """Convert validated `images` to grayscale, take their pixelwise maximum, and resize by area.

    Args:
        *images: uint8 gray or color images of one shape, with channels last.
        shape: The (height, width) of the uint8 result.
        luma: The weight of each channel of a color image. Default: those of RGB.
    """
    height, width = size = images[0].shape[:2]
    if height * width > _STRIP_PIXELS:
        resized_rows = _resize_in_strips(images, shape[0], luma)
        gray = np.rint(_resize_in_strips([resized_rows.T], shape[1], luma).T)
    elif size != shape:
        resized_rows = _resize_rows(
            _pool_grayscale(images, luma), *_compute_area_taps(height, shape[0])
        )
        gray = np.rint(_resize_rows(resized_rows.T, *_compute_area_taps(width, shape[1])).T)
    else:
        gray = _pool_grayscale(images, luma)
    return np.ascontiguousarray(gray, np.uint8)


def resize_channels(image: Array, size: tuple[int, int]) -> Array:
    """Resize `image`, (height, width, channels), to the (height, width) `size`, as float32."""
    height, width, channel_count = image.shape
    if (height, width) == size:
        return image.astype(np.float32)
    if channel_count > 1 and image.strides[2] > image.strides[0]:  # interleaving planes is slow
        return np.dstack([resize_channels(image[..., i, None], size) for i in range(channel_count)])
    resized = np.empty((*size, channel_count), np.float32)
    column_taps = _compute_area_taps(width, size[1])
    for rows, span, sources, weights in _plan_strips(height, size[0], width, _STRIP_PIXELS):
        strip = _resize_rows(image[span].reshape(-1, width * channel_count), sources, weights)
        columns = _resize_rows(strip.T.reshape(width, -1), *column_taps)
        resized[rows] = columns.reshape(size[1], channel_count, -1).transpose(2, 0, 1)
    return resized


def _pool_grayscale(images: Sequence[Array], luma: Array) -> Array:
    gray: Array = functools.reduce(np.maximum, (_to_grayscale(each, luma) for each in images))
    return gray


def _to_grayscale(image: Array, luma: Array) -> Array:
    if image.shape[2:] in ((), (1,)):
        return image.reshape(image.shape[:2])
    # A product per row is too small for BLAS to start its threads, which would then spin.
    gray: Array = image.astype(np.float32) @ luma
    return np.rint(gray, out=gray)


def _resize_in_strips(images: Sequence[Array], row_count: int, luma: Array) -> Array:
    """Pool `images` and resize them to `row_count` rows, converting one strip to float32 at a time.

    Strips span the full width, since BLAS may round differently for another row length.
    """
    height, width = images[0].shape[:2]
    resized = np.empty((row_count, width), np.float32, order="F")  # callers read its transpose
    for rows, span, sources, weights in _plan_strips(height, row_count, width, _STRIP_PIXELS):
        gray = _pool_grayscale([image[span] for image in images], luma)
        resized[rows] = _resize_rows(gray, sources, weights)
    return resized


@functools.lru_cache(maxsize=8)
def _plan_strips(
    height: int, row_count: int, width: int, strip_pixels: int
) -> list[tuple[slice, slice, Array, Array]]:
    """Return each strip's output rows, its input rows, and its taps relative to those."""
    sources, weights = _compute_area_taps(height, row_count)
    rows_per_strip = max(1, strip_pixels // (sources.shape[1] * width))
    strips = []
    for start in range(0, row_count, rows_per_strip):
        rows = slice(start, start + rows_per_strip)
        top, bottom = sources[start, 0], sources[rows][-1, -1] + 1
        strips.append((rows, slice(top, bottom), sources[rows] - top, weights[rows]))
    return strips


def _resize_rows(image: Array, sources: Array, weights: Array) -> Array:
    resized: Array = (weights @ image.take(sources, axis=0).astype(np.float32, copy=False))[:, 0]
    return resized


@functools.lru_cache(maxsize=8)
def _compute_area_taps(length: int, rows: int) -> tuple[Array, Array]:
    """Return, for each output row, the indices and weights of the input rows that it covers."""
    edges = np.arange(rows + 1) * length / rows
    low, high = edges[:-1, None], edges[1:, None]
    sources = np.floor(low) + np.arange(np.max(np.ceil(high) - np.floor(low)))
    overlap = np.clip(np.minimum(high, sources + 1) - np.maximum(low, sources), 0, None)
    weights = overlap * rows / length
    return np.minimum(sources, length - 1).astype(np.intp), weights.astype(np.float32)[:, None]
