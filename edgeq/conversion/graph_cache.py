"""A cache of traced graphs on disk, since tracing takes seconds."""

import functools
import hashlib
import json
import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Concatenate, ParamSpec

from edgeq.config.presentations import STATES
from edgeq.config.settings import Settings
from edgeq.specs import ActionSpec, ObservationSpec
from edgeq.storage.graph import Graph
from edgeq.utils.files import write_atomically
from edgeq.utils.units import MIB

MAX_CACHE_BYTES = 256 * MIB
_MODEL, _SLOTS = "model.onnx", "slots.json"

P = ParamSpec("P")
GraphBuilder = Callable[Concatenate[Settings, ObservationSpec, ActionSpec, P], Graph]


def cache_graph(*setting_names: str) -> Callable[[GraphBuilder[P]], GraphBuilder[P]]:
    """Return a decorator that reuses a function's graphs across processes.

    Args:
        *setting_names: The settings that the graph depends on. The function receives defaults for
            the others, and only the number of actions, so that the key determines its result.
    """

    def decorate(build: GraphBuilder[P]) -> GraphBuilder[P]:
        @functools.wraps(build)
        def build_cached(
            settings: Settings,
            observation_spec: ObservationSpec,
            action_spec: ActionSpec,
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Graph:
            settings = Settings(**{name: getattr(settings, name) for name in setting_names})
            specs = observation_spec, ActionSpec(tuple(map(str, range(action_spec.count))))
            path = _get_entry_path(settings, (build.__name__, specs, args, kwargs))
            if path and (graph := _read_entry(path)):
                return graph
            graph = build(settings, *specs, *args, **kwargs)
            if path:
                _write_entry(path, graph)
            return graph

        return build_cached

    return decorate


def _get_entry_path(settings: Settings, arguments: object) -> Path | None:
    """Return None if the graph depends on a user's code, or the user has no home directory."""
    architecture, state = settings.architecture, STATES[settings.state]
    modules = architecture.module, state.compute_channels.__module__
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not (os.path.isabs(root) and all(module.startswith("edgeq.") for module in modules)):
        return None
    presentation = state.compute_channels.__name__, state.window, state.recurrent
    key = repr((_hash_code(), asdict(settings), architecture, presentation, arguments))
    return Path(root, "edgeq", "graphs", f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.zip")


@functools.cache
def _hash_code() -> str:
    versions = [version(package) for package in ("torch", "onnx", "onnxscript")]
    digest = hashlib.sha256(repr(versions).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _read_entry(path: Path) -> Graph | None:
    # A damaged archive raises many types of error, and each means only that it is traced again.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        with suppress(OSError):
            os.utime(path)  # for the order of eviction
        return Graph(archive.read(_MODEL), json.loads(archive.read(_SLOTS)))
    return None


def _write_entry(path: Path, graph: Graph) -> None:
    """Store `graph`, and evict the least recently used entries beyond `MAX_CACHE_BYTES`."""
    with suppress(OSError):  # a read-only or full disk must not fail the command
        with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_MODEL, graph.model)
            archive.writestr(_SLOTS, json.dumps(graph.slots))
        total_bytes = 0
        for entry in sorted(path.parent.glob("*.zip"), key=os.path.getmtime, reverse=True):
            total_bytes += entry.stat().st_size
            if total_bytes > MAX_CACHE_BYTES:
                entry.unlink()
