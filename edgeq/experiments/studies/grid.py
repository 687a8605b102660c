"""From the points of a study's grid to checked cells, in the order that they are run."""

import copy
import json
from dataclasses import asdict, fields, replace
from typing import Any, TypeVar

import msgspec

from edgeq.config.presets import apply_changes, get_imitation_preset_name, get_preset
from edgeq.config.settings import NETWORK_FIELDS, Settings, parse_changes
from edgeq.envs.base import Shifts, Task
from edgeq.envs.factory import is_atari
from edgeq.envs.options import ENV_OPTIONS
from edgeq.experiments.results.cells import STUDY_LOOP_OPTIONS, Cell, DemoSource, DevicePhase
from edgeq.experiments.results.inputs import get_input_options
from edgeq.experiments.results.study_directory import Presets
from edgeq.experiments.studies.cost import EnvSample, sample_env
from edgeq.experiments.studies.study_file import ENV_ARG_PREFIX, Point, StudyFile
from edgeq.experiments.studies.user_files import UserFiles
from edgeq.online.learner import require_learnable
from edgeq.online.options import LoopOptions
from edgeq.replay.factory import create_replay
from edgeq.specs import FULL_FRAMES
from edgeq.utils.errors import EdgeqError, require, require_choice
from edgeq.utils.units import parse_count, parse_size

_SHIFTS = [each.name for each in fields(Shifts)]
_SETTINGS = [each.name for each in fields(Settings)]
_LOOP_OPTIONS = ["buffer", "memory", "epsilon", "dense_only", "learning_rate", "update_every"]
_KEYS = [*_SETTINGS, *_SHIFTS, "env", "preset", "dead_band", "episodes", "timed", "seeds", "device"]
_KEYS += [f"device.{name}" for name in (*_SHIFTS, *_LOOP_OPTIONS, "steps", "model")]
_KEYS += ["demos", "top", "data", "expert", *ENV_OPTIONS]
_KEYS += [f"{method}.{name}" for method in ("bc", "dagger") for name in _SETTINGS]
_DATA = ("demos", "bc", "dagger", "random")
_OPTION_TYPES = {"color": bool, "render": bool, "action_repeat": int, "action_bins": int}
_OWN_ENV_OPTIONS = ("env_args", "render", "image_key", "pixel_format")  # not for another camera

T = TypeVar("T")


