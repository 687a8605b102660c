"""From an opened Gymnasium environment to its task."""

from dataclasses import replace

import gymnasium
import numpy as np

from edgeq.envs.action_spaces import describe_actions
from edgeq.envs.base import Task
from edgeq.envs.construction import Env, iterate_wrappers
from edgeq.envs.observations import describe_observations
from edgeq.envs.options import EnvOptions
from edgeq.utils.arrays import Array
from edgeq.utils.errors import require


def describe_task(
    name: str,
    env: Env,
    options: EnvOptions,
    stored: Task | None,
    rendered: Array | None,
    *,
    full_frames: bool,
) -> Task:
    """Validate the spaces of `env`, and return its task.

    Args:
        name: The environment's name.
        env: The opened environment.
        options: The user's choices, completed from `stored`.
        stored: The task of the model or the demonstrations that frames must match, if any.
        rendered: An image from `render()`, if those replace the observations.
        full_frames: Whether frames are gray and 210x160.

    Raises:
        EdgeqError: A space is unsupported, or conflicts with `options` or `stored`.
    """
    actions, space = describe_actions(name, env, options.action_bins), env.observation_space
    if rendered is None:
        _refuse_frame_stacks(name, env)
    else:
        space = gymnasium.spaces.Box(0, 255, rendered.shape, np.uint8)
    choices = replace(options.observations, color=False) if full_frames else options.observations
    trained = (stored.layout, stored.picture_shape[:2]) if stored else (None, None)
    image_shape, layout = describe_observations(name, space, choices, *trained)
    if full_frames:
        layout = replace(layout, sensors=())  # the flat network has no input for them
    repeat, rate = options.action_repeat or 1, env.metadata.get("render_fps")
    return Task(
        env=name,
        picture_shape=image_shape,
        action_repeat=repeat,
        step_seconds=repeat / float(rate) if rate else None,
        full_frames=full_frames,
        layout=layout,
        env_args=options.env_args,
        render=rendered is not None,
        is_atari=False,
        **actions,
    )


def _refuse_frame_stacks(name: str, env: Env) -> None:
    shape = env.observation_space.shape
    if shape and (len(shape) == 2 or (len(shape) == 3 and shape[0] > 4 >= shape[2])):
        return  # an outer wrapper has merged the stack into one image
    stacker = gymnasium.wrappers.FrameStackObservation
    require(
        not any(isinstance(wrapper, stacker) for wrapper in iterate_wrappers(env)),
        f"{name} observes frame stacks{f' of shape {shape}' if shape else ''}; remove its "
        "FrameStackObservation wrapper, since edgeq stacks frames itself",
    )
