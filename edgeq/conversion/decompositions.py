"""torch's backward operators in terms of forward ones, since ONNX has no backward operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def get_decompositions() -> dict[Any, Callable[..., Any]]:
    """Return the decomposition table for `make_fx`."""
    aten, defaults = torch.ops.aten, torch.export.default_decompositions()
    table = {
        operator: defaults[operator]
        for operator in (aten.huber_loss.default, aten.huber_loss_backward.default)
    }
    return table | {
        aten.threshold_backward.default: _relu_backward,
        aten.convolution_backward.default: _convolution_backward,
        aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    }


def _relu_backward(gradient: Tensor, output: Tensor, _: float) -> Tensor:
    # onnxruntime scales and clips several times faster than it compares.
    return gradient * (output * 2.0**60).clamp(max=1)


def _convolution_backward(
    gradient: Tensor,
    inputs: Tensor,
    weight: Tensor,
    _bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    *others: Any,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """For any stride and padding, without dilation or groups."""
    height, width = weight.shape[2:]
    # With the batch as the channels, the output gradient is a kernel dilated by the stride.
    weight_gradient = functional.conv2d(
        inputs.transpose(0, 1), gradient.transpose(0, 1), padding=padding, dilation=stride
    )
    input_gradient, needs_input_gradient = None, others[-1][0]
    if needs_input_gradient:
        # The trailing rows and columns that the stride left unused also enlarged that result.
        unused = (weight_gradient.shape[2] - height, weight_gradient.shape[3] - width)
        input_gradient = functional.conv_transpose2d(
            gradient, weight, None, stride, padding, output_padding=unused
        )
    weight_gradient = weight_gradient[:, :, :height, :width].transpose(0, 1)
    return input_gradient, weight_gradient, gradient.sum((0, 2, 3))


def _max_pool_backward(gradient: Tensor, inputs: Tensor, *others: Any) -> Tensor:
    indices, zeros = others[-1], 0 * inputs.flatten(2)  # a constant would be stored in the graph
    return zeros.scatter_add(2, indices.flatten(2), gradient.flatten(2)).view_as(inputs)
