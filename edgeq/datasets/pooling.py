"""Several loops or `.demos` files as one source."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from edgeq.datasets.source import ImportedEpisode, Source
from edgeq.envs.base import Shifts, Task
from edgeq.storage.demo_selection import iterate_mismatches
from edgeq.utils.errors import EdgeqError, require


class PooledSource:
    """The `Source` that concatenates `sources`, which are keyed by path.

    Raises:
        EdgeqError: The sources differ in their kind, actions or frames.
    """

    def __init__(self, sources: Mapping[Path, Source]) -> None:
        (first_path, first), *others = sources.items()
        for path, source in others:
            require(
                source.kind == first.kind,
                f"{path} holds {source.kind} and {first_path} holds {first.kind}; "
                "import them into separate files",
            )
            for cause, _ in iterate_mismatches(source.task, first.task, name=str(first_path)):
                raise EdgeqError(f"{path} {cause}; import them into separate files")
        self._sources = list(sources.values())
        self.kind, self.task = first.kind, _merge_tasks([each.task for each in self._sources])
        self.scores = [score for source in self._sources for score in source.scores]

    def read_episodes(
        self, indices: Sequence[int], temp_directory: Path
    ) -> Iterator[ImportedEpisode]:
        """Yield the episodes at `indices`, one source after another."""
        bounds = itertools.accumulate((len(each.scores) for each in self._sources), initial=0)
        for source, (start, stop) in zip(self._sources, itertools.pairwise(bounds), strict=True):
            own_indices = [index - start for index in indices if start <= index < stop]
            yield from source.read_episodes(own_indices, temp_directory)


def _merge_tasks(tasks: Sequence[Task]) -> Task:
    """Return the first task with the conditions that all share, and every forbidden action."""
    first = tasks[0]
    forbidden = tuple(dict.fromkeys(name for task in tasks for name in task.forbidden))
    require(
        len(forbidden) < len(first.actions),
        "each action is forbidden in one of the sources; import them into separate files",
    )
    shifts = {
        name: value
        for name, value in vars(first.shifts).items()
        if all(getattr(task.shifts, name) == value for task in tasks)
    }
    env_args = {
        key: value
        for key, value in first.env_args.items()
        if all((key, value) in task.env_args.items() for task in tasks)
    }
    return replace(first, forbidden=forbidden, shifts=Shifts(**shifts), env_args=env_args)
