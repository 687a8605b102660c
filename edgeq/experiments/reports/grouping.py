"""Grouping of records: by task and recipe, then by state and buffer, then by seed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from edgeq.config.presentations import STATES
from edgeq.config.settings import Settings
from edgeq.envs.base import Task
from edgeq.experiments.reports import formatting
from edgeq.experiments.reports.intervals import Estimate, compute_mean, estimate_mean
from edgeq.experiments.results.inputs import describe_inputs
from edgeq.experiments.results.records import Loop, Run, Timing

# All other settings are the recipe. A new setting that cannot change a score belongs here.
_COMPARED_SETTINGS = {"state", "depth", "buffer", "buffer_bytes", "storage", "seed"}
_MONITORING_SETTINGS = {"eval_every", "eval_games"}

Key = TypeVar("Key")
Item = TypeVar("Item")
Record = TypeVar("Record", Run, Loop, Timing)


def group_by(items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the `items` that have each key, in order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def get_recipe(settings: Settings) -> dict[str, Any]:
    """Return the settings that must be equal for two records to be compared."""
    excluded = _COMPARED_SETTINGS | _MONITORING_SETTINGS
    return {name: value for name, value in asdict(settings).items() if name not in excluded}


def group_by_task(records: Iterable[Record]) -> Iterator[tuple[Task, list[str], list[Record]]]:
    """Partition `records` into sets with equal task and inputs.

    Yields:
        The task; labels for the inputs that not all sets of its environment have; and the records.
    """
    groups = group_by(records, lambda record: (record.task, describe_inputs(record.task)))
    for (task, labels), members in groups.items():
        peers = (  # titles already tell full frames from others
            set(inputs)
            for other, inputs in groups
            if (other.env, other.full_frames) == (task.env, task.full_frames)
        )
        shared = set.intersection(*peers)
        yield task, [label for label in labels if label not in shared], members


def group_by_frames(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """Group `runs` by a label for their environment and inputs, whatever their shifts."""
    groups: dict[str, list[Run]] = {}
    for task, inputs, members in group_by_task(runs):
        groups.setdefault(", ".join([task.short_name, *inputs]), []).extend(members)
    return groups


def group_by_recipe(
    records: Iterable[Record], get_conditions: Callable[[Record], dict[str, Any]] = lambda _: {}
) -> Iterator[tuple[Task, list[str], list[Record]]]:
    """Partition `records` into sets with equal task, inputs, recipe and `get_conditions(record)`.

    Yields:
        The task; labels for the values in which the set differs from its environment's other
        sets; and the set's records.
    """

    def get_key(record: Record) -> tuple[tuple[str, Any], ...]:
        return tuple((get_recipe(record.settings) | get_conditions(record)).items())

    for task, inputs, members in group_by_task(records):
        recipes = group_by(members, get_key)
        shared = set.intersection(*map(set, recipes))
        for recipe, comparable in recipes.items():
            distinct = (item for item in recipe if item not in shared)
            variant = [f"{name} {formatting.format_setting(value)}" for name, value in distinct]
            yield task, inputs + variant, comparable


@dataclass(eq=False)
class SeedGroup(Generic[Record]):
    """The records of one state and buffer size.

    Attributes:
        state: The state presentation's label.
        size: The buffer size's label.
        transitions: The buffer's mean size in transitions.
        records: One record for each seed.
        scores: The compared value of each seed that has one.
    """

    state: str
    size: str
    transitions: float
    records: dict[int, Record]
    scores: dict[int, float]

    @property
    def sample(self) -> list[float]:
        """The scores without their seeds."""
        return list(self.scores.values())

    @cached_property
    def score(self) -> Estimate:
        """The mean score across seeds."""
        return estimate_mean(self.sample)


def group_by_seed(
    records: Iterable[Record], get_score: Callable[[Record], float | None]
) -> list[SeedGroup[Record]]:
    """Return a group for each state and buffer size, ordered by state and then by decreasing size.

    Args:
        records: Records with one task and recipe.
        get_score: Returns a record's compared value, or None if it has none.
    """
    groups = []
    for labels, members in group_by(records, _get_labels).items():
        # Layouts are lossless, so a seed that was trained in two of them is still one seed.
        seeds: dict[int, Record] = {}
        for record in members:
            seed = record.seed if isinstance(record, Loop) else record.settings.seed
            if isinstance(record, Run) and isinstance(earlier := seeds.get(seed), Run):
                record = earlier.merge(record)
            seeds[seed] = record
        scores = {seed: score for seed in seeds if (score := get_score(seeds[seed])) is not None}
        transitions = compute_mean(map(_get_transitions, seeds.values()))
        groups.append(SeedGroup(*labels, transitions, seeds, scores))
    return sorted(groups, key=_get_sort_key)


def _get_labels(record: Record) -> tuple[str, str]:
    size = record.size if isinstance(record, Loop) else formatting.format_buffer(record.settings)
    return formatting.format_state(record.settings), size


def _get_transitions(record: Record) -> int:
    if isinstance(record, Timing):
        return record.settings.buffer
    return record.buffer if isinstance(record, Run) else record.transitions


def _get_sort_key(group: SeedGroup[Record]) -> tuple[float, ...]:
    state, _, depth = group.state.partition(" of ")
    return list(STATES).index(state), int(depth or 4), -group.transitions
