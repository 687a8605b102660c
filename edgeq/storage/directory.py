"""The base class of run and loop directories."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from edgeq.storage.checkpoints import Checkpoints
from edgeq.storage.migrations import Kind, read_stored
from edgeq.utils.errors import require
from edgeq.utils.files import copy_atomically, require_empty_directory, write_atomically

DEMOS = "start.demos"
_PENDING_SUFFIX = ".pending"


@dataclass(frozen=True)
class LearningDirectory:
    """A directory at `path` with a JSON description, checkpoints and demonstrations."""

    DESCRIPTION: ClassVar[str]
    KIND: ClassVar[Kind]

    path: Path

    def exists(self) -> bool:
        """Return whether the description has been written."""
        return (self.path / self.DESCRIPTION).is_file()

    def read_description(self) -> dict[str, Any]:
        """Read the description. Raises `EdgeqError` if it is corrupt."""
        path = self.path / self.DESCRIPTION
        return read_stored(self.KIND, path.open("rb"), path)

    def open_checkpoints(self) -> Checkpoints:
        """Return a new reader and writer of its checkpoints."""
        return Checkpoints(self.path / "checkpoints")

    @property
    def demos(self) -> Path:
        """The path of its copy of the demonstrations, which may not exist."""
        return self.path / DEMOS

    def keep_demos(self, demos: Path | None) -> None:
        """Make a copy of the file `demos`, or with None remove the copy of a killed start."""
        if demos is None:
            if DEMOS in self._list_pending():
                self.demos.unlink(missing_ok=True)
        elif demos != self.demos:
            self.mark_pending(DEMOS)
            copy_atomically(demos, self.demos)

    def require_new(self, kind: str, *allowed_names: str) -> None:
        """Refuse a directory with anything but `allowed_names` and the files of a killed start.

        `kind` is "run" or "loop", for the message.
        """
        require_empty_directory(self.path, [*allowed_names, *self._list_pending()], kind)

    def mark_pending(self, name: str) -> None:
        """Record that edgeq is about to create the file `name`, before the description exists.

        After a kill, only this marker tells that file from a user's file of the same name.
        """
        if name not in self._list_pending():
            require(
                not (self.path / name).exists(),
                f"edgeq did not write {self.path / name}; move it, or choose another --out",
            )
            with write_atomically(self._get_marker_path(name)):
                pass

    def clear_pending(self) -> None:
        """Remove the markers, once the description has been written."""
        for name in self._list_pending():
            self._get_marker_path(name).unlink()

    def _get_marker_path(self, name: str) -> Path:
        return self.path / f".{name}{_PENDING_SUFFIX}"

    def _list_pending(self) -> list[str]:
        return [marker.stem[1:] for marker in self.path.glob(f".*{_PENDING_SUFFIX}")]
