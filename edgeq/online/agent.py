"""An agent for a program that owns its control loop: it takes an image and returns an action."""

import time
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from edgeq.envs.base import Step, Task
from edgeq.envs.dead_band import DeadBand
from edgeq.envs.outcomes import parse_outcome
from edgeq.envs.pixel_formats import parse_pixel_format
from edgeq.envs.preprocessing import FrameConverter
from edgeq.inference.loading import load_bundle, load_model, load_task
from edgeq.inference.policy import parse_executed_action
from edgeq.online.acting_session import ActingSession
from edgeq.online.actor import LoopActor
from edgeq.online.budget import measure_memory_to_act, require_cap
from edgeq.online.deadlines import DeadlineStats
from edgeq.online.learning_session import LearningSession
from edgeq.online.memory_monitor import MemoryMonitor
from edgeq.online.options import LoopOptions
from edgeq.online.selector import Candidate, PolicySelector
from edgeq.rl.trainer import Counters
from edgeq.storage.deployments import compute_digest
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.resolve import find_bundle, find_model
from edgeq.utils.errors import require, require_choice
from edgeq.utils.files import StrPath

MAX_SCORE_COUNT = 10_000
_LEARNING_OPTIONS = ("buffer", "dense_only", "learning_rate", "update_every", "checkpoint_seconds")


