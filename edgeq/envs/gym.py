"""Instances of a Gymnasium environment with images, stepped in this process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from edgeq.envs.base import Envs, Step, Task
from edgeq.envs.construction import RENDER_MODE, Env, make_env
from edgeq.envs.description import describe_task
from edgeq.envs.options import EnvOptions
from edgeq.envs.outcomes import parse_outcome
from edgeq.envs.preprocessing import FrameConverter
from edgeq.envs.watchdog import Activity, Watchdog
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, find_user_traceback, format_single_line, require
from edgeq.utils.signals import StopRequested, is_stop_requested

_API_ADVICE = (
    "reset(seed=, options=) must return (observation, info), and step(action) must return "
    "(observation, reward, terminated, truncated, info)"
)


class GymEnvs(Envs):
    """Instances of a Gymnasium environment, stepped sequentially. See `Envs`.

    Args:
        task: Describes the environment, and how it is constructed and preprocessed.
        copies: The number of instances.
        watchdog: Times each call of each instance separately.
        scored: Whether to give episodes a time limit if they have none.
        first_env: An open instance to use as the first, which this object closes.

    Raises:
        EdgeqError: The environment cannot be opened. `reset` and `step` raise it for an invalid
            observation or reward.
    """

    def __init__(
        self,
        task: Task,
        copies: int,
        watchdog: Watchdog,
        *,
        scored: bool,
        first_env: Env | None = None,
    ) -> None:
        def open_instance() -> Env:
            return make_env(task.env, task.env_args, render=task.render, scored=scored)

        with ExitStack() as cleanup:
            self._envs = [
                cleanup.enter_context(open_instance() if first_env is None else first_env)
            ]
            try:
                for _ in range(copies - 1):
                    self._envs.append(cleanup.enter_context(open_instance()))
            except Exception as error:
                raise EdgeqError(
                    f"{task.env} opens once, but not {copies} times ({format_single_line(error)}); "
                    "for a single machine, add --set copies=1"
                ) from error
            self._cleanup = cleanup.pop_all()
        self.task, self.copies, self._watchdog = task, copies, watchdog
        self._observations: list[Any] = [None] * copies
        self._inputs: list[Any] = [None] * copies if task.render else self._observations
        self._step_source = f"{task.env}.step() returned"
        # By whether the observation is an episode's first, so that an error names the method.
        methods = ("render", "render") if task.render else ("step", "reset")
        self._converters = [
            FrameConverter(task, source=f"{task.env}.{method}() returned") for method in methods
        ]

    @classmethod
    def open(
        cls,
        name: str,
        copies: int,
        watchdog: Watchdog,
        options: EnvOptions,
        stored: Task | None,
        *,
        scored: bool,
        full_frames: bool,
    ) -> "GymEnvs":
        """Open `name`, and derive the task from its spaces.

        Args:
            name: A Gymnasium id, or `module:Id`.
            copies: As for the constructor.
            watchdog: As for the constructor.
            options: The user's choices, completed from `stored`.
            stored: The task of the model or the demonstrations that frames must match, if any.
            scored: As for the constructor.
            full_frames: Whether frames are 210x160.

        Raises:
            EdgeqError: The environment cannot be opened or has unsupported spaces.
        """
        render = bool(options.render)
        if options.render is None and stored and stored.render:
            # Another simulator renders too, and a robot observes through its camera.
            with make_env(name, options.env_args) as env:
                render = RENDER_MODE in env.metadata.get("render_modes", ())
        with ExitStack() as on_error:
            env = make_env(name, options.env_args, render=render, scored=scored)
            on_error.enter_context(env)
            rendered = None
            if render:  # no space declares the shape of its images
                with _translate_api_errors(name):
                    env.reset(seed=0)
                    rendered = _render_image(name, env)
            task = describe_task(name, env, options, stored, rendered, full_frames=full_frames)
            on_error.pop_all()
        return cls(task, copies, watchdog, scored=scored, first_env=env)

    def reset(self, seeds: Array) -> Step:
        """Start an episode in every instance, from the (copies,) integer `seeds`."""
        self._last = np.ones(self.copies, bool)
        return self._advance(np.zeros(self.copies, int), seeds.tolist())

    def step(self, actions: Array) -> Step:
        """Apply the (copies,) `actions`. An instance whose episode has ended is reset instead."""
        return self._advance(actions, [None] * self.copies)

    def _advance(self, actions: Array, seeds: list[Any]) -> Step:
        first, task = self._last, self.task
        frames = np.empty((self.copies, *task.observation_spec.frame_shape), np.uint8)
        rewards = np.zeros(self.copies)
        is_terminal, is_truncated = np.zeros((2, self.copies), bool)
        with _translate_api_errors(task.env):
            for i, env in enumerate(self._envs):
                if first[i]:
                    self._watchdog.begin(Activity.RESETTING)
                    observation, _ = env.reset(seed=seeds[i])
                else:
                    result = self._repeat_action(env, int(actions[i]))
                    observation, rewards[i], is_terminal[i], is_truncated[i] = result
                # No value bootstraps from a terminal observation, so the last can replace None.
                if observation is not None or not is_terminal[i]:
                    self._observations[i] = observation
                if task.render:
                    self._inputs[i] = _render_image(task.env, env)
                frames[i] = self._converters[int(first[i])].convert(self._inputs[i])
        self._last = is_terminal | is_truncated
        return Step(frames, rewards, first, is_terminal, self._last)

    def _repeat_action(self, env: Env, action: int) -> tuple[Any, float, bool, bool]:
        """Step `action_repeat` times or until the episode ends, and sum the rewards."""
        total_reward = 0.0
        for repetition in range(self.task.action_repeat):
            if repetition and is_stop_requested():
                raise StopRequested
            self._watchdog.begin(Activity.STEPPING)
            observation, reward, terminated, truncated, _ = env.step(self._decode_action(action))
            has_observation = observation is not None or self.task.render
            reward, terminated, truncated = parse_outcome(
                has_observation, reward, terminated, truncated, self._step_source
            )
            total_reward += reward
            if terminated or truncated:
                break
        return observation, total_reward, terminated, truncated

    def _decode_action(self, action: int) -> Any:
        is_safe = action == self.task.safe_index
        return self.task.get_safe_env_action() if is_safe else self.task.decode_action(action)

    def send(self, action: int) -> None:
        """Step every instance once with `action`, and keep only whether its episode ended."""

        def step_instance(index: int) -> None:
            _, _, terminated, truncated, _ = self._envs[index].step(self._decode_action(action))
            has_ended[index] |= bool(np.any(terminated) or np.any(truncated))

        self._last = has_ended = self._last.copy()  # the latest `Step` holds the original
        with ExitStack() as calls:  # an error in one instance does not skip the others
            for index in range(self.copies):
                calls.callback(step_instance, index)

    def get_observation(self) -> Any:
        """Return the latest observation of instance 0, even if `render()` gives the frames."""
        return self._observations[0]

    def get_image(self) -> Array:
        """Return the latest image of instance 0, as uint8 RGB or gray."""
        return self._converters[0].get_image(self._inputs[0])

    def close(self) -> None:
        """Close every instance."""
        self._cleanup.close()


def _render_image(name: str, env: Env) -> Array:
    try:
        image = env.render()
    except NotImplementedError:
        image = None
    require(
        image is not None,
        f"{name}.render() returned no image for render_mode={RENDER_MODE!r}; implement that, or "
        "leave out --render",
    )
    return np.asarray(image)


@contextmanager
def _translate_api_errors(name: str) -> Iterator[None]:
    """Explain an error from the signature or the result of `reset` or `step`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if isinstance(error, EdgeqError) or find_user_traceback(error):
            raise
        raise EdgeqError(f"{name}: {format_single_line(error)}; {_API_ADVICE}") from None
