"""Checks a machine against the Q-values that a bundle stores for its recording."""

import itertools
from collections.abc import Iterator

import numpy as np

from edgeq.inference.session import QFunction
from edgeq.online.learner import DEVICE_BATCH, OnnxLearner
from edgeq.replay import ReplayBuffer
from edgeq.rl.acting import FrameWindow, State
from edgeq.storage.bundle import Bundle
from edgeq.utils.arrays import NamedArrays

STEP_COUNT = 256
TOLERANCE = {"fp32": 1e-3, "int8": 0.03}  # processors may round a few levels differently


def iterate_stored_states(bundle: Bundle) -> Iterator[State]:
    """Yield the recording's first `STEP_COUNT` states. Each is overwritten by the next."""
    frame_window = FrameWindow(1, bundle.settings.window, bundle.task.observation_spec)
    for actions, step in itertools.islice(bundle.read_stored_steps(), STEP_COUNT):
        yield frame_window.push(step.frames, actions, step.first)


def compute_expected_values(bundle: Bundle) -> NamedArrays:
    """Return the Q-values of the recording as `expected/PRECISION`, of shape (steps, actions)."""
    policies = {name: QFunction(bundle.get_policy_graph(name)) for name in bundle.precisions}
    return {
        f"expected/{precision}": np.concatenate([*map(policy, iterate_stored_states(bundle))])
        for precision, policy in policies.items()
    }


def run_self_test(bundle: Bundle) -> dict[str, float]:
    """Return this machine's largest error at each precision, relative to the largest Q-value."""
    errors = {}
    for name, values in compute_expected_values(bundle).items():
        expected = bundle.arrays[name]
        error = np.abs(values - expected).max() / max(np.abs(expected).max(), 1e-6)
        errors[name.removeprefix("expected/")] = float(error)
    return errors


def can_reduce_td_error(bundle: Bundle) -> bool:
    """Return whether a few updates lower the TD error of one batch with raised targets."""
    frame_shape = bundle.task.observation_spec.frame_shape
    replay = ReplayBuffer(STEP_COUNT, window=bundle.settings.window, frame_shape=frame_shape)
    for _, step in itertools.islice(bundle.read_stored_steps(), 32):
        replay.add(step.frames)
    batch = replay.sample(DEVICE_BATCH, np.random.default_rng(0))
    offset = 1 + 4 * np.abs(bundle.arrays["expected/fp32"]).max()
    batch = batch._replace(returns=batch.returns + offset, discounts=0 * batch.discounts)
    learner = OnnxLearner.of(bundle, bundle.settings)
    first, *_, last = (learner.update(batch, 1e-4).mean() for _ in range(4))
    return bool(last < first)
