"""Distribution shifts for any environment: sticky and delayed actions, brightness and flicker."""

from dataclasses import replace

import numpy as np

from edgeq.envs.base import Envs, EnvWrapper, Shifts, Step
from edgeq.specs import NEUTRAL_CHROMA
from edgeq.utils.arrays import Array


class ShiftWrapper(EnvWrapper):
    """Applies `shifts` to the actions and frames of `inner`."""

    def __init__(self, inner: Envs, shifts: Shifts) -> None:
        super().__init__(inner, replace(inner.task, shifts=shifts))
        self._shifts, task = shifts, inner.task
        # Each episode starts with the delay queue filled with the safest allowed action.
        is_off_grid = task.safe_index == len(task.actions)
        self._initial_action = len(task.actions) if is_off_grid else task.find_idle_action()
        # The Atari emulator applies sticky actions itself, per frame, as in published results.
        self._sticky = 0.0 if inner.task.shifts.sticky else shifts.sticky
        self._lookup = np.clip(np.arange(256) + shifts.brightness, 0, 255).astype(np.uint8)

    def reset(self, seeds: Array) -> Step:
        """Like `Envs.reset`. `seeds` also seeds the sticky actions and the flicker."""
        self._rng = np.random.default_rng(seeds)
        self._action_queue = np.full((self._shifts.delay + 1, self.copies), self._initial_action)
        self._applied_actions = np.full(self.copies, self._initial_action)
        return self._shift_frames(self._inner.reset(seeds))

    def step(self, actions: Array) -> Step:
        """Queue `actions`, apply those whose delay has elapsed, and shift the frames."""
        self._action_queue[:-1], self._action_queue[-1] = self._action_queue[1:], actions
        is_repeated = self._rng.random(self.copies) < self._sticky
        self._applied_actions = np.where(is_repeated, self._applied_actions, self._action_queue[0])
        step = self._inner.step(self._applied_actions)
        self._action_queue[:, step.first] = self._applied_actions[step.first] = self._initial_action
        return self._shift_frames(step)

    def _shift_frames(self, step: Step) -> Step:
        spec, frames = self.task.observation_spec, step.frames
        if self._shifts.brightness:
            frames = frames.copy()
            spec.get_luma(frames)[:] = self._lookup.take(spec.get_luma(frames))
        is_black = self._rng.random(self.copies) < self._shifts.flicker
        if is_black.any():
            spec.get_luma(frames)[is_black] = 0
            if spec.color:
                spec.get_chroma(frames)[is_black] = NEUTRAL_CHROMA
        return step._replace(frames=frames)