class Grid:
    """The cells of a study.

    Args:
        study: The points of the grid.
        stored_presets: The presets that a resumed study has used. They replace the current ones.

    Attributes:
        cells: Each after its parent, and seed by seed.
        presets: `stored_presets`, and those that this grid is the first to use.

    Raises:
        EdgeqError: A point has an unknown key or an invalid value.
    """

    def __init__(self, study: StudyFile, stored_presets: Presets | None = None) -> None:
        self.files, self.presets = UserFiles(study.directory), copy.deepcopy(stored_presets or {})
        self._env_samples: dict[str, EnvSample] = {}
        # 0.2.0 saw every environment in gray, and only its presets' keys have no steps.
        self._defaults_to_gray = any("@" not in key for key in self.presets.get("other", {}))
        self._named_envs = {str(point.get("env", "")).strip() for point in study.points}
        try:
            cells = [self._build_cell(point) for point in study.points]
        except EdgeqError as error:
            raise EdgeqError(f"{study.path.name}: {error}") from None
        with_parents = (each for cell in cells for each in cell.lineage)
        # Seed by seed, so that a study cut short is still balanced.
        self.cells = sorted(dict.fromkeys(with_parents), key=lambda cell: (cell.timed, cell.seed))

    def get_task_sample(self, task: Task) -> EnvSample:
        """Return a cached sample of the environment of `task`, with that task's inputs."""
        return self._get_env_sample(task.env, _get_task_options(task))

    def _get_env_sample(self, env: str, options: dict[str, Any]) -> EnvSample:
        if (key := _get_sample_key(env, options)) not in self._env_samples:
            self._env_samples[key] = found = sample_env(env, options)
            self._env_samples[_get_sample_key(found.task.env, _get_task_options(found.task))] = (
                found
            )
        return self._env_samples[key]

    def _build_cell(self, point: Point) -> Cell:
        for key in point:
            if not key.startswith(ENV_ARG_PREFIX):
                require_choice("key", key, _KEYS)
        episodes = parse_count(point.get("episodes", 20))
        require(episodes >= 1, "episodes must be 1 or more")
        if "device.model" in point:
            cell = replace(self._build_bundle_cell(str(point["device.model"])), episodes=episodes)
        else:
            cell = self._build_training_cell(point, episodes)
        if not _convert_value(point, "device", bool, False):
            return cell
        require(not cell.timed, "a timed cell only trains; leave out timed or device")
        require_learnable(cell.settings)
        return replace(cell, device=_build_device_phase(point, cell))

    def _get_preset(self, point: Point) -> Settings:
        name = str(point.get("preset", "fast")).lower()
        on_atari = is_atari(str(point.get("env", "Pong")))
        presets = self.presets.setdefault("atari" if on_atari else "other", {})
        if name in presets:  # a study from before schedules followed `steps`
            return presets[name]
        # A timed cell measures the speed of a full-length run.
        is_timed = _convert_value(point, "timed", bool, False)
        steps = None if is_timed else parse_changes({"steps": point.get("steps")}).get("steps")
        preset = get_preset(name, is_atari=on_atari, steps=steps)
        return presets.setdefault(f"{name}@{steps or 'default'}", preset)

    def _build_training_cell(self, point: Point, episodes: int) -> Cell:
        preset = replace(self._get_preset(point), student="")
        settings = apply_changes(preset, {key: point.get(key) for key in _SETTINGS})
        require(
            not settings.student, "a study scores the network that it trains; leave out student"
        )
        if settings.imitates:
            method_changes = {key: point.get(f"{settings.method}.{key}") for key in _SETTINGS}
            settings = apply_changes(settings, method_changes)
        if settings.buffer_bytes and "buffer" not in point:
            settings = replace(settings, buffer=max(settings.steps, settings.copies))
        task = self._open_task(point, settings)
        create_replay(settings, task.observation_spec)  # which refuses one that is too small
        settings.count_multiply_adds(task.observation_spec)  # and this, a frame that is too small
        dead_band = _convert_value(point, "dead_band", int, 0)
        task = replace(task, shifts=_apply_shifts(task.shifts, point, ""), dead_band=dead_band)
        cell = Cell(task, settings, episodes, timed=_convert_value(point, "timed", bool, False))
        return replace(cell, start=self._build_demo_source(point, cell))

    def _open_task(self, point: Point, settings: Settings) -> Task:
        env = str(point.get("env", "Pong")).strip()
        options: dict[str, Any] = {"color": False} if self._defaults_to_gray else {}
        full_frames = settings.observation_spec == FULL_FRAMES
        if (file_name := str(point.get("demos", ""))) and not full_frames:
            options |= _get_demo_options(self.files.read_demos(file_name)[1].task, env)
        given = _get_point_options(point)
        env_args = options.get("env_args", {}) | given["env_args"]
        options |= given | {"env_args": env_args, "full_frames": full_frames}
        return self._get_env_sample(env, options).task

    def _build_demo_source(self, point: Point, cell: Cell) -> DemoSource | None:
        method = cell.settings.method
        require_choice("data", data := str(point.get("data", "demos")).lower(), _DATA)
        if not (file_name := str(point.get("demos", ""))):
            require(
                method == "dqn" and data == "demos" and not cell.settings.pretrain,
                'this learns from demonstrations; name a file of them: demos = "mine.demos"',
            )
            return None
        require(not cell.timed, "a timed cell starts from nothing; leave out timed or demos")
        checksum, demos = self.files.demos(file_name, cell.task)
        best = demos.summarize_best(parse_count(point.get("top", 0)) or len(demos.summaries))
        start = DemoSource(checksum, best.episodes, best.transitions)
        if method == "dagger":
            require("expert" in point, 'DAgger needs a bundle to ask: expert = "mine.edgeq"')
            expert = self.files.expert(str(point["expert"]), cell.task)
            return replace(start, teacher=self._build_teacher(point, cell, "bc"), expert=expert)
        if method == "bc" or data in ("demos", "random"):
            return replace(start, data="demos" if method == "bc" else data)
        return replace(start, data=data, teacher=self._build_teacher(point, cell, data))

    def _build_teacher(self, point: Point, student: Cell, method: str) -> Cell:
        kept = {key: value for key, value in point.items() if key not in _SETTINGS}
        is_its_clone = student.settings.method == "dagger"
        names = (*NETWORK_FIELDS, "seed") if is_its_clone else ("state", "depth", "seed")
        shared = {name: getattr(student.settings, name) for name in names}
        preset = get_imitation_preset_name(method, flat=student.task.full_frames)
        teacher = self._build_training_cell(kept | shared | {"preset": preset}, student.episodes)
        for name in shared if is_its_clone else ():
            require(
                getattr(teacher.settings, name) == shared[name],
                f"DAgger goes on from its clone; give bc and dagger the same {name}",
            )
        return teacher

    def _build_bundle_cell(self, file_name: str) -> Cell:
        checksum, bundle = self.files.bundle(file_name)
        require(
            not bundle.task.needs_import or bundle.task.env in self._named_envs,
            f"{file_name} was trained on {bundle.task.env!r}, and edgeq imports no module that a "
            "model names; if you trust it, give it as env",
        )
        self.get_task_sample(bundle.task)
        phase = DevicePhase(bundle.task.shifts, 0, LoopOptions(), checksum)
        return Cell(bundle.task, bundle.settings, 0, device=phase)


