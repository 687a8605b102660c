"""Quantization-aware training. Most of int8's error comes from rounding the weights.

So after each optimizer step, the weights move to the grid that export will round them to. What
rounding removed is added back before the next step, which makes it a straight-through estimator.
"""

import numpy as np
import torch
from torch import Tensor

from edgeq.config.settings import Settings
from edgeq.conversion.int8_graph import compute_mixing
from edgeq.conversion.planning import trace_plan
from edgeq.conversion.tracing import make_placeholder
from edgeq.conversion.train_step import build_activations_graph
from edgeq.inference.calibration import calibrate
from edgeq.inference.quantization_plan import STATE
from edgeq.inference.quantizer import WEIGHT_LIMIT, compute_input_scales
from edgeq.models.network import QNetwork
from edgeq.replay import ReplayBuffer
from edgeq.specs import ActionSpec
from edgeq.utils.arrays import Array, NamedArrays


class WeightRounding:
    """Keeps the weights of the int8 layers of `network` on their grid.

    Args:
        network: The online network, which must have convolutions.
        settings: Its settings.
        action_spec: Its actions.
        replay: The states to calibrate on.
        calibration: That of the checkpoint which the run resumed from, or else empty.

    Attributes:
        calibration: It defines the grid, so export must use it too.
    """

    def __init__(
        self,
        network: QNetwork,
        settings: Settings,
        action_spec: ActionSpec,
        replay: ReplayBuffer,
        calibration: NamedArrays,
    ) -> None:
        self._network, specs = network, (network.observation_spec, action_spec)
        self._plan, _ = trace_plan(make_placeholder(settings, *specs))
        self._mixing = compute_mixing(settings)
        self.calibration = calibration or calibrate(
            replay,
            build_activations_graph(settings, *specs),
            self._get_weights(),
            network.observation_spec,
            augment=settings.augment,
        )
        # The quantizer rounds the first kernel after it has folded the state into it.
        self._folded_name = next(op.name for op in self._plan.operations if op.inputs == [STATE])
        self._fold, self._unfold = map(
            self._to_tensor, (self._mixing, np.linalg.pinv(self._mixing))
        )
        self._scales = self._compute_scales()
        self._residuals = {name: torch.zeros_like(self._get_weight(name)) for name in self._scales}

    def refresh_grid(self) -> None:
        """Follow the quantizer's scales, which depend a little on the weights."""
        for name, scales in self._compute_scales().items():
            self._scales[name].copy_(scales)  # in place, for a CUDA graph

    @torch.no_grad()
    def round_weights(self) -> None:
        """Round the weights in place, after an optimizer step."""
        for name, residual in self._residuals.items():
            weight, scales = self._get_weight(name), self._scales[name]
            residual += weight
            exact = residual.view(*weight.shape[:2], -1)
            is_folded = name == self._folded_name
            scaled = (self._fold.T @ exact if is_folded else exact) * scales
            steps = scaled.abs().amax(dim=(1, 2), keepdim=True).clamp(min=1e-12) / WEIGHT_LIMIT
            rounded = scaled.div_(steps).round_().mul_(steps).div_(scales)
            weight.copy_((self._unfold.T @ rounded if is_folded else rounded).view_as(weight))
            residual -= weight

    def _compute_scales(self) -> dict[str, Tensor]:
        scales = compute_input_scales(
            self._get_weights(), self.calibration, self._mixing, self._plan
        )
        return {name: self._to_tensor(array[:, None]) for name, array in scales.items()}

    def _get_weight(self, layer_name: str) -> Tensor:
        return self._network.get_parameter(f"{layer_name}.weight")

    def _get_weights(self) -> NamedArrays:
        return {name: each.cpu().numpy() for name, each in self._network.state_dict().items()}

    def _to_tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self._network.background.device)
