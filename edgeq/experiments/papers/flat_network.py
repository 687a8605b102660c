"""DINK's fully connected network, which on a CPU reads only the foreground pixels."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeq.models.network import GRAY_LEVELS_PER_UNIT, QNetwork
from edgeq.utils.arrays import Array

_MAX_FOREGROUND_FRACTION = 0.15  # of the pixels; above it, the dense product is faster


class PixelLayer(nn.Module):
    """`nn.Linear` with a row of weights for each pixel, so that one can be read alone."""

    def __init__(self, pixels: int, width: int) -> None:
        super().__init__()
        linear = nn.Linear(pixels, width)
        self.weight, self.bias = nn.Parameter(linear.weight.data.t().contiguous()), linear.bias

    def forward(self, pixels: Tensor) -> Tensor:
        """Map (batch, pixels) to (batch, width)."""
        return torch.addmm(self.bias, pixels, self.weight)


class FlatNetwork(QNetwork):
    """A network with no feature extractor, for one frame. Its arguments are `QNetwork`'s."""

    hidden_class = PixelLayer

    def find_sparse_inputs(self, windows: Array) -> list[Array] | None:
        """Return the foreground pixels' indices, each frame's offset into them, and their values.

        Values are signed gray levels. The result is None if the dense product is faster.
        """
        pixels = windows.reshape(len(windows), -1)
        background = self.background.numpy().astype(np.uint8).ravel()
        foreground = np.flatnonzero(pixels != background)
        if len(foreground) > _MAX_FOREGROUND_FRACTION * pixels.size:
            return None
        indices = foreground % len(background)
        offsets = foreground.searchsorted(np.arange(0, pixels.size, len(background)))
        return [indices, offsets, pixels.take(foreground).astype(np.float32) - background[indices]]

    def reset_gradients(self) -> None:
        """Zero the gradients in place: the first layer's is too large to allocate each update."""
        self.zero_grad(set_to_none=False)
        weight = cast(PixelLayer, self.hidden).weight
        if weight.grad is None:  # Adam needs a dense gradient, to which the sparse one is added
            weight.grad = torch.zeros_like(weight)

    def _forward_sparse(self, *inputs: Tensor) -> Tensor:
        (indices, offsets, levels), layer = inputs, cast(PixelLayer, self.hidden)
        sums: Tensor = _SumRows.apply(layer.weight, indices, offsets, levels / GRAY_LEVELS_PER_UNIT)
        return sums + layer.bias


def _sum_rows(table: Tensor, rows: Tensor, offsets: Tensor, values: Tensor) -> Tensor:
    return functional.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=values)


class _SumRows(torch.autograd.Function):
    """The gradient is the same kind of sum, by pixel and not by frame. torch's own is 5x slower."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, indices: Tensor, offsets: Tensor, values: Tensor
    ) -> Tensor:
        ctx.save_for_backward(indices, offsets, values)
        ctx.shape = weight.shape
        return _sum_rows(weight.detach(), indices, offsets, values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        indices, offsets, values = ctx.saved_tensors
        frames = torch.repeat_interleave(offsets.diff(append=torch.tensor([len(indices)])))
        order = indices.numpy().astype(np.uint16).argsort(kind="stable")  # a radix sort
        unique, counts = indices[order].unique_consecutive(return_counts=True)
        rows = _sum_rows(gradient, frames[order], counts.cumsum(0) - counts, values[order])
        sparse = torch.sparse_coo_tensor(unique[None], rows, ctx.shape, check_invariants=False)
        return sparse, None, None, None
