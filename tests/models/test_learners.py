from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from helpers import random_batch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from edgeq.config.presets import PRESETS
from edgeq.config.settings import Settings
from edgeq.conversion.train_step import build_train_step_graph
from edgeq.models import tuning
from edgeq.models.loss import td_loss
from edgeq.models.network import create_network, present_frames
from edgeq.online.learner import OnnxLearner
from edgeq.rl.acting import State
from edgeq.rl.tiles import find_tiles
from edgeq.specs import DQN_FRAMES, FULL_FRAMES, ActionSpec, ObservationSpec
from edgeq.training.learner import PreparedBatch, TorchLearner
from edgeq.utils.arrays import select_by_prefix

ACTIONS = ActionSpec(tuple("ABCDEF"))
CPU = torch.device("cpu")
VARIANTS = {
    "fast": Settings(),
    "paper-diff": PRESETS["paper"].changed({"state": "diff"}),
    "nature-hybrid-double": Settings(network="nature", state="hybrid", double=True),
}


def make_network(settings):
    return create_network(settings, DQN_FRAMES, ACTIONS, np.full((1, 84, 84), 90, np.uint8))


def test_a_difference_is_signed_and_a_hybrid_adds_the_frame():
    frames, background = torch.tensor([[10.0, 9.0]]), torch.tensor([[4.0]])
    assert present_frames("stack", frames, background).tolist() == [[6, 5]]
    assert present_frames("diff", frames, background).tolist() == [[-1]]
    assert present_frames("hybrid", frames, background).tolist() == [[-1, 5]]


@pytest.mark.parametrize(("state", "count"), [("stack", 677_686), ("diff", 674_614)])
def test_the_paper_preset_has_the_papers_network(state, count):
    network = make_network(PRESETS["paper"].changed({"state": state}))
    assert sum(parameter.numel() for parameter in network.parameters()) == count


def test_dueling_is_value_plus_centred_advantages():
    head, preactivations = make_network(Settings()).head, torch.linspace(-1, 1, 512).view(2, 256)
    value, advantages = head.out(head.norm(preactivations).relu()).split([1, 6], dim=1)
    torch.testing.assert_close(
        head(preactivations), value + advantages - advantages.mean(1, keepdim=True)
    )


@pytest.mark.parametrize(
    ("changes", "target"),
    [({}, 1 + 0.5 * 8), ({"double": True}, 1 + 0.5 * 2), ({"action_gap": 0.5}, 1 + 0.5 * 8 - 1)],
)
def test_targets_match_a_manual_calculation(changes, target):
    windows, next_windows = torch.tensor([[1.0, 3.0]]), torch.tensor([[5.0, 4.0]])
    batch = (
        windows,
        *map(torch.tensor, ([0], [1.0], [0.5])),
        next_windows,
        torch.tensor([2.0]),
        None,
    )
    settings = PRESETS["paper"].changed(changes)
    loss, errors = td_loss(settings, lambda x: x, lambda _: torch.tensor([[2.0, 8.0]]), batch)
    assert errors.item() == target - 1
    assert loss.item() == 2 * (target - 1 - 0.5)


@pytest.mark.parametrize("settings", [*VARIANTS.values(), Settings(depth=1), Settings(depth=10)])
@pytest.mark.parametrize("changed_fraction", [0, 0.002, 1])
def test_the_tiled_network_has_the_dense_ones_values_and_gradients(settings, changed_fraction):
    network = make_network(settings)
    batch = random_batch(
        np.random.default_rng(0), settings.window, 6, size=4, busy=changed_fraction
    )
    background = None if settings.state == "diff" else network.background.numpy()
    tiles, results = find_tiles(batch.windows, background, network.tiling), []
    for states in (torch.from_numpy(batch.windows), [*map(torch.from_numpy, tiles)]):
        values = network.eval()(states)
        results.append([values, *torch.autograd.grad(values.square().sum(), network.parameters())])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("state", ["stack", "diff", "hybrid"])
@pytest.mark.parametrize("color", [False, True])
@pytest.mark.parametrize("augment", [False, True])
def test_the_folded_first_layer_has_the_plain_ones_values_and_gradients(state, color, augment):
    settings, spec = Settings(state=state, augment=augment), ObservationSpec((28, 36), color)
    shape = (5, settings.window, *spec.frame_shape)
    windows = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    network, results = create_network(settings, spec, ACTIONS, windows[0]), []
    for is_training in (True, False):
        values = network.train(is_training)(torch.from_numpy(windows))
        results.append([values, *torch.autograd.grad(values.square().sum(), network.parameters())])
    assert not torch.equal(results[0][0], results[1][0]), "the two forms round differently"
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-3)