class OnlineAgent:
    """Acts with a model, and learns from the rewards within a memory budget.

    Call it from one thread at a time. Close it, or use it in a `with` block, to save it. A resumed
    loop keeps each keyword option unless it is given again, and None means not given.

    Args:
        model: A bundle, or without `learn` and `out` also a run's or a loop's directory.
            Default: the loop in `out`, else the newest in the working directory, else the shipped
            Pong.
        learn: Whether to learn, which needs Linux. If false, it only acts.
        out: The loop's directory, which must be empty or hold a loop to resume. `status` and
            `deploy` use it, and it needs Linux. Default: with `learn` a new one in `runs/`, and
            else none.
        demos: A demonstration file, which fills up to half of the buffer first. It needs `learn`.
        actions: Your names for the actions, or their count, to check against the model's.
        dead_band: A pixel that changes by no more than this many gray levels keeps its value.
            Default: the model's.
        pixel_format: As for `Policy.load`.
        task: The environment and its conditions, if they differ from the model's.
        **options: The keyword arguments below.

    Keyword Args:
        memory (str | int): A cap on the resident memory of the process and its children, in bytes
            or as a size such as "128MiB". Default: the free memory.
        hz (float): The rate at which you call `step`, in steps a second. With it, `step` never
            waits for the learner. `math.inf` removes a resumed loop's rate.
        epsilon (float): The probability of a random action. Default: 0.01, or 0 for a `module:Id`
            environment without `learn`.
        forbid (str | int | Sequence): Names or indices of actions never to take, as a sequence or
            a comma list. Default: the model's.
        safe_action (str | int | Sequence): The action that stops the robot: the name or index of a
            Discrete one, and else its exact values. Default: the model's, or STOP or NOOP.
        seed (int): Seeds exploration and sampling. Default: 0.
        buffer (str | int): The capacity of replay in transitions, such as "10k"; at least 100.
            Default: 50,000, or with `memory` as many as fit. It needs `learn`.
        learning_rate (float): Adam's initial step size. Default: 3e-4. It needs `learn`.
        update_every (int): Steps for each update when there is no `hz`. Default: 4. It needs
            `learn`.
        dense_only (bool): Whether to freeze the convolutions. Default: False. It needs `learn`.
        checkpoint_seconds (float): The time between saves. Default: 280. It needs `learn`.

    Attributes:
        safe_action (int | None): The index of the action for you to send on a stop or an error.
        safe_env_action (Any): That action as the environment takes it, or None. It is the only
            form of one that was given as values.
        counters (Counters): `steps`, `updates` and episode `scores` since the loop first started.
        task (Task): The environment, its actions and its conditions.
        options (LoopOptions): The keyword options in effect.

    Raises:
        EdgeqError: An option is unknown or invalid, the model or `out` cannot be used, or `memory`
            is too small. The message gives the fix.
    """

    def __init__(
        self,
        model: StrPath | None = None,
        *,
        learn: bool = True,
        out: StrPath | None = None,
        demos: StrPath | None = None,
        actions: int | Sequence[str] | None = None,
        dead_band: int | None = None,
        pixel_format: str | None = None,
        task: Task | None = None,
        **options: Any,
    ) -> None:
        options = {name: _to_python(value) for name, value in options.items() if value is not None}
        for name in options:
            require_choice("option", name, [field.name for field in fields(LoopOptions)])
        for name in ("demos", *_LEARNING_OPTIONS):
            is_allowed = learn or (options | {"demos": demos}).get(name) is None
            require(is_allowed, f"{name} applies only to learning; add --learn, or leave it out")
        is_allowed = task is not None or "step_timeout" not in options
        require(is_allowed, "step_timeout is for `run`; OnlineAgent calls no environment")
        pixel_format = parse_pixel_format(pixel_format)  # before `out` is created
        path = resolve_model(model, learn, out)
        if actions is not None:
            _require_actions(_to_python(actions), load_task(path).actions)
        if dead_band is not None:
            task = replace(task or load_task(path), dead_band=_to_python(dead_band))

        self._monitor: MemoryMonitor | None = None  # a session has its own
        self.session: LearningSession | ActingSession | None = None
        if learn or out is not None:
            session_class = LearningSession if learn else ActingSession
            self.session = session = session_class(path, out, task, options, demos)
            self.task, self.options, self.counters = session.task, session.options, session.counters
            self.selector, self.deadlines = session.selector, session.deadlines
            settings, self._precision = session.settings, session.precision
        else:
            loaded = load_model(path)
            task = task or loaded.task
            if task.needs_import:  # it may be a robot: do not explore
                options.setdefault("epsilon", 0.0)
            self.options = LoopOptions(**options)
            self.task, self.counters = self.options.safety.constrain(task), Counters()
            self.selector = PolicySelector(Candidate.from_model(loaded), self.task.action_spec.mask)
            self.deadlines = DeadlineStats(self.options.hz)
            settings, self._precision = self.options.settings(loaded.settings), loaded.precisions[0]
            if (cap := self.options.memory_bytes) is not None:
                require_cap(cap, measure_memory_to_act(self.task))
                self._monitor = MemoryMonitor(cap)
        safe_name, spec = self.task.action_spec.safe_action, self.task.observation_spec
        self.safe_action = None if safe_name is None else self.task.actions.index(safe_name)
        self.safe_env_action = self.task.get_safe_env_action()
        self._actor = LoopActor(settings, spec, self.selector.compute_q_values, self.counters)
        self._dead_band = DeadBand(self.task.dead_band, self.task.observation_spec)
        self._converter = FrameConverter(self.task, pixel_format)
        self._frame = np.zeros(spec.frame_shape, np.uint8)
        self._is_episode_over, self._is_closed = True, False

    @property
    def precision(self) -> str:
        """The precision of the base policy: int8 or fp32."""
        return self.session.precision if self.session else self._precision

    def step(
        self,
        picture: Any,
        reward: float = 0.0,
        terminated: bool = False,
        truncated: bool = False,
        *,
        previous: Any = None,
        executed_action: Any = None,
    ) -> int:
        """Record the outcome of the last action, and return the next action.

        Pass an episode's last image with `terminated` or `truncated`, and ignore the result. The
        next image then starts a new episode.

        Args:
            picture: The observation, as for `Policy.act`. Its image's shape must not change while
                the agent is open. With `terminated` it may be None.
            reward: The reward for the last action: a finite scalar, or of shape (1,). It is ignored
                on an episode's first image.
            terminated: Whether the episode reached a state that nothing can follow.
            truncated: Whether the episode was cut off, as by a time limit or a pause.
            previous: The image just before `picture`, for a model that pools the last two.
            executed_action: As for `Policy.act`: the action that really ran, if it was not the
                last one returned. The agent learns from that one.

        Returns:
            The index of the action, from 0.

        Raises:
            EdgeqError: An argument is invalid, the agent is closed, or `memory` was exceeded and
                replay cannot shrink.
        """
        start_time = time.perf_counter()
        require(not self._is_closed, "this agent is closed; create a new one with the same `out`")
        reward, terminated, truncated = parse_outcome(
            picture is not None, reward, terminated, truncated, "OnlineAgent.step() received"
        )
        if executed_action is not None:
            self._actor.actions[0] = parse_executed_action(self.task, executed_action)
        if picture is not None:  # otherwise the last frame repeats: no value bootstraps from it
            self._frame = self._converter.convert(picture, previous)
        first, self._is_episode_over = self._is_episode_over, terminated or truncated
        values = (self._frame, 0.0 if first else reward, first, terminated, self._is_episode_over)
        step = Step(*(np.array([value]) for value in values))
        self.observe(step._replace(frames=self._dead_band.apply_dead_band(step.frames, step.first)))
        action = self.choose_action()
        self.deadlines.record(seconds := time.perf_counter() - start_time)
        self.deadlines.missed_count += bool(seconds * (self.options.hz or 0) > 1)
        return action

    def decode_action(self, index: int) -> Any:
        """Return the result of `step` as the environment takes it, like `Policy.decode_action`.

        Args:
            index: The action's index.
        """
        return self.task.decode_action(index)

    def observe(self, step: Step) -> None:
        """Record one preprocessed `step`. `run` calls this; your own loop calls `step`."""
        if self._monitor is not None:
            self._monitor.require_within_cap()
        self._actor.observe(step)
        del self.counters.scores[:-MAX_SCORE_COUNT]
        if self.session is not None:
            self.session.observe(self._actor.actions, step)
            self._actor.extend_window(self.selector.window)

    def choose_action(self) -> int:
        """Return the index of the action that follows the latest `observe`."""
        return int(self._actor.act()[0])

    def close(self, failure: BaseException | None = None) -> None:
        """Save the loop and free its memory. A second call does nothing.

        Args:
            failure: The exception that ended your loop, for `status` to show.

        Raises:
            EdgeqError: `memory` was exceeded, and no `failure` is given. The loop is saved first.
            OSError: The last save failed, as on a full disk.
        """
        was_closed, self._is_closed = self._is_closed, True
        if self.session is not None and not was_closed:
            self.session.close(failure)
        if self._monitor is not None and not was_closed:
            self._monitor.close()
            if failure is None:
                self._monitor.require_within_cap()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.close(error if isinstance(error, Exception) else None)


