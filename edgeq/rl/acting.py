"""Action selection: frame windows, epsilon-greedy exploration and rollouts."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from edgeq.envs.base import Envs, Step
from edgeq.replay import Batch
from edgeq.replay.steps import NO_ACTION
from edgeq.specs import ObservationSpec
from edgeq.utils.arrays import Array, NamedArrays
from edgeq.utils.errors import require


class State(NamedTuple):
    """What a policy chooses its actions from.

    Attributes:
        windows: (batch, window, *frame_shape) uint8 frames, oldest first.
        previous_actions: (batch, window) int64 action that led to each frame, or `NO_ACTION`.
        first: (batch,) bool: the newest frame starts an episode, which clears a recurrent state.
    """

    windows: Array
    previous_actions: Array
    first: Array

    @classmethod
    def of(cls, batch: Batch, *, is_next: bool = False) -> Self:
        """Return the states of `batch`, or its next states, each as the start of a sequence."""
        first = np.ones(len(batch.windows), bool)
        if is_next:
            return cls(batch.next_windows, batch.next_previous_actions, first)
        return cls(batch.windows, batch.previous_actions, first)

    def select_newest(self, count: int) -> "State":
        """Return a view of the last `count` frames of each window."""
        return State(self.windows[:, -count:], self.previous_actions[:, -count:], self.first)

    def get_inputs(self, spec: ObservationSpec, action_history: bool) -> NamedArrays:
        """Return the arguments of `QNetwork`, which are also the inputs of a policy graph."""
        inputs = {"windows": spec.get_images(self.windows)}
        if spec.sensor_count:
            inputs["sensors"] = spec.get_sensors(self.windows)
        if action_history:
            inputs["previous_actions"] = self.previous_actions
        return {name: np.ascontiguousarray(array) for name, array in inputs.items()}


QValues = Callable[[State], Array]  # returns (batch, actions)

EVAL_EPSILON = 0.01


class RandomStream(IntEnum):
    """Independent random streams of one seed, so evaluation never repeats a training episode."""

    TRAINING = 0
    WARM_UP = 1
    MONITORING = 2
    EVALUATION = 3
    EXPORT = 4
    DEVICE = 5
    EXPLORATION = 6
    SAMPLING = 7
    RECORDING = 8
    VALIDATION = 9


def create_rng(seed: int, stream: RandomStream, step: int = 0) -> np.random.Generator:
    """Return the generator for `seed`, `stream` and `step`. A negative seed raises `EdgeqError`."""
    require(seed >= 0, f"seed must be 0 or more, not {seed}")
    return np.random.default_rng([seed, stream, step])


def start_episodes(envs: Envs, rng: np.random.Generator) -> Step:
    """Reset `envs` with seeds drawn from `rng`, and return the first step."""
    # Draw each seed: consecutive seeds would give runs with adjacent seeds the same episodes.
    return envs.reset(rng.integers(2**31 - 1, size=envs.copies))


class FrameWindow:
    """The last `window` frames of each of `copies` environments, padded as replay pads them.

    Attributes:
        state: The latest `State`. Its arrays change in place.
    """

    def __init__(self, copies: int, window: int, observation_spec: ObservationSpec) -> None:
        shape = observation_spec.frame_shape
        windows = np.zeros((copies, window, *shape), np.uint8)
        self.state = State(windows, np.full((copies, window), NO_ACTION), np.ones(copies, bool))
        # One in-place move shifts all windows. `push` overwrites the frame that crosses into the
        # neighboring window.
        flat, size = windows.data.cast("B"), shape[0] * shape[1]
        self._older, self._newer, self._newest = flat[:-size], flat[size:], windows[:, -1]
        self._flat_actions = self.state.previous_actions.reshape(-1).data

    def push(self, frames: Array, actions: Array | int, first: Array) -> State:
        """Append one step, and return `state`.

        Args:
            frames: (copies, *frame_shape).
            actions: (copies,), the actions that led to `frames`.
            first: (copies,) bool: the frame starts an episode, and so fills its whole window.
        """
        windows, previous_actions, is_first = self.state
        self._older[:], self._flat_actions[:-1] = self._newer, self._flat_actions[1:]
        self._newest[...], previous_actions[:, -1] = frames, actions
        is_first[...] = first
        for env_index in first.nonzero()[0]:
            windows[env_index], previous_actions[env_index] = frames[env_index], NO_ACTION
        return self.state


class RecurrentQFunction:
    """`QValues` for a recurrent network. The hidden state is zeroed at each episode start.

    Args:
        step: Maps a `State` of one frame and the (copies, size) hidden state to the Q-values
            and the next hidden state.
        size: The length of the hidden state.
    """

    def __init__(self, step: Callable[[State, Array], Sequence[Array]], size: int) -> None:
        self._step, self._hidden_state = step, np.zeros((0, size), np.float32)

    def __call__(self, state: State) -> Array:
        """Return the Q-values for the newest frame of each window, and advance the state."""
        windows, _, first = state
        if len(self._hidden_state) != len(windows):
            self._hidden_state = np.zeros((len(windows), self._hidden_state.shape[1]), np.float32)
        self._hidden_state[first] = 0
        q_values, self._hidden_state = self._step(state.select_newest(1), self._hidden_state)
        return q_values


def check_epsilon(epsilon: float) -> None:
    """Raise `EdgeqError` unless `epsilon` is from 0 to 1."""
    require(0 <= epsilon <= 1, f"epsilon must be from 0 to 1, not {epsilon}")


def choose_epsilon_greedy(q_values: Array, epsilon: float, rng: np.random.Generator) -> Array:
    """Return each row's greedy action, or with probability `epsilon` a random one.

    `q_values` has shape (copies, actions). An action whose value is -inf is masked.
    """
    return _randomize_actions(q_values.argmax(axis=1), q_values, epsilon, rng)


def _randomize_actions(
    actions: Array, q_values: Array, probability: float, rng: np.random.Generator
) -> Array:
    for row in (rng.random(len(actions)) < probability).nonzero()[0]:
        actions[row] = rng.choice(np.flatnonzero(q_values[row] != -np.inf))
    return actions


def generate_steps(
    envs: Envs,
    q_values: QValues,
    window: int,
    epsilon: float,
    rng: np.random.Generator,
    noise: float = 0.0,
) -> Iterator[tuple[Array, Step]]:
    """Reset `envs`, and act in them indefinitely. Forbidden actions are masked.

    Args:
        envs: The environments.
        q_values: The Q-function.
        window: The number of frames in its input.
        epsilon: The probability of choosing a random action.
        rng: Seeds the environments and draws the random actions.
        noise: The probability that a random action is executed instead of the chosen one.

    Yields:
        The (copies,) chosen actions and the step that followed. The first item is the reset, with
        actions of 0.

    Raises:
        EdgeqError: `epsilon` is not from 0 to 1.
    """
    check_epsilon(epsilon)
    frame_window = FrameWindow(envs.copies, window, envs.task.observation_spec)
    action_mask = envs.task.action_spec.mask
    actions, step = np.zeros(envs.copies, np.int64), start_episodes(envs, rng)
    executed = actions
    while True:
        yield actions, step
        values = q_values(frame_window.push(step.frames, executed, step.first)) + action_mask
        actions = choose_epsilon_greedy(values, epsilon, rng)
        executed = _randomize_actions(actions.copy(), values, noise, rng) if noise else actions
        step = envs.step(executed)


def generate_random_steps(envs: Envs, rng: np.random.Generator) -> Iterator[tuple[Array, Step]]:
    """Like `generate_steps`, with a uniformly random policy over the allowed actions."""
    zeros = np.zeros((envs.copies, len(envs.task.actions)))
    return generate_steps(envs, lambda _: zeros, window=1, epsilon=1.0, rng=rng)
