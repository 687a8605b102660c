"""From a run to a bundle: the part of `edgeq export` that needs torch."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from edgeq.config.settings import Settings
from edgeq.conversion.int8_graph import build_int8_graph, compute_mixing
from edgeq.conversion.planning import trace_plan
from edgeq.conversion.tracing import make_placeholder
from edgeq.conversion.train_step import build_activations_graph, build_train_step_graph
from edgeq.envs.base import Step
from edgeq.inference.calibration import calibrate
from edgeq.inference.quantizer import quantize
from edgeq.models.network import create_network
from edgeq.online.learner import get_step_graph_name
from edgeq.replay import ReplayBuffer
from edgeq.replay.factory import create_replay
from edgeq.replay.steps import FIRST, TERMINAL
from edgeq.specs import ActionSpec, ObservationSpec
from edgeq.storage.bundle import Bundle
from edgeq.storage.checkpoints import Checkpoint
from edgeq.storage.demo_file import DemoFile
from edgeq.storage.graph import Graph
from edgeq.storage.recording import BUNDLED_STEPS, record_steps
from edgeq.storage.run_directory import RunDirectory
from edgeq.utils.arrays import Array, NamedArrays
from edgeq.utils.deserialize import translate_corruption_errors
from edgeq.utils.errors import EdgeqError, require

MAX_RECORDING_BYTES = 400_000  # noisy frames reach this limit before `BUNDLED_STEPS`
_TILING_SAMPLES = 32


def bundle_run(directory: RunDirectory, int8: bool) -> tuple[Bundle, ReplayBuffer]:
    """Return the newest checkpoint as an unmeasured bundle, quantized if `int8`, and its replay.

    Raises:
        EdgeqError: The run has no checkpoint or no transitions, or is damaged.
    """
    model, checkpoints = directory.read(), directory.open_checkpoints()
    settings, specs = model.settings, (model.task.observation_spec, model.task.action_spec)
    checkpoint, replay = (
        checkpoints.read_newest(),
        create_replay(settings, model.task.observation_spec),
    )
    if checkpoint is None:
        raise EdgeqError(
            f"{directory.path} has no checkpoint; restore its checkpoints/ from a copy"
        )
    checkpoints.restore(checkpoint, replay)
    require(len(replay), f"{directory.path} has saved no play yet; train it further, then export")

    with translate_corruption_errors(directory.path):
        weights = checkpoint.load_arrays("best") or checkpoint.load_arrays("weights")
        graphs = {"policy": model.graphs["policy"].with_values(weights)}
        trained = _describe_training(checkpoint, directory)
    if settings.learns_on_device:
        network = create_network(settings, *specs)
        network.load_weights(weights)
        tiled = network.prefers_tiles(
            replay.sample(_TILING_SAMPLES, np.random.default_rng(0)).windows
        )
        for dense_only in (False, True):
            name = get_step_graph_name(dense_only=dense_only)
            graphs[name] = build_train_step_graph(
                settings, *specs, dense_only=dense_only, tiled=tiled
            )
    arrays: NamedArrays = {}
    if int8:
        int8_graphs, arrays = quantize_policy(
            settings, *specs, graphs["policy"], replay, checkpoint.load_arrays("calibration")
        )
        graphs |= int8_graphs
    play = record_steps(_read_recent_steps(replay), MAX_RECORDING_BYTES)
    counters = checkpoint.read_counters()
    model = replace(
        model, graphs=graphs, reward_scale=counters.reward_scale, action_gap=counters.action_gap
    )
    return Bundle(**vars(model), arrays=arrays, play=play, measured=trained), replay


def quantize_policy(
    settings: Settings,
    observation_spec: ObservationSpec,
    action_spec: ActionSpec,
    policy: Graph,
    replay: ReplayBuffer,
    calibration: NamedArrays | None = None,
) -> tuple[dict[str, Graph], NamedArrays]:
    """Return the graphs and the arrays that an int8 bundle adds to an fp32 one.

    Args:
        settings: The network, its state presentation and its augmentation.
        observation_spec: The frames that the network receives.
        action_spec: The actions that it has a Q-value for.
        policy: The fp32 graph, with the weights to quantize.
        replay: The windows to calibrate on.
        calibration: The one that training rounded the weights for, if any.
    """
    specs = observation_spec, action_spec
    (plan, _), weights = trace_plan(make_placeholder(settings, *specs)), policy.values()
    graphs = {"activations": build_activations_graph(settings, *specs)} if plan.operations else {}
    calibration = calibration or calibrate(
        replay, graphs.get("activations"), weights, observation_spec, augment=settings.augment
    )
    mixing = compute_mixing(settings)
    slots = quantize(weights, calibration, mixing, plan)
    graphs["policy_int8"] = build_int8_graph(plan, policy, slots)
    arrays = {f"calibration/{name}": array for name, array in calibration.items()}
    return graphs, {"mixing": mixing, "plan": plan.to_array()} | arrays


def _describe_training(checkpoint: Checkpoint, directory: RunDirectory) -> dict[str, Any]:
    counters = checkpoint.read_counters()
    trained: dict[str, Any] = {"steps": counters.steps, "updates": counters.updates}
    trained["training_seconds"] = round(checkpoint.notes["seconds"], 1)
    if "rounds" in checkpoint.notes:
        trained["rounds"] = len(checkpoint.notes["rounds"])
    if directory.demos.exists():
        trained["demos"] = asdict(DemoFile(directory.demos).material)
    return trained


def _read_recent_steps(replay: ReplayBuffer) -> Iterator[tuple[Array, Step]]:
    pairs = itertools.pairwise(replay.iterate_newest(BUNDLED_STEPS + 1))
    for index, ((frame, step), (_, next_step)) in enumerate(pairs):
        first, terminal = index == 0 or step["flags"] & FIRST, step["flags"] & TERMINAL
        fields = (frame, step["reward"], first, terminal, next_step["flags"] & FIRST)
        yield step["action"][None], Step(*(np.array([field]) for field in fields))
