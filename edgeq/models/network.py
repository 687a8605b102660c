"""The Q-network. It takes uint8 frames, so its exported graph includes the state presentation."""

import math
import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from edgeq.config.networks import Conv, measure_layers
from edgeq.config.presentations import STATES, attenuate_static
from edgeq.config.settings import Settings
from edgeq.envs.preprocessing import compute_median_frame
from edgeq.models.augmentation import compute_mean_levels
from edgeq.models.categorical import compute_q_values, create_prior_logits
from edgeq.models.context import ContextLayer
from edgeq.models.folding import can_fold, convolve_folded
from edgeq.models.layers import build_layers
from edgeq.models.tiled import convolve_tiles
from edgeq.models.tuning import reduce_precision
from edgeq.rl.tiles import find_tiles, get_active_fraction, plan_tiling
from edgeq.specs import ActionSpec, ObservationSpec
from edgeq.utils.arrays import Array, NamedArrays

GRAY_LEVELS_PER_UNIT = 64
_MIDDLE_GRAY = 128
_BACKGROUND_FRAMES = 256
_MAX_ACTIVE_FRACTION = 0.7  # of the tiles; above it, dense convolution is faster


def present_frames(state: str, frames: Tensor, background: Tensor) -> Tensor:
    """Apply `STATES[state]` to (batch, frames, ...), giving (batch, channels, ...)."""
    groups: list[Tensor] = STATES[state].compute_channels(frames, background)
    return groups[0] if len(groups) == 1 else torch.cat(groups, dim=1)


class Head(nn.Module):
    """The layers after the first hidden layer's product. They stay in fp32 in an int8 graph."""

    combine: Tensor

    def __init__(self, settings: Settings, action_spec: ActionSpec) -> None:
        super().__init__()
        hidden, action_count = settings.architecture.hidden, action_spec.count
        self.norm = nn.LayerNorm(hidden) if settings.layer_norm else nn.Identity()
        self.second = nn.Sequential()
        for _ in range(settings.architecture.hidden_layer_count - 1):
            self.second.extend([nn.Linear(hidden, hidden), nn.ReLU()])
        self._bin_count, stream_count = settings.value_bins, action_count + settings.dueling
        self.out = nn.Linear(hidden, stream_count * (self._bin_count or 1))
        self.out.weight.data *= 0.1  # early targets should be rewards, not the network's noise
        if self._bin_count:
            self.out.bias.data = create_prior_logits(self._bin_count).repeat(stream_count)
        combine = torch.eye(action_count)
        if settings.dueling:  # value + advantages - their mean, as one product
            combine = torch.cat([torch.ones(1, action_count), combine - 1 / action_count])
        self.register_buffer("combine", combine, persistent=False)

    def forward(self, preactivations: Tensor) -> Tensor:
        """Map (batch, hidden) to (batch, actions) Q-values, or (batch, actions, bins) logits."""
        return self._compute_outputs(self._compute_features(preactivations))

    def _compute_features(self, preactivations: Tensor) -> Tensor:
        features: Tensor = self.second(self.norm(preactivations).relu())
        return features

    def _compute_outputs(self, features: Tensor) -> Tensor:
        streams: Tensor = self.out(features)
        if self._bin_count:
            return self.combine.T @ streams.view(-1, len(self.combine), self._bin_count)
        return streams @ self.combine


