"""Studies and reports of tasks with color, sensors, several cameras and constructor arguments."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from helpers import CATCH, in_process
from released import unpack

import edgeq
from edgeq import EdgeqError
from edgeq.config.settings import Settings
from edgeq.envs.base import Step, Task
from edgeq.envs.factory import open_envs
from edgeq.envs.layout import ObservationLayout
from edgeq.experiments.reports.comparisons import compare_runs
from edgeq.experiments.reports.sources import gather
from edgeq.experiments.reports.warm_starts import compare_warm_starts
from edgeq.experiments.results.cells import Cell
from edgeq.experiments.results.inputs import describe_inputs, get_input_options
from edgeq.experiments.results.motion import decode_example_frames, measure_motion
from edgeq.experiments.results.records import Outcome, Run
from edgeq.experiments.results.study_directory import CellResult, Description, StudyDirectory
from edgeq.experiments.studies import cost
from edgeq.experiments.studies.grid import Grid
from edgeq.experiments.studies.study_file import read_study_file
from edgeq.specs import ObservationSpec

CAMERAS = "TwoCameras-v0"
FRONT = f'env = "{CAMERAS}"\nimage_key = "front"\n'


class TwoCameras(gymnasium.Env):
    image_space = Box(0, 255, (24, 32, 3), np.uint8)
    observation_space = Dict(front=image_space, rear=image_space, speed=Box(0, 1, (1,)))
    action_space = Box(-1, 1, (1,))

    def __init__(self, Level=0, size=None):
        image = np.full(self.image_space.shape, Level, np.uint8)
        self.observation = {"front": image, "rear": image, "speed": np.float32([0.5])}

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, False, False, {}


gymnasium.register(CAMERAS, TwoCameras, max_episode_steps=4, disable_env_checker=True)


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(cost, "_SAMPLE_STEPS", 16)


def build_cells(text, presets=None, **changes):
    Path("mine.toml").write_text(f"seeds = 1\n{text}")
    return Grid(read_study_file("mine.toml", changes), presets).cells


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        ('color = [true, "false"]', ["color", "gray"]),
        ('frame_size = ["64x48", [48, 64]]', ["frame_size 64x48", "frame_size 48x64"]),
        ('crop = ["0,0,8,8", [1, 2, 8, 9]]', ["crop 0,0,8,8", "crop 1,2,8,9"]),
        ('pixel_format = ["bgr", "RGB"]', ["pixel_format BGR", "color"]),
        ('action_repeat = [2, "3"]', ["action_repeat 2", "action_repeat 3"]),
        ("action_bins = [3, 5]", ["action_bins 3", "action_bins 5"]),
        ("env_args = { Level = [1, 2], size = [[3, 4]] }", ["Level=1", "size=[3, 4]"]),
        ("env_args = [{ Level = 1 }, { size = { x = 3 } }]", ["Level=1", 'size={"x": 3}']),
        ('[[also]]\nimage_key = "rear"', ["image_key front", "image_key rear"]),
    ],
)
def test_each_input_option_is_an_axis_and_a_cell_reopens_its_own_task(axis, labels):
    for cell, label in zip(build_cells(FRONT + axis), labels, strict=True):
        assert label in cell.inputs
        with closing(open_envs(CAMERAS, 1, get_input_options(cell.task))) as envs:
            assert (envs.task, describe_inputs(envs.task)) == (cell.task, cell.inputs)


def test_a_change_replaces_one_constructor_argument_and_is_no_axis():
    text = FRONT + "env_args = { Level = 7, size = 1 }"
    (cell,) = build_cells(text, env_args={"size": [3, 4]}, color="false")
    assert (cell.task.env_args, cell.task.layout.color) == ({"Level": 7, "size": [3, 4]}, False)
    assert "use --env-arg" in in_process("study", "mine.toml", "--set", "env_args.size=2").stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FRONT + 'color = "gray"', "color must be true or false"),
        (FRONT + "frame_size = [64, 48]", "must be WxH"),
        (FRONT + 'frame_size = "16x16"', "larger than its input"),
        (FRONT + 'env_args = "size=3"', "env_args must be a table"),
        (FRONT + "env_args.sise = 3", "sise"),
        (f'env = "{CAMERAS}"', "several images"),
        ('env = "Pong"\ncolor = true', "leave out --color"),
    ],
)
def test_a_bad_input_option_is_refused_with_the_name_of_the_file(text, message):
    with pytest.raises(EdgeqError, match=f"mine.toml: .*{message}"):
        build_cells(text)


def test_estimates_grow_with_color_and_the_frame_size():
    text = 'color = false\nstorage = "states"\n[[also]]\ncolor = true\n'
    Path("mine.toml").write_text(FRONT + text + '[[also]]\nframe_size = "168x168"')
    gray, color, large = edgeq.study("mine.toml", plan=True, seeds=1).cells
    state_bytes = 50_000 * 2 * 4 * 84 * 84
    assert color.estimated_bytes - gray.estimated_bytes == pytest.approx(state_bytes / 2, rel=0.05)
    assert large.estimated_bytes - gray.estimated_bytes > 3 * state_bytes


def test_a_cell_takes_the_inputs_of_its_demonstrations():
    options = {"image_key": "rear", "color": False, "frame_size": "32x24", "action_bins": 3}
    edgeq.record_demos(random=True, env=CAMERAS, episodes=1, out="mine.demos", **options)
    text = f'env = "{CAMERAS}"\ndemos = "mine.demos"'
    (cell,) = build_cells(text)
    assert options.items() <= get_input_options(cell.task).items()
    with pytest.raises(EdgeqError, match="made with --gray and this has --color"):
        build_cells(text, color=True)


def test_a_released_study_stays_gray():
    unpack("release-0.2.0.tar.xz")
    presets = StudyDirectory(Path("study")).read_description().presets
    cells = [build_cells(f'env = "{CATCH}"', each)[0] for each in (presets, None)]
    assert [cell.task.layout.color for cell in cells] == [False, True]


@pytest.mark.parametrize("method", ["dqn", "bc"])
def test_runs_with_different_inputs_are_never_merged(method):
    layouts = [ObservationLayout(image_key=(key,), color=True) for key in ("front", "rear")]
    directory, settings = StudyDirectory(Path("study")), Settings(steps=1, rounds=1, method=method)
    directory.describe(Description("study", "", []))
    for layout in (*layouts, replace(layouts[0], color=False)):
        cell = Cell(Task("Robot", ("A", "B"), (24, 32, 3), layout=layout), settings, 1)
        run = Run(cell.name, cell.task, settings, 1, "host", scores={"fp32": [1.0]}, rounds=1)
        directory.save(cell.name, CellResult(cell, Outcome(run)))
    runs = gather(["study"]).runs
    assert sorted(each.title for each in (*compare_runs(runs), *compare_warm_starts(runs))) == [
        "Robot, color, image_key front",
        "Robot, color, image_key rear",
        "Robot, gray, image_key front",
    ]


def test_motion_counts_chroma_and_never_the_sensors():
    spec = ObservationSpec((16, 20), color=True, sensor_count=30)
    frames = np.full((9, *spec.frame_shape), 128, np.uint8)
    spec.get_sensors(frames)[:] = np.random.default_rng(0).normal(size=(9, 30))
    for index, chroma in enumerate(spec.get_chroma(frames)):
        chroma[0, index : index + 2, 1] = 255  # a red object of 2x4 pixels that moves by 2
    is_false = np.zeros(1, bool)
    steps = [Step(frame[None], np.zeros(1), is_false, is_false, is_false) for frame in frames]
    motion = measure_motion(steps, spec)
    assert (motion.objects, motion.cancelled) == (8 / 320, 0.5)
    assert [image.shape for image in decode_example_frames(motion)] == [(16, 20, 3)] * 2
