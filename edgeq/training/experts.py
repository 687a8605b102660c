"""DAgger's experts. Each sees the learner's episodes through its own preprocessing."""

import hashlib
import operator
import os
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgeq.envs.base import ATARI_REPEAT, Envs, EnvWrapper, Step, Task
from edgeq.envs.construction import import_from_working_directory
from edgeq.envs.dead_band import DeadBand
from edgeq.envs.factory import find_rom
from edgeq.envs.preprocessing import to_frame
from edgeq.inference.loading import load_model
from edgeq.inference.session import QFunction
from edgeq.rl.acting import FrameWindow, State
from edgeq.specs import DQN_FRAMES
from edgeq.storage.model import Model
from edgeq.storage.resolve import find_bundle
from edgeq.training.expert_stacks import ImageStack, fits_stack
from edgeq.training.sb3_agents import Sb3Agent, read_sb3_file
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, require

Labeler = Callable[[Array, Step], Array]  # (the actions that led to a step, that step) -> actions
Chooser = Callable[[State], Array]


class Expert(NamedTuple):
    """An expert that can label episodes.

    Attributes:
        identity: A name or checksum, which must be the same when a run resumes.
        create_labeler: Returns a function from each step of the given environments to actions.
        takes_images: Whether it needs raw observations, which only a single environment provides.
        model: Its model, if it is one of edgeq's.
        agent: Its networks, if it is a Stable-Baselines3 agent that can be distilled.
    """

    identity: str
    create_labeler: Callable[[Envs], Labeler]
    takes_images: bool
    model: Model | None = None
    agent: Sb3Agent | None = None


class LabelingWrapper(EnvWrapper):
    """Records in `previous_labels` what `expert` would have done in place of the last actions."""

    def __init__(self, inner: Envs, expert: Expert) -> None:
        super().__init__(inner, inner.task)
        self._labeler = expert.create_labeler(inner)
        self._labels = self.previous_labels = np.zeros(inner.copies, np.int64)

    def reset(self, seeds: Array) -> Step:
        """Reset the environments with `seeds`, and label their first frames."""
        return self._label(np.zeros(self.copies, np.int64), self._inner.reset(seeds))

    def step(self, actions: Array) -> Step:
        """Step the environments with `actions`, and label the resulting frames."""
        return self._label(actions, self._inner.step(actions))

    def _label(self, actions: Array, step: Step) -> Step:
        self.previous_labels, self._labels = self._labels, self._labeler(actions, step)
        return step


def find_expert(expert: Any) -> Expert:
    """Load `expert`: a model's path, `module:name`, a callable or a Stable-Baselines3 model."""
    if isinstance(expert, str) and re.fullmatch(r"[\w.]+:[\w.]+", expert):
        try:
            with import_from_working_directory():
                expert = pkgutil.resolve_name(expert)
        except (ImportError, AttributeError, ValueError) as error:
            raise EdgeqError(f"cannot load the expert {expert}: {error}") from None
    if is_sb3_file(expert):
        return wrap_agent(read_sb3_file(Path(expert)))
    if expert is None or isinstance(expert, str | Path):
        return wrap_model(load_model(find_bundle(expert)))
    name = getattr(expert, "__qualname__", type(expert).__qualname__)
    if hasattr(expert, "predict") and hasattr(expert, "observation_space"):
        return _wrap_stable_baselines(expert, name)
    require(callable(expert), f"an expert is a model's path or a callable, not a {name}")
    reset = getattr(expert, "reset", None)
    return Expert(
        name, lambda envs: _create_callable_labeler(expert, envs, reset), takes_images=True
    )


def is_sb3_file(source: object) -> bool:
    """Return whether `source` is the path of a saved Stable-Baselines3 agent."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".zip"


def wrap_agent(agent: Sb3Agent) -> Expert:
    """Return `agent` as an expert."""
    return _wrap_stable_baselines(agent, agent.identity)._replace(agent=agent)


def require_matching_actions(space: Any, task: Task) -> None:
    """Raise `EdgeqError` unless an agent's action `space` has the size of that of `task`."""
    grid = task.action_grid
    require(
        space.shape == grid.shape if grid else getattr(space, "n", 0) == len(task.actions),
        f"the expert has the actions {space} and {task.env} has "
        f"{f'the shape {grid.shape}' if grid else len(task.actions)}; name one that was "
        "trained on it",
    )


def wrap_model(model: Model) -> Expert:
    """Return `model` as an expert."""

    def create_labeler(envs: Envs) -> Labeler:
        expert_task, learner_task = model.task, envs.task
        expert_task.require_compatible(learner_task)
        require(
            not expert_task.is_other_environment(learner_task),
            f"the expert plays {expert_task.env}; name one for {learner_task.env} with --expert",
        )
        require(
            learner_task.full_frames or not expert_task.full_frames,
            "the expert needs full frames, which this learner skips; name a convolutional one",
        )

        def chooser() -> Chooser:
            q_values = QFunction.of(model, "fp32")
            return lambda state: q_values(state).argmax(axis=1)

        return _FrameLabeler(envs, expert_task, model.settings.window, chooser)

    return Expert(
        hashlib.sha256(model.graphs["policy"].model).hexdigest(), create_labeler, False, model
    )


