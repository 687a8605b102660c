"""A study's TOML file, read into one flat table for each point of its grid."""

import itertools
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgeq.utils.errors import EdgeqError, require, require_choice
from edgeq.utils.files import StrPath
from edgeq.utils.units import parse_count

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("built_in").glob("*.toml"))}
MAX_BYTES = 100_000
MAX_CELLS = 10_000

Point = dict[str, Any]  # the keys of `[device]` begin with "device.", and so on
_TABLES, _FILES = ("device", "bc", "dagger"), ("demos", "expert", "device.model")
ENV_ARG_PREFIX = "env_args."
_STRUCTURED_KEYS = ("env_args", "frame_size", "crop")  # one value may be a table or a list


@dataclass(frozen=True)
class StudyFile:
    """A study's `path`, its description `about`, and one flat table for each grid point."""

    path: Path
    about: str
    points: list[Point]

    @property
    def directory(self) -> Path:
        """The directory that its paths are relative to."""
        return Path() if self.path in BUILT_IN.values() else self.path.parent


def read_study_file(study: StrPath, changes: Mapping[str, Any]) -> StudyFile:
    """Read the built-in or TOML `study`, with `changes` replacing values in each of its grids."""
    path = _find_file(study)
    require(
        path.stat().st_size <= MAX_BYTES,
        f"{path} is larger than a study's {MAX_BYTES:,} bytes; list its values instead of its "
        "cells",
    )
    try:
        main = _normalize_keys(tomllib.loads(path.read_text("utf-8-sig")))
    except UnicodeError:
        raise EdgeqError(f"{path} is not UTF-8; save it as that") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise EdgeqError(
            f'{path}: {error}; write TOML, with text in quotes: buffer = "50k"'
        ) from None
    require(main, f'{path} is empty; give it one key or more, such as env = "Pong"')
    about, others = str(main.pop("about", "")), main.pop("also", [])
    require(
        isinstance(others, list) and all(isinstance(each, dict) for each in others),
        f"{path}: begin each further grid with [[also]], in double brackets",
    )
    require(
        not any(key.startswith(ENV_ARG_PREFIX) for key in changes),
        "--set cannot give a constructor argument; use --env-arg KEY=VALUE",
    )
    given = _normalize_keys({key: value for key, value in changes.items() if value is not None})
    # As for `train`, a list in `env_args` is one argument here.
    given |= {key: [value] for key, value in given.items() if key.startswith(ENV_ARG_PREFIX)}
    given |= {key: str(Path(given[key]).expanduser().absolute()) for key in _FILES if key in given}
    grids = [
        _build_axes(main | _normalize_keys(each), given, path)
        for each in [dict[str, Any](), *others]
    ]
    count = sum(math.prod(map(len, grid.values())) for grid in grids)
    require(count <= MAX_CELLS, f"{path} has {count:,} cells; a study has {MAX_CELLS:,} at most")
    points = [
        dict(zip(grid, values, strict=True))
        for grid in grids
        for values in itertools.product(*grid.values())
    ]
    return StudyFile(path, about, points)


def _find_file(study: StrPath) -> Path:
    if str(study) in BUILT_IN:
        return BUILT_IN[str(study)]
    if not (path := Path(study)).is_file():
        require(not path.suffix, f"{path} does not exist; name a TOML file or a built-in study")
        require_choice("built-in study", str(study), BUILT_IN)
    return path


def _normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for raw_key, value in table.items():
        key = raw_key.strip().lower().replace("-", "_")
        if key in _TABLES and isinstance(value, dict):
            flat |= {f"{key}.{name}": each for name, each in _normalize_keys(value).items()}
            flat |= {"device": True} if key == "device" else {}
        elif key == "env_args" and isinstance(value, Mapping):  # its names are case-sensitive
            flat |= {f"{ENV_ARG_PREFIX}{name}": each for name, each in value.items()}
        elif key == "seed":
            flat["seeds"] = value if isinstance(value, list) else [value]
        else:
            flat[key] = value
    return flat


def _build_axes(table: dict[str, Any], changes: dict[str, Any], path: Path) -> dict[str, Any]:
    on_device = table.get("device") is True
    table = table | {key: v for key, v in changes.items() if on_device or "device." not in key}
    seeds = table.pop("seeds", 3)
    axes: dict[str, Any] = {key: v if isinstance(v, list) else [v] for key, v in table.items()}
    axes["seed"] = seeds if isinstance(seeds, list) else range(min(parse_count(seeds), 10**9))
    for key, values in axes.items():
        require(len(values), f"{path}: {key} has no values; give it one or more")
        require(
            key.partition(".")[0] in ("seed", *_STRUCTURED_KEYS)
            or not any(isinstance(each, list | dict) for each in values),
            f"{path}: {key} must be a value or a list of values",
        )
    return axes
