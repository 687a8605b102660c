"""Options that several commands share."""

import datetime
import math
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from edgeq.config.networks import NETWORKS
from edgeq.config.presentations import STATES
from edgeq.utils.errors import require
from edgeq.utils.units import MAX_MAGNITUDE

_NOT_SETTINGS = ("name", "out", "jobs", "cluster", "plan", "progress")

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


def option(name: str, metavar: str, value_type: type, help_text: str) -> Decorator:
    """Declare an option. It defaults to None, so that the Python function's default applies."""
    callback = _check_magnitude if value_type in (int, float) else None
    return click.option(name, metavar=metavar, type=value_type, help=help_text, callback=callback)


def _check_magnitude(context: click.Context, _: object, value: float | None) -> float | None:
    """Reject numbers that would overflow in a library. Infinity is valid, as for --hz."""
    if value is not None and not (abs(value) <= MAX_MAGNITUDE or abs(value) == math.inf):
        raise click.BadParameter(f"it must be a number of magnitude {MAX_MAGNITUDE:.0e} or less.")
    return value


def flag(name: str, help_text: str) -> Decorator:
    """Declare a Boolean flag that is None unless it is given."""
    return click.option(name, is_flag=True, default=None, help=help_text)


def format_choices(names: Iterable[str]) -> str:
    """Format `names` for help text. The first is the default."""
    default, *others, last = names
    return f"{', '.join([f'{default} (the default)', *others])} or {last}."


def path_argument(name: str) -> Decorator:
    """Declare an optional positional path."""
    return click.argument(name, required=False, type=Path)


def drop_unset(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` without the options that were not given."""
    return {name: value for name, value in arguments.items() if value is not None}


def settings(help_text: str) -> Decorator:
    """Declare the repeatable `--set`, which the command receives as the dict `changes`."""

    def parse(context: click.Context, _: object, values: tuple[str, ...]) -> dict[str, str]:
        changes = {}
        for setting in values:
            name, equals, value = (part.strip() for part in setting.partition("="))
            require(equals, f"--set takes NAME=VALUE, such as n_step=3, not {setting!r}")
            require(name not in _NOT_SETTINGS, f"{name} is not a setting, and --set cannot give it")
            changes[name] = value
        return changes

    return click.option(
        "--set", "changes", metavar="NAME=VALUE", multiple=True, callback=parse, help=help_text
    )


def _parse_env_args(
    context: click.Context, _: object, values: tuple[str, ...]
) -> dict[str, Any] | None:
    env_args = {}
    for argument in values:
        key, equals, text = (part.strip() for part in argument.partition("="))
        require(
            equals and key.isidentifier(),
            f"--env-arg takes KEY=VALUE, such as size=8 or 'config={{lanes=3}}', not {argument!r}",
        )
        env_args[key] = _parse_literal(text)
    return env_args or None


def _parse_literal(text: str) -> Any:
    """Return the value of a TOML literal, or else `text`."""
    if text in ("True", "False"):  # as strings, both would be true
        return text == "True"
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    return text if isinstance(value, datetime.date | datetime.time) else value


def connection(command: Command) -> Command:
    """Add the options of every command that opens an environment."""
    formats = "RGB, BGR, RGBA, BGRA, YUV420 or GRAY, as the camera delivers it."
    command = option("--pixel-format", "NAME", str, formats)(command)
    return click.option(
        "--env-arg",
        "env_args",
        metavar="KEY=VALUE",
        multiple=True,
        callback=_parse_env_args,
        help="A constructor argument: a TOML literal, or else a string. Repeatable.",
    )(command)


def inputs_and_outputs(command: Command) -> Command:
    """Add the options that define the frames and actions of a new model or recording."""
    for add_option in (
        option("--crop", "X,Y,W,H", str, "The region of the image to keep, in its own pixels."),
        option("--frame-size", "WxH", str, "The size of the network's image. Default: 84x84."),
        flag("--color/--gray", "Default: color if the image has it, except on Atari."),
        flag("--render", "Take the image from env.render(), in place of the observation."),
        option("--image-key", "KEY", str, "The entry of a Dict observation that is the image."),
        option("--action-bins", "N", int, "Levels for each dimension of a continuous action."),
        option("--action-repeat", "N", int, "Repeat each action N times, and sum the rewards."),
    ):
        command = add_option(command)
    return command


def shifts(command: Command) -> Command:
    """Add the distribution shifts and `--dead-band`."""
    for add_option in (
        option("--dead-band", "LEVELS", int, "Lossy: ignore pixel changes up to this size, 0-127."),
        option("--flicker", "P", float, "Probability that a frame is black."),
        option("--brightness", "LEVELS", int, "Gray levels added to each frame, -255 to 255."),
        option("--delay", "STEPS", int, "Steps before an action takes effect."),
        option("--sticky", "P", float, "Probability of repeating the previous action."),
    ):
        command = add_option(command)
    return command


def safety(command: Command) -> Command:
    """Add the fields of `SafetyOptions`."""
    for add_option in (
        option("--step-timeout", "S", float, "Timeout in seconds. Default: 60; 5 with --hz."),
        option("--forbid", "A,...", str, "Actions to mask, by name or index."),
        option(
            "--safe-action",
            "A",
            str,
            "Sent on a pause, stop or error: a name, or values such as 0,0,0.8. "
            "Default: STOP or NOOP.",
        ),
        option("--hz", "N", float, "Control rate in steps per second. Default: unlimited."),
    ):
        command = add_option(command)
    return command


augment = flag(
    "--augment/--no-augment",
    "Train with random brightness, contrast, noise and translation. Default: on, except on Atari.",
)
state = option("--state", "NAME", str, f"State representation: {format_choices(STATES)}")
buffer = option("--buffer", "N", str, "Replay capacity in transitions. Default: 50k.")
depth = option("--depth", "N", int, "Frames in a stack, or in a recurrent window. Default: 4.")
network = option("--network", "NAME", str, f"Architecture: {format_choices(NETWORKS)}")
out_run = option(
    "--out", "DIR", Path, "The run directory; resumed if it exists. Default: in runs/."
)
env = option(
    "--env",
    "ID",
    str,
    "An Atari game, a Gymnasium id or module:Id. Default: the model's, unless it is a module:Id.",
)
device = option("--device", "NAME", str, "Where torch runs: auto (the default), cpu, cuda or mps.")
seed = option("--seed", "N", int, "Random seed. The same seed gives the same result. Default: 0.")
epsilon = option("--epsilon", "P", float, "Probability of a random action. Default: 0.01.")
out_file = option("--out", "FILE", Path, "The file to write. Default: a new file in runs/.")
json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
