"""`edgeq profile`: measures each combination of model, buffer size and replay layout."""

import io
import itertools
import json
import logging
import math
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from subprocess import DEVNULL, PIPE
from tempfile import TemporaryDirectory
from typing import Any

from edgeq.envs.factory import EnvFactory, can_open
from edgeq.envs.options import EnvOptions, pop_connection_options
from edgeq.envs.safety import SafetyOptions
from edgeq.inference.evaluate import generate_policy_steps
from edgeq.inference.loading import load_bundle
from edgeq.profiling.boards import SYSTEM_RESERVE, list_fitting_boards
from edgeq.profiling.estimates import compute_min_budget, estimate_learning_bytes
from edgeq.profiling.probe import RowRequest
from edgeq.replay import LAYOUTS
from edgeq.storage.bundle import Bundle
from edgeq.storage.migrations import FORMATS, read_stored
from edgeq.storage.model import describe_model
from edgeq.storage.recording import measure_recording_footprint, read_steps, record_steps
from edgeq.storage.resolve import SHIPPED, find_bundle
from edgeq.utils.errors import EdgeqError, require, require_choice
from edgeq.utils.files import StrPath, require_replaceable, reserve_output_file, write_json
from edgeq.utils.host import describe_host
from edgeq.utils.memory import get_available_memory
from edgeq.utils.progress import ProgressCallback, ignore_progress
from edgeq.utils.signals import run_subprocess
from edgeq.utils.units import MIB, format_size, parse_count, parse_counts, parse_size

_MIN_STEPS = 32
_MAX_RECORDING_BYTES = 32 * MIB  # noisy frames reach this before `real_steps`
_EMPTY_ROW = dict.fromkeys(("transitions", "replay_bytes", "peak_rss_bytes", "act_us", "update_ms"))

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profile:
    """The result of `profile`.

    Attributes:
        path: The JSON file that holds the other fields.
        host: This machine's description, taken last, when a board is at its hottest.
        play: For each model, a description of the steps that filled the buffers.
        rows: One for each `model`, `buffer` and `storage`, with the model's `state`. A measured row
            has `transitions`, `replay_bytes`, `bytes_per_transition`, `peak_rss_bytes`, that peak's
            parts in bytes as `memory`, the peak before learning as `acting_rss_bytes`,
            `startup_seconds`, and the `p50` and `p99` of `act_us`, `act_int8_us`, `act_fp32_us`,
            `store_us`, `sample_ms` and `update_ms`. `budget_bytes` is about the smallest `memory`
            that `run` needs for it, and `boards` lists the Raspberry Pis that it fits. `problem` is
            None, or says why the row failed or was only estimated; an estimate has `needed_bytes`
            and `needed_replay_bytes`.
        models: The task, settings and scores of each model, for reports.
        system_reserve_bytes: The memory that `boards` leaves for the operating system.
        format: The version of the file's format.
    """

    path: Path
    host: dict[str, Any]
    play: dict[str, str]
    rows: list[dict[str, Any]]
    models: dict[str, dict[str, Any]]
    system_reserve_bytes: int = SYSTEM_RESERVE
    format: int = FORMATS["profile"]

    @property
    def failed(self) -> bool:
        """Whether the process of any row failed."""
        return any(map(has_failed, self.rows))


def has_failed(row: dict[str, Any]) -> bool:
    """Return whether `row`, of `Profile.rows`, has neither a measurement nor an estimate."""
    return row["problem"] is not None and "needed_bytes" not in row


def _is_profile(path: Path) -> bool:
    return read_stored("profile", path.open("rb"), path).keys() >= {"host", "play", "rows"}


