"""The safe action, forbidden actions and the control rate, applied to every opened environment."""

import itertools
import logging
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from edgeq.envs.actions import ActionGrid
from edgeq.envs.base import Envs, EnvWrapper, Step, Task
from edgeq.envs.watchdog import Activity, CallTimeoutError, Watchdog
from edgeq.utils.arrays import Array
from edgeq.utils.errors import EdgeqError, format_single_line, require, require_choice
from edgeq.utils.signals import StopRequested, is_stop_requested, sleep_until, unwind_on_signals

SafeAction = str | int | float | Sequence[Any]
ForbiddenActions = str | int | float | Sequence[str | int | float]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SafetyOptions:
    """Options of every command that steps an environment.

    Args:
        safe_action: The action to send before a pause or an exit: the name or index of a Discrete
            one, and else its exact values. Default: the model's, or the one named STOP or NOOP.
        forbid: Names or indices of actions never to take, as a sequence or a comma list.
        hz: Steps per second. Default, and with `math.inf`: as fast as possible.
        step_timeout: Seconds after which a `step` is interrupted. Default: 60, or 5 with `hz`.
    """

    safe_action: SafeAction | None = None
    forbid: ForbiddenActions | None = None
    hz: float | None = None
    step_timeout: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.safe_action, np.ndarray | np.generic):  # `profile` sends it as JSON
            object.__setattr__(self, "safe_action", np.asarray(self.safe_action).tolist())
        for name in ("hz", "step_timeout"):
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be more than 0, not {value}")

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> Self:
        """Remove this class's fields from the keyword arguments `options`, and return them."""
        return cls(**{field.name: options.pop(field.name, None) for field in fields(cls)})

    @property
    def finite_hz(self) -> float | None:
        """`hz`, or None if the rate is unlimited."""
        return None if self.hz == math.inf else self.hz

    def with_timing_of(self, stored: "SafetyOptions") -> Self:
        """Return a copy whose missing `hz` and `step_timeout` are those of `stored`."""
        step_timeout = self.step_timeout or stored.step_timeout
        return replace(self, hz=self.hz or stored.hz, step_timeout=step_timeout)

    def constrain(self, task: Task) -> Task:
        """Return `task` with these forbidden and safe actions, where they are given."""
        if (items := self.forbid) is not None:
            items = items if isinstance(items, list | tuple) else str(items).split(",")
            groups = (_find_action_names(task, item) for item in items if str(item).strip())
            task = replace(task, forbidden=tuple(dict.fromkeys(itertools.chain(*groups))))
        is_any_allowed = set(task.forbidden) != set(task.actions)
        require(is_any_allowed, "every action is forbidden; allow one or more")
        if task.action_grid:
            action = task.safe_values if self.safe_action is None else self.safe_action
            return task if action is None else _set_safe_values(task, task.action_grid, action)
        if self.safe_action is None:
            return task
        return replace(task, safe_action=_find_action_name(task, self.safe_action))


def _set_safe_values(task: Task, grid: ActionGrid, action: object) -> Task:
    """Return `task` with the exact values of `action`, and their name if they are on the grid."""
    values = grid.parse_values(action, "safe_action")
    grid.require_contains(values, "safe_action")
    index = grid.find_nearest(values)
    is_on_grid = np.array_equal(task.decode_action(index), grid.create_action(values))
    name = task.actions[index] if is_on_grid else None
    return replace(task, safe_action=name, safe_values=values)


def _find_action_names(task: Task, pattern: object) -> list[str]:
    """Return the actions that `pattern` names. On a grid a number is a value, not an index."""
    if task.action_grid is None:
        return [_find_action_name(task, pattern)]
    names = [task.actions[index] for index in task.action_grid.find_matches(str(pattern))]
    require(
        names,
        f"unknown action {pattern!r}; expected a name such as {task.actions[-1]}, or * for a "
        f"value; the levels are {task.action_grid.format_levels()}",
    )
    return names


def _find_action_name(task: Task, action: object) -> str:
    """Look `action` up by its name, in any case, or by its index."""
    names = {name.upper(): name for name in task.actions}
    # Numeric names are the environment's own action values, which take precedence over indices.
    if not all(name.lstrip("-").isdigit() for name in names):
        names |= {str(index): name for index, name in enumerate(task.actions)}
    require_choice("action", key := str(action).strip().upper(), names)
    return names[key]


