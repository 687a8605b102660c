"""The desktop's learner, on torch."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from edgeq.config.settings import Settings
from edgeq.models.loss import cloning_loss, distillation_loss, td_loss
from edgeq.models.network import QNetwork
from edgeq.replay import Batch
from edgeq.rl.acting import QValues, RecurrentQFunction, State
from edgeq.rl.trainer import LOSS_INPUTS, MOMENTS, WINDOW_INPUTS
from edgeq.utils.arrays import Array, NamedArrays, select_by_prefix

_CLONING_INPUTS = ("windows", "actions", "importance")
_DISTILLATION_INPUTS = ("windows", "returns", "importance")
_MIN_PRIOR = 1 / 8  # of the uniform probability; a rarer action's frequency is mostly noise


@dataclass
class PreparedBatch:
    """A batch, and in `ready` the tensors precomputed for its update, by input name."""

    batch: Batch
    ready: dict[str, Any] = field(default_factory=dict)


class TorchLearner:
    """Trains a network with Adam, and keeps its target and acting copies.

    Args:
        network: The online network, which is moved to `device`.
        settings: The loss and optimizer settings.
        device: Where all three networks run.
        action_mask: (actions,), -inf for a forbidden action, which is never bootstrapped from.

    Attributes:
        network: The online network.
        after_step: Called after each optimizer step, if it is set.
    """

    def __init__(
        self,
        network: QNetwork,
        settings: Settings,
        device: torch.device,
        action_mask: Array | None = None,
    ) -> None:
        self._settings, self.device = settings, device
        self._action_mask = 0.0 if action_mask is None else self._to_tensor(action_mask)
        self.network = network.to(device)
        self._target = copy.deepcopy(self.network).requires_grad_(False)
        self._acting = copy.deepcopy(self._target)  # read while `network` is being updated
        self._optimizer = torch.optim.Adam(
            self.network.parameters(),
            lr=torch.zeros((), device=device) if device.type == "cuda" else 0.0,
            eps=settings.adam_epsilon,
            capturable=device.type == "cuda",
            fused=device.type in ("cpu", "cuda"),
        )
        self._input_names: tuple[str, ...] = _CLONING_INPUTS if settings.imitates else LOSS_INPUTS
        if settings.method == "distill":
            self._input_names = _DISTILLATION_INPUTS
        self.after_step: Callable[[], None] | None = None
        self._log_prior: torch.Tensor | float = 0.0

    def set_action_gap(self, action_gap: float) -> None:
        """Replace the settings' `action_gap` in the loss."""
        if action_gap != self._settings.action_gap:
            self._settings = replace(self._settings, action_gap=action_gap)

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set Adam's step size. On CUDA it is a tensor, which a captured graph reads."""
        (group,) = self._optimizer.param_groups
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(learning_rate)
        else:
            group["lr"] = learning_rate

    def set_action_prior(self, action_counts: Array) -> None:
        """Apply Menon et al.'s logit adjustment to cloning, from the (actions,) `action_counts`.

        Most demonstrated actions are no-ops, so an unadjusted greedy clone would never move.
        """
        prior = np.maximum(action_counts / action_counts.sum(), _MIN_PRIOR / len(action_counts))
        self._log_prior = self._to_tensor(np.log(prior, dtype=np.float32))

    def _convert_state(self, state: State) -> dict[str, Any]:
        """Return the network's arguments. Each frame is one sample of a recurrent network."""
        network, arguments = self.network, {}
        for name, array in state.get_inputs(
            network.observation_spec, network.action_history
        ).items():
            convert = self._convert_windows if name == "windows" else self._to_tensor
            arguments[name] = convert(array.reshape(-1, network.frame_count, *array.shape[2:]))
        return arguments

    def _convert_windows(self, windows: Array) -> torch.Tensor | list[torch.Tensor]:
        """On a CPU, the result is sparse if that is faster."""
        if self.device.type != "cpu":
            return self._to_tensor(windows).contiguous(memory_format=torch.channels_last)
        inputs = self.network.find_sparse_inputs(windows)
        return [*map(torch.from_numpy, inputs)] if inputs else torch.from_numpy(windows)

    def _to_tensor(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def create_q_function(self) -> QValues:
        """Return a Q-function of the published weights, with its own recurrent state."""
        if self._settings.is_recurrent:
            return RecurrentQFunction(self._step, self._settings.memory_size)
        return self._compute_q_values

    @torch.inference_mode()
    def _compute_q_values(self, state: State) -> Array:
        q_values: Array = self._acting(**self._convert_state(state)).cpu().numpy()
        return q_values

    @torch.inference_mode()
    def _step(self, state: State, memory: Array) -> list[Array]:
        outputs = self._acting(**self._convert_state(state), memory=self._to_tensor(memory))
        return [output.cpu().numpy() for output in outputs]

    def prepare(self, prepared: PreparedBatch, *, targets: bool = True) -> Iterator[None]:
        """Precompute the inputs that need no online weights, yielding before each one.

        Args:
            prepared: Receives the results. Any thread may fill it, one thread at a time.
            targets: Whether to also run the target network.
        """
        ready = prepared.ready
        if not prepared.batch.demonstrated.any():
            ready["demonstrated"] = None
        for name in self._input_names:
            if name not in ready:
                yield
                if name in WINDOW_INPUTS:
                    state = State.of(prepared.batch, is_next=name == "next_windows")
                    ready[name] = self._convert_state(state)
                else:
                    ready[name] = self._to_tensor(getattr(prepared.batch, name))
        if targets and "next_windows" in ready and "next_q" not in ready:
            yield
            ready["next_q"] = self._target(**ready["next_windows"])

    def update(self, prepared: PreparedBatch, learning_rate: float) -> Array:
        """Take one Adam step, and return each sample's TD error, or else its loss."""
        for _ in self.prepare(prepared):
            pass
        self.set_learning_rate(learning_rate)
        return self.step(prepared.ready).cpu().numpy()

    def step(self, tensors: dict[str, Any]) -> torch.Tensor:
        """Like `update`, for `LOSS_INPUTS` that are on the device, with states as arguments."""
        # Adam's averages decay into denormals, which are slow. The flag belongs to this thread.
        torch.set_flush_denormal(True)
        loss, errors = self._compute_loss(tensors)
        self.network.reset_gradients()
        torch.autograd.backward(loss)
        self._optimizer.step()
        if self.after_step:
            self.after_step()
        torch.set_flush_denormal(False)
        return errors

    def _compute_loss(self, ready: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        windows, *others = tensors = [ready[name] for name in self._input_names]
        if self._settings.imitates:
            return cloning_loss(self.network(**windows) + self._log_prior, *others)
        if self._settings.method == "distill":
            values, importance = others
            return distillation_loss(self.network(**windows), values, importance, self._action_mask)
        return td_loss(
            self._settings,
            lambda arguments: self.network(**arguments, as_logits=True),
            lambda arguments: ready["next_q"] if "next_q" in ready else self._target(**arguments),
            tensors,
            self._action_mask,
        )

    @torch.inference_mode()
    def assess_cloning(self, batch: Batch) -> tuple[float, float]:
        """Return the cloning loss and the accuracy of the published weights on `batch`."""
        logits = self._acting(**self._convert_state(State.of(batch))) + self._log_prior
        actions = self._to_tensor(batch.actions)
        loss, _ = cloning_loss(logits, actions, importance := self._to_tensor(batch.importance))
        return loss.item(), ((logits.argmax(dim=1) == actions) * importance).mean().item()

    def sync_target(self) -> None:
        """Copy the online weights to the target network."""
        self._copy_online_to(self._target)

    def publish(self) -> None:
        """Copy the online weights to the acting network."""
        self._copy_online_to(self._acting)

    @torch.no_grad()
    def _copy_online_to(self, network: QNetwork) -> None:
        for copied, source in zip(network.parameters(), self.network.parameters(), strict=True):
            copied.copy_(source)

    def get_state(self) -> NamedArrays:
        """Return copies of `weights/...`, `target/...` and Adam's state."""
        tensors = self.network.state_dict(prefix="weights/")
        tensors |= self._target.state_dict(prefix="target/")
        for name, parameter in self.network.named_parameters():
            for kind, tensor in self._optimizer.state.get(parameter, {}).items():
                tensors[f"{kind}/{name}"] = tensor
        return {name: np.array(tensor.cpu().numpy()) for name, tensor in tensors.items()}

    def set_state(self, state: NamedArrays) -> None:
        """Restore a result of `state`, and publish its weights."""
        tensors = {name: torch.from_numpy(array) for name, array in state.items()}
        for network in (self.network, self._acting):
            network.load_state_dict(select_by_prefix("weights", tensors))
        self._target.load_state_dict(select_by_prefix("target", tensors))
        moments = {
            index: {kind: tensors[f"{kind}/{name}"] for kind in ("step", *MOMENTS)}
            for index, (name, _) in enumerate(self.network.named_parameters())
            if f"step/{name}" in tensors
        }
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
