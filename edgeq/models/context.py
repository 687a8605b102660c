"""The network's inputs besides the images: sensors, recent actions and the image's mean level."""

import numpy as np
import torch
from torch import Tensor, nn

from edgeq.utils.arrays import Array

# Adam moves every weight equally fast, so a few inputs need these gains to keep up with thousands
# of image features.
_SENSOR_GAIN, _ACTION_GAIN = 4.0, 10.0


class ContextLayer(nn.Module):
    """A linear term for the hidden layer's preactivations. It starts at zero.

    Args:
        frame_count: The frames in one input of the network.
        sensor_count: The sensor values of each frame.
        action_count: The number of actions if each frame's previous action is an input, or else 0.
        has_level: Whether the mean level is an input, since the images have it subtracted.
        hidden: The width of the hidden layer.
    """

    sensor_mean: Tensor
    sensor_scale: Tensor

    def __init__(
        self, frame_count: int, sensor_count: int, action_count: int, has_level: bool, hidden: int
    ) -> None:
        super().__init__()
        self._action_count = action_count
        input_count = frame_count * (sensor_count + action_count) + has_level
        self.weight = nn.Parameter(torch.zeros(input_count, hidden))
        if sensor_count:
            self.register_buffer("sensor_mean", torch.zeros(sensor_count))
            self.register_buffer("sensor_scale", torch.ones(sensor_count))

    def fit_sensors(self, values: Array) -> None:
        """Standardize by the sample `values`, (count, sensor_count). A constant has unit scale."""
        mean, deviation = values.mean(0, np.float64), values.std(0, np.float64)
        self.sensor_mean[:] = torch.from_numpy(mean)
        self.sensor_scale[:] = torch.from_numpy(np.where(np.ptp(values, axis=0), deviation, 1))

    def forward(
        self, sensors: Tensor | None, previous_actions: Tensor | None, level: Tensor | None
    ) -> Tensor:
        """Return the (batch, hidden) term. An input that the layer lacks is None.

        Args:
            sensors: (batch, frames, sensor_count) float32, in the environment's units.
            previous_actions: (batch, frames) int64, with `NO_ACTION` at an episode's start.
            level: (batch, 1), in the units of the state.
        """
        inputs = [] if level is None else [level]
        if sensors is not None:
            # asinh compresses values far outside the range that random play reached.
            standardized = torch.asinh((sensors - self.sensor_mean) / self.sensor_scale)
            inputs.append(_SENSOR_GAIN * standardized.flatten(1))
        if previous_actions is not None:
            indices = torch.arange(self._action_count, device=previous_actions.device)
            one_hot = (previous_actions[..., None] == indices).float()
            inputs.append(_ACTION_GAIN * one_hot.flatten(1))
        return torch.cat(inputs, dim=1) @ self.weight
