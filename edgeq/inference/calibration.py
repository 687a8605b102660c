"""The activation ranges that the quantizer needs, measured on replay."""

from typing import Any

import numpy as np

from edgeq.inference.session import open_session
from edgeq.replay import ReplayBuffer
from edgeq.rl.augmentation import augment_windows, compute_mean_levels
from edgeq.specs import ObservationSpec
from edgeq.storage.graph import Graph
from edgeq.utils.arrays import NamedArrays, select_by_prefix

CALIBRATION_BATCH = 4  # small, so that calibration barely adds to the peak memory
_BATCH_COUNT = 128


def calibrate(
    replay: ReplayBuffer,
    activations: Graph | None,
    weights: NamedArrays,
    spec: ObservationSpec,
    *,
    augment: bool,
) -> NamedArrays:
    """Measure the frames and the activations on a fixed sample of `replay`.

    Args:
        replay: The source of windows.
        activations: The bundle's `activations` graph, or None if it has no feature extractor.
        weights: The network's weights, by parameter name.
        spec: The layout of the frames.
        augment: Whether to augment the sample, as training does.

    Returns:
        `brighter.peak` and `darker.peak`, the largest deviations from the background in gray
        levels. For each output of `activations`, `NAME.peak` of shape (channels,) and `NAME.mean`
        of shape (channels, height, width).
    """
    rng = np.random.default_rng(0)
    layers, shapes = [], {"windows": [0, 1], "weights/background": []}
    if activations is not None:
        session = open_session(activations, learning=True)
        layers = [output.name for output in session.get_outputs()]
        shapes = {each.name: each.shape for each in session.get_inputs()}
    feed = {
        f"weights/{name}": weights[name].astype(np.float32)
        for name in select_by_prefix("weights", shapes)
    }
    background = feed.get("weights/background", np.zeros(1))
    peaks: dict[str, list[Any]] = {name: [] for name in ("brighter", "darker", *layers)}
    sums = {name: np.zeros(1, np.float32) for name in layers}
    for _ in range(_BATCH_COUNT):
        windows = replay.sample(CALIBRATION_BATCH, rng).windows[:, -shapes["windows"][1] :]
        images = spec.get_images(windows)
        if augment:
            background = compute_mean_levels(images, spec).round()
        peaks["brighter"].append((images.max(axis=1, keepdims=True) - background).max())
        peaks["darker"].append((background - images.min(axis=1, keepdims=True)).max())
        # The input's range is that of clean images: coarser levels cost more than saturation.
        if augment:
            augment_windows(windows, spec, rng)
        outputs = session.run(layers, feed | {"windows": images}) if layers else []
        for name, maps in zip(layers, outputs, strict=True):
            peaks[name].append(maps.max(axis=(0, 2, 3)))
            sums[name] = sums[name] + maps.mean(axis=0)
    calibration = {f"{name}.peak": np.max(values, axis=0) for name, values in peaks.items()}
    return calibration | {f"{name}.mean": sums[name] / _BATCH_COUNT for name in layers}
