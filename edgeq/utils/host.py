"""Descriptions of the host machine, which are stored with measurements."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from edgeq import __version__
from edgeq.utils import memory

_ROOT = Path("/")
_THROTTLING = ("under-voltage", "frequency capped", "throttled", "soft temperature limit")
_ARM_CORES = {"0xd03": "Cortex-A53", "0xd08": "Cortex-A72", "0xd0b": "Cortex-A76"}
# The flags that select the kernels of torch and onnxruntime, and so their speed and rounding.
_VECTOR_EXTENSIONS = (
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8"),
    *("asimd", "asimddp", "i8mm", "bf16", "sve", "sve2"),
)
_UNKNOWN_MODEL = "model not recorded"
_LIBRARIES = {"numpy", "onnxruntime", "zstandard", "gymnasium", "ale-py"}


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_busy_cpu_seconds() -> float:
    """Return the CPU time of all processes since boot, in seconds. Linux only."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def describe_machine() -> dict[str, Any]:
    """Return the board, processor, memory and system, which do not depend on time or packages."""
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", _read_text("proc/cpuinfo"), re.MULTILINE))
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    return {
        "board": _read_text("proc/device-tree/model") or None,
        "processor": _ARM_CORES.get(cpu.get("CPU part", ""), cpu.get("model name", "unknown")),
        "processor_model": _format_processor_model(cpu),
        "vector_extensions": [name for name in _VECTOR_EXTENSIONS if name in flags],
        "machine": platform.machine(),
        "cores": get_cpu_count(),
        "int8_dot_products": bool({"asimddp", "avx512_vnni", "avx_vnni"} & set(flags)),
        "memory_bytes": memory.get_total_memory(),
        "system": platform.system(),
    }


def _format_processor_model(cpu: dict[str, str]) -> str | None:
    """Return the identifiers in the /proc/cpuinfo fields `cpu`. A VM may hide the model's name."""
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    return " ".join(f"{key.split()[-1]} {cpu[key]}" for key in keys if key in cpu) or None


def describe_host() -> dict[str, Any]:
    """Return `describe_machine()` plus package versions, temperature in °C and throttling."""
    from importlib import metadata  # imported late: it costs 1 MB that `run` does not need

    machine = describe_machine()
    millidegrees = _read_text("sys/class/thermal/thermal_zone0/temp") if machine["board"] else ""
    distributions = reversed([*metadata.distributions()])  # the first on the path is the one in use
    installed = {package.name.replace("_", "-"): package.version for package in distributions}
    return machine | {
        "versions": {"edgeq": __version__, "python": platform.python_version()}
        | {name: installed[name] for name in sorted(_LIBRARIES & installed.keys())},
        "temperature_c": int(millidegrees) / 1000 if millidegrees else None,
        "throttling": read_throttling(),
    }


def get_system_path(name: str) -> Path:
    """Return the absolute path of `name`, such as "proc/cpuinfo". Tests replace the root."""
    return _ROOT / name


def _read_text(name: str) -> str:
    path = get_system_path(name)
    return path.read_text().strip("\0\n") if path.exists() else ""


def format_host_name(host: dict[str, Any] | None) -> str:
    """Return a label for `host`, a result of `describe_machine` or None if unrecorded.

    Processors that differ in their model or their vector extensions get different labels.
    """
    if host is None:
        return "an unrecorded host"
    name: str = host["board"] or _format_processor(host)
    return f"{name} with {host['accelerator']}" if host.get("accelerator") else name


def _format_processor(host: dict[str, Any]) -> str:
    if "vector_extensions" in host:
        details = [host["processor_model"], " ".join(host["vector_extensions"])]
    else:  # from 0.2.0 or earlier
        details = [_UNKNOWN_MODEL, "int8 dot products" if host["int8_dot_products"] else None]
    return f"{host['processor']} ({', '.join(filter(None, [host['machine'], *details]))})"


def upgrade_host_name(name: str) -> str:
    """Mark a stored label `name` that has no processor model, since it may cover several hosts."""
    return re.sub(r"\((x86_64|aarch64)\)", rf"(\1, {_UNKNOWN_MODEL})", name)


def read_throttling() -> dict[str, list[str]] | None:
    """Return a Pi's throttling flags, "now" and "since_boot", or None without `vcgencmd`."""
    if shutil.which("vcgencmd") is None:
        return None
    output = subprocess.run(["vcgencmd", "get_throttled"], capture_output=True, text=True).stdout
    if not output.startswith("throttled="):
        return None
    bits = int(output.removeprefix("throttled="), 16)
    return {
        period: [name for bit, name in enumerate(_THROTTLING, start) if bits >> bit & 1]
        for period, start in (("now", 0), ("since_boot", 16))
    }


def summarize_host(host: dict[str, Any]) -> str:
    """Format `host`, a result of `describe_host`, as one line."""
    parts = [host["board"], _format_processor(host), f"{host['cores']} cores"]
    parts += [f"{name} {host['versions'][name]}" for name in ("python", "onnxruntime")]
    if host["temperature_c"] is not None:
        parts.append(f"{host['temperature_c']:.0f} °C")
    if host["throttling"] is not None:
        parts.append(
            f"since boot: {', '.join(host['throttling']['since_boot']) or 'not throttled'}"
        )
    return ", ".join(filter(None, parts))
