"""From torch functions to ONNX graphs that an older onnxruntime can still load."""

import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from edgeq.config.settings import NETWORK_FIELDS, Settings
from edgeq.conversion.graph_cache import cache_graph
from edgeq.models.network import QNetwork, create_network
from edgeq.rl.acting import FrameWindow
from edgeq.specs import ActionSpec, ObservationSpec
from edgeq.storage.graph import Graph

OPSET = 18
IR_VERSION = 8


def make_placeholder(
    settings: Settings, observation_spec: ObservationSpec, action_spec: ActionSpec
) -> QNetwork:
    """Return a network to trace, with random weights: the exporter folds zeros and duplicates."""
    network = create_network(settings, observation_spec, action_spec).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for tensor in network.state_dict().values():
        tensor.normal_(generator=generator)
    return network


def make_example_inputs(network: QNetwork, batch_size: int) -> dict[str, Tensor]:
    """Return arguments for `network`, of the right shapes and types."""
    spec = network.observation_spec
    state = FrameWindow(batch_size, network.frame_count, spec).state
    inputs = state.get_inputs(spec, network.action_history)
    return {name: torch.from_numpy(array) for name, array in inputs.items()}


@cache_graph(*NETWORK_FIELDS)
def build_policy_graph(
    settings: Settings, observation_spec: ObservationSpec, action_spec: ActionSpec
) -> Graph:
    """Return the fp32 graph from `State.get_inputs` to `q_values`, for any batch size.

    Its weights are placeholders, which `Graph.with_values` replaces.
    """
    network = make_placeholder(settings, observation_spec, action_spec)
    inputs, outputs = make_example_inputs(network, 2), ["q_values"]
    if settings.is_recurrent:
        inputs["memory"] = torch.zeros(2, settings.memory_size)
        outputs.append("next_memory")
    dynamic_shapes = {name: {0: "batch"} for name in inputs}
    model = export_onnx(network, inputs, outputs, by_name=True, dynamic_shapes=dynamic_shapes)
    return serialize_graph(model, network.state_dict().keys())


def export_onnx(
    module: nn.Module,
    inputs: dict[str, Tensor],
    outputs: Sequence[str],
    *,
    by_name: bool = False,
    **options: Any,
) -> onnx.ModelProto:
    """Export `module` for the example `inputs`, passed `by_name` or else in order.

    `options` go to `torch.onnx.export`.
    """
    with _suppress_warnings():
        program = torch.onnx.export(
            module.eval(),
            () if by_name else tuple(inputs.values()),
            kwargs=inputs if by_name else None,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
            **options,
        )
    assert program is not None
    return program.model_proto


def serialize_graph(model: onnx.ModelProto, replaceable: Collection[str] = ()) -> Graph:
    """Pin the versions, drop the metadata, and locate the bytes of each `replaceable` weight."""
    graph = model.graph
    model.ir_version = IR_VERSION
    del model.opset_import[:], graph.value_info[:]
    model.opset_import.add(domain="", version=OPSET)
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")  # stack traces, with this machine's paths in them
    onnx.checker.check_model(model, full_check=True)

    data, slots = model.SerializeToString(), {}
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for name in replaceable:
        tensor, array = tensors[name], numpy_helper.to_array(tensors[name])
        stored = tensor.SerializeToString()  # holds the name, so it occurs once
        offset = data.index(stored) + stored.rindex(tensor.raw_data)
        slots[name] = {"offset": offset, "dtype": array.dtype.name, "shape": list(array.shape)}
    return Graph(data, slots)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The exporter warns about its own internals, which a user can do nothing about."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
