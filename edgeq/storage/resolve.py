"""The path that a command uses: the given one, or else the newest result here."""

import logging
from collections.abc import Callable
from pathlib import Path

from edgeq.storage.bundle import SUFFIX
from edgeq.storage.deployments import BASE, PREVIOUS_BASE
from edgeq.storage.directory import DEMOS
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.run_directory import RunDirectory
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.files import StrPath, find_results

# A wheel carries the bundle inside the package; a checkout keeps it with the others.
_PACKAGE = Path(__file__).parents[1]
SHIPPED = (_PACKAGE / "pong.edgeq", _PACKAGE.parent / "export" / "pong.edgeq")
_BUNDLES, _DEMOS = f"*{SUFFIX}", "*.demos"
_RUNS, _LOOPS = f"*/{RunDirectory.DESCRIPTION}", f"*/{LoopDirectory.DESCRIPTION}"

log = logging.getLogger(__name__)


def get_shipped_bundle() -> Path:
    """Return the path of the Pong bundle in the package."""
    return next(path for path in SHIPPED if path.exists())


def _find_newest(*patterns: str, keep: Callable[[Path], bool] = bool) -> Path | None:
    """Search the working directory and its results directory."""
    mtimes = find_results(*patterns)
    path = max(filter(keep, mtimes), key=mtimes.__getitem__, default=None)
    if path is not None:
        path = path.parent if path.suffix == ".json" else path
        log.info(f"Using {path}, the newest here")
    return path


def _or_shipped(path: Path | None) -> Path:
    if path is None:
        log.info("Using the Pong bundle that ships with edgeq")
    return path or get_shipped_bundle()


def find_run(run: StrPath | None) -> Path:
    """Return `run`, or else the newest run or loop. Raises `EdgeqError` if there is none."""
    path = _find_newest(_RUNS, _LOOPS) if run is None else Path(run)
    if path is None:
        raise EdgeqError("there is no run in this directory; name one, or start with `edgeq train`")
    return path


def find_loop(directory: StrPath | None) -> LoopDirectory:
    """Return the loop in `directory`, or else the newest. Raises `EdgeqError` if there is none."""
    path = _find_newest(_LOOPS) if directory is None else Path(directory)
    if path is None or not LoopDirectory(path).exists():
        if path is not None and (nested := min(path.glob(_LOOPS), default=None)):
            raise EdgeqError(f"{path} is not a loop's directory; name one, such as {nested.parent}")
        raise EdgeqError(
            f"{path or 'this directory'} holds no loop; start one with `edgeq run --learn`, "
            "or with `edgeq run --out DIR` to only act"
        )
    return LoopDirectory(path)


def find_bundle(model: StrPath | None) -> Path:
    """Return `model`, or else the newest bundle, or else the shipped one."""
    return _or_shipped(_find_newest(_BUNDLES)) if model is None else Path(model)


def find_model(model: StrPath | None) -> Path:
    """Return `model`, or else the newest bundle, run or loop, or else the shipped bundle."""
    return _or_shipped(_find_newest(_BUNDLES, _RUNS, _LOOPS)) if model is None else Path(model)


def find_demos(demos: StrPath | None) -> Path:
    """Return `demos`, or else the newest such file. Raises `EdgeqError` if there is none."""
    path = _find_newest(_DEMOS) if demos is None else Path(demos)
    if path is None:
        raise EdgeqError(
            "there are no demonstrations in this directory; name a file of them, or start with "
            "`edgeq demos record`"
        )
    return path


def find_newest_run(method: str) -> Path | None:
    """Return the newest run that was trained with `method`, if any."""
    return _find_newest(_RUNS, keep=lambda path: RunDirectory(path.parent).read_method() == method)


def require_standalone(path: Path) -> None:
    """Refuse an output `path` that a run or a loop reads as its own bundle or demonstrations."""
    has_owner = RunDirectory(path.parent).exists() or LoopDirectory(path.parent).exists()
    require(
        not has_owner or path.name not in (BASE, PREVIOUS_BASE, DEMOS),
        f"{path} is part of the saved state in {path.parent}; choose another --out",
    )
