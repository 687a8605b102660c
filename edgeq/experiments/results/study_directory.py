"""The directory of a study: one small file for each cell, and the cells' work directories."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from edgeq.config.settings import Settings
from edgeq.experiments.results.cells import Cell
from edgeq.experiments.results.records import Outcome
from edgeq.storage.migrations import FORMATS, Kind, read_stored
from edgeq.utils.deserialize import convert_json, translate_corruption_errors
from edgeq.utils.files import write_atomically

DESCRIPTION = "study.json"

T = TypeVar("T")
Presets = dict[str, dict[str, Settings]]  # by "atari" or "other", and then by NAME@STEPS


@dataclass(frozen=True)
class Description:
    """The content of `study.json`.

    Attributes:
        name: The stem of the study's TOML file.
        about: Its description.
        cells: The names of the cells that were last requested.
        presets: The presets as the study first used them, so that later seeds match earlier ones.
    """

    name: str
    about: str
    cells: list[str]
    presets: Presets = field(default_factory=dict)
    format: int = FORMATS["study"]


@dataclass(frozen=True)
class CellResult:
    """The content of a cell's file: its definition and its outcome."""

    cell: Cell
    outcome: Outcome
    format: int = FORMATS["cell"]


def _read(kind: Kind, path: Path, result_type: type[T]) -> T:
    with translate_corruption_errors(path, "restore it, or delete it to have it made again"):
        return convert_json(read_stored(kind, path.open("rb"), path), result_type)


def _write(path: Path, content: Any) -> None:
    with write_atomically(path) as file:
        file.write(msgspec.json.encode(content) + b"\n")


def read_cell(path: Path) -> CellResult:
    """Read the cell's file at `path`. Raises `EdgeqError` if it is corrupt."""
    return _read("cell", path, CellResult)


@dataclass(frozen=True)
class StudyDirectory:
    """The directory of a study at `path`."""

    path: Path

    def exists(self) -> bool:
        """Return whether the description has been written."""
        return (self.path / DESCRIPTION).is_file()

    def read_description(self) -> Description:
        """Read the description. Raises `EdgeqError` if it is corrupt."""
        return _read("study", self.path / DESCRIPTION, Description)

    def describe(self, description: Description) -> None:
        """Write `description`."""
        _write(self.path / DESCRIPTION, description)

    def list_cell_files(self) -> list[Path]:
        """Return the paths of the cells' files, sorted by name."""
        return sorted(self.path.glob("cells/[!.]*.json"))

    def save(self, name: str, result: CellResult) -> None:
        """Write the `result` of the cell `name`."""
        _write(self.path / "cells" / f"{name}.json", result)

    def get_work_directory(self, name: str) -> Path:
        """Return the work directory of the cell `name`."""
        return self.path / "work" / name
