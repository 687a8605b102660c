"""Loading a model from a bundle, a run directory or a loop directory."""

from dataclasses import replace
from pathlib import Path

from edgeq.envs.base import Task
from edgeq.inference.quantizer import GraphBuilder
from edgeq.rl.trainer import Counters
from edgeq.storage.bundle import SUFFIX, Bundle, read_bundle, read_bundle_task
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.model import Model
from edgeq.storage.run_directory import RunDirectory
from edgeq.utils.arrays import NamedArrays, select_by_prefix
from edgeq.utils.deserialize import translate_corruption_errors
from edgeq.utils.errors import require


def load_model(path: Path) -> Model:
    """Load the bundle, run or loop at `path`. Raises `EdgeqError` if it is missing or corrupt."""
    return RunDirectory(path).read() if RunDirectory(path).exists() else load_bundle(path)


def load_bundle(path: Path) -> Bundle:
    """Load the bundle at `path`, or a loop's incumbent. A run raises `EdgeqError`."""
    if LoopDirectory(path).exists():
        return load_incumbent(LoopDirectory(path))
    require(path.exists(), f"{path} does not exist; name a {SUFFIX} file or a run's directory")
    require(
        not RunDirectory(path).exists(),
        f"{path} is a run, and this needs a bundle; make one with `edgeq export --int8`",
    )
    require(path.is_file(), f"{path} holds no run; name a {SUFFIX} file or a run's directory")
    return read_bundle(path)


def load_task(path: Path) -> Task:
    """Return the task of the bundle, run or loop at `path`. Only a run is loaded whole."""
    if LoopDirectory(path).exists():
        return LoopDirectory(path).read_task()
    return read_bundle_task(path) if path.is_file() else load_model(path).task


def load_incumbent(loop: LoopDirectory) -> Bundle:
    """Return the incumbent of the newest checkpoint of `loop`, as a bundle without scores."""
    base, checkpoint = loop.load_base(), loop.read_checkpoint()
    with translate_corruption_errors(loop.path):
        counters = checkpoint.read_counters() if checkpoint else Counters()
        training_keys = ("steps", "updates", "training_seconds")
        measured = {name: base.measured[name] for name in training_keys}
        for name in ("steps", "updates"):
            base_count = base.measured.get(f"device_{name}", 0)
            measured[f"device_{name}"] = base_count + getattr(counters, name)
        incumbent = checkpoint.load_arrays("incumbent") if checkpoint else {}
        bundle = _replace_weights(base, incumbent) if incumbent else base
        scale = counters.reward_scale or base.reward_scale
        return replace(bundle, measured=measured, reward_scale=scale)


def _replace_weights(base: Bundle, incumbent: NamedArrays) -> Bundle:
    policy = base.graphs["policy"].with_values(select_by_prefix("weights", incumbent))
    graphs, arrays = base.graphs | {"policy": policy}, {}
    if "int8" in base.precisions:
        graphs["policy_int8"] = GraphBuilder.of(base).build(incumbent)
        calibration = {n: a for n, a in incumbent.items() if n.startswith("calibration/")}
        arrays = calibration | {n: a for n, a in base.arrays.items() if n in ("mixing", "plan")}
    return replace(base, graphs=graphs, arrays=arrays)
