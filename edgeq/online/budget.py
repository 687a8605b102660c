"""A cap on the whole process tree, enforced by giving replay the memory that remains."""

import logging
import math
import tracemalloc

from edgeq.envs.base import Task
from edgeq.envs.preprocessing import FrameConverter, create_blank_observation
from edgeq.online.memory_monitor import MemorySample
from edgeq.replay import ReplayBuffer
from edgeq.storage.bundle import Bundle
from edgeq.storage.deployments import MemoryChange
from edgeq.utils import memory
from edgeq.utils.errors import require
from edgeq.utils.units import MIB, format_size

_LAZY_BYTES = 2 * MIB  # code and stacks that the warm-up does not touch
_MARGIN_BYTES = 3 * MIB // 2  # queued steps, and growth between two checks
_FRAGMENTATION = 1.04  # resident bytes for each byte of replay
_RUN_VARIATION_BYTES = 1 * MIB
_GROWTH_DECAY = 0.98  # at each check

log = logging.getLogger(__name__)


def estimate_learner_bytes(bundle: Bundle) -> int:
    """Return an upper estimate of the memory of a learner for `bundle`, without creating one."""
    return 16 * MIB + 8 * len(bundle.graphs["policy"].model) + 4 * MIB * bundle.settings.window


def require_memory_for_warm_up(bundle: Bundle) -> None:
    """Raise `EdgeqError` if even measuring a learner for `bundle` risks an out-of-memory kill."""
    free_bytes = memory.get_available_memory()
    required_bytes = memory.get_rss_bytes() + estimate_learner_bytes(bundle)
    require(
        free_bytes >= 5 * len(bundle.graphs["policy"].model) + 3 * MIB * bundle.settings.window,
        f"only {format_size(free_bytes)} of memory is free, too little to learn; "
        f"let the process have {math.ceil(required_bytes / MIB)}MiB",
    )


def measure_preprocessing(task: Task) -> int:
    """Return the peak bytes that one step allocates to hold and convert the images of `task`."""
    # An earlier, higher peak would hide this one from VmHWM, and numpy reports to tracemalloc.
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        allocated_before, _ = tracemalloc.get_traced_memory()
        image_count = min(task.pooled_pictures, 2)
        FrameConverter(task).convert(*(create_blank_observation(task) for _ in range(image_count)))
        previous_image_bytes = math.prod(task.picture_shape)  # alive while the next is captured
        return tracemalloc.get_traced_memory()[1] - allocated_before + previous_image_bytes
    finally:
        if not was_tracing:
            tracemalloc.stop()


def measure_memory_to_act(task: Task) -> int:
    """Return the smallest cap, in bytes, for what is loaded and for the images of `task`."""
    return memory.get_tree_rss_bytes() + measure_preprocessing(task) + _LAZY_BYTES + _MARGIN_BYTES


def require_startup_within_cap(cap: int | None, peak_before: int) -> None:
    """Refuse a `cap`, in bytes, that the process exceeded since its VmHWM was `peak_before`."""
    if cap is not None and memory.get_peak_rss_bytes() > peak_before:
        require_cap(cap, memory.get_tree_peak_rss_bytes())


def require_cap(cap: int, min_bytes: float, source: str = "--memory") -> None:
    """Refuse a `cap` below `min_bytes`. `source` names the cap in the message."""
    require(
        cap >= min_bytes,
        f"{source} is {format_size(cap)}, which is too little; the smallest budget that works is "
        f"{math.ceil((min_bytes + _RUN_VARIATION_BYTES) / MIB)}MiB",
    )


