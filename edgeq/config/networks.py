"""Network architectures, as data that needs no torch. To add one, add a row to `NETWORKS`."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from edgeq.config.fields import limit_count, limit_to_keys
from edgeq.config.presentations import STATES, attenuate_static
from edgeq.specs import DQN_FRAMES, FULL_FRAMES, ObservationSpec
from edgeq.utils.arrays import Array
from edgeq.utils.errors import require, require_choice

Shape = tuple[int, int, int]  # channels, height, width

_MAX_DEVICE_COST = 2_500  # multiply-adds for each pixel; `nature` needs 1,300
_MIN_VALUE_BINS = 51  # fewer would bias the largest values


class Conv(NamedTuple):
    """A square convolution with zero padding, and then a ReLU if `relu`. Sizes are in pixels."""

    filters: int
    kernel: int
    stride: int = 1
    padding: int = 0
    relu: bool = True


class MaxPool(NamedTuple):
    """Square max pooling. Sizes are in pixels."""

    kernel: int
    stride: int
    padding: int = 0


class Relu(NamedTuple):
    """A ReLU on its own, as before or after a residual block."""


class Residual(NamedTuple):
    """Adds its input to the output of `layers`, which must preserve the shape."""

    layers: "tuple[Layer, ...]"


Layer = Conv | MaxPool | Relu | Residual


def measure_layers(layers: Sequence[Layer], shape: Shape) -> tuple[Shape, int]:
    """Return the output shape of `layers` for an input of `shape`, and their multiply-adds.

    Raises:
        EdgeqError: A kernel exceeds its input, or a residual block changes the shape.
    """
    multiply_adds = 0
    for layer in layers:
        if isinstance(layer, Residual):
            output, count = measure_layers(layer.layers, shape)
            require(output == shape, f"a residual block maps {shape} to {output}; add padding")
            multiply_adds += count
        elif isinstance(layer, Conv | MaxPool):
            channels, *sides = shape
            height, width = (
                (side + 2 * layer.padding - layer.kernel) // layer.stride + 1 for side in sides
            )
            require(min(height, width) > 0, f"{layer} is larger than its input of shape {shape}")
            if isinstance(layer, Conv):
                multiply_adds += layer.kernel**2 * channels * layer.filters * height * width
                channels = layer.filters
            shape = channels, height, width
    return shape, multiply_adds


@dataclass(frozen=True)
class Architecture:
    """The one definition of a network.

    Args:
        layers: The feature extractor. It begins with a `Conv`, into which int8 folds the state
            presentation.
        hidden: The units in each hidden layer.
        hidden_layer_count: The fully connected layers before the output layer.
        observation_spec: The frames that a new run asks its environment for.
        is_single_frame: Whether it accepts only the state `stack` at a depth of 1.
        learns_on_device: Whether export adds training-step graphs.
        family: The adjective for it in error messages.
        module: The `QNetwork` class that builds it, as `module:name`, imported on first use.

    Raises:
        EdgeqError: The first layer is not a `Conv`.
    """

    layers: tuple[Layer, ...]
    hidden: int
    _: KW_ONLY
    hidden_layer_count: int = 1
    observation_spec: ObservationSpec = DQN_FRAMES
    is_single_frame: bool = False
    learns_on_device: bool = True
    family: str = "convolutional"
    module: str = "edgeq.models.network:QNetwork"

    def __post_init__(self) -> None:
        for first in self.layers[:1]:
            require(isinstance(first, Conv), f"the first layer must be a Conv, not {first}")


def _define_flat(hidden: int) -> Architecture:
    return Architecture(
        (),
        hidden,
        hidden_layer_count=2,
        observation_spec=FULL_FRAMES,
        is_single_frame=True,
        learns_on_device=False,
        family="flat",
        module="edgeq.experiments.papers.flat_network:FlatNetwork",
    )


def _define_residual_block(filters: int) -> Residual:
    return Residual((Relu(), Conv(filters, 3, padding=1), Conv(filters, 3, padding=1, relu=False)))


_POOLED_STAGE: tuple[Layer, ...] = Conv(32, 3, padding=1), MaxPool(2, 2)
# As in Espeholt et al.'s IMPALA, at twice its width.
_RESIDUAL_STAGE: tuple[Layer, ...] = (
    Conv(64, 3, padding=1, relu=False),
    MaxPool(3, 2, 1),
    *[_define_residual_block(64)] * 2,
)

NETWORKS = {
    # Its first two kernels do not overlap, as in van Hasselt et al.'s data-efficient Rainbow.
    "compact": Architecture((Conv(16, 4, 4), Conv(32, 3, 3), Conv(32, 3, 1)), 256),
    "paper": Architecture((Conv(16, 8, 4), Conv(32, 4, 2)), 256),
    "nature": Architecture((Conv(32, 8, 4), Conv(64, 4, 2), Conv(64, 3, 1)), 512),
    "pooled": Architecture((Conv(16, 8, 4), *_POOLED_STAGE * 2), 256),
    "resnet": Architecture(
        (Conv(32, 8, 4), _define_residual_block(32), *_RESIDUAL_STAGE * 2, Relu()), 512
    ),
    # Bhardwaj and Chen's, for Q-values and for cloning.
    "flat": _define_flat(512),
    "flat-256": _define_flat(256),
}


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    """The settings that determine the shapes of the weights.

    Args:
        state: The state presentation, a key of `STATES`.
        depth: Frames in a stack, or in a recurrent network's training sequence.
        network: The architecture, a key of `NETWORKS`. A stored model may name another, since
            acting and learning on the device need only its graphs.
        dueling: Whether the head separates the state value from the advantages.
        layer_norm: Whether the hidden layer is normalized.
        augment: Whether training images get random brightness, contrast, noise and translation.
            The network then subtracts each image's mean level instead of a fixed background.
        action_history: Whether the action that led to each frame of a state is an input.
        value_bins: The bins of a histogram for each action value, or 0 for a single number.
    """

    state: Annotated[str, limit_to_keys(STATES)] = "stack"
    depth: Annotated[int, limit_count(64)] = 4
    network: Annotated[str, limit_to_keys(NETWORKS)] = "paper"
    dueling: bool = True
    layer_norm: bool = True
    augment: bool = False
    action_history: bool = False
    value_bins: Annotated[int, Meta(ge=0, le=1024, description="from 0 to 1,024")] = 0

    def check_network(self) -> None:
        """Raise `EdgeqError` if the architecture does not support the state."""
        require(
            not 0 < self.value_bins < _MIN_VALUE_BINS,
            f"value_bins must be 0, or {_MIN_VALUE_BINS} or more, not {self.value_bins}",
        )
        architecture = self._architecture_or_default
        require(
            not architecture.is_single_frame or (self.state, self.depth) == ("stack", 1),
            f"a {architecture.family} network sees one frame; "
            "give it the state stack and a depth of 1",
        )

    @property
    def architecture(self) -> Architecture:
        """The row of `NETWORKS`. Raises `EdgeqError` if this process has no such row."""
        require_choice("network", self.network, NETWORKS)
        return NETWORKS[self.network]

    @property
    def _architecture_or_default(self) -> Architecture:
        return NETWORKS.get(self.network, NETWORKS["paper"])

    @property
    def observation_spec(self) -> ObservationSpec:
        """The frames that a new run of this network asks its environment for."""
        return self._architecture_or_default.observation_spec

    @property
    def window(self) -> int:
        """The frames in one state, or in one training sequence of a recurrent network."""
        return STATES[self.state].window or self.depth

    @property
    def is_recurrent(self) -> bool:
        """Whether the network has an LSTM."""
        return STATES[self.state].recurrent

    @property
    def learns_on_device(self) -> bool:
        """Whether a bundle of this network has training-step graphs."""
        return self._architecture_or_default.learns_on_device and not self.is_recurrent

    @property
    def frames_at_once(self) -> int:
        """The frames in one input of the network."""
        return 1 if self.is_recurrent else self.window

    @property
    def mixing(self) -> Array:
        """The presentation as a (channels, frames) matrix, for frames minus the background."""
        single_frames = np.eye(self.frames_at_once, dtype=np.float32)
        if self.augment:
            single_frames = attenuate_static(single_frames, 0)
        return np.concatenate(STATES[self.state].compute_channels(single_frames, 0), axis=1).T

    @property
    def memory_size(self) -> int:
        """The floats in the recurrent state, which is an LSTM's output and cell, or else 0."""
        return 2 * self.architecture.hidden if self.is_recurrent else 0

    def is_too_large_for_device(self, observation_spec: ObservationSpec) -> bool:
        """Return whether an action on such frames costs far more than in the DQN papers."""
        pixel_count = math.prod(observation_spec.size)
        return self.count_multiply_adds(observation_spec) > _MAX_DEVICE_COST * pixel_count

    def count_multiply_adds(self, observation_spec: ObservationSpec) -> int:
        """Return the dense cost of one action on such frames, excluding the small layers."""
        architecture, hidden = self.architecture, self.architecture.hidden
        state_shape = (len(self.mixing), *observation_spec.size)
        feature_shape, total = measure_layers(architecture.layers, state_shape)
        if observation_spec.color:  # the first kernel also covers the chroma rows
            total += measure_layers(architecture.layers[:1], state_shape)[1] // 2
        head_inputs = (architecture.hidden_layer_count - 1) * hidden + 4 * self.memory_size
        return total + hidden * (math.prod(feature_shape) + head_inputs)
