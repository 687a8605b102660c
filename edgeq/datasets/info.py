"""`edgeq demos info`."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from edgeq.envs.layout import format_key
from edgeq.storage.demo_file import DemoFile, PartialSummary
from edgeq.storage.resolve import find_demos
from edgeq.utils.files import StrPath


@dataclass(frozen=True)
class Demos:
    """A description of a `.demos` file.

    Attributes:
        path: The file.
        protocol: The environment and the conditions that it was recorded under.
        episodes: One dict per episode. `source` is its origin, and `player` is "human", "model",
            "random" or "unknown". `source_frames` and `source_score` are its length and return in
            the source. `transitions` and `score` are those of the stored part, and `frames` is the
            number of source frames in that part. An episode that `is_partial` may lack its start or
            its end, so its returns are not scores.
        actions: The number of transitions for each action name.
        bytes: The size of the file.
        raw_bytes: The size of its frames if uncompressed.
        skipped: After an import, the reason for skipping each skipped episode, by name.
        interrupted: After a recording, whether a stop signal ended it.
        inputs: What each frame holds: the image's `width` and `height`, whether it has `color`,
            its `crop` as (x, y, width, height) or None, and the size of each of `sensors`, by key.
        is_experience: Whether the episodes are a device's ordinary play, and not examples to
            imitate.
        has_clipped_rewards: Whether the rewards, and so the returns, were clipped to [-1, 1] at
            each step.
    """

    path: Path
    protocol: str
    episodes: list[dict[str, Any]]
    actions: dict[str, int]
    bytes: int
    raw_bytes: int
    skipped: dict[str, str] = field(default_factory=dict)
    interrupted: bool = False
    inputs: dict[str, Any] = field(default_factory=dict)
    is_experience: bool = False
    has_clipped_rewards: bool = False


def demos_info(path: StrPath | None = None) -> Demos:
    """Describe a file of demonstrations.

    Args:
        path: A `.demos` file. Default: the newest in the working directory or `runs/`.

    Returns:
        A `Demos` with its inputs, episodes, action counts and size.

    Raises:
        EdgeqError: There is no such file, or it is corrupt.
    """
    file = DemoFile(find_demos(path))
    task, spec = file.task, file.task.observation_spec
    episodes = [
        asdict(summary)
        | {
            "frames": summary.frames(task.action_repeat),
            "is_partial": isinstance(summary, PartialSummary),
        }
        for summary in file.summaries
    ]
    return Demos(
        path=file.path,
        protocol=str(task),
        episodes=episodes,
        actions=dict(zip(task.actions, file.count_actions().tolist(), strict=True)),
        bytes=file.path.stat().st_size,
        raw_bytes=(file.transitions + len(episodes)) * math.prod(spec.frame_shape),
        inputs={
            "width": spec.size[1],
            "height": spec.size[0],
            "color": spec.color,
            "crop": task.layout.crop,
            "sensors": {format_key(sensor.key): sensor.size for sensor in task.layout.sensors},
        },
        **asdict(file.kind),
    )
