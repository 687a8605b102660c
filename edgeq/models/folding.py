"""A faster form of the dense first layer, for a CPU. Its result equals the plain one's.

Convolution is slow on few channels, and so is each pass over the images in float32. So the pixels
of each stride-sized tile become channels while they are still bytes, and since the state is linear
in the frames and the background, its computation moves into the kernel and the bias.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional

from edgeq.models.taps import has_taps, sum_taps

_WORD_BYTES = 4  # a tile's row is copied as one uint32


def can_fold(conv: nn.Module, image_shape: tuple[int, int]) -> bool:
    """Return whether `conv` has taps, and strides that divide its input."""
    if not (isinstance(conv, nn.Conv2d) and has_taps(conv) and conv.stride[1] == _WORD_BYTES):
        return False
    return not np.mod(image_shape, conv.stride).any()


def convolve_folded(
    conv: nn.Conv2d,
    compute_state: Callable[[Tensor, Tensor], Tensor],
    windows: Tensor,
    background: Tensor,
) -> Tensor:
    """Return the ReLU of `conv` of `compute_state(windows, background)`.

    Args:
        conv: A layer that `can_fold`.
        compute_state: A linear function of its arguments.
        windows: (batch, frames, rows, columns) uint8.
        background: (1, 1, rows, columns), or (batch, 1, rows or 1, 1) if it is alike in all tiles.
    """
    frames, tile_rows = windows.shape[1], conv.stride[0]
    mixing = compute_state(torch.eye(frames)[..., None, None], torch.zeros(()))[..., 0, 0]
    kernel = (mixing @ conv.weight.flatten(2)).view(-1, frames, *conv.kernel_size)
    tiles, kernel = _cut_into_tiles(windows, tile_rows), _cut_into_tiles(kernel, tile_rows)

    if background.shape[-1] == 1:  # one position then gives the offset of all
        height, width = conv.kernel_size
        background = background[:, :, :height].expand(-1, -1, height, width)
    state = compute_state(torch.zeros_like(background).expand(-1, frames, -1, -1), background)
    offsets = functional.conv2d(state, conv.weight, None, cast(tuple[int], conv.stride))
    if get_proxy_mode():  # being traced
        outputs = sum_taps(tiles, kernel, conv.bias) + offsets.permute(0, 2, 3, 1)
        return outputs.relu().permute(0, 3, 1, 2)
    outputs = functional.conv2d(tiles.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), conv.bias)
    return outputs.add_(offsets).relu_()


def _cut_into_tiles(images: Tensor, tile_rows: int) -> Tensor:
    """Map (count, channels, rows, columns) to float32 (count, tile rows, tile columns, values)."""
    count, channels, rows, columns = images.shape
    shape = count, channels, rows // tile_rows, tile_rows, columns // _WORD_BYTES
    if images.is_floating_point() or get_proxy_mode():
        # onnxruntime moves one axis of whole words several times faster than it permutes.
        groups = images.reshape(-1, *shape[3:], _WORD_BYTES).transpose(1, 2)
        groups = groups.reshape(count, channels, -1, _WORD_BYTES).transpose(1, 2)
        return groups.reshape(count, shape[2], shape[4], -1).float()
    words = images.contiguous().numpy().view(np.uint32).reshape(shape)
    tiles = np.ascontiguousarray(words.transpose(0, 2, 4, 3, 1)).view(np.uint8)
    return torch.from_numpy(tiles.astype(np.float32)).flatten(3)
