"""A network's integer operations as data, which export traces and the device's quantizer reads."""

import itertools
from dataclasses import dataclass, field
from typing import Literal, Self

import msgspec
import numpy as np

from edgeq.storage.bundle import Bundle
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError

STATE = "state"  # the name of the first operation's input
Operator = Literal["Conv", "MaxPool", "Add", "Relu"]


@dataclass
class Operation:
    """One operation of the feature extractor, with a uint8 output.

    Args:
        name: The name of its output. For a convolution, also the prefix of its weights.
        operator: The ONNX operator that it computes.
        inputs: Names of earlier operations, or `STATE`.
        scale_group: Outputs in one group share their per-channel scales, so that only a
            convolution ever rescales.
        is_signed: Whether the output may be negative. If not, it saturates at 0, which is a ReLU.
        attributes: The operator's ONNX attributes.
    """

    name: str
    operator: Operator
    inputs: list[str]
    scale_group: str
    is_signed: bool = False
    attributes: dict[str, list[int]] = field(default_factory=dict)

    @property
    def zero_point(self) -> int:
        """The uint8 level that represents 0."""
        return 128 if self.is_signed else 0

    @property
    def magnitude_name(self) -> str:
        """The output of the `activations` graph that holds this output's absolute value."""
        return f"{self.name}.abs" if self.is_signed else self.name


@dataclass(frozen=True)
class QuantizationPlan:
    """The layers that run in int8: the feature extractor, and then the layer `hidden`.

    Args:
        operations: In execution order. The first is a convolution, and the last feeds `hidden`.
        pixel_group: Adjacent pixels that the first convolution takes as channels, since integer
            convolutions are slow on few channels.
        is_hidden_transposed: Whether `hidden.weight` is (inputs, outputs), unlike `nn.Linear`'s.
        subtracts_level: Whether the graph computes the background from each window.
    """

    operations: list[Operation]
    pixel_group: int
    is_hidden_transposed: bool = False
    subtracts_level: bool = False

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        """Return the plan of an int8 bundle. Raises `EdgeqError` if the stored one is malformed."""
        if "plan" in bundle.arrays:
            try:
                return msgspec.json.decode(bundle.arrays["plan"].tobytes(), type=cls)
            except msgspec.DecodeError as error:
                raise EdgeqError(f"plan.npy is damaged ({error}); export it again") from None
        # Formats 1 and 2 hold a chain of convolutions with a first stride of 4, or a flat network.
        count = sum(
            name.startswith("convs.") and name.endswith(".weight")
            for name in bundle.graphs["policy"].slots
        )
        names = [STATE, *(f"convs.{index}" for index in range(count))]
        chain = [Operation(name, "Conv", [last], name) for last, name in itertools.pairwise(names)]
        return cls(chain, pixel_group=4, is_hidden_transposed=not chain)

    def to_array(self) -> Array:
        """Return the bundle's array `plan`: the bytes of this plan's JSON, as uint8."""
        return np.frombuffer(msgspec.json.encode(self), np.uint8)
