"""Resolution of environment names, and construction of wrapped environments."""

import importlib.util
import logging
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from edgeq.envs.base import ATARI_REPEAT, Envs, Shifts, Task, check_dead_band
from edgeq.envs.dead_band import DeadBandWrapper
from edgeq.envs.gym import GymEnvs
from edgeq.envs.layout import ObservationLayout
from edgeq.envs.observations import describe_observations
from edgeq.envs.options import ENV_OPTIONS, EnvOptions, format_option
from edgeq.envs.safety import SafetyOptions, SafetyWrapper
from edgeq.envs.shifts import ShiftWrapper
from edgeq.envs.watchdog import Watchdog
from edgeq.specs import FULL_FRAMES
from edgeq.utils.errors import (
    EdgeqError,
    find_closest_match,
    format_install_advice,
    require,
    require_choice,
)
from edgeq.utils.host import get_cpu_count

CONDITIONS = ("sticky", "delay", "brightness", "flicker", "dead_band")
_MAX_PARALLEL_ENVS = 16

# Values of `CONDITIONS`, `ENV_OPTIONS` and `full_frames`. None means unchanged.
Changes = Mapping[str, Any]

log = logging.getLogger(__name__)


class _AtariGame(NamedTuple):
    name: str
    rom: str
    sticky: float
    max_noops: int
    max_pool: bool


def _list_atari_games() -> dict[str, _AtariGame]:
    """Return each Atari game under its plain name and each id that `AtariEnvs` can reproduce."""
    if importlib.util.find_spec("ale_py") is None:
        return {}
    importlib.import_module("ale_py")  # registers the ids
    games = {}
    for name, spec in gymnasium.registry.items():
        # A user-registered id may have emulator settings that `AtariEnvs` would ignore.
        is_standard_id = re.fullmatch(r"ALE/\w+-v5|\w+NoFrameskip-v[04]", name)
        if is_standard_id and spec.entry_point == "ale_py.env:AtariEnv":
            rom, sticky = spec.kwargs["game"], spec.kwargs["repeat_action_probability"]
            if spec.namespace == "ALE":
                games[spec.name] = _AtariGame(spec.name, rom, 0.0, 30, True)
            # A NoFrameskip id is meant for the usual wrappers, which add skip, no-ops and pooling.
            is_wrapped = spec.namespace != "ALE"
            games[name] = _AtariGame(name, rom, sticky, 30 if is_wrapped else 0, is_wrapped)
    return games


def _normalize_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _match_game(name: str) -> _AtariGame | None:
    games = {} if ":" in name else _list_atari_games()
    normalized = _normalize_name(name)
    return next((game for key, game in games.items() if _normalize_name(key) == normalized), None)


def _find_game(name: str) -> _AtariGame | None:
    game = _match_game(name)
    if game is None and ":" not in name and name not in gymnasium.registry:
        games = _list_atari_games()
        require(
            games,
            f"Gymnasium does not know {name!r}, and Atari games need ale-py; "
            f"name your own environment as module:Id, or {format_install_advice('atari')}",
        )
        match = find_closest_match(name, [*games, *gymnasium.registry])
        fix = f"did you mean {match!r}?" if match else "name an Atari game or a Gymnasium id."
        raise EdgeqError(f"unknown environment {name!r}; {fix} Your own is module:Id")
    return game


def can_open(task: Task) -> bool:
    """Return whether the environment of `task` is installed and needs no user module imported."""
    return task.env in _list_atari_games() or task.env in gymnasium.registry


