"""Means with 95% intervals. Each value is one seed's, since a run's episodes are dependent."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import stdtrit

MIN_SEEDS = 3


@dataclass(frozen=True)
class Estimate:
    """A mean across seeds, with its 95% t interval. `str` gives `mean (low to high)`.

    Attributes:
        mean: The point estimate, in the unit of the measured quantity.
        low: The lower limit of the interval, or None with fewer than 3 seeds.
        high: The upper limit of the interval, or None with fewer than 3 seeds.
        seeds: The number of seeds. For two samples, that of the smaller.
    """

    mean: float
    low: float | None
    high: float | None
    seeds: int

    def transform(self, function: Callable[[float], float]) -> Self:
        """Return a copy with the increasing `function` applied to the mean and both limits."""
        low, high = (None if limit is None else function(limit) for limit in (self.low, self.high))
        return replace(self, mean=function(self.mean), low=low, high=high)

    def __format__(self, spec: str) -> str:
        spec = spec or get_score_format(self.mean)
        if self.low is None or f"{self.low:{spec}}" == f"{self.high:{spec}}":
            return f"{self.mean:{spec}}"
        return f"{self.mean:{spec}} ({self.low:{spec}} to {self.high:{spec}})"

    def __str__(self) -> str:
        return format(self)


def get_score_format(*scores: float) -> str:
    """Return a format specification whose precision suits the largest of `scores`."""
    magnitude = max(map(abs, scores))
    return f",.{0 if magnitude >= 100 else 1 if magnitude >= 2 else 2}f"


def compute_mean(values: Iterable[float]) -> float:
    """Return the arithmetic mean of `values`, which must not be empty."""
    return float(np.mean(list(values)))


def compute_pooled_mean(samples: Iterable[Sequence[float]]) -> float | None:
    """Return the mean of all values in `samples`, or None if there are none."""
    values = [value for sample in samples for value in sample]
    return compute_mean(values) if values else None


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Return the mean of `values` with Student's interval."""
    return _add_interval(compute_mean(values), values)


def estimate_difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Return the mean of `first` minus that of `second`, with Welch's interval."""
    return _add_interval(compute_mean(first) - compute_mean(second), first, second)


def estimate_ratio(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Return the geometric mean of `first` over that of `second`. Values must be positive."""
    log_ratio = estimate_difference(np.log(first).tolist(), np.log(second).tolist())
    return log_ratio.transform(lambda value: math.exp(min(value, 50)))  # or it may overflow


def _add_interval(mean: float, *samples: Sequence[float]) -> Estimate:
    counts = np.array([len(sample) for sample in samples])
    if (seeds := int(counts.min())) < MIN_SEEDS:
        return Estimate(mean, None, None, seeds)
    variances = np.array([np.var(sample, ddof=1) for sample in samples]) / counts
    if not variances.any():
        return Estimate(mean, mean, mean, seeds)
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    margin = float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variances.sum()))
    return Estimate(mean, mean - margin, mean + margin, seeds)
