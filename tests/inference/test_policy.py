import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from fake_envs import Catch
from helpers import CATCH, PONG
from PIL import Image

import edgeq
from edgeq import EdgeqError, Policy
from edgeq.envs.atari import AtariEnvs
from edgeq.envs.preprocessing import FrameConverter


def test_acting_imports_neither_torch_nor_gymnasium():
    script = """
import sys, numpy
from edgeq import Policy
assert Policy.load().act(numpy.zeros((210, 160, 3), "uint8")) in range(6)
assert not {"torch", "gymnasium", "onnx", "ale_py", "cv2"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_a_policy_acts_on_raw_environment_images(catch_bundle, precision):
    policy, env, total = Policy.load(catch_bundle, precision), Catch(), 0
    for seed in range(30):
        (image, _), terminated = env.reset(seed=seed), False
        policy.reset()
        while not terminated:
            image, reward, terminated, _, _ = env.step(policy.act(image))
            total += reward
    assert total == 30


def test_max_pooled_raw_images_match_the_native_frames():
    options = {"sticky": 0, "max_noops": 0, "threads": 1, "renders": False, "max_pool": True}
    native = AtariEnvs("", "space_invaders", 1, **options)
    raw = gymnasium.make("SpaceInvadersNoFrameskip-v4")
    native.reset(np.array([0]))
    raw.reset(seed=0)
    missed_unpooled = 0
    for action in np.random.default_rng(0).integers(6, size=200):
        *_, previous, image = (raw.step(action)[0] for _ in range(4))
        expected = native.step(np.array([action])).frames[0].astype(int)
        assert np.abs(FrameConverter(native.task).convert(image, previous) - expected).max() <= 1
        missed_unpooled += np.abs(FrameConverter(native.task).convert(image) - expected).max() > 20
    assert missed_unpooled > 50


def test_reset_clears_the_frame_history():
    policy = Policy.load()
    first, second = np.random.default_rng(0).integers(256, size=(2, 84, 84), dtype=np.uint8)
    initial_values = policy.q_values(first)
    policy.act(second)
    assert not np.array_equal(policy.q_values(first), initial_values)
    policy.reset()
    np.testing.assert_array_equal(policy.q_values(first[:, :, None]), initial_values)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((210, 160, 3), np.float32), "must be uint8"),
        (np.zeros((4, 84, 84), np.uint8), "remove any frame stacking"),
        (np.zeros((210, 160, 4), np.uint8), "pixel_format=.* RGBA or BGRA"),
        (np.zeros((160, 210, 3), np.uint8), "trained from 210x160"),
        (None, "must be an array"),
    ],
)
def test_an_invalid_image_is_rejected_with_its_cause(image, message):
    with pytest.raises(EdgeqError, match=message):
        Policy.load().act(image)


def test_the_shipped_bundle_wins_at_pong_and_video_does_not_change_the_score():
    plain, recorded = (edgeq.evaluate(episodes=1, video=video) for video in (None, "episode.gif"))
    assert plain.scores == recorded.scores
    assert edgeq.evaluate(episodes=6).mean >= 15  # one episode has a standard deviation of 3
    assert plain.protocol == "Pong, skip 4, up to 30 no-ops, sticky 0, epsilon 0.01, int8"
    with Image.open("episode.gif") as gif:
        assert gif.size == (160, 210)
        assert gif.n_frames > 1000


def test_evaluate_applies_a_shift(catch_bundle):
    assert edgeq.evaluate(catch_bundle, env=CATCH, episodes=60, flicker=1).mean < 0


def test_acting_starts_no_thread_that_could_spin_between_steps():
    script = f"""
import os, numpy, edgeq
policy = edgeq.Policy  # onnxruntime and numpy start their idle threads on import
before = len(os.listdir("/proc/self/task"))
policy = policy.load({str(PONG)!r})
policy.act(numpy.zeros((210, 160, 3), "uint8"))
assert len(os.listdir("/proc/self/task")) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_onnxruntime_telemetry_is_disabled(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    script = "import os, edgeq; edgeq.Policy.load(); print(os.environ['ORT_DISABLE_TELEMETRY'])"
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment | home) == b"1\n"
    assert list(tmp_path.iterdir()) == []
