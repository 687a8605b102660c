"""Random translation, brightness, contrast and noise, as between one real camera and the next.

It is numpy on uint8 frames, so the desktop's learner, the device's and int8 calibration share it.
"""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edgeq.specs import NEUTRAL_CHROMA, ObservationSpec
from edgeq.utils.arrays import Array

MAX_SHIFT_FRACTION = 3 / 84  # of each side
MAX_BRIGHTNESS = 30  # gray levels
MAX_CONTRAST = 0.25  # the largest change of gain
NOISE_LEVELS = range(0, 7, 2)  # standard deviations, in gray levels

_FRACTION_BITS = 6  # of int16 fixed point, which numpy computes twice as fast as float32
_NOISE_OFFSETS = 4096
_CHUNK_SIZE = 8  # windows at a time, which stay in the cache


def augment_windows(windows: Array, spec: ObservationSpec, rng: np.random.Generator) -> None:
    """Change the images of `windows` in place. A window's frames differ only in their noise.

    Args:
        windows: (batch, frames, *frame_shape) uint8. Sensor values are left as they are.
        spec: The layout of a frame.
        rng: The source of randomness.
    """
    for start in range(0, len(windows), _CHUNK_SIZE):
        chunk = windows[start : start + _CHUNK_SIZE]
        _translate(chunk, spec, rng)
        _change_levels(spec.get_images(chunk), spec, rng)


def compute_mean_levels(images: Array, spec: ObservationSpec) -> Array:
    """Return the newest image's mean luma, and neutral chroma, to broadcast over each window.

    `images` is (batch, frames, *image_shape). `models/augmentation.py` has the same in torch.
    """
    mean: Array = images[:, -1:, ::3].mean(axis=(2, 3), keepdims=True)
    return np.where(spec.is_chroma_row[:, None], NEUTRAL_CHROMA, mean) if spec.color else mean


def get_max_shifts(spec: ObservationSpec) -> Array:
    """Return the largest vertical and horizontal translation of images of `spec`, in pixels."""
    return np.rint(MAX_SHIFT_FRACTION * np.array(spec.size)).astype(int)


def _translate(windows: Array, spec: ObservationSpec, rng: np.random.Generator) -> None:
    limits = get_max_shifts(spec)
    down, right = rng.integers(-limits, limits + 1, (len(windows), 2)).T
    frame_starts = np.arange(0, windows[..., 0].size, windows.shape[2]).reshape(len(windows), -1, 1)
    rows = frame_starts + _get_source_rows(spec)[down + limits[0], None]
    moved = windows.reshape(-1, spec.size[1]).take(rows, axis=0)
    _shift_columns(spec.get_luma(moved), right, spec.get_luma(windows))
    if spec.color:  # Cb and Cr move together
        source, target = (spec.get_chroma(each).view("u2")[..., 0] for each in (moved, windows))
        _shift_columns(source, right // 2, target)


@functools.lru_cache(maxsize=2)
def _get_source_rows(spec: ObservationSpec) -> Array:
    """Return (shifts, rows): the row that each row copies, for each vertical shift in order."""
    limit = get_max_shifts(spec)[0]
    down, sources = np.arange(-limit, limit + 1)[:, None], []
    for is_in_plane, shift in ((~spec.is_chroma_row, down), (spec.is_chroma_row, down // 2)):
        rows = np.flatnonzero(is_in_plane)
        sources.append(rows.take(np.arange(len(rows)) - shift, mode="clip"))
    order = spec.is_chroma_row.argsort(stable=True).argsort()
    return np.hstack(sources).take(order, axis=1)


def _shift_columns(sources: Array, shifts: Array, targets: Array) -> None:
    """Copy each of `sources` to its target, `shifts` columns to the right, and repeat the edge."""
    width = sources.shape[-1]
    for source, shift, target in zip(sources, shifts.tolist(), targets, strict=True):
        start, stop = max(shift, 0), width + min(shift, 0)
        target[..., start:stop] = source[..., start - shift : stop - shift]
        # numpy fills one long column far faster than many short rows.
        for column in range(min(shift, 0), start):
            target[..., column] = source[..., 0 if shift > 0 else -1]


def _change_levels(images: Array, spec: ObservationSpec, rng: np.random.Generator) -> None:
    count, one = len(images), 2**_FRACTION_BITS
    gains = np.rint(one * rng.uniform(1 - MAX_CONTRAST, 1 + MAX_CONTRAST, (count, 1, 1, 1)))
    brightness = rng.uniform(-MAX_BRIGHTNESS, MAX_BRIGHTNESS, (count, 1, 1, 1))
    # Contrast changes around the mean level, and saturation around gray.
    offsets = (one - gains) * compute_mean_levels(images, spec)
    offsets += one * (brightness * ~spec.is_chroma_row[:, None] if spec.color else brightness)
    offsets = (offsets + one / 2).astype(np.int16)
    noise = _get_noise_table(images[0].size)
    picks = rng.integers(len(noise), size=count), rng.integers(_NOISE_OFFSETS, size=count)
    levels = noise[picks].reshape(images.shape)
    levels += images * gains.astype(np.int16)
    levels += offsets.repeat(images.shape[3], axis=3) if spec.color else offsets  # in long loops
    levels >>= _FRACTION_BITS
    images[...] = levels.clip(np.int16(0), np.int16(255), out=levels)


@functools.lru_cache(maxsize=2)
def _get_noise_table(size: int) -> Array:
    """Return overlapping samples, as (levels, offsets, size): new ones cost more than an update."""
    normal = np.random.default_rng(0).standard_normal(size + _NOISE_OFFSETS, np.float32)
    rows = [np.rint(normal * (level << _FRACTION_BITS)).astype(np.int16) for level in NOISE_LEVELS]
    return sliding_window_view(np.stack(rows), size, axis=1)
