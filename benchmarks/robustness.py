"""A Pong bundle's score in int8 when the camera differs from the one that it was trained on.

Usage: python benchmarks/robustness.py [PATTERN...]

Patterns, such as `pong.edgeq`, choose rows by name. Those already in profiles/robustness.json are
not run again.
"""

import itertools
from functools import partial

import numpy as np
from common import PONG, ROOT, Results, chosen, score_raw_images, summarize

import edgeq
from edgeq.envs.preprocessing import FrameConverter

rng = np.random.default_rng(0)


def shift(frame: np.ndarray, down: int, right: int) -> np.ndarray:
    return np.roll(np.pad(frame, 3, "edge"), (down, right), (0, 1))[3:-3, 3:-3]


# Each changes the 84x84 frame, where resizing can no longer average it away.
CHANGES = {
    "none": lambda frame: frame,
    "brightness +25": lambda frame: frame + 25,
    "brightness -25": lambda frame: frame - 25,
    "contrast +20%": lambda frame: 1.2 * frame - 0.2 * frame.mean(),
    "contrast -20%": lambda frame: 0.8 * frame + 0.2 * frame.mean(),
    "3 pixels left": partial(shift, down=0, right=-3),
    "3 pixels right": partial(shift, down=0, right=3),
    "3 pixels up": partial(shift, down=-3, right=0),
    "3 pixels down": partial(shift, down=3, right=0),
    "noise of 5 levels": lambda frame: frame + 5 * rng.standard_normal(frame.shape),
    "BGR": lambda frame: frame,  # its channels are swapped before it is made gray
}


def measure(policy: edgeq.Policy, change: str) -> dict:
    converter = FrameConverter(policy.task, "BGR" if change == "BGR" else "RGB")

    def act(image: np.ndarray, previous: np.ndarray, executed_action: int | None) -> int:
        frame = CHANGES[change](converter.convert(image, previous).astype(np.float32))
        frame = frame.round().clip(0, 255).astype(np.uint8)
        return policy.act(frame, executed_action=executed_action)

    return summarize(score_raw_images(policy, act, 30 if change == "none" else 10))


results = Results("robustness")
for path, change in itertools.product((ROOT / "export" / "pong.edgeq", PONG), CHANGES):
    if chosen(key := f"{path.name}, {change}"):
        print(
            key, results.get_or_measure(key, measure, edgeq.Policy.load(path), change), flush=True
        )
