"""All that a learning loop adds off the control path: store, learn, quantize and save."""

import logging
import time
from typing import Any

import numpy as np

from edgeq.envs.base import Step, Task
from edgeq.online.budget import MemoryBudget
from edgeq.online.device_trainer import AVERAGE_RATE, DeviceTrainer
from edgeq.online.loop_thread import Job, LearningJob, LoopThread, ModelChange, Proposal, Reply
from edgeq.online.memory_monitor import MemoryMonitor
from edgeq.online.options import LoopOptions
from edgeq.online.scoring import estimate_score
from edgeq.online.selector import Candidate
from edgeq.storage.checkpoints import Checkpoint
from edgeq.storage.deployments import MemoryChange
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.utils import memory
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import convert_json
from edgeq.utils.errors import format_single_line

MAX_CONSECUTIVE_FAILURES = 3  # then learning stops
_RESIZE_PERIOD_STEPS = 64
_SAVE_RETRY_SECONDS = 60

log = logging.getLogger(__name__)


def mark_first(step: Step) -> Step:
    """Return `step` as an episode's first, so that replay does not join it across a gap."""
    return step._replace(first=np.ones(1, bool))


class LearnerThread(LoopThread):
    """Also owns the trainer and the budget. `is_replay_minimal` may be read at any time.

    Args:
        trainer: Warmed up. The caller keeps no reference to it.
        budget: Sizes the trainer's replay. The caller keeps no reference to it.
        monitor: As for `LoopThread`.
        directory: Likewise.
        task: Recorded in `directory` with each checkpoint.
        options: Likewise.

    Attributes:
        saved_at: The Unix time of the newest checkpoint, or None.
        next_save_time: When a checkpoint is due, on the clock of `time.monotonic`.
    """

    LEARNS = True

    def __init__(
        self,
        trainer: DeviceTrainer,
        budget: MemoryBudget,
        monitor: MemoryMonitor,
        directory: LoopDirectory,
        task: Task,
        options: LoopOptions,
    ) -> None:
        super().__init__(monitor, directory, task, options, budget.min_cap)
        self._trainer, self._budget, self._cap = trainer, budget, budget.cap
        self._checkpoints = directory.open_checkpoints()
        self.saved_at: float | None = None
        self.next_save_time = time.monotonic() + options.checkpoint_seconds
        self._failure_count, self._steps_since_resize, self._has_gap = 0, 0, False
        self._has_save_failed = False

    def restore(self, checkpoint: Checkpoint) -> Candidate | None:
        """Load `checkpoint`, and return its incumbent, or None if that is the base policy."""
        incumbent = self._trainer.restore(checkpoint)
        self.saved_at = convert_json(checkpoint.notes["report"]["reported_at"], float)
        self._checkpoints.restore(checkpoint, self._trainer.replay)
        return incumbent

    @property
    def is_replay_minimal(self) -> bool:
        """Whether replay has no memory left to free."""
        return self._budget.is_exhausted

    def complete_report(self, report: dict[str, Any]) -> None:
        """Add the memory in use, and the learner's state, to `report`."""
        super().complete_report(report)
        replay, demos = self._trainer.replay, self._trainer.demos
        demo_count = len(demos.replay) if demos else 0
        report["learning"] = {
            "stopped": self._failure_count >= MAX_CONSECUTIVE_FAILURES,
            **report["learning"],
            "save_failed": self._has_save_failed,
            "transitions": len(replay) + demo_count,
            "demonstrated": demo_count,
            "replay_bytes": replay.nbytes + (demos.replay.nbytes if demos else 0),
            **{key: report["memory"][key] for key in ("cap_bytes", "rss_bytes", "peak_rss_bytes")},
        }

    # The methods below run on the thread.

    def _run_job(self, job: Job) -> Reply:
        assert job.learning is not None
        learning = job.learning
        can_update = learning.is_past_learning_start or self._trainer.demos is not None
        self._store_steps(learning.steps)
        if self._steps_since_resize >= _RESIZE_PERIOD_STEPS:
            self._resize_replay()
        if reply := super()._run_job(job):
            return reply
        if self._failure_count >= MAX_CONSECUTIVE_FAILURES or not self._trainer.can_sample:
            return None
        try:
            return self._train(learning, learning.update_count if can_update else 0)
        except Exception as error:
            self._failure_count += 1
            can_retry = self._failure_count < MAX_CONSECUTIVE_FAILURES
            outcome = "restarting it" if can_retry else "learning has stopped"
            log.warning(f"The learner failed ({format_single_line(error)}); {outcome}")
            self._trainer.reset_to(learning.incumbent)  # so that no invalid weights are saved
            return None

    def _store_steps(self, steps: list[tuple[Array, Step]]) -> None:
        for actions, step in steps:
            try:
                self._trainer.store(actions, mark_first(step) if self._has_gap else step)
                self._has_gap = False
            except Exception as error:
                self._has_gap, cause = True, format_single_line(error)
                self._warn_once("store", f"Replay rejected a step ({cause}); skipping it")
        self._steps_since_resize += len(steps)
        steps.clear()  # free the frames before the update's peak

    def _resize_replay(self) -> None:
        self._steps_since_resize, demos = 0, self._trainer.demos
        try:
            self._budget.hold(demos.replay if demos else None, self._monitor.pop_recent_peaks())
        except Exception as error:
            cause = format_single_line(error)
            self._warn_once("budget", f"Cannot fit replay to the memory cap ({cause})")
        if self._monitor.is_over_cap:
            self._warn_once("overrun", f"Shrinking replay: {self._monitor.describe_overrun()}")

    def _write_files(self, job: Job) -> None:
        assert job.learning is not None
        counters, incumbent = job.learning.counters, job.learning.incumbent
        if job.report is not None and counters is not None:
            start_time, period = time.monotonic(), self._options.checkpoint_seconds
            self.next_save_time = start_time + min(_SAVE_RETRY_SECONDS, period)
            self._has_save_failed = False  # in the checkpoint's own report
            self.complete_report(job.report)
            notes = {"counters": counters, "report": job.report}
            arrays = {} if incumbent.is_base else incumbent.arrays
            try:
                self._trainer.save(self._checkpoints, notes, arrays)
            except Exception:
                self._has_save_failed = True
                raise
            self.saved_at = job.report["reported_at"]
            self._directory.describe(self._task, self._options.to_stored_dict(), saved=True)
            self._directory.touch()
            self.next_save_time = start_time + period
            self._warned_topics.discard("save")
        super()._write_files(job)

    def _train(self, job: LearningJob, update_count: int) -> Proposal | None:
        trainer, proposal = self._trainer, None
        if job.should_reset:
            trainer.reset_to(job.incumbent)
        for _ in range(update_count):
            trainer.train_batch(job.learning_rate)
        if job.needs_candidate and len(trainer.replay):
            trainer.update_average(1 if job.is_adapting else AVERAGE_RATE)
            candidate = trainer.create_candidate(trainer.replay)
            proposal = Proposal(candidate, trainer.screen(candidate, job.incumbent))
            memory.trim_heap()  # building an inference session fragments the heap
        if update_count:
            self._failure_count = 0
        return proposal

    def _reserve_memory(self, change: MemoryChange) -> None:
        self._budget.reserve(change)
        self._resize_replay()

    def _change_min_cap(self, change: MemoryChange) -> None:
        self._reserve_memory(change)
        self._min_cap = self._budget.min_cap

    def _load_model(self) -> ModelChange:
        trainer, action_mask = self._trainer, self._trainer.learner.action_mask
        trainer.free_learner()  # two learners would not fit
        bundle, checkpoint = self._directory.load_base(), self._directory.read_checkpoint()
        reward_scale = checkpoint and checkpoint.read_counters().reward_scale
        trainer.load_model(bundle, self._options.settings(bundle.settings), reward_scale)
        trainer.learner.action_mask, self._failure_count = action_mask, 0
        base_policy, precision = Candidate.from_model(bundle), bundle.precisions[0]
        expected_score = estimate_score(bundle)
        del bundle
        base_policy.arrays.update(trainer.copy_weights())
        incumbent = checkpoint and trainer.restore(checkpoint)
        memory.trim_heap()
        return ModelChange(base_policy, incumbent, precision, expected_score)
