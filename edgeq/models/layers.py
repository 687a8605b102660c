"""The torch modules for the layers of an `Architecture`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from edgeq.config.networks import Conv, Layer, MaxPool, Relu, Residual, Shape, measure_layers
from edgeq.models.taps import convolve_by_taps, has_taps
from edgeq.utils.errors import require


class _ConvRelu(nn.Conv2d):
    """One module, so that the ReLU takes no index in the names of the weights."""

    def forward(self, inputs: Tensor) -> Tensor:
        if self.training and get_proxy_mode() and has_taps(self):  # in the device's graph
            return convolve_by_taps(self, inputs.permute(0, 2, 3, 1)).relu().permute(0, 3, 1, 2)
        return super().forward(inputs).relu()


class _ResidualBlock(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        outputs = inputs
        for module in self:
            outputs = module(outputs)
        return inputs + outputs


def build_layers(layers: Sequence[Layer], shape: Shape, color: bool = False) -> list[nn.Module]:
    """Return one module for each layer.

    Args:
        layers: The architecture's layers.
        shape: The input's (channels, height, width), in pixels.
        color: Whether the input has three rows for every two of pixels, as `ObservationSpec` says.

    Raises:
        EdgeqError: With `color`, the first convolution does not cover whole 2x2 blocks.
    """
    modules: list[nn.Module] = []
    for layer in layers:
        match layer:
            case Conv(filters, kernel, stride, padding, relu):
                conv_class = _ConvRelu if relu else nn.Conv2d
                sizes: Any = kernel, stride, padding
                if color and not modules:
                    require(
                        not any(size % 2 for size in sizes),
                        f"color needs an even kernel, stride and padding in {layer}; add --gray",
                    )
                    sizes = [(size * 3 // 2, size) for size in sizes]
                modules.append(conv_class(shape[0], filters, *sizes))
            case MaxPool(kernel, stride, padding):
                modules.append(nn.MaxPool2d(kernel, stride, padding))
            case Relu():
                modules.append(nn.ReLU())
            case Residual(inner):
                modules.append(_ResidualBlock(*build_layers(inner, shape)))
        shape, _ = measure_layers([layer], shape)
    return modules
