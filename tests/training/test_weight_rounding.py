from pathlib import Path

import numpy as np
import pytest
from helpers import CATCH, QUICK, load_checkpoint

import edgeq
from edgeq.conversion.int8_graph import compute_mixing
from edgeq.inference.quantization_plan import QuantizationPlan
from edgeq.inference.quantizer import WEIGHT_LIMIT, compute_input_scales
from edgeq.storage.bundle import read_bundle
from edgeq.utils.arrays import select_by_prefix


def measure_rounding_errors(path):
    """Return each int8 layer's mean distance from its grid, in steps. Chance is a quarter."""
    bundle, errors = read_bundle(Path(path)), []
    weights, mixing = bundle.graphs["policy"].values(), compute_mixing(bundle.settings)
    calibration, plan = select_by_prefix("calibration", bundle.arrays), QuantizationPlan.of(bundle)
    for name, scales in compute_input_scales(weights, calibration, mixing, plan).items():
        weight = weights[f"{name}.weight"]
        weight = weight.reshape(*weight.shape[:2], -1)
        scaled = (mixing.T @ weight if name == "convs.0" else weight) * scales[:, None]
        steps = scaled * WEIGHT_LIMIT / np.abs(scaled).max(axis=(1, 2), keepdims=True)
        errors.append(np.abs(steps - steps.round()).mean())
    return errors


def test_a_run_ends_on_the_grid_that_export_uses(catch_bundle):
    options = QUICK | {"quantize_share": 0.5, "learning_starts": 32, "learning_rate": 2e-5}
    edgeq.train(CATCH, init=catch_bundle, steps=640, out="run", **options)
    checkpoint, _ = load_checkpoint("run")
    assert checkpoint.load_arrays("calibration")
    edgeq.export("run", int8=True, episodes=0, out="run.edgeq")
    assert measure_rounding_errors(catch_bundle) == pytest.approx([0.25] * 3, abs=0.03)
    assert max(measure_rounding_errors("run.edgeq")) < 0.08
    assert edgeq.evaluate("run.edgeq", env=CATCH, episodes=20).mean > 0.5
