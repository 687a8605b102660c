"""Gradient updates on a second thread, so that they overlap with the environments."""

from concurrent.futures import Future, ThreadPoolExecutor

from edgeq.config.settings import Settings
from edgeq.replay import Batch
from edgeq.rl.trainer import Counters, Trainer
from edgeq.training.learner import PreparedBatch, TorchLearner
from edgeq.utils.arrays import Array
from edgeq.utils.signals import is_stop_requested

_UPDATES_PER_SUBMIT = 4


class UpdateThread:
    """Runs updates in the background. The threads synchronize at fixed points, so a seed is exact.

    Args:
        settings: The run's settings.
        trainer: Samples the batches, and applies each update to `learner`.
        learner: Prepares batches, and publishes the weights that act.
        counters: The run's counters.

    Attributes:
        compute_q_values: The Q-function that acts, for states of `acting_window` frames.
    """

    def __init__(
        self,
        settings: Settings,
        trainer: Trainer[PreparedBatch],
        learner: TorchLearner,
        counters: Counters,
    ) -> None:
        self._settings, self._trainer = settings, trainer
        self._learner, self._counters = learner, counters
        self._executor = ThreadPoolExecutor(1, "edgeq-learner")
        self._pending: list[tuple[Batch, Future[Array]]] = []
        self._first_pending_update = 0
        self.acting_window = settings.window
        self.compute_q_values = learner.create_q_function()

    def submit(self, update_count: int, learning_rate: float) -> None:
        """Sample `update_count` batches, finish the pending updates, and start on the new ones."""
        batches = [PreparedBatch(self._trainer.sample()) for _ in range(update_count)]
        self._prepare_while_waiting(batches)
        self.finish()
        self._learner.set_action_gap(self._counters.action_gap or self._settings.action_gap)
        self._first_pending_update = self._counters.updates
        self._pending = [
            (each.batch, self._executor.submit(self._trainer.update, each, learning_rate))
            for each in batches
        ]

    def run(self, update_count: int, learning_rate: float) -> None:
        """Complete `update_count` updates at `learning_rate`, or fewer if a stop is requested."""
        for start in range(0, update_count, _UPDATES_PER_SUBMIT):
            if not is_stop_requested():
                self.submit(min(_UPDATES_PER_SUBMIT, update_count - start), learning_rate)
        self.finish()

    def _prepare_while_waiting(self, batches: list[PreparedBatch]) -> None:
        """Do the learner's preprocessing on this thread for as long as the learner is behind."""
        if not self._pending:
            return
        period, first_update = self._settings.target_period, self._first_pending_update
        for update_index, batch in enumerate(batches, first_update + len(self._pending)):
            has_same_target = update_index // period == first_update // period
            for _ in self._learner.prepare(batch, targets=has_same_target):
                if self._pending[-1][1].done():
                    return

    def wait(self) -> None:
        """Wait for the pending updates. Unlike `finish`, this changes no result."""
        for _, td_errors in self._pending:
            td_errors.result()

    def finish(self) -> None:
        """Wait for the pending updates, apply their priorities, and act with the new weights."""
        for batch, td_errors in self._pending:
            self._trainer.prioritize(batch, td_errors.result())
        self._pending = []
        self._learner.publish()

    def close(self) -> None:
        """Stop the thread."""
        self._executor.shutdown()
