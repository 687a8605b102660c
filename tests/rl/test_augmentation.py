import numpy as np
import pytest

from edgeq.config.settings import Settings
from edgeq.replay.factory import create_replay
from edgeq.rl import augmentation
from edgeq.rl.augmentation import augment_windows
from edgeq.rl.trainer import Counters, Trainer
from edgeq.specs import ObservationSpec

GRAY, COLOR = ObservationSpec((56, 84), sensor_count=3), ObservationSpec((56, 84), True, 3)


def make_windows(spec, level=None):
    shape = (300, 2, *spec.frame_shape)
    windows = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    if level is not None:
        spec.get_images(windows)[...] = level
    return windows


def augment(windows, spec):
    augment_windows(result := windows.copy(), spec, np.random.default_rng(1))
    np.testing.assert_array_equal(result[:, :, -1], windows[:, :, -1])  # the sensors' row
    return result


def shift(planes, down, right):
    rows, columns = (np.arange(size) for size in planes.shape[1:3])
    planes = planes.take(rows - down, axis=1, mode="clip")
    return planes.take(columns - right, axis=2, mode="clip")


@pytest.mark.parametrize("spec", [GRAY, COLOR], ids=["gray", "color"])
def test_a_window_moves_as_a_whole_by_up_to_a_28th_of_each_side(spec, monkeypatch):
    monkeypatch.setattr(augmentation, "_change_levels", lambda *_: None)
    windows, offsets = make_windows(spec), set()
    candidates = [(down, right) for down in range(-2, 3) for right in range(-3, 4)]
    for before, after in zip(windows, augment(windows, spec), strict=True):
        luma, moved = (spec.get_luma(each).reshape(2, *spec.size) for each in (before, after))
        ((down, right),) = (each for each in candidates if (shift(luma, *each) == moved).all())
        offsets.add((down, right))
        if spec.color:
            expected = shift(spec.get_chroma(before), down // 2, right // 2)
            np.testing.assert_array_equal(spec.get_chroma(after), expected)
    assert offsets == set(candidates)


def test_brightness_changes_only_luma_and_noise_differs_between_frames():
    result = augment(make_windows(COLOR, level=128), COLOR)
    luma = COLOR.get_luma(result).reshape(300, 2, -1).astype(float)
    brightness = luma.mean(axis=2) - 128
    assert 28 < np.abs(brightness).max() < 31
    np.testing.assert_allclose(*brightness.T, atol=0.5)
    np.testing.assert_allclose(COLOR.get_chroma(result).mean(axis=(1, 2, 3, 4)), 128, atol=0.5)
    noise = (luma[:, 0] - luma[:, 1]).std(axis=1) / 2**0.5
    assert set(noise.round()) == set(augmentation.NOISE_LEVELS)


def test_contrast_changes_by_up_to_a_quarter_and_levels_saturate_without_wrapping():
    windows = make_windows(GRAY, level=100)
    GRAY.get_images(windows)[..., 42:] = 160
    images = GRAY.get_images(augment(windows, GRAY))
    gains = (images[..., 46:].mean((1, 2, 3)) - images[..., :38].mean((1, 2, 3))) / 60
    np.testing.assert_allclose([gains.min(), gains.max()], [0.75, 1.25], atol=0.03)
    for level in (0, 255):
        images = GRAY.get_images(augment(make_windows(GRAY, level), GRAY))
        assert np.abs(images.astype(int) - level).max() < 64


@pytest.mark.parametrize("is_augmented", [False, True])
def test_a_trainer_augments_states_but_neither_next_states_nor_replay(is_augmented):
    settings, frame = Settings(augment=is_augmented, copies=1), make_windows(GRAY)[0, 0]
    trainer = Trainer(settings, GRAY, create_replay(settings, GRAY), None, Counters())
    for _ in range(3):
        trainer.replay.add(frame)
    for batch in (trainer.sample(), trainer.sample()):
        assert (batch.windows != frame).any() == is_augmented
        assert (batch.next_windows == frame).all()
