"""`rl/augmentation.py` for a batch that is already on a GPU. A test holds the two together."""

import torch
from torch import Tensor

from edgeq.rl.augmentation import MAX_BRIGHTNESS, MAX_CONTRAST, NOISE_LEVELS, get_max_shifts
from edgeq.specs import NEUTRAL_CHROMA, ObservationSpec

UNIFORM_COUNT = 5  # random numbers for each window


def compute_mean_levels(images: Tensor, is_chroma_row: Tensor | None) -> Tensor:
    """Return the newest image's mean luma, and neutral chroma, to broadcast over each window.

    Args:
        images: (batch, frames, rows, columns) uint8.
        is_chroma_row: (rows, 1) bool, or None for gray images.
    """
    level = images[:, -1:, ::3].float().mean(dim=(2, 3), keepdim=True)  # only rows of luma
    return level if is_chroma_row is None else torch.where(is_chroma_row, NEUTRAL_CHROMA, level)


def augment_images(images: Tensor, spec: ObservationSpec, uniform: Tensor, noise: Tensor) -> Tensor:
    """Return translated copies of `images`, with other brightness, contrast and noise.

    The random numbers are arguments, so that a CUDA graph holds no generator.

    Args:
        images: (batch, frames, *image_shape) uint8.
        spec: The layout of a frame.
        uniform: (`UNIFORM_COUNT`, batch) numbers from 0 up to 1.
        noise: Standard normal numbers in the shape of `images`.
    """
    rows = torch.arange(images.shape[2], device=images.device)[:, None]
    is_chroma_row = (rows % 3 == 2) & spec.color
    *shifts, contrast, brightness, noise_level = uniform[:, :, None, None, None]
    down, right = (
        (each * (2 * limit + 1)).long() - limit
        for each, limit in zip(shifts, get_max_shifts(spec).tolist(), strict=True)
    )
    sources = _find_source_pixels(spec, rows, is_chroma_row, down, right)
    images = images.flatten(2).gather(2, sources.flatten(2).expand(-1, images.shape[1], -1))
    images = images.view(noise.shape)

    gains = 1 + MAX_CONTRAST * (2 * contrast - 1)
    offsets = (1 - gains) * compute_mean_levels(images, is_chroma_row)
    offsets += MAX_BRIGHTNESS * (2 * brightness - 1) * ~is_chroma_row + 0.5
    deviations = (noise_level * len(NOISE_LEVELS)).floor() * NOISE_LEVELS.step
    levels: Tensor = offsets.addcmul(noise, deviations).addcmul_(images, gains)
    return levels.clamp_(0, 255).to(torch.uint8)


def _find_source_pixels(
    spec: ObservationSpec, rows: Tensor, is_chroma_row: Tensor, down: Tensor, right: Tensor
) -> Tensor:
    """Return (batch, 1, rows, columns) indices that translate a flat image, repeating its edges."""
    height, width = spec.size
    columns = torch.arange(width, device=rows.device)
    source_columns = (columns - right).clamp(0, width - 1)
    if not spec.color:
        return (rows - down).clamp(0, height - 1) * width + source_columns
    luma_rows = (rows - rows // 3 - down).clamp(0, height - 1)
    chroma_rows = (rows // 3 - down // 2).clamp(0, height // 2 - 1)
    chroma_columns = 2 * (columns // 2 - right // 2).clamp(0, width // 2 - 1) + columns % 2
    return torch.where(
        is_chroma_row,
        (3 * chroma_rows + 2) * width + chroma_columns,
        (luma_rows + luma_rows // 2) * width + source_columns,
    )
