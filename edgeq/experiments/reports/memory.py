"""The memory that a setting needs, from the profiles of its runs."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from edgeq.experiments.reports.formatting import join_unique
from edgeq.experiments.reports.grouping import SeedGroup, group_by
from edgeq.experiments.reports.intervals import compute_mean
from edgeq.experiments.results.records import Measurement, Run
from edgeq.replay import LAYOUTS


class MemoryUsage(NamedTuple):
    """A group's memory in one replay layout, on one host.

    Attributes:
        group: The runs that were profiled.
        peak: The measurement with the highest peak RSS. Estimates count only if all are estimates.
        replay_bytes: Replay's mean size across the seeds.
    """

    group: SeedGroup[Run]
    peak: Measurement
    replay_bytes: float


def get_memory_usages(
    groups: Iterable[SeedGroup[Run]], layouts: Iterable[str] = LAYOUTS
) -> list[MemoryUsage]:
    """Return the usage of each group in each of the `layouts`, on the host with most of its rows.

    Args:
        groups: The settings to look up.
        layouts: Values of the `storage` setting.
    """
    usages = []
    for group, storage in product(groups, layouts):
        rows = [row for run in group.records.values() for row in run.get_measurements(storage)]
        if rows := max(group_by(rows, lambda row: row.host).values(), key=len, default=[]):
            peak = max(rows, key=lambda row: (not row.estimated, row.peak_bytes))
            usages.append(MemoryUsage(group, peak, compute_mean(r.replay_bytes or 0 for r in rows)))
    return usages


def describe_memory(usages: Sequence[MemoryUsage]) -> str:
    """Return a caption that names the hosts of `usages`, and says whether any is an estimate."""
    caveat = " Those too large to try are estimates." * any(u.peak.estimated for u in usages)
    return f"Memory on {join_unique(usage.peak.host for usage in usages)}.{caveat}"
