"""`Policy`, which maps camera images to actions."""

from pathlib import Path
from typing import Any, Self

import numpy as np

from edgeq.envs.base import Task
from edgeq.envs.dead_band import DeadBand
from edgeq.envs.preprocessing import FrameConverter
from edgeq.inference.loading import load_model
from edgeq.inference.session import QFunction
from edgeq.rl.acting import FrameWindow
from edgeq.storage.model import Model
from edgeq.storage.resolve import get_shipped_bundle
from edgeq.utils.arrays import Array
from edgeq.utils.files import StrPath

_FIRST, _NOT_FIRST = np.ones(1, bool), np.zeros(1, bool)


class Policy:
    """A trained agent that acts greedily, on one thread, without torch or Gymnasium.

    Create one with `Policy.load`. It keeps the recent frames of one episode, so call `act` once per
    agent step and `reset` between episodes. It never chooses a forbidden action.

    Attributes:
        task: What the model was trained on. `task.actions` names each action index,
            `task.action_repeat` is the number of frames to repeat an action for, and
            `task.step_seconds` is the duration of a step, or None if unknown.
        precision: "int8" or "fp32".
    """

    def __init__(
        self, model: Model, precision: str | None = None, pixel_format: str | None = None
    ) -> None:
        self.task, self._pixel_format = model.task, pixel_format
        self.precision = precision or model.precisions[0]
        self.q_function = QFunction.of(model, precision)
        self._frame_window = FrameWindow(1, model.settings.window, model.task.observation_spec)
        self._dead_band = DeadBand(model.task.dead_band, model.task.observation_spec)
        self._run_network = self.q_function.bind_input(self._frame_window.state)
        self.reset()

    @classmethod
    def load(
        cls,
        path: StrPath | None = None,
        precision: str | None = None,
        *,
        pixel_format: str | None = None,
    ) -> Self:
        """Load a trained model.

        Args:
            path: A `.edgeq` bundle, a run directory or a loop directory. Default: the Pong bundle
                that ships with edgeq.
            precision: "int8" or "fp32". Default: int8 if the model has it.
            pixel_format: RGB, BGR, RGBA, BGRA, YUV420 or GRAY, as your camera delivers it.
                Default: that of the training images.

        Returns:
            A policy that is ready for the first image of an episode.

        Raises:
            EdgeqError: `path` is missing or corrupt, the model lacks `precision`, or
                `pixel_format` is unknown.
        """
        model = load_model(get_shipped_bundle() if path is None else Path(path))
        return cls(model, precision, pixel_format)

    def reset(self) -> None:
        """Clear the frame history and the image shape. Call it at the start of each episode."""
        self._converter = FrameConverter(self.task, self._pixel_format)
        self._first, self._action = _FIRST, 0

    def act(self, picture: Any, previous: Any = None, *, executed_action: Any = None) -> int:
        """Add an observation to the history, and return the index of the greedy action.

        Args:
            picture: What the environment's `step` returned: an image, or a dict or a tuple with
                the image and the sensors. The image has the size of the training images or of the
                network's, and integers in 0..255, or floats if the training images had them. Its
                shape must stay the same until `reset`.
            previous: The emulator's image just before `picture`, in the same shape. The two are
                max-pooled, as in Atari training, where sprites flicker.
            executed_action: The action that led to `picture`, if a joystick or a safety layer
                replaced the last one returned. An int is an index. An array has the values of a
                continuous or multi-dimensional action, and counts as the nearest one on the grid.

        Returns:
            An index into `task.actions`. `decode_action` gives the environment's own action.

        Raises:
            EdgeqError: An image has an unsupported dtype, range or shape, a sensor is missing or
                not finite, or `executed_action` is not an action.
        """
        self._compute_q_values(picture, previous, executed_action)
        return self._action

    def q_values(self, picture: Any, previous: Any = None, *, executed_action: Any = None) -> Array:
        """Like `act`, but return the Q-values. Call only one of the two in each step.

        Args:
            picture: As for `act`.
            previous: As for `act`.
            executed_action: As for `act`. Default: the one with the highest of the last Q-values.

        Returns:
            A float32 array of shape (len(task.actions),), with -inf for a forbidden action.

        Raises:
            EdgeqError: An image has an unsupported dtype, range or shape.
        """
        return self._compute_q_values(picture, previous, executed_action).flatten()

    def decode_action(self, index: int) -> Any:
        """Return an action as the environment's `step` takes it.

        Args:
            index: The result of `act`.

        Returns:
            An int for a Discrete space, and else an array of the space's shape and dtype.

        Raises:
            EdgeqError: `index` is out of range.
        """
        return self.task.decode_action(index)

    def _compute_q_values(self, picture: Any, previous: Any, executed_action: Any) -> Array:
        if executed_action is not None:
            self._action = parse_executed_action(self.task, executed_action)
        frames = self._dead_band.apply_dead_band(
            self._converter.convert(picture, previous)[None], self._first
        )
        first, self._first = self._first, _NOT_FIRST
        self._frame_window.push(frames, self._action, first)
        q_values = self._run_network()
        self._action = int(q_values.argmax())
        return q_values


def parse_executed_action(task: Task, action: Any) -> int:
    """Return the index for `executed_action`: an index, or values that are rounded to the grid."""
    if isinstance(action, int | np.integer):
        task.decode_action(int(action))  # checks its range
        return int(action)
    return task.encode_action(action, "executed_action")
