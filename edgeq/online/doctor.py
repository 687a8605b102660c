"""`edgeq doctor`: whether this machine can run a bundle, and how to fix each failure."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeq.inference.frame_comparison import compare_frames
from edgeq.inference.loading import load_bundle
from edgeq.online.budget import estimate_learner_bytes
from edgeq.online.selftest import TOLERANCE, can_reduce_td_error, run_self_test
from edgeq.storage.bundle import Bundle
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.resolve import find_bundle
from edgeq.storage.training_frames import read_training_frames
from edgeq.utils import memory
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.files import StrPath
from edgeq.utils.host import describe_host, get_system_path, summarize_host
from edgeq.utils.units import format_size

THROTTLING_CELSIUS = 80  # where a Pi starts to lower its clock


@dataclass(frozen=True)
class Check:
    """The outcome of one of `doctor`'s checks.

    Attributes:
        name: What was checked, such as "memory" or "int8 self-test".
        result: "ok", "warning" or "failed".
        found: What was observed.
        mend: How to fix it. It is empty if `result` is "ok".
    """

    name: str
    result: str
    found: str
    mend: str = ""


@dataclass(frozen=True)
class Diagnosis:
    """The result of `doctor`.

    Attributes:
        checks: Each check that applies to this machine and bundle, in the order they ran.
    """

    checks: list[Check]

    @property
    def healthy(self) -> bool:
        """Whether no check failed. Warnings are allowed."""
        return all(check.result != "failed" for check in self.checks)


def doctor(model: StrPath | None = None, *, env: str | None = None, **options: Any) -> Diagnosis:
    """Check that this machine can act and learn with a bundle.

    It checks the platform, the memory cgroup, a Pi's throttling, the bundle's Q-values at each
    precision, the free memory and a few updates.

    Args:
        model: A bundle, or a loop's directory for the bundle that it started from. Default: the
            newest bundle in the working directory, else the shipped Pong.
        env: An environment whose frames to compare with the bundle's training frames. It is reset,
            and takes up to ten steps with the safe action, if it has one.
        **options: For `env`, as for `run`: `env_args`, `pixel_format`, `hz`, `safe_action`,
            `forbid` and `step_timeout`.

    Returns:
        The checks. A damaged bundle or an unusable `env` is a failed check, and raises no error.

    Raises:
        EdgeqError: `options` are given without `env`.
    """
    for name, value in options.items():
        require(env is not None or value is None, f"{name} applies to an environment; add --env")
    host, is_linux = describe_host(), sys.platform == "linux"
    fix = "use Linux, which learning needs"
    checks = [_create_check("platform", is_linux, summarize_host(host), fix)]
    if is_linux:
        checks.append(_check_cgroup())
    if host["board"]:
        checks.append(_check_throttling(host["throttling"], host["temperature_c"]))
    return Diagnosis([*checks, *_check_bundle(find_bundle(model), env, options)])


def _create_check(name: str, is_ok: bool, found: str, fix: str, severity: str = "failed") -> Check:
    return Check(name, "ok", found) if is_ok else Check(name, severity, found, fix)


def _check_cgroup() -> Check:
    controllers = get_system_path("sys/fs/cgroup/cgroup.controllers")
    if controllers.exists():
        is_enabled = "memory" in controllers.read_text().split()
    else:
        is_enabled = get_system_path("sys/fs/cgroup/memory").is_dir()
    found = "on" if is_enabled else "off: --memory still holds, but systemd's limits do nothing"
    fix = "add cgroup_enable=memory to the line in /boot/firmware/cmdline.txt, and reboot"
    return _create_check("memory cgroup", is_enabled, found, fix, "warning")


def _check_throttling(events: dict[str, list[str]] | None, celsius: float | None) -> Check:
    if events is None:
        fix = "install vcgencmd (raspi-utils), and add this user to the group video"
        return Check("throttling", "warning", "the firmware cannot be queried", fix)
    overheating = [f"{celsius:.0f} °C"] if celsius and celsius >= THROTTLING_CELSIUS else []
    now, past = events["now"] + overheating, events["since_boot"]
    found = f"now: {', '.join(now) or 'none'}; since boot: {', '.join(past) or 'none'}"
    fix = "fit a heat sink or fan"
    if "under-voltage" in now + past:
        fix = "use a stronger power supply and a short cable"
    return _create_check("throttling", not now + past, found, fix, "failed" if now else "warning")


def _create_failure(name: str, error: EdgeqError) -> Check:
    found, _, fix = str(error).rpartition("; ")
    return Check(name, "failed", found, fix) if found else Check(name, "failed", fix)


def _check_camera(path: Path, bundle: Bundle, env: str, options: dict[str, Any]) -> Check:
    from edgeq.envs.capture import capture_frames  # the other checks need no Gymnasium

    try:
        task, frames, _ = capture_frames(env, options, bundle.task)
    except EdgeqError as error:
        return _create_failure("camera", error)
    if mismatch := compare_frames(read_training_frames(path), frames, task.observation_spec):
        return Check("camera", "warning", *mismatch)
    return Check("camera", "ok", "live frames resemble the training frames")


def _check_bundle(path: Path, env: str | None, options: dict[str, Any]) -> Iterator[Check]:
    try:
        # A loop's learned weights have no expected outputs, so its base bundle is checked.
        bundle = (
            LoopDirectory(path).load_base() if LoopDirectory(path).exists() else load_bundle(path)
        )
        errors = run_self_test(bundle)
    except EdgeqError as error:
        yield _create_failure("bundle", error)
        return
    reinstall = "reinstall onnxruntime with pip, or try its newest release"
    for name, max_error in errors.items():
        found = f"off by {max_error:.2%} at most"
        yield _create_check(f"{name} self-test", max_error <= TOLERANCE[name], found, reinstall)
    if bundle.settings.learns_on_device:
        required, free = estimate_learner_bytes(bundle), memory.get_available_memory()
        found = f"{format_size(free)} free, and learning takes about {format_size(required)} more"
        yield _create_check("memory", free >= required, found, "stop other programs, or only act")
        if free >= required:
            is_ok = can_reduce_td_error(bundle)
            found = f"a few updates {'lower' if is_ok else 'do not lower'} the TD error"
            yield _create_check("learning", is_ok, found, reinstall)
    if env is not None:
        yield _check_camera(path, bundle, env, options)