def get_torch_settings():
    cudnn = torch.backends.cudnn
    return torch.get_num_threads(), tuning._MATMUL.fp32_precision, cudnn.deterministic


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_tuning_changes_no_value_or_gradient_and_is_undone(settings, monkeypatch):
    network = make_network(settings)
    batch = random_batch(np.random.default_rng(0), settings.window, 6, size=32, busy=0.002)
    tiles = find_tiles(batch.windows, network.background.numpy(), network.tiling)

    def compute_values_and_gradients():
        values = network([*map(torch.from_numpy, tiles)])
        return [values, *torch.autograd.grad(values.square().sum(), network.parameters())]

    expected, rows = compute_values_and_gradients(), torch.ones(1000, 1)
    with tuning.configure_torch(threads=1):
        torch.testing.assert_close(compute_values_and_gradients(), expected, atol=2e-5, rtol=1e-3)

    # Force the oneDNN path on any CPU. The real flag is mocked, since with AMX it means bf16.
    monkeypatch.setattr(tuning, "_is_onednn_faster", lambda: True)
    monkeypatch.setattr(tuning, "_MATMUL", SimpleNamespace(fp32_precision="ieee"))
    before = get_torch_settings()
    with suppress(KeyboardInterrupt), tuning.configure_torch(threads=before[0] + 1):
        assert get_torch_settings() == (before[0] + 1, "bf16", True)
        assert len(tuning.pad_rows(rows)) == 1024
        torch.testing.assert_close(compute_values_and_gradients(), expected, atol=2e-5, rtol=1e-3)
        raise KeyboardInterrupt
    assert get_torch_settings() == before
    assert tuning.pad_rows(rows) is rows


def test_padding_for_onednn_leaves_few_shapes_and_wastes_little(monkeypatch):
    monkeypatch.setattr(tuning, "_MATMUL", SimpleNamespace(fp32_precision="bf16"))
    sizes = {count: len(tuning.pad_rows(torch.ones(count, 1))) for count in range(512, 8192, 7)}
    assert len(set(sizes.values())) <= 33
    assert all(count <= size <= count * 9 / 8 for count, size in sizes.items())


@pytest.mark.parametrize("foreground_rows", [0, 10])
def test_the_flat_network_has_the_same_values_and_gradients_from_the_foreground_alone(
    foreground_rows,
):
    background, rng = np.full((210, 160), 90, np.uint8), np.random.default_rng(0)
    network = create_network(PRESETS["dink-bc"], FULL_FRAMES, ACTIONS, background[None])
    frames = np.tile(background, (3, 1, 1, 1))
    frames[::2, :, 210 - foreground_rows :] = rng.integers(256, size=(2, 1, foreground_rows, 160))
    pixels, results = network.find_sparse_inputs(frames), []
    for states in (torch.from_numpy(frames), [*map(torch.from_numpy, pixels)]):
        values = network(states)
        gradients = torch.autograd.grad(values.square().sum(), network.parameters())
        results.append([values, *(each.to_dense() for each in gradients)])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-3)
    assert network.find_sparse_inputs(frames + 1) is None


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_steps_on_onnxruntime_match_torchs(settings):
    desktop = TorchLearner(make_network(settings), settings, CPU)
    start = select_by_prefix("weights", desktop.get_state())
    device = OnnxLearner(
        build_train_step_graph(settings, DQN_FRAMES, ACTIONS), start, DQN_FRAMES, settings
    )
    rng = np.random.default_rng(0)
    for step in range(4):
        batch = random_batch(rng, settings.window, 6, busy=(0.0002, 0.5, 0, 0.01)[step])
        errors = [desktop.update(PreparedBatch(batch), 1e-4), device.update(batch, 1e-4)]
        np.testing.assert_allclose(*errors, atol=1e-4)
        if step == 1:
            desktop.sync_target()
            device.sync_target()
    expected = select_by_prefix("weights", desktop.get_state())
    for name, array in device.weights.items():
        moved = np.linalg.norm(expected[name] - start[name])
        assert moved > 0 or name == "background"
        assert np.linalg.norm(array - expected[name]) <= 0.01 * moved


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
def test_the_frozen_step_is_the_full_one_without_the_convolutions_gradients(settings):
    start = {name: each.numpy() for name, each in make_network(settings).state_dict().items()}
    graphs = [
        build_train_step_graph(settings, DQN_FRAMES, ACTIONS, dense_only=dense_only)
        for dense_only in (False, True)
    ]
    full, frozen = (OnnxLearner(graph, start, DQN_FRAMES, settings) for graph in graphs)
    batch = random_batch(np.random.default_rng(0), settings.window, 6)
    np.testing.assert_array_equal(full.update(batch, 1e-3), frozen.update(batch, 1e-3))
    for name, array in frozen.weights.items():
        expected = start if name.startswith("convs.") else full.weights
        np.testing.assert_array_equal(array, expected[name], name)
    readers = [
        sum("weights/hidden.weight" in node.input for node in nodes)
        for nodes in (onnx.load_from_string(graph.model).graph.node for graph in graphs)
    ]
    assert readers[1] == readers[0] - 1, "no gradient flows back through the hidden layer"


