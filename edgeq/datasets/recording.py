"""`edgeq demos record`."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeq.datasets.info import Demos, demos_info
from edgeq.envs.base import Task
from edgeq.envs.factory import EnvFactory, choose_env_count
from edgeq.envs.safety import SafetyOptions
from edgeq.inference.loading import load_model
from edgeq.inference.session import QFunction
from edgeq.rl.acting import (
    EVAL_EPSILON,
    RandomStream,
    check_epsilon,
    create_rng,
    generate_random_steps,
    generate_steps,
)
from edgeq.rl.episodes import Episode, record_episodes
from edgeq.storage.demo_file import SUFFIX, DemoFile, DemoWriter
from edgeq.storage.demo_selection import require_matching_demos
from edgeq.storage.resolve import find_model
from edgeq.utils.errors import require, translate_missing_extras
from edgeq.utils.files import StrPath, lock_path, mark_newest, reserve_output_file, write_atomically
from edgeq.utils.host import get_cpu_count
from edgeq.utils.progress import ProgressCallback, ignore_progress
from edgeq.utils.signals import StopRequested, handle_stop_signals

log = logging.getLogger(__name__)


def record_demos(
    model: StrPath | None = None,
    *,
    keyboard: bool = False,
    random: bool = False,
    env: str | None = None,
    episodes: int = 10,
    out: StrPath | None = None,
    seed: int = 0,
    epsilon: float | None = None,
    noise: float = 0.0,
    full_frames: bool = False,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Demos:
    """Record whole episodes of a model, a person at the keyboard, or a random policy.

    Each episode is synced to disk when it ends. Ctrl-C ends the recording and keeps them.

    Args:
        model: A bundle, a run directory or a loop directory. Default, without `keyboard` or
            `random`: the newest in the working directory or `runs/`, or else the Pong bundle that
            ships with edgeq.
        keyboard: Record a person's key presses in a window. Requires the keyboard extra.
        random: Record a uniformly random policy.
        env: An Atari game, a Gymnasium id or `module:Id`. Default: that of the model or of the
            existing `out`, or else Pong. A `module:Id` must always be given.
        episodes: The number of episodes to add, 1 or more.
        out: The `.demos` file. An existing recording of the same task is appended to. Default: a
            new file in `runs/`.
        seed: Seeds the environments and the random actions; 0 or more.
        epsilon: The probability that the model chooses a random action. Default: 0.01, or 0 with
            `noise`.
        noise: The probability that a random action is executed while the model's choice is
            recorded, so that the file demonstrates recovery from mistakes.
        full_frames: Store every emulator frame at 210x160, for the flat network of `dink`.
        progress: Called with the recorded episode count, the total and a short note.
        **options: `sticky`, `delay`, `brightness`, `flicker`, `dead_band`, `hz`, `safe_action`,
            `forbid` and `step_timeout`, as for `evaluate`. With `keyboard`, `hz` defaults to the
            environment's own rate. Also `env_args`, `pixel_format`, `action_repeat`, `action_bins`,
            `render`, `image_key`, `color`, `frame_size` and `crop`, as for `train`; they default to
            those of the model or of the existing `out`.

    Returns:
        A `Demos` that describes the whole file.

    Raises:
        EdgeqError: An argument is invalid, the model or environment cannot be opened, `out` is an
            import, holds another task or is in use, or a step times out.
    """
    require(episodes >= 1, f"episodes must be 1 or more, not {episodes}")
    require(0 <= noise <= 1, f"noise must be from 0 to 1, not {noise}")
    require(not noise or not (keyboard or random), "noise requires a model; leave it out")
    if epsilon is None:
        epsilon = 0.0 if noise else EVAL_EPSILON
    check_epsilon(epsilon)
    require(keyboard + random + (model is not None) <= 1, "choose a model, --keyboard or --random")
    safety = SafetyOptions.pop_from(options)
    keyboard_hz = safety.finite_hz
    if keyboard:  # the window paces the steps, so that it reads the keys just before each
        safety = replace(safety, hz=None)
    path = None if keyboard or random else find_model(model)
    loaded = path and load_model(path)
    require(
        not loaded or not full_frames or loaded.task.full_frames,
        "the model was not trained on full frames; leave out --full-frames",
    )
    existing = DemoFile(Path(out)) if out is not None and Path(out).exists() else None
    origin = loaded or existing
    changes = options | {"full_frames": full_frames or None}
    factory = EnvFactory(env, changes, origin.task if origin else None, safety)
    copies = 1 if keyboard else choose_env_count(factory.name, episodes)
    with ExitStack() as stack:
        stop = stack.enter_context(handle_stop_signals())
        envs = factory.open(copies, threads=get_cpu_count(), renders=keyboard, scored=not keyboard)
        stack.enter_context(closing(envs))
        rng = create_rng(seed, RandomStream.RECORDING, len(existing.summaries) if existing else 0)
        recorded: Iterator[Episode]
        if keyboard:
            with translate_missing_extras("--keyboard"):
                from edgeq.datasets.keyboard import KeyboardWindow
            window = stack.enter_context(closing(KeyboardWindow(envs, keyboard_hz, stop)))
            recorded = itertools.islice(window.record_episodes(rng), episodes)
        else:
            if path and loaded:
                q_values = QFunction(loaded.get_policy_graph("fp32"))
                steps = generate_steps(envs, q_values, loaded.settings.window, epsilon, rng, noise)
                source = f"model {path.resolve().name}, epsilon {epsilon:g}"
                source += f", noise {noise:g}" if noise else ""
            else:
                steps, source = generate_random_steps(envs, rng), "random play"
            player = "random" if random else "model"
            recorded = record_episodes(steps, envs, episodes, source, player)
        target = stack.enter_context(reserve_output_file(out, envs.task.short_name, SUFFIX))
        writer = stack.enter_context(_open_for_append(target, envs.task))
        with suppress(StopRequested):
            for done, episode in enumerate(recorded, 1):
                if envs.copies == 1:  # the episode has ended, and syncing the file is slow
                    envs.pause()
                writer.add(episode)
                progress(done, episodes, f"episodes, last score {episode.summary.score:g}")
    mark_newest(target)
    return replace(demos_info(target), interrupted=stop.is_set)


@contextmanager
def _open_for_append(path: Path, task: Task) -> Iterator[DemoWriter]:
    if not path.exists():
        with write_atomically(path) as file:
            DemoWriter(file).describe(task, imported=False)
    with lock_path(path), path.open("r+b") as file:
        existing = DemoFile(path)
        require(not existing.was_imported, f"{path} is an import; choose another --out")
        require_matching_demos(existing, task, "choose another --out")
        require(
            str(existing.task) == str(task) and existing.task.has_actions_of(task),
            f"{path} holds {existing.task}, and this is {task}; choose another --out",
        )
        log.info(f"{'Adding to' if existing.summaries else 'Recording'} {path}: {task}")
        file.seek(existing.end)
        yield DemoWriter(file, len(existing.summaries))
