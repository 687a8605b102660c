"""`edgeq deploy`: gives a running or stopped loop a new model, or takes it back."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edgeq.inference.loading import load_bundle
from edgeq.online.compatibility import require_deployable, require_learning_compatible
from edgeq.online.footprint import (
    estimate_acting_change,
    estimate_learning_change,
    measure_learning_change,
)
from edgeq.online.learner import get_step_graph_name
from edgeq.online.options import read_loop_options
from edgeq.online.selftest import TOLERANCE, can_reduce_td_error, run_self_test
from edgeq.online.status import status
from edgeq.storage.bundle import Bundle, read_bundle, read_manifest
from edgeq.storage.deployments import BASE, PREVIOUS_BASE, DeploymentRecord, MemoryChange
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.resolve import find_loop
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.files import StrPath, decode_path_text, is_locked, lock_path
from edgeq.utils.units import MIB, format_size


@dataclass(frozen=True)
class Deployment:
    """The result of `deploy`.

    Attributes:
        path: The loop's directory.
        model: The file name of the model that was deployed or rolled back.
        state: "pending" until the loop has tested the model, or "rolled back". `status` shows the
            later states.
        running: Whether the loop is running. If not, it follows at its next start.
    """

    path: Path
    model: str
    state: str
    running: bool


def deploy(
    model: StrPath | None = None, loop_dir: StrPath | None = None, *, rollback: bool = False
) -> Deployment:
    """Put a model on trial against a loop's incumbent. The loop keeps its replay and its history.

    It returns at once. Unless the model does significantly worse, it becomes the loop's base policy
    and its learner's weights. It replaces an earlier deployment that is still pending.

    Args:
        model: A bundle with the loop's frames and actions. Its network, state presentation,
            precision and reward scale may differ. With `rollback`, leave it out.
        loop_dir: The loop's directory, the `out` of `run`. Default: the newest in the working
            directory.
        rollback: Whether to undo the latest deployment instead, without a trial.

    Returns:
        The loop, the model and its state.

    Raises:
        EdgeqError: The model does not match the loop, fails its self-test or does not fit in the
            loop's memory cap, or there is nothing to roll back. The loop is unchanged.
    """
    if rollback:
        require(model is None, "a rollback takes no model; name only the loop's directory")
        return _roll_back(find_loop(loop_dir))
    if model is None:
        raise EdgeqError("name the model to deploy, as in `edgeq deploy new.edgeq runs/loop`")
    path = Path(model)
    require(
        not LoopDirectory(path).exists(),
        f"{path} is a loop's directory; the first argument is a bundle, as `edgeq export` writes",
    )
    bundle, directory = load_bundle(path), find_loop(loop_dir)
    base, learns = directory.load_base(), directory.read_learns()
    require_deployable(read_manifest(path), str(path), directory, base.task, learns)
    _require_working(bundle, path, learns)
    acting, learning = estimate_acting_change(bundle, base), estimate_learning_change(bundle, base)
    if learns:
        paths = path, directory.path / BASE
        learning = measure_learning_change((bundle, base), paths, read_loop_options(directory))
    _require_memory(directory, path, learning if learns else acting)
    name = decode_path_text(path.name)
    with directory.deployments.lock():
        directory.deployments.add(bundle, name, base, (acting, learning))
    return Deployment(directory.path, name, "pending", is_locked(directory.path))


def _require_working(bundle: Bundle, path: Path, learns: bool) -> None:
    """Run its graphs in this process first, where a failure cannot stop the loop."""
    is_working = all(error <= TOLERANCE[name] for name, error in run_self_test(bundle).items())
    if learns:
        names = {get_step_graph_name(dense_only=dense_only) for dense_only in (False, True)}
        is_working = is_working and names <= bundle.graphs.keys() and can_reduce_td_error(bundle)
    require(is_working, f"{path} fails its self-test here; check it with `edgeq doctor`")


def _require_memory(
    directory: LoopDirectory,
    path: Path,
    change: MemoryChange,
    alternative: str = "deploy a smaller network",
) -> None:
    cap = read_loop_options(directory).memory_bytes
    min_cap = status(directory.path).memory.get("min_cap_bytes")
    if cap is not None and min_cap is not None:  # otherwise the loop checks it before the trial
        required_bytes = min_cap + sum(change)
        require(
            required_bytes <= cap,
            f"{path} does not fit in the --memory of {directory.path}, {format_size(cap)}; restart "
            f"the loop with {math.ceil(required_bytes / MIB) + 1}MiB, or {alternative}",
        )


def _require_restorable(directory: LoopDirectory, record: DeploymentRecord) -> None:
    """A previous bundle that the loop cannot load would stop it, and every restart too."""
    path = directory.path / PREVIOUS_BASE
    require(path.exists(), f"{path} is missing, so deploy the older model instead of --rollback")
    # The loop may have restarted with --learn or a lower --memory since it replaced that bundle.
    learns = directory.read_learns()
    require_learning_compatible(read_bundle(path).settings, str(path), directory, learns)
    if learns:
        _require_memory(directory, path, record.learning_change.negate())
    elif is_locked(directory.path):  # only a running loop holds both models
        _require_memory(directory, path, record.acting_change, "stop the loop first")


def _roll_back(directory: LoopDirectory) -> Deployment:
    deployments = directory.deployments
    require(deployments.read_records(), f"nothing has been deployed to {directory.path}")
    with deployments.lock():
        record = deployments.read_records()[-1]
        state = deployments.get_state(record)
        require(
            state in ("pending", "kept"),
            f"{record.name} was {state} already, so {directory.path} has nothing to roll back; "
            "deploy the model that you want",
        )
        if state == "kept":
            _require_restorable(directory, record)
        deployments.mark_rolled_back()
        if not (is_running := is_locked(directory.path)):
            # A loop that takes the lock first applies the rollback as it starts.
            with suppress(EdgeqError), lock_path(directory.path):
                deployments.apply_rollback()
    return Deployment(directory.path, record.name, "rolled back", is_running)
