"""`edgeq export`: one bundle or one ONNX file, with the measurements of each precision."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from edgeq.conversion.measuring import measure_bundle
from edgeq.envs.base import Task
from edgeq.envs.factory import EnvFactory
from edgeq.envs.options import pop_connection_options
from edgeq.envs.safety import SafetyOptions
from edgeq.inference.loading import load_bundle, load_incumbent, load_task
from edgeq.online.selftest import compute_expected_values
from edgeq.replay import ReplayBuffer
from edgeq.storage.bundle import SUFFIX, Bundle, is_bundle, write_bundle
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.resolve import find_model, find_run, require_standalone
from edgeq.storage.run_directory import RunDirectory
from edgeq.utils.errors import require, require_choice, translate_missing_extras
from edgeq.utils.files import StrPath, require_replaceable, reserve_output_file
from edgeq.utils.progress import ProgressCallback, ignore_progress

_ONNX_SUFFIX = ".onnx"
_ACTION_FIELDS = ["actions", "unwrapped_actions", "first_action", "action_grid"]
_ACTION_FIELDS += ["forbidden", "safe_action", "safe_values"]

_Measure = Callable[[Bundle, ReplayBuffer], dict[str, Any]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """The result of `export`.

    Args:
        path: The bundle or the ONNX file.
        bytes: Its file size.
        measured: Each precision's size, latency, agreement and scores, as in the manifest.
        random_scores: Episode scores of a random policy, from the start of training.
    """

    path: Path
    bytes: int
    measured: dict[str, Any]
    random_scores: list[float]


def export(
    run: StrPath | None = None,
    *,
    int8: bool = False,
    format: str | None = None,
    out: StrPath | None = None,
    env: str | None = None,
    episodes: int = 10,
    seed: int = 0,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Export:
    """Write the newest checkpoint of a run or a loop as a bundle or an ONNX file, and measure it.

    Args:
        run: A run or loop directory, or for `onnx` also a bundle. Default: the newest here.
        int8: Whether to add an int8 policy, which the device then acts with.
        format: `bundle`, or `onnx` for other runtimes: one int8 graph in QDQ form, with static
            shapes and the preprocessing inside. Default: `onnx` if `out` ends in `.onnx`.
        out: The file to write. Default: a new one under `runs/`.
        env: The environment to score in. Default: the model's, unless that needs an import.
        episodes: Episodes to score each precision on, or 0 for none.
        seed: The seed of the scoring and of the latency sample.
        progress: Called with the work done, the total and a note.
        **options: `env_args`, `pixel_format` and the safety options, as for `evaluate`. The file
            stores `safe_action` and `forbid`, and an ONNX file takes images in `pixel_format`. The
            others apply only to the scoring.

    Raises:
        EdgeqError: `run` is missing or damaged, `out` may not be replaced, or `env` does not match.
    """
    connection = pop_connection_options(options)
    safety = SafetyOptions(**options)
    require(episodes >= 0, f"episodes must be 0 or more, not {episodes}")
    is_onnx = _choose_format(format, out) == "onnx"
    source = find_model(run) if is_onnx else find_run(run)
    require(
        is_onnx or LoopDirectory(source).exists() or RunDirectory(source).exists(),
        f"{source} is not a run; name a directory that `edgeq train` or `edgeq run --learn` wrote",
    )
    task = load_task(source)
    if task.needs_import and env is None and episodes:
        log.warning(f"Not scoring: to let edgeq import {task.env!r}, pass it with --env")
        episodes = 0
    env_factory = EnvFactory(env, connection, task, safety)
    if episodes:
        with closing(env_factory.open()) as envs:  # report a mismatch before the slow tracing
            task = replace(task, **{name: getattr(envs.task, name) for name in _ACTION_FIELDS})
    else:
        task = safety.constrain(task)

    def measure(bundle: Bundle, replay: ReplayBuffer) -> dict[str, Any]:
        return measure_bundle(bundle, replay, env_factory, episodes, seed, progress)

    if is_onnx:
        return _export_onnx(source, task, out, connection["pixel_format"], measure)
    return _export_bundle(source, task, out, int8, measure)


def _choose_format(name: str | None, out: StrPath | None) -> str:
    """Return the format to write, after checking that it may replace `out`."""
    suffix = "" if out is None else Path(out).suffix.lower()
    name = name or ("onnx" if suffix == _ONNX_SUFFIX else "bundle")
    require_choice("format", name, ("bundle", "onnx"))
    if out is None:
        return name
    require_standalone(Path(out))
    if name == "bundle":
        require_replaceable(Path(out), "a readable bundle", is_bundle)
        return name
    require(suffix != SUFFIX, f"{out} would be taken for a bundle; end --out in {_ONNX_SUFFIX}")
    with translate_missing_extras("--format onnx"):
        from edgeq.conversion.onnx_file import is_onnx_export
    require_replaceable(Path(out), "an earlier ONNX export", is_onnx_export)
    return name


def _export_bundle(
    source: Path, task: Task, out: StrPath | None, int8: bool, measure: _Measure
) -> Export:
    with reserve_output_file(out, source.resolve().name + "-int8" * int8, SUFFIX) as path:
        is_loop = LoopDirectory(source).exists()
        bundle, replay = _bundle_loop(source, int8) if is_loop else _bundle_run(source, int8)
        bundle = replace(bundle, task=task)
        measured = bundle.measured | measure(bundle, replay)
        arrays = bundle.arrays | compute_expected_values(bundle)
        write_bundle(replace(bundle, arrays=arrays, measured=measured), path)
    return Export(path, path.stat().st_size, measured, bundle.random_scores)


def _export_onnx(
    source: Path, task: Task, out: StrPath | None, pixel_format: str | None, measure: _Measure
) -> Export:
    with translate_missing_extras("--format onnx"):
        from edgeq.conversion.camera_graph import Camera
        from edgeq.conversion.onnx_file import write_onnx_file
        from edgeq.conversion.qdq_graph import build_qdq_graph
    camera = Camera.of(task, pixel_format)
    name = source.resolve().name.removesuffix(SUFFIX)
    with reserve_output_file(out, name, _ONNX_SUFFIX) as path:
        is_run = RunDirectory(source).exists()
        bundle, replay = _bundle_run(source, int8=True) if is_run else _load_quantized(source)
        graphs = bundle.graphs | {"policy_int8": build_qdq_graph(bundle)}
        measured = measure(replace(bundle, task=task, graphs=graphs), replay)
        write_onnx_file(graphs["policy_int8"], task, camera, path)
    return Export(path, path.stat().st_size, measured, bundle.random_scores)


def _load_quantized(source: Path) -> tuple[Bundle, ReplayBuffer]:
    """Load a bundle or a loop's incumbent. One in fp32 is calibrated on its stored play."""
    replay = _create_stored_replay(bundle := load_bundle(source))
    if "int8" in bundle.precisions:
        return bundle, replay
    with translate_missing_extras("quantizing an fp32 model"):
        from edgeq.conversion.bundling import quantize_policy
    specs = bundle.task.observation_spec, bundle.task.action_spec
    graphs, arrays = quantize_policy(bundle.settings, *specs, bundle.graphs["policy"], replay)
    return replace(bundle, graphs=bundle.graphs | graphs, arrays=arrays), replay


def _bundle_run(source: Path, int8: bool) -> tuple[Bundle, ReplayBuffer]:
    with translate_missing_extras("exporting a run"):
        from edgeq.conversion.bundling import bundle_run
    return bundle_run(RunDirectory(source), int8)


def _bundle_loop(source: Path, int8: bool) -> tuple[Bundle, ReplayBuffer]:
    """Bundle a loop's incumbent in the precision that it acted in, without torch."""
    bundle = load_incumbent(LoopDirectory(source))
    if bundle.graphs["policy"] == LoopDirectory(source).load_base().graphs["policy"]:
        log.info("The loop acts with the weights that it began with, so the bundle has those")
    require(
        "int8" in bundle.precisions or not int8,
        f"{source} began from an fp32 bundle, which has no int8 graph; export it without --int8",
    )
    return bundle, _create_stored_replay(bundle)


def _create_stored_replay(bundle: Bundle) -> ReplayBuffer:
    frame_shape = bundle.task.observation_spec.frame_shape
    replay = ReplayBuffer(10_000, window=bundle.settings.window, frame_shape=frame_shape)
    for actions, step in bundle.read_stored_steps():
        replay.add(step.frames, actions, first=step.first)
    return replay
