"""The device's graphs for learning, derived from the torch network and loss.

The training step is `torch.func.grad` of `td_loss` followed by Adam, traced into plain ONNX
operators, with every weight as an input.
"""

import copy
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from edgeq.config.settings import NETWORK_FIELDS, Settings
from edgeq.conversion.decompositions import get_decompositions
from edgeq.conversion.graph_cache import cache_graph
from edgeq.conversion.graph_editing import rebuild_graph
from edgeq.conversion.planning import trace_plan
from edgeq.conversion.rewrites import defer_matmuls, fold_transposes, make_dims_dynamic
from edgeq.conversion.tracing import (
    export_onnx,
    make_example_inputs,
    make_placeholder,
    serialize_graph,
)
from edgeq.inference.calibration import CALIBRATION_BATCH
from edgeq.models.loss import td_loss
from edgeq.online.learner import ACTION_MASK_INPUT, ADAM_BETAS, DEVICE_BATCH, SETTING_INPUTS
from edgeq.rl.tiles import find_tiles
from edgeq.rl.trainer import LOSS_INPUTS, MOMENTS, WINDOW_INPUTS
from edgeq.specs import ActionSpec, ObservationSpec
from edgeq.storage.graph import Graph
from edgeq.utils.arrays import select_by_prefix

Tensors = dict[str, Tensor]

_BACKWARD_END, _HEAD_BACKWARD_END = "backward_end", "head_backward_end"


def build_train_step_graph(
    settings: Settings,
    observation_spec: ObservationSpec,
    action_spec: ActionSpec,
    *,
    dense_only: bool = False,
    tiled: bool = True,
) -> Graph:
    """Return the graph of one update on `DEVICE_BATCH` transitions, for `OnnxLearner`.

    Args:
        settings: The network, and the form of the loss.
        observation_spec: The frames that the network receives.
        action_spec: The actions that it has a Q-value for.
        dense_only: Whether to freeze the convolutions, and train the fully connected layers.
        tiled: Whether it takes tiles instead of whole windows, if the network qualifies.
    """
    traced = _trace_train_step(settings, observation_spec, action_spec, tiled)
    model = onnx.load_from_string(traced.model)
    graph, removed = model.graph, [_BACKWARD_END, _HEAD_BACKWARD_END]
    if dense_only:  # pruning takes a fraction of the time of another trace
        for node in graph.node:
            node.input[:] = [_HEAD_BACKWARD_END if n == _BACKWARD_END else n for n in node.input]
        removed += [
            "new/weights/convs.",
            *(f"{p}{k}/convs." for p in ("", "new/") for k in MOMENTS),
        ]
    inputs, outputs = (
        [copy.copy(each) for each in values if not each.name.startswith(tuple(removed))]
        for values in (graph.input, graph.output)
    )
    rebuild_graph(graph, graph.node, {}, inputs, outputs)
    del graph.input[:]
    graph.input.extend(inputs)  # the unused ones too, since `OnnxLearner` counts the lookups
    return serialize_graph(model)


# `SETTING_INPUTS` get their nonzero defaults, so the graph has the terms that they weight.
@cache_graph(*NETWORK_FIELDS, "double", "temperature", "huber")
def _trace_train_step(
    settings: Settings, observation_spec: ObservationSpec, action_spec: ActionSpec, tiled: bool
) -> Graph:
    """Return the update of all layers, with the ends of the backward pass as further outputs."""
    network = make_placeholder(settings, observation_spec, action_spec).train()
    trained = [name for name, _ in network.named_parameters()]
    example = make_example_inputs(network, DEVICE_BATCH)

    def select_state(windows_name: str, inputs: Tensors) -> dict[str, Any]:
        prefix, tiles = windows_name.removesuffix("windows"), select_by_prefix(windows_name, inputs)
        state = {name: inputs.get(prefix + name, [*tiles.values()]) for name in example}
        return state | {"as_logits": True}

    def step(inputs: Tensors) -> Tensors:
        weights, target = select_by_prefix("weights", inputs), select_by_prefix("target", inputs)

        def compute_loss(trainable: Tensors) -> tuple[Tensor, Tensor]:
            loss, errors = td_loss(
                settings,
                partial(torch.func.functional_call, network, weights | trainable, ()),
                partial(torch.func.functional_call, network, target, ()),
                [
                    select_state(name, inputs) if name in WINDOW_INPUTS else inputs[name]
                    for name in LOSS_INPUTS
                ],
                inputs[ACTION_MASK_INPUT],
                {name: inputs[name] for name in SETTING_INPUTS},
            )
            return (1 - ADAM_BETAS[0]) * loss, errors

        differentiate = torch.func.grad(compute_loss, has_aux=True)
        gradients, errors = differentiate({name: weights[name] for name in trained})
        return _apply_adam(inputs, gradients) | {"errors": errors}

    state, vector = network.state_dict(), torch.zeros(DEVICE_BATCH)
    inputs = {name: vector for name in LOSS_INPUTS if name not in WINDOW_INPUTS}
    inputs |= {"actions": vector.long(), ACTION_MASK_INPUT: torch.zeros(action_spec.count)}
    inputs |= dict.fromkeys(("step", "learning_rate", *SETTING_INPUTS), torch.ones(()))
    for kind in ("weights", "target", *MOMENTS):
        inputs |= {f"{kind}/{n}": state[n] for n in (trained if kind in MOMENTS else state)}
    windows = example["windows"]
    for name in [*example][1:]:
        inputs |= dict.fromkeys((name, f"next_{name}"), example[name])
    if not (tiled and network.tiling):
        return _trace_graph(step, inputs | dict.fromkeys(WINDOW_INPUTS, windows))
    windows[:, -1, ::20, ::20] = 1
    arrays = find_tiles(windows.numpy(), np.zeros(observation_spec.size), network.tiling)
    tiles = {
        f"{name}/{index}": torch.from_numpy(array)
        for index, array in enumerate(arrays)
        for name in WINDOW_INPUTS
    }
    return _trace_graph(step, inputs | tiles, dynamic_inputs=tiles)


