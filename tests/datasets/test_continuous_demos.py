"""Recording, labeling and importing with a Dict observation and a Box action."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import minari
import numpy as np
import pygame
import pytest
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer
from scripted_envs import ScriptedEnv, register_env
from slow_envs import Simulator, read_logs

import edgeq
from edgeq import EdgeqError
from edgeq.datasets.keyboard import build_key_table
from edgeq.envs.factory import open_envs
from edgeq.storage.demo_file import DemoFile
from edgeq.training.experts import LabelingWrapper, find_expert

SIMULATOR = "slow_envs:Simulator-v0"


def hold_speed(observation):
    return [0.6 - observation["speed"][0]]


STABLE_BASELINES_MODEL = SimpleNamespace(
    observation_space=Simulator.observation_space,
    action_space=Simulator.action_space,
    predict=lambda observation, deterministic: (np.array(hold_speed(observation)), None),
)


@pytest.mark.parametrize("expert", [hold_speed, STABLE_BASELINES_MODEL])
def test_an_expert_maps_the_own_observation_to_the_own_action(expert):
    with closing(LabelingWrapper(open_envs(SIMULATOR), find_expert(expert))) as envs:
        envs.reset(np.array([0]))
        labels = []
        for _ in range(2):
            envs.step(np.array([envs.task.encode_action(1)]))
            labels.append(envs.task.actions[envs.previous_labels[0]])
    assert labels == ["0.5", "-0.5"]


def test_an_experts_answer_of_the_wrong_size_is_named():
    envs = LabelingWrapper(open_envs(SIMULATOR), find_expert(lambda _: [0, 1]))
    with closing(envs), pytest.raises(EdgeqError, match=r"expert's answer is \[0, 1\]"):
        envs.reset(np.array([0]))


def test_each_dimension_has_a_pair_of_keys():
    env = ScriptedEnv()
    env.action_space = Box(np.float32([-1, 0, 0]), np.float32([1, 1, 1]))
    with closing(open_envs(register_env(lambda: env))) as envs:
        names = {keys: envs.task.actions[i] for keys, i in build_key_table(envs.task).items()}
    held = [(), ("left", "up"), ("right", "space")]
    assert [names[frozenset(keys)] for keys in held] == ["0/0/0", "-1/1/0", "1/0/1"]


@pytest.mark.parametrize(("safe_action", "expected"), [(None, []), (0.1, ["0.1"])])
def test_keyboard_recording_sends_only_the_given_safe_action(safe_action, expected, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    press = pygame.event.Event(pygame.KEYDOWN, key=pygame.K_RIGHT)
    monkeypatch.setattr(pygame.display, "flip", lambda: pygame.event.post(press))
    options = {"env": SIMULATOR, "hz": 1000, "episodes": 1, "safe_action": safe_action}
    demos = DemoFile(edgeq.record_demos(keyboard=True, **options).path)
    assert demos.read(0).steps["action"].tolist() == [8] * 3
    assert list(read_logs().values()) == [[["1.0"] * 3 + expected + ["close"]]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_imported_and_survives_an_export(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    observations = {
        "camera": np.zeros((3, 16, 16, 3), np.uint8),
        "speed": np.float32([[0], [1], [2]]),
    }
    episode = EpisodeBuffer(
        observations=observations,
        actions=np.array([[0.9], [-0.1]]),
        rewards=np.ones(2),
        terminations=np.array([False, True]),
        truncations=np.zeros(2, bool),
    )
    spaces = {name: getattr(Simulator, name) for name in ("observation_space", "action_space")}
    minari.create_dataset_from_buffers("drive-v0", [episode], jpeg_encoding=False, **spaces)
    first = edgeq.import_demos("drive-v0", env=SIMULATOR, action_bins=3).path
    edgeq.export_demos(first, minari_id="again-v0")
    for path in (first, *(edgeq.import_demos("again-v0", env=e).path for e in (None, SIMULATOR))):
        demos = DemoFile(path)
        spec, imported = demos.task.observation_spec, demos.read(0)
        frames = np.stack([*imported.frames(spec.frame_shape)])
        assert (spec.color, spec.get_sensors(frames).ravel().tolist()) == (True, [0, 1, 2])
        assert imported.steps["action"].tolist() == [2, 1]
    with pytest.raises(EdgeqError, match="keeps its frames and actions; leave out --crop"):
        edgeq.import_demos(first, crop="0,0,8,8")
