"""`edgeq demos import`."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeq.datasets.info import Demos, demos_info
from edgeq.datasets.loop_replay import LoopSource
from edgeq.datasets.pooling import PooledSource
from edgeq.datasets.source import Source
from edgeq.envs.options import ENV_OPTIONS, format_option
from edgeq.rl.episodes import Episode
from edgeq.storage.demo_file import SUFFIX, DemoFile, DemoWriter, PartialSummary
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.resolve import require_standalone
from edgeq.storage.run_directory import RunDirectory
from edgeq.utils.errors import EdgeqError, require, require_choice, translate_missing_extras
from edgeq.utils.files import (
    StrPath,
    check_output_file,
    mark_newest,
    reserve_output_file,
    write_atomically,
)
from edgeq.utils.progress import ProgressCallback, ignore_progress


class _DemoFileSource:
    """The `Source` for a `.demos` file."""

    def __init__(self, path: Path) -> None:
        self._file = DemoFile(path)
        self.task, self.kind = self._file.task, self._file.kind
        self.scores = [
            -math.inf if isinstance(summary, PartialSummary) else summary.source_score
            for summary in self._file.summaries
        ]

    def read_episodes(self, indices: Sequence[int], temp_directory: Path) -> Iterator[Episode]:
        return map(self._file.read, indices)


def import_demos(
    path: StrPath,
    *more_paths: StrPath,
    out: StrPath | None = None,
    env: str | None = None,
    top: int | None = None,
    min_score: float | None = None,
    full_frames: bool = False,
    search: int = 15,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Demos:
    """Import the replay of loops, the Atari Grand Challenge, a Minari dataset or `.demos` files.

    A loop's replay becomes experience, in the order of play, as of its newest checkpoint. The loop
    may be running. Other episodes are written source by source, in descending order of score.

    Args:
        path: A loop's directory; an Atari Grand Challenge directory, tar or zip; a Minari dataset's
            directory or local id; or a `.demos` file.
        *more_paths: Further loops or `.demos` files to pool with `path`. They need the same actions
            and frames, and may have other cameras.
        out: The file to write. It may replace an earlier import, but not a recording or
            experience. Default: a new file in `runs/`.
        env: The Atari game to import, if the dataset has several, or the environment that a Minari
            dataset was recorded in.
        top: Keep only this many of the highest-scoring whole episodes. Default: all.
        min_score: Keep only whole episodes with at least this score in the source.
        full_frames: Store every emulator frame at 210x160, for the flat network of `dink`.
        search: Atari Grand Challenge logs without screens are replayed in the emulator, which
            requires a search for their initial state. This many of the best logs get a thorough
            search. The others get a brief one, and may be kept only in part.
        progress: Called with the processed episode count, the total and a short note.
        **options: For a Minari dataset: `env_args`, `pixel_format`, `action_bins`, `render`,
            `image_key`, `color`, `frame_size` and `crop`, as for `train`. `color` defaults to
            whether the dataset has it, except on Atari. `action_repeat` is the number of
            environment steps that each recorded step already spans.

    Returns:
        A `Demos` that describes the new file and the skipped episodes.

    Raises:
        EdgeqError: An argument is invalid, the dataset is missing or corrupt, the sources cannot be
            pooled, no episode can be imported, `out` may not be replaced, or a required extra is
            not installed.
    """
    require(top is None or top >= 1, f"top must be 1 or more, not {top}")
    require(search >= 0, f"search must be 0 or more, not {search}")
    for name in options:
        require_choice("option", name, ENV_OPTIONS)
    # A source that is named twice, as by overlapping shell patterns, is read once.
    paths = list({Path(each).resolve(): Path(each) for each in (path, *more_paths)}.values())
    if out is not None:
        _require_replaceable(Path(out), paths)
    if len(paths) == 1:
        source = _open_source(paths[0], env, full_frames, search, options)
    else:
        source = PooledSource(
            {each: _open_own_format(each, env, full_frames, options) for each in paths}
        )
    label = ", ".join(map(str, paths))
    indices = _select_episodes(source, label, top, min_score)

    skipped = {}
    with (
        reserve_output_file(out, source.task.short_name, SUFFIX) as target,
        write_atomically(target) as file,
    ):
        writer = DemoWriter(file, syncing=False)
        writer.describe(source.task, imported=True, kind=source.kind)
        for done, episode in enumerate(source.read_episodes(indices, target.parent), 1):
            if isinstance(episode, Episode):
                writer.add(episode)
            else:
                skipped[episode[0]] = episode[1]
            progress(done, len(indices), "episodes")
        if not writer.episodes:
            name, reason = next(iter(skipped.items()))
            raise EdgeqError(
                f"nothing in {label} can be imported ({name}: {reason}); select others"
            )
    mark_newest(target)
    return replace(demos_info(target), skipped=skipped)


def _select_episodes(
    source: Source, label: str, top: int | None, min_score: float | None
) -> list[int]:
    """Return the indices to import, in the order to write them. `label` names the source."""
    scores = source.scores
    require(scores, f"{label} holds no episode; name a dataset that does")
    indices = sorted(range(len(scores)), key=lambda index: -scores[index])
    if top is not None or min_score is not None:
        indices = [index for index in indices if scores[index] > -math.inf]
        require(indices, f"{label} holds only partial episodes; leave out --top and --min-score")
        threshold = -math.inf if min_score is None else min_score
        indices = [index for index in indices if scores[index] >= threshold][:top]
        require(indices, f"the best score in {label} is {max(scores):g}; lower --min-score")
    return sorted(indices) if source.kind.is_experience else indices


def _require_replaceable(out: Path, sources: Sequence[Path]) -> None:
    """Refuse to overwrite anything but an import that can be repeated.

    A recording cannot be, and nor can experience, which its loop may since have evicted.
    """
    check_output_file(out)
    require_standalone(out)
    if out.exists():
        existing = DemoFile(out) if out.suffix == SUFFIX else None
        is_repeatable = existing and existing.was_imported and not existing.is_experience
        require(
            is_repeatable and out.resolve() not in map(Path.resolve, sources),
            f"{out} would be lost; choose another --out",
        )


def refuse_options(options: Mapping[str, Any], cause: str) -> None:
    """Raise `EdgeqError`, with a message that begins with `cause`, if any of `options` is set."""
    for name, value in options.items():
        option = "--gray" if name == "color" and not value else format_option(name)
        require(value is None, f"{cause}; leave out {option}")


def _open_own_format(
    path: Path, env: str | None, full_frames: bool, options: Mapping[str, Any]
) -> Source:
    """Open a loop or a `.demos` file, whose frames are already preprocessed."""
    loop = LoopDirectory(path)
    require(
        loop.exists() or path.suffix == SUFFIX,
        f"{path} is not a loop's directory or a {SUFFIX} file; only those can be pooled",
    )
    require(not (env or full_frames), f"{path} keeps its frames; leave out --env and --full-frames")
    refuse_options(options, f"{path} keeps its frames and actions")
    return LoopSource(loop) if loop.exists() else _DemoFileSource(path)


def _open_source(
    path: Path, env: str | None, full_frames: bool, search: int, options: Mapping[str, Any]
) -> Source:
    if LoopDirectory(path).exists() or path.suffix == SUFFIX:
        return _open_own_format(path, env, full_frames, options)
    require(
        not RunDirectory(path).exists(),
        f"{path} is a run; name a loop's directory, or record its play with `edgeq demos record`",
    )
    is_minari = any(
        file.is_file() for file in (path / "metadata.json", path / "data/metadata.json")
    )
    if is_minari or (not path.exists() and re.search(r"-v\d+$", path.name)):
        with translate_missing_extras("a Minari dataset"):
            from edgeq.datasets.minari_datasets import MinariSource
        return MinariSource(path, env, full_frames, options)
    require(path.exists(), f"{path} does not exist; name a directory or an archive")
    refuse_options(options, "the Atari Grand Challenge has the emulator's own gray preprocessing")
    with translate_missing_extras("the Atari Grand Challenge"):
        from edgeq.datasets.agc.dataset import Dataset
    return Dataset(path, env, full_frames, search)
