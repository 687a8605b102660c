"""Latency percentiles."""

import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def time_calls(function: Callable[[T], Any], inputs: Iterable[T]) -> list[float]:
    """Return the duration of `function` on each of `inputs`, in seconds, excluding iteration."""
    seconds = []
    for argument in inputs:
        start = time.perf_counter()
        function(argument)
        seconds.append(time.perf_counter() - start)
    return seconds


def compute_percentiles(seconds: list[float], per_second: float) -> dict[str, float]:
    """Return "p50" and "p99" of `seconds`, multiplied by `per_second` (1e3 for milliseconds)."""
    # The same as np.percentile, whose imports would add up to 7 MiB to a profile's peak.
    p50, p99 = np.interp([50, 99], np.linspace(0, 100, len(seconds)), sorted(seconds)) * per_second
    return {"p50": round(float(p50), 2), "p99": round(float(p99), 2)}
