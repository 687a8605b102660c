"""The size, latency, agreement and score of each precision of an exported policy."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from edgeq.envs.factory import EnvFactory
from edgeq.inference.session import QFunction
from edgeq.replay import ReplayBuffer
from edgeq.rl.acting import RandomStream, State, create_rng
from edgeq.rl.evaluation import score_episodes
from edgeq.storage.bundle import Bundle
from edgeq.utils.arrays import Array
from edgeq.utils.host import describe_host
from edgeq.utils.progress import ProgressCallback
from edgeq.utils.timing import compute_percentiles, time_calls

_TIMED_WINDOWS = 1_000
_COMPARISON_PERIOD = 8  # steps
_MIN_COMPARED = 200  # frames


class _AgreementCounter:
    """Acts with one policy, and on every `period`th call compares its actions with another's."""

    def __init__(self, acting: QFunction, reference: QFunction, period: int) -> None:
        self._acting, self._reference, self._period = acting, reference, period
        self._call_count = self.agreed = self.compared = 0

    def __call__(self, state: State) -> Array:
        q_values = self._acting(state)
        if self._call_count % self._period == 0:
            expected = self._reference(state)
            self.agreed += int((q_values.argmax(1) == expected.argmax(1)).sum())
            self.compared += len(q_values)
        self._call_count += 1
        return q_values


def _sample_states(replay: ReplayBuffer, rng: np.random.Generator) -> Iterator[State]:
    for _ in range(_TIMED_WINDOWS // 20):
        yield from map(State, *(array[:, None] for array in State.of(replay.sample(20, rng))))


def _label_progress(progress: ProgressCallback, precision: str) -> ProgressCallback:
    return lambda done, total, note: progress(done, total, f"{note}, in {precision}")


def measure_bundle(
    bundle: Bundle,
    replay: ReplayBuffer,
    env_factory: EnvFactory,
    episodes: int,
    seed: int,
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Return the `host`, and under `precisions` the measurements of each policy in `bundle`.

    Args:
        bundle: The policies.
        replay: The states to time them on, and to compare them on if the episodes give too few.
        env_factory: Opens the environments to score in.
        episodes: The episodes to score each policy on, or 0 for none.
        seed: The seed of the episodes and of the sampled states.
        progress: Receives the episode count.
    """
    measured: dict[str, Any] = {"host": describe_host(), "precisions": {}}
    reference = QFunction.of(bundle, "fp32")
    for precision in reversed(bundle.precisions):
        graph, rng = bundle.get_policy_graph(precision), create_rng(seed, RandomStream.EXPORT)
        q_function = QFunction.of(bundle, precision)
        latency = compute_percentiles(time_calls(q_function, _sample_states(replay, rng)), 1e6)
        row: dict[str, Any] = {"bytes": len(graph.model), "latency_us": latency}
        may_skip = episodes and not bundle.settings.is_recurrent  # an LSTM needs every frame
        counter = _AgreementCounter(q_function, reference, _COMPARISON_PERIOD if may_skip else 1)
        if episodes:
            with closing(env_factory.open_for_scoring(episodes)) as envs:
                acting = q_function if precision == "fp32" else counter
                window = bundle.settings.window
                labelled = _label_progress(progress, precision)
                result = score_episodes(envs, acting, window, episodes, rng, progress=labelled)
            row |= {"scores": result.scores, "mean": result.mean}
            measured["protocol"] = result.protocol
        if precision != "fp32":
            source = "fresh games"
            if counter.compared < _MIN_COMPARED:
                source, counter = "stored play", _AgreementCounter(q_function, reference, period=1)
                for state in _sample_states(replay, rng):
                    counter(state)
            row["agreement"] = counter.agreed / counter.compared
            measured["agreement_on"] = f"{counter.compared:,} frames of {source}"
        measured["precisions"][precision] = row
    return measured
