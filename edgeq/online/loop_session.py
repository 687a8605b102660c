"""A loop with a directory, from start-up to its last report, as the control thread sees it."""

import logging
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from edgeq.envs.base import Step, Task
from edgeq.online.deadlines import DeadlineStats
from edgeq.online.loop_thread import DeploymentChange, LoopThread, ModelChange, Proposal
from edgeq.online.memory_monitor import MemoryMonitor
from edgeq.online.options import read_loop_options
from edgeq.online.scheduler import TrialState
from edgeq.online.selector import Candidate, PolicySelector, SwapCounts
from edgeq.online.status_writer import TRIAL_STATE_KEY
from edgeq.rl.trainer import Counters
from edgeq.storage.bundle import Bundle
from edgeq.storage.checkpoints import Checkpoint
from edgeq.storage.loop_directory import BASE_ID_KEY, LoopDirectory
from edgeq.utils import memory
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import convert_json
from edgeq.utils.errors import EdgeqError, format_single_line, require
from edgeq.utils.files import StrPath, create_output_directory, lock_directory
from edgeq.utils.progress import compute_recent_score

REPORT_PERIOD_SECONDS = 10
_SWITCH_INTERVAL_SECONDS = 0.0005  # the longest that the control thread waits for the GIL

ThreadT = TypeVar("ThreadT", bound=LoopThread)

log = logging.getLogger(__name__)


class Startup(NamedTuple):
    """What a session starts from.

    Attributes:
        source: The bundle of a new loop.
        resumed: The directory of a loop to resume, which is locked.
        checkpoint: Its newest checkpoint.
        task: The environment and its conditions, or None for the stored ones.
        demos: A demonstration file.
    """

    source: Path
    resumed: LoopDirectory | None
    checkpoint: Checkpoint | None
    task: Task | None
    demos: StrPath | None


