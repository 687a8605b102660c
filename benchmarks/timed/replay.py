"""Bytes per transition, and the time to store one and to sample 32, with a stack of four."""

import importlib.util
import itertools
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
from common import race
from sb3_extra_buffers.compressed import CompressedReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer as SB3Buffer

from edgeq import ReplayBuffer
from edgeq.rl.acting import FrameWindow
from edgeq.specs import DQN_FRAMES
from edgeq.storage.checkpoints import Checkpoints
from edgeq.utils import memory
from timed.cases import CASES, steps_of

BATCH, CAPACITY = 32, 50_000
_SPACES = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8), gymnasium.spaces.Discrete(18)


def generate_rows():
    for case in CASES:
        yield f"{case}, 50k, edgeq", measure_edgeq, case, CAPACITY
        for peer in PEERS if case in ("Pong", "SpaceInvaders", "Enduro", "camera") else ():
            yield f"{case}, 50k, {peer}", measure_peer, case, peer
    yield "Pong, 50k, edgeq frames", measure_edgeq, "Pong", CAPACITY, "frames"
    yield "Pong, 1k, edgeq", measure_edgeq, "Pong", 1_000
    yield "Pong, 1M, edgeq", measure_edgeq, "Pong", 1_000_000


def _time_sampling(sample) -> dict:
    return race({"sample_ms": sample}, [BATCH] * 50, 1e3)


def measure_edgeq(case: str, size: int, storage: str = "compressed") -> dict:
    steps, rng = itertools.cycle(steps_of(case)), np.random.default_rng(0)
    buffer, start = ReplayBuffer(size, storage=storage), time.perf_counter()
    for actions, step in itertools.takewhile(lambda _: len(buffer) < size, steps):
        buffer.add(step.frames, actions, step.rewards, terminal=step.terminal, first=step.first)
    row = {"bytes": buffer.nbytes / size, "store_us": (time.perf_counter() - start) / size * 1e6}
    row |= _time_sampling(lambda count: buffer.sample(count, rng))
    with tempfile.TemporaryDirectory() as directory:
        checkpoints, start = Checkpoints(Path(directory)), time.perf_counter()
        checkpoints.write({}, {}, buffer)
        saved = time.perf_counter()
        checkpoints.restore(checkpoints.read_newest(), ReplayBuffer(size, storage=storage))
        return row | {"save_s": saved - start, "restore_s": time.perf_counter() - saved}


def measure_peer(case: str, peer: str) -> dict:
    steps, frame_window = itertools.cycle(steps_of(case)), FrameWindow(1, 4, DQN_FRAMES)
    memory.trim_heap()
    before, seconds = memory.get_rss_bytes(), 0.0
    add, sample, get_size = PEERS[peer]()
    for actions, step in itertools.islice(steps, CAPACITY):
        state = frame_window.state.windows.copy()
        frame_window.push(step.frames, 0, step.first)
        states = [state, frame_window.state.windows]
        if peer == "cpprb":  # it expects channels last
            states = [np.ascontiguousarray(each.transpose(0, 2, 3, 1)) for each in states]
        start = time.perf_counter()
        add(*states, actions, step.rewards, step.terminal)
        seconds += time.perf_counter() - start
    size = get_size() if get_size else memory.get_rss_bytes() - before
    return {"bytes": size / CAPACITY, "store_us": seconds / CAPACITY * 1e6} | _time_sampling(sample)


def _create_sb3(buffer_class: type = SB3Buffer, **options: object) -> tuple:
    memory_options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    buffer = buffer_class(CAPACITY, *_SPACES, "cpu", **memory_options, **options)

    def get_size() -> int:
        arrays = [each for each in vars(buffer).values() if isinstance(each, np.ndarray)]
        objects = (each for array in arrays if array.dtype == object for each in array.flat)
        return sum(array.nbytes for array in arrays) + sum(map(sys.getsizeof, objects))

    return lambda *transition: buffer.add(*transition, [{}]), buffer.sample, get_size


def _create_cpprb() -> tuple:
    """cpprb does not report its size, so that is measured from the RSS."""
    import cpprb

    fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {}, "rew": {}, "done": {}}
    buffer = cpprb.ReplayBuffer(CAPACITY, fields, next_of="obs", stack_compress="obs")

    def add(state, next_state, action, reward, done) -> None:
        buffer.add(obs=state, next_obs=next_state, act=action, rew=reward, done=done)

    return add, buffer.sample, None


PEERS = {
    "SB3": _create_sb3,
    "cpprb": _create_cpprb,
    "sb3-extra-buffers": lambda: _create_sb3(CompressedReplayBuffer, compression_method="zstd3"),
}
if importlib.util.find_spec("cpprb") is None:  # it needs Python 3.13 or earlier
    del PEERS["cpprb"]
