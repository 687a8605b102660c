"""Learning and acting on a GPU, as one CUDA graph each, while the host steps the environments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgeq.config.settings import Settings
from edgeq.models.augmentation import UNIFORM_COUNT, augment_images
from edgeq.models.network import QNetwork
from edgeq.rl.acting import RandomStream, State, create_rng
from edgeq.rl.trainer import TD_ERROR_SMOOTHING, Counters, Trainer
from edgeq.specs import ObservationSpec
from edgeq.training.devices import GraphedFunction
from edgeq.training.learner import PreparedBatch, TorchLearner
from edgeq.training.tensor_replay import TensorReplay
from edgeq.utils.arrays import Array


class GraphedUpdates:
    """`UpdateThread`'s counterpart for a `TensorReplay`. On a CPU the same code runs eagerly.

    Args:
        settings: The run's settings.
        trainer: Holds the `TensorReplay`, and keeps the counters and the target network current.
        learner: Takes each optimizer step.
        counters: The run's counters.
        teacher: For distillation, the network whose values replace the returns.
    """

    acting_window = 1  # `compute_q_values` reads its states from replay

    def __init__(
        self,
        settings: Settings,
        trainer: Trainer[PreparedBatch],
        learner: TorchLearner,
        counters: Counters,
        teacher: QNetwork | None = None,
    ) -> None:
        assert isinstance(trainer.replay, TensorReplay)
        self._settings, self._trainer, self._replay = settings, trainer, trainer.replay
        self._learner, self._counters, device = learner, counters, learner.device
        self._teacher = teacher and teacher.to(device).eval().requires_grad_(False)
        self._spec: ObservationSpec = learner.network.observation_spec
        seed = create_rng(settings.seed, RandomStream.SAMPLING, counters.steps).integers(2**63)
        self._generator = torch.Generator(device).manual_seed(int(seed))
        size = settings.batch_size
        self._uniform = torch.zeros(1 + UNIFORM_COUNT, size, dtype=torch.float64, device=device)
        noise_shape = (size * settings.augment, settings.window, *self._spec.image_shape)
        self._noise = torch.zeros(noise_shape, device=device)
        self._td_error = torch.tensor(counters.td_error, device=device)
        self._q_values = torch.zeros(())
        self._act = GraphedFunction(self._evaluate_newest_states, device)
        self._update = GraphedFunction(self._update_once, device)
        self._captured_constants: object = None
        self._pending_count = 0

    def submit(self, update_count: int, learning_rate: float) -> None:
        """Schedule `update_count` updates. They start after the next action, which has priority."""
        if self._replay.has_reward and not self._teacher:
            self._trainer.fit_reward_scale()
        constants = self._counters.reward_scale, self._counters.action_gap, self._learner.after_step
        if constants != self._captured_constants:
            self._captured_constants = constants
            self._update = GraphedFunction(self._update_once, self._learner.device)
        self._learner.set_action_gap(self._counters.action_gap or self._settings.action_gap)
        self._learner.set_learning_rate(learning_rate)
        self._pending_count += update_count

    def run(self, update_count: int, learning_rate: float) -> None:
        """Complete `update_count` updates at `learning_rate`."""
        self.submit(update_count, learning_rate)
        self.finish()

    def compute_q_values(self, _: State) -> Array:
        """Return the action values of the newest states, and start the pending updates."""
        self._act()
        q_values = self._q_values.cpu().numpy()
        self._start_pending()
        return q_values

    def _start_pending(self) -> None:
        for _ in range(self._pending_count):
            self._uniform.uniform_(generator=self._generator)
            self._noise.normal_(generator=self._generator)
            self._update()
            self._trainer.count_update()
        self._pending_count = 0

    @torch.no_grad()
    def _evaluate_newest_states(self) -> None:
        network = self._learner.network
        self._q_values = network(**_get_inputs(network, *self._replay.read_newest_states()))

    def _update_once(self) -> None:
        network, batch = self._learner.network, self._replay.sample_tensors(self._uniform[0])
        tensors: dict[str, Any] = batch._asdict() | {"demonstrated": None}
        state = tensors["windows"], tensors["previous_actions"]
        if self._teacher:
            tensors["returns"] = self._teacher(**_get_inputs(self._teacher, *state))
        else:
            tensors["returns"] /= self._counters.reward_scale or 1
            next_state = tensors["next_windows"], tensors["next_previous_actions"]
            tensors["next_windows"] = _get_inputs(network, *next_state)
        tensors["windows"] = _get_inputs(network, *state, self._augment)
        errors = self._learner.step(tensors)
        self._td_error.lerp_(errors.abs().mean(), TD_ERROR_SMOOTHING)
        if self._settings.prioritized:
            self._replay.prioritize_tensors(tensors["ids"], errors)

    def _augment(self, images: Tensor) -> Tensor:
        if not self._settings.augment:
            return images
        uniform = self._uniform[1:].float().clamp(max=1 - 2**-20)  # rounding may have reached 1
        return augment_images(images, self._spec, uniform, self._noise)

    def wait(self) -> None:
        """Wait for the updates that have started."""
        self._counters.td_error = self._td_error.item()

    def finish(self) -> None:
        """Complete the pending updates, and publish the weights."""
        self._start_pending()
        self.wait()
        self._learner.publish()

    def close(self) -> None:
        """Do nothing: there is no thread to stop."""


def _get_inputs(
    network: QNetwork,
    windows: Tensor,
    previous_actions: Tensor,
    transform: Callable[[Tensor], Tensor] = lambda images: images,
) -> dict[str, Tensor]:
    """Like `State.get_inputs`, for as many of the newest frames as `network` takes."""
    spec, windows = network.observation_spec, windows[:, -network.frame_count :]
    images, sensor_rows = windows.tensor_split([spec.image_shape[0]], dim=2)
    inputs = {"windows": transform(images).contiguous(memory_format=torch.channels_last)}
    if spec.sensor_count:
        sensor_bytes = sensor_rows.flatten(2)[..., : 4 * spec.sensor_count]
        inputs["sensors"] = sensor_bytes.clone().view(torch.float32)
    if network.action_history:
        inputs["previous_actions"] = previous_actions[:, -network.frame_count :]
    return inputs
