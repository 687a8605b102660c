"""Whether a dataset's Atari environment, as its Gymnasium spec records it, matches a task."""

import re
from pathlib import Path

from gymnasium.envs.registration import EnvSpec

from edgeq.envs.base import ATARI_REPEAT, Task
from edgeq.utils.errors import require

# Of AtariPreprocessing, MaxAndSkipObservation and RepeatAction.
_SKIP_PARAMETERS = ("frame_skip", "skip", "num_repeats")
_SKIP_WRAPPERS = r"MaxAndSkip|FrameSkip|SkipFrame|ActionRepeat|RepeatAction"
_ADVICE = "register an id that reproduces its environment, and name that with --env"


def check_atari_spec(spec: EnvSpec, task: Task, rom: str, path: Path) -> None:
    """Raise unless `spec`, from the dataset at `path`, plays the game `rom` as `task` does."""
    game = spec.kwargs.get("game", rom)
    require(game == rom, f"{path} was recorded in {spec.id}, not {task.env}; leave out --env")
    for name in ("mode", "difficulty"):
        if (value := spec.kwargs.get(name)) is not None:
            default = _read_default_mode(rom) if name == "mode" else 0
            require(
                value == default,
                f"{path} was recorded with {name}={value} and {task.env} has {name}={default}; "
                f"{_ADVICE}",
            )
    skip = _compute_frame_skip(spec, path)
    require(
        skip == task.action_repeat,
        f"{path} has a frame skip of {skip} and {task} has {task.action_repeat}; "
        "import a skip of 1 with --full-frames, and one of 4 without",
    )


def _read_default_mode(rom: str) -> int:
    import ale_py  # an optional extra, which only Atari datasets need

    emulator = ale_py.ALEInterface()
    emulator.loadROM(str(ale_py.roms.get_rom_path(rom)))
    return emulator.getAvailableModes()[0]


def _compute_frame_skip(spec: EnvSpec, path: Path) -> object:
    """Return the emulator's frame skip multiplied by that of each wrapper."""
    skip = spec.kwargs.get("frameskip", ATARI_REPEAT)
    for wrapper in spec.additional_wrappers:
        kwargs = wrapper.kwargs or {}
        factor = next((kwargs[name] for name in _SKIP_PARAMETERS if name in kwargs), None)
        require(
            factor is not None or not re.search(_SKIP_WRAPPERS, wrapper.name),
            f"{path} does not record the frame skip of its {wrapper.name} wrapper; {_ADVICE}",
        )
        skip *= factor or 1
    return skip
