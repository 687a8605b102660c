"""Demonstrations with color, sensors and action grids: import, export and compatibility."""

from dataclasses import replace
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from scripted_envs import register_env

import edgeq
from edgeq import EdgeqError
from edgeq.cli.demo_summary import format_demos
from edgeq.envs.base import Task
from edgeq.envs.factory import open_envs
from edgeq.envs.layout import ObservationLayout
from edgeq.envs.preprocessing import FrameConverter
from edgeq.storage.demo_file import DemoFile, DemoWriter
from edgeq.storage.demo_selection import require_matching_demos

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATASET_ID = "inputs-v0"
RGB, GRAY = (spaces.Box(0, 255, shape, np.uint8) for shape in [(24, 32, 3), (24, 32)])
RESIZED = spaces.Box(0, 255, (16, 20), np.uint8)
SPEED, STEERING = spaces.Box(-5, 5, (2,)), spaces.Box(-1, 1, (2,))
ROBOT = spaces.Dict(camera=RGB, gear=spaces.Discrete(3, start=-1), speed=SPEED, task=spaces.Text(4))
DISCRETE = spaces.Discrete(3)


class SampledEnv(gymnasium.Env):
    """Returns samples of its observation space, for three steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.step_count = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.step_count += 1
        return self.observation_space.sample(), 1.0, self.step_count == 3, False, {}


@pytest.fixture(autouse=True)
def minari_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def register_spaces(observation_space, action_space=DISCRETE):
    return register_env(lambda **_: SampledEnv(observation_space, action_space))


def stack_samples(samples):
    if isinstance(samples[0], dict):
        return {key: stack_samples([each[key] for each in samples]) for key in samples[0]}
    if isinstance(samples[0], tuple):
        return tuple(stack_samples(column) for column in zip(*samples, strict=True))
    return list(samples)


def create_dataset(observation_space, action_space=DISCRETE, actions=(0, 2, 1)):
    observation_space.seed(0)
    observations = [observation_space.sample() for _ in range(4)]
    episode = EpisodeBuffer(
        observations=stack_samples(observations),
        actions=np.array(actions, action_space.dtype),
        rewards=np.ones(3),
        terminations=np.array([False, False, True]),
        truncations=np.zeros(3, bool),
    )
    declared = {"observation_space": observation_space, "action_space": action_space}
    minari.create_dataset_from_buffers(DATASET_ID, [episode], jpeg_encoding=False, **declared)
    return observations


def read_episode(path):
    file = DemoFile(Path(path))
    frames = np.stack([*file.read(0).frames(file.task.observation_spec.frame_shape)])
    return file.task, frames, file.read(0).steps


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (ROBOT, {"env_args": {"size": 2}}),
        (ROBOT, {"color": False, "crop": "2,4,20,16", "frame_size": "18x16"}),
        (spaces.Tuple([SPEED, spaces.Box(0, 1, (3, 24, 32))]), {}),
        (spaces.Dict(left=RGB, right=RGB), {"image_key": "right", "pixel_format": "BGR"}),
    ],
)
def test_an_import_has_the_frames_that_training_sees(space, options):
    observations, env = create_dataset(space), register_spaces(space)
    task, frames, _ = read_episode(edgeq.import_demos(DATASET_ID, env=env, **options).path)
    expected = open_envs(env, 1, options).task
    assert task == expected
    assert task.layout.color == options.get("color", True)
    np.testing.assert_array_equal(frames, [*map(FrameConverter(expected).convert, observations)])


@pytest.mark.parametrize("space", [GRAY, RESIZED])
def test_an_import_omits_the_color_and_sensors_that_the_dataset_lacks(space, caplog):
    create_dataset(space)
    options = {"env": register_spaces(ROBOT), "frame_size": "20x16"}
    task, _, _ = read_episode(edgeq.import_demos(DATASET_ID, **options).path)
    assert (task.layout, task.picture_shape) == (ObservationLayout((16, 20)), RGB.shape)
    assert "gear, speed" in caplog.text
    with pytest.raises(EdgeqError, match="gray images; remove --color"):
        edgeq.import_demos(DATASET_ID, color=True, **options)


def test_an_import_names_an_unusable_option():
    create_dataset(RESIZED)
    env = register_spaces(RGB)
    with pytest.raises(EdgeqError, match="use --frame-size 20x16"):
        edgeq.import_demos(DATASET_ID, env=env)
    with pytest.raises(EdgeqError, match="--crop needs"):
        edgeq.import_demos(DATASET_ID, env=env, frame_size="20x16", crop="0,0,8,8")
    path = edgeq.import_demos(DATASET_ID, env=env, frame_size="20x16").path
    with pytest.raises(EdgeqError, match="leave out --gray"):
        edgeq.import_demos(path, color=False)


def test_box_actions_are_rounded_and_the_error_is_reported_once(caplog):
    create_dataset(RGB, STEERING, [[-1, 0.4], [0.8, 7], [0, 0]])
    path = edgeq.import_demos(DATASET_ID, env=register_spaces(RGB, STEERING), action_bins=3).path
    task, _, steps = read_episode(path)
    assert [task.actions[index] for index in steps["action"]] == ["-1/0", "1/1", "0/0"]
    assert caplog.text.count("5.0% of a dimension's range on average and 20.0% at most") == 1
    with pytest.raises(EdgeqError, match=r"has the actions Box\(-1.0, 1.0.*Box\(0.0, 1.0"):
        edgeq.import_demos(DATASET_ID, env=register_spaces(RGB, spaces.Box(0, 1, (2,))))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [(STEERING, np.nan, "not finite"), (spaces.MultiDiscrete([2, 3]), 3, "outside its space")],
)
def test_an_invalid_action_is_refused(space, value, message):
    create_dataset(RGB, space, [[0, 0], [0, value], [0, 0]])
    with pytest.raises(EdgeqError, match=message):
        edgeq.import_demos(DATASET_ID, env=register_spaces(RGB, space))


@pytest.mark.parametrize(
    ("observation_space", "action_space", "color"),
    [
        (ROBOT, STEERING, True),
        (ROBOT, spaces.MultiDiscrete([2, 3], start=[0, -1]), False),
        (RGB, spaces.MultiBinary(3), True),
        (RGB, spaces.Discrete(3, start=-1), False),
    ],
)
def test_an_export_has_plain_values_and_round_trips(observation_space, action_space, color, caplog):
    env = register_spaces(observation_space, action_space)
    options = {"color": color, "frame_size": "18x16"}
    edgeq.record_demos(random=True, env=env, episodes=1, out="a.demos", **options)
    task, frames, steps = read_episode("a.demos")
    dataset = minari.load_dataset(edgeq.export_demos("a.demos").dataset_id)
    assert dataset.action_space == action_space
    assert [task.encode_action(each) for each in dataset[0].actions] == steps["action"].tolist()
    images = dataset[0].observations
    if observation_space is ROBOT:
        np.testing.assert_array_equal(images["sensors"], task.observation_spec.get_sensors(frames))
        images = images["image"]
    assert images.shape == (4, 16, 18) + (3,) * color
    for env_option in (None, env):
        imported = read_episode(edgeq.import_demos("edgeq/a-v0", env=env_option).path)
        np.testing.assert_equal(imported, (task, frames, steps))
    assert "Rounded" not in caplog.text


def test_info_shows_the_inputs_and_the_frame_bytes():
    env = register_spaces(ROBOT, STEERING)
    info = edgeq.record_demos(random=True, env=env, episodes=1, frame_size="18x16")
    assert info.raw_bytes == 4 * (24 + 2) * 18  # 20 bytes of sensor values take two rows
    assert "Inputs: 18x16 color images, gear (3), speed (2)." in format_demos(info)
    assert "and 7 more" in format_demos(info)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (ROBOT, {"color": False}, "made with --color and this has --gray; .* with --gray$"),
        (ROBOT, {"frame_size": "18x16"}, "84x84 .* with --frame-size 18x16$"),
        (ROBOT, {"crop": "0,2,8,8"}, "no --crop .* with --crop 0,2,8,8$"),
        (ROBOT, {"action_repeat": 2}, "--action-repeat 1 .* with --action-repeat 2$"),
        (ROBOT, {"action_bins": 2}, "this has -1 1 / -1 1; .* with --action-bins 2$"),
        (RGB, {}, r"gear \(3, one-hot from -1\), speed \(2\) and this has no sensors"),
    ],
)
def test_a_mismatch_is_named_with_its_fix(space, options, message):
    env = register_spaces(ROBOT, STEERING)
    demos = DemoFile(edgeq.record_demos(random=True, env=env, episodes=1).path)
    task = replace(open_envs(register_spaces(space, STEERING), 1, options).task, env=env)
    with pytest.raises(EdgeqError, match=message):
        require_matching_demos(demos, task)


def test_atari_demonstrations_match_a_wrapper_that_skips_frames_itself():
    atari = Task("Pong", ("NOOP", "FIRE"), (210, 160, 3), action_repeat=4, is_atari=True)
    with open("a.demos", "wb") as file:
        DemoWriter(file).describe(atari, imported=True)
    demos = DemoFile(Path("a.demos"))
    require_matching_demos(demos, replace(atari, env="my:Pong-v0", action_repeat=1, is_atari=False))
    with pytest.raises(EdgeqError, match=r"--action-repeat 2; choose another$"):
        require_matching_demos(demos, replace(atari, action_repeat=2), "choose another")
