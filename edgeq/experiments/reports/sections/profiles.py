"""The sections on a device's memory by component, and on each profile's rows."""

import numpy as np

from edgeq.experiments.reports.comparisons import RunComparison
from edgeq.experiments.reports.document import Figure, Section, Table
from edgeq.experiments.reports.formatting import format_latency, format_memory, format_optional
from edgeq.experiments.reports.grouping import group_by
from edgeq.experiments.reports.memory import describe_memory, get_memory_usages
from edgeq.experiments.reports.plots import EXTRA_COLORS, Plot
from edgeq.experiments.results.records import Measurement
from edgeq.utils.units import MIB, format_count, format_size

_COMPONENTS = ("libraries", "environment", "model", "learner", "replay")


def _plot_components(comparison: RunComparison) -> Figure | None:
    """Plot each state's largest buffer. The `states` layout is too large for the same scale."""
    largest = [groups[0] for groups in group_by(comparison.groups, lambda g: g.state).values()]
    usages = [u for u in get_memory_usages(largest, ("compressed", "frames")) if u.peak.parts]
    if not usages:
        return None
    plot, offsets = Plot("peak memory, MiB", "", left=0.22), np.zeros(len(usages))
    for component, color in zip(_COMPONENTS, reversed(EXTRA_COLORS), strict=True):
        widths = [usage.peak.parts.get(component, 0) / MIB for usage in usages]
        plot.axes.barh(range(len(usages)), widths, left=offsets, color=color, label=component)
        offsets = offsets + widths
    labels = [f"{group.state}, {group.size}\n{peak.storage}" for group, peak, _ in usages]
    plot.set_categories(labels, horizontal=True, fontsize=8)
    caption = f"The seed with the highest peak. {comparison.describe()} {describe_memory(usages)}"
    return plot.render(f"{comparison.title}: where the memory goes", caption)


def _format_measurement(row: Measurement) -> dict[str, str]:
    return {
        "host": row.host,
        "model": row.model,
        "buffer": format_count(row.buffer),
        "layout": row.storage,
        "replay": format_optional(row.replay_bytes, format_size),
        "peak": format_memory(row.peak_bytes, row.estimated),
        "action": format_optional(row.act_us, format_latency),
        "action, p99": format_optional(row.act_p99_us, format_latency),
        "update": format_optional(row.update_ms, "{:.1f} ms".format),
    }


MEMORY_BREAKDOWN = Section(
    "Where the memory goes",
    "The growth in resident memory as each part of a learning device's process is set up.",
    lambda analysis: [list(map(_plot_components, analysis.runs))],
)
PROFILES = Section(
    "Profiles",
    "Each row was measured on the host that it names. Times are medians, except p99.",
    lambda analysis: [Table(map(_format_measurement, analysis.results.profiles))],
)
