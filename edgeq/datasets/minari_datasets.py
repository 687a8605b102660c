"""Import and export of Minari datasets, through the Minari library."""

import logging
import math
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py  # noqa: F401  # Minari's default storage; fail early if it is missing
import minari
import numpy as np
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

from edgeq.datasets.atari_specs import check_atari_spec
from edgeq.datasets.importing import refuse_options
from edgeq.datasets.minari_actions import ActionEncoder, create_action_space
from edgeq.datasets.minari_observations import (
    ObservationConverter,
    create_observation_space,
    export_frames,
    restore_frames,
)
from edgeq.datasets.source import ImportedEpisode
from edgeq.envs.base import Task
from edgeq.envs.factory import EnvFactory, find_rom, open_envs
from edgeq.replay.steps import TERMINAL
from edgeq.rl.episodes import Episode, EpisodeRecorder
from edgeq.storage.demo_file import DemoFile, DemoKind, mark_partial
from edgeq.storage.demo_selection import format_sensors
from edgeq.storage.model import read_task
from edgeq.storage.resolve import find_demos
from edgeq.utils.arrays import Array
from edgeq.utils.deserialize import convert_json, translate_corruption_errors
from edgeq.utils.errors import EdgeqError, format_single_line, require
from edgeq.utils.files import StrPath
from edgeq.utils.progress import ProgressCallback, ignore_progress

_METADATA_KEY = "edgeq"  # the metadata key for what Minari's format has no field for
_SOURCE_FIELDS = ("source", "player", "source_frames", "source_score")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MinariExport:
    """The result of `export_demos`.

    Attributes:
        dataset_id: The id to pass to `minari.load_dataset`.
        path: The dataset's directory.
        episodes: The number of episodes written.
        transitions: The number of transitions written.
    """

    dataset_id: str
    path: Path
    episodes: int
    transitions: int


def export_demos(
    path: StrPath | None = None,
    *,
    minari_id: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> MinariExport:
    """Write demonstrations to Minari's local store. Requires the minari extra.

    Observations are the preprocessed images, as uint8 gray or RGB. With sensors they are a Dict of
    `image` and the float32 vector `sensors`. Actions are the environment's own. `infos` has lost
    lives in `life_lost`, and the stored color images in `ycbcr`, so that an import is lossless.

    Args:
        path: A `.demos` file. Default: the newest in the working directory or `runs/`.
        minari_id: The new dataset's id. Default: `edgeq/NAME-v0`, where NAME is the file's stem.
        progress: Called with the written episode count, the total and a short note.

    Returns:
        A `MinariExport` with the dataset's id, directory and size.

    Raises:
        EdgeqError: The file is missing, corrupt or empty, or `minari_id` is invalid or in use.
    """
    file = DemoFile(find_demos(path)).require_episodes()
    stem = re.sub(r"[^\w-]+", "-", file.path.stem, flags=re.ASCII)
    name = minari_id or f"edgeq/{stem}-v0"
    require(
        re.fullmatch(r"([\w-]{2,}/)*[\w-]+-v\d+", name, re.ASCII),
        f"{name!r} is not a Minari id; write one such as robots/pong-v0",
    )
    directory = Path(get_dataset_path(name))
    require(not directory.exists(), f"Minari already has {name}; choose another --minari-id")
    try:
        # About a missing author.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dataset = minari.create_dataset_from_buffers(
                name,
                [],
                observation_space=create_observation_space(file.task.observation_spec),
                action_space=create_action_space(file.task),
                description=f"{file.task}. Actions: {', '.join(file.task.actions)}. "
                f"It has {format_sensors(file.task)}.",
                jpeg_encoding=False,
            )
        for index in range(len(file.summaries)):
            dataset.update_dataset_from_buffer([_to_episode_buffer(file.read(index), file.task)])
            progress(index + 1, len(file.summaries), "episodes")
        extra_metadata = {"task": asdict(file.task), "summaries": [*map(asdict, file.summaries)]}
        extra_metadata["kind"] = asdict(file.kind)
        dataset.storage.update_metadata({_METADATA_KEY: extra_metadata})
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise
    return MinariExport(name, directory, len(file.summaries), file.transitions)


def _is_atari(spec: EnvSpec) -> bool:
    return spec.id.partition("/")[0] == "ALE" or "NoFrameskip" in spec.id


def _to_episode_buffer(episode: Episode, task: Task) -> EpisodeBuffer:
    """Convert `episode`. A termination ends a Minari episode, so lost lives go in `infos`."""
    steps, spec = episode.steps, task.observation_spec
    observations, infos = export_frames(np.stack([*episode.frames(spec.frame_shape)]), spec)
    is_terminal, is_last = steps["flags"] & TERMINAL > 0, np.arange(len(steps)) == len(steps) - 1
    fields: dict[str, Any] = {
        "observations": observations,
        "actions": np.array([task.decode_action(index) for index in steps["action"]]),
        "rewards": steps["reward"].astype(float),
        "terminations": is_last & is_terminal,
        "truncations": is_last & ~is_terminal,
        "infos": infos | {"life_lost": np.append(False, is_terminal & ~is_last)},
    }
    return EpisodeBuffer(**fields)


def _read_column(episode: minari.EpisodeData, field: str, source: str) -> Array:
    """Return `field` as one value per action. It may be stored with shape (N,) or (N, 1)."""
    column, step_count = np.asarray(getattr(episode, field)), len(episode.actions)
    require(
        column.size == step_count,
        f"{source} {field} of shape {column.shape}; expected ({step_count},) or ({step_count}, 1)",
    )
    return column.ravel()


