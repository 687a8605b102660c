"""Observations of each supported form become the frames that a plain reference computes."""

import json
import re
import tracemalloc
from dataclasses import asdict

import cv2
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from edgeq import EdgeqError
from edgeq.envs.base import Shifts, Step, Task
from edgeq.envs.color import render_frame
from edgeq.envs.dead_band import DeadBand
from edgeq.envs.layout import ObservationLayout
from edgeq.envs.observations import ObservationOptions, describe_observations
from edgeq.envs.preprocessing import FrameConverter, create_blank_observation
from edgeq.envs.shifts import ShiftWrapper
from edgeq.utils.deserialize import convert_json

# Blocks of 2x2 pixels, so that YUV420 loses no chroma.
IMAGE = np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)
IMAGE = IMAGE.repeat(2, axis=0).repeat(2, axis=1)
CAMERA = Box(0, 255, IMAGE.shape, np.uint8)
ROBOT = Dict(
    camera=CAMERA,
    gear=Discrete(3, start=-1),
    state=Tuple([Box(-9, 9, (2,)), MultiBinary(2), MultiDiscrete([5])]),
)
OBSERVATION = {"camera": IMAGE, "gear": 1, "state": ([0.5, -2], np.array([1, 0]), [4])}
SENSOR_VALUES = [0, 0, 1, 0.5, -2, 1, 0, 4]


def create_task(space, model=None, name="Robot-v0", **options):
    stored = (model.layout, model.picture_shape[:2]) if model else (None,)
    shape, layout = describe_observations(name, space, ObservationOptions(**options), *stored)
    return Task(name, ("STOP",), shape, layout=layout)


def create_box(shape):
    return Box(0, 255, shape, np.uint8)


def encode_yuv420(image, stride):
    luma, cr, cb = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb))
    planes = [(luma, stride), (cb[::2, ::2], stride // 2), (cr[::2, ::2], stride // 2)]
    padded = [np.pad(plane, ((0, 0), (0, size - plane.shape[1]))) for plane, size in planes]
    return np.concatenate([plane.ravel() for plane in padded]).reshape(-1, stride)


def assert_close(actual, expected, tolerance=1):
    np.testing.assert_allclose(actual.astype(float), expected, atol=tolerance, rtol=0)


RGBA = np.dstack([IMAGE, IMAGE[..., 0]])
ARRAYS = [
    ("RGB", IMAGE.transpose(2, 0, 1).copy()),
    ("bgr", IMAGE[..., ::-1].copy()),
    ("RGBA", RGBA),
    ("BGRA", RGBA[..., [2, 1, 0, 3]].transpose(2, 0, 1)),
    ("YUV420", encode_yuv420(IMAGE, 160)),
    ("YUV420", encode_yuv420(IMAGE, 192)),
]


def test_a_color_frame_has_the_documented_layout():
    task = create_task(CAMERA, frame_size="32x20", crop="16,10,96,80")
    region = IMAGE[10:90, 16:112].astype(float)
    red, green, blue = region.reshape(20, 4, 32, 3, 3).mean(axis=(1, 3)).transpose(2, 0, 1)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    chroma = np.dstack([(blue - luma) / 1.772, (red - luma) / 1.402]) + 128
    rows = FrameConverter(task).convert(IMAGE).reshape(10, 3, 32)
    assert_close(rows[:, :2].reshape(20, 32), luma, 0.501)
    assert_close(rows[:, 2], chroma.reshape(10, 2, 16, 2, 2).mean((1, 3)).reshape(10, 32), 0.501)
    assert task.layout.describe() == ["color", "frames 32x20", "crop 96x80+16+10"]


@pytest.mark.parametrize("size", [(84, 84), (97, 131), (480, 640), (1080, 1920)])
def test_a_color_frame_matches_opencv_and_needs_little_memory(size):
    image = cv2.resize(IMAGE, size[::-1], interpolation=cv2.INTER_NEAREST)
    task = create_task(create_box(image.shape))
    tracemalloc.start()
    frame = FrameConverter(task).convert(image)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    resized = cv2.resize(image, (84, 84), interpolation=cv2.INTER_AREA)
    ycrcb, spec = cv2.cvtColor(resized, cv2.COLOR_RGB2YCrCb), task.observation_spec
    assert_close(spec.get_luma(frame).reshape(84, 84), ycrcb[..., 0])
    chroma = cv2.resize(ycrcb, (42, 42), interpolation=cv2.INTER_AREA)[..., :0:-1]
    assert_close(spec.get_chroma(frame), chroma)
    assert peak_bytes < 1.25 * 2**20


@pytest.mark.parametrize("color", [(255, 0, 0), (0, 130, 0), (0, 0, 255), (255, 255, 255)])
def test_a_rendered_frame_has_the_color_of_the_image(color):
    task = create_task(CAMERA)
    frame = FrameConverter(task).convert(np.full_like(IMAGE, color))
    assert_close(render_frame(frame, task.observation_spec), np.full((84, 84, 3), color))


@pytest.mark.parametrize("options", [{}, {"color": False}, {"crop": (20, 10, 100, 90)}])
@pytest.mark.parametrize(("pixel_format", "array"), ARRAYS)
def test_a_model_trained_on_rgb_runs_on_each_pixel_format(pixel_format, array, options):
    model = create_task(CAMERA, **options)
    camera = create_task(create_box(array.shape), model, pixel_format=pixel_format)
    assert (camera.layout, camera.picture_shape) == (model.layout, model.picture_shape)
    for converter in (FrameConverter(model, pixel_format), FrameConverter(camera, source="It")):
        assert_close(converter.convert(array), FrameConverter(model).convert(IMAGE))
        assert_close(converter.get_image(array), IMAGE, 2)


def test_the_training_format_is_the_default_and_the_option_overrides_it():
    model, expected = create_task(CAMERA, pixel_format="BGR"), create_task(CAMERA)
    frame = FrameConverter(expected).convert(IMAGE)
    assert_close(FrameConverter(model).convert(IMAGE[..., ::-1]), frame)
    assert_close(FrameConverter(model, "RGB").convert(IMAGE), frame)


def test_a_crop_removes_the_padding_of_yuv420_in_training():
    array = encode_yuv420(IMAGE, 192)
    task = create_task(create_box(array.shape), pixel_format="YUV420", crop="0,0,160,120")
    expected = FrameConverter(create_task(CAMERA)).convert(IMAGE)
    assert_close(FrameConverter(task).convert(array), expected)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0, 255), (-1, 1)])
