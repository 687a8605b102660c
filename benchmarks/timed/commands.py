"""Each command from launch to exit, and its Python call after the imports."""

import shutil
import statistics
import subprocess
import sys
import time
from functools import partial

import common

import edgeq
from edgeq.utils.timing import time_calls
from timed.cases import TRAINED_HERE, WORK

_FIRST_ACTION = (
    "import numpy; from edgeq import Policy; Policy.load().act(numpy.zeros((84, 84), 'uint8'))"
)


def generate_rows():
    yield "start-up, s", measure_startup
    for case in TRAINED_HERE:
        yield f"{case}, command line, s", measure_commands, case, time_command
    for case in ("Qbert", "camera"):
        yield f"{case}, Python, s", measure_commands, case, time_python_call


def measure_startup() -> dict:
    launches = {
        "python alone": ["-c", ""],
        "edgeq --help": ["-m", "edgeq", "--help"],
        "first action, Policy": ["-c", _FIRST_ACTION],
        "first action, edgeq run": ["-m", "edgeq", "run", common.PONG, "--steps", "1"],
        "importing SB3": ["-c", "import stable_baselines3"],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    return {
        name: statistics.median(time_calls(run, [[sys.executable, *arguments]] * 5))
        for name, arguments in launches.items()
    }


def time_command(command: str, subject: object, **options: object) -> float:
    flags = [f"--{name}" + f"={value}" * (value is not True) for name, value in options.items()]
    flags += common.PLAIN_DQN_FLAGS * (command == "train")
    return common.edgeq(command, subject, *flags)["wall_seconds"]


def time_python_call(command: str, subject: object, **options: object) -> float:
    function = getattr(edgeq, command.replace("eval", "evaluate"))
    options |= common.PLAIN_DQN if command == "train" else {}
    start = time.perf_counter()
    function(subject, **options)
    return time.perf_counter() - start


def measure_commands(case: str, call) -> dict:
    """Time each command. A resume has no steps left, so it times loading and saving state."""
    shutil.rmtree(directory := WORK / case, ignore_errors=True)
    (env, state, steps), bundle = TRAINED_HERE[case], directory / "model.edgeq"
    training = {"state": state, "steps": steps, "out": directory / "run"}
    learning = {"learn": True, "env": env, "steps": 2_000, "out": directory / "loop"}
    return {
        "train": call("train", env, **training),
        "resume train": call("train", env, **training),
        "export": call("export", directory / "run", int8=True, episodes=0, out=bundle),
        "eval": call("eval", bundle, env=env, episodes=1),
        "run --learn": call("run", bundle, **learning),
        "resume run": call("run", bundle, **learning),
    }