class MinariSource:
    """The `Source` for a Minari dataset.

    Args:
        path: The dataset's directory, or its id in Minari's local store.
        env: The environment that it was recorded in. Required unless it is Atari or edgeq's export.
        full_frames: Whether frames are 210x160 with no frame skip.
        options: The `ENV_OPTIONS` that the user gave.

    Raises:
        EdgeqError: The dataset is missing or corrupt, or does not match the environment.
    """

    def __init__(
        self, path: Path, env: str | None, full_frames: bool, options: Mapping[str, Any]
    ) -> None:
        directory = path if path.exists() else Path(get_dataset_path(path.as_posix()))
        require(
            directory.exists(),
            f"{path} is not a directory or a local Minari id; fetch it with `minari download`",
        )
        self._path, data = path, directory / "data" if (directory / "data").is_dir() else directory
        with self._translate_errors():
            metadata = MinariStorage.read_raw_metadata(data)
            # Without its spaces, Minari would import the environment that the dataset names.
            require(
                {"observation_space", "action_space"} <= metadata.keys(),
                f"{path} does not state its spaces; save it again with a newer Minari",
            )
            self._dataset = minari.MinariDataset(data)
            self._metadata = metadata.get(_METADATA_KEY)
            self.kind = convert_json((self._metadata or {}).get("kind", {}), DemoKind)
            self._converter: ObservationConverter | None = None  # an export needs none
            find_task = self._find_exported_task if self._metadata else self._find_task
            self.task = find_task(env, full_frames, options)
            self._encoder = ActionEncoder(self._dataset.action_space, self.task, path)
            if not self._metadata:
                space, color = self._dataset.observation_space, bool(options.get("color"))
                self._converter = ObservationConverter(space, self.task, path, requires_color=color)
                self.task = self._converter.task
            if self._dataset.storage.jpeg_encoding:
                log.warning(f"Minari stored {path} as JPEG, so its frames are lossy")
            if self._metadata:
                self.scores = [
                    -math.inf if "is_partial" in item else float(item["source_score"])
                    for item in self._metadata["summaries"]
                ]
            else:
                self.scores = [float(np.sum(item.rewards)) for item in self._dataset]

    def _find_exported_task(
        self, env: str | None, full_frames: bool, options: Mapping[str, Any]
    ) -> Task:
        path, task = self._path, read_task(self._metadata or {})
        require(
            task.full_frames or not full_frames, f"{path} has no full frames; omit --full-frames"
        )
        if env is None:
            refuse_options(options, f"{path} is edgeq's export, and keeps its frames and actions")
            return task
        with closing(EnvFactory(env, options, task, checks_compatibility=False).open()) as envs:
            return envs.task

    def _find_task(self, env: str | None, full_frames: bool, options: Mapping[str, Any]) -> Task:
        path, spec = self._path, self._dataset.env_spec
        name = env or (spec.id if spec and _is_atari(spec) and ":" not in spec.id else None)
        if name is None:
            raise EdgeqError(f"name the environment that {path} was recorded in, with --env")
        sticky = spec.kwargs.get("repeat_action_probability") if spec and _is_atari(spec) else None
        changes = {**options, "full_frames": full_frames, "sticky": sticky}
        with closing(open_envs(name, 1, changes)) as envs:
            task = envs.task
        if task.action_repeat > 1 and not task.is_atari:
            log.warning(
                f"An import skips no steps, so each step of {path} must already span "
                f"{task.action_repeat} steps of {task.env}"
            )
        # A user-registered id has its own wrappers and mode, which its task does not describe.
        if spec and _is_atari(spec) and (rom := find_rom(task.env)):
            check_atari_spec(spec, task, rom, path)
        return task

    def read_episodes(
        self, indices: Sequence[int], temp_directory: Path
    ) -> Iterator[ImportedEpisode]:
        """Convert the episodes at `indices`. See `Source.read_episodes`."""
        for index in indices:
            with self._translate_errors():
                episode = self._convert_episode(index)
            yield episode
        self._encoder.report_rounding_error()

    def _convert_episode(self, index: int) -> ImportedEpisode:
        data, name = self._dataset[index], f"{self._dataset.id}/{index}"
        if len(data.rewards) == 0:
            return name, "it has no step"
        source = f"episode {index} of {self._path} has"
        if self._converter:
            frames = self._converter.convert(data, source)
        else:
            frames = iter(restore_frames(data, self.task.observation_spec))
        actions = self._encoder.encode(np.asarray(data.actions), source)
        rewards, terminations = (
            _read_column(data, field, source) for field in ("rewards", "terminations")
        )
        infos, is_terminal = data.infos or {}, terminations.astype(bool)
        if len(infos.get("life_lost", ())) == len(is_terminal) + 1:
            is_terminal |= np.ravel(infos["life_lost"])[1:]
        if len(infos.get("lives", ())) == len(is_terminal) + 1:
            is_terminal |= np.diff(np.ravel(infos["lives"]).astype(int)) < 0
        recorder = EpisodeRecorder(next(frames))
        for transition in zip(frames, actions, rewards, is_terminal, strict=True):
            recorder.add(*transition)
        if self._metadata:
            summary = self._metadata["summaries"][index]
            episode = recorder.finish(*map(summary.__getitem__, _SOURCE_FIELDS))
            return mark_partial(episode) if "is_partial" in summary else episode
        return recorder.finish(name, "unknown", len(recorder) * self.task.action_repeat)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        with translate_corruption_errors(self._path, "download or create it again"):
            try:
                yield
            except (AssertionError, OSError) as error:
                raise ValueError(error) from None
            except ImportError as error:  # for a storage other than HDF5
                raise EdgeqError(
                    f"{self._path} needs another Minari extra: {format_single_line(error)}"
                ) from None
