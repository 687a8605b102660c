"""The fraction of a scene that cancels out in a difference frame."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from edgeq.envs.base import Step
from edgeq.envs.color import render_frame
from edgeq.envs.preprocessing import compute_median_frame
from edgeq.experiments.results.records import Motion
from edgeq.specs import ObservationSpec
from edgeq.utils.arrays import Array


def measure_motion(steps: Sequence[Step], spec: ObservationSpec) -> Motion | None:
    """Measure consecutive `steps` of one environment, whose frames have the layout `spec`.

    Returns:
        The statistics of the images alone, or None if no episode has two steps.
    """
    indices = np.flatnonzero([not step.first[0] for step in steps[1:]]) + 1
    if len(indices) == 0:
        return None
    frames = spec.get_images(np.concatenate([step.frames for step in steps]))
    is_object = _find_changed_pixels(frames[indices], compute_median_frame(frames), spec)
    has_changed = _find_changed_pixels(frames[indices], frames[indices - 1], spec)
    object_counts = is_object.sum(axis=(1, 2))
    static_counts = (is_object & ~has_changed).sum(axis=(1, 2))
    cancelled = static_counts.sum() / max(1, object_counts.sum())
    typical = indices[np.abs(static_counts / np.maximum(object_counts, 1) - cancelled).argmin()]
    png = io.BytesIO()
    images = [render_frame(frame, spec) for frame in frames[typical - 1 : typical + 1]]
    Image.fromarray(np.hstack(images)).save(png, "png")
    return Motion(round(float(is_object.mean()), 5), round(float(cancelled), 4), png.getvalue())


def _find_changed_pixels(frames: Array, reference: Array, spec: ObservationSpec) -> Array:
    """Return (count, height, width) bool: a pixel's luma or its block's chroma differs."""
    differs = frames != reference
    changed = spec.get_luma(differs).reshape(-1, *spec.size)
    if spec.color:
        changed |= spec.get_chroma(differs).any(axis=-1).repeat(2, axis=1).repeat(2, axis=2)
    return changed


def decode_example_frames(motion: Motion) -> list[Array]:
    """Return the two consecutive uint8 images of `motion.example`, as gray or RGB."""
    return np.hsplit(np.asarray(Image.open(io.BytesIO(motion.example), formats=["png"])), 2)
