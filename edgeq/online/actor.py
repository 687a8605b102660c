"""An actor whose window can grow, for a deployed model with a longer state."""

import numpy as np

from edgeq.config.settings import Settings
from edgeq.rl.acting import FrameWindow, QValues
from edgeq.rl.trainer import Actor, Counters
from edgeq.specs import ObservationSpec


class LoopActor(Actor):
    """An `Actor` of one environment, with the same arguments."""

    def __init__(
        self, settings: Settings, spec: ObservationSpec, q_values: QValues, counters: Counters
    ) -> None:
        super().__init__(settings, spec, q_values, counters)
        self._spec = spec

    def extend_window(self, length: int) -> None:
        """Hold at least `length` frames. Until new ones arrive, the oldest is repeated."""
        windows, previous_actions, first = self._window.state
        if (old_length := windows.shape[1]) < length:
            self._window = FrameWindow(1, length, self._spec)
            self._window.push(windows[:, 0], 0, np.ones(1, bool))
            for new, old in zip(self._window.state, (windows, previous_actions), strict=False):
                new[:, -old_length:] = old
            self._window.state.first[...] = first
