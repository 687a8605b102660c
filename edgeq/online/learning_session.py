"""A loop that learns: its start-up within the memory cap, its step queue and its saves."""

import io
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from edgeq.envs.base import Step
from edgeq.inference.loading import load_bundle
from edgeq.online.budget import MemoryBudget, require_memory_for_warm_up
from edgeq.online.device_trainer import DeviceTrainer
from edgeq.online.learner_thread import LearnerThread, mark_first
from edgeq.online.loop_session import LoopSession, Startup
from edgeq.online.loop_thread import Job, LearningJob
from edgeq.online.scoring import BLOCK_STEPS, estimate_score
from edgeq.rl.demonstrations import DemoBuffer
from edgeq.rl.trainer import Counters
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.recording import measure_recording_footprint
from edgeq.utils import memory
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import translate_corruption_errors
from edgeq.utils.errors import require
from edgeq.utils.files import StrPath
from edgeq.utils.units import format_size

if TYPE_CHECKING:
    from edgeq.storage.demo_file import DemoFile

MAX_QUEUED_STEPS = 128  # while the learner thread is busy; later steps are dropped
MAX_LOSING_STREAK = 4  # candidates, after which the learner is reset to the incumbent's weights
_MAX_UPDATES_PER_JOB = 4

log = logging.getLogger(__name__)


