"""Large images are converted in strips."""

import tracemalloc

import numpy as np
import pytest

from edgeq.envs.resizing import to_frame


@pytest.mark.parametrize("frame_shape", [(84, 84), (210, 160)])
@pytest.mark.parametrize(
    "shape", [(1080, 1920, 3), (481, 643, 3), (720, 1280), (30, 2000, 3), (2000, 30, 1)]
)
def test_strips_give_the_same_frame_as_the_whole_image(shape, frame_shape, monkeypatch):
    images = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    frame = to_frame(*images, shape=frame_shape)
    monkeypatch.setattr("edgeq.envs.resizing._STRIP_PIXELS", 2**40)
    np.testing.assert_array_equal(frame, to_frame(*images, shape=frame_shape))


def test_a_1080p_image_needs_about_one_mebibyte_of_temporary_arrays():
    image = np.zeros((1080, 1920, 3), np.uint8)
    tracemalloc.start()
    to_frame(image, shape=(84, 84))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1.25 * 2**20