def _get_sample_key(env: str, options: dict[str, Any]) -> str:
    return json.dumps([env, options], sort_keys=True, default=str)


def _get_task_options(task: Task) -> dict[str, Any]:
    return get_input_options(task) | {"full_frames": task.full_frames}


def _get_point_options(point: Point) -> dict[str, Any]:
    options = {name: point[name] for name in ENV_OPTIONS if name in point}
    for name in options.keys() & _OPTION_TYPES:  # `--set` gives text
        options[name] = _convert_value(point, name, _OPTION_TYPES[name], None)
    table = options.get("env_args", {})
    require(
        isinstance(table, dict), f"env_args must be a table such as {{size = 8}}, not {table!r}"
    )
    keys = (key for key in point if key.startswith(ENV_ARG_PREFIX))
    return options | {"env_args": table | {k.removeprefix(ENV_ARG_PREFIX): point[k] for k in keys}}


def _get_demo_options(recorded: Task, env: str) -> dict[str, Any]:
    """Return the options that a cell in `env` takes from its demonstrations, as `train` does."""
    excluded: tuple[str, ...] = () if recorded.env == env else _OWN_ENV_OPTIONS
    if recorded.is_atari != is_atari(env):  # a user's wrapper of a game skips frames itself
        excluded = (*_OWN_ENV_OPTIONS, "action_repeat")
    return {k: value for k, value in get_input_options(recorded).items() if k not in excluded}


def _build_device_phase(point: Point, cell: Cell) -> DevicePhase:
    options: dict[str, Any] = {"seed": parse_count(point["seed"])}
    parsers = {"buffer": parse_count, "memory": parse_size, "update_every": parse_count}
    for name in _LOOP_OPTIONS:
        if (key := f"device.{name}") in point:
            kind = type(getattr(LoopOptions, name))
            options[name] = (
                parsers[name](point[key])
                if name in parsers
                else _convert_value(point, key, kind, None)
            )
    steps = parse_count(point.get("device.steps", "150k"))
    require(steps >= 1, "device.steps must be 1 or more")
    phase = DevicePhase(
        _apply_shifts(cell.task.shifts, point, "device."),
        steps,
        replace(STUDY_LOOP_OPTIONS, **options),
    )
    phase.options.settings(cell.settings)  # which checks them
    return replace(phase, model=cell.device.model if cell.device else None)


def _apply_shifts(shifts: Shifts, point: Point, prefix: str) -> Shifts:
    values = asdict(shifts).items()
    return Shifts(
        **{n: _convert_value(point, prefix + n, type(getattr(Shifts, n)), v) for n, v in values}
    )


def _convert_value(point: Point, key: str, kind: type[T], default: T) -> T:
    try:
        return msgspec.convert(point.get(key, default), kind, strict=False)
    except msgspec.ValidationError:
        expected = {"bool": "true or false", "int": "a whole number"}.get(kind.__name__, "a number")
        raise EdgeqError(f"{key} must be {expected}, not {point[key]!r}") from None
