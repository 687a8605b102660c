"""A new run's settings follow its length and its environment, and a stored run keeps its own."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import CATCH
from released import unpack

from edgeq import EdgeqError
from edgeq.config.presets import PRESETS, get_preset
from edgeq.experiments.results.study_directory import Description, StudyDirectory
from edgeq.experiments.studies.grid import Grid
from edgeq.experiments.studies.study_file import read_study_file
from edgeq.training.planning import choose_settings

SCHEDULES = ("explore_steps", "learning_starts", "copies", "update_every", "target_period")


def get_schedules(settings):
    return tuple(getattr(settings, name) for name in SCHEDULES)


def choose_new(preset=None, start=None, is_atari=False, **changes):
    model = SimpleNamespace(settings=start) if start else None
    return choose_settings(None, preset, changes, model, is_atari=is_atari)


@pytest.mark.parametrize("is_atari", [False, True])
@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_unchanged_at_its_own_length_and_beyond(name, is_atari):
    for steps in (PRESETS[name].steps, 10**7):
        scaled = get_preset(name, is_atari=is_atari, steps=steps)
        assert scaled == replace(get_preset(name, is_atari=is_atari), steps=steps)
        expected = PRESETS[name] if is_atari else replace(PRESETS[name], update_every=4)
        assert get_schedules(scaled) == get_schedules(expected)
    assert get_preset(name, is_atari=True) == PRESETS[name]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"steps": "20k"}, (4_000, 1_000, 4, 4, 100)),
        ({"steps": "20k", "is_atari": True}, (4_000, 1_000, 4, 16, 25)),
        ({"steps": "64k"}, (12_800, 3_200, 16, 4, 100)),
        ({"steps": "128k"}, (25_000, 5_000, 32, 4, 100)),
        ({"steps": 1}, (0, 100, 4, 4, 25)),
        ({"steps": "20k", "copies": 32, "explore_steps": "25k"}, (25_000, 1_000, 32, 4, 100)),
        ({"steps": "20k", "preset": "warm"}, (0, 0, 4, 4, 100)),
        ({"steps": "100k", "preset": "paper"}, (20_000, 5_000, 4, 4, 500)),
    ],
)
def test_a_short_run_scales_the_schedules_that_are_not_set(options, expected):
    assert get_schedules(choose_new(**options)) == expected


def test_a_resume_keeps_its_schedules_and_inputs_under_a_preset_and_more_steps():
    stored = SimpleNamespace(settings=choose_new(steps="20k"))
    resumed = choose_settings(stored, "fast", {"steps": "1M"}, is_atari=False)
    assert resumed == replace(stored.settings, steps=10**6)
    with pytest.raises(EdgeqError, match="began with augment True"):
        choose_settings(stored, "fast", {"augment": False}, is_atari=False)


@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_strong_run_from_a_gpu_resumes_under_its_preset_on_any_device(has_gpu):
    stored = SimpleNamespace(settings=choose_settings(None, "strong", {}, has_gpu=True))
    assert stored.settings.network == "resnet"
    assert choose_settings(stored, "strong", {}, has_gpu=has_gpu) == stored.settings


def test_a_student_is_checked_before_its_teacher_trains():
    assert choose_new("strong", student="").student == ""
    with pytest.raises(EdgeqError, match="unknown student 'poled'"):
        choose_new("strong", student="poled")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (True, True)),
        ({"is_atari": True}, (False, False)),
        ({"augment": "false"}, (False, True)),
        ({"preset": "dagger"}, (True, False)),
        ({"method": "bc"}, (True, False)),
        ({"preset": "dink"}, (False, False)),
        ({"network": "flat", "depth": 1}, (False, False)),
        ({"start": PRESETS["bc"]}, (False, False)),
        ({"preset": "dagger", "start": get_preset("fast", is_atari=False)}, (True, False)),
        ({"preset": "dagger", "start": replace(PRESETS["fast"], augment=True)}, (True, False)),
    ],
)
def test_augmentation_and_action_history_are_on_where_they_apply(options, expected):
    settings = choose_new(**options)
    assert (settings.augment, settings.action_history) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "bc", "action_history": True}, "repeat its previous action"),
        ({"preset": "dink", "augment": True}, "augment must be false, since the network flat"),
        ({"start": PRESETS["bc"], "augment": True}, "start from has augment False"),
    ],
)
def test_an_input_that_cannot_be_used_is_refused(options, message):
    with pytest.raises(EdgeqError, match=message):
        choose_new(**options)


def test_a_study_stores_its_scaled_presets_and_times_the_full_length_ones(monkeypatch):
    Path("study.toml").write_text(f'env = "{CATCH}"\nsteps = "20k"\ntimed = [false, true]')
    source, directory = read_study_file("study.toml", {"seeds": 1}), StudyDirectory(Path("study"))
    grid = Grid(source)
    assert [cell.settings.copies for cell in grid.cells] == [4, 32]
    directory.describe(Description("study", "", [], grid.presets))
    monkeypatch.setattr("edgeq.config.schedules._STEPS_PER_COPY", 1)
    assert Grid(source).cells != grid.cells
    assert Grid(source, directory.read_description().presets).cells == grid.cells


def test_a_study_trains_no_student():
    Path("study.toml").write_text(f'env = "{CATCH}"\npreset = "strong"\nseeds = 1')
    (cell,) = Grid(read_study_file("study.toml", {})).cells
    assert cell.settings.student == ""
    with pytest.raises(EdgeqError, match="leave out student"):
        Grid(read_study_file("study.toml", {"student": "paper"}))


def test_a_released_study_keeps_its_unscaled_schedules():
    unpack("release-0.2.0.tar.xz")
    Path("study.toml").write_text(f'env = "{CATCH}"\nsteps = "20k"\nseeds = 1')
    presets = StudyDirectory(Path("study")).read_description().presets
    (cell,) = Grid(read_study_file("study.toml", {}), presets).cells
    assert get_schedules(cell.settings) == (25_000, 5_000, 32, 16, 100)
    assert not cell.settings.augment
