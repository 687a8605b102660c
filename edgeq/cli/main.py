"""The `edgeq` entry point, which converts errors to a one-line message and an exit status."""

import io
import struct
import sys
from typing import NoReturn

import click

from edgeq import __version__
from edgeq.cli import demos, desktop, device, experiments, preview
from edgeq.utils.errors import EdgeqError, format_user_traceback
from edgeq.utils.signals import unwind_on_signals


@click.group(
    commands=[
        desktop.train,
        desktop.export,
        device.evaluate,
        device.profile,
        device.run,
        device.status,
        device.deploy,
        device.doctor,
        preview.preview,
        demos.demos,
        demos.imitate,
        desktop.distill,
        experiments.study,
        experiments.report,
    ],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="edgeq %(version)s")
@click.pass_context
def app(context: click.Context) -> None:
    """Train pixel DQNs on a desktop, export them as int8 ONNX, and run them on a Raspberry Pi."""
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> NoReturn:
    """Run the command line, and exit: 1 for an error, 2 for bad usage, 130 for an interrupt."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # an ASCII locale cannot encode "±" or "°C"
            stream.reconfigure(encoding="utf-8", errors="surrogateescape")
    if struct.calcsize("P") < 8:
        _abort("this Python is 32-bit and onnxruntime needs 64; install 64-bit Raspberry Pi OS")
    try:
        with unwind_on_signals():
            sys.exit(app(prog_name="edgeq", standalone_mode=False))
    except click.Abort:
        _abort("interrupted", 130)
    except click.ClickException as error:
        _abort(f"{error.format_message()} See --help.", 2)
    except EdgeqError as error:
        _abort(str(error))
    except Exception as error:
        _exit_if_user_error(error)
        raise


def _exit_if_user_error(error: Exception) -> None:
    """Exit if `error` is not a bug in edgeq. A bug is left to print its whole traceback."""
    if _is_caused_by_interrupt(error):
        _abort("interrupted", 130)
    if frames := format_user_traceback(error):
        print(frames, end="", file=sys.stderr)
        _abort(f"the environment raised {type(error).__name__}: {error}")
    if isinstance(error, OSError):
        prefix = f"{error.filename}: " if error.filename else ""
        cause = f"{prefix}{error.strerror or error}"
        _abort(f"{cause}; check the path, its permissions and the free space")


def _is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Return whether Ctrl-C caused `error`, as when it interrupts a library's import."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _abort(message: str, code: int = 1) -> NoReturn:
    print("edgeq:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(code)