def profile(
    *models: StrPath,
    env: str | None = None,
    buffer: str | int | Sequence[str | int] = "50k",
    storage: str | Sequence[str] = "compressed",
    real_steps: str | int = "10k",
    updates: int = 200,
    memory: str | int | None = None,
    out: StrPath | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Profile:
    """Measure the memory and latency of acting and learning, and save them as JSON.

    Each combination of model, buffer size and layout is one row, measured in a new process.

    Args:
        *models: Bundles. Default: the newest in the working directory, else the shipped Pong.
        env: The environment to step. Default: the model's own if it is installed and is not a
            `module:Id`, else the steps that the bundle stores.
        buffer: Capacities of replay in transitions, as a sequence or a comma list; at least 32.
        storage: Layouts of replay, as a sequence or a comma list: "compressed", "frames" or
            "states".
        real_steps: Steps to record; at least 32. A larger buffer repeats them.
        updates: Updates to time, ten steps apart.
        memory: A row that needs more than this, in bytes or as a size such as "512MiB", or more
            than is free, is estimated instead of measured.
        out: The JSON file to write. Default: a new one in `runs/`.
        progress: Called before each row with the number done, the total and a short note.
        **options: The keyword arguments below.

    Keyword Args:
        env_args (dict): The keyword arguments of the environment's constructor. They update the
            model's in its own environment.
        pixel_format (str): RGB, BGR, RGBA, BGRA, YUV420 or GRAY, as the camera delivers it.
            Default: the model's.
        hz (float): The control rate, in steps a second. Default: as fast as possible.
        step_timeout (float): Seconds after which the environment's `step` is interrupted. Default:
            60, or 5 with `hz`.
        forbid (str | int | Sequence): Names or indices of actions never to take, as a sequence or
            a comma list. Default: the model's.
        safe_action (str | int | Sequence): The action to send on a stop: the name or index of a
            Discrete one, and else its exact values. Default: the model's, or STOP or NOOP.

    Returns:
        The rows, including any that failed or were estimated.

    Raises:
        EdgeqError: The system is not Linux, an argument is invalid, `out` is a file other than a
            profile, or every row failed.
    """
    connection = pop_connection_options(options)
    connection["env_args"] = EnvOptions.parse(connection).env_args  # as JSON, for each row
    safety = SafetyOptions(**options)
    require(sys.platform == "linux", "profile reads Linux's memory counters; run it on Linux")
    buffers = parse_counts(str(buffer)) if isinstance(buffer, str | int) else buffer
    sizes = [parse_count(size) for size in buffers]
    layouts = storage.lower().replace(",", " ").split() if isinstance(storage, str) else storage
    for layout in layouts or [""]:
        require_choice("storage", layout, LAYOUTS)
    steps = min(parse_count(real_steps), max(sizes, default=0))
    require(min(*sizes, steps) >= _MIN_STEPS, f"buffer and real steps must be {_MIN_STEPS} or more")
    require(updates >= 1, f"updates must be 1 or more, not {updates}")
    max_bytes = math.inf if memory is None else parse_size(memory)
    if out is not None:
        require_replaceable(Path(out), "a readable profile", _is_profile)
    bundles = {path: load_bundle(path) for path in map(find_bundle, models or [None])}

    sources, descriptions, rows = {}, {}, list[dict[str, Any]]()
    with reserve_output_file(out, "profile", ".json") as path, TemporaryDirectory() as temporary:
        recording = str(Path(temporary, "recording.zst"))
        for model, bundle in bundles.items():
            name = model.name if model in SHIPPED else str(model)
            env_id = env or (bundle.task.env if can_open(bundle.task) else None)
            factory = EnvFactory(env_id, connection, bundle.task, safety) if env_id else None
            sources[name] = _write_recording(bundle, factory, steps, recording)
            descriptions[name] = describe_model(replace(bundle, graphs={}))
            descriptions[name]["measured"] = bundle.measured
            log.info(f"Filling with {sources[name]}")
            for size, layout in itertools.product(sizes, layouts):
                progress(len(rows), len(bundles) * len(sizes) * len(layouts), "rows")
                row: dict[str, Any] = {"model": name, "state": bundle.settings.state}
                row |= {"buffer": size, "storage": layout}
                request = RowRequest(
                    str(model), env_id, recording, size, layout, updates, asdict(safety), connection
                )
                values = _estimate_row(bundle, request, max_bytes) or _run_probe(request)
                rows.append(row | values)
        if all(map(has_failed, rows)):
            raise EdgeqError(f"the first row {rows[0]['problem']}; try a smaller --buffer")
        result = Profile(path, describe_host(), sources, rows, descriptions)
        write_json(path, {key: value for key, value in asdict(result).items() if key != "path"})
    return result


def _write_recording(bundle: Bundle, factory: EnvFactory | None, max_steps: int, path: str) -> str:
    """Write the steps that fill the buffers to `path`, and return a description of them."""
    data, source = bundle.play, "stored in the bundle, as no environment is available"
    if factory is not None:
        with closing(factory.open()) as envs:
            steps = itertools.islice(generate_policy_steps(bundle, envs), max_steps)
            data = record_steps(steps, _MAX_RECORDING_BYTES)
            source = f"of its own play ({envs.task})"
    Path(path).write_bytes(data)
    count = sum(1 for _ in read_steps(io.BytesIO(data), bundle.task.observation_spec.frame_shape))
    require(count >= 2, "this bundle stores too few steps to fill a buffer; pass --env")
    return f"{count:,} real steps {source}, repeated where a buffer is longer"


def _estimate_row(bundle: Bundle, request: RowRequest, max_bytes: float) -> dict[str, Any] | None:
    """Return an estimate if the row exceeds `max_bytes` or the free memory, and else None."""
    if not bundle.settings.learns_on_device:
        return None
    window, spec = bundle.settings.window, bundle.task.observation_spec
    with Path(request.recording).open("rb") as file:
        footprint = measure_recording_footprint(file, request.storage, window, spec)
    overhead_bytes = estimate_learning_bytes(bundle)
    replay_bytes = footprint.get_required_bytes(request.buffer)
    required_bytes = overhead_bytes + replay_bytes
    free_bytes = int(min(max_bytes, get_available_memory()))
    if required_bytes <= free_bytes:
        return None
    return _EMPTY_ROW | {
        "problem": f"needs about {format_size(required_bytes)} and {format_size(free_bytes)} is "
        "allowed, so it was not tried; the largest that fits is "
        f"{footprint.get_max_transitions(free_bytes - overhead_bytes):,}",
        "needed_bytes": required_bytes,
        "needed_replay_bytes": replay_bytes,
        "budget_bytes": compute_min_budget(required_bytes, replay_bytes),
        "boards": list_fitting_boards(required_bytes),
    }


def _run_probe(request: RowRequest) -> dict[str, Any]:
    """Measure one row in a new process."""
    result_path = Path(request.recording).with_name("row.json")
    command = [sys.executable, "-P", "-m", "edgeq.profiling.probe"]
    message = json.dumps([request, time.time(), str(result_path)])
    exit_code, stderr = run_subprocess(command, message, stdout=DEVNULL, stderr=PIPE)
    if exit_code:
        cause = stderr.strip().rpartition("\n")[2] or f"exit status {exit_code}"
        if exit_code == -signal.SIGKILL:
            cause = "it was killed, most likely for lack of memory"
        return _EMPTY_ROW | {"problem": f"failed: {cause}", "boards": []}
    row: dict[str, Any] = json.loads(result_path.read_text())
    return row | {"problem": None, "boards": list_fitting_boards(row["peak_rss_bytes"])}
