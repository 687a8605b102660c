"""`preview`, and the comparison of live frames with training frames in `run` and `doctor`."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import PONG, ROOT, in_process
from PIL import Image
from released import unpack
from scripted_envs import NamedEnv, ScriptedEnv, register_env

import edgeq
from edgeq import EdgeqError
from edgeq.envs.base import Task
from edgeq.envs.capture import capture_frames
from edgeq.envs.layout import ObservationLayout
from edgeq.envs.preprocessing import FrameConverter
from edgeq.inference.frame_comparison import compare_frames
from edgeq.inference.loading import load_task
from edgeq.specs import DQN_FRAMES
from edgeq.storage.training_frames import read_training_frames

COLOR_TASK = Task("Room-v0", ("STOP",), (48, 64, 3), layout=ObservationLayout(color=True))


def create_room_images(count, seed):
    """Return noisy images of a wall, a floor and a moving red box."""
    rng = np.random.default_rng(seed)
    images = np.full((count, 48, 64, 3), (70, 60, 50))
    images[:, 24:] = (150, 140, 120)
    for image, column in zip(images, rng.integers(52, size=count), strict=True):
        image[16:32, column : column + 12] = (200, 30, 30)
    return images + rng.integers(10, size=images.shape)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda image: image, None),
        (lambda image: image + 25, None),
        (lambda image: image * 4 // 5, None),
        (lambda image: np.roll(image, 2, axis=1), None),
        (lambda image: image[..., ::-1], "red and blue swapped"),
        (lambda image: image * 0, "much darker"),
        (lambda image: image + 80, "much brighter"),
        (lambda image: image * 0 + 100, "almost uniform"),
        (lambda image: image[:24, :32].repeat(2, 0).repeat(2, 1), "resemble no training frame"),
    ],
)
def test_only_a_large_change_is_reported(change, cause):
    convert = FrameConverter(COLOR_TASK).convert
    training = [(convert(image), False) for image in create_room_images(40, seed=0)]
    live = [convert(change(image).clip(0, 255)) for image in create_room_images(8, seed=1)]
    mismatch = compare_frames(training, live, COLOR_TASK.observation_spec)
    assert mismatch is None if cause is None else cause in mismatch.cause


def test_space_invaders_matches_its_dark_training_frames_and_a_black_camera_does_not():
    path = ROOT / "export" / "space-invaders-stack.edgeq"
    task, frames, _ = capture_frames(None, {}, load_task(path))
    training, spec = list(read_training_frames(path)), task.observation_spec
    assert compare_frames(training, frames, spec) is None
    assert "uniform" in compare_frames(training, [frames[0] * 0], spec).cause


@pytest.mark.parametrize(("brightness", "steps", "count"), [(0, 64, 0), (90, 70, 1)])
def test_run_warns_once(brightness, steps, count, caplog):
    edgeq.run(PONG, steps=steps, brightness=brightness)
    assert ["much brighter" in text for text in caplog.messages] == [True] * count


@pytest.mark.parametrize("path", ["run", "loop"])
def test_a_run_and_a_loop_hold_training_frames(path):
    unpack("release-0.2.0.tar.xz")
    frames = np.stack([frame for frame, _ in read_training_frames(Path(path))])
    assert frames.shape[1:] == (84, 84)
    assert len({frame.tobytes() for frame in frames}) > 10


class BlackCamera(ScriptedEnv):
    """Has the actions and the image size of Pong."""

    def __init__(self):
        super().__init__(image := np.zeros((210, 160, 4), np.uint8))
        self.reset_observation, self.action_space = image, Discrete(6)
        self.observation_space = Box(0, 255, image.shape, np.uint8)

    def get_action_meanings(self):
        return load_task(PONG).actions


@pytest.mark.parametrize(
    ("options", "result", "text"),
    [([], "failed", "RGBA or BGRA"), (["--pixel-format", "BGRA"], "warning", "much darker")],
)
def test_doctor_checks_the_camera(options, result, text, monkeypatch):
    monkeypatch.setattr("edgeq.online.doctor.can_reduce_td_error", lambda bundle: True)  # slow
    output = in_process("doctor", PONG, "--env", register_env(BlackCamera), *options, "--json")
    check = json.loads(output.stdout)["checks"][-1]
    assert (check["name"], check["result"]) == ("camera", result)
    assert text in check["found"] + check["mend"]


def test_a_preview_with_a_model_has_three_panels_and_the_mismatch():
    result = in_process("preview", PONG, "--env", register_env(BlackCamera), "--pixel-format=RGBA")
    assert "much darker" in result.stdout
    with Image.open("runs/preview.png") as image:
        camera, network, training = (image.getpixel((x, 120)) for x in (100, 450, 780))
    assert (camera, network, training) == ((0, 0, 0), (0, 0, 0), (87, 87, 87))


@pytest.mark.parametrize(("env_class", "last_action"), [(NamedEnv, 0), (ScriptedEnv, None)])
def test_a_preview_shows_the_crop_and_sensors_and_sends_only_a_safe_action(env_class, last_action):
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:, :32, 0] = pixels[:, 32:, 2] = 255
    env = env_class(observation := {"camera": pixels, "gear": -1, "speed": [0.5]})
    env.observation_space = Dict(
        camera=env.observation_space, gear=Discrete(3, start=-1), speed=Box(0, 1, (1,))
    )
    env.reset_observation = observation
    name = register_env(lambda: env)
    result = edgeq.preview(env=name, crop="32,0,32,48", pixel_format="BGR", out="new/a.png")
    assert (result.sensors, result.mismatch) == ({"gear": [-1], "speed": [0.5]}, None)
    assert env.last_action == last_action
    with Image.open(result.path) as image:
        colors = [image.getpixel((x, 120)) for x in (100, 180, 450)]
    np.testing.assert_allclose(colors, [(0, 0, 255), (255, 0, 255), (255, 0, 0)], atol=1)


@pytest.mark.parametrize(("out", "message"), [("a.jpg", "end a.jpg with .png"), ("a.png", "a PNG")])
def test_a_preview_replaces_no_other_file(out, message):
    Path(out).write_text("notes")
    with pytest.raises(EdgeqError, match=message):
        edgeq.preview(PONG, out=out)


@pytest.mark.parametrize("period", [2, 4, 6, 8])
def test_no_phase_of_a_periodic_recording_is_a_mismatch(period):
    frames = np.zeros((period, 84, 84), np.uint8)
    for phase, frame in enumerate(frames):
        frame[10 * phase : 10 * phase + 10] = 200
    training = [(frames[index % period], index % period == 0) for index in range(1100)]
    assert compare_frames(training, frames[1:2], DQN_FRAMES) is None
