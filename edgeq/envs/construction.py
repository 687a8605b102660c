"""Construction of one Gymnasium environment, with a one-line error for each usual failure."""

import copy
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import gymnasium

from edgeq.envs.base import MAX_EPISODE_FRAMES
from edgeq.utils.errors import EdgeqError, find_user_traceback, format_single_line, require

RENDER_MODE = "rgb_array"

Env = gymnasium.Env[Any, Any]


@contextmanager
def import_from_working_directory() -> Iterator[None]:
    """Put the working directory first in `sys.path` for the block, and last afterwards.

    A console script does not have it in `sys.path`.
    """
    added = [os.getcwd()] if os.getcwd() not in sys.path else []
    sys.path[:0] = added
    try:
        yield
    finally:
        for directory in added:
            sys.path.remove(directory)
            sys.path.append(directory)


def make_env(
    name: str, env_args: Mapping[str, Any], *, render: bool = False, scored: bool = False
) -> Env:
    """Construct the environment `name`, a Gymnasium id or `module:Id`.

    Args:
        name: The environment.
        env_args: The keyword arguments of its constructor.
        render: Whether `render()` must return images.
        scored: Whether to give episodes a time limit if they have none.

    Raises:
        EdgeqError: The name, its module or an argument is invalid.
    """
    require(
        ":" not in name or re.fullmatch(r"\w[\w.]*(?<!\.py):[^:]+", name),
        f"{name!r} is not module:Id; for robots/arm.py write robots.arm:Arm-v0",
    )
    # A copy, since a constructor may modify a list or a table.
    arguments = copy.deepcopy({"disable_env_checker": True, **env_args})
    if render:
        require(
            arguments.setdefault("render_mode", RENDER_MODE) == RENDER_MODE,
            f"--render needs render_mode={RENDER_MODE}; leave out --env-arg render_mode",
        )
    try:
        with (
            import_from_working_directory() if ":" in name else nullcontext(),
            warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        ):
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
            env: Env = gymnasium.make(name, **arguments)
    except (gymnasium.error.Error, ImportError, SyntaxError) as error:
        raise EdgeqError(
            f"cannot open {name}: {format_single_line(error.__cause__ or error)}"
        ) from None
    except TypeError as error:
        raise _explain_type_error(name, error, env_args) from None
    if scored and (env.spec is None or env.spec.max_episode_steps is None):
        env = gymnasium.wrappers.TimeLimit(env, MAX_EPISODE_FRAMES)
    return env


def _explain_type_error(name: str, error: TypeError, env_args: Mapping[str, Any]) -> BaseException:
    """Gymnasium replaces a constructor's TypeError with one that lacks the user's traceback."""
    cause = error.__cause__
    message = f"cannot open {name}: {format_single_line(cause or error)}"
    # A constructor may forward its keywords, so this is checked before the traceback.
    if unexpected := re.search(r"unexpected keyword argument '(\w+)'", str(cause or error)):
        if unexpected[1] in env_args:
            return EdgeqError(f"{message}; leave out --env-arg {unexpected[1]}")
        if unexpected[1] == "render_mode":
            return EdgeqError(f"{message}; --render needs a constructor that takes it")
    if find_user_traceback(error):  # raised while the user's module was imported
        return error
    if cause and cause.__traceback__ and cause.__traceback__.tb_next:  # in the constructor's body
        return cause
    if missing := re.search(r"missing \d+ required .*", str(cause)):
        keys = re.findall(r"'(\w+)'", missing[0])
        message += "; add " + " ".join(f"--env-arg {key}=VALUE" for key in keys)
    return EdgeqError(message)


def iterate_wrappers(env: Env) -> Iterator[gymnasium.Wrapper[Any, Any, Any, Any]]:
    """Yield the wrappers of `env`, outermost first."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
