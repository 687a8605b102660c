"""The device's replay and weights, with the candidates and checkpoints that are made from them."""

import io
import itertools
from typing import Any

import numpy as np

from edgeq.config.settings import Settings
from edgeq.inference.calibration import calibrate
from edgeq.inference.quantizer import GraphBuilder
from edgeq.inference.session import QFunction
from edgeq.online.learner import OnnxLearner
from edgeq.online.scheduler import Origin
from edgeq.online.screening import screen_candidate
from edgeq.online.selector import Candidate
from edgeq.replay import Batch, ReplayBuffer
from edgeq.replay.factory import create_replay
from edgeq.rl.acting import QValues, State
from edgeq.rl.trainer import MOMENTS, Counters, Trainer
from edgeq.storage.bundle import Bundle
from edgeq.storage.checkpoints import Checkpoint, Checkpoints
from edgeq.storage.recording import read_steps
from edgeq.utils import memory
from edgeq.utils.arrays import Array, NamedArrays, select_by_prefix

_AVERAGE_PERIOD_UPDATES, AVERAGE_RATE = 100, 0.2
_CHUNK_SIZE = 2**15  # weights at a time, so that a large layer is never copied
_WARM_UP_STEPS = 24
_NEWEST_FRACTION = 1 / 8  # of a batch, so that a mistake is learned from before it is repeated