def resolve_model(model: StrPath | None, learn: bool, out: StrPath | None) -> Path:
    """Return `out` if it holds a loop to resume, and else `model` or the default model.

    Raises:
        EdgeqError: With `learn` or `out`, `model` is a loop other than `out`, or `out` holds a
            loop that never had that model.
    """
    if not learn and out is None:
        return find_model(model)
    if out is None or not (directory := LoopDirectory(Path(out))).exists():
        require(
            model is None or not LoopDirectory(Path(model)).exists(),
            f"{model} is a loop's directory; resume it with --out {model}, or export it first",
        )
        return find_bundle(model)
    if model is not None and Path(model).resolve() != directory.path.resolve():
        # A service keeps its command line, whatever has been deployed since.
        digests = {
            digest for each in directory.deployments.read_records() for digest in each.digests
        }
        digests.add(compute_digest(directory.load_base()))
        require(
            compute_digest(load_bundle(Path(model))) in digests,
            f"{out} began from another model than {model}; leave the model out to resume it, "
            "give it that model with `edgeq deploy`, or choose another --out",
        )
    return directory.path


def _require_actions(actions: int | Sequence[str], expected: tuple[str, ...]) -> None:
    require(
        actions == len(expected) if isinstance(actions, int) else tuple(actions) == expected,
        f"the model was trained with the actions {expected}, not {actions}; "
        "use a model trained on yours",
    )


def _to_python(value: Any) -> Any:
    """Convert numpy scalars and arrays to Python values, which compare and serialize as JSON."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