@cache_graph(*NETWORK_FIELDS)
def build_activations_graph(
    settings: Settings, observation_spec: ObservationSpec, action_spec: ActionSpec
) -> Graph:
    """Return the graph from `windows` and weights to the activations that `calibrate` measures."""
    network = make_placeholder(settings, observation_spec, action_spec)
    _, extract_activations = trace_plan(network)
    weights = dict(network.convs.named_parameters(prefix="weights/convs"))

    def compute_activations(inputs: Tensors) -> Tensors:
        background = inputs.get("weights/background", network.compute_background(inputs["windows"]))
        state = network.compute_state(inputs["windows"], background)
        return dict(extract_activations(state, *(inputs[name] for name in weights)))

    inputs = {"windows": make_example_inputs(network, CALIBRATION_BATCH)["windows"]}
    if network.uses_background:
        inputs["weights/background"] = network.background
    return _trace_graph(compute_activations, inputs | weights)


def _apply_adam(inputs: Tensors, gradients: Tensors) -> Tensors:
    """Apply Adam functionally: `torch.optim.Adam` updates in place, which a graph cannot.

    The gradients come scaled by 1 - beta1. This order keeps only two copies of a layer alive.
    """
    # All of Adam waits on the first layer's gradient, where the backward pass ends. Then the
    # device can overwrite the weights in place, and reuse the memory of the activations.
    outputs = {
        _HEAD_BACKWARD_END: gradients["hidden.bias"].sum(),
        _BACKWARD_END: next(iter(gradients.values())).sum(),
    }
    beta1, beta2 = (beta + 0 * outputs[_BACKWARD_END] for beta in ADAM_BETAS)
    square_weight = (1 - ADAM_BETAS[1]) / ADAM_BETAS[1] / (1 - ADAM_BETAS[0]) ** 2
    correction = (1 - beta2 ** inputs["step"]).sqrt()
    step_size = inputs["learning_rate"] * correction / (1 - beta1 ** inputs["step"])
    epsilon = inputs["adam_epsilon"] * correction
    for name, gradient in gradients.items():
        mean = beta1 * inputs[f"exp_avg/{name}"] + gradient
        square = beta2 * (gradient * gradient * square_weight + inputs[f"exp_avg_sq/{name}"])
        change = mean / (square.sqrt() + epsilon) * step_size
        outputs[f"new/weights/{name}"] = inputs[f"weights/{name}"] - change
        outputs |= {f"new/exp_avg/{name}": mean, f"new/exp_avg_sq/{name}": square}
    return outputs


def _trace_graph(
    function: Callable[[Tensors], Tensors], inputs: Tensors, dynamic_inputs: Collection[str] = ()
) -> Graph:
    from onnxscript.optimizer import remove_unused_nodes  # slow, and needless if all is cached

    inputs = {name: tensor.clone() for name, tensor in inputs.items()}  # aliases trace as one
    output_names: list[str] = []

    def call_positionally(*tensors: Tensor) -> list[Tensor]:
        outputs = function(dict(zip(inputs, tensors, strict=True)))
        output_names[:] = outputs
        return list(outputs.values())

    traced = make_fx(call_positionally, decomposition_table=get_decompositions())(*inputs.values())
    defer_matmuls(traced)
    model = export_onnx(traced, inputs, output_names)
    fold_transposes(model.graph)
    if dynamic_inputs:
        make_dims_dynamic(model.graph, dynamic_inputs)
    remove_unused_nodes(model)
    return serialize_graph(model)
