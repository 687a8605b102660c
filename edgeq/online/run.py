"""`edgeq run`: steps an environment with an `OnlineAgent`."""

import gc
import logging
import os
import re
import socket
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgeq.envs.factory import CONDITIONS, EnvFactory
from edgeq.envs.options import CONNECTION_OPTIONS
from edgeq.envs.safety import SafetyOptions, SafetyWrapper
from edgeq.inference.loading import load_task
from edgeq.online.agent import OnlineAgent, resolve_model
from edgeq.online.budget import require_startup_within_cap
from edgeq.online.frame_monitor import FrameMonitor
from edgeq.online.options import read_loop_options
from edgeq.rl.acting import RandomStream, create_rng, start_episodes
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.utils import memory
from edgeq.utils.files import StrPath, lock_path
from edgeq.utils.progress import ProgressCallback, format_progress_note, ignore_progress
from edgeq.utils.signals import StopRequested, handle_stop_signals
from edgeq.utils.units import parse_count

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    """The result of `run`.

    Attributes:
        path: The loop's directory, or None without `learn` and `out`.
        steps: Steps since the loop first started, as are `updates`, `scores` and `swaps`.
        updates: Gradient updates.
        seconds: The wall time of this call.
        scores: The total reward of each finished episode, for the last 10,000 at most.
        protocol: The environment, its conditions, epsilon and the policy's precision.
        deadlines: The latency and the missed deadlines of this call, as in `Status`.
        swaps: The outcomes of trials, as in `Status`.
        learning: The learner's state and memory, as in `Status`, or None without `learn`.
    """

    path: Path | None
    steps: int
    updates: int
    seconds: float
    scores: list[float]
    protocol: str
    deadlines: dict[str, Any]
    swaps: dict[str, int]
    learning: dict[str, Any] | None


