"""Labels and values, as the report's text and tables show them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from edgeq.config.presentations import STATES
from edgeq.config.settings import Settings
from edgeq.envs.base import Task
from edgeq.experiments.reports.intervals import get_score_format
from edgeq.experiments.results.records import Measurement
from edgeq.utils.units import MIB, format_count, format_short_size, format_size

SCORE_COLUMN = "score (95% interval)"


def format_state(settings: Settings) -> str:
    """Return the state presentation's name, with its depth unless that is the standard one."""
    if STATES[settings.state].window or (settings.state, settings.depth) == ("stack", 4):
        return settings.state
    return f"{settings.state} of {settings.depth}"


def format_buffer(settings: Settings) -> str:
    """Return the buffer's limit: in bytes if it has one, or else in transitions."""
    if settings.buffer_bytes:
        return f"{format_size(settings.buffer_bytes)} {settings.storage}"
    return format_count(settings.buffer)


def format_title(task: Task, *variant: str) -> str:
    """Return the environment's name, followed by its nonzero shifts and by `variant`."""
    conditions = asdict(task.shifts) | {"dead band": task.dead_band}
    labels = (f"{name} {value:g}" for name, value in conditions.items() if value)
    return ", ".join([task.short_name, *labels, *variant])


def format_setting(value: object) -> str:
    """Return a setting's value in the syntax of `--set`."""
    return format_count(value) if type(value) is int else str(value).lower()


def format_seed_counts(*counts: int) -> str:
    """Return the range of `counts`, such as `3 seeds` or `2 to 3 seeds`."""
    low, high = min(counts), max(counts)
    return f"{low} to {high} seeds" if low < high else f"{low} seed{'s' * (low != 1)}"


def join_unique(values: Iterable[Any], conjunction: str = "and") -> str:
    """Return the distinct `values`, sorted and separated by `conjunction`."""
    return f" {conjunction} ".join(map(str, sorted(set(values))))


def shorten_name(name: str, length: int) -> str:
    """Return `name` with its middle elided if it has more than `length` characters."""
    return name if len(name) <= length else f"{name[: length // 2]}…{name[1 - length // 2 :]}"


def format_optional(value: Any, formatter: Callable[[Any], str] = str) -> str:
    """Return `formatter(value)`, or a dash for None."""
    return "-" if value is None else formatter(value)


def format_score(score: float | None) -> str:
    """Return `score` at a precision that suits its magnitude, or a dash for None."""
    return "-" if score is None else format(score, get_score_format(score))


def format_required_memory(row: Measurement) -> str:
    """Return the budget that `row` needs, rounded up so that `--memory` can be set to it."""
    unit = MIB if row.required_bytes < 1024 * MIB else 1024 * MIB / 10
    size = math.ceil(row.required_bytes / unit) * unit
    return "about " * row.estimated + format_short_size(size)


def format_buffer_size(row: Measurement) -> str:
    """Return the transitions in the buffer of `row`, with its layout unless that is the default."""
    return format_count(row.buffer) + f" ({row.storage})" * (row.storage != "compressed")


def format_latency(microseconds: float) -> str:
    """Return `microseconds` with a unit that suits their magnitude."""
    return f"{microseconds:.0f} us" if microseconds < 1000 else f"{microseconds / 1000:,.1f} ms"


def format_memory(byte_count: float, estimated: bool) -> str:
    """Return `byte_count` with a unit, marked as approximate if it is `estimated`."""
    return "about " * estimated + format_size(byte_count)
