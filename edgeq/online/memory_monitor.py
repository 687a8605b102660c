"""Samples the memory of the process tree, to find its peak and to enforce `--memory`."""

import math
import resource
import threading
from typing import NamedTuple

from edgeq.utils import memory
from edgeq.utils.errors import EdgeqError
from edgeq.utils.units import MIB, format_size

_SAMPLE_SECONDS = 0.1


class MemorySample(NamedTuple):
    """The resident memory of this process and of its descendants."""

    process_bytes: int = 0
    children_bytes: int = 0


class MemoryMonitor:
    """The kernel keeps no high-water mark for a process tree, so a thread samples one.

    Any thread may call it. Peaks from before its creation do not count.

    Args:
        cap: The limit in bytes, or None for no limit.
    """

    def __init__(self, cap: int | None) -> None:
        self.cap, self.peak_bytes = cap, 0
        self._recent_peaks = MemorySample()
        self._process_high_water = memory.get_peak_rss_bytes()
        self._exited_high_water = _get_exited_high_water()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._sample_until_closed, daemon=True)
        self._thread.start()

    def _sample_until_closed(self) -> None:
        while not self._closed.wait(_SAMPLE_SECONDS):
            self.take_sample()

    def take_sample(self) -> None:
        """Update `peak_bytes` with the current RSS and with any high-water mark that has risen."""
        with self._lock:
            high_water = memory.get_peak_rss_bytes()
            process_bytes = (
                high_water if high_water > self._process_high_water else memory.get_rss_bytes()
            )
            self._process_high_water = max(self._process_high_water, high_water)
            sample = MemorySample(process_bytes, memory.get_children_peak_rss_bytes())
            self._recent_peaks = MemorySample(*map(max, self._recent_peaks, sample))
            self.peak_bytes = max(self.peak_bytes, sum(sample))
            # A child inherits its parent's mark, so only a higher one is the child's own.
            exited = _get_exited_high_water()
            if exited > max(self._exited_high_water, memory.get_peak_rss_bytes() + MIB):
                self.peak_bytes = max(self.peak_bytes, exited)

    def pop_recent_peaks(self) -> MemorySample:
        """Return the process's peak since the last call, and its children's since the start.

        A child that has exited may start again, faster than replay can shrink.
        """
        self.take_sample()
        with self._lock:
            peaks = self._recent_peaks
            self._recent_peaks = peaks._replace(process_bytes=0)
        return peaks

    @property
    def is_over_cap(self) -> bool:
        """Whether a sample has exceeded `cap`."""
        return self.cap is not None and self.peak_bytes > self.cap

    def describe_overrun(self) -> str:
        """Return the error message for a peak above `cap`."""
        return (
            f"the peak memory was {format_size(self.peak_bytes)}, which is over --memory "
            f"({format_size(self.cap or 0)}); raise it above {math.ceil(self.peak_bytes / MIB)}MiB"
            ", or with --learn lower --buffer"
        )

    def require_within_cap(self) -> None:
        """Raise `EdgeqError` if `is_over_cap`. It reads no file, so each step can call it."""
        if self.is_over_cap:
            raise EdgeqError(self.describe_overrun())

    def close(self) -> None:
        """Stop the thread, and take a final sample."""
        self._closed.set()
        self._thread.join()
        self.take_sample()


def _get_exited_high_water() -> int:
    """Return the largest peak RSS, in bytes, of any exited child, even one never sampled."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
