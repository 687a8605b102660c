"""Convolution as matrix products, against torch's own."""

import pytest
import torch
from torch import nn

from edgeq.models.taps import convolve_by_taps, has_taps


@pytest.mark.parametrize(
    ("kernel", "stride"), [(4, 2), (3, 1), (3, 3), (1, 1), ((6, 2), (3, 2)), ((2, 6), (1, 2))]
)
@pytest.mark.parametrize("size", [(12, 12), (7, 11), (6, 6)])
def test_taps_give_a_convolutions_values_and_gradients(kernel, stride, size):
    torch.manual_seed(0)
    conv, images = nn.Conv2d(3, 5, kernel, stride), torch.randn(2, *size, 3, requires_grad=True)
    assert has_taps(conv)
    expected = conv(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    results = [
        [values, *torch.autograd.grad(values.square().sum(), [images, *conv.parameters()])]
        for values in (convolve_by_taps(conv, images), expected)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_padding_or_a_stride_that_does_not_divide_the_kernel_has_no_taps():
    assert not any(map(has_taps, [nn.Conv2d(1, 1, 3, 1, 1), nn.Conv2d(1, 1, 3, 2)]))
