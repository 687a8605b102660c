"""A bundle's int8 policy in QDQ form: float operators between quantizing and dequantizing nodes.

It has the integers and the scales of `policy_int8`, without the layout that suits onnxruntime.
"""

from typing import Any

import numpy as np
import onnx

from edgeq.conversion.graph_editing import NodeList, find_level, replace_features
from edgeq.inference.quantization_plan import STATE, QuantizationPlan
from edgeq.storage.bundle import Bundle
from edgeq.storage.graph import Graph
from edgeq.utils.arrays import Array

_ONE, _ZERO = np.array(1, np.float32), np.array(0, np.uint8)


def build_qdq_graph(bundle: Bundle) -> Graph:
    """Return the int8 policy of `bundle` in QDQ form, with the inputs and outputs of `policy`."""
    plan, slots = QuantizationPlan.of(bundle), bundle.graphs["policy_int8"].values()
    model, nodes = onnx.load_from_string(bundle.graphs["policy"].model), NodeList("qdq", slots)
    # All rescaling is in the weights' scales, so only the state's scale may differ from 1.
    scale, zero_point = slots.get("input.scale", _ONE), slots.get("input.zero_point", _ZERO)
    x = nodes.add("DequantizeLinear", "windows", _ONE, _ZERO)
    if "input.scale" in slots:
        level = find_level(model.graph) if plan.subtracts_level else "background"
        x = _add_rounding(nodes, nodes.add("Sub", x, level), scale, zero_point)

    # The plan of an earlier format has no attributes, and the traced convolutions do.
    convs = {node.input[1]: node for node in model.graph.node if node.op_type == "Conv"}
    values, weight = {STATE: x}, slots["hidden.weight"]
    for operation in plan.operations:
        name, inputs = operation.name, [values[each] for each in operation.inputs]
        if operation.operator == "Conv":
            kernel, scales = slots[f"{name}.weight"], slots[f"{name}.scale"]
            if operation.inputs == [STATE]:
                kernel = _ungroup_pixels(kernel, plan.pixel_group)
            inputs.append(_add_integers(nodes, kernel, scales / scale))
            inputs.append(_add_integers(nodes, slots[f"{name}.bias"], scales))
            x = nodes.add("Conv", *inputs)
            nodes.nodes[-1].attribute.extend(convs[f"{name}.weight"].attribute)
        else:
            x = nodes.add(operation.operator, *inputs, **dict[str, Any](operation.attributes))
        scale, zero_point = _ONE, np.array(operation.zero_point, np.uint8)
        x = values[name] = _add_rounding(nodes, x, scale, zero_point)

    if plan.operations:  # reordering the rows to channels first saves a transposition
        channel_count = len(slots[f"{plan.operations[-1].scale_group}.scale"])
        rows = weight.reshape(-1, channel_count, weight.shape[1])
        weight = rows.swapaxes(0, 1).reshape(weight.shape)
    x = _add_rounding(nodes, nodes.add("Flatten", x), scale, zero_point)
    filters = _add_integers(nodes, weight.T, slots["hidden.scale"] / scale)
    # onnxruntime would fuse a `MatMul` with the bias, and then compute both in floats.
    replace_features(model.graph, nodes, nodes.add("Gemm", x, filters, transB=1))
    return Graph(model.SerializeToString(), {})


def _add_rounding(nodes: NodeList, x: str, scale: Array, zero_point: Array) -> str:
    """Round `x` to uint8 levels. At a `zero_point` of 0 that saturates as a ReLU does."""
    parameters = nodes.add_constant(scale), nodes.add_constant(zero_point)
    return nodes.add("DequantizeLinear", nodes.add("QuantizeLinear", x, *parameters), *parameters)


def _add_integers(nodes: NodeList, integers: Array, scales: Array) -> str:
    """Dequantize `integers` with one of `scales` for each filter."""
    zero_points = np.zeros(len(scales), integers.dtype)
    return nodes.add("DequantizeLinear", integers, scales, zero_points, axis=0)


def _ungroup_pixels(kernel: Array, size: int) -> Array:
    """Undo the quantizer's rearrangement of the first `kernel` for groups of `size` pixels."""
    filters, _, height, group_count = kernel.shape
    groups = kernel.reshape(filters, -1, size, height, group_count)
    return groups.transpose(0, 1, 3, 4, 2).reshape(filters, -1, height, group_count * size)
