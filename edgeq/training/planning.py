"""The decisions before a run's first step: its settings and its memory."""

import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from edgeq.config.networks import NETWORKS
from edgeq.config.presets import PRESETS, ROBUST_INPUTS, adapt_to_start, apply_changes, get_preset
from edgeq.config.settings import NETWORK_FIELDS, Settings, parse_changes
from edgeq.envs.base import Task
from edgeq.models.network import QNetwork, create_network
from edgeq.replay.sizing import measure_footprint
from edgeq.rl.episodes import rank_by_score
from edgeq.storage.checkpoints import Checkpoint
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.model import Model
from edgeq.storage.run_directory import CLONED, RunDirectory
from edgeq.training.experts import Expert
from edgeq.training.tensor_replay import count_ring_rows
from edgeq.training.warm_up import WARM_UP_STEPS
from edgeq.utils import memory
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, require, require_choice
from edgeq.utils.host import get_cpu_count
from edgeq.utils.units import MIB, format_size

_LEARNER_RESERVE = 256 * MIB
_GPU_RESERVE = 1536 * MIB
_MAY_CHANGE_ON_RESUME = {"steps", "eval_every", "eval_games", "buffer", "buffer_bytes", "rounds"}

log = logging.getLogger(__name__)


def read_stored_model(directory: RunDirectory) -> Model | None:
    """Return the run in `directory`, or None if it is empty. Other files are refused."""
    if directory.exists():
        return directory.read()
    directory.require_new("run", CLONED)
    return None


def find_checkpoint(directory: RunDirectory) -> Checkpoint | None:
    """Return the newest checkpoint of an existing run, or None if it never wrote one."""
    checkpoint = directory.open_checkpoints().read_newest()
    require(
        checkpoint or directory.read_description()["updates"] == 0,
        f"{directory.path} has lost its checkpoints, and starting again would overwrite its model; "
        "restore its checkpoints/ from a copy, or choose another --out",
    )
    return checkpoint


def choose_preset(demos: DemoFile | None, env: str | None) -> str:
    """Return the default preset of a new run. Experience without `env` is learned offline."""
    if demos is None:
        return "fast"
    return "offline" if demos.is_experience and env is None else "warm"


def choose_settings(
    stored: Model | None,
    preset: str | None,
    changes: Mapping[str, Any],
    start: Model | None = None,
    *,
    is_atari: bool = True,
    has_gpu: bool = False,
) -> Settings:
    """Return the settings of a new or resumed run.

    Args:
        stored: The run to resume, whose settings are kept, or None.
        preset: The preset's name, or None for the default.
        changes: The settings that the user gave.
        start: A model whose weights and network settings a new run starts from.
        is_atari: Whether the environment gets Atari's defaults.
        has_gpu: Whether a new run gets the defaults for CUDA.

    Raises:
        EdgeqError: A setting is invalid, or conflicts with `stored` or `start`.
    """
    require_choice("preset", preset or "fast", PRESETS)
    given = parse_changes(changes)
    if stored is None:
        shape = {name: getattr(start.settings, name) for name in NETWORK_FIELDS} if start else {}
        for name, value in shape.items():
            require(
                given.get(name, value) == value,
                f"the model to start from has {name} {value!r}; leave that setting out",
            )
        defaults = get_preset(
            preset or "fast",
            is_atari=is_atari,
            steps=given.get("steps"),
            gpu_host_cores=get_cpu_count() * has_gpu,
        )
        settings = apply_changes(
            adapt_to_start(defaults, start.settings) if start else defaults, given
        )
        if settings.student:  # now, and not after hours of training
            require_choice("student", settings.student, NETWORKS)
        _warn_about_unused_settings(settings, PRESETS[preset or "fast"])
        return settings
    # A preset's values may have changed since the run began, so only its kind is compared.
    identity = {"method", *NETWORK_FIELDS} - ROBUST_INPUTS.keys() if preset else set()
    if start or preset == "strong":  # the model or the hardware chose the network
        identity &= {"method"}
    preset_values = {name: getattr(PRESETS[preset or "fast"], name) for name in identity}
    settings = stored.settings.changed(preset_values | given)
    for name, value in asdict(settings).items():
        if name not in _MAY_CHANGE_ON_RESUME:
            _require_unchanged(name, getattr(stored.settings, name), value)
    return settings


def _warn_about_unused_settings(settings: Settings, preset: Settings) -> None:
    if settings.window != settings.depth != preset.depth:
        log.warning(f"{settings.state} always takes {settings.window} frames, whatever the depth")
    if settings.works_in_rounds and settings.steps != preset.steps:
        log.warning(f"{settings.method} runs for its rounds, whatever the steps; set rounds=N")


def require_same_task(stored: Task, task: Task) -> None:
    """Raise `EdgeqError` unless `task` has the protocol of the `stored` task."""
    _require_unchanged("the environment", str(stored), str(task))


def _require_unchanged(name: str, before: object, now: object) -> None:
    require(
        before == now,
        f"this run began with {name} {before!r}, not {now!r}; "
        "leave that out to resume it, or choose another --out",
    )


def read_first_frames(demos: DemoFile) -> Array:
    """Return frames of the best `demos`, in place of a warm-up in an environment."""
    episodes = map(demos.read, rank_by_score(demos.summaries))
    frames = (
        frame for each in episodes for frame in each.frames(demos.task.observation_spec.frame_shape)
    )
    return np.stack([*itertools.islice(frames, WARM_UP_STEPS)])


def can_sample_on_device(
    settings: Settings, task: Task, device: torch.device, expert: Expert | None
) -> bool:
    """Return whether a run without demonstrations can keep its replay on `device`."""
    teacher = expert.model if expert else None
    if device.type != "cuda" or settings.works_in_rounds or settings.is_recurrent:
        return False
    if expert and not (teacher and teacher.settings.network in NETWORKS):
        return False
    row_count = count_ring_rows(settings.buffer, settings.streams, settings.window)
    ring_bytes = row_count * settings.streams * math.prod(task.observation_spec.frame_shape)
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if not (is_small := ring_bytes < free_bytes - _GPU_RESERVE):
        log.warning(
            f"Replay needs {format_size(ring_bytes)} on the GPU, so it stays on the host; "
            "lower --buffer to train faster"
        )
    return is_small


def create_teacher(model: Model) -> QNetwork:
    """Return the torch network of `model`."""
    network = create_network(model.settings, model.task.observation_spec, model.task.action_spec)
    network.load_weights(model.graphs["policy"].values())
    return network


def get_replay_budget() -> int:
    """Return the bytes that replay may ever take."""
    return max(0, memory.get_available_memory() - _LEARNER_RESERVE)


def require_replay_fits(settings: Settings, frames: Array, free_bytes: int) -> None:
    """Refuse a buffer that needs more than `free_bytes` when filled with similar `frames`."""
    footprint = measure_footprint(
        frames[:256], settings.storage, settings.window, settings.streams, frames.shape[1:]
    )
    required_bytes = min(
        footprint.get_required_bytes(settings.buffer), settings.buffer_bytes or 2**63
    )
    if (
        required_bytes > free_bytes and not settings.works_in_rounds
    ):  # the others' buffer is only an upper limit
        other = "" if settings.storage == "compressed" else ", or use --storage compressed"
        raise EdgeqError(
            f"a {settings.storage} buffer of {settings.buffer:,} transitions needs "
            f"{format_size(required_bytes)} and {format_size(free_bytes)} is free; "
            f"the largest that fits is --buffer {footprint.get_max_transitions(free_bytes)}{other}"
        )
