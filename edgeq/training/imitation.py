"""`edgeq imitate`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeq.config.presets import get_imitation_preset_name
from edgeq.config.settings import NETWORK_FIELDS
from edgeq.envs.factory import CONDITIONS
from edgeq.envs.options import ENV_OPTIONS
from edgeq.inference.loading import load_model
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.resolve import find_demos, find_newest_run
from edgeq.storage.run_directory import CLONED, RunDirectory
from edgeq.training.experts import find_expert
from edgeq.training.job import TrainingJob, TrainingResult
from edgeq.utils.errors import require, require_choice
from edgeq.utils.files import StrPath, create_output_directory
from edgeq.utils.progress import ProgressCallback, ignore_progress


def imitate(
    method: str = "bc",
    *,
    demos: StrPath | None = None,
    expert: Any = None,
    start: StrPath | None = None,
    env: str | None = None,
    preset: str | None = None,
    out: StrPath | None = None,
    progress: ProgressCallback = ignore_progress,
    **changes: Any,
) -> TrainingResult:
    """Learn a policy from demonstrations or from an expert, or resume the run in `out`.

    Args:
        method: `bc` clones `demos`. `dagger` improves a clone with the labels of `expert`.
        demos: A `.demos` file. Default: the newest here, or for DAgger that of its clone.
        expert: A model's path, `module:name`, a Stable-Baselines3 model, or a callable from the
            environment's own observation to the index of a Discrete action, or to the values of
            any other. Default: the newest bundle.
        start: DAgger's clone. Default: a new clone of `demos`, or else the newest clone here.
        env: The environment. Default: that of the demonstrations.
        preset: `fast` (the default), or `dink` for that paper's flat network.
        out: The run's directory. Default: a new one in `runs/`.
        progress: Called with the rounds done, the total and a short note.
        **changes: As for `train`. The demonstrations or `start` define the inputs and outputs.

    Raises:
        EdgeqError: An argument is invalid, or the inputs do not match the environment.
    """
    require_choice("method", method, ("bc", "dagger"))
    require_choice("preset", preset or "fast", ("fast", "dink"))
    resuming = out is not None and RunDirectory(Path(out)).exists()
    # A resumed run keeps its own, unless one is typed.
    preset_name = (
        None
        if resuming and not preset
        else get_imitation_preset_name(method, flat=preset == "dink")
    )
    if out is not None and resuming:
        stored_method = RunDirectory(Path(out)).read_method()
        require(stored_method == method, f"{out} holds a {stored_method} run; choose another --out")
    if method == "bc":
        require(expert is None and start is None, "only dagger takes an expert or a start")
        demos = demos if resuming else find_demos(demos)
        return TrainingJob(env, preset_name, out, demos, changes).execute(progress)

    loaded_expert = find_expert(expert)
    if resuming:
        return TrainingJob(env, preset_name, out, demos, changes, expert=loaded_expert).execute(
            progress
        )
    if (
        out is not None
        and start is None
        and (clone_directory := RunDirectory(Path(out, CLONED))).exists()
    ):
        demos = demos or clone_directory.demos
    start = start or (None if demos else find_newest_run("bc"))
    if start is None:
        demos = find_demos(demos)
        TrainingJob(env, preset_name, out, demos, changes, expert=loaded_expert).check_task()
        out = out or create_output_directory(f"{DemoFile(demos).task.short_name}-dagger")
        shared: dict[str, Any] = {
            name: changes.get(name)
            for name in (
                *NETWORK_FIELDS,
                *CONDITIONS,
                *ENV_OPTIONS,
                "seed",
                "device",
                "safe_action",
                "forbid",
                "hz",
                "step_timeout",
            )
        }
        start = Path(out, CLONED)
        clone = imitate(demos=demos, env=env, preset=preset, out=start, progress=progress, **shared)
        if clone.interrupted:
            return replace(clone, path=Path(out), method=method)
    if demos is None and RunDirectory(Path(start)).demos.exists():
        demos = RunDirectory(Path(start)).demos
    cloned = load_model(Path(start))
    return TrainingJob(
        env, preset_name, out, demos, changes, start=cloned, expert=loaded_expert
    ).execute(progress)