def run(
    model: StrPath | None = None,
    *,
    learn: bool = False,
    env: str | None = None,
    steps: str | int | None = None,
    out: StrPath | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> RunResult:
    """Act in an environment, and optionally learn, until `steps` or a stop signal.

    However it ends, the environment gets the safe action and is closed, and then the loop saves. A
    resumed loop keeps each keyword option unless it is given again, and None means not given.

    Args:
        model: A bundle, or without `learn` and `out` also a run's or a loop's directory.
            Default: the loop in `out`, else the newest in the working directory, else the shipped
            Pong.
        learn: Whether to learn while acting, which needs Linux.
        env: An Atari game, a Gymnasium id or `module:Id`. Default: the model's own, except that a
            `module:Id` must always be given.
        steps: The total since the loop first started, such as 5000 or "10k". Default: no limit.
        out: The loop's directory, which must be empty or hold a loop to resume. `status` and
            `deploy` use it, and it needs Linux. Default: with `learn` a new one in `runs/`, and
            else none.
        progress: Called five times a second with the step count, `steps` and a short note.
        **options: The keyword arguments below.

    Keyword Args:
        env_args (dict): The keyword arguments of the environment's constructor. They update the
            model's in its own environment.
        pixel_format (str): RGB, BGR, RGBA, BGRA, YUV420 or GRAY, as the camera delivers it.
            Default: the model's.
        memory (str | int): A cap on the resident memory of the process and its children, in bytes
            or as a size such as "128MiB". Default: the free memory.
        hz (float): The control rate, in steps a second. Default, and with `math.inf`: as fast as
            the learner allows, which makes `seed` reproduce the run.
        step_timeout (float): Seconds after which the environment's `step` is interrupted. Default:
            60, or 5 with `hz`.
        epsilon (float): The probability of a random action. Default: 0.01, or 0 for a `module:Id`
            environment without `learn`.
        forbid (str | int | Sequence): Names or indices of actions never to take, as a sequence or
            a comma list. Default: the model's.
        safe_action (str | int | Sequence): The action to send on a stop: the name or index of a
            Discrete one, and else its exact values. Default: the model's, or STOP or NOOP.
        seed (int): Seeds the environment, exploration and sampling. Default: 0.
        buffer (str | int): The capacity of replay in transitions, such as "10k"; at least 100.
            Default: 50,000, or with `memory` as many as fit. It needs `learn`.
        demos (str | Path): A demonstration file, which fills up to half of the buffer first. It
            needs `learn`.
        learning_rate (float): Adam's initial step size. Default: 3e-4. It needs `learn`.
        update_every (int): Steps for each update when there is no `hz`. Default: 4. It needs
            `learn`.
        dense_only (bool): Whether to freeze the convolutions. Default: False. It needs `learn`.
        checkpoint_seconds (float): The time between saves. Default: 280. It needs `learn`.
        sticky (float): The probability that the last action is repeated instead of the new one.
            This and the next three default to the model's values in its own environment.
        delay (int): Steps before an action takes effect.
        brightness (int): Gray levels added to each frame, from -255 to 255.
        flicker (float): The probability that a frame is black.
        dead_band (int): A pixel that changes by no more than this many gray levels keeps its
            value. Default: the model's.

    Returns:
        The counters, scores, latencies and memory use at the end.

    Raises:
        EdgeqError: An option is unknown or invalid, the model does not match the environment,
            `out` cannot be used, `memory` is too small or was exceeded, or a step timed out.
        OSError: The last save failed, as on a full disk.
    """
    start_time = time.monotonic()
    peak_before = memory.get_peak_rss_bytes() if sys.platform == "linux" else 0
    max_steps = None if steps is None else parse_count(steps)
    path = resolve_model(model, learn, out)
    conditions = {name: options.pop(name, None) for name in (*CONDITIONS, *CONNECTION_OPTIONS)}
    with ExitStack() as stack:
        stack.enter_context(handle_stop_signals())
        safety = SafetyOptions.pop_from(dict(options))
        if out is not None and LoopDirectory(path).exists():  # its task holds the other options
            with lock_path(path):  # fail before opening a robot that another loop is driving
                safety = safety.with_timing_of(read_loop_options(LoopDirectory(path)).safety)
        envs = EnvFactory(env, conditions, load_task(path), safety).open()
        stack.callback(envs.close)
        agent = OnlineAgent(path, learn=learn, out=out, task=envs.task, **options)
        stack.enter_context(agent)
        stack.callback(envs.close)  # before the agent closes, since saving is slow
        frame_monitor = FrameMonitor(path, envs.task.observation_spec)
        require_startup_within_cap(agent.options.memory_bytes, peak_before)
        if agent.options.hz:
            gc.freeze()  # a full collection of all that was imported would miss a deadline
            stack.callback(gc.unfreeze)
        notify_systemd("READY=1")
        if max_steps is not None and max_steps <= agent.counters.steps:
            log.info("This loop has taken that many steps already; raise --steps to continue")
        else:
            _log_safety_notices(agent, conditions)
            envs.closes_on_stall = True
            envs.watchdog.on_healthy = lambda: notify_systemd("WATCHDOG=1")
            with suppress(StopRequested):
                _run_control_loop(envs, agent, frame_monitor, max_steps, progress)
    return RunResult(
        path=agent.session.path if agent.session else None,
        steps=agent.counters.steps,
        updates=agent.counters.updates,
        seconds=time.monotonic() - start_time,
        scores=agent.counters.scores,
        protocol=f"{agent.task}, epsilon {agent.options.epsilon:g}, {agent.precision}",
        deadlines=agent.deadlines.summarize(),
        swaps=asdict(agent.selector.swaps),
        learning=agent.session.final_report.get("learning", {})
        if agent.session and learn
        else None,
    )


def _log_safety_notices(agent: OnlineAgent, conditions: dict[str, Any]) -> None:
    """Log the defaults that matter before a robot moves."""
    task = agent.task
    for name, value in asdict(task.shifts).items():
        if value and conditions[name] is None and task.needs_import:
            log.info(f"Adding the model's own artificial {name} of {value}; --{name} 0 drops it")
    if task.safe_index is None and task.needs_import and not agent.options.hz:
        log.info("No action will be sent on a stop; name one with --safe-action")


def _run_control_loop(
    envs: SafetyWrapper,
    agent: OnlineAgent,
    frame_monitor: FrameMonitor,
    max_steps: int | None,
    progress: ProgressCallback,
) -> None:
    counters = agent.counters
    step = start_episodes(envs, create_rng(agent.options.seed, RandomStream.DEVICE, counters.steps))
    next_progress_time = time.monotonic()
    while max_steps is None or counters.steps < max_steps:
        observation_time = time.monotonic()
        agent.observe(step)
        action = agent.choose_action()
        agent.deadlines.record(time.monotonic() - observation_time)
        frame_monitor.add_frame(step.frames[0])
        if observation_time >= next_progress_time:
            next_progress_time = observation_time + 0.2
            progress(counters.steps, max_steps, format_progress_note(counters.scores))
        step = envs.step(np.array([action]))
        agent.deadlines.missed_count = envs.missed_deadline_count
    envs.pause()
    frame_monitor.finish()
    agent.observe(step)


def notify_systemd(message: str) -> None:
    """Send `message` as `sd_notify` does. Outside a `Type=notify` unit it does nothing."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            sender.setblocking(False)
            sender.sendto(message.encode(), re.sub("^@", "\0", address))
