"""An ONNX model whose weights can be read and replaced without the onnx package.

Export notes where each weight's bytes lie in the file. Overwriting them in place gives another
valid, self-contained model, which is how a device ships what it has learned.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from edgeq.utils.arrays import NamedArrays

Slots = dict[str, dict[str, Any]]  # name -> {"offset", "dtype", "shape"}


@dataclass(frozen=True)
class Graph:
    """A serialized ONNX `model`, and in `slots` the offset, dtype and shape of each weight."""

    model: bytes = field(repr=False)
    slots: Slots

    def values(self) -> NamedArrays:
        """Return read-only views of the weights, by name."""
        return self._get_views(self.model)

    def with_values(self, values: NamedArrays) -> Self:
        """Return a copy with the weights `values`, which must have an entry for each slot."""
        model = bytearray(self.model)
        for name, view in self._get_views(model).items():
            view[...] = values[name]
        return type(self)(bytes(model), self.slots)

    def _get_views(self, model: bytes | bytearray) -> NamedArrays:
        return {
            name: np.frombuffer(
                model, slot["dtype"], int(np.prod(slot["shape"])), slot["offset"]
            ).reshape(slot["shape"])
            for name, slot in self.slots.items()
        }