def test_floats_are_scaled_by_the_declared_range(low, high):
    converter = FrameConverter(create_task(Box(low, high, IMAGE.shape)))
    assert_close(converter.get_image(low + IMAGE / 255 * (high - low)), IMAGE, 0)
    assert_close(converter.get_image(IMAGE), IMAGE, 0)
    for invalid in (IMAGE * np.nan, IMAGE / 255 if high == 255 else IMAGE * 1.0):
        with pytest.raises(EdgeqError, match=f"declared range is {low}..{high}"):
            converter.convert(invalid)


def test_floats_of_an_unbounded_box_are_refused():
    with pytest.raises(EdgeqError, match="must be uint8"):
        FrameConverter(create_task(Box(-np.inf, np.inf, IMAGE.shape))).convert(IMAGE / 255)


def test_sensors_follow_the_image_and_survive_storage():
    stored = json.loads(json.dumps(asdict(create_task(ROBOT))))
    task = convert_json(stored, Task)
    frame, spec = FrameConverter(task).convert(OBSERVATION), task.observation_spec
    assert spec.get_sensors(frame).tolist() == SENSOR_VALUES
    assert not frame[-1, 4 * len(SENSOR_VALUES) :].any()
    assert_close(spec.get_images(frame), FrameConverter(create_task(CAMERA)).convert(IMAGE), 0)
    assert_close(FrameConverter(task).convert(frame), frame, 0)
    assert FrameConverter(task).convert(create_blank_observation(task)).shape == frame.shape


def test_unusable_entries_are_named_once(caplog):
    space = Dict(front=CAMERA, rear=CAMERA, mission=Text(5), lidar=Box(0, 1, (360,)))
    for _ in range(2):
        assert create_task(space, name="Unusable-v0", image_key="rear").layout.sensors == ()
    [message] = caplog.messages
    assert set(re.findall(r"'(\w+)'", message)) == {"front", "lidar", "mission"}