@pytest.mark.parametrize("augment", [False, True])
def test_a_clone_takes_a_dqns_weights_without_its_action_history(augment):
    dqn = make_network(Settings(augment=augment, action_history=True, seed=1))
    clone = make_network(Settings(augment=augment))
    dqn.context.weight.data.normal_()
    clone.load_weights({name: tensor.numpy() for name, tensor in dqn.state_dict().items()})
    windows = torch.from_numpy(random_batch(np.random.default_rng(0), 4, 6, size=2).windows)
    torch.testing.assert_close(clone(windows), dqn(windows, None, torch.full((2, 4), -1)))


def test_a_restored_learner_takes_the_same_next_step():
    first, second = (TorchLearner(make_network(Settings(seed=s)), Settings(), CPU) for s in (0, 1))
    batch = random_batch(np.random.default_rng(0), 4, 6)
    first.update(PreparedBatch(batch), 1e-3)
    second.set_state(first.get_state())
    for learner in (first, second):
        learner.update(PreparedBatch(batch), 1e-3)
    np.testing.assert_equal(first.get_state(), second.get_state())


class MockAccelerator(TorchDispatchMode):
    """Makes the meta device as strict as CUDA about CPU tensors, and copies to the CPU as zeros."""

    operation_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.dim()]
        devices = {tensor.device.type for tensor in tensors}
        assert len(devices) <= 1, f"{operator} mixes {devices}"
        self.operation_count += devices == {"meta"}
        if devices == {"meta"} and (kwargs.get("device") == CPU or CPU in args[1:2]):
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if operator in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default):
            return 0.0 if args[0].is_meta else operator(*args)
        return operator(*args, **kwargs)


ACCELERATOR_VARIANTS = VARIANTS | {
    "robot": Settings(augment=True, action_history=True),
    "cloning": Settings(method="bc"),
    "flat": Settings(network="flat-256", depth=1),
    "recurrent": Settings(state="recurrent", depth=2),
}


@pytest.mark.parametrize("settings", ACCELERATOR_VARIANTS.values(), ids=ACCELERATOR_VARIANTS)
def test_the_accelerator_path_has_no_stray_cpu_tensors(settings):
    mask = ActionSpec(ACTIONS.names, forbidden=("B",)).mask
    learner = TorchLearner(make_network(settings), settings, torch.device("meta"), mask)
    learner.set_action_prior(np.arange(6))
    batch = random_batch(np.random.default_rng(0), settings.window, 6)
    batch.ids[:16] = -1  # demonstrations, which add the margin loss
    if settings.is_recurrent:  # 16 sequences of two transitions
        batch = batch._replace(windows=batch.windows[:16], next_windows=batch.next_windows[:16])
    with MockAccelerator() as accelerator:
        assert learner.update(PreparedBatch(batch), 1e-3).shape == (32,)
        learner.sync_target()
        learner.publish()
        assert learner.create_q_function()(State.of(batch)).shape == (len(batch.windows), 6)
        learner.assess_cloning(batch)
        assert "exp_avg/hidden.weight" in learner.get_state()
        with pytest.raises(AssertionError, match="mixes"):
            torch.ones(2, device="meta") + torch.ones(2)
    assert accelerator.operation_count > 100
