"""The choice of demonstrations for a run or a loop, and their compatibility with its task."""

import filecmp
import itertools
from collections.abc import Iterator
from pathlib import Path

from edgeq.config.settings import Settings
from edgeq.envs.base import Task
from edgeq.envs.layout import format_key
from edgeq.storage.demo_file import DemoFile
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.files import StrPath

_REDO = "import or record them"


def choose_demos(given: StrPath | None, stored_copy: Path | None) -> DemoFile | None:
    """Return the demonstrations to learn from, if any.

    Args:
        given: The file that the user named.
        stored_copy: Where a resumed directory keeps its copy, or None for a new directory.

    Raises:
        EdgeqError: The file is empty, or differs from the stored copy.
    """
    demos = None if given is None else DemoFile(Path(given))
    if stored_copy is not None:
        has_copy = stored_copy.exists()
        require(
            demos is None or (has_copy and filecmp.cmp(demos.path, stored_copy, shallow=False)),
            f"{stored_copy.parent} did not begin with the demonstrations that {given} holds now; "
            "leave --demos out to resume it, or choose another --out",
        )
        demos = DemoFile(stored_copy) if has_copy else None
    return demos and demos.require_episodes()


def require_matching_demos(demos: DemoFile, task: Task, fix: str | None = None) -> None:
    """Raise `EdgeqError` unless `demos` have the actions and frames of `task`.

    Experience may come from another camera than that of `task`.

    Args:
        demos: The demonstrations.
        task: The task that they are used for.
        fix: Ends the message. Default: how to make demonstrations that match.
    """
    mismatches = iterate_mismatches(demos.task, task)
    if not demos.is_experience:
        mismatches = itertools.chain(mismatches, _iterate_camera_mismatches(demos.task, task))
    if mismatch := next(mismatches, None):
        cause, default_fix = mismatch
        if demos.is_experience:  # a loop's frames cannot be made again with other options
            default_fix = "use the experience of a model with the same inputs and actions"
        raise EdgeqError(f"{demos.path} {cause}; {fix or default_fix}")


def require_matching_rewards(demos: DemoFile, settings: Settings) -> None:
    """Raise `EdgeqError` if `settings` need the true rewards, and `demos` have clipped ones."""
    require(
        settings.clip_rewards or settings.imitates or not demos.kind.has_clipped_rewards,
        f"{demos.path} has clipped rewards, and this model learns from unclipped ones; "
        "use a model with clip_rewards=true",
    )


def iterate_mismatches(recorded: Task, task: Task, name: str = "this") -> Iterator[tuple[str, str]]:
    """Yield each difference in actions and frames with its fix, the most basic first.

    Args:
        recorded: The task of the episodes, and the subject of each message.
        task: The task that they must match.
        name: What the messages call `task`.
    """
    replace_fix = f"use demonstrations of {task.env}"
    if recorded.is_other_environment(task):
        yield f"shows {recorded.env}, and {name} is {task.env}", replace_fix
    old_grid, grid = recorded.action_grid, task.action_grid
    if old_grid and grid and old_grid.levels != grid.levels:
        has_other_bins = grid.bins and grid.bins != old_grid.bins
        yield (
            f"has the action levels {old_grid.format_levels()} and {name} has "
            f"{grid.format_levels()}",
            f"{_REDO} with --action-bins {grid.bins}" if has_other_bins else replace_fix,
        )
    if not recorded.has_actions_of(task):
        yield (
            f"shows {recorded.env} with the actions {recorded.actions}, and {name} is {task.env} "
            f"with {task.actions}",
            replace_fix,
        )
    if recorded.full_frames != task.full_frames:
        yield (
            f"has frames of {recorded.observation_spec.size} and {name} network takes "
            f"{task.observation_spec.size}",
            f"{_REDO} {'with' if task.full_frames else 'without'} --full-frames",
        )
    yield from _compare_options(recorded, task, ("color", "frame_size"), name)
    # A user's wrapper of an Atari game skips frames itself, so its repeat is not comparable.
    if recorded.is_atari == task.is_atari:
        yield from _compare_options(recorded, task, ("action_repeat",), name)
    if recorded.layout.sensors != task.layout.sensors:
        yield (
            f"has {format_sensors(recorded)} and {name} has {format_sensors(task)}",
            "record them again with this model, or train a new one with --demos",
        )


def _iterate_camera_mismatches(recorded: Task, task: Task) -> Iterator[tuple[str, str]]:
    """Like `iterate_mismatches`, for what may differ between cameras that give the same frames."""
    yield from _compare_options(recorded, task, ("crop",), "this")
    if recorded.dead_band != task.dead_band:
        yield (
            f"has a dead band of {recorded.dead_band} and this has {task.dead_band}",
            "give both the same --dead-band",
        )
    if (old_size := recorded.picture_shape[:2]) != (size := task.picture_shape[:2]):
        yield (
            f"was made from images of size {old_size}, and {task.env} has {size}",
            "record them again",
        )


def _compare_options(
    recorded: Task, task: Task, keys: tuple[str, ...], name: str
) -> Iterator[tuple[str, str]]:
    old_options, options = _format_options(recorded), _format_options(task)
    for key in keys:
        if old_options[key] != options[key]:
            yield (
                f"was made with {old_options[key]} and {name} has {options[key]}",
                f"{_REDO} with {options[key]}",
            )


def _format_options(task: Task) -> dict[str, str]:
    """Return the command-line options that give the images and the action repeat of `task`."""
    layout = task.layout
    return {
        "color": "--color" if layout.color else "--gray",
        "frame_size": "--frame-size {1}x{0}".format(*layout.frame_size),
        "crop": "--crop {},{},{},{}".format(*layout.crop) if layout.crop else "no --crop",
        "action_repeat": f"--action-repeat {task.action_repeat}",
    }


def format_sensors(task: Task) -> str:
    """Return the key and the size of each sensor of `task`, for messages."""
    names = [
        f"{format_key(sensor.key)} ({sensor.size}"
        + ("" if sensor.one_hot_start is None else f", one-hot from {sensor.one_hot_start}")
        + ")"
        for sensor in task.layout.sensors
    ]
    return f"the sensors {', '.join(names)}" if names else "no sensors"
