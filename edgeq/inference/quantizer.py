"""Static int8 quantization, in numpy, so that the device can quantize the weights that it learns.

Each filter has its own weight scale and each channel its own activation scale. Biases absorb the
mean rounding error of the weights, and the head stays in fp32.
"""

from typing import NamedTuple, Self

import numpy as np

from edgeq.inference.quantization_plan import STATE, Operation, QuantizationPlan
from edgeq.storage.bundle import Bundle
from edgeq.storage.graph import Graph
from edgeq.utils.arrays import Array, NamedArrays, select_by_prefix

# Without VNNI, x86 adds two products in 16 bits: 2 * 255 * 64 fits, and 2 * 255 * 127 saturates.
WEIGHT_LIMIT = 64
_FLOAT_LAYERS = ("head.", "context.")
_FEATURES = "features"  # the input of `hidden`


class GraphBuilder(NamedTuple):
    """Builds a bundle's acting graph from new weights, without retaining the rest of the bundle.

    Args:
        template: The graph whose weights are replaced.
        quantization: The `mixing` and `plan` for `quantize`, or None if the bundle acts in fp32.
    """

    template: Graph
    quantization: tuple[Array, QuantizationPlan] | None

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        """Return the builder for the precision that `bundle` acts in."""
        if "int8" not in bundle.precisions:
            return cls(bundle.get_policy_graph(), None)
        return cls(
            bundle.get_policy_graph(), (bundle.arrays["mixing"], QuantizationPlan.of(bundle))
        )

    def build(self, arrays: NamedArrays) -> Graph:
        """Return the graph for the arrays `weights/...` and, for int8, `calibration/...`."""
        values = select_by_prefix("weights", arrays)
        if self.quantization is not None:
            values = quantize(values, select_by_prefix("calibration", arrays), *self.quantization)
        return self.template.with_values(values)


class _Activation(NamedTuple):
    scales: Array  # (channels,), the value of one uint8 level
    means: Array  # (channels, height, width)
    idle_values: Array  # (channels,), the value where the state is zero


def quantize(
    weights: NamedArrays, calibration: NamedArrays, mixing: Array, plan: QuantizationPlan
) -> NamedArrays:
    """Return the values for the int8 graph's slots.

    Args:
        weights: The network's weights, by parameter name.
        calibration: The result of `calibrate` for those weights.
        mixing: (channels, frames), from frames minus the background to the state. It is folded
            into the first layer, which keeps a difference of frames exact.
        plan: The operations to quantize.
    """
    slots = {name: array for name, array in weights.items() if name.startswith(_FLOAT_LAYERS)}
    if "background" in weights:
        slots["input.negative_background"] = (255 - weights["background"]).astype(np.uint8)
    slots |= _quantize_input(weights, calibration, plan)
    activations = _describe_activations(weights, calibration, mixing, plan)
    for operation in plan.operations:
        if operation.operator == "Conv":
            name, source = operation.name, activations[operation.inputs[0]]
            kernel, bias = _get_kernel(weights, operation, mixing), weights[f"{name}.bias"]
            integers, *others = _quantize_conv(kernel, bias, source, activations[name].scales)
            is_first = operation.inputs == [STATE]
            integers = _group_pixels(integers, plan.pixel_group) if is_first else integers
            slots[f"{name}.weight"] = integers
            slots[f"{name}.scale"], slots[f"{name}.bias"] = others

    hidden = weights["hidden.weight"].T if plan.is_hidden_transposed else weights["hidden.weight"]
    scales, means, _ = activations[_FEATURES]
    steps, integers, errors = _round_filters(hidden, scales, means / scales)
    return slots | {
        "hidden.weight": integers.T,
        "hidden.scale": steps.astype(np.float32),
        "hidden.bias": (weights["hidden.bias"] + errors).astype(np.float32),
    }


def compute_input_scales(
    weights: NamedArrays, calibration: NamedArrays, mixing: Array, plan: QuantizationPlan
) -> NamedArrays:
    """Return, by layer, the scale of each input channel. The arguments are as for `quantize`."""
    activations = _describe_activations(weights, calibration, mixing, plan)
    sources = {each.name: each.inputs[0] for each in plan.operations if each.operator == "Conv"}
    sources["hidden"] = _FEATURES
    return {name: activations[source].scales for name, source in sources.items()}


