"""The dead-band filter, which is the only lossy preprocessing option.

It removes sensor noise, so frames compress better. The policy and replay receive the same frames.
"""

from dataclasses import replace

import numpy as np

from edgeq.envs.base import Envs, EnvWrapper, Step
from edgeq.specs import ObservationSpec
from edgeq.utils.arrays import Array


class DeadBand:
    """Holds each pixel at its value until it changes by more than `levels` gray levels.

    It filters the luma and chroma of frames of `spec`, and never their sensor values.
    """

    def __init__(self, levels: float, spec: ObservationSpec) -> None:
        self._levels, self._held = levels, np.zeros((), np.uint8)
        self._image_row_count = spec.image_shape[0]

    def apply_dead_band(self, frames: Array, first: Array) -> Array:
        """Filter uint8 `frames`, (copies, *frame_shape). Those marked `first` are unchanged."""
        if not self._levels:
            return frames
        has_changed = np.maximum(frames, self._held) - np.minimum(frames, self._held) > self._levels
        has_changed[:, self._image_row_count :] = True
        self._held = np.where(has_changed | first[:, None, None], frames, self._held)
        return self._held


class DeadBandWrapper(EnvWrapper):
    """Applies a `DeadBand` of `levels` to the frames of `inner`."""

    def __init__(self, inner: Envs, levels: float) -> None:
        super().__init__(inner, replace(inner.task, dead_band=levels))
        self._dead_band = DeadBand(levels, inner.task.observation_spec)

    def reset(self, seeds: Array) -> Step:
        """Like `Envs.reset`, with filtered frames."""
        return self._filter_frames(self._inner.reset(seeds))

    def step(self, actions: Array) -> Step:
        """Like `Envs.step`, with filtered frames."""
        return self._filter_frames(self._inner.step(actions))

    def _filter_frames(self, step: Step) -> Step:
        return step._replace(frames=self._dead_band.apply_dead_band(step.frames, step.first))
