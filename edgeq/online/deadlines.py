"""The loop's latency and missed deadlines, in constant memory."""

import math
from typing import Any

import numpy as np

_BINS_PER_DECADE = 50
_DECADE_COUNT = 9  # from a microsecond


class DeadlineStats:
    """A histogram of latencies, at a control rate of `hz` steps a second or None."""

    def __init__(self, hz: float | None = None) -> None:
        self._hz, self._max_seconds, self.missed_count = hz and float(hz), 0.0, 0
        self._counts = np.zeros(_BINS_PER_DECADE * _DECADE_COUNT, np.int64)

    def record(self, seconds: float) -> None:
        """Add the latency from one image to its action."""
        index = int(_BINS_PER_DECADE * math.log10(max(1.0, seconds * 1e6)))
        self._counts[min(index, len(self._counts) - 1)] += 1
        self._max_seconds = max(self._max_seconds, seconds)

    def summarize(self) -> dict[str, Any]:
        """Return `Status.deadlines`. Percentiles are rounded up, by 5% at most."""
        cumulative = self._counts.cumsum()
        bins = np.searchsorted(cumulative, cumulative[-1] * np.array([0.5, 0.99])) + 1
        p50, p99 = np.minimum(10 ** (bins / _BINS_PER_DECADE - 6), self._max_seconds)
        times = {"p50_ms": p50, "p99_ms": p99, "worst_ms": self._max_seconds}
        summary = {"hz": self._hz, "steps": int(cumulative[-1]), "missed": self.missed_count}
        return summary | {name: round(float(seconds) * 1e3, 3) for name, seconds in times.items()}
