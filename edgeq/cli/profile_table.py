"""The table that `edgeq profile` prints, with one column per profile row."""

from collections.abc import Callable
from typing import Any

from edgeq.cli.output import format_table
from edgeq.utils.units import format_size

Row = dict[str, Any]


def format_row_name(row: Row) -> str:
    """Return the label of a profile `row`: its buffer size and storage layout."""
    return f"{row['buffer']:,} {row['storage']}"


def _make_latency_formatter(key: str, digits: int = 0) -> Callable[[Row], str]:
    return lambda row: "{p50:.{0}f} / {p99:.{0}f}".format(digits, **row[key]) if row[key] else "-"


def _make_memory_formatter(key: str) -> Callable[[Row], str]:
    return lambda row: format_size(row["memory"][key])


_FORMATTERS = {
    "transitions held": lambda row: f"{row['transitions']:,}",
    "bytes per transition": lambda row: f"{row['bytes_per_transition'] or 0:,.1f}",
    "peak RSS": lambda row: format_size(row["peak_rss_bytes"]),
    "  interpreter, libraries": _make_memory_formatter("libraries"),
    "  environment": _make_memory_formatter("environment"),
    "  model": _make_memory_formatter("model"),
    "  learner": _make_memory_formatter("learner"),
    "  replay": _make_memory_formatter("replay"),
    "smallest --memory, about": lambda row: format_size(row["budget_bytes"]),
    "launch to first action, s": lambda row: f"{row['startup_seconds']:.2f}",
    "act int8, us p50 / p99": _make_latency_formatter("act_int8_us"),
    "act fp32, us p50 / p99": _make_latency_formatter("act_fp32_us"),
    "store, us p50 / p99": _make_latency_formatter("store_us"),
    "sample 32, ms p50 / p99": _make_latency_formatter("sample_ms", 2),
    "update 32, ms p50 / p99": _make_latency_formatter("update_ms", 1),
}


def format_profile_table(rows: list[Row]) -> str:
    """Format the profile `rows` of one model, side by side."""
    columns = [["buffer", *_FORMATTERS], *map(_format_column, rows)]
    return format_table([*zip(*columns, strict=True)])


def _format_column(row: Row) -> list[str]:
    from edgeq.profiling.sweep import has_failed

    if not row["problem"]:
        return [format_row_name(row), *(formatter(row) for formatter in _FORMATTERS.values())]
    outcome = "failed" if has_failed(row) else "does not fit"
    return [format_row_name(row), outcome, *"-" * (len(_FORMATTERS) - 1)]