def test_a_small_array_is_an_image_if_it_is_named_or_alone():
    symbols = create_box((7, 7, 3))
    assert create_task(symbols).picture_shape == (7, 7, 3)
    assert create_task(Tuple([Discrete(2), symbols]), image_key=1).layout.image_key == (1,)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (Box(-9, 9, (4,)), {}, "add --render"),
        (Box(-np.inf, np.inf, (5, 5)), {}, "add --render"),
        (Dict(image=create_box((7, 7, 3))), {}, "--render .* --image-key image"),
        (Dict(a=CAMERA, b=Dict(c=CAMERA)), {}, "add --image-key a or b.c"),
        (ROBOT, {"image_key": "camra"}, "did you mean 'camera'"),
        (CAMERA, {"image_key": "camera"}, "remove --image-key"),
        (create_box((48, 64, 4)), {}, "--pixel-format .* RGBA or BGRA"),
        (create_box((4, 48, 64, 3)), {}, "remove any frame stacking"),
        (create_box((48, 64)), {"color": True}, "remove --color"),
        (CAMERA, {"pixel_format": "YUV420"}, "not YUV420.* RGB or BGR"),
        (CAMERA, {"pixel_format": "NV12"}, "unknown pixel format"),
        (CAMERA, {"frame_size": "84"}, "must be WxH"),
        (CAMERA, {"frame_size": "85x84"}, "even width and height"),
        (CAMERA, {"frame_size": (8, 84)}, "from 16 to 512"),
        (CAMERA, {"crop": (0, 0, 1.5, 2)}, "must be X,Y,W,H"),
        (CAMERA, {"crop": "-1,0,9,9"}, "X and Y of 0 or more"),
        (CAMERA, {"crop": "0,100,160,21"}, "160 pixels wide and 120 high"),
    ],
)
def test_an_unusable_space_or_option_is_named(space, options, message):
    with pytest.raises(EdgeqError, match=message):
        create_task(space, **options)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (ROBOT, {"color": False}, "--gray conflicts"),
        (ROBOT, {"frame_size": "64x64"}, "--frame-size conflicts"),
        (ROBOT, {"crop": "0,0,64,64"}, "--crop conflicts"),
        (Dict({**ROBOT, "rear": CAMERA}), {"image_key": "rear"}, "--image-key conflicts"),
        (CAMERA, {}, "sensor 'gear' .* no such entry"),
        (Dict({**ROBOT, "gear": Discrete(4)}), {}, r"size 3, .* Discrete\(4\)"),
        (Dict({**ROBOT, "camera": create_box((120, 160))}), {}, "the model sees color"),
    ],
)
def test_a_conflict_with_the_stored_layout_is_named(space, options, message):
    with pytest.raises(EdgeqError, match=message):
        create_task(space, create_task(ROBOT), **options)


@pytest.mark.parametrize(
    ("observation", "pixel_format", "message"),
    [
        (IMAGE, None, "without the entry 'gear'"),
        ({"gear": 0}, None, "without the entry 'camera'"),
        (OBSERVATION | {"gear": 2}, None, "2 for the sensor 'gear'; .* integer from -1 to 1"),
        (OBSERVATION | {"state": ([0, np.nan],)}, None, "'state.0'; expected 2 finite numbers"),
        (OBSERVATION | {"state": ([0],)}, None, "'state.0'; expected 2 finite numbers"),
        (OBSERVATION | {"camera": IMAGE[:100]}, None, "100x160 .* trained from 120x160"),
        (OBSERVATION | {"camera": encode_yuv420(IMAGE, 192)}, None, "to YUV420"),
        (OBSERVATION | {"camera": encode_yuv420(IMAGE, 200)}, "YUV420", "120x200"),
    ],
)
def test_an_invalid_observation_is_named(observation, pixel_format, message):
    with pytest.raises(EdgeqError, match=message):
        FrameConverter(create_task(ROBOT), pixel_format).convert(observation)


@pytest.mark.parametrize(
    "fields",
    [
        {"frame_size": [84, 10**6]},
        {"sensors": [{"key": ["a"], "size": 10**9}]},
        {"sensors": [{"key": ["a"], "size": -1}]},
        {"pixel_format": "NV12"},
        {"array_shape": [10**6, 10**6]},
        {"value_range": [0, 0]},
    ],
)
def test_a_stored_layout_out_of_range_is_refused(fields):
    with pytest.raises(Exception, match=r"must be|at most|positive|unknown"):
        convert_json(fields, ObservationLayout)


class StillEnvs:
    task, copies = create_task(ROBOT), 1

    def reset(self, seeds):
        return Step(FrameConverter(self.task).convert(OBSERVATION)[None], *np.ones((4, 1), bool))


def test_shifts_change_only_the_image():
    spec, original = StillEnvs.task.observation_spec, StillEnvs().reset([0]).frames
    brighter, black = (
        ShiftWrapper(StillEnvs(), shifts).reset([0]).frames
        for shifts in (Shifts(brightness=9), Shifts(flicker=1))
    )
    assert_close(spec.get_luma(brighter), np.minimum(spec.get_luma(original) + 9.0, 255), 0)
    assert_close(spec.get_chroma(brighter), spec.get_chroma(original), 0)
    assert not render_frame(black[0], spec).any()
    assert spec.get_sensors(np.vstack([brighter, black])).tolist() == [SENSOR_VALUES] * 2


def test_the_dead_band_passes_small_changes_of_sensor_bytes():
    spec, original = StillEnvs.task.observation_spec, StillEnvs().reset([0]).frames
    dead_band = DeadBand(8, spec)
    dead_band.apply_dead_band(original, np.array([True]))
    filtered = dead_band.apply_dead_band(original ^ 1, np.array([False]))
    assert_close(spec.get_images(filtered), spec.get_images(original), 0)
    assert_close(spec.get_sensors(filtered), spec.get_sensors(original ^ 1), 0)
