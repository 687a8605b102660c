"""What every loop does off the control path: it reports, and follows `edgeq deploy`."""

import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from edgeq.envs.base import Step, Task
from edgeq.inference.loading import load_incumbent
from edgeq.inference.session import QFunction
from edgeq.online.budget import require_cap
from edgeq.online.compatibility import require_deployable
from edgeq.online.memory_monitor import MemoryMonitor
from edgeq.online.options import LoopOptions
from edgeq.online.scheduler import Origin
from edgeq.online.selector import Candidate
from edgeq.online.status_writer import StatusWriter
from edgeq.online.trial import TrialResult
from edgeq.storage.bundle import read_manifest
from edgeq.storage.deployments import DeploymentRecord, MemoryChange
from edgeq.storage.loop_directory import BASE_ID_KEY, LoopDirectory
from edgeq.utils import memory
from edgeq.utils.arrays import Array
from edgeq.utils.errors import format_single_line

POLL_PERIOD_SECONDS = 1.0
# At the lowest priority, busy processes would starve this thread while it holds the GIL, and so
# stall the control thread.
_NICENESS = 10

log = logging.getLogger(__name__)


class LearningJob(NamedTuple):
    """The part of a `Job` that only a learning loop has."""

    steps: list[tuple[Array, Step]]  # each with the action that led to it
    update_count: int
    learning_rate: float
    is_past_learning_start: bool  # until then, only demonstrations allow updates
    incumbent: Candidate
    needs_candidate: bool
    is_adapting: bool  # a candidate then has the newest weights, and not their average
    should_reset: bool  # to the incumbent's weights
    counters: dict[str, Any] | None  # a snapshot of them requests a checkpoint


class Job(NamedTuple):
    """One message to the thread, which owns its lists and dicts from then on."""

    report: dict[str, Any] | None  # the control thread's part of a status to write
    deployment_result: TrialResult | None
    is_last: bool  # a failed save raises, since no retry follows
    learning: LearningJob | None = None


class Proposal(NamedTuple):
    """A reply with the learner's next candidate."""

    candidate: Candidate
    has_passed: bool  # the screening on replay


class DeploymentChange(NamedTuple):
    """A reply with the deployed model to test, or None if there no longer is one."""

    deployed: Candidate | None


class ModelChange(NamedTuple):
    """A reply with the policies that follow a new base bundle."""

    base_policy: Candidate
    incumbent: Candidate | None  # learned weights, which only a rollback brings back
    precision: str
    expected_score: float | None = None


Reply = Proposal | DeploymentChange | ModelChange | None


def _lower_priority() -> None:
    os.nice(_NICENESS)  # on Linux, only this thread's


