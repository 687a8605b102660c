"""Whether a model can replace the one in a loop."""

from typing import Any

from edgeq.config.settings import Settings
from edgeq.envs.base import Task
from edgeq.storage.bundle import read_manifest
from edgeq.storage.loop_directory import BASE, LoopDirectory
from edgeq.storage.model import read_settings, read_task
from edgeq.utils.deserialize import translate_corruption_errors
from edgeq.utils.errors import require


def require_deployable(
    manifest: dict[str, Any], name: str, loop: LoopDirectory, task: Task, learns: bool
) -> Settings:
    """Return the settings of a bundle, if its frames and actions mean the same as a loop's.

    Args:
        manifest: The bundle's.
        name: Names the bundle in an error.
        loop: The loop's directory.
        task: The loop's task.
        learns: Whether the loop learns.

    Raises:
        EdgeqError: They differ. The message names the property and both values.
    """
    with translate_corruption_errors(name):
        model_task, settings = read_task(manifest), read_settings(manifest)
    require(
        not model_task.is_other_environment(task),
        f"{name} was trained on {model_task.env}, and {loop.path} runs {task.env}; "
        f"deploy a model trained on {task.env}",
    )
    actual, expected = _describe_interface(model_task), _describe_interface(task)
    if model_task.has_actions_of(task):
        del actual["the actions"]
    if model_task.is_atari != task.is_atari:  # a user's wrapper of a game skips frames itself
        del actual["the action repeat"], actual["the pooled image count"]
    for label, value in actual.items():
        _require_equal(name, loop, label, value, expected[label])
    require_learning_compatible(settings, name, loop, learns)
    unmasked = [action for action in model_task.forbidden if action not in task.forbidden]
    require(
        not unmasked,
        f"{name} never takes {','.join(unmasked)}, which {loop.path} allows; "
        f"restart the loop with --forbid {','.join([*task.forbidden, *unmasked])}",
    )
    return settings


def require_learning_compatible(
    settings: Settings, name: str, loop: LoopDirectory, learns: bool
) -> None:
    """Refuse a model with `settings` that does not suit the learner or the replay of `loop`.

    The other arguments are as for `require_deployable`.
    """
    require(
        settings.learns_on_device or not learns,
        f"{name} cannot learn on the device, and {loop.path} learns; deploy a feed-forward "
        "convolutional network, or restart the loop without --learn",
    )
    # Replay holds the rewards as the base model takes them, and outlasts a start without --learn.
    if learns or loop.open_checkpoints().exists():
        with translate_corruption_errors(loop.path / BASE):
            expected = read_settings(read_manifest(loop.path / BASE)).clip_rewards
        _require_equal(name, loop, "clip_rewards", settings.clip_rewards, expected)


def _require_equal(
    name: str, loop: LoopDirectory, label: str, actual: object, expected: object
) -> None:
    require(
        actual == expected,
        f"{name} has {label} {actual}, and {loop.path} has {expected}; "
        "train a model that matches, or start a new loop with another --out",
    )


def _describe_interface(task: Task) -> dict[str, object]:
    height, width = task.observation_spec.size
    return {
        "the actions": task.actions,
        "the frame size": f"{width}x{height}",
        "the color mode": "color" if task.observation_spec.color else "gray",
        "the crop": task.layout.crop,
        "the sensors": [tuple(vars(sensor).values()) for sensor in task.layout.sensors],
        "the action repeat": task.action_repeat,
        "the pooled image count": task.pooled_pictures,
    }
