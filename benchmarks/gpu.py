"""Verify, time and train on a CUDA GPU.

Usage: python benchmarks/gpu.py [PATTERN...]

Patterns, such as `verify`, choose rows by name. Those already in profiles/gpu.json are not run
again.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import PONG, Results, chosen, edgeq, in_fresh_process, score_in_int8
from timed import learning, sb3_peer

from edgeq.models.network import create_network
from edgeq.models.tuning import configure_torch
from edgeq.replay.factory import create_replay
from edgeq.rl.trainer import Counters, Trainer
from edgeq.storage.bundle import read_bundle
from edgeq.training.graphed_updates import GraphedUpdates
from edgeq.training.learner import PreparedBatch, TorchLearner
from edgeq.training.tensor_replay import TensorReplay
from edgeq.utils.arrays import select_by_prefix
from edgeq.utils.host import get_cpu_count

UPDATE_COUNT = 12
MAX_GRAPH_ERROR = 0.01  # against the same kernels, launched eagerly
MAX_BF16_ERROR = 0.3  # against fp32; Adam's first steps amplify the noise of small gradients
ROBUST = {"network": "pooled", "value_bins": 121, "augment": True, "action_history": True}


def compute_weight_change(changes: dict, mode: str) -> np.ndarray:
    """Train on the play in the Pong bundle, and return the flat change of the weights.

    Args:
        changes: The settings that differ from the bundle's.
        mode: `graph`, `eager` or `failed capture`, which draw the same batches; or `cpu` or `cuda`,
            which sample on the host.
    """
    bundle, device = read_bundle(PONG), torch.device("cpu" if mode == "cpu" else "cuda")
    settings = bundle.settings.changed({"copies": 1, "target_period": 5} | changes)
    spec, counters = bundle.task.observation_spec, Counters()
    replay = create_replay(settings, spec, None, partial(TensorReplay, device=device))
    for actions, step in bundle.read_stored_steps():
        replay.add(step.frames, actions, step.rewards, terminal=step.terminal, first=step.first)
    frames = np.stack([frame for frame, _ in replay.iterate_newest(256)])
    network = create_network(settings, spec, bundle.task.action_spec, frames)
    learner = TorchLearner(network, settings, device)
    trainer = Trainer(settings, spec, replay, learner, counters)

    def flatten_weights() -> np.ndarray:
        weights = select_by_prefix("weights", learner.get_state())
        return np.concatenate([*weights.values()], axis=None)

    initial, updates = flatten_weights(), GraphedUpdates(settings, trainer, learner, counters)
    if mode == "failed capture":  # a graph cannot hold a synchronization
        network.register_forward_pre_hook(
            lambda *_: [torch.ones((), device=device).item(), None][1]
        )
    if mode in ("cpu", "cuda"):
        for _ in range(UPDATE_COUNT):
            trainer.update(PreparedBatch(trainer.sample()), 1e-4)
    else:
        eager_calls = UPDATE_COUNT if mode == "eager" else 3
        with mock.patch("edgeq.training.devices._EAGER_CALLS", eager_calls):
            updates.run(UPDATE_COUNT, 1e-4)
        assert updates._update.is_captured == (mode == "graph"), f"the wrong path ran for {mode}"
    return flatten_weights() - initial


def verify(changes: dict) -> dict:
    """Return the relative error of the weight change, for each way of running the same updates."""
    errors = {}
    with configure_torch(threads=4):
        for mode, reference, limit in (
            ("cuda", "cpu", MAX_BF16_ERROR),
            ("graph", "eager", MAX_GRAPH_ERROR),
            ("failed capture", "eager", MAX_GRAPH_ERROR),
        ):
            actual, expected = (compute_weight_change(changes, each) for each in (mode, reference))
            error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
            assert error < limit, f"{mode} differs from {reference} by {error:.1%}"
            errors[f"{mode} against {reference}"] = error
    return errors


def measure_throughput() -> dict:
    """Training steps a second on Pong at equal work, with both libraries on the GPU."""
    peers = [sb3_peer.steps_per_second("Pong", 3_000, envs, 2, device="cuda") for envs in (16, 32)]
    return {"edgeq": learning.measure_throughput("Pong", 40_000, preset="paper"), "SB3": max(peers)}


def measure_training(game: str, *options: str) -> dict:
    """`edgeq train` from launch to exit, scored in int8 on 50 fresh episodes."""
    with tempfile.TemporaryDirectory() as directory:
        trained = edgeq("train", game, "--out", Path(directory, "run"), *options)
        score = score_in_int8(Path(trained["path"]), game, 50)
    return {"wall_seconds": trained["wall_seconds"]} | score


ROWS = {
    "verify paper": (verify, {}),
    "verify pooled": (verify, ROBUST),
    "steps a second": (measure_throughput,),
    **{f"Pong, seed {seed}": (measure_training, "Pong", f"--seed={seed}") for seed in range(3)},
    "Breakout": (measure_training, "Breakout", "--preset=strong"),
}

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device; run this on a machine with an NVIDIA GPU")
    results, host = Results("gpu"), {"gpu": torch.cuda.get_device_name(), "cores": get_cpu_count()}
    for key, call in ROWS.items():
        if chosen(key):
            row = results.get_or_measure(key, lambda call=call: in_fresh_process(*call) | host)
            print(key, json.dumps(row), flush=True)
