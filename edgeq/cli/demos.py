"""`demos` and `imitate`."""

from pathlib import Path
from typing import Any

import click

import edgeq
from edgeq.cli import options, summaries
from edgeq.cli.demo_summary import format_demos
from edgeq.cli.options import drop_unset, flag, option, path_argument
from edgeq.cli.output import print_result, show_progress

_full_frames = flag("--full-frames", "Store every frame at 210x160, for the `dink` preset.")


@click.group(invoke_without_command=True)
@click.pass_context
def demos(context: click.Context) -> None:
    """Record, import, export and inspect demonstrations."""
    if context.invoked_subcommand is None:
        print(context.get_help())


@demos.command("import")
@click.argument("paths", metavar="PATH...", type=Path, nargs=-1, required=True)
@options.out_file
@option("--env", "ID", str, "The Atari game to import, or a Minari dataset's environment.")
@options.connection
@options.inputs_and_outputs
@option("--top", "N", int, "Keep the N highest-scoring episodes. Default: all.")
@option("--min-score", "SCORE", float, "Keep only episodes with at least this score.")
@option("--search", "N", int, "Logs without screens to reconstruct thoroughly. Default: best 15.")
@_full_frames
@options.json
def import_(as_json: bool, paths: tuple[Path, ...], **arguments: Any) -> None:
    """Import a loop's replay, or a dataset.

    PATH is a loop's directory, running or stopped; the Atari Grand Challenge as a directory, a tar
    or a zip; a Minari directory or local id; or a .demos file to select from. Several loops and
    .demos files are pooled.

    The input options apply to Minari, whose steps must already include any --action-repeat.
    """
    with show_progress() as progress:
        result = edgeq.import_demos(*paths, **drop_unset(arguments), progress=progress)
    print_result(result, as_json, format_demos)


@demos.command()
@path_argument("model")
@flag("--keyboard", "Record your key presses in a window, by default at the environment's rate.")
@flag("--random", "Record a uniformly random policy.")
@options.env
@options.connection
@option("--episodes", "N", int, "Episodes to record. Default: 10.")
@option("--out", "FILE", Path, "Appended to if it exists. Default: a new file in runs/.")
@options.seed
@option("--epsilon", "P", float, "Probability of a random action. Default: 0.01; 0 with --noise.")
@option(
    "--noise",
    "P",
    float,
    "Probability of executing a random action while recording "
    "the model's, to demonstrate recovery. Try 0.1. Default: 0.",
)
@options.inputs_and_outputs
@options.safety
@_full_frames
@options.shifts
@options.json
def record(as_json: bool, **arguments: Any) -> int:
    """Record episodes of a model, or from the keyboard.

    MODEL is a bundle or a run. Default: the newest here, else the shipped Pong.
    """
    with show_progress() as progress:
        result = edgeq.record_demos(**drop_unset(arguments), progress=progress)
    print_result(result, as_json, format_demos)
    return 130 if result.interrupted else 0


@demos.command()
@path_argument("path")
@options.json
def info(as_json: bool, path: Path | None) -> None:
    """Show the episodes, scores, actions and size.

    PATH is a .demos file. Default: the newest here.
    """
    with show_progress():
        result = edgeq.demos_info(path)
    print_result(result, as_json, format_demos)


@demos.command("export")
@path_argument("path")
@option("--minari-id", "ID", str, "The new dataset's id. Default: edgeq/NAME-v0.")
@options.json
def export(as_json: bool, **arguments: Any) -> None:
    """Write demonstrations as a Minari dataset.

    PATH is a .demos file. Default: the newest here.
    """
    with show_progress() as progress:
        result = edgeq.export_demos(**drop_unset(arguments), progress=progress)
    print_result(result, as_json, summaries.format_minari_export)


@click.command()
@click.argument("method", required=False, default="bc")
@option(
    "--demos",
    "FILE",
    Path,
    "Demonstrations to learn from. "
    "Default: the newest here, or for dagger those of the --start model.",
)
@option(
    "--expert",
    "EXPERT",
    str,
    "For dagger: the model or module:name that labels states. Default: the newest bundle.",
)
@option(
    "--start",
    "MODEL",
    Path,
    "For dagger: the initial policy. "
    "Default: behavior cloning on --demos, or else the newest bc run.",
)
@options.env
@options.connection
@option("--rounds", "N", int, "Training rounds; the best is kept. Default: the preset's.")
@options.state
@options.augment
@options.seed
@option("--preset", "NAME", str, "fast (the default), or dink for that paper's flat network.")
@option("--out", "DIR", Path, "The run directory; resumed if it exists. Default: in runs/.")
@options.device
@options.settings("Any other setting, such as round_updates=500.")
@options.safety
@options.shifts
@options.json
def imitate(as_json: bool, changes: dict[str, Any], **arguments: Any) -> int:
    """Learn a policy from demonstrations or from an expert.

    METHOD is bc (behavior cloning, the default) or dagger.
    """
    from edgeq.config.settings import parse_changes

    parse_changes(changes)
    with show_progress() as progress:
        result = edgeq.imitate(**drop_unset(arguments) | changes, progress=progress)
    print_result(result, as_json, summaries.format_training)
    return 130 if result.interrupted else 0
