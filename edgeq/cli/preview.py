"""The `preview` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import edgeq
from edgeq.cli import options
from edgeq.cli.output import print_result, show_progress

if TYPE_CHECKING:
    from edgeq.inference.preview import Preview


@click.command()
@options.path_argument("model")
@options.env
@options.connection
@options.out_file
@options.inputs_and_outputs
@options.safety
@options.json
def preview(as_json: bool, **arguments: Any) -> None:
    """Draw the camera's image, the network's input and training frames as a PNG.

    MODEL is a bundle, a run or a loop's directory. With only --env, it shows what `train` would
    see. It sends no action but the safe one.
    """
    with show_progress():
        result = edgeq.preview(**options.drop_unset(arguments))
    print_result(result, as_json, _format_preview)


def _format_preview(result: Preview) -> str:
    warning = f"\nThe {result.mismatch}." if result.mismatch else ""
    return f"Wrote {result.path} ({result.protocol}).{warning}"
