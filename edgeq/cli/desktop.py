"""`train`, `distill` and `export`."""

from pathlib import Path
from typing import Any

import click

import edgeq
from edgeq.cli import options, summaries
from edgeq.cli.options import drop_unset, flag, option, path_argument
from edgeq.cli.output import print_result, show_progress
from edgeq.utils.errors import require

_SETTINGS = ("state", "buffer", "steps", "seed", "depth", "network", "storage", "augment")


@click.command()
@click.argument("env", required=False)
@click.option("--env", "env_option", metavar="ID", help="The same as ENV.")
@options.connection
@options.inputs_and_outputs
@options.augment
@options.state
@options.buffer
@option("--steps", "N", str, "Total agent steps. Default: the preset's.")
@options.seed
@option("--preset", "NAME", str, "fast (the default), strong, warm (with --demos), paper or dink.")
@option("--demos", "FILE", Path, "Demonstrations to prefill replay with.")
@option("--init", "MODEL", Path, "A bundle, run or loop whose weights the run starts from.")
@options.out_run
@options.device
@options.depth
@options.network
@option("--storage", "NAME", str, "Replay layout: compressed (the default), frames or states.")
@options.settings("Any other setting, such as n_step=3.")
@options.safety
@options.shifts
@options.json
def train(as_json: bool, changes: dict[str, Any], env_option: str | None, **arguments: Any) -> int:
    """Train a DQN, or resume one.

    ENV is an Atari game, a Gymnasium id, or module:Id for your own. Default: Pong, or
    that of the demonstrations.
    """
    from edgeq.config.settings import parse_changes

    require(not (env_option and arguments["env"]), "name the environment once: as ENV, or --env")
    arguments["env"] = env_option or arguments["env"]
    changes = {name: arguments.pop(name) for name in _SETTINGS} | changes
    parse_changes(changes)  # report an invalid setting before the slow import of torch
    with show_progress() as progress:
        result = edgeq.train(**drop_unset(arguments), **changes, progress=progress)
    print_result(result, as_json, summaries.format_training)
    return 130 if result.interrupted else 0


@click.command()
@click.argument("teacher", type=Path)
@options.network
@options.state
@options.depth
@options.augment
@options.buffer
@option("--steps", "N", str, "The student's steps. Default: 240k.")
@options.seed
@options.env
@options.connection
@options.inputs_and_outputs
@options.out_run
@options.device
@options.settings("Any other setting, such as action_history=true.")
@options.safety
@options.shifts
@options.json
def distill(as_json: bool, changes: dict[str, Any], **arguments: Any) -> int:
    """Train another network on a model's action values.

    TEACHER is a bundle, a run, a loop's directory, or the .zip of a Stable-Baselines3 DQN or PPO.
    Such an agent needs --env, and the input options describe what it was trained on.
    """
    with show_progress() as progress:
        result = edgeq.distill(**drop_unset(arguments) | changes, progress=progress)
    print_result(result, as_json, summaries.format_training)
    return 130 if result.interrupted else 0


@click.command()
@path_argument("run")
@flag("--int8", "Add an int8 policy, which becomes the bundle's default.")
@option("--format", "NAME", str, "bundle (the default), or onnx: one int8 file for other runtimes.")
@options.out_file
@options.env
@options.connection
@option("--episodes", "N", int, "Episodes to score each precision on; 0 skips it. Default: 10.")
@options.seed
@options.safety
@options.json
def export(as_json: bool, **arguments: Any) -> None:
    """Write a run as a bundle or an ONNX file, and compare int8 with fp32.

    RUN is a directory that `train` or `run --learn` wrote, or for onnx also a bundle.
    Default: the newest here.
    """
    with show_progress() as progress:
        result = edgeq.export(**drop_unset(arguments), progress=progress)
    print_result(result, as_json, summaries.format_export)
