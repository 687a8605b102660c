import itertools

import numpy as np

from edgeq.inference.quantization_plan import STATE, Operation, QuantizationPlan
from edgeq.inference.quantizer import quantize


def test_each_layer_of_a_deep_network_takes_the_scale_of_the_one_before():
    weights = {"hidden.weight": np.ones((1, 1)), "hidden.bias": np.zeros(1)}
    calibration = {}
    for index in range(12):
        weights[f"convs.{index}.weight"] = np.ones((1, 1, 4, 4))
        weights[f"convs.{index}.bias"] = np.zeros(1)
        calibration[f"convs.{index}.peak"] = np.array([255.0 * 2 ** (index + 1)])
        calibration[f"convs.{index}.mean"] = np.zeros((1, 1, 1))
    names = itertools.pairwise([STATE, *(f"convs.{index}" for index in range(12))])
    plan = QuantizationPlan([Operation(name, "Conv", [source], name) for source, name in names], 4)
    slots = quantize(weights, calibration, np.ones((1, 1)), plan)
    # Each activation scale is twice the previous one, and a weight of 1 is 64 levels.
    assert [slots[f"convs.{index}.scale"].item() for index in range(12)] == [1 / 128] * 12
    assert slots["hidden.scale"].item() == 2**12 / 64
