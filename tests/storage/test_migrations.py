"""A new setting or a better default changes no stored run and splits no study."""

import json
import shutil
from dataclasses import fields, replace
from pathlib import Path
from unittest import mock

import pytest
from helpers import CATCH
from released import RELEASED_CATCH, unpack

import edgeq
from edgeq.config.presets import PRESETS
from edgeq.config.settings import Settings
from edgeq.experiments.results.study_directory import Description, StudyDirectory
from edgeq.experiments.studies.grid import Grid
from edgeq.experiments.studies.study_file import read_study_file
from edgeq.storage.bundle import read_manifest
from edgeq.storage.run_directory import RunDirectory


def improve_fast_preset():
    return mock.patch.dict(PRESETS, fast=replace(PRESETS["fast"], n_step=2, learning_rate=1e-3))


def test_the_oldest_format_gets_every_setting_from_a_migration_and_none_from_a_default():
    unpack("loop-format-1.tar.xz")
    stored = read_manifest(Path("loop/base.edgeq"))["settings"]
    assert stored.keys() == {field.name for field in fields(Settings)}
    assert (stored["method"], stored["scale_rewards"]) == ("dqn", False)


def test_a_run_resumes_unchanged_under_the_name_of_a_preset_that_has_changed():
    unpack("release-0.2.0.tar.xz")
    before = RunDirectory(Path("run")).read().settings
    with improve_fast_preset():
        edgeq.train(RELEASED_CATCH, out="run", preset="fast", layer_norm=False)
        with pytest.raises(edgeq.EdgeqError, match="began with dueling True"):
            edgeq.train(RELEASED_CATCH, out="run", preset="paper")
    assert RunDirectory(Path("run")).read().settings == before


@pytest.mark.parametrize("is_released", [False, True])
def test_later_seeds_of_a_study_get_the_presets_of_its_first(is_released):
    unpack("release-0.2.0.tar.xz")
    directory = StudyDirectory(Path("study"))
    if not is_released:
        shutil.rmtree("study")
        Path("study.toml").write_text(f'env = "{CATCH}"')
        directory.describe(
            Description("study", "", [], Grid(read_study_file("study.toml", {})).presets)
        )
    assert json.loads(Path("study/study.json").read_text())["format"] == 2 - is_released
    with improve_fast_preset():
        source = read_study_file("study.toml", {"seeds": 2})
        resumed, new = Grid(source, directory.read_description().presets), Grid(source)
    recipes = {(cell.settings.n_step, cell.settings.clip_rewards) for cell in resumed.cells}
    assert recipes == {(5, is_released)}
    assert {cell.settings.n_step for cell in new.cells} == {2}