def _wrap_stable_baselines(model: Any, name: str) -> Expert:
    """It gets the observation, a stack of images, or of 84x84 frames as from `AtariWrapper`."""
    shape = tuple(model.observation_space.shape or ())
    dqn_shape = DQN_FRAMES.frame_shape
    fits_frames = len(shape) == 3 and fits_stack(shape, dqn_shape)

    def act(observation: Array) -> Any:
        return model.predict(observation, deterministic=True)[0]

    def create_labeler(envs: Envs) -> Labeler:
        require_matching_actions(model.action_space, envs.task)
        layout, image_shape = envs.task.layout, envs.task.picture_shape
        # Grey 84x84 images are frames already, and frames include the environment's shifts.
        is_frame = fits_frames and image_shape in (dqn_shape, (*dqn_shape, 1))
        is_bare_array = not (layout.image_key or envs.task.render)
        # Any other observation is a Dict, or the state of a rendered environment.
        if (shape == layout.array_shape and not is_frame) if is_bare_array else len(shape) < 2:
            return _create_callable_labeler(act, envs, None)
        if fits_stack(shape, image_shape) and not is_frame:
            stack = ImageStack(shape, image_shape)
            # It was trained on the camera's own channel order.
            is_bgr = layout.pixel_format == "BGR"
            channels = slice(None, None, -1 if is_bgr else 1)
            return _create_callable_labeler(
                lambda _: act(stack.push(envs.get_image()[..., channels])), envs, stack.reset
            )
        require(
            fits_frames,
            f"the expert observes shape {shape}, which is not a frame stack of {envs.task.env}'s "
            f"{image_shape} images or of {dqn_shape} frames; wrap it in a callable that "
            "preprocesses each image",
        )

        def create_chooser() -> Chooser:
            frame_shape = image_shape if is_frame else (*dqn_shape, 1)
            stacks = [ImageStack(shape, frame_shape) for _ in range(envs.copies)]

            def choose(state: State) -> Any:
                for index in np.flatnonzero(state.first):
                    stacks[index].reset()
                answers = act(np.stack([*map(ImageStack.push, stacks, state.windows[:, -1])]))
                return np.array([_encode_answer(envs.task, answer) for answer in answers])

            return choose

        repeat = ATARI_REPEAT if find_rom(envs.task.env) else 1
        task = Task("", (), (), action_repeat=repeat, pooled_pictures=min(repeat, 2))
        return _FrameLabeler(envs, task, 1, create_chooser)

    return Expert(name, create_labeler, not fits_frames or fits_stack(shape, (*dqn_shape, 3)))


def _create_callable_labeler(
    expert: Callable[[Any], Any], envs: Envs, reset: Callable[[], object] | None
) -> Labeler:
    def label(_: Array, step: Step) -> Array:
        if step.first[0] and reset is not None:
            reset()
        return np.array([_encode_answer(envs.task, expert(envs.get_observation()))])

    return label


def _encode_answer(task: Task, answer: Any) -> int:
    """An expert answers with the index of a Discrete action, and else with the action's values."""
    if task.action_grid:
        return task.encode_action(answer, "the expert's answer")
    count = len(task.actions)
    try:
        return range(count).index(operator.index(np.asarray(answer).item()))
    except (TypeError, ValueError):
        raise EdgeqError(
            f"the expert answered {answer!r}; it must give an index from 0 to {count - 1}"
        ) from None


class _FrameLabeler:
    """Gives an expert the learner's frames, or else a gray copy of them at its own size.

    If only the expert skips frames, it keeps one frame window for each phase of the skip.
    """

    def __init__(self, envs: Envs, task: Task, window: int, chooser: Callable[[], Chooser]) -> None:
        layout, own_layout = task.layout, envs.task.layout
        require(
            layout == own_layout
            or (layout.crop == own_layout.crop and not (layout.color or layout.sensors)),
            f"the expert sees {', '.join(layout.describe()) or 'whole images'}, which the "
            "learner's frames lack; record its demonstrations with that expert",
        )
        self._learner_spec, self._spec = envs.task.observation_spec, task.observation_spec
        skips = envs.task.full_frames and not task.full_frames
        self._pools, phases = skips and task.pooled_pictures > 1, task.action_repeat if skips else 1
        self._phases = [
            (
                DeadBand(task.dead_band, task.observation_spec),
                FrameWindow(envs.copies, window, task.observation_spec),
                chooser(),
            )
            for _ in range(phases)
        ]
        self._has_new_episode = np.ones((phases, envs.copies), bool)
        self._count, self._previous = 0, np.zeros((), np.uint8)

    def __call__(self, actions: Array, step: Step) -> Array:
        frames, phase = step.frames, self._count % len(self._phases)
        if self._pools:
            frames = np.maximum(frames, self._previous * ~step.first[:, None, None])
        if self._spec != self._learner_spec:
            images = self._learner_spec.get_luma(frames).reshape(-1, *self._learner_spec.size)
            frames = np.stack([to_frame(image, shape=self._spec.size) for image in images])
        self._count, self._previous = self._count + 1, step.frames
        self._has_new_episode |= step.first
        first, self._has_new_episode[phase] = self._has_new_episode[phase].copy(), False
        band, window, choose = self._phases[phase]
        return choose(window.push(band.apply_dead_band(frames, first), actions, first))
