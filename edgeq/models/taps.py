"""Convolution as matrix products, for the device's training graph.

onnxruntime multiplies matrices much faster than it convolves, and has no backward convolution. So
each stride-sized tile becomes one row, and each tile that the kernel covers, a tap, is one product
of all rows. Images and kernels here have their channels last.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def has_taps(conv: nn.Conv2d) -> bool:
    """Return whether `conv` has no padding, and strides that divide its kernel."""
    return not (any(conv.padding) or np.mod(conv.kernel_size, conv.stride).any())


def convolve_by_taps(conv: nn.Conv2d, images: Tensor) -> Tensor:
    """Apply a `conv` that `has_taps` to (batch, rows, columns, channels), without any ReLU."""
    kernel = conv.weight.permute(0, 2, 3, 1)
    tiles, kernel = (_group_tiles(each, *conv.stride) for each in (images, kernel))
    return sum_taps(tiles, kernel, conv.bias)


def sum_taps(tiles: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve `tiles` at a stride of 1 with `kernel`, (filters, rows, columns, values)."""
    (count, rows, columns, _), (filters, span_y, span_x, _) = tiles.shape, kernel.shape
    offsets = tuple((y * columns + x) * filters for y, x in np.ndindex(span_y, span_x))
    taps = kernel.flatten(1, 2).transpose(0, 1)
    sums = _SumTaps.apply(tiles.flatten(0, 2), taps, bias, offsets)
    # The crop drops the sums that wrapped around.
    return _crop(sums.view(count, rows, columns, filters), span_y - 1, span_x - 1)


class _SumTaps(torch.autograd.Function):
    """Its gradients take one product each, where autograd's would take one for each tap."""

    @staticmethod
    def forward(table: Tensor, taps: Tensor, bias: Tensor, offsets: tuple[int, ...]) -> Tensor:
        # As in Horner's rule, each product is added to the shifted sum of the later ones.
        sums = bias
        for index in reversed(range(len(offsets))):
            if index + 1 < len(offsets):
                sums = _shift(sums, offsets[index] - offsets[index + 1])
            sums = torch.addmm(sums, table, taps[index].T)
        return sums

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        table, taps, _, ctx.offsets = inputs
        ctx.save_for_backward(table, taps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        table, taps = ctx.saved_tensors
        shifted = torch.cat([_shift(gradient, offset) for offset in ctx.offsets], dim=1)
        tap_gradients = (shifted.T @ table).view(taps.shape)
        return shifted @ taps.flatten(0, 1), tap_gradients, gradient.sum(0), None


def _shift(rows: Tensor, offset: int) -> Tensor:
    """Move the values of `rows` by `offset` flat positions, and fill with zeros."""
    return functional.pad(rows.flatten(), (offset, -offset)).view_as(rows) if offset else rows


def _group_tiles(images: Tensor, height: int, width: int) -> Tensor:
    images = _crop(images, images.shape[1] % height, images.shape[2] % width)
    count, rows, columns, channels = images.shape
    if height > 1:
        images = images.reshape(-1, height, columns // width, width * channels).transpose(1, 2)
    return images.reshape(count, rows // height, columns // width, -1)


def _crop(images: Tensor, row_count: int, column_count: int) -> Tensor:
    """The gradient of a slice would be a slow scatter, and that of padding is padding."""
    if not (row_count or column_count):
        return images
    count, rows, _, channels = images.shape  # onnxruntime pads one last axis at a time
    cropped = functional.pad(images.flatten(2), (0, -column_count * channels, 0, -row_count))
    return cropped.view(count, rows - row_count, -1, channels)
