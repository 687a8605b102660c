"""One row of a profile. It runs as its own process, so the peak memory is this row's alone."""

import itertools
import json
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from edgeq.envs.base import Step
from edgeq.envs.factory import EnvFactory
from edgeq.envs.preprocessing import create_blank_observation
from edgeq.envs.safety import SafetyOptions
from edgeq.inference.loading import load_bundle
from edgeq.inference.policy import Policy
from edgeq.online.device_trainer import DeviceTrainer
from edgeq.online.options import LoopOptions
from edgeq.profiling.estimates import compute_min_budget
from edgeq.rl.acting import EVAL_EPSILON, RandomStream, create_rng, generate_steps
from edgeq.rl.trainer import Counters
from edgeq.storage.recording import read_steps
from edgeq.utils import memory
from edgeq.utils.arrays import Array
from edgeq.utils.signals import unwind_on_signals
from edgeq.utils.timing import compute_percentiles, time_calls

STEPS_PER_UPDATE = 10
_OPTIONAL_KEYS = ("bytes_per_transition", "store_us", "sample_ms", "update_ms", "act_int8_us")

_Steps = Iterator[tuple[Array, Step]]


class RowRequest(NamedTuple):
    """What to measure. It is sent to the process as a JSON array."""

    model: str  # a bundle's path
    env: str | None  # None replays `recording` instead
    recording: str  # the path of the steps that fill replay
    buffer: int  # transitions
    storage: str  # replay's layout
    updates: int
    safety: dict[str, Any]  # the fields of `SafetyOptions`
    connection: dict[str, Any]  # the `CONNECTION_OPTIONS`


def measure_row(request: RowRequest, launch_time: float) -> dict[str, Any]:
    """Return the measurements of a row of `Profile`, given the Unix time of the process's start."""
    memory.limit_heap_growth()
    bytes_by_part = {"libraries": memory.get_rss_bytes()}

    def attribute_growth(part: str, total_bytes: int) -> None:
        bytes_by_part[part] = total_bytes - sum(bytes_by_part.values())

    bundle = load_bundle(Path(request.model))
    policy, shape = Policy(bundle), bundle.task.observation_spec.frame_shape
    policy.act(create_blank_observation(bundle.task))
    row: dict[str, Any] = dict.fromkeys(_OPTIONAL_KEYS) | {"transitions": 0, "replay_bytes": 0}
    startup_seconds = round(time.time() - launch_time, 3)
    attribute_growth("model", memory.get_rss_bytes())

    step_count = request.updates * STEPS_PER_UPDATE
    with ExitStack() as stack:
        steps, rng = _cycle_steps(request.recording, shape), create_rng(0, RandomStream.DEVICE)
        if request.env is not None:
            safety, window = SafetyOptions(**request.safety), bundle.settings.window
            factory = EnvFactory(request.env, request.connection, bundle.task, safety)
            envs = stack.enter_context(closing(factory.open()))
            steps = generate_steps(envs, policy.q_function, window, EVAL_EPSILON, rng)
        steps = itertools.chain([next(steps)], steps)
        if request.env is not None:
            envs.pause()  # while the buffer fills
        attribute_growth("environment", memory.get_tree_rss_bytes())
        row["acting_rss_bytes"] = memory.get_tree_peak_rss_bytes()

        precisions, bytes_by_part["replay"] = bundle.precisions, 0
        if not bundle.settings.learns_on_device:
            deque(itertools.islice(steps, step_count), maxlen=0)
        else:
            settings = LoopOptions().settings(bundle.settings)
            settings = settings.changed({"buffer": request.buffer, "storage": request.storage})
            bytes_by_part["libraries"] -= _release_library_pages()
            trainer = DeviceTrainer(bundle, settings, Counters(reward_scale=bundle.reward_scale))
            memory.release_library_pages()  # twice, as a loop does
            # Hold what `run --learn` holds: the incumbent's weights and two more policies.
            _held = trainer.copy_weights(), trainer.warm_up(bundle.play, policy.q_function)
            del bundle
            bytes_by_part["replay"] = _fill_replay(trainer, _cycle_steps(request.recording, shape))
            row |= _time_learning(trainer, steps, request.updates, settings.learning_rate)
        row["peak_rss_bytes"] = memory.get_tree_peak_rss_bytes()
        attribute_growth("learner", row["peak_rss_bytes"])

    row["budget_bytes"] = compute_min_budget(row["peak_rss_bytes"], row["replay_bytes"])
    row |= {"memory": bytes_by_part, "startup_seconds": startup_seconds}
    # The other precision is loaded only now, so that it does not count towards the peak.
    for precision in precisions:
        steps = itertools.islice(_cycle_steps(request.recording, shape), step_count)
        frames = (step.frames[0] for _, step in steps)
        seconds = time_calls(Policy.load(request.model, precision).act, frames)
        row[f"act_{precision}_us"] = compute_percentiles(seconds, 1e6)
    return row | {"act_us": row[f"act_{policy.precision}_us"]}


def _release_library_pages() -> int:
    """Unmap the library pages that only start-up uses, and return their size in bytes."""
    initial_bytes = memory.get_rss_bytes()
    memory.release_library_pages()
    return initial_bytes - memory.get_rss_bytes()


def _fill_replay(trainer: DeviceTrainer, steps: _Steps) -> int:
    """Store `steps` until replay is full, and return the growth of the RSS in bytes."""
    memory.trim_heap()
    initial_bytes = memory.get_rss_bytes()
    while len(trainer.replay) != trainer.replay.capacity:
        trainer.store(*next(steps))
    return memory.get_rss_bytes() - initial_bytes


def _time_learning(
    trainer: DeviceTrainer, steps: _Steps, update_count: int, learning_rate: float
) -> dict[str, Any]:
    store_seconds, sample_seconds, update_seconds, replay = [], [], [], trainer.replay
    for _ in range(update_count):
        new_steps = itertools.islice(steps, STEPS_PER_UPDATE)
        store_seconds += time_calls(lambda step: trainer.store(*step), new_steps)
        start_time = time.perf_counter()
        batch = trainer.sample()
        sampled_time = time.perf_counter()
        td_errors = trainer.update(batch, learning_rate)
        update_seconds.append(time.perf_counter() - sampled_time)
        sample_seconds.append(sampled_time - start_time)
        trainer.prioritize(batch, td_errors)
    return {
        "transitions": len(replay),
        "replay_bytes": replay.nbytes,
        "bytes_per_transition": round(replay.nbytes / len(replay), 1),
        "store_us": compute_percentiles(store_seconds, 1e6),
        "sample_ms": compute_percentiles(sample_seconds, 1e3),
        "update_ms": compute_percentiles(update_seconds, 1e3),
    }


def _cycle_steps(recording: str, frame_shape: tuple[int, int]) -> _Steps:
    while True:
        with Path(recording).open("rb") as file:
            yield from read_steps(file, frame_shape)


if __name__ == "__main__":
    request_fields, launched_at, result_path = json.load(sys.stdin)
    with unwind_on_signals():
        result = measure_row(RowRequest(*request_fields), launched_at)
        Path(result_path).write_text(json.dumps(result))
