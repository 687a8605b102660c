"""The state of a run in progress, which is restored from its directory and saved there."""

import logging
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from edgeq.envs.safety import SafetyOptions
from edgeq.models.categorical import MAX_VALUE
from edgeq.models.network import QNetwork
from edgeq.replay import ReplayBuffer
from edgeq.rl.trainer import Counters, Trainer
from edgeq.storage.checkpoints import Checkpoint
from edgeq.storage.model import Model
from edgeq.storage.run_directory import RunDirectory
from edgeq.training.devices import get_accelerator_name
from edgeq.training.graphed_updates import GraphedUpdates
from edgeq.training.learner import TorchLearner
from edgeq.training.tensor_replay import TensorReplay
from edgeq.training.update_thread import UpdateThread
from edgeq.training.weight_rounding import WeightRounding
from edgeq.utils.arrays import NamedArrays, select_by_prefix
from edgeq.utils.deserialize import convert_json, translate_corruption_errors
from edgeq.utils.errors import require
from edgeq.utils.host import describe_machine

CHECKPOINT_SECONDS = 30
_MIN_WORK_TO_SAVE_RATIO = 20  # in time, which bounds the cost of saving

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Round:
    """The result of one round of cloning, DAgger or fitted Q-iteration.

    Attributes:
        merit: The mean score of its episodes, or for cloning the negative validation loss.
            Offline training has none.
        accuracy: For cloning, the fraction of the validation actions that it predicts.
    """

    merit: float | None
    accuracy: float | None = None


