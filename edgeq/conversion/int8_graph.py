"""The int8 policy graph: the plan's integer operations, and then the fp32 graph's head."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from edgeq.config.settings import Settings
from edgeq.conversion.graph_editing import NodeList, find_level, get_shape, replace_features
from edgeq.conversion.tracing import serialize_graph
from edgeq.inference.quantization_plan import STATE, QuantizationPlan
from edgeq.models.network import GRAY_LEVELS_PER_UNIT
from edgeq.storage.graph import Graph
from edgeq.utils.arrays import Array, NamedArrays


def compute_mixing(settings: Settings) -> Array:
    """Return the (channels, frames) matrix from gray levels minus the background to the state."""
    return settings.mixing / GRAY_LEVELS_PER_UNIT


class _NodeList(NodeList):
    """The nodes and constants of the integer part of a graph."""

    def __init__(self, slots: NamedArrays) -> None:
        super().__init__("int8", slots)
        # All rescaling is in the convolutions' weight scales, so activations have a scale of 1.
        self.one = self.add_constant(np.array(1, np.float32))


def build_int8_graph(plan: QuantizationPlan, policy: Graph, slots: NamedArrays) -> Graph:
    """Return the int8 form of a policy graph, with the same inputs and outputs.

    Args:
        plan: The network's integer operations.
        policy: The fp32 graph, which supplies the head.
        slots: The result of `quantize`.
    """
    model, nodes = onnx.load_from_string(policy.model), _NodeList(slots)
    graph = model.graph
    x, zero_point = "windows", nodes.add_constant(np.array(0, np.uint8))
    if "input.scale" in slots:
        if plan.subtracts_level:
            negative = nodes.add("Sub", np.array(255, np.float32), find_level(graph))
            nodes.add("Cast", negative, to=TensorProto.UINT8, output="input.negative_background")
        # onnxruntime fuses these four nodes into one integer addition.
        frames = nodes.add("DequantizeLinear", x, nodes.one, zero_point)
        white = np.array(255, np.uint8)
        negated = nodes.add("DequantizeLinear", "input.negative_background", nodes.one, white)
        x, zero_point = nodes.add("Add", frames, negated), "input.zero_point"
        x = nodes.add("QuantizeLinear", x, "input.scale", zero_point)
    if plan.operations:
        x = _add_pixel_grouping(nodes, x, get_shape(graph.input[0])[1:], plan.pixel_group)
        x, zero_point = _add_operations(nodes, plan, x, zero_point)
        x = nodes.add("Transpose", x, perm=[0, 2, 3, 1])
    x = nodes.add("MatMulInteger", nodes.add("Flatten", x), "hidden.weight", zero_point)
    x = nodes.add("Mul", nodes.add("Cast", x, to=TensorProto.FLOAT), "hidden.scale")
    replace_features(graph, nodes, x)
    used = {tensor.name for tensor in graph.initializer}
    return serialize_graph(model, [name for name in slots if name in used])


def _add_pixel_grouping(nodes: _NodeList, x: str, window_shape: list[int], size: int) -> str:
    frame_count, height, width = window_shape
    x = nodes.add("Reshape", x, np.array([0, frame_count, -1, size]))
    x = nodes.add("Transpose", x, perm=[0, 2, 1, 3])
    x = nodes.add("Reshape", x, np.array([0, height, width // size, -1]))
    return nodes.add("Transpose", x, perm=[0, 3, 1, 2])  # cancelled: onnxruntime is channels last


def _add_operations(
    nodes: _NodeList, plan: QuantizationPlan, state: str, state_zero_point: str
) -> tuple[str, str]:
    """Return the names of the last output and of its zero point."""
    one, weight_zero_point = nodes.one, nodes.add_constant(np.array(0, np.int8))
    values = {STATE: (state, one, state_zero_point)}
    for operation in plan.operations:
        name, attributes = operation.name, dict[str, Any](operation.attributes)
        inputs = [values[input_name] for input_name in operation.inputs]
        zero_point = nodes.add_constant(np.array(operation.zero_point, np.uint8))
        if operation.inputs == [STATE]:
            for key, sizes in attributes.items():  # heights and widths alternate
                attributes[key] = np.array(sizes) // ([1, plan.pixel_group] * (len(sizes) // 2))
        if operation.operator == "Conv":
            weight = (f"{name}.weight", f"{name}.scale", weight_zero_point)
            operands = (*inputs[0], *weight, one, zero_point, f"{name}.bias")
            x = nodes.add("QLinearConv", *operands, **attributes)
        else:  # onnxruntime fuses this pattern into an integer operator where it has one
            floats = [nodes.add("DequantizeLinear", *each) for each in inputs]
            x = nodes.add(operation.operator, *floats, **attributes)
            x = nodes.add("QuantizeLinear", x, one, zero_point)
        values[name] = x, one, zero_point
    return x, zero_point
