"""The line follower with faults that break a trained policy, and the bundles of on_device.py.

Usage: python -m benchmarks.device_tasks BUNDLE OUT    # writes BUNDLE with action history to OUT
"""

import sys
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np

from examples.line_follower import LineFollower


class PermutedActions(LineFollower):
    """The motors are rewired: LEFT drives straight, STRAIGHT turns right, and RIGHT turns left."""

    def step(self, action: int) -> tuple:
        return super().step((0, 2, 3, 1)[action])


class InvertedImage(LineFollower):
    """The camera sees a bright line on a dark floor."""

    def capture_image(self) -> np.ndarray:
        return 255 - super().capture_image()


for task in (PermutedActions, InvertedImage):
    gymnasium.register(f"{task.__name__}-v0", task, max_episode_steps=200)


def add_action_history(source: Path, out: Path) -> None:
    """Give a bundle action history through weights of zero, which leave its values unchanged."""
    from edgeq.conversion.bundling import quantize_policy
    from edgeq.conversion.tracing import build_policy_graph
    from edgeq.conversion.train_step import build_train_step_graph
    from edgeq.online.selftest import compute_expected_values
    from edgeq.replay import ReplayBuffer
    from edgeq.storage.bundle import read_bundle, write_bundle

    bundle = read_bundle(source)
    settings = replace(bundle.settings, action_history=True)
    specs = bundle.task.observation_spec, bundle.task.action_spec
    policy = build_policy_graph(settings, *specs)
    zeros = {"context.weight": np.zeros(policy.slots["context.weight"]["shape"])}
    graphs = {
        "policy": policy.with_values(bundle.graphs["policy"].values() | zeros),
        "train_step": build_train_step_graph(settings, *specs),
    }
    replay = ReplayBuffer(10_000, window=settings.window)
    for actions, step in bundle.read_stored_steps():
        replay.add(step.frames, actions, first=step.first)
    int8_graphs, arrays = quantize_policy(settings, *specs, graphs["policy"], replay)
    bundle = replace(bundle, settings=settings, graphs=graphs | int8_graphs, arrays=arrays)
    write_bundle(replace(bundle, arrays=arrays | compute_expected_values(bundle)), out)


if __name__ == "__main__":
    add_action_history(*map(Path, sys.argv[1:]))
