"""Action values as histograms, for the HL-Gauss loss of Farebrother et al.

The bins are evenly spaced in asinh of the value: fine near 0, and wide enough to clip no return.
A Gaussian in that space multiplies the mean value by a constant, which `_get_values` divides out.
So a histogram's mean is its target, and cross-entropy estimates the expected return.
"""

import math

import torch
from torch import Tensor

_LINEAR_RANGE = 2.0  # values below it have nearly equal bins
_EXTENT = 12.0  # of the bins, in asinh of the value
_SIGMA_IN_BINS = 0.75
# The logits start at this slope, or else the rare, huge values would dominate the mean.
_PRIOR_SLOPE = 2.0

MAX_VALUE = _LINEAR_RANGE * math.sinh(_EXTENT - 1)  # leaves a margin for the Gaussian's tail


def create_prior_logits(bin_count: int) -> Tensor:
    """Return the (bin_count,) initial logits, whose mean value is 0."""
    return -_PRIOR_SLOPE * _get_positions(bin_count, torch.device("cpu")).abs()


def compute_q_values(outputs: Tensor) -> Tensor:
    """Return the means of (batch, actions, bins) logits, or (batch, actions) `outputs` as given."""
    if outputs.ndim == 2:
        return outputs
    return outputs.softmax(dim=2) @ _get_values(outputs.shape[2], outputs.device)


def compute_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the (batch,) losses of (batch, bins) `logits` against the (batch,) `targets`."""
    bin_count = logits.shape[1]
    centers = torch.asinh(targets.clamp(-MAX_VALUE, MAX_VALUE) / _LINEAR_RANGE)
    distances = (_get_positions(bin_count, logits.device) - centers[:, None]) / _get_sigma(
        bin_count
    )
    histograms = (-0.5 * distances.square()).softmax(dim=1)
    return -(histograms * logits.log_softmax(dim=1)).sum(dim=1)


def _get_positions(bin_count: int, device: torch.device) -> Tensor:
    return torch.linspace(-_EXTENT, _EXTENT, bin_count, device=device)


def _get_sigma(bin_count: int) -> float:
    return _SIGMA_IN_BINS * 2 * _EXTENT / (bin_count - 1)


def _get_values(bin_count: int, device: torch.device) -> Tensor:
    gain = math.exp(_get_sigma(bin_count) ** 2 / 2)
    return _LINEAR_RANGE / gain * _get_positions(bin_count, device).sinh()
