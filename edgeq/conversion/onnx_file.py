"""The file of `export --format onnx`: `Policy.act` as one graph with static shapes.

A graph keeps nothing between calls, so each part of the history is an input `X` and an output
`next_X`. docs/other-tools.md describes them to users.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from edgeq import __version__
from edgeq.conversion.camera_graph import Camera, add_preprocessing
from edgeq.conversion.graph_editing import NodeList, get_shape, rebuild_graph
from edgeq.envs.base import Task
from edgeq.envs.layout import format_key
from edgeq.replay.steps import NO_ACTION
from edgeq.storage.graph import Graph
from edgeq.utils.files import write_atomically

_PRODUCER = "edgeq"
# Each input of a policy graph, and the file's input that holds its value from the previous step.
_HISTORIES = {
    "windows": "frames",
    "sensors": "sensor_history",
    "previous_actions": "action_history",
}


def write_onnx_file(network: Graph, task: Task, camera: Camera, path: Path) -> None:
    """Write the policy graph `network` of `task` to `path`, for the images of `camera`."""
    model = onnx.load_from_string(network.model)
    _add_step(model.graph, task, camera)
    model.producer_name, model.producer_version = _PRODUCER, __version__
    model.doc_string = (
        "One call is one step. Set `first` at an episode's start, and pass each output `next_X` "
        "to the next call as `X`. `action` indexes the metadata's `actions`."
    )
    metadata = _describe_task(task) | {"pixel_format": camera.image_format.pixel_format}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    onnx.checker.check_model(model)
    with write_atomically(path) as file:
        file.write(model.SerializeToString())


def is_onnx_export(path: Path) -> bool:
    """Return whether `write_onnx_file` wrote the file at `path`."""
    header = onnx.ModelProto(producer_name=_PRODUCER).SerializeToString()
    with path.open("rb") as file:
        return bool(file.read(2 + len(header))[2:] == header)  # it follows the IR version


def _describe_task(task: Task) -> dict[str, object]:
    indices = range(len(task.actions))
    return {
        "actions": task.actions,
        "action_values": [np.asarray(task.decode_action(index)).tolist() for index in indices],
        "forbidden_actions": task.forbidden,
        "safe_action_value": np.asarray(task.get_safe_env_action()).tolist(),
        "action_repeat": task.action_repeat,
        "step_seconds": task.step_seconds,
        "sensors": [vars(each) | {"key": format_key(each.key)} for each in task.layout.sensors],
        "protocol": str(task),
    }


def _add_step(graph: onnx.GraphProto, task: Task, camera: Camera) -> None:
    """Surround the policy `graph` with the preprocessing, the history and the choice of action."""
    nodes, declare = NodeList("step"), helper.make_tensor_value_info
    images = ["image", "previous_image"][: task.pooled_pictures]
    inputs = [declare(name, TensorProto.UINT8, (1, *camera.shape)) for name in images]
    inputs += [
        declare("first", TensorProto.BOOL, [1]),
        declare("sensors", TensorProto.FLOAT, [1, task.observation_spec.sensor_count]),
        declare("previous_action", TensorProto.INT64, [1]),
    ]
    outputs = [
        declare("action", TensorProto.INT64, [1]),
        declare("q_values", TensorProto.FLOAT, [1, len(task.actions)]),
    ]
    frame = add_preprocessing(nodes, images, camera, task)
    renamed = {"q_values": "unmasked_q_values"} if task.forbidden else {}
    for value in graph.input:
        shape, name = get_shape(value), _HISTORIES.get(value.name, value.name)
        is_stateful = shape[1] > 1
        if value.name == "memory":
            renamed[name] = nodes.add("Where", "first", np.array(0, np.float32), name)
        else:
            if value.name == "windows":
                is_stateful |= bool(task.dead_band)
                newest = start = _add_dead_band(nodes, frame, shape[1], task.dead_band)
            elif value.name == "sensors":
                newest = start = nodes.add("Unsqueeze", "sensors", np.array([1]))
            else:
                newest = nodes.add("Unsqueeze", "previous_action", np.array([1]))
                start = nodes.add_constant(np.array(NO_ACTION))
            renamed[value.name] = _add_history(nodes, name, shape[1], newest, start)
        if is_stateful:
            inputs.append(declare(name, value.type.tensor_type.elem_type, shape))
            outputs.append(declare(f"next_{name}", value.type.tensor_type.elem_type, shape))

    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    nodes.nodes += graph.node
    if task.forbidden:
        nodes.add("Add", renamed["q_values"], task.action_spec.mask, output="q_values")
    nodes.add("ArgMax", "q_values", axis=1, keepdims=0, output="action")
    rebuild_graph(graph, nodes.nodes, nodes.constants, inputs, outputs)


def _add_dead_band(nodes: NodeList, frame: str, depth: int, levels: float) -> str:
    """Return `frame` as uint8, filtered as by `DeadBand` against the newest of `frames`."""
    if levels:
        held = nodes.add(
            "Cast", nodes.add_slice("frames", 1, depth - 1, depth), to=TensorProto.FLOAT
        )
        change = nodes.add("Abs", nodes.add("Sub", frame, held))
        has_changed = nodes.add("Greater", change, np.array(levels, np.float32))
        frame = nodes.add("Where", nodes.add("Or", has_changed, "first"), frame, held)
    return nodes.add("Cast", frame, to=TensorProto.UINT8)


def _add_history(nodes: NodeList, name: str, depth: int, newest: str, start: str) -> str:
    """Append `newest` to the input `name`, as `FrameWindow` does. `start` fills a new episode's."""
    if depth > 1:
        newest = nodes.add("Concat", nodes.add_slice(name, 1, 1, depth), newest, axis=1)
    return nodes.add("Where", "first", start, newest, output=f"next_{name}")
