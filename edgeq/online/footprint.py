"""How much more memory a loop needs with a deployed model than with its base bundle."""

import json
import subprocess
import sys
from pathlib import Path

from edgeq.online.budget import estimate_learner_bytes
from edgeq.online.device_trainer import DeviceTrainer
from edgeq.online.learner import get_step_graph_name
from edgeq.online.options import LoopOptions
from edgeq.online.selector import Candidate
from edgeq.rl.trainer import Counters
from edgeq.storage.bundle import Bundle, read_bundle
from edgeq.storage.deployments import MemoryChange
from edgeq.utils import memory
from edgeq.utils.errors import require
from edgeq.utils.units import MIB

_SESSION_FACTOR = 4  # the peak bytes of opening a graph, for each of its own
_RUN_VARIATION_BYTES = 1 * MIB


def estimate_acting_change(bundle: Bundle, base: Bundle) -> MemoryChange:
    """Return an upper estimate for a loop that only acts: it holds both policies, and a bundle."""
    pair = bundle, base
    bundle_bytes = max(sum(len(graph.model) for graph in each.graphs.values()) for each in pair)
    policy_bytes = max(len(each.get_policy_graph().model) for each in pair)
    return MemoryChange(transient_bytes=2 * bundle_bytes + _SESSION_FACTOR * policy_bytes)


def estimate_learning_change(bundle: Bundle, base: Bundle) -> MemoryChange:
    """Return an estimate for a learning loop, without creating a learner."""
    return MemoryChange(estimate_learner_bytes(bundle) - estimate_learner_bytes(base))


def measure_learning_change(
    bundles: tuple[Bundle, Bundle], paths: tuple[Path, Path], options: LoopOptions
) -> MemoryChange:
    """Return the change for a learning loop with `options`.

    `bundles` are the deployed one and the base, and `paths` their files. Only a loop with a cap of
    its own needs more than an estimate, and then each is measured in a new process.

    Raises:
        EdgeqError: A bundle's learner fails on this machine.
    """
    name = get_step_graph_name(dense_only=options.dense_only)
    bundle, base = bundles
    if (bundle.graphs[name], bundle.precisions) == (base.graphs[name], base.precisions):
        return MemoryChange()  # that graph holds no weights
    if options.memory is None:
        return estimate_learning_change(bundle, base)
    new, old = (_run_probe(path, options.dense_only) for path in paths)
    return MemoryChange(new[0] - old[0] + _RUN_VARIATION_BYTES, new[1] - old[1])


def _run_probe(path: Path, dense_only: bool) -> list[int]:
    command = [sys.executable, "-P", "-m", __name__, json.dumps([str(path), dense_only])]
    probe = subprocess.run(command, capture_output=True, text=True)
    cause = (probe.stderr.splitlines() or [f"exit status {probe.returncode}"])[-1]
    require(
        probe.returncode == 0,
        f"the learner of {path} fails here ({cause}); check it with `edgeq doctor`",
    )
    return list(json.loads(probe.stdout))


def _measure_learner(path: str, dense_only: bool) -> tuple[int, int]:
    """Return this process's resident bytes after a loop's warm-up, and its peak above them."""
    memory.limit_heap_growth()
    memory.release_library_pages()
    bundle = read_bundle(Path(path))
    settings, recording = LoopOptions().settings(bundle.settings), bundle.play
    base_policy = Candidate.from_model(bundle)
    trainer = DeviceTrainer(bundle, settings, Counters(), dense_only=dense_only)
    base_policy.arrays.update(trainer.copy_weights())
    del bundle
    _policies = trainer.warm_up(recording, base_policy.q_function)
    memory.trim_heap()
    return (rss_bytes := memory.get_rss_bytes()), memory.get_peak_rss_bytes() - rss_bytes


if __name__ == "__main__":
    print(json.dumps(_measure_learner(*json.loads(sys.argv[1]))))
