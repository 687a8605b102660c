"""The directory of `run --out`: its base bundle, options, checkpoints and deployments."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from edgeq.envs.base import Task
from edgeq.storage.bundle import Bundle, read_bundle
from edgeq.storage.checkpoints import Checkpoint, read_checkpoint_file
from edgeq.storage.deployments import BASE as BASE
from edgeq.storage.deployments import PREVIOUS_CHECKPOINT, Deployments
from edgeq.storage.directory import LearningDirectory
from edgeq.storage.migrations import FORMATS
from edgeq.storage.model import read_task
from edgeq.utils.deserialize import check_integrity, convert_json, translate_corruption_errors
from edgeq.utils.errors import require
from edgeq.utils.files import copy_atomically, mark_newest, write_json
from edgeq.utils.host import describe_machine

STATUS = "status.json"
BASE_ID_KEY = "base_id"  # in a report: `Deployments.read_base_id` at that time


class LoopDirectory(LearningDirectory):
    """The directory of a loop at `path`. Reading raises `EdgeqError` if it is corrupt."""

    DESCRIPTION, KIND = "loop.json", "loop"

    @property
    def deployments(self) -> Deployments:
        """The models that were deployed to it."""
        return Deployments(self.path)

    def begin(self, bundle: Path, demos: Path | None) -> None:
        """Copy the base `bundle` and any `demos` into a new directory."""
        self.mark_pending(BASE)
        copy_atomically(bundle, self.path / BASE)
        self.keep_demos(demos)

    def describe(
        self, task: Task, options: dict[str, Any], *, saved: bool = False, learns: bool = True
    ) -> None:
        """Store `task`, `options`, whether a checkpoint was `saved`, and whether it `learns`."""
        stored = self.exists() and (
            self.read_task(),
            self.read_options(),
            self.read_description()["saved"],
            self.read_learns(),
        )
        if stored != (task, options, saved, learns):
            content = {"format": FORMATS[self.KIND], "task": asdict(task), "options": options}
            content |= {"saved": saved, "learns": learns, "host": describe_machine()}
            write_json(self.path / self.DESCRIPTION, content)
            self.clear_pending()

    def touch(self) -> None:
        """Make this loop the newest model, which commands default to."""
        (self.path / self.DESCRIPTION).touch()
        mark_newest(self.path / self.DESCRIPTION)

    def read_task(self) -> Task:
        """Return the task of the latest start."""
        with translate_corruption_errors(self.path):
            return read_task(self.read_description())

    def read_options(self) -> dict[str, Any]:
        """Return the options that differ from the defaults, as JSON values."""
        with translate_corruption_errors(self.path):
            return convert_json(self.read_description()["options"], dict[str, Any])

    def read_learns(self) -> bool:
        """Return whether the latest start was with `--learn`, as all were before format 3."""
        with translate_corruption_errors(self.path):
            return convert_json(self.read_description().get("learns", True), bool)

    def read_checkpoint(self) -> Checkpoint | None:
        """The newest checkpoint, or None if the loop has never saved. A deleted one is refused.

        Its arrays and its reward scale are always those of the current base bundle.
        """
        with translate_corruption_errors(self.path):
            saved = self.read_description()["saved"]
            # Where that is unknown, the status tells: one was written with every checkpoint.
            saved = (self.path / STATUS).exists() if saved is None else convert_json(saved, bool)
        checkpoint = self.open_checkpoints().read_newest()
        require(
            checkpoint or not saved,
            f"the checkpoints of {self.path} are missing; restore its checkpoints directory, "
            f"or start again from {self.path / BASE} with another --out",
        )
        return checkpoint and self._match_to_base(checkpoint)

    def _match_to_base(self, checkpoint: Checkpoint) -> Checkpoint:
        """Replace what `checkpoint` holds of a model that has been replaced since its save."""
        if _get_base_id(checkpoint) == (base_id := self.deployments.read_base_id()):
            return checkpoint
        arrays_path, reward_scale = None, None
        previous = read_checkpoint_file(self.path / PREVIOUS_CHECKPOINT)
        if previous and _get_base_id(previous) == base_id:  # after a rollback
            arrays_path, reward_scale = previous.path, previous.read_counters().reward_scale
        counters = asdict(replace(checkpoint.read_counters(), reward_scale=reward_scale))
        notes = checkpoint.notes | {"counters": counters}
        return checkpoint._replace(notes=notes, arrays_path=arrays_path)

    def load_base(self) -> Bundle:
        """Load the loop's first bundle, or the latest that was kept, under the loop's task."""
        bundle, task = read_bundle(self.path / BASE), self.read_task()
        with translate_corruption_errors(self.path):
            matches = bundle.task.has_actions_of(task)
            matches &= bundle.task.observation_spec == task.observation_spec
            check_integrity(matches, "its task is not its bundle's")
        return replace(bundle, task=task)


def _get_base_id(checkpoint: Checkpoint) -> object:
    with translate_corruption_errors(checkpoint.path):
        return checkpoint.notes["report"].get(BASE_ID_KEY)
