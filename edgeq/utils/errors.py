"""`EdgeqError`, and helpers that validate input and format error messages."""

import difflib
import shlex
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import TracebackType

_FRAMEWORK_PACKAGES = ("edgeq", "gymnasium", "importlib", "contextlib")


class EdgeqError(ValueError):
    """An error that the user can fix, such as an invalid argument or a corrupt file.

    It is a subclass of `ValueError`. The message is one line: the cause, then the fix. The command
    line prints it without a traceback, and exits with status 1.
    """


def require(condition: object, message: str) -> None:
    """Raise `EdgeqError(message)` unless `condition` is true."""
    if not condition:
        raise EdgeqError(message)


def format_single_line(error: object) -> str:
    """Return `str(error)` with each run of whitespace replaced by one space."""
    return " ".join(str(error).split())


def find_user_traceback(error: BaseException) -> TracebackType | None:
    """Return the traceback from its first frame in a user's environment, or None if it has none."""
    entry, is_in_env_call = error.__traceback__, False
    while entry is not None:
        module = entry.tb_frame.f_globals.get("__name__", "")
        if is_in_env_call and module.partition(".")[0] not in _FRAMEWORK_PACKAGES:
            break
        entry, is_in_env_call = entry.tb_next, is_in_env_call or module == "edgeq.envs.gym"
    return entry


def attach_user_traceback(error: BaseException, text: str) -> None:
    """Store on `error` the `text` that `format_user_traceback` gave in another process."""
    vars(error)["user_traceback"] = text


def format_user_traceback(error: BaseException) -> str:
    """Return the frames of `error` from the first in a user's environment, or "" if it has none."""
    frames = traceback.format_tb(find_user_traceback(error))
    return str(vars(error).get("user_traceback", "".join(frames)))


def find_closest_match(text: str, choices: Collection[str]) -> str | None:
    """Return the choice most similar to `text`, ignoring case, or None if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(text.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def require_choice(label: str, value: str, choices: Collection[str]) -> None:
    """Raise `EdgeqError` unless `value` is in `choices`. `label` names it, as in "storage"."""
    if value not in choices:
        suggestion = find_closest_match(str(value), choices)
        fix = f"did you mean {suggestion!r}?" if suggestion else f"choose from {', '.join(choices)}"
        raise EdgeqError(f"unknown {label} {value!r}; {fix}")


_EXTRAS = {
    "train": ("torch", "onnx", "onnxscript", "tensorboardX"),
    "report": ("jinja2", "markupsafe", "matplotlib", "scipy"),
    "cluster": ("dask", "distributed"),
    "atari": ("ale_py",),
    "keyboard": ("pygame",),
    "minari": ("minari", "h5py"),
}


def format_install_advice(extra: str) -> str:
    """Return how to install `extra`. This interpreter's pip keeps the edgeq that it already has."""
    command = shlex.join([sys.executable, "-m", "pip", "install", f"edgeq[{extra}]"])
    return f"install the {extra} extra: {command}"


@contextmanager
def translate_missing_extras(feature: str) -> Iterator[None]:
    """Convert a missing optional package to an `EdgeqError` that names `feature` and its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        extra = next((name for name, packages in _EXTRAS.items() if package in packages), None)
        if extra is None:
            raise
        raise EdgeqError(
            f"{feature} needs {package}, which is not installed; {format_install_advice(extra)}"
        ) from None
