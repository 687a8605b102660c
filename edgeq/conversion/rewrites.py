"""Rewrites of a traced graph that preserve its values, and save memory and time on the device."""

from collections.abc import Collection

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper


def defer_matmuls(traced: torch.fx.GraphModule) -> None:
    """Move each product to its first use, to shorten the life of the dense layer's gradient."""
    traced.graph.eliminate_dead_code()
    for node in reversed(list(traced.graph.nodes)):
        if node.target in (torch.ops.aten.mm.default, torch.ops.aten.t.default):
            min(node.users).prepend(node)
    traced.recompile()


def fold_transposes(graph: onnx.GraphProto) -> None:
    """Replace transposed copies with `Gemm` attributes. The `Transpose` nodes remain, unused."""
    transposed = {
        node.output[0]: node.input[0]
        for node in graph.node
        if node.op_type == "Transpose" and list(node.attribute[0].ints) == [1, 0]
    }
    for node in graph.node:
        if node.op_type in ("MatMul", "Gemm"):
            flags = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            for index, flag in enumerate(("transA", "transB")):
                while node.input[index] in transposed:
                    node.input[index] = transposed[node.input[index]]
                    flags[flag] = 1 - flags.get(flag, 0)
            if flags:
                node.CopyFrom(helper.make_node("Gemm", node.input, node.output, node.name, **flags))


def make_dims_dynamic(graph: onnx.GraphProto, inputs: Collection[str]) -> None:
    """Let `inputs` have any first dimension. Tracing fixed it only in the `Reshape` nodes."""
    for each in graph.input:
        if each.name in inputs:
            each.type.tensor_type.shape.dim[0].dim_param = each.name
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Reshape":
            shape = numpy_helper.to_array(constants[node.input[1]])
            if len(shape) and -1 not in shape:
                node.input[1] = f"{node.name}.shape"
                dynamic = numpy_helper.from_array(np.array([-1, *shape[1:]]), node.input[1])
                graph.initializer.append(dynamic)
