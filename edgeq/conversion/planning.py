"""Derives the quantization plan from a network's torch module."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from edgeq.conversion.tracing import make_example_inputs
from edgeq.inference.quantization_plan import STATE, Operation, Operator, QuantizationPlan
from edgeq.models.network import QNetwork
from edgeq.utils.errors import require

_MAX_PIXEL_GROUP = 4
_OPERATORS: dict[Any, Operator] = {
    torch.ops.aten.convolution.default: "Conv",
    torch.ops.aten.max_pool2d_with_indices.default: "MaxPool",
    torch.ops.aten.add.Tensor: "Add",
    torch.ops.aten.relu.default: "Relu",
}


def trace_plan(network: QNetwork) -> tuple[QuantizationPlan, GraphModule]:
    """Trace `network.convs`.

    Returns:
        The plan, and a module that maps the state and the parameters of `convs`, in order, to a
        dict of the activations to calibrate on.

    Raises:
        EdgeqError: The module uses an operator that has no int8 form.
    """
    parameters = dict(network.convs.named_parameters())

    def extract_features(state: Tensor, *weights: Tensor) -> Any:
        named_weights = dict(zip(parameters, weights, strict=True))
        return torch.func.functional_call(network.convs, named_weights, state)

    state = network.compute_state(make_example_inputs(network, 1)["windows"], network.background)
    traced = make_fx(extract_features)(state, *parameters.values())
    traced.graph.eliminate_dead_code()
    placeholders = traced.graph.find_nodes(op="placeholder")
    input_names = [STATE, *(f"convs.{name}".removesuffix(".weight") for name in parameters)]
    operations, outputs = _read_operations(
        traced, dict(zip(placeholders, input_names, strict=True))
    )

    (output,) = traced.graph.find_nodes(op="output")
    with traced.graph.inserting_before(output):
        for operation in operations:
            if operation.is_signed:
                magnitude = traced.graph.call_function(torch.abs, (outputs[operation.name],))
                outputs[operation.magnitude_name] = magnitude
    output.args = (outputs,)
    traced.recompile()

    pixel_group = 1
    if operations:
        sizes = [values[-1] for values in operations[0].attributes.values()]
        pixel_group = math.gcd(_MAX_PIXEL_GROUP, state.shape[-1], *sizes)
    is_hidden_transposed = not isinstance(network.hidden, nn.Linear)
    plan = QuantizationPlan(operations, pixel_group, is_hidden_transposed, network.subtracts_level)
    return plan, traced


def _read_operations(
    traced: GraphModule, names: dict[Node, str]
) -> tuple[list[Operation], dict[str, Node]]:
    """Return the operations, and the node of each one's output. `names` has the placeholders'."""
    operations: dict[str, Operation] = {}
    for node in traced.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        source = node.args[0]
        if node.target is operator.getitem:  # max pooling's values, without its indices
            names[node] = names[source]
        elif _OPERATORS.get(node.target) == "Relu" and len(source.users) == 1:
            names[node] = names[source]
            operations[names[node]].is_signed = False  # fused
        else:
            operation = _read_operation(node, names, operations)
            names[node], operations[operation.name] = operation.name, operation
    # A fused node comes after its source, and so replaces it here.
    outputs = {name: node for node, name in names.items() if node.op != "placeholder"}
    return list(operations.values()), outputs


def _read_operation(node: Node, names: dict[Node, str], earlier: dict[str, Operation]) -> Operation:
    require(node.target in _OPERATORS, f"the network uses {node.target}, which has no int8 form")
    kind = _OPERATORS[node.target]
    arguments: Any = node.args
    if kind == "Conv":
        source, weight, _, strides, padding, dilation, is_transposed, _, groups = arguments
        require(
            (max(dilation), is_transposed, groups) == (1, False, 1),
            f"{names[weight]} is dilated, transposed or grouped, which has no int8 form",
        )
        kernel_shape = list(weight.meta["val"].shape[2:])
        attributes = {"kernel_shape": kernel_shape, "strides": strides, "pads": padding * 2}
        return Operation(names[weight], kind, [names[source]], names[weight], True, attributes)

    inputs = [earlier[names[source]] for source in arguments[: 2 if kind == "Add" else 1]]
    group, merged_groups = inputs[0].scale_group, {each.scale_group for each in inputs}
    for operation in earlier.values():
        if operation.scale_group in merged_groups:
            operation.scale_group = group
    attributes = {}
    if kind == "MaxPool":
        # A trace omits trailing arguments that have their defaults.
        require(len(arguments) <= 4, "max pooling with dilation or ceil_mode has no int8 form")
        kernel_shape, strides, padding = [*arguments, [0, 0]][1:4]
        attributes = {"kernel_shape": kernel_shape, "strides": strides, "pads": padding * 2}
    is_signed = kind != "Relu" and any(each.is_signed for each in inputs)
    name = f"{kind.lower()}.{len(earlier)}"
    return Operation(name, kind, [each.name for each in inputs], group, is_signed, attributes)
