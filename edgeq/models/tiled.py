"""A convolution over a table of tiles. `rl/tiles.py` explains it, and builds its lookups."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional

from edgeq.models.tuning import pad_rows


def convolve_tiles(
    table: Tensor, kernel: Tensor, bias: Tensor, products: Tensor, outputs: Tensor
) -> Tensor:
    """Return the (outputs, filters) result of one convolution.

    Args:
        table: (tiles, values), where row 0 represents every inactive tile.
        kernel: (values, taps, filters).
        bias: (filters,).
        products: (outputs, taps), the indices of the products that indices output sums.
        outputs: (tiles * taps,), the index of the output that indices product contributes to.
    """
    _, taps, filters = kernel.shape
    if (padded := pad_rows(table)) is not table:  # padding rows contribute to no output
        table, outputs = padded, functional.pad(outputs, (0, len(padded) * taps - len(outputs)))
    tap_biases = torch.cat([bias / taps] * taps)
    all_products = torch.addmm(tap_biases, table, kernel.flatten(1)).view(-1, filters)
    sums: Tensor = _SumProducts.apply(all_products, products, outputs)
    return sums


class _SumProducts(torch.autograd.Function):
    """An active tile's product feeds one output, so its gradient is a gather, not a scatter."""

    @staticmethod
    def forward(all_products: Tensor, products: Tensor, outputs: Tensor) -> Tensor:
        if get_proxy_mode():  # being traced: ONNX has no such operator
            taps = (all_products.index_select(0, indices) for indices in products.t())
            return functools.reduce(torch.add, taps)
        return functional.embedding_bag(products, all_products, mode="sum")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        products, outputs = ctx.saved_tensors
        is_inactive = (products < products.shape[1]).float()
        inactive = pad_rows(is_inactive).t() @ pad_rows(gradient)  # shared by many outputs
        rows = torch.cat([torch.zeros(1, gradient.shape[1]), inactive, gradient])
        return rows.index_select(0, outputs), None, None
