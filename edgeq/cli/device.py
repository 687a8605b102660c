"""The commands that need no torch."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import edgeq
from edgeq.cli import options, status_summary, summaries
from edgeq.cli.options import drop_unset, flag, option, path_argument
from edgeq.cli.output import print_result, show_progress
from edgeq.cli.prometheus import format_metrics
from edgeq.utils.errors import EdgeqError, require

if TYPE_CHECKING:
    from edgeq.online.status import Status


@click.command("eval")
@path_argument("model")
@options.env
@options.connection
@option("--episodes", "N", int, "Episodes to score. Default: 10.")
@options.seed
@options.epsilon
@option("--precision", "NAME", str, "int8 or fp32. Default: int8 if the model has it.")
@option("--video", "FILE", Path, "Write the first episode as a GIF.")
@options.safety
@options.shifts
@options.json
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Score a model on new episodes.

    MODEL is a bundle, a run or a loop's directory. Default: the newest here, else the shipped Pong.
    """
    with show_progress() as progress:
        result = edgeq.evaluate(**drop_unset(arguments), progress=progress)
    print_result(result, as_json, summaries.format_evaluation, mean=result.mean)


@click.command()
@click.argument("models", nargs=-1, type=Path)
@options.env
@options.connection
@option("--buffer", "N,...", str, "Replay capacities to compare, in transitions. Default: 50k.")
@option("--storage", "NAME,...", str, "Replay layouts: compressed (the default), frames or states.")
@option("--real-steps", "N", str, "Steps to record; a larger buffer repeats them. Default: 10k.")
@option("--updates", "N", int, "Updates to time, one per ten agent steps. Default: 200.")
@option("--memory", "SIZE", str, "Only estimate a buffer that needs more. Default: free memory.")
@options.out_file
@options.safety
@options.json
def profile(as_json: bool, models: tuple[Path, ...], **arguments: Any) -> int:
    """Measure the memory and latency of acting and learning.

    MODELS are bundles. Default: the newest here, else the shipped Pong.
    """
    with show_progress() as progress:
        result = edgeq.profile(*models, **drop_unset(arguments), progress=progress)
    print_result(result, as_json, summaries.format_profile)
    return int(result.failed)


@click.command()
@path_argument("model")
@flag("--learn", "Continue training on the device while acting.")
@option("--buffer", "N", str, "Replay capacity in transitions. Default: 50k, or to fit --memory.")
@option("--memory", "SIZE", str, "Memory limit for the whole program, such as 128MiB.")
@option("--demos", "FILE", Path, "Demonstrations to prefill half of replay with.")
@options.env
@options.connection
@options.safety
@option(
    "--epsilon",
    "P",
    float,
    "Probability of a random action. "
    "Default: 0.01, or 0 in a module:Id environment without --learn.",
)
@option("--steps", "N", str, "Total steps, including earlier runs. Default: until stopped.")
@option(
    "--out",
    "DIR",
    Path,
    "The loop's directory, to create or resume. Default: in runs/ with --learn, else none.",
)
@flag("--dense-only/--all-layers", "Train only the dense layers, for a slow board, or all.")
@option("--learning-rate", "RATE", float, "Adam's initial learning rate. Default: 3e-4.")
@option("--update-every", "N", int, "Agent steps per update, when there is no --hz. Default: 4.")
@option("--checkpoint-seconds", "S", float, "Seconds between checkpoints. Default: 280.")
@options.seed
@options.shifts
@options.json
def run(as_json: bool, **arguments: Any) -> None:
    """Act in an environment, and with --learn keep learning.

    MODEL is a bundle. Default: the newest here, else the shipped Pong.
    """
    with show_progress() as progress:
        result = edgeq.run(**drop_unset(arguments), progress=progress)
    print_result(result, as_json, summaries.format_run)


@click.command()
@click.argument("directories", nargs=-1, type=Path)
@flag("--prometheus", "Print metrics in the text format that node_exporter collects.")
@options.json
def status(as_json: bool, prometheus: bool | None, directories: tuple[Path, ...]) -> None:
    """Show the status of running or stopped loops. Exit with 1 if one is unhealthy.

    DIRECTORIES are each the --out of a `run`. Default: the newest here. Several give one row each,
    or with --json the list `loops`.
    """
    require(not (as_json and prometheus), "choose one of --json and --prometheus")
    with show_progress():
        if len(directories) > 1 or (directories and prometheus):
            loops, faults = _read_statuses(directories)
        else:
            result = edgeq.status(*directories)
            loops, faults = {result.path: result}, {result.path: result.unhealthy}
    if prometheus:
        print(format_metrics(loops))
    elif len(directories) <= 1:
        print_result(result, as_json, status_summary.format_status)
    elif as_json:
        rows = [
            asdict(each) if each else {"path": path, "unhealthy": faults[path]}
            for path, each in loops.items()
        ]
        print(json.dumps({"loops": rows}, default=str))
    else:
        print(status_summary.format_status_table(loops))
    causes = [
        f"{path} is unhealthy, since {' and '.join(each)}" for path, each in faults.items() if each
    ]
    require(not causes, "; ".join(causes))


def _read_statuses(
    directories: tuple[Path, ...],
) -> "tuple[dict[Path, Status | None], dict[Path, list[str]]]":
    """Return each status and its faults. An unreadable loop must not hide the others."""
    loops: dict[Path, Status | None] = {}
    faults = {}
    for path in {path.resolve(): path for path in directories}.values():
        try:
            loops[path] = result = edgeq.status(path)
            faults[path] = result.unhealthy
        except (EdgeqError, OSError) as error:
            loops[path], faults[path] = None, [f"it is unreadable ({error})"]
    return loops, faults


@click.command()
@path_argument("model")
@path_argument("loop_dir")
@flag("--rollback", "Undo the latest deployment, without a trial. It takes only LOOP_DIR.")
@options.json
def deploy(as_json: bool, model: Path | None, loop_dir: Path | None, rollback: bool | None) -> None:
    """Give a running or stopped loop a new model, and keep its replay.

    MODEL is a bundle with the loop's frames and actions. It goes on trial against the incumbent.
    LOOP_DIR is the --out of `run`. Default: the newest here.
    """
    if rollback and loop_dir is None:
        model, loop_dir = None, model
    with show_progress():
        result = edgeq.deploy(model, loop_dir, rollback=bool(rollback))
    print_result(result, as_json, status_summary.format_deployment)


@click.command()
@path_argument("model")
@option("--env", "ID", str, "Also compare this environment's frames with the training frames.")
@options.connection
@options.safety
@options.json
def doctor(as_json: bool, **arguments: Any) -> int:
    """Check that this machine can run a bundle.

    MODEL is a bundle. Default: the newest here, else the shipped Pong.
    """
    with show_progress():
        result = edgeq.doctor(**drop_unset(arguments))
    print_result(result, as_json, summaries.format_diagnosis, healthy=result.healthy)
    return 0 if result.healthy else 1
