"""A Stable-Baselines3 agent as a teacher: action values for the student's states, in its units.

PPO has no action values, and either agent may have learned from clipped or normalized rewards. So
an action's value is a state value, which is fitted to the rewards of the agent's own play, minus a
multiple of its gap to the agent's best action.
"""

import logging
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from edgeq.config.settings import Settings
from edgeq.envs.base import Envs, Step, Task
from edgeq.rl.acting import EVAL_EPSILON, RandomStream, State, create_rng, generate_steps
from edgeq.rl.evaluation import ReturnTracker
from edgeq.rl.reward_scale import compute_reward_scale
from edgeq.training.expert_stacks import StackFormat
from edgeq.training.experts import require_matching_actions
from edgeq.training.run_state import RunState
from edgeq.training.sb3_agents import Sb3Agent
from edgeq.utils.arrays import Array
from edgeq.utils.errors import require
from edgeq.utils.progress import ProgressCallback, summarize_scores

_MIN_CALIBRATION_STEPS = 2_048  # in all environments together
_MAX_CALIBRATION_STEPS = 2_500  # in each, if its first episode is longer
_TRACE_DECAY = 0.9
_MIN_GAP = 0.5  # the root mean square in units of the reward scale, far above a student's error

log = logging.getLogger(__name__)


class _Rollout(NamedTuple):
    """The agent's play, in arrays of (steps, copies, ...), and the first episodes' `scores`."""

    steps: Step  # without frames
    values: Array
    gaps: Array
    scores: list[float]


