"""The environments that are timed, and a trained policy's rollout in each."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from common import CAMERA, PLAIN_DQN, ROOT

import edgeq
from edgeq.envs.factory import open_task_env
from edgeq.inference.session import QFunction
from edgeq.rl.acting import EVAL_EPSILON, generate_steps
from edgeq.storage.bundle import read_bundle
from edgeq.storage.recording import read_steps, record_steps

WORK = ROOT / "runs" / "speed"
REAL_STEPS = 12_000  # a longer buffer repeats them; chunks are compressed independently
SHIPPED = {"Pong": "pong", "SpaceInvaders": "space-invaders", "Breakout": "breakout"}
# Nothing was tuned on the last three games. Name: environment, state, steps to train for.
TRAINED_HERE = {
    "MsPacman": ("MsPacman", "stack", 60_000),
    "camera": (CAMERA, "stack", 6_000),
    "Qbert": ("Qbert", "stack", 6_000),
    "Boxing": ("Boxing", "diff", 6_000),
    "Enduro": ("Enduro", "hybrid", 6_000),
}
CASES = [*SHIPPED, *TRAINED_HERE]
_COMPACT_CASES = ("Pong", "SpaceInvaders", "Enduro", "camera")
INCLUDED = ROOT / "export" / "pong.edgeq"


def pair_with_networks(cases: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each case with `paper`, and some with `compact` too."""
    for case in cases:
        yield case, "paper"
        if case in _COMPACT_CASES:
            yield case, "compact"


def env_of(case: str) -> str:
    return CAMERA if case == "camera" else case


def bundle_of(case: str, network: str = "paper") -> Path:
    """Return the case's bundle. The first call trains it, unless it is in `export/`."""
    if case in SHIPPED and network == "paper":
        return ROOT / "export" / f"{SHIPPED[case]}-stack.edgeq"
    if not (path := WORK / f"{case}-{network}.edgeq").exists():
        env, state, steps = TRAINED_HERE.get(case, (case, "stack", None))
        if network != "paper":  # it plays no rollout, and its speed does not depend on the weights
            steps = 500
        settings = {"network": network, "state": state, "steps": steps}
        run = edgeq.train(env, out=path.with_suffix(""), **PLAIN_DQN | settings)
        edgeq.export(run.path, int8=True, episodes=0, out=path)
    return path


def steps_of(case: str) -> list:
    """Return (actions, step) pairs of a rollout, which is cached in `WORK`."""
    if not (path := WORK / f"{case}.zst").exists():
        bundle, rng = read_bundle(bundle_of(case)), np.random.default_rng(0)
        policy, window = QFunction.of(bundle), bundle.settings.window
        envs = open_task_env(bundle.task, env_of(case))
        steps = generate_steps(envs, policy, window, EVAL_EPSILON, rng)
        WORK.mkdir(parents=True, exist_ok=True)
        path.write_bytes(record_steps(itertools.islice(steps, REAL_STEPS)))
    with path.open("rb") as file:
        return list(read_steps(file, (84, 84)))