class SafetyWrapper(EnvWrapper):
    """Steps at the control rate, and sends the safe action before a pause, a stall or `close`.

    `reset` and `step` raise `StopRequested` once a stop has been requested, and `EdgeqError` if
    the step times out.

    Args:
        inner: The environments to wrap.
        hz: Steps per second, or None.
        watchdog: Times the calls. `close` stops it.
        is_emulator: An emulator halts between steps, so it is sent no safe action.
    """

    def __init__(
        self, inner: Envs, hz: float | None, watchdog: Watchdog, *, is_emulator: bool
    ) -> None:
        super().__init__(inner, inner.task)
        self.watchdog, self._period = watchdog, 1 / hz if hz else None
        self.closes_on_stall = False  # otherwise a stall is a pause
        self.missed_deadline_count = 0
        self.follows_safe_action = False  # an unreported safe action preceded the latest step
        self._is_emulator = is_emulator
        self._is_moving = self._was_stopped = self._is_closed = False
        self._deadline: float | None = None
        self._cleanup = ExitStack()
        if not is_emulator:  # a Python caller's SIGTERM would otherwise skip `close`
            self._cleanup.enter_context(unwind_on_signals())
        self._cleanup.callback(watchdog.close)

    @property
    def _safe_action(self) -> int | None:
        return None if self._is_emulator else self.task.safe_index

    def reset(self, seeds: Array) -> Step:
        """Start the watchdog and the control schedule, and reset the environments with `seeds`."""
        self.watchdog.start(self._handle_stall)
        step = self._call(Activity.RESETTING, self._inner.reset, seeds)
        self._deadline = time.monotonic()
        return step

    def step(self, actions: Array) -> Step:
        """Wait for the next control period, and apply `actions`."""
        if self._period is not None:
            now = time.monotonic()
            deadline = now if self._deadline is None else self._deadline + self._period
            self.missed_deadline_count += now > deadline
            self._deadline = max(now, deadline)  # a late step shifts the schedule: no burst follows
            sleep_until(self._deadline)
        return self._call(Activity.STEPPING, self._inner.step, actions)

    def _call(self, activity: Activity, method: Callable[[Array], Step], argument: Array) -> Step:
        try:
            self.watchdog.begin(activity)
            require(
                not self._is_closed,
                "the policy or its output stalled, so the environment was stopped and closed; "
                "look for swapping or throttling with `edgeq doctor`",
            )
            if is_stop_requested():
                raise StopRequested
            self.follows_safe_action, self._was_stopped = self._was_stopped, False
            self._is_moving = True
            step = method(argument)
            self.watchdog.begin(Activity.DECIDING)
        except BaseException as error:
            self.watchdog.has_failed = True
            self.watchdog.begin(Activity.PAUSED)
            # The signal may have ended a simulator's own process, or a worker, as well.
            if is_stop_requested() and isinstance(error, CallTimeoutError | Exception):
                if isinstance(error, Exception):
                    log.info(f"While stopping: {format_single_line(error)}")
                raise StopRequested from None
            if not isinstance(error, CallTimeoutError):
                raise
            raise EdgeqError(
                f"{self.task.env}.step() did not return in {self.watchdog.step_timeout:g} s; check "
                "its camera and its link to the robot, or raise --step-timeout"
            ) from None
        return step

    def pause(self) -> None:
        """Send the safe action, and suspend the watchdog until the next `reset` or `step`."""
        self.watchdog.begin(Activity.PAUSED)
        was_moving, self._is_moving, self._deadline = self._is_moving, False, None
        if was_moving and (action := self._safe_action) is not None:
            self._was_stopped = True
            # An error here must not replace the exception that is being handled.
            self._shut_down(Activity.STOPPING, lambda: self._inner.send(action), Exception)

    def close(self) -> None:
        """Send the safe action, close the environments, and stop the watchdog."""
        self.watchdog.has_failed |= sys.exception() is not None
        with self._cleanup:
            self._stop_and_close()

    def _stop_and_close(self) -> None:
        try:
            self.pause()
        finally:
            if not self._is_closed:
                self._is_closed = True
                self._shut_down(Activity.CLOSING, self._inner.close, CallTimeoutError)

    def _handle_stall(self) -> None:
        if self.closes_on_stall:
            self._stop_and_close()
        elif self._is_moving and self._safe_action is not None:
            self.pause()
            log.warning(f"The policy stalled, so {self.task.env} was sent the safe action")

    def _shut_down(
        self, activity: Activity, call: Callable[[], None], logged_error: type[BaseException]
    ) -> None:
        try:
            self.watchdog.begin(activity)
            call()
        except (CallTimeoutError, logged_error) as error:
            operation = "the safe action" if activity is Activity.STOPPING else "close()"
            cause = str(error) or "it timed out"
            log.warning(f"{self.task.env} did not finish {operation} ({cause})")
        finally:
            self.watchdog.begin(Activity.PAUSED)
