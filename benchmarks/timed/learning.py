"""Updates and training steps at equal work: the same network, and 32 samples every 4 steps."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import PLAIN_DQN, race
from stable_baselines3.common.logger import Logger

import edgeq
from edgeq.config.presets import PRESETS
from edgeq.online.device_trainer import DeviceTrainer
from edgeq.online.options import LoopOptions
from edgeq.rl.trainer import Counters
from edgeq.storage.bundle import read_bundle
from edgeq.utils import memory
from edgeq.utils.units import MIB
from timed import sb3_peer
from timed.cases import CASES, INCLUDED, bundle_of, env_of, pair_with_networks, steps_of

SB3_SETTINGS = [(4, 2), (16, 2)]  # environments, torch threads; processes for them were slower


def update_rows():
    for case, network in pair_with_networks(CASES):
        yield f"{case}, {network}, ms", measure_update, case, network
    yield "Pong, included, ms", measure_update, "Pong", "paper", INCLUDED


def training_rows():
    for case, network in pair_with_networks(("Pong", "SpaceInvaders", "Qbert", "Enduro", "camera")):
        yield f"{case}, {network}, steps a second", measure_training, env_of(case), network


def measure_update(case: str, network: str, path: Path | None = None) -> dict:
    """Time one update and its sampling on one thread. edgeq's is the device's, on onnxruntime."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    memory.set_heap_reuse_limit(MIB)  # as on the device
    bundle = read_bundle(path or bundle_of(case, network))
    trainer = DeviceTrainer(bundle, LoopOptions().settings(bundle.settings), Counters())
    for actions, step in steps_of(case):
        trainer.store(actions, step)
    channels = 1 if bundle.settings.state == "diff" else bundle.settings.window
    dqn = sb3_peer.new_dqn("Pong", buffer=2_000, channels=channels, network=network)
    dqn.replay_buffer.observations[:] = np.uint8(90)  # dense arithmetic costs the same on any
    dqn.replay_buffer.full = True
    dqn.set_logger(Logger(None, []))

    def update_edgeq(_: int) -> None:
        trainer.prioritize(batch := trainer.sample(), trainer.update(batch, 1e-4))

    row = race({"edgeq": update_edgeq}, range(8), 1e3)
    memory.set_heap_reuse_limit()
    return row | race({"SB3": lambda _: dqn.train(1, 32)}, range(8), 1e3)


def measure_throughput(env: str, steps: int, **settings: object) -> float:
    times = {}

    def record_time(step_count: int, *_: object) -> None:
        times[step_count] = time.perf_counter()

    settings |= {"copies": 32, "learning_starts": sb3_peer.LEARNING_STARTS, "steps": 2_000 + steps}
    settings = PLAIN_DQN | settings
    preset = PRESETS[str(settings["preset"])]  # time a full-length run's schedules
    settings |= {name: getattr(preset, name) for name in ("explore_steps", "target_period")}
    with tempfile.TemporaryDirectory() as directory:
        edgeq.train(env, out=directory, progress=record_time, **settings)
    first, last = min(times), max(times)
    return (last - first) / (times[last] - times[first])


def measure_training(env: str, network: str) -> dict:
    sb3 = [sb3_peer.steps_per_second(env, 800, *each, network=network) for each in SB3_SETTINGS]
    torch.set_flush_denormal(False)
    steps_per_second = measure_throughput(env, 4_000, preset="paper", network=network)
    return {"edgeq": steps_per_second, "SB3": max(sb3)}
