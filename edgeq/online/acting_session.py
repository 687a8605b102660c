"""A loop that only acts: it reports, and tests deployed models, but has no replay or learner."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from edgeq.envs.base import Step
from edgeq.inference.loading import load_bundle, load_incumbent
from edgeq.online.budget import measure_memory_to_act, require_cap
from edgeq.online.loop_session import LoopSession, Startup
from edgeq.online.loop_thread import Job, LoopThread
from edgeq.rl.trainer import Counters
from edgeq.storage.loop_directory import STATUS, LoopDirectory
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import Count, convert_json, translate_corruption_errors
from edgeq.utils.errors import EdgeqError


class ActingSession(LoopSession[LoopThread]):
    """Acts with a bundle, or with the incumbent of a loop that has learned, and never saves."""

    LEARNS = False

    def _prepare(self, startup: Startup) -> Callable[[LoopDirectory], LoopThread]:
        resumed, checkpoint = startup.resumed, startup.checkpoint
        bundle = load_incumbent(resumed) if resumed else load_bundle(startup.source)
        if (startup.task or bundle.task).needs_import and "epsilon" not in self._given_options:
            self.options = replace(self.options, epsilon=0.0)  # it may be a robot: do not explore
        self._adopt_model(bundle, startup.task)
        self.counters = checkpoint.read_counters() if checkpoint else Counters()
        if resumed:
            # The status file is not synced, so a power cut may have emptied it.
            with suppress(OSError, EdgeqError), translate_corruption_errors(resumed.path):
                report = json.loads((resumed.path / STATUS).read_bytes())
                self.counters.steps = convert_json(report["steps"], Count)
                self._restore_trials(report, resumed)
        min_cap = measure_memory_to_act(self.task)
        require_cap(self.options.memory_bytes or min_cap, min_cap)
        return lambda directory: LoopThread(
            self._monitor, directory, self.task, self.options, min_cap
        )

    def observe(self, actions: Array, step: Step) -> None:
        """Like `LoopSession.observe`. It never blocks."""
        self._monitor.require_within_cap()
        self.selector.observe(step)
        if self._thread.is_idle and (
            self._thread.wait()
            or self.selector.deployment_result
            or time.monotonic() >= self._thread.next_poll_time
        ):
            self._submit_job(is_last=False)

    def _submit_job(self, *, is_last: bool) -> None:
        self._apply_reply()
        report = self._take_report(is_required=False) if not is_last else None
        self._thread.submit(Job(report, self.selector.deployment_result, is_last))

    def _finish(self, *, has_failed: bool) -> bool:
        self._submit_job(is_last=True)  # to conclude a trial that has just ended
        self._apply_reply()
        return False
