"""The bundles and demonstrations that a study names. Its cells identify them by checksum."""

import functools
import hashlib
from pathlib import Path

from edgeq.envs.base import Task
from edgeq.experiments.results.cells import Cell
from edgeq.experiments.studies.cell_process import BUNDLE, DEMOS, EXPERT
from edgeq.inference.loading import load_bundle
from edgeq.storage.bundle import Bundle
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.demo_selection import require_matching_demos
from edgeq.utils.errors import require


class UserFiles:
    """Loads and caches files whose names are relative to `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._paths = directory, dict[str, Path]()
        # Thousands of cells may name one file.
        self.bundle, self.read_demos = (
            functools.cache(self._read_bundle),
            functools.cache(self._read_demos),
        )

    def _read_bundle(self, file_name: str) -> tuple[str, Bundle]:
        path = self._directory / Path(file_name).expanduser()
        require(not path.is_dir(), f"{path} is a directory; export it, and name the bundle")
        bundle = load_bundle(path)
        return self._register(path), bundle

    def expert(self, file_name: str, task: Task) -> str:
        """Return the checksum of the bundle `file_name`, which must be able to play `task`."""
        checksum, bundle = self.bundle(file_name)
        bundle.task.require_compatible(task)
        require(
            not bundle.task.is_other_environment(task),
            f"{file_name} plays another game; name an expert",
        )
        return checksum

    def demos(self, file_name: str, task: Task) -> tuple[str, DemoFile]:
        """Return the checksum and content of `file_name`, which must match `task`."""
        checksum, demos = self.read_demos(file_name)
        require_matching_demos(demos, task)
        return checksum, demos

    def _read_demos(self, file_name: str) -> tuple[str, DemoFile]:
        path = self._directory / Path(file_name).expanduser()
        require(
            path.exists(),
            f"{path} does not exist; make it with `edgeq demos`, or name one with --set demos=FILE",
        )
        demos = DemoFile(path).require_episodes()
        return self._register(path), demos

    def _register(self, path: Path) -> str:
        with path.open("rb") as file:
            self._paths[checksum := hashlib.file_digest(file, "sha256").hexdigest()] = path
        return checksum

    def get_inputs(self, cell: Cell) -> dict[str, Path]:
        """Return the files of `cell` and of its ancestors, which it may have to train again."""
        checksums = {BUNDLE: cell.device.model if cell.device else None}
        for start in (each.start for each in cell.lineage if each.start):
            checksums |= {DEMOS: start.demos, EXPERT: start.expert or checksums.get(EXPERT)}
        return {name: self._paths[each] for name, each in checksums.items() if each}