class RunState:
    """Owns everything that a checkpoint holds.

    Args:
        directory: Where the run is saved.
        model: Its task, its settings, and the graph that receives its weights.
        replay: An empty buffer.
        learner: A newly initialized learner.
        checkpoint: The state to restore, or None for a new run.
        started: The `time.monotonic()` at which this command began.
        safety: The control rate and the step timeout, which a resumed run keeps.
        teacher: For distillation from a `TensorReplay`, the teacher's network.

    Attributes:
        best: The weights of the best round, which are the policy of a run with rounds.
        expert: The identity of DAgger's expert.
        start: The checksum of the weights that the run began with, if they were a model's.
    """

    def __init__(
        self,
        directory: RunDirectory,
        model: Model,
        replay: ReplayBuffer,
        learner: TorchLearner,
        checkpoint: Checkpoint | None,
        started: float,
        safety: SafetyOptions,
        teacher: QNetwork | None = None,
    ) -> None:
        self.directory, self.model, self.replay, self.learner = directory, model, replay, learner
        self.counters, self.rounds = Counters(reward_scale=model.reward_scale), list[Round]()
        self._timing = {"hz": safety.finite_hz, "step_timeout": safety.step_timeout}
        self.best: NamedArrays = {}
        self.expert: str | None = None
        self.start: str | None = None
        self._rounding: WeightRounding | None = None
        self._calibration: NamedArrays = {}
        self._host = describe_machine() | {"accelerator": get_accelerator_name(learner.device)}
        self._checkpoints, self._start_time = directory.open_checkpoints(), started
        self._next_save_time = time.monotonic() + CHECKPOINT_SECONDS
        if checkpoint is None:
            log.info(f"Training {directory.path} on {learner.device}: {model.task}")
        else:
            with translate_corruption_errors(checkpoint.path):
                self._restore(checkpoint)
        self.trainer = Trainer(
            model.settings, model.task.observation_spec, replay, learner, self.counters
        )
        parts = model.settings, self.trainer, learner, self.counters
        self.updates = (
            GraphedUpdates(*parts, teacher)
            if isinstance(replay, TensorReplay)
            else UpdateThread(*parts)
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        notes, arrays = checkpoint.notes, checkpoint.load_arrays()
        self._checkpoints.restore(checkpoint, self.replay)
        self.learner.set_state(arrays)
        self.counters, self.best = checkpoint.read_counters(), select_by_prefix("best", arrays)
        self.rounds = convert_json(notes.get("rounds", []), list[Round])
        self.expert, self._start_time = notes.get("expert"), self._start_time - notes["seconds"]
        self.start = notes.get("start")
        if self.model.settings.rounds_weights_at(self.counters.steps):
            self._calibration = select_by_prefix("calibration", arrays)
        where = f"round {len(self.rounds)}" if self.rounds else f"step {self.counters.steps:,}"
        log.info(f"Resuming {self.directory.path} at {where}")

    @property
    def is_finished(self) -> bool:
        """Whether the run has completed its steps or its rounds."""
        return self.model.settings.is_finished(self.counters.steps, len(self.rounds))

    @property
    def is_rounding_due(self) -> bool:
        """Whether quantization-aware training should begin now."""
        is_due = not self._rounding and self.model.settings.rounds_weights_at(self.counters.steps)
        return is_due and len(self.replay) > 0 and not self.is_finished

    def start_rounding(self) -> None:
        """Keep the weights on int8's grid from now on."""
        self.updates.finish()
        model, network = self.model, self.learner.network
        self._rounding = rounding = WeightRounding(
            network, model.settings, model.task.action_spec, self.replay, self._calibration
        )
        self._calibration, self.learner.after_step = rounding.calibration, rounding.round_weights

    def refresh_rounding(self) -> None:
        """Bring that grid up to date, if there is one."""
        if self._rounding:
            self.updates.finish()
            self._rounding.refresh_grid()

    def collect_metrics(self) -> dict[str, Any]:
        """Return the metrics of every method. Raises `EdgeqError` if training diverged."""
        counters = self.counters
        self._require_stable()
        if self.model.settings.value_bins:
            self._require_values_in_range()
        return {
            "steps": counters.steps,
            "updates": counters.updates,
            "seconds": time.monotonic() - self._start_time,
            "transitions": len(self.replay),
            "replay_bytes": self.replay.nbytes,
        }

    def _require_stable(self, weights_are_finite: bool = True) -> None:
        require(
            weights_are_finite and not self.trainer.has_diverged(),
            f"training diverged at update {self.counters.updates:,}, so {self.directory.path} "
            "keeps its last checkpoint; train again with a lower learning_rate",
        )

    def _require_values_in_range(self) -> None:
        """Refuse rewards that the histograms would clip: one alone, or their mean for a horizon."""
        rewards = np.abs(self.trainer.get_rewards()) / (self.counters.reward_scale or 1)
        horizon = 1 / max(1 - self.model.settings.discount, 1e-3)
        value = max(rewards.max(), horizon * rewards.mean()) if rewards.size else 0
        require(
            value <= MAX_VALUE,
            f"the rewards imply an action value of {value:,.0f}, and value_bins holds at most "
            f"{MAX_VALUE:,.0f}; train again with --set value_bins=0",
        )

    @property
    def is_save_due(self) -> bool:
        """Whether the checkpoint interval has passed."""
        return time.monotonic() > self._next_save_time

    def save_if_due(self) -> None:
        """Save if the checkpoint interval has passed."""
        if self.is_save_due:
            self.save()

    def save(self) -> None:
        """Write the policy and a checkpoint. Raises `EdgeqError` instead if training diverged."""
        started = time.monotonic()
        self.updates.wait()
        state = self.learner.get_state()
        self._require_stable(all(np.isfinite(array).all() for array in state.values()))
        policy = self.model.graphs["policy"].with_values(
            self.best or select_by_prefix("weights", state)
        )
        scale = self.counters.reward_scale
        self.directory.write(
            replace(self.model, graphs={"policy": policy}, reward_scale=scale),
            self._host,
            self.counters.updates,
        )
        notes = {"counters": asdict(self.counters), "seconds": started - self._start_time}
        notes |= {"timing": self._timing, "start": self.start}
        if self.model.settings.method != "dqn":
            notes |= {"rounds": [*map(asdict, self.rounds)], "expert": self.expert}
        for prefix, arrays in (("best", self.best), ("calibration", self._calibration)):
            state |= {f"{prefix}/{name}": array for name, array in arrays.items()}
        self._checkpoints.write(notes, state, self.replay)
        duration = time.monotonic() - started
        self._next_save_time = time.monotonic() + max(
            CHECKPOINT_SECONDS, _MIN_WORK_TO_SAVE_RATIO * duration
        )

    def close(self) -> None:
        """Stop the update thread."""
        self.updates.close()
