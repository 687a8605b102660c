"""Building ONNX nodes, and joining them to those of a traced policy."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgeq.utils.arrays import Array, NamedArrays


class NodeList:
    """New nodes and their constants.

    Args:
        prefix: Begins each generated name.
        constants: Initial constants, by name.
    """

    def __init__(self, prefix: str, constants: NamedArrays | None = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._prefix, self.constants = prefix, dict(constants or {})

    def add_constant(self, array: Array) -> str:
        """Add `array`, and return its name."""
        self.constants[name := f"{self._prefix}.constant.{len(self.constants)}"] = array
        return name

    def add(self, operator: str, *inputs: str | Array, output: str = "", **attributes: Any) -> str:
        """Add a node whose `inputs` are names or constants, and return the name of its `output`."""
        names = [each if isinstance(each, str) else self.add_constant(each) for each in inputs]
        output = output or f"{self._prefix}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_slice(self, x: str, axis: int, start: int, stop: int) -> str:
        """Add a node that keeps the indices from `start` up to `stop` along `axis` of `x`."""
        return self.add("Slice", x, *np.array([[start], [stop], [axis]]))


def find_level(graph: onnx.GraphProto) -> str:
    """Return the name of the mean level in a policy `graph` that subtracts it."""
    # `QNetwork.compute_background` ends in the first `Round`, which the convolutions depend on.
    return next(str(node.output[0]) for node in graph.node if node.op_type == "Round")


def replace_features(graph: onnx.GraphProto, nodes: NodeList, product: str) -> None:
    """Replace the layers of a policy `graph` up to its hidden one with `nodes`, in place.

    `product` names the hidden layer's output before `hidden.bias`. The head stays as it is.
    """
    index, hidden = next(each for each in enumerate(graph.node) if "hidden.weight" in each[1].input)
    nodes.add("Add", product, "hidden.bias", output=hidden.output[0])
    all_nodes = [*graph.node[:index], *nodes.nodes, *graph.node[index + 1 :]]
    rebuild_graph(graph, all_nodes, nodes.constants, graph.input, graph.output)


def rebuild_graph(
    graph: onnx.GraphProto,
    nodes: Sequence[onnx.NodeProto],
    constants: NamedArrays,
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> None:
    """Give `graph` those of the sorted `nodes`, `constants` and `inputs` that `outputs` need.

    Its own constants stay, unless they are unused or `constants` has their names.
    """
    needed, kept = {output.name for output in outputs}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {name: numpy_helper.from_array(each, name) for name, each in constants.items()}
    initializers = [tensor for name, tensor in tensors.items() if name in needed]
    inputs = [each for each in inputs if each.name in needed]
    graph.CopyFrom(helper.make_graph(kept[::-1], "int8", inputs, outputs, initializers))


def get_shape(value: onnx.ValueInfoProto) -> list[int]:
    """Return the shape of a graph's input or output `value`, with 1 for a dynamic dimension."""
    return [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]