def _describe_activations(
    weights: NamedArrays, calibration: NamedArrays, mixing: Array, plan: QuantizationPlan
) -> dict[str, _Activation]:
    """Return the state, the output of each operation, and the flat `_FEATURES`, by name."""
    input_scale = _quantize_input(weights, calibration, plan).get("input.scale", 1)
    scales = np.full(mixing.shape[1], float(input_scale))
    output = _Activation(scales, np.zeros((len(scales), 1, 1)), np.zeros(len(scales)))
    activations, group_scales = {STATE: output}, {}
    for operation in plan.operations:
        name, group = operation.name, operation.scale_group
        idle_inputs = [activations[input_name].idle_values for input_name in operation.inputs]
        if operation.operator == "Conv":
            kernel = _get_kernel(weights, operation, mixing)
            idle_values = weights[f"{name}.bias"] + np.einsum("fcyx,c->f", kernel, idle_inputs[0])
        else:
            idle_values = np.sum(idle_inputs, axis=0)
        if not operation.is_signed:
            idle_values = np.maximum(0, idle_values)
        if group not in group_scales:
            group_scales[group] = _choose_scales(plan, group, calibration, idle_values)
        output = _Activation(group_scales[group], calibration[f"{name}.mean"], idle_values)
        activations[name] = output
    scales = output.scales if plan.operations else output.scales * mixing.item()
    flat_means = output.means.transpose(1, 2, 0).ravel()
    features = output._replace(scales=np.tile(scales, output.means[0].size), means=flat_means)
    return activations | {_FEATURES: features}


def _get_kernel(weights: NamedArrays, operation: Operation, mixing: Array) -> Array:
    kernel = weights[f"{operation.name}.weight"].astype(np.float64)
    return np.einsum("fcyx,cw->fwyx", kernel, mixing) if operation.inputs == [STATE] else kernel


def _quantize_input(
    weights: NamedArrays, calibration: NamedArrays, plan: QuantizationPlan
) -> NamedArrays:
    """Keep whole gray levels if the range fits in 8 bits, and center that range."""
    if not ("background" in weights or plan.subtracts_level):
        return {}
    darker, brighter = (max(0, float(calibration[f"{end}.peak"])) for end in ("darker", "brighter"))
    scale = max(1.0, (darker + brighter) / 255)
    return {
        "input.scale": np.array(scale, np.float32),
        "input.zero_point": np.array(round((255 + (darker - brighter) / scale) / 2), np.uint8),
    }


def _choose_scales(
    plan: QuantizationPlan, group: str, calibration: NamedArrays, idle_values: Array
) -> Array:
    """Cover every output in `group`, and make `idle_values` exact levels.

    Most positions have the idle value, so its rounding error would accumulate.
    """
    member_scales = [
        np.maximum(calibration[f"{member.magnitude_name}.peak"], 1e-3).astype(np.float64)
        / (255 - member.zero_point)
        for member in plan.operations
        if member.scale_group == group
    ]
    scales = np.max(member_scales, axis=0)
    levels = np.floor(np.abs(idle_values) / scales)
    return np.where(levels >= 1, np.abs(idle_values) / np.maximum(levels, 1), scales)


def _quantize_conv(
    kernel: Array, bias: Array, source: _Activation, output_scales: Array
) -> tuple[Array, Array, Array]:
    """Return `QLinearConv`'s int8 weight, float32 weight scale and int32 bias."""
    mean_levels = source.means.mean(axis=(1, 2)) / source.scales
    steps, integers, errors = _round_filters(
        kernel, source.scales[:, None, None], mean_levels[:, None, None]
    )
    integer_bias = np.rint((bias + errors) / steps).clip(-(2**30), 2**30).astype(np.int32)
    return integers, (steps / output_scales).astype(np.float32), integer_bias


def _round_filters(weight: Array, scales: Array, mean_levels: Array) -> tuple[Array, Array, Array]:
    """Return each filter's step size, its weights in steps, and its mean output error."""
    integers, (steps, errors) = np.empty(weight.shape, np.int8), np.empty((2, len(weight)))
    for index, unscaled in enumerate(weight):  # one at a time, so a large layer is never copied
        scaled = unscaled * scales
        steps[index] = max(np.abs(scaled).max(), 1e-12) / WEIGHT_LIMIT
        integers[index] = np.rint(scaled / steps[index])
        errors[index] = ((scaled - integers[index] * steps[index]) * mean_levels).sum()
    return steps, integers, errors


def _group_pixels(kernel: Array, size: int) -> Array:
    """Rearrange `kernel` for an input whose groups of `size` adjacent pixels are channels."""
    filters, frames, height, width = kernel.shape
    groups = kernel.reshape(filters, frames, height, width // size, size)
    return groups.transpose(0, 1, 4, 2, 3).reshape(filters, -1, height, width // size)
