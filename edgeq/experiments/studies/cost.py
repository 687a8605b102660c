"""Estimates of a cell's time and memory, from brief measurements of this machine."""

import functools
import itertools
import math
import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from edgeq.config.networks import measure_layers
from edgeq.config.settings import Settings
from edgeq.envs.base import Task
from edgeq.envs.factory import Changes, open_envs
from edgeq.experiments.results.cells import Cell
from edgeq.replay.sizing import Footprint, measure_footprint
from edgeq.rl.acting import RandomStream, create_rng, generate_random_steps
from edgeq.specs import ObservationSpec
from edgeq.utils.arrays import Array
from edgeq.utils.host import get_cpu_count
from edgeq.utils.timing import time_calls
from edgeq.utils.units import MIB

_SAMPLE_STEPS = 256
_PASSES = 4.5  # forward twice and backward, which is two more; then sampling and the optimizer
_EPISODE_STEPS = 1_500
_EXPORT_AND_PROFILE_SECONDS = 40
_TRAINER_BYTES, _DEVICE_BYTES = 1_200 * MIB, 400 * MIB  # besides replay
_BYTES_PER_WEIGHT = 100  # in all copies of the network
_COMPRESSION_MARGIN = 2  # a trained policy's frames may compress worse than those of random play


@dataclass(eq=False)
class EnvSample:
    """An environment's `task`, some `frames` of random play, and its `step_seconds`."""

    task: Task
    frames: Array
    step_seconds: float


def sample_env(env: str, options: Changes) -> EnvSample:
    """Take a few random steps in the environment `env`, opened with `options`."""
    with closing(open_envs(env, 1, options)) as envs:
        steps = generate_random_steps(envs, create_rng(0, RandomStream.WARM_UP))
        next(steps)
        start = time.perf_counter()
        frames = [step.frames[0] for _, step in itertools.islice(steps, _SAMPLE_STEPS)]
        return EnvSample(envs.task, np.stack(frames), (time.perf_counter() - start) / _SAMPLE_STEPS)


@functools.cache
def _measure_multiply_add_rate() -> float:
    """Multiply-adds a second on one core. BLAS uses all cores for the measurement."""
    square = np.ones((768, 768), np.float32)
    return len(square) ** 3 / min(time_calls(square.dot, [square] * 5)) / get_cpu_count()


def estimate_seconds(cell: Cell, env: EnvSample) -> float:
    """Return the time that `cell` takes on one core, given a sample of its `env`."""
    settings, steps = cell.settings, cell.settings.steps
    if cell.device:
        settings, steps = cell.device.options.settings(settings), cell.device.steps
    forward = (
        settings.count_multiply_adds(cell.task.observation_spec) / _measure_multiply_add_rate()
    )
    episode_steps, updates = _EPISODE_STEPS, settings.get_update_count(steps)
    if cell.task.full_frames:
        episode_steps *= 2
    if cell.start and settings.method != "dqn":
        each = settings.round_updates or cell.start.transitions // settings.batch_size
        episodes = settings.rounds * settings.eval_games * (settings.method != "bc")
        steps, updates = episodes * episode_steps, settings.rounds * each
    elif cell.start and not cell.device:
        updates += settings.pretrain
    learning = updates * settings.batch_size * _PASSES * forward
    if cell.timed:
        return learning + steps * env.step_seconds
    playing = (steps + 3 * cell.episodes * episode_steps) * (
        env.step_seconds + forward * cell.task.full_frames
    )
    return learning + playing + _EXPORT_AND_PROFILE_SECONDS


def estimate_bytes(cell: Cell, env: EnvSample) -> int:
    """Return the peak memory of `cell`, given a sample of its `env`."""
    if cell.device:
        return _DEVICE_BYTES + _estimate_replay_bytes(
            cell.device.options.settings(cell.settings), cell.device.steps, env
        )
    settings = cell.settings
    network_bytes = _BYTES_PER_WEIGHT * _count_hidden_weights(settings, cell.task.observation_spec)
    return _TRAINER_BYTES + network_bytes + _estimate_replay_bytes(settings, settings.steps, env)


def _count_hidden_weights(settings: Settings, spec: ObservationSpec) -> int:
    """The first fully connected layer holds most weights, and grows with the frame size."""
    architecture = settings.architecture
    feature_shape, _ = measure_layers(architecture.layers, (len(settings.mixing), *spec.size))
    return architecture.hidden * math.prod(feature_shape)


def _estimate_replay_bytes(settings: Settings, steps: int, env: EnvSample) -> int:
    footprint = _measure_footprint(env, settings.storage, settings.window, settings.streams)
    margin = _COMPRESSION_MARGIN if settings.storage == "compressed" else 1
    return min(
        footprint.get_required_bytes(margin * min(settings.buffer, steps)),
        settings.buffer_bytes or 2**63,
    )


@functools.lru_cache(maxsize=256)
def _measure_footprint(env: EnvSample, storage: str, window: int, streams: int) -> Footprint:
    return measure_footprint(
        env.frames, storage, window, streams, env.task.observation_spec.frame_shape
    )
