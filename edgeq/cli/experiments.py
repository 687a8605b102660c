"""`study` and `report`."""

from pathlib import Path
from typing import Any

import click

import edgeq
from edgeq.cli import options, summaries
from edgeq.cli.options import drop_unset, flag, option
from edgeq.cli.output import print_result, show_progress
from edgeq.cli.report_summary import format_report
from edgeq.utils.errors import require


@click.command()
@click.argument("name", required=False)
@option("--out", "DIR", Path, "The directory; resumed if it exists. Default: runs/study-NAME.")
@option("--seeds", "N", str, "Seeds for each setting. Raise it later to add more.")
@option("--jobs", "N", int, "Concurrent cells. Default: one per core, as memory allows.")
@option("--cluster", "ADDRESS", str, "Run the cells on this Dask scheduler's workers.")
@options.device
@flag("--plan", "List the cells and their estimated cost, and run nothing.")
@options.settings("Override a setting in every cell, such as steps=20k.")
@options.connection
@options.json
def study(as_json: bool, changes: dict[str, Any], **arguments: Any) -> int:
    """Run a grid of training runs, or resume one.

    NAME is a TOML file, or paper-small (the default), paper, flicker, dink or dink-conv.
    """
    require(
        "device" not in changes or arguments["device"] is None,
        "--device cannot be combined with --set device; put that key in the study's file",
    )
    with show_progress() as progress:
        result = edgeq.study(**changes | drop_unset(arguments), progress=progress)
    formatter = summaries.format_plan if arguments["plan"] else summaries.format_study
    print_result(result, as_json, formatter)
    failed = any(cell.problem for cell in result.cells) and not arguments["plan"]
    return 130 if result.interrupted else int(failed)


@click.command()
@click.argument("paths", nargs=-1, type=Path)
@option("--out", "FILE", Path, "HTML file; Markdown, CSV and JSON go beside it. Default: in runs/.")
@option("--memory", "SIZE,...", str, "Memory budgets to compare. Default: 120MiB,128MiB,256MiB.")
@option("--hz", "N", float, "Control rate that a model's latency must allow. Default: any.")
@flag("--claims", "Test the papers' claims on all results, not only on their own studies.")
@options.json
def report(as_json: bool, paths: tuple[Path, ...], **arguments: Any) -> None:
    """Compare results, and find the best model for each memory budget.

    PATHS are studies, runs, bundles, loops, profiles, or directories of them. Default: all here.
    """
    with show_progress():
        result = edgeq.report(*paths, **drop_unset(arguments))
    print_result(result, as_json, format_report)
