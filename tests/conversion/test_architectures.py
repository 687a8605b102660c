"""The device's graphs against torch, for each kind of layer and for another frame size."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from edgeq import EdgeqError, ReplayBuffer
from edgeq.config.networks import NETWORKS, Architecture, Conv, MaxPool, Relu, Residual
from edgeq.config.presets import PRESETS
from edgeq.config.settings import Settings
from edgeq.conversion.bundling import quantize_policy
from edgeq.conversion.planning import trace_plan
from edgeq.conversion.tracing import build_policy_graph
from edgeq.conversion.train_step import build_train_step_graph
from edgeq.inference.session import QFunction
from edgeq.models.network import create_network
from edgeq.online.learner import DEVICE_BATCH, OnnxLearner
from edgeq.rl.acting import State
from edgeq.specs import DQN_FRAMES, ActionSpec, ObservationSpec
from edgeq.training.learner import PreparedBatch, TorchLearner
from edgeq.utils.arrays import select_by_prefix

ACTIONS = ActionSpec(tuple("ABCDE"))
WIDE_FRAMES = ObservationSpec((36, 52))
COLOR_FRAMES = ObservationSpec((36, 52), color=True, sensor_count=15)
ROBOT = {"augment": True, "action_history": True}
BLOCK = (Conv(6, 3, padding=1), Conv(6, 3, padding=1, relu=False))
LAYERS = {
    # Its strides leave trailing rows and columns unused, and its pooling windows overlap.
    "residual": (Conv(6, 5, 2, 2), MaxPool(3, 2, 1), Residual(BLOCK), Relu(), Conv(8, 4, 2, 1)),
    # Pre-activation blocks, so the pooling, the sums and the hidden layer take signed inputs.
    "impala": (Conv(6, 8, 4, 4, relu=False), MaxPool(2, 2), *[Residual((Relu(), *BLOCK))] * 2),
}


@pytest.fixture(autouse=True)
def add_networks(monkeypatch):
    for name, layers in LAYERS.items():
        monkeypatch.setitem(NETWORKS, name, Architecture(layers, 32))


def fill_replay(settings, observation_spec, background, changed_fraction):
    """Return a replay of frames in which 4x4 blocks differ from `background` at random."""
    rng, shape = np.random.default_rng(0), observation_spec.frame_shape
    replay = ReplayBuffer(100, window=settings.window, frame_shape=shape)
    for _ in range(100):
        blocks = rng.random((2, -(-shape[0] // 4), shape[1] // 4)).repeat(4, 1).repeat(4, 2)
        chances, levels = blocks[:, : shape[0]]
        frame = np.where(chances < changed_fraction, 256 * levels, background).astype(np.uint8)
        sensors = observation_spec.get_sensors(frame)
        sensors[:] = rng.normal(1000, 2, sensors.shape)
        replay.add(frame, rng.integers(ACTIONS.count), rng.normal(), first=replay.rows == 50)
    return replay


def make_network(settings, observation_spec, background):
    """Return a network whose sensors and action history affect its values."""
    replay = fill_replay(settings, observation_spec, background, changed_fraction=0)
    frames = np.stack([frame for frame, _ in replay.iterate_newest(100)])
    network = create_network(settings, observation_spec, ACTIONS, frames)
    if network.context is not None:
        network.context.weight.data.normal_(std=0.01, generator=torch.Generator().manual_seed(0))
    return network


@pytest.mark.parametrize(
    ("changes", "spec", "is_tiled"),
    [
        ({"network": "residual", "value_bins": 51}, WIDE_FRAMES, False),
        ({"network": "impala"} | ROBOT, COLOR_FRAMES, False),
        ({"action_history": True}, replace(WIDE_FRAMES, sensor_count=2), True),
    ],
    ids=["residual", "impala-color", "tiled-sensors"],
)
def test_the_device_step_matches_torch_on_frames_that_are_not_square(changes, spec, is_tiled):
    settings, rng = Settings(**changes, double=True), np.random.default_rng(0)
    background = rng.integers(256, size=spec.frame_shape)
    network = make_network(settings, spec, background)
    assert bool(network.tiling) == is_tiled
    network.tiling = []  # the reference is torch's own convolution
    desktop = TorchLearner(network, settings, torch.device("cpu"))
    initial = select_by_prefix("weights", desktop.get_state())
    device = OnnxLearner(build_train_step_graph(settings, spec, ACTIONS), initial, spec, settings)
    for changed_fraction in (0.02, 1, 0.2):
        batch = fill_replay(settings, spec, background, changed_fraction).sample(DEVICE_BATCH, rng)
        errors = [desktop.update(PreparedBatch(batch), 1e-4), device.update(batch, 1e-4)]
        np.testing.assert_allclose(*errors, atol=1e-4)
    expected = desktop.get_state()
    # Adam's step hides the scale of a gradient, which its first moment shows.
    for name, moment in select_by_prefix("exp_avg", device.get_state()).items():
        error = np.linalg.norm(moment - expected[f"exp_avg/{name}"])
        assert error < 0.01 * np.linalg.norm(moment), name
        change = np.linalg.norm(expected[f"weights/{name}"] - initial[name])
        assert np.linalg.norm(device.weights[name] - expected[f"weights/{name}"]) < 0.01 * change


INT8_CASES = {
    "diff": ({"state": "diff", "layer_norm": False, "dueling": False}, DQN_FRAMES),
    "hybrid": ({"state": "hybrid", "network": "nature"}, DQN_FRAMES),
    "depth-1": ({"depth": 1}, DQN_FRAMES),
    "depth-3": ({"depth": 3}, WIDE_FRAMES),
    "residual": ({"network": "residual", "value_bins": 51}, WIDE_FRAMES),
    "impala": ({"network": "impala", "state": "diff"}, WIDE_FRAMES),
    "color": (ROBOT, COLOR_FRAMES),
    "color-background": ({"state": "hybrid"}, COLOR_FRAMES),
    "flat": ({"network": "flat-256", "depth": 1}, WIDE_FRAMES),
}


@pytest.mark.parametrize(("changes", "observation_spec"), INT8_CASES.values(), ids=INT8_CASES)
def test_int8_matches_fp32_over_the_full_range_of_gray_levels(changes, observation_spec):
    settings, rng = Settings(**changes), np.random.default_rng(0)
    background = rng.integers(256, size=observation_spec.frame_shape)
    replay = fill_replay(settings, observation_spec, background, changed_fraction=1)
    network = make_network(settings, observation_spec, background)
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    policy = build_policy_graph(settings, observation_spec, ACTIONS).with_values(weights)
    graphs, _ = quantize_policy(settings, observation_spec, ACTIONS, policy, replay)
    state = State.of(replay.sample(64, rng))
    inputs = state.get_inputs(observation_spec, settings.action_history)
    expected = network(**{name: torch.from_numpy(a) for name, a in inputs.items()}).detach().numpy()
    np.testing.assert_allclose(QFunction(policy)(state), expected, atol=1e-5)
    errors = QFunction(graphs["policy_int8"])(state) - expected
    assert np.sqrt(np.square(errors).mean()) < 0.1 * expected.std(axis=0).mean()


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ((MaxPool(2, 2),), "first layer must be a Conv"),
        ((Conv(4, 40),), "larger than its input"),
        ((Conv(4, 3), Residual((Conv(4, 3),))), "residual block maps"),
    ],
)
def test_an_invalid_architecture_is_refused(layers, message):
    def build_network():
        NETWORKS["residual"] = replace(NETWORKS["residual"], layers=layers)
        return create_network(Settings(network="residual"), WIDE_FRAMES, ACTIONS)

    with pytest.raises(EdgeqError, match=message):
        build_network()


@pytest.mark.parametrize(
    "layer",
    [torch.nn.Tanh(), torch.nn.Conv2d(16, 4, 3, dilation=2), torch.nn.MaxPool2d(3, ceil_mode=True)],
    ids=["tanh", "dilation", "ceil-mode"],
)
def test_a_module_with_no_int8_form_is_refused(layer):
    network = create_network(PRESETS["paper"], WIDE_FRAMES, ACTIONS)
    network.convs[1] = layer
    with pytest.raises(EdgeqError, match="no int8 form"):
        trace_plan(network)


@pytest.mark.parametrize(("name", "spec"), [("residual", DQN_FRAMES), ("paper", COLOR_FRAMES)])
def test_multiply_adds_match_torchs_count(name, spec):
    network = create_network(settings := Settings(network=name), spec, ACTIONS)
    with FlopCounterMode(display=False) as counter:
        network.hidden(network.convs(torch.zeros(1, 4, *spec.image_shape)).flatten(1))
    assert 2 * settings.count_multiply_adds(spec) == counter.get_total_flops()