class LearningSession(LoopSession[LearnerThread]):
    """Queues steps, and sends them as one job when its `LearnerThread` is idle."""

    LEARNS = True

    def _prepare(self, startup: Startup) -> Callable[[LoopDirectory], LearnerThread]:
        memory.release_library_pages()
        peak_before = memory.get_peak_rss_bytes()
        trainer, recording = self._load_model(startup)
        demo_file = self._find_demos(startup.demos, startup.resumed)
        budget = self._create_budget(trainer, recording, peak_before, demo_file)
        self._demos_path = demo_file.path if demo_file else None
        self._queue: list[tuple[Array, Step]] = []
        self._has_gap, self._dropped_step_count = False, 0
        self._initial_step_count = self.counters.steps

        def create_thread(directory: LoopDirectory) -> LearnerThread:
            thread = LearnerThread(
                trainer, budget, self._monitor, directory, self.task, self.options
            )
            if checkpoint := startup.checkpoint:
                with translate_corruption_errors(checkpoint.path):
                    self._restore_trials(checkpoint.notes["report"], directory)
                    self.selector.set_incumbent(thread.restore(checkpoint))
            return thread

        return create_thread

    def _load_model(self, startup: Startup) -> tuple[DeviceTrainer, bytes]:
        """Return a trainer and the bundle's recording. The bundle is freed before the warm-up."""
        resumed, checkpoint = startup.resumed, startup.checkpoint
        bundle = resumed.load_base() if resumed else load_bundle(startup.source)
        require_memory_for_warm_up(bundle)
        self._adopt_model(bundle, startup.task)
        self.selector.scheduler.state.expected_score = estimate_score(bundle)
        self.counters = checkpoint.read_counters() if checkpoint else Counters()
        self.counters.reward_scale = self.counters.reward_scale or bundle.reward_scale
        trainer = DeviceTrainer(
            bundle, self.settings, self.counters, dense_only=self.options.dense_only
        )
        trainer.learner.action_mask = self.selector.action_mask
        self.selector.incumbent.arrays.update(trainer.copy_weights())
        return trainer, bundle.play

    def _find_demos(self, path: StrPath | None, resumed: LoopDirectory | None) -> "DemoFile | None":
        if path is None and not (resumed and resumed.demos.exists()):
            return None
        # Imported here, so that a loop without demonstrations has the memory for replay.
        from edgeq.storage.demo_selection import (
            choose_demos,
            require_matching_demos,
            require_matching_rewards,
        )

        if demo_file := choose_demos(path, resumed.demos if resumed else None):
            require_matching_demos(demo_file, self.task)
            require_matching_rewards(demo_file, self.settings)
        return None if self.counters.beat_demos else demo_file

    def _create_budget(
        self, trainer: DeviceTrainer, recording: bytes, peak_before: int, demos: "DemoFile | None"
    ) -> MemoryBudget:
        """Warm up `trainer`, give the remaining memory to replay, and load any demonstrations."""
        footprint = measure_recording_footprint(
            io.BytesIO(recording), "compressed", self.settings.window, self.task.observation_spec
        )
        memory.release_library_pages()  # the warm-up maps those that the loop uses again
        _policies = trainer.warm_up(recording, self.selector.base_policy.q_function)
        cap, buffer_count = self.options.memory_bytes, 2 if demos else 1
        budget = MemoryBudget(cap, trainer.replay, peak_before, buffer_count, self.task)
        free_bytes, requested = budget.replay_bytes, self.options.transitions
        capacity = max(1, footprint.get_max_transitions(free_bytes))
        required_bytes = footprint.get_required_bytes(requested)
        require(
            capacity >= requested or cap is not None or self.options.buffer is None,
            f"a buffer of {requested:,} needs {format_size(required_bytes)} and "
            f"{format_size(free_bytes)} is free; the largest that fits is --buffer {capacity}",
        )
        if cap is not None or capacity < requested:
            count = f"all {requested:,}" if capacity >= requested else f"about {capacity:,}"
            log.info(
                f"{format_size(budget.cap)} leaves {format_size(free_bytes)} for replay, "
                f"which holds {count} transitions like the bundle's own"
            )
        if demos:
            demo_bytes = max(trainer.replay.min_bytes, int(free_bytes * self.settings.demo_share))
            trainer.keep(demo_buffer := DemoBuffer(demos, self.settings, demo_bytes))
            budget.hold(demo_buffer.replay)
            log.info(f"The buffer keeps {len(demo_buffer.replay):,} demonstrated transitions")
        return budget

    def observe(self, actions: Array, step: Step) -> None:
        """Like `LoopSession.observe`, and queue `step`.

        With `hz` this never blocks. Without it, it waits for the previous job when the next is due.
        """
        if self._thread.is_replay_minimal:  # otherwise `close` reports an overrun
            self._monitor.require_within_cap()
        self.selector.observe(step)
        if len(self._queue) < MAX_QUEUED_STEPS:
            self._queue.append((actions, mark_first(step) if self._has_gap else step))
            self._has_gap = False
        else:
            self._has_gap = True
            self._dropped_step_count += 1
        if self.options.hz is None:
            is_update_due = self.counters.steps % self.settings.update_every == 0
            if is_update_due or len(self._queue) == MAX_QUEUED_STEPS:
                self._submit_job(int(is_update_due))
        elif self._thread.is_idle:
            self._submit_job(min(len(self._queue), _MAX_UPDATES_PER_JOB))

    def _submit_job(self, update_count: int, *, is_last: bool = False) -> None:
        self._apply_reply()
        selector, counters = self.selector, None
        should_reset = selector.pop_losses(MAX_LOSING_STREAK)
        has_started = self.counters.steps >= self.settings.learning_starts
        result = selector.deployment_result
        is_replacing = result is not None and result.is_promotion  # a rollback needs this state
        if is_last or is_replacing or time.monotonic() >= self._thread.next_save_time:
            counters = vars(self.counters) | {"scores": self.counters.scores.copy()}
        stable_steps = selector.scheduler.stable_blocks * BLOCK_STEPS
        learning = LearningJob(
            steps=self._queue,
            update_count=update_count,
            learning_rate=self.options.get_learning_rate(stable_steps),
            is_past_learning_start=has_started,
            incumbent=selector.incumbent,
            needs_candidate=selector.needs_candidate and has_started and not is_last,
            is_adapting=selector.scheduler.is_adapting,
            should_reset=should_reset,
            counters=counters,
        )
        self._queue = []
        report = self._take_report(is_required=counters is not None)
        self._thread.submit(Job(report, result, is_last, learning))

    def _create_report(self) -> dict[str, Any]:
        learning = {
            "batch_size": self.settings.batch_size,
            "td_error": round(self.counters.td_error, 5),
            "dropped_steps": self._dropped_step_count,
        }
        return super()._create_report() | {"learning": learning}

    def _finish(self, *, has_failed: bool) -> bool:
        if should_save := self._should_save(has_failed=has_failed):
            self._submit_job(0, is_last=True)
            self._thread.wait()
        return should_save

    def _should_save(self, *, has_failed: bool) -> bool:
        """A service that exits as soon as it restarts must not wear out the SD card."""
        saved_at, period = self._thread.saved_at, self.options.checkpoint_seconds
        if saved_at is None:
            return True
        is_recent = 0 <= time.time() - saved_at < period
        is_crash_loop = has_failed and is_recent and time.monotonic() - self._start_time < period
        return self.counters.steps > self._initial_step_count and not is_crash_loop