class DeviceTrainer(Trainer[Batch]):
    """A trainer on onnxruntime that quantizes and saves its weights. It is not thread-safe.

    Args:
        bundle: Supplies the graphs and the initial weights. No reference to it is kept.
        settings: The result of `LoopOptions.settings`.
        counters: Its `updates`, `td_error`, `beat_demos` and `reward_scale` are written here.
        dense_only: Whether the convolutions are frozen.
    """

    def __init__(
        self, bundle: Bundle, settings: Settings, counters: Counters, *, dense_only: bool = False
    ) -> None:
        self._dense_only, spec = dense_only, bundle.task.observation_spec
        self._load_learner(bundle, settings)
        super().__init__(settings, spec, create_replay(settings, spec), self.learner, counters)
        self.replay.newest_fraction = _NEWEST_FRACTION

    def _load_learner(self, bundle: Bundle, settings: Settings) -> None:
        self.learner = self._learner = OnnxLearner.of(bundle, settings, dense_only=self._dense_only)
        # Candidates are a moving average of the weights, whose scores vary less than theirs.
        self.average_weights = self.copy_weights()
        self._builder, self._activations = GraphBuilder.of(bundle), bundle.graphs.get("activations")

    def free_learner(self) -> None:
        """Free all but replay and the demonstrations. Only `load_model` may follow."""
        del self.learner, self._learner, self.average_weights, self._builder, self._activations
        memory.trim_heap()

    def load_model(self, bundle: Bundle, settings: Settings, reward_scale: float | None) -> None:
        """Learn from `bundle` on the same replay, in `reward_scale` or else the bundle's own."""
        self._load_learner(bundle, settings)
        self._settings = settings
        self._counters.reward_scale, self._counters.td_error = (
            reward_scale or bundle.reward_scale,
            0.0,
        )
        for replay in [self.replay] + ([self.demos.replay] if self.demos else []):
            replay.reconfigure(
                window=settings.window,
                n_step=settings.n_step,
                discount=settings.discount,
                priority_correction=settings.priority_correction,
            )

    def copy_weights(self) -> NamedArrays:
        """Return the weights as `weights/NAME`, in float16, which is still far finer than int8."""
        return {
            # A sensor's mean and scale are in its own units, which float16 may not hold.
            f"weights/{name}": array.astype(np.float32 if ".sensor_" in name else np.float16)
            for name, array in self.learner.weights.items()
        }

    def train_batch(self, learning_rate: float) -> None:
        """Sample a batch and update. Raises `FloatingPointError` if a TD error is not finite."""
        batch = self.sample()
        td_errors = self.update(batch, learning_rate)
        if not np.isfinite(td_errors).all():
            raise FloatingPointError("its TD errors are not finite")
        self.prioritize(batch, td_errors)
        if self._counters.updates % _AVERAGE_PERIOD_UPDATES == 0:
            self.update_average()

    def update_average(self, rate: float = AVERAGE_RATE) -> None:
        """Move `average_weights` towards the weights by the fraction `rate`. 1 replaces them."""
        for name, weight in self.learner.weights.items():
            average, new = self.average_weights[f"weights/{name}"].reshape(-1), weight.reshape(-1)
            for start in range(0, len(new), _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                old = average[chunk].astype(np.float32) if rate < 1 else new[chunk]
                average[chunk] = old + rate * (new[chunk] - old)

    def reset_to(self, incumbent: Candidate) -> None:
        """Restart from the weights of `incumbent`, with a new optimizer state."""
        self.learner.set_state(incumbent.arrays)
        self.learner.sync_target()
        self.update_average(1)
        self._counters.td_error = 0.0

    def create_candidate(self, replay: ReplayBuffer) -> Candidate:
        """Return a policy with `average_weights`, calibrated on `replay` if it is int8.

        Raises:
            FloatingPointError: A weight is not finite.
        """
        memory.trim_heap()  # the blocks that updates reuse would add to this peak
        arrays = {name: array.copy() for name, array in self.average_weights.items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise FloatingPointError("its weights are not finite")
        if self._activations is not None:
            weights, spec = select_by_prefix("weights", arrays), self._observation_spec
            calibration = calibrate(
                replay, self._activations, weights, spec, augment=self._settings.augment
            )
            arrays |= {f"calibration/{name}": array for name, array in calibration.items()}
        return self.build_candidate(arrays)

    def build_candidate(self, arrays: NamedArrays) -> Candidate:
        """Return the policy that `arrays`, as in `Candidate.arrays`, define."""
        q_function = QFunction(self._builder.build(arrays))
        return Candidate(q_function, self._settings.window, Origin.LEARNER, arrays)

    def screen(self, candidate: Candidate, incumbent: Candidate) -> bool:
        """Return whether `candidate` passes `screen_candidate` on replay."""
        mask, reward_scale = self.learner.action_mask, self._counters.reward_scale or 1
        return screen_candidate(candidate, incumbent, self.replay, mask, reward_scale)

    def warm_up(self, recording: bytes, base_policy: QValues) -> list[Candidate]:
        """Run once, on a bundle's `recording`, each operation that allocates memory.

        Returns:
            The two policies that a trial holds besides `base_policy`. Keep them alive while
            memory is measured.
        """
        replay = create_replay(self._settings, self._observation_spec)
        steps = read_steps(io.BytesIO(recording), self._observation_spec.frame_shape)
        for actions, step in itertools.islice(steps, _WARM_UP_STEPS):
            replay.add(step.frames, actions)
        del steps  # its decompressor must not count towards the peak
        candidate = self.create_candidate(replay)
        # It shares arrays, since those of a real incumbent replace the base policy's.
        incumbent = self.build_candidate(candidate.arrays)
        batch = replay.sample(self._settings.batch_size, np.random.default_rng(0))
        for q_function in (base_policy, incumbent.q_function, candidate.q_function):
            q_function(State(*(array[:1] for array in State.of(batch))))
        for windows in (batch.windows, batch.next_windows):
            # No tile can be skipped, which takes the most memory.
            self._observation_spec.get_images(windows)[:, -1] ^= 1
        self.learner.update(batch, 0)
        self.learner.reset_optimizer()
        return [incumbent, candidate]

    def save(self, checkpoints: Checkpoints, notes: dict[str, Any], incumbent: NamedArrays) -> None:
        """Write a checkpoint of the learner, replay, the JSON `notes` and `incumbent`."""
        arrays = {f"incumbent/{name}": array for name, array in incumbent.items()}
        for group, views in self._get_stored_views().items():
            arrays |= {f"learner/{group}/{name}": view for name, view in views.items()}
        checkpoints.write(notes, arrays, self.replay)

    def restore(self, checkpoint: Checkpoint) -> Candidate | None:
        """Load the learner from `checkpoint`, and return its incumbent unless that is the base.

        The target network copies the weights.
        """
        for group, views in self._get_stored_views().items():
            for name, array in checkpoint.load_arrays("learner", group).items():
                if name in views:  # a frozen layer has no moments
                    views[name][...] = array
        self.learner.sync_target()
        self.update_average(1)
        arrays = checkpoint.load_arrays("incumbent")
        return self.build_candidate(arrays) if arrays else None

    def _get_stored_views(self) -> dict[str, NamedArrays]:
        """Return writable views of the learner's arrays, by their directory in a checkpoint."""
        state = self.learner.get_state()
        views = {"count": {"step": state["step"]}, "weights": select_by_prefix("weights", state)}
        for group in MOMENTS:
            moments = select_by_prefix(group, state)
            views[group] = {name: _view_as_bfloat16(array) for name, array in moments.items()}
        return views


def _view_as_bfloat16(floats: Array) -> Array:
    """Adam needs no more precision, and the SD card takes half the writes."""
    return floats.view("<u2")[..., 1::2]
