"""The models that were deployed to a loop, and the files that replace its base bundle.

`edgeq deploy` writes `deployed-ID.edgeq`, and then `deployments.json`, which nothing else writes.
The holder of the loop's lock follows that list. Each change of model is one rename onto
`base.edgeq`, so a kill leaves the old model or the new one.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from edgeq.storage.bundle import MAX_BYTES, Bundle, read_manifest, write_bundle
from edgeq.storage.graph import Graph
from edgeq.storage.migrations import FORMATS
from edgeq.storage.model import Model
from edgeq.utils.deserialize import (
    BoundedZip,
    check_integrity,
    convert_json,
    read_json,
    translate_corruption_errors,
)
from edgeq.utils.files import copy_atomically, sync_directory, write_json

BASE, PREVIOUS_BASE, PREVIOUS_CHECKPOINT = "base.edgeq", "previous.edgeq", "previous.zip"
_LIST, _LOCK = "deployments.json", ".deployments.lock"
_ID_KEY = "deployment_id"  # in a bundle's `measured`

DeploymentState = Literal["pending", "kept", "rejected", "rolled back"]
_ByteChange = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]


class MemoryChange(NamedTuple):
    """How many more bytes a loop needs with a model than with the one before it."""

    resident_bytes: _ByteChange = 0
    transient_bytes: _ByteChange = 0  # only while it updates or quantizes

    def clip_negative(self) -> "MemoryChange":
        """Return the part that is needed while both models are loaded."""
        return MemoryChange(max(0, self.resident_bytes), max(0, self.transient_bytes))

    def negate(self) -> "MemoryChange":
        """Return the change that undoes this one."""
        return MemoryChange(-self.resident_bytes, -self.transient_bytes)


@dataclass(frozen=True)
class DeploymentRecord:
    """One call of `deploy`.

    Attributes:
        id: Random. The deployed bundle and its checkpoints carry it.
        name: The file name of the model.
        digests: `compute_digest` of the model, and of the base bundle at that time.
        acting_change: The memory relative to that base bundle, for a loop that only acts.
        learning_change: That for a learning loop. A restart may switch between the two.
        is_rolled_back: Whether `deploy --rollback` has undone it.
    """

    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16}\Z")]
    name: str
    digests: list[str]
    acting_change: MemoryChange
    learning_change: MemoryChange
    is_rolled_back: bool = False

    def get_memory_change(self, *, learns: bool) -> MemoryChange:
        """Return the change for a loop that `learns`, or else only acts."""
        return self.learning_change if learns else self.acting_change


def compute_digest(model: Model) -> str:
    """Return a hash of the network and the weights of `model`."""
    return hashlib.sha256(model.graphs["policy"].model).hexdigest()


@dataclass(frozen=True)
class Deployments:
    """The deployments of the loop in `directory`. Reading raises `EdgeqError` if it is corrupt."""

    directory: Path

    def read_records(self) -> list[DeploymentRecord]:
        """Return every deployment, oldest first."""
        if not (path := self.directory / _LIST).exists():
            return []
        with translate_corruption_errors(path, "restore it from a copy, or delete it"):
            records = read_json(path, FORMATS["loop"])["deployments"]
            return convert_json(records, list[DeploymentRecord])

    def read_base_id(self) -> str | None:
        """Return the id of the deployment that the base bundle came from, if any."""
        with translate_corruption_errors(path := self.directory / BASE):
            base_id: str | None = read_manifest(path)["measured"].get(_ID_KEY)
            return base_id

    def get_bundle_path(self, record: DeploymentRecord) -> Path:
        """Return the path of a deployed bundle until its trial is concluded."""
        return self.directory / f"deployed-{record.id}.edgeq"

    def is_pending(self, record: DeploymentRecord) -> bool:
        """Return whether the latest `record` still needs its trial."""
        return not record.is_rolled_back and self.get_bundle_path(record).exists()

    def get_state(self, record: DeploymentRecord) -> DeploymentState:
        """Return the state of the latest `record`."""
        if record.is_rolled_back:
            return "rolled back"
        if self.is_pending(record):
            return "pending"
        return "kept" if self.read_base_id() == record.id else "rejected"

    def read_policy_graph(self, record: DeploymentRecord) -> Graph:
        """Return the acting graph of a pending deployment, and load nothing else of its bundle."""
        path = self.get_bundle_path(record)
        with translate_corruption_errors(path), BoundedZip(path, MAX_BYTES) as archive:
            # A corrupt member would otherwise be found only once the bundle is the base.
            check_integrity(archive.testzip() is None, "checksum mismatch")
            is_int8 = "policy_int8.onnx" in archive.namelist()
            return Graph(archive.read("policy_int8.onnx" if is_int8 else "policy.onnx"), {})

    # For `edgeq deploy`, which may run beside the loop.

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Wait for other calls of `add` and `mark_rolled_back`, and exclude them."""
        # Read-only, since another user may own the file.
        with open(os.open(self.directory / _LOCK, os.O_RDONLY | os.O_CREAT, 0o644), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def add(
        self, bundle: Bundle, name: str, base: Model, changes: tuple[MemoryChange, MemoryChange]
    ) -> None:
        """Make `bundle` the only pending deployment, with the `changes` to act and to learn."""
        records, digests = self.read_records(), [compute_digest(bundle), compute_digest(base)]
        record = DeploymentRecord(os.urandom(8).hex(), name, digests, *changes)
        bundle = replace(bundle, measured=bundle.measured | {_ID_KEY: record.id})
        write_bundle(bundle, self.get_bundle_path(record))
        self._write_records([*records, record])

    def mark_rolled_back(self) -> None:
        """Undo the latest deployment. If it was kept, `apply_rollback` completes that."""
        *earlier, latest = self.read_records()
        self._write_records([*earlier, replace(latest, is_rolled_back=True)])

    def _write_records(self, records: list[DeploymentRecord]) -> None:
        content = {"format": FORMATS["loop"], "deployments": [*map(asdict, records)]}
        write_json(self.directory / _LIST, content)
        for path in self.directory.glob(f"deployed-{'[0-9a-f]' * 16}.edgeq"):
            if records[-1].is_rolled_back or path != self.get_bundle_path(records[-1]):
                path.unlink(missing_ok=True)

    # For the holder of the loop's lock.

    def commit(self, record: DeploymentRecord, checkpoint: Path | None) -> None:
        """Make a pending bundle the base, and keep the old one and its `checkpoint` for a rollback.

        Raises:
            OSError: The disk is full, or the deployment was withdrawn. The base is unchanged.
        """
        if checkpoint is not None:
            copy_atomically(checkpoint, self.directory / PREVIOUS_CHECKPOINT)
        copy_atomically(self.directory / BASE, self.directory / PREVIOUS_BASE)
        self._replace_base(self.get_bundle_path(record))

    def find_rollback(self, base_id: str | None) -> DeploymentRecord | None:
        """Return the deployment of the base bundle, whose id is `base_id`, if it must be undone."""
        undone = (each for each in self.read_records() if each.is_rolled_back)
        return next((record for record in undone if record.id == base_id), None)

    def apply_rollback(self) -> None:
        """Restore the previous base bundle, if the current one has been rolled back."""
        if self.find_rollback(self.read_base_id()):
            self._replace_base(self.directory / PREVIOUS_BASE)

    def _replace_base(self, source: Path) -> None:
        source.replace(self.directory / BASE)
        sync_directory(self.directory)