class Sb3Teacher:
    """The `QValues` of `agent` for a student with `settings` in `task`. Call `calibrate` first.

    Raises:
        EdgeqError: The agent has other actions, or sees more frames than the student.
    """

    def __init__(self, agent: Sb3Agent, task: Task, settings: Settings) -> None:
        require_matching_actions(agent.action_space, task)
        self._agent, self._task, self._settings = agent, task, settings
        self._stack = StackFormat.of(agent.observation_space.shape, task)
        require(
            self._stack.depth <= settings.window,
            f"the teacher sees {self._stack} and the student {settings.window} frames; "
            f"use --state stack --depth {self._stack.depth}",
        )
        self._offset = self._slope = self._gap_scale = 0.0
        if grid := task.action_grid:
            self._grid_values = np.array([*map(grid.get_values, range(grid.count))], np.float32)

    def __call__(self, state: State) -> Array:
        """Return the (batch, actions) values of `state`."""
        return self._combine(*self._evaluate(state))

    def _combine(self, values: Array, gaps: Array) -> Array:
        q_values: Array = self._offset + self._slope * values[..., None] - self._gap_scale * gaps
        return q_values

    def _evaluate(self, state: State) -> tuple[Array, Array]:
        """Return the (batch,) state values and the (batch, actions) gaps, in the agent's units."""
        outputs, values = self._agent.evaluate(self._stack.build(state))
        if isinstance(self._agent.action_space, spaces.Box):
            low, high = self._grid_values[[0, -1]]
            offsets = outputs.reshape(len(outputs), 1, -1).clip(low, high) - self._grid_values
            outputs = -np.linalg.norm(offsets / np.where(high > low, high - low, 1), axis=2)
        best = (outputs + self._task.action_spec.mask).max(axis=1, keepdims=True)
        return values, np.maximum(0, best - outputs)

    def calibrate(self, run: RunState, envs: Envs, progress: ProgressCallback) -> None:
        """Let the agent play in `envs`, report its score, and fit the values to its rewards.

        A new `run` receives the reward scale, and its student starts at the mean value.
        """
        counters, random_scores = run.counters, run.model.random_scores
        log.info(f"The teacher sees {self._stack}")
        settings, (steps, values, gaps, scores) = self._settings, self._play(envs, progress)
        rewards = steps.rewards.clip(-1, 1) if settings.clip_rewards else steps.rewards
        if counters.reward_scale is None and settings.scale_rewards and rewards.any():
            counters.reward_scale = compute_reward_scale(rewards)
        steps = steps._replace(rewards=rewards / (counters.reward_scale or 1))
        self._offset, self._slope = fit_state_values(values, steps, settings.discount)
        typical_gap = float(np.sqrt(np.square(gaps[gaps > 0]).mean())) if gaps.any() else 1.0
        # A DQN's gaps are in the units of its values. They are widened only if they are too small.
        self._gap_scale = max(self._slope * self._agent.is_dqn, _MIN_GAP / typical_gap)
        if not counters.updates:
            _set_initial_value(run, float(self._combine(values, gaps).mean()))
        if scores:
            log.info(f"The teacher scores {summarize_scores(scores)} over {len(scores)} episodes")
        if scores and random_scores and np.mean(scores) <= np.mean(random_scores):
            log.warning(
                "That is no better than random play; if it was trained on other images or steps, "
                "describe them with --gray, --crop, --pixel-format or --action-repeat"
            )

    def _play(self, envs: Envs, progress: ProgressCallback) -> _Rollout:
        settings, tracker = self._settings, ReturnTracker(envs.copies)
        steps, evaluations, scores = list[Step](), list[tuple[Array, Array]](), dict[int, float]()

        def compute_q_values(state: State) -> Array:
            evaluations.append(self._evaluate(state))
            return -evaluations[-1][1]

        limit = min(_MAX_CALIBRATION_STEPS, max(16, settings.steps // 4 // envs.copies))
        rng = create_rng(settings.seed, RandomStream.VALIDATION)
        for _, step in generate_steps(envs, compute_q_values, settings.window, EVAL_EPSILON, rng):
            step_count = len(steps) * envs.copies
            is_enough = len(scores) == envs.copies and step_count >= _MIN_CALIBRATION_STEPS
            if is_enough or len(steps) == limit:
                break
            steps.append(Step(np.empty(0), *(field.copy() for field in step[1:])))
            scores = dict(zip(step.last.nonzero()[0], tracker.add_step(step), strict=True)) | scores
            progress(step_count, None, "steps of the teacher")
        values, gaps = map(np.stack, zip(*evaluations, strict=True))
        whole = [*map(float, scores.values())] if len(scores) == envs.copies else []
        return _Rollout(Step(*map(np.stack, zip(*steps, strict=True))), values, gaps, whole)


def _set_initial_value(run: RunState, value: float) -> None:
    """Start every action value near `value`, which would take Adam thousands of updates."""
    state, is_dueling = run.learner.get_state(), run.model.settings.dueling
    bias = state["weights/head.out.bias"]
    if len(bias) == len(run.model.task.actions) + is_dueling:  # the outputs are not histograms
        bias[: 1 if is_dueling else None] = value
        run.learner.set_state(state)


def fit_state_values(estimates: Array, steps: Step, discount: float) -> tuple[float, float]:
    """Return the offset and the slope that map `estimates` to the expected discounted returns.

    This is Boyan's LSTD(lambda), which bootstraps at a time limit as TD learning does. The slope is
    0 if the estimates do not rise with the returns.

    Args:
        estimates: (steps, copies) state values in any units.
        steps: The steps that led to those states, each field stacked to the same shape.
        discount: The weight of the next step's value.
    """
    mean, deviation = estimates.mean(dtype=float), estimates.std(dtype=float) or 1.0
    features = np.stack([np.ones(estimates.shape), (estimates - mean) / deviation], axis=2)
    matrix, vector, traces = np.zeros((2, 2)), np.zeros(2), np.zeros(features.shape[1:])
    for index in range(1, len(features)):
        discounts = discount * ~steps.terminal[index, :, None]
        traces = (traces + features[index - 1]) * ~steps.first[index, :, None]
        matrix += traces.T @ (features[index - 1] - discounts * features[index])
        vector += traces.T @ steps.rewards[index]
        traces *= _TRACE_DECAY * discounts
    offset, slope = np.linalg.lstsq(matrix, vector)[0]
    if slope <= 0:
        return float(np.linalg.lstsq(matrix[:1, :1], vector[:1])[0][0]), 0.0
    return float(offset - slope * mean / deviation), float(slope / deviation)
