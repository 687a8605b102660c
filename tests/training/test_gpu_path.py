"""The GPU's replay, augmentation and updates, run eagerly on CPU tensors."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import CATCH, QUICK, load_checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_replay import SHAPE, add, make_random_row, shapes

import edgeq
from edgeq import EdgeqError, ReplayBuffer
from edgeq.config.presets import get_preset
from edgeq.config.settings import Settings
from edgeq.models.augmentation import augment_images
from edgeq.models.network import create_network
from edgeq.replay import LAYOUTS, Batch
from edgeq.replay.factory import create_replay
from edgeq.rl import augmentation
from edgeq.rl.acting import FrameWindow
from edgeq.rl.trainer import Counters, Trainer
from edgeq.specs import ActionSpec, ObservationSpec
from edgeq.training.graphed_updates import GraphedUpdates
from edgeq.training.learner import PreparedBatch, TorchLearner
from edgeq.training.tensor_replay import TensorReplay

CPU = torch.device("cpu")


def create_tensor_replay(capacity, **options):
    return TensorReplay(capacity, device=CPU, **options)


def sample_arrays(replay, uniform):
    return Batch(*(each.numpy() for each in replay.sample_tensors(torch.as_tensor(uniform))))


def assert_equals_host_batch(batch, host):
    for name, actual, expected in zip(
        Batch._fields, batch, host._gather(batch.ids, False), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, err_msg=name)


@settings(max_examples=15)
@given(shapes, st.integers(3, 90), st.sampled_from([0.0, 0.05, 0.4]), st.sampled_from([*LAYOUTS]))
def test_tensor_batches_equal_the_hosts_also_after_a_restore(shape, capacity, end_rate, storage):
    rng, options = np.random.default_rng(0), shape | {"frame_shape": SHAPE, "storage": storage}
    replay, host = create_tensor_replay(capacity, **options), ReplayBuffer(capacity, **options)
    for step in range(170):
        row = make_random_row(rng, shape["streams"], end_rate)
        add(replay, row), add(host, row)
        if step % 23 == 1 and len(host):
            assert_equals_host_batch(batch := sample_arrays(replay, rng.random(16)), host)
            assert batch.ids.min() >= host.oldest_row * host.streams
            errors = (batch.ids % 7 / 5).astype(np.float32)
            replay.prioritize_tensors(torch.from_numpy(batch.ids), torch.from_numpy(errors))
            host.prioritize(batch.ids, errors)
        if step == 100:
            saved, replay = replay, create_tensor_replay(capacity, **options)
            replay.restore([saved.get_sealed_blocks(), saved.get_open_block()], saved.oldest_row)
    assert (len(replay), replay.oldest_row) == (len(host), host.oldest_row)


def test_transitions_are_drawn_in_proportion_to_their_priorities():
    replay = create_tensor_replay(4, frame_shape=SHAPE)
    for _ in range(40):
        replay.add(np.zeros(SHAPE, np.uint8))
    replay.prioritize_tensors(torch.tensor([36, 37, 38]), torch.tensor([0.0, -0.3, torch.nan]))
    priorities = [16, 126, 255, 255]
    ids = sample_arrays(replay, (np.arange(sum(priorities)) + 0.5) / sum(priorities)).ids
    assert np.bincount(ids)[36:].tolist() == priorities


@pytest.mark.parametrize("color", [False, True])
def test_tensor_augmentation_equals_the_devices(color, monkeypatch):
    spec, rng = ObservationSpec((56, 84), color), np.random.default_rng(0)
    windows = rng.integers(256, size=(8, 2, *spec.image_shape), dtype=np.uint8)
    uniform = rng.integers(64, size=(5, 8)) / 64
    uniform[2] = rng.integers(32, size=8) / 32  # gains that the fixed point holds exactly
    table = augmentation._get_noise_table(windows[0].size)
    noise = np.broadcast_to(table[1, 0].reshape(windows.shape[1:]) / 128, windows.shape)
    tensors = (torch.tensor(each, dtype=torch.float32) for each in (uniform, noise))
    actual = augment_images(torch.tensor(windows), spec, *tensors).numpy()

    integers = iter(
        [(uniform[:2].T * [5, 7]).astype(int) - [2, 3], (4 * uniform[4]).astype(int), 0]
    )
    fractions = iter(uniform[2:4])
    replayed = SimpleNamespace(
        integers=lambda *_, **__: next(integers),
        uniform=lambda low, high, shape: (low + (high - low) * next(fractions)).reshape(shape),
    )
    augmentation.augment_windows(windows, spec, replayed)
    differences = np.abs(actual.astype(int) - windows)
    assert differences.max() <= 1
    assert differences.mean() < 0.05


@pytest.mark.parametrize(
    "changes",
    [{"double": True}, {"network": "pooled", "value_bins": 51, "scale_rewards": True}],
    ids=["paper", "pooled"],
)
def test_graphed_updates_and_actions_equal_the_cpu_learners(changes):
    spec, actions = ObservationSpec((36, 36), True, 3), ActionSpec(("A", "B", "C"))
    options = Settings(copies=4, batch_size=8, target_period=2, action_history=True, **changes)
    rng, window = np.random.default_rng(0), FrameWindow(4, 4, spec)
    replay, host = (
        create_replay(options, spec, None, c) for c in (create_tensor_replay, ReplayBuffer)
    )
    for step in range(20):
        frames = rng.integers(256, size=(4, *spec.frame_shape), dtype=np.uint8)
        spec.get_sensors(frames)[:] = rng.normal(size=(4, 3))
        taken, rewards, first = rng.integers(3, size=4), rng.normal(size=4), rng.random(4) < 0.2
        for each in (replay, host):
            each.add(frames, taken, rewards, first=first)
        window.push(frames, taken, first | (step == 0))
    learner, reference = (
        TorchLearner(create_network(options, spec, actions), options, CPU) for _ in "ab"
    )
    counters, reference_counters = Counters(), Counters()
    updates = GraphedUpdates(
        options, Trainer(options, spec, replay, learner, counters), learner, counters
    )
    trainer = Trainer(options, spec, host, reference, reference_counters)
    sampled, sample_tensors = [], replay.sample_tensors
    replay.sample_tensors = lambda uniform: sampled.append(sample_tensors(uniform)) or sampled[-1]
    updates.run(5, 1e-3)

    for batch in sampled:
        host.sample = Mock(return_value=host._gather(batch.ids.numpy(), False))
        expected = trainer.sample()
        reference.set_action_gap(reference_counters.action_gap or options.action_gap)
        trainer.prioritize(expected, trainer.update(PreparedBatch(expected), 1e-3))
    assert counters == replace(
        reference_counters, td_error=pytest.approx(reference_counters.td_error, 1e-4)
    )
    for name, array in reference.get_state().items():
        np.testing.assert_allclose(learner.get_state()[name], array, atol=2e-5, err_msg=name)
    reference.publish()
    expected = reference.create_q_function()(window.state)
    np.testing.assert_allclose(updates.compute_q_values(None), expected, atol=1e-4)


def test_a_run_on_tensors_resumes_on_the_host_and_ends_in_a_student(monkeypatch):
    options = QUICK | {"frame_size": "36x36", "batch_size": 4, "student": "paper"}
    with monkeypatch.context() as patch:
        patch.setattr("edgeq.training.planning.can_sample_on_device", lambda *_: True)
        patch.setattr("edgeq.config.networks._MAX_DEVICE_COST", 0)
        student = edgeq.train(CATCH, steps=640, out="run", **options | {"augment": True})
    assert (student.method, student.path.parent.name, student.steps) == ("distill", "run", 160)
    assert student.updates > 0
    checkpoint, _ = load_checkpoint("run")
    assert checkpoint.read_counters().updates == (640 - 200) // 16
    assert edgeq.train(CATCH, steps=800, out="run", device="cpu").updates == (800 - 200) // 16


@pytest.mark.parametrize(
    ("name", "steps", "cores", "expected"),
    [
        ("fast", None, 16, (64, 64, 16)),
        ("strong", None, 16, (256, 256, 64)),
        ("strong", None, 2, (32, 256, 64)),
        ("strong", 20_000, 16, (4, 64, 16)),
        ("paper", None, 16, (4, 32, 4)),
    ],
)
def test_environments_and_batches_follow_the_hardware(name, steps, cores, expected):
    preset = get_preset(name, is_atari=True, steps=steps, gpu_host_cores=cores)
    assert (preset.copies, preset.batch_size, preset.update_every) == expected


@pytest.mark.parametrize(("name", "message"), [("mps", "finds no mps"), ("gpu", "auto, cpu, cuda")])
def test_a_missing_device_is_refused_before_anything_is_written(
    name, message, tmp_path, monkeypatch
):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)
    with pytest.raises(EdgeqError, match=message):
        edgeq.train(CATCH, device=name)
    assert not any(tmp_path.iterdir())
