"""Detection of live frames that are far from the training frames, by comparing thumbnails."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from edgeq.envs.color import compute_rgb_offsets
from edgeq.envs.resizing import resize_channels
from edgeq.specs import ObservationSpec
from edgeq.utils.arrays import Array

_THUMBNAIL_SIZE = (8, 8)  # coarse, so that noise and moving objects hardly change a thumbnail
_MAX_REFERENCES = 256
_MAX_FIRST_FRAMES = 16
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_BRIGHTNESS_MARGIN = 40  # gray levels; augmentation covers less
_CONTRAST_FLOOR = 8.0  # gray levels; keeps normalization from amplifying a uniform image's noise
_MIN_DISTANCE = 0.5  # the RMS difference of normalized thumbnails; unrelated ones have about 1.4
_DISTANCE_MARGIN = 1.5  # times the distance between training frames


class Mismatch(NamedTuple):
    """How live frames differ from the training frames, and what to check."""

    cause: str
    fix: str


class FrameComparison:
    """Compares live frames with their nearest training frames.

    Args:
        training: One or more consecutive frames, each with whether it starts an episode.
        spec: The specification of all frames.
    """

    def __init__(self, training: Iterable[tuple[Array, bool]], spec: ObservationSpec) -> None:
        self._spec = spec
        by_key: dict[float, Array] = {}
        first_frames: list[Array] = []
        fraction = 1.0  # of the frames that are kept
        for index, (frame, is_first) in enumerate(training):
            # A fixed stride would miss some phases of episodes that have a fixed length.
            if (key := index * _GOLDEN_RATIO % 1) < fraction:
                by_key[key] = self._create_thumbnail(frame)
            # An episode's start may look like no other frame, and `doctor` may see only that.
            if is_first and len(first_frames) < _MAX_FIRST_FRAMES:
                first_frames.append(self._create_thumbnail(frame))
            if len(by_key) == _MAX_REFERENCES:
                fraction /= 2
                by_key = {key: each for key, each in by_key.items() if key < fraction}
        sampled = list(by_key.values())
        thumbnails = np.stack(sampled + first_frames)
        brightness = thumbnails.mean(axis=(1, 2))
        self._brightness_range = _get_percentile(brightness, 5), _get_percentile(brightness, 95)
        self._min_contrast = _get_percentile(thumbnails.std(axis=1).mean(axis=1), 5)
        self._references = np.stack([_normalize(thumbnail) for thumbnail in thumbnails])
        # Consecutive frames are alike, so the distance to expect is that to the other half.
        early, late = np.array_split(self._references[: len(sampled)], 2)
        pairs = [(early, late), (late, early)] if len(late) else []
        distances = [_find_distance(row, other) for half, other in pairs for row in half[::2]]
        self._max_distance = max(
            _MIN_DISTANCE, _DISTANCE_MARGIN * _get_percentile(distances or [0], 75)
        )
        self._measurements: list[tuple[float, ...]] = []

    def add_frame(self, frame: Array) -> None:
        """Measure one live `frame`."""
        thumbnail = self._create_thumbnail(frame)
        normalized = _normalize(thumbnail)
        distances = [
            _find_distance(each, self._references) for each in (normalized, normalized[:, ::-1])
        ]
        self._measurements.append((thumbnail.mean(), thumbnail.std(axis=0).mean(), *distances))

    def find_mismatch(self) -> Mismatch | None:
        """Return how the live frames differ, or None if they do not or there are none."""
        if not self._measurements:
            return None
        brightness, contrast, distance, swapped_distance = np.array(self._measurements).T
        low, high = self._brightness_range
        # Three quarters of the frames must differ, so dropped frames and start-up do not count.
        is_dark = _get_percentile(brightness, 75) < low - _BRIGHTNESS_MARGIN
        if is_dark or _get_percentile(brightness, 25) > high + _BRIGHTNESS_MARGIN:
            return Mismatch(
                f"live frames are much {'darker' if is_dark else 'brighter'} than in training: "
                f"gray level {np.mean(brightness):.0f}, against {low:.0f} to {high:.0f}",
                "check the camera's exposure and the lighting",
            )
        if _get_percentile(contrast, 75) < self._min_contrast / 4 - 0.5:
            return Mismatch(
                "live frames are almost uniform, unlike the training frames",
                "check the camera's lens cover, cable and exposure",
            )
        # A mean, since frames without red or blue are equally near in both orders.
        if distance.mean() > 1.5 * swapped_distance.mean() + 0.05:
            return Mismatch(
                "live frames match the training frames better with red and blue swapped",
                "set --pixel-format to the camera's channel order, such as BGR for OpenCV",
            )
        if _get_percentile(distance, 25) > self._max_distance:
            return Mismatch(
                "live frames resemble no training frame",
                "check the camera's position, field of view, crop and --pixel-format",
            )
        return None

    def _create_thumbnail(self, frame: Array) -> Array:
        """Return the mean gray or RGB values of the blocks of `frame`, as (blocks, channels)."""
        spec = self._spec
        thumbnail = resize_channels(spec.get_luma(frame).reshape(*spec.size, 1), _THUMBNAIL_SIZE)
        if spec.color:
            chroma = resize_channels(spec.get_chroma(frame), _THUMBNAIL_SIZE)
            thumbnail = thumbnail + compute_rgb_offsets(chroma)
        return thumbnail.reshape(-1, thumbnail.shape[-1])


def compare_frames(
    training: Iterable[tuple[Array, bool]], live_frames: Iterable[Array], spec: ObservationSpec
) -> Mismatch | None:
    """Return how `live_frames` differ from `training`, or None. See `FrameComparison`."""
    comparison = FrameComparison(training, spec)
    for frame in live_frames:
        comparison.add_frame(frame)
    return comparison.find_mismatch()


def _normalize(thumbnail: Array) -> Array:
    """Remove the brightness and the contrast of `thumbnail`, and keep its colors."""
    normalized: Array = (thumbnail - thumbnail.mean()) / np.hypot(thumbnail.std(), _CONTRAST_FLOOR)
    return normalized


def _find_distance(thumbnail: Array, references: Array) -> float:
    """Return the RMS difference between `thumbnail` and the nearest of `references`."""
    differences = references - thumbnail
    return math.sqrt(np.einsum("ijk,ijk->i", differences, differences).min() / thumbnail.size)


def _get_percentile(values: Iterable[float], percent: int) -> float:
    ordered = sorted(values)  # np.percentile imports numpy.ma, which takes memory
    return float(ordered[len(ordered) * percent // 100])