@dataclass(frozen=True)
class EnvFactory:
    """Opens the requested environment, or else the model's, or else Pong.

    Attributes:
        requested_name: The environment name that the user gave, if any.
        changes: The conditions and options that the user gave; see `Changes`.
        model_task: The task that the model was trained on, if there is a model.
        safety: The control rate and the safe and forbidden actions.
        checks_compatibility: Whether `open` requires the environment to be compatible with
            `model_task`.
    """

    requested_name: str | None = None
    changes: Changes = field(default_factory=dict)
    model_task: Task | None = None
    safety: SafetyOptions = field(default_factory=SafetyOptions)
    checks_compatibility: bool = True

    @property
    def name(self) -> str:
        """The name of the environment to open."""
        if self.requested_name is not None:
            return self.requested_name.strip()
        return self.model_task.env if self.model_task else "Pong"

    @property
    def dead_band(self) -> int:
        """The dead band that `open` applies, in gray levels."""
        return int(self._resolve_conditions().get("dead_band", 0))

    def _is_own_environment(self, model_task: Task) -> bool:
        require(
            self.requested_name is not None or not model_task.needs_import,
            f"this model was trained on {model_task.env!r}, and edgeq imports no module that "
            "a file names; if you trust it, pass it with --env",
        )
        game = _find_game(self.name)
        return (game.name if game else self.name) == model_task.env

    def _resolve_conditions(self) -> dict[str, Any]:
        for name in self.changes:
            require_choice("option", name, (*CONDITIONS, *ENV_OPTIONS, "full_frames"))
        given = {name: self.changes.get(name) for name in (*CONDITIONS, "full_frames")}
        overrides = {name: value for name, value in given.items() if value is not None}
        if (model_task := self.model_task) is None:
            return overrides
        # Shifts apply only to the model's own environment; preprocessing applies to any.
        shifts = asdict(model_task.shifts) if self._is_own_environment(model_task) else {}
        preprocessing = {"dead_band": model_task.dead_band, "full_frames": model_task.full_frames}
        return shifts | preprocessing | overrides

    def _resolve_options(self, *, on_atari: bool, full_frames: bool) -> EnvOptions:
        options = EnvOptions.parse(self.changes)
        if full_frames:
            refused = ("color", "frame_size", "crop") + ("action_repeat",) * on_atari
            self._refuse_options(refused, "full frames are whole, gray and 160x210")
        if on_atari:
            refused = ("env_args", "action_bins", "render", "color", "crop", "image_key")
            self._refuse_options(
                (*refused, "pixel_format"),
                f"{self.name} runs on the Atari emulator's own gray preprocessing",
                ", or name its Gymnasium environment, such as ale_py:ALE/Pong-v5",
            )
        if (stored := self.model_task) is None:
            return options
        is_same_env = self._is_own_environment(stored)
        return options.inherit(stored, is_same_env=is_same_env, is_atari=on_atari)

    def _refuse_options(self, names: Iterable[str], cause: str, alternative: str = "") -> None:
        for name in names:
            value = self.changes.get(name)
            is_unset = value is None or value is False or (name == "env_args" and not value)
            require(is_unset, f"{cause}; leave out {format_option(name)}{alternative}")

    def open(
        self, copies: int = 1, *, threads: int = 1, renders: bool = False, scored: bool = False
    ) -> SafetyWrapper:
        """Open the environments, with the name's protocol, the model's conditions and `changes`.

        Args:
            copies: The number of parallel environments.
            threads: The maximum number of Atari emulator threads.
            renders: Whether `get_image` must be available.
            scored: Whether to give episodes a time limit if they have none.

        Raises:
            EdgeqError: The environment is unknown, fails to open or is incompatible with the model,
                or an option is invalid.
        """
        conditions, game = self._resolve_conditions(), _find_game(self.name)
        model_task, dead_band = self.model_task, conditions.pop("dead_band", 0)
        full_frames = conditions.pop("full_frames", False)
        shifts = replace(Shifts(sticky=game.sticky if game else 0.0), **conditions)
        check_dead_band(dead_band)  # before anything is opened
        options = self._resolve_options(on_atari=game is not None, full_frames=full_frames)
        hz = self.safety.finite_hz
        watchdog = Watchdog(hz, self.safety.step_timeout)
        envs: Envs
        if game is None:
            envs = GymEnvs.open(
                self.name,
                copies,
                watchdog,
                options,
                model_task,
                scored=scored,
                full_frames=full_frames,
            )
        else:
            from edgeq.envs.atari import AtariEnvs

            # Pooling is preprocessing, so an Atari model keeps its own under any id.
            max_pool, action_repeat = game.max_pool, options.action_repeat or ATARI_REPEAT
            if model_task and model_task.full_frames:
                action_repeat = ATARI_REPEAT
            elif model_task and model_task.is_atari:
                max_pool = model_task.pooled_pictures > 1
            envs = AtariEnvs(
                game.name,
                game.rom,
                copies,
                sticky=shifts.sticky,
                max_noops=game.max_noops,
                threads=threads,
                renders=renders,
                max_pool=max_pool,
                full_frames=full_frames,
                action_repeat=action_repeat,
                layout=_describe_atari_frames(game.name, options, model_task),
            )
        with ExitStack() as on_error:
            on_error.callback(envs.close)
            if model_task and self.checks_compatibility:
                model_task.require_compatible(envs.task)
            envs.task = self.safety.constrain(_inherit_constraints(envs.task, model_task))
            # Several instances are a simulator. One with a control rate cannot wait for workers.
            if game is None and copies > 1 and not (hz or renders):
                from edgeq.envs.parallel import AutoParallelEnvs

                envs = AutoParallelEnvs(envs, watchdog, scored=scored)
            on_error.pop_all()
        if hz and envs.task.safe_index is None:
            log.warning("No action will be sent on a stop or a stall; name one with --safe-action")
        envs = envs if shifts == envs.task.shifts else ShiftWrapper(envs, shifts)
        envs = DeadBandWrapper(envs, dead_band) if dead_band else envs
        return SafetyWrapper(envs, hz, watchdog, is_emulator=game is not None)

    def open_for_scoring(
        self, episode_count: int, *, renders: bool = False, max_instances: int = 1
    ) -> SafetyWrapper:
        """Open as many parallel environments as finish `episode_count` episodes soonest.

        `renders` is as for `open`, and `max_instances` as for `choose_env_count`.
        """
        copies = choose_env_count(self.name, episode_count, max_instances)
        return self.open(copies, threads=get_cpu_count(), renders=renders, scored=True)