class LoopThread:
    """Owns the writes to a loop's directory after start-up, and runs jobs on its thread.

    Only that thread touches this state during a job, so no lock is needed. The control thread may
    read `is_idle` at any time, and use the rest only after `wait`.

    Args:
        monitor: Samples the memory of the process tree.
        directory: The loop's directory, already locked.
        task: The loop's environment and conditions.
        options: With `hz`, the thread has a lower priority than its creator.
        min_cap: The smallest memory cap for the current model, in bytes.

    Attributes:
        next_poll_time: When to look for a deployment, on the clock of `time.monotonic`.
        status_writer: Writes the reports, with the problems that it has been given.
    """

    LEARNS = False

    def __init__(
        self,
        monitor: MemoryMonitor,
        directory: LoopDirectory,
        task: Task,
        options: LoopOptions,
        min_cap: int,
    ) -> None:
        self._monitor, self._directory = monitor, directory
        self._task, self._options = task, options
        self._cap, self._min_cap = options.memory_bytes, min_cap
        self._base_id = directory.deployments.read_base_id()
        self._pending: DeploymentRecord | None = None  # the one that the control thread holds
        self.next_poll_time, self.status_writer = 0.0, StatusWriter(directory)
        self._warned_topics: set[str] = set()
        # Not a bound method: that reference cycle would keep a closed loop's memory allocated.
        initializer = None if options.hz is None else _lower_priority
        self._executor = ThreadPoolExecutor(1, "edgeq-loop", initializer)
        self._future: Future[Reply] | None = None

    @property
    def is_idle(self) -> bool:
        """Whether `wait` would return at once."""
        return self._future is None or self._future.done()

    def wait(self) -> Reply:
        """Block until the latest job has ended, and return its reply."""
        return None if self._future is None else self._future.result()

    def submit(self, job: Job) -> None:
        """Start `job`, and return at once."""
        self._future = self._executor.submit(self._run_job, job)

    def join(self) -> None:
        """End the thread, after any job in progress."""
        self._executor.shutdown()

    def complete_report(self, report: dict[str, Any]) -> None:
        """Add the memory in use, and the id of the base bundle, to `report`."""
        self._monitor.take_sample()
        report[BASE_ID_KEY] = self._base_id
        report["memory"] = {
            "cap_bytes": self._cap,
            "min_cap_bytes": self._min_cap,
            "rss_bytes": memory.get_tree_rss_bytes(),
            "peak_rss_bytes": max(memory.get_peak_rss_bytes(), self._monitor.peak_bytes),
        }

    # The methods below run on the thread. Only a failure in `_load_model` stops the acting.

    def _run_job(self, job: Job) -> Reply:
        try:
            self._write_files(job)
        except Exception as error:  # usually a full disk
            if job.is_last:
                raise
            self._warn_once("save", f"Cannot save ({error}); still acting, and will try again")
        base_id, reply = self._base_id, None
        try:
            if job.deployment_result is not None:
                reply = DeploymentChange(None)
                self._conclude_deployment(job.deployment_result)
            elif time.monotonic() >= self.next_poll_time and not job.is_last:
                self.next_poll_time = time.monotonic() + POLL_PERIOD_SECONDS
                reply = self._poll_deployments()
                self._warned_topics.discard("deploy")
        except Exception as error:
            self._warn_once("deploy", f"Cannot follow a deployment ({format_single_line(error)})")
        return reply if self._base_id == base_id else self._load_model()

    def _write_files(self, job: Job) -> None:
        if job.report is not None:
            self.complete_report(job.report)
            self.status_writer.write(job.report)

    def _poll_deployments(self) -> DeploymentChange | None:
        deployments = self._directory.deployments
        records = deployments.read_records()
        if undone := deployments.find_rollback(self._base_id):
            deployments.apply_rollback()
            self._base_id = deployments.read_base_id()
            self._release_pending()
            self._change_min_cap(undone.learning_change.negate())
            log.info(f"Rolled back {undone.name}")
            return None
        pending = next((r for r in records[-1:] if deployments.is_pending(r)), None)
        if pending == self._pending:
            return None
        if self._pending is not None:  # the next poll loads its successor, once it has been freed
            self._release_pending()
            return DeploymentChange(None)
        assert pending is not None
        try:
            return DeploymentChange(self._load_pending(pending))
        except Exception as error:
            self._reject(pending, format_single_line(error))
            return None

    def _load_pending(self, record: DeploymentRecord) -> Candidate:
        deployments = self._directory.deployments
        # The loop may have restarted with other options since `deploy` checked this.
        manifest = read_manifest(deployments.get_bundle_path(record))
        settings = require_deployable(
            manifest, record.name, self._directory, self._task, self.LEARNS
        )
        change = record.get_memory_change(learns=self.LEARNS)
        if self._cap is not None:
            require_cap(self._cap, self._min_cap + sum(change), "the memory cap")
        self._pending = record
        self._reserve_memory(change.clip_negative())
        q_function = QFunction(deployments.read_policy_graph(record))
        log.info(f"Testing the deployed {record.name} against the incumbent")
        return Candidate(q_function, settings.window, Origin.DEPLOYMENT, {})

    def _conclude_deployment(self, result: TrialResult) -> None:
        record = self._pending
        assert record is not None
        if not result.is_promotion:
            self._reject(record, "it did worse than the incumbent")
            return
        try:
            checkpoint = self._directory.read_checkpoint()
            self._directory.deployments.commit(record, checkpoint and checkpoint.arrays_path)
        except Exception as error:
            self._reject(record, f"it cannot be stored: {format_single_line(error)}")
            return
        self._base_id = record.id
        self._release_pending()
        self._change_min_cap(record.learning_change)
        log.info(f"The deployed {record.name} passed its trial, and is the base policy now")

    def _reject(self, record: DeploymentRecord, cause: str) -> None:
        self._release_pending()
        if self._directory.deployments.is_pending(record):  # and not withdrawn meanwhile
            log.warning(f"The deployed {record.name} was rejected, since {cause}")
            self._directory.deployments.get_bundle_path(record).unlink(missing_ok=True)

    def _release_pending(self) -> None:
        if self._pending is not None:
            self._reserve_memory(self._pending.learning_change.clip_negative().negate())
        self._pending = None

    def _reserve_memory(self, change: MemoryChange) -> None:
        """Without replay there is nothing to take memory from."""

    def _change_min_cap(self, change: MemoryChange) -> None:
        """Without a learner, a deployment needs its memory only until it is concluded."""

    def _load_model(self) -> ModelChange:
        bundle = load_incumbent(self._directory)
        return ModelChange(Candidate.from_model(bundle), None, bundle.precisions[0])

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            log.warning(message)