class MemoryBudget:
    """Limits replay to the memory that the rest of the process tree leaves under a cap.

    Create it after `DeviceTrainer.warm_up`, while its policies are alive and replay is empty.

    Args:
        cap: The limit in bytes, or None for all the free memory.
        replay: The buffer whose `max_bytes` it sets.
        peak_before: The process's peak RSS, in bytes, before the learner was created.
        buffer_count: 2 if there will be a buffer of demonstrations too.
        task: If given, memory is reserved for preprocessing its images.

    Attributes:
        is_exhausted: Whether replay is at its minimum size, and can free nothing more.

    Raises:
        EdgeqError: The cap is too small. The message gives the smallest that works.
    """

    def __init__(
        self,
        cap: int | None,
        replay: ReplayBuffer,
        peak_before: int,
        buffer_count: int = 1,
        task: Task | None = None,
    ) -> None:
        memory.trim_heap()
        rss_bytes, peak_bytes = memory.get_rss_bytes(), memory.get_peak_rss_bytes()
        # A host program's own earlier peak says nothing about what learning allocates.
        self._transient_bytes = peak_bytes - rss_bytes if peak_bytes > peak_before else 8 * MIB
        if task is not None:  # the control thread preprocesses while the learner is at its peak
            self._transient_bytes += measure_preprocessing(task)
            memory.trim_heap()
        self._replay, tree_bytes = replay, memory.get_tree_rss_bytes()
        system_bytes = tree_bytes + memory.get_available_memory()
        self.cap = system_bytes if cap is None else min(cap, system_bytes)
        self._baseline_bytes, self._growth_bytes = tree_bytes + _LAZY_BYTES, 0.0
        self._reserved_bytes = self._baseline_bytes + self._transient_bytes + _MARGIN_BYTES
        self._has_warned = False
        self._min_replay_bytes = buffer_count * replay.min_bytes * _FRAGMENTATION
        require_cap(self.cap, self.min_cap, "--memory" if self.cap == cap else "the free memory")
        self.hold()

    @property
    def min_cap(self) -> int:
        """The smallest cap, in bytes, that leaves any memory for replay."""
        return math.ceil(self._reserved_bytes + self._min_replay_bytes)

    def reserve(self, change: MemoryChange) -> None:
        """Reserve more or less memory, for another model. The next `hold` applies it to replay."""
        self._baseline_bytes += change.resident_bytes
        self._transient_bytes += change.transient_bytes
        self._reserved_bytes += sum(change)

    def hold(self, demos: ReplayBuffer | None = None, peaks: MemorySample | None = None) -> None:
        """Set `replay_bytes`, and evict down to it. It falls at once, and recovers over many calls.

        Args:
            demos: Demonstrations, which are evicted last because they cannot be replaced.
            peaks: From `MemoryMonitor`, to count temporary allocations and exited children.
        """
        replay = self._replay
        self._growth_bytes *= _GROWTH_DECAY
        if self._measure_growth(demos, peaks) > self._growth_bytes + _MARGIN_BYTES / 4:
            memory.trim_heap()
            self._growth_bytes = max(self._growth_bytes, self._measure_growth(demos, peaks))
        free_bytes = int((self.cap - self._reserved_bytes - self._growth_bytes) / _FRAGMENTATION)
        if demos and free_bytes - replay.min_bytes < demos.nbytes:
            demos.max_bytes = max(demos.min_bytes, free_bytes - replay.min_bytes)
            demos.evict()
        self.replay_bytes = max(replay.min_bytes, free_bytes - (demos.nbytes if demos else 0))
        replay.max_bytes = self.replay_bytes
        if replay.nbytes > self.replay_bytes:
            replay.evict()
            memory.trim_heap()  # or the next `peaks` would count the evicted bytes as growth
        self.is_exhausted = self.replay_bytes == replay.min_bytes
        if self.is_exhausted and self._growth_bytes > _MARGIN_BYTES and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"The rest of the program has grown by {format_size(self._growth_bytes)}, which "
                "leaves no memory for replay and may exceed the cap; raise --memory"
            )

    def _measure_growth(self, demos: ReplayBuffer | None, peaks: MemorySample | None) -> float:
        """Return how many bytes everything but replay has grown by since start-up."""
        stored_bytes = self._replay.nbytes + (demos.nbytes if demos else 0)
        tree_bytes = memory.get_tree_rss_bytes()
        if peaks is not None:
            process_bytes = max(memory.get_rss_bytes(), peaks.process_bytes - self._transient_bytes)
            tree_bytes = max(tree_bytes, process_bytes + peaks.children_bytes)
        return tree_bytes - self._baseline_bytes - stored_bytes * _FRAGMENTATION