def _describe_atari_frames(
    name: str, options: EnvOptions, stored: Task | None
) -> ObservationLayout:
    """Return the layout of the emulator's frames, of which only the size can be chosen."""
    screen = gymnasium.spaces.Box(0, 255, (*FULL_FRAMES.size, 3), np.uint8)
    choices = options.observations if stored else replace(options.observations, color=False)
    _, layout = describe_observations(name, screen, choices, stored.layout if stored else None)
    resized = ObservationLayout(frame_size=layout.frame_size)
    require(
        layout == resized,
        f"the model takes {', '.join(layout.describe())}, and {name} gives whole gray frames; "
        f"use a model trained on {name}",
    )
    return resized


def _inherit_constraints(task: Task, model_task: Task | None) -> Task:
    """Return `task` with the forbidden and safe actions of the stored task `model_task`."""
    if model_task is None or not model_task.has_actions_of(task):
        return task
    # Match actions by name where the environment still has the name, and else by index.
    names = dict(zip(model_task.actions, task.actions, strict=True)) | {a: a for a in task.actions}
    forbidden = tuple(names[name] for name in model_task.forbidden)
    return replace(
        task,
        forbidden=forbidden,
        safe_action=model_task.safe_action and names[model_task.safe_action],
        safe_values=model_task.safe_values if task.action_grid else None,
    )


def open_envs(
    name: str, copies: int = 1, changes: Changes | None = None, **options: Any
) -> SafetyWrapper:
    """Open `copies` instances of `name`. See `EnvFactory.open` for `options` and errors."""
    return EnvFactory(name, changes or {}).open(copies, **options)


def open_task_env(task: Task, name: str | None, changes: Changes | None = None) -> SafetyWrapper:
    """Open one instance of `name`, or of `task.env` if None, for a model trained on `task`."""
    return EnvFactory(name, changes or {}, task).open()


def choose_env_count(name: str, episode_count: int, max_instances: int = 1) -> int:
    """Return how many parallel instances of `name` to use for `episode_count` episodes.

    An environment other than Atari may be one physical robot, so it gets at most `max_instances`.
    """
    max_count = _MAX_PARALLEL_ENVS if find_rom(name) else min(max_instances, _MAX_PARALLEL_ENVS)
    return math.ceil(episode_count / math.ceil(episode_count / max_count))


def find_rom(name: str) -> str | None:
    """Return the ROM id for `name`, or None if not Atari. Raises `EdgeqError` if it is unknown."""
    game = _find_game(name.strip())
    return game.rom if game else None


def is_atari(name: str) -> bool:
    """Return whether `name` runs on `AtariEnvs`. It is False for an unknown name."""
    return _match_game(name.strip()) is not None