class LoopSession(Generic[ThreadT]):
    """Owns a loop's directory, state and resources. Only the control thread may call it.

    It sends its `LoopThread` one job at a time. The two share only the thread-safe `MemoryMonitor`,
    the policies, and `counters`, each of whose fields has one writer: the control thread for
    `steps` and `scores`, and the other thread for the rest.

    Args:
        source: The bundle to start from, unless `out` holds a loop to resume.
        out: The loop's directory, or None for a new one. Nothing is written before all checks pass.
        task: The environment and its conditions, or None for the stored ones.
        overrides: Fields of `LoopOptions` that replace the stored or default values.
        demos: A demonstration file, or None.

    Raises:
        EdgeqError: The arguments do not match the model or the stored loop, the directory is
            locked or damaged, or there is too little memory.
    """

    LEARNS: bool
    counters: Counters

    def __init__(
        self,
        source: Path,
        out: StrPath | None,
        task: Task | None,
        overrides: dict[str, Any],
        demos: StrPath | None = None,
    ) -> None:
        require(sys.platform == "linux", "a loop's directory and its memory budget need Linux")
        memory.limit_heap_growth()
        with ExitStack() as resources:
            resumed = _open_existing_loop(out, task, resources)
            self.options = replace(read_loop_options(resumed), **overrides)
            stored_options = self.options.to_stored_dict()
            self._given_options = {*stored_options, *overrides}
            checkpoint = resumed.read_checkpoint() if resumed else None
            self._demos_path: Path | None = None
            create_thread = self._prepare(Startup(source, resumed, checkpoint, task, demos))
            self._monitor = MemoryMonitor(self.options.memory_bytes)
            resources.callback(self._monitor.close)

            if directory := resumed:
                with suppress(OSError):  # on a full disk it still acts, and each save retries
                    saved = checkpoint is not None
                    directory.describe(self.task, stored_options, saved=saved, learns=self.LEARNS)
            else:
                name = f"{self.task.short_name}-loop"
                directory = LoopDirectory(
                    create_output_directory(name) if out is None else Path(out)
                )
                resources.enter_context(lock_directory(directory.path))
                directory.begin(source, self._demos_path)
                directory.describe(self.task, stored_options, learns=self.LEARNS)
            self.path, self._thread = directory.path, create_thread(directory)
            activity = "Learning" if self.LEARNS else "Acting"
            log.info(f"{activity} in {self.path} from step {self.counters.steps:,}: {self.task}")
            logging.getLogger("edgeq").addHandler(self._thread.status_writer)
            resources.callback(logging.getLogger("edgeq").removeHandler, self._thread.status_writer)
            if self.options.hz is not None:
                resources.callback(sys.setswitchinterval, sys.getswitchinterval())
                sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
            self._resources = resources.pop_all()

        self.deadlines, self._state = DeadlineStats(self.options.hz), "running"
        self.final_report: dict[str, Any] = {}  # set by `close`
        self._start_time = self._next_report_time = time.monotonic()

    def _prepare(self, startup: Startup) -> Callable[[LoopDirectory], ThreadT]:
        """Call `_adopt_model`, set `counters` and check the memory, without writing a file.

        Returns:
            The function that creates the thread, once the directory exists.
        """
        raise NotImplementedError

    def observe(self, actions: Array, step: Step) -> None:
        """Score `step`, which followed `actions`, of shape (1,), and submit a job if one is due.

        Raises:
            EdgeqError: The memory cap was exceeded, and no replay can shrink.
        """
        raise NotImplementedError

    def _finish(self, *, has_failed: bool) -> bool:
        """Run any last job, and return whether that wrote a report."""
        raise NotImplementedError

    def _adopt_model(self, bundle: Bundle, task: Task | None) -> None:
        bundle.task.require_compatible(task or bundle.task)
        self.task = self.options.safety.constrain(task or bundle.task)
        self.settings, self.precision = self.options.settings(bundle.settings), bundle.precisions[0]
        self.selector = PolicySelector(Candidate.from_model(bundle), self.task.action_spec.mask)

    def _restore_trials(self, report: dict[str, Any], directory: LoopDirectory) -> None:
        """Continue from a stored `report`. Call it inside `translate_corruption_errors`."""
        self.selector.swaps = convert_json(report["swaps"], SwapCounts)
        stored = report.get(TRIAL_STATE_KEY)
        if stored and report[BASE_ID_KEY] == directory.deployments.read_base_id():
            self.selector.scheduler.state = convert_json(stored, TrialState)

    def _apply_reply(self) -> None:
        """Wait for the latest job. A new one must follow, or its reply would apply twice."""
        match self._thread.wait():
            case Proposal(candidate, has_passed):
                self.selector.consider(candidate, has_passed=has_passed)
            case DeploymentChange(deployed):
                self.selector.set_deployed(deployed)
            case ModelChange(base_policy, incumbent, precision, expected_score):
                self.selector.replace_model(base_policy, incumbent)
                self.selector.scheduler.state.expected_score = expected_score
                self.precision = precision

    def _take_report(self, *, is_required: bool) -> dict[str, Any] | None:
        """Return a report if one is due or `is_required`."""
        if not is_required and time.monotonic() < self._next_report_time:
            return None
        self._next_report_time = time.monotonic() + REPORT_PERIOD_SECONDS
        return self._create_report()

    def _create_report(self) -> dict[str, Any]:
        """Return the fields of `Status`, for `LoopThread.complete_report` to add to."""
        return {
            "reported_at": round(time.time(), 1),
            "state": self._state,
            "steps": self.counters.steps,
            "updates": self.counters.updates,
            "recent_score": compute_recent_score(self.counters.scores),
            "on_trial": self.selector.candidate is not None,
            "swaps": asdict(self.selector.swaps),
            "deadlines": self.deadlines.summarize(),
            "learning": {},
            TRIAL_STATE_KEY: msgspec.to_builtins(self.selector.scheduler.state),
        }

    def close(self, failure: BaseException | None) -> None:
        """Save, set `final_report` and free the memory. `status` will show any `failure`.

        Raises:
            EdgeqError: The memory cap was exceeded, unless there is a `failure` already.
            OSError: The last save failed.
        """
        self._state, is_reported = "stopped", False
        try:
            self._record_failure(failure)
            self._thread.wait()
            is_reported = self._finish(has_failed=failure is not None)
            if failure is None:
                self._monitor.take_sample()
                self._monitor.require_within_cap()
        except Exception as error:
            self._record_failure(error)
            is_reported = False
            raise
        finally:
            with self._resources, suppress(OSError):  # which must not replace the failure
                self._thread.join()
                self.final_report = self._create_report()
                self._thread.complete_report(self.final_report)
                if not is_reported:
                    self._thread.status_writer.write(self.final_report)
            # A caller that still holds this session may open another within the same cap.
            self.selector.close()
            del self._thread
            memory.trim_heap()

    def _record_failure(self, failure: BaseException | None) -> None:
        if failure is not None:
            self._state, cause = "failed", format_single_line(failure)
            self._thread.status_writer.add_problem(
                f"It ended with {type(failure).__name__}: {cause}"
            )


def _open_existing_loop(
    out: StrPath | None, task: Task | None, resources: ExitStack
) -> LoopDirectory | None:
    """Return the loop in `out`, locked until `resources` closes, or None if `out` is unused."""
    if out is None:
        return None
    if not (directory := LoopDirectory(Path(out))).exists():
        directory.require_new("loop")
        return None
    resources.enter_context(lock_directory(directory.path))
    if task and (stored_task := directory.read_task()).is_other_environment(task):
        raise EdgeqError(
            f"{directory.path} has been {'learning' if directory.read_learns() else 'acting in'} "
            f"{stored_task.env}, not {task.env}; "
            "leave --env out to resume it, or choose another --out"
        )
    directory.deployments.apply_rollback()
    return directory