class RecurrentHead(Head):
    """A head with an LSTM before the output layer, as in Hausknecht and Stone's DRQN."""

    def __init__(self, settings: Settings, action_spec: ActionSpec) -> None:
        super().__init__(settings, action_spec)
        hidden = settings.architecture.hidden
        self.lstm, self._window = nn.LSTM(hidden, hidden, batch_first=True), settings.window

    def forward(self, preactivations: Tensor) -> Tensor:
        """Map (sequences * window, hidden) to Q-values. Each sequence starts from a zero state."""
        sequences = torch.unflatten(self._compute_features(preactivations), 0, (-1, self._window))
        return self._compute_outputs(self.lstm(sequences)[0].flatten(0, 1))

    def step(self, preactivations: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Q-values for one frame, and the next (batch, 2 * hidden) `memory`."""
        features = self._compute_features(preactivations)
        output, cell = torch.lstm_cell(features, memory.chunk(2, dim=1), *self.lstm.parameters())
        return compute_q_values(self._compute_outputs(output)), torch.cat([output, cell], dim=1)


class QNetwork(nn.Module):
    """The state presentation, the feature extractor `convs`, the layer `hidden`, and `head`.

    `context` adds the sensors and the recent actions to the output of `hidden`.

    Args:
        settings: Names the architecture and the state presentation.
        observation_spec: The frames that it receives.
        action_spec: The actions that it has a Q-value for.

    Raises:
        EdgeqError: The architecture is unknown, or its layers do not fit the frames.
    """

    background: Tensor  # (1, 1, *image_shape), the median image under a random policy
    is_chroma_row: Tensor
    hidden_class: Callable[[int, int], nn.Module] = nn.Linear

    def __init__(
        self, settings: Settings, observation_spec: ObservationSpec, action_spec: ActionSpec
    ) -> None:
        super().__init__()
        architecture, spec = settings.architecture, observation_spec
        self.state, self.frame_count = settings.state, settings.frames_at_once
        self.observation_spec, self.action_history = spec, settings.action_history
        # Augmentation leaves no tile equal to a background.
        self.tiling = [] if settings.augment else plan_tiling(architecture.layers, spec)
        needs_reference = not np.allclose(settings.mixing.sum(axis=1), 0, atol=1e-6)  # not a diff
        self.subtracts_level = needs_reference and settings.augment
        self.uses_background = needs_reference and not settings.augment
        background = torch.zeros(1, 1, *spec.image_shape)
        self.register_buffer("background", background, persistent=self.uses_background)
        is_chroma_row = torch.from_numpy(spec.is_chroma_row[:, None])
        self.register_buffer("is_chroma_row", is_chroma_row, persistent=False)
        state_shape = (len(settings.mixing), *spec.size)
        self._feature_count = math.prod(measure_layers(architecture.layers, state_shape)[0])
        self.convs = nn.Sequential(*build_layers(architecture.layers, state_shape, spec.color))
        self._can_fold = any(
            cast(Conv, first).relu and can_fold(self.convs[0], spec.image_shape)
            for first in architecture.layers[:1]
        )
        self.hidden = self.hidden_class(self._feature_count, architecture.hidden)
        self.head = (RecurrentHead if settings.is_recurrent else Head)(settings, action_spec)
        inputs = spec.sensor_count, action_spec.count * self.action_history, self.subtracts_level
        self.context = (
            ContextLayer(self.frame_count, *inputs, architecture.hidden) if any(inputs) else None
        )

    def forward(
        self,
        windows: Tensor | list[Tensor],
        sensors: Tensor | None = None,
        previous_actions: Tensor | None = None,
        memory: Tensor | None = None,
        as_logits: bool = False,
    ) -> Any:
        """Return Q-values of shape (batch, actions), and the next memory if `memory` is given.

        Args:
            windows: (batch, frames, *image_shape) uint8, or its `find_sparse_inputs`.
            sensors: (batch, frames, sensor_count) float32, if the frames have any.
            previous_actions: (batch, frames) int64, with the setting `action_history`.
            memory: (batch, memory_size), for a single step of a recurrent network.
            as_logits: Whether a network with `value_bins` returns (batch, actions, bins) logits.
        """
        level = None
        if isinstance(windows, list):
            preactivations = self._forward_sparse(*windows)
        else:
            background = self.compute_background(windows)
            if self.subtracts_level:
                level = (background[:, 0, 0] - _MIDDLE_GRAY) / GRAY_LEVELS_PER_UNIT
            with reduce_precision(windows.device) if self.convs else nullcontext():
                features = self._extract_features(windows, background)
                # Channels last, which is the order of the tiled and the int8 layers' outputs.
                preactivations = self.hidden(features.permute(0, 2, 3, 1).flatten(1)).float()
        if self.context is not None:
            preactivations = preactivations + self.context(sensors, previous_actions, level)
        if memory is None:
            outputs = self.head(preactivations)
            return outputs if as_logits else compute_q_values(outputs)
        return cast(RecurrentHead, self.head).step(preactivations, memory)

    def _extract_features(self, windows: Tensor, background: Tensor) -> Tensor:
        if not (self._can_fold and self.training and windows.is_cpu):  # a policy graph is plain
            return cast(Tensor, self.convs(self.compute_state(windows, background)))
        first = cast(nn.Conv2d, self.convs[0])
        features = convolve_folded(first, self.compute_state, windows, background)
        for layer in self.convs[1:]:
            features = cast(Tensor, layer(features))
        return features

    def compute_background(self, windows: Tensor) -> Tensor:
        """Return the levels to subtract from `windows`, in a shape that broadcasts to theirs.

        With `subtracts_level` they are the newest image's mean, whatever the lighting.
        """
        if not self.subtracts_level:
            return self.background
        is_chroma_row = self.is_chroma_row if self.observation_spec.color else None
        # Whole levels, which the int8 graph subtracts exactly.
        return compute_mean_levels(windows, is_chroma_row).round()

    def fit_inputs(self, frames: Array) -> None:
        """Set the background and the sensors' scaling from sample (count, *frame_shape) frames."""
        spec = self.observation_spec
        if self.uses_background:
            images = spec.get_images(frames[:: max(1, len(frames) // _BACKGROUND_FRAMES)])
            self.background[:] = torch.from_numpy(compute_median_frame(images))
        if self.context is not None and spec.sensor_count:
            self.context.fit_sensors(spec.get_sensors(frames))

    def load_weights(self, weights: NamedArrays) -> None:
        """Copy `weights` in, by name, without any action history that this network lacks."""
        tensors = {name: torch.tensor(array) for name, array in weights.items()}
        if (context := tensors.pop("context.weight", None)) is not None and self.context:
            tensors["context.weight"] = context[: len(self.context.weight)]  # its rows are last
        self.load_state_dict(tensors)

    def compute_state(self, windows: Tensor, background: Tensor) -> Tensor:
        """Map uint8 `windows` to the input of `convs`: (batch, channels, height, width) float32."""
        frames = windows.float()
        if self.subtracts_level:
            frames = attenuate_static(frames, background)
        return present_frames(self.state, frames, background) / GRAY_LEVELS_PER_UNIT

    def find_sparse_inputs(self, windows: Array) -> list[Array] | None:
        """Return a sparse form of `windows` for `forward` on a CPU, or None if dense is faster."""
        if not self.prefers_tiles(windows[:2]):
            return None
        return find_tiles(windows, self._get_tile_background(), self.tiling)

    def prefers_tiles(self, windows: Array) -> bool:
        """Return whether tiling is possible, and faster on frames like those of `windows`."""
        images, background = self.observation_spec.get_images(windows), self._get_tile_background()
        return bool(self.tiling) and get_active_fraction(images, background) < _MAX_ACTIVE_FRACTION

    def _get_tile_background(self) -> Array | None:
        return self.background.numpy() if self.uses_background else None

    def reset_gradients(self) -> None:
        """Clear the gradients before a backward pass."""
        self.zero_grad()

    def _forward_sparse(self, *inputs: Tensor) -> Tensor:
        tiles, background_tiles, *lookups = inputs
        table = present_frames(self.state, tiles.float(), background_tiles.float())
        for index, conv in enumerate(cast(list[nn.Conv2d], self.convs)):
            kernel = _split_kernel(conv, is_first=index == 0)
            table, bias = table.view(-1, len(kernel)), cast(Tensor, conv.bias)
            table = convolve_tiles(table, kernel, bias, *lookups[2 * index : 2 * index + 2]).relu()
        preactivations: Tensor = self.hidden(table.view(-1, self._feature_count))
        return preactivations


def _split_kernel(conv: nn.Conv2d, *, is_first: bool) -> Tensor:
    """Return the kernel as (values in a tile, taps, filters)."""
    (filters, channels, size, _), stride = conv.weight.shape, conv.stride[0]
    span = size // stride
    kernel = conv.weight.reshape(filters, channels, span, stride, span, stride)
    if is_first:  # only the first table is in gray levels, and has its channels first
        kernel = kernel.permute(1, 3, 5, 2, 4, 0) / GRAY_LEVELS_PER_UNIT
    else:
        kernel = kernel.permute(3, 5, 1, 2, 4, 0)
    return kernel.reshape(-1, span**2, filters)


def create_network(
    settings: Settings,
    observation_spec: ObservationSpec,
    action_spec: ActionSpec,
    frames: Array | None = None,
) -> QNetwork:
    """Build the network that `settings` names, with initial weights from `settings.seed`.

    `frames` is a sample for `QNetwork.fit_inputs`, or None. The rest is as for `QNetwork`.
    """
    network_class = pkgutil.resolve_name(settings.architecture.module)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        network: QNetwork = network_class(settings, observation_spec, action_spec)
    if frames is not None:
        network.fit_inputs(frames)
    return network
