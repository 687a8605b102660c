"""The options of the on-device loop, and the training settings that are derived from them."""

import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from edgeq.config.settings import Settings
from edgeq.envs.safety import ForbiddenActions, SafeAction, SafetyOptions
from edgeq.online.learner import DEVICE_BATCH
from edgeq.rl.acting import EVAL_EPSILON, check_epsilon
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.utils.deserialize import convert_json, translate_corruption_errors
from edgeq.utils.errors import require
from edgeq.utils.units import parse_count, parse_size

DEFAULT_BUFFER = 50_000
MIN_BUFFER = 100
_MAX_N_STEP = 4  # replay holds the actions of older policies, which biases longer returns
_MIN_ACTION_GAP = 0.7  # a small buffer soon evicts bad actions; wide gaps keep them suboptimal
_DECAY_STEPS, _FINAL_RATE_FACTOR = (25_000, 100_000), 0.1
_UNLIMITED = 10**12


@dataclass(frozen=True)
class LoopOptions:
    """The keyword options of `OnlineAgent` and `run`, whose docstrings describe them.

    Raises:
        EdgeqError: A value is out of range.
    """

    buffer: str | int | None = None
    memory: str | int | float | None = None
    hz: float | None = None
    epsilon: float = EVAL_EPSILON
    forbid: ForbiddenActions | None = None
    safe_action: SafeAction | None = None
    dense_only: bool = False
    learning_rate: float = 3e-4
    update_every: int | float = 4
    checkpoint_seconds: float = 280
    seed: int = 0
    step_timeout: float | None = None

    def __post_init__(self) -> None:
        if self.hz == math.inf:  # how a resumed loop removes its stored rate
            object.__setattr__(self, "hz", None)
        for name in ("hz", "checkpoint_seconds"):
            value = getattr(self, name)
            is_valid = value is None or 0 < value < math.inf
            require(is_valid, f"{name} must be more than 0, not {value}")
        check_epsilon(self.epsilon)
        require(self.transitions >= MIN_BUFFER, f"buffer must be {MIN_BUFFER} transitions or more")
        require(self.memory_bytes != 0, "memory must be more than 0, such as 128MiB")

    @property
    def transitions(self) -> int:
        """The capacity of replay. With `memory` and no `buffer`, only the cap limits it."""
        if self.buffer is None:
            return DEFAULT_BUFFER if self.memory is None else _UNLIMITED
        return parse_count(self.buffer)

    @property
    def memory_bytes(self) -> int | None:
        """The memory cap, or None."""
        return None if self.memory is None else parse_size(self.memory)

    def settings(self, trained: Settings) -> Settings:
        """Return the network and the loss of `trained`, with the device's other settings."""
        return replace(
            trained,
            method="dqn",
            buffer=self.transitions,
            buffer_bytes=0,
            storage="compressed",
            copies=1,
            seed=self.seed,
            explore_steps=0,
            final_epsilon=self.epsilon,
            learning_starts=min(1_000, self.transitions // 2),
            update_every=math.ceil(self.update_every),
            batch_size=DEVICE_BATCH,
            n_step=min(trained.n_step, _MAX_N_STEP),
            action_gap=max(trained.action_gap, _MIN_ACTION_GAP),
            learning_rate=self.learning_rate,
            decay_share=0.0,
            demo_share=Settings.demo_share,
        )

    def get_learning_rate(self, stable_steps: int) -> float:
        """Return the rate after `stable_steps` unchanged steps: high to adapt, low to converge."""
        decay_fraction = float(np.interp(stable_steps, _DECAY_STEPS, (0, 1)))
        return self.learning_rate * math.pow(_FINAL_RATE_FACTOR, decay_fraction)

    def to_stored_dict(self) -> dict[str, Any]:
        """Return the non-default options as JSON. The rest follow each release's defaults."""
        changed = {name: v for name, v in asdict(self).items() if v != getattr(LoopOptions, name)}
        return dict(json.loads(json.dumps(changed, default=lambda value: value.tolist())))

    @property
    def safety(self) -> SafetyOptions:
        """The options that apply to the environment."""
        return SafetyOptions(self.safe_action, self.forbid, self.hz, self.step_timeout)


def read_loop_options(directory: LoopDirectory | None) -> LoopOptions:
    """Return the options stored in `directory`, or the defaults if it is None.

    Raises:
        EdgeqError: The stored options are damaged.
    """
    if directory is None:
        return LoopOptions()
    with translate_corruption_errors(directory.path):
        return convert_json(directory.read_options(), LoopOptions)
