"""Minari datasets in unusual layouts are imported correctly, or the cause is named."""

import ale_py
import gymnasium
import minari
import numpy as np
import pytest
from gymnasium.wrappers import MaxAndSkipObservation
from minari.data_collector import EpisodeBuffer
from scripted_envs import ScriptedEnv, register_env

import edgeq
from edgeq import EdgeqError
from edgeq.replay.steps import TERMINAL
from edgeq.storage.demo_file import DemoFile

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
gymnasium.register_envs(ale_py)
DATASET_ID = "layout-v0"


class MaxAndSkipEnv(gymnasium.Wrapper):
    """Like Stable-Baselines3's, it leaves its arguments out of the environment's spec."""


@pytest.fixture(autouse=True)
def minari_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def create_dataset(env, **changes):
    fields = {
        "observations": np.zeros((4, *env.observation_space.shape), np.uint8),
        "actions": np.array([0, 2, 1]),
        "rewards": np.array([0.0, 7, 1]),
        "terminations": np.array([False, False, True]),
        "truncations": np.zeros(3, bool),
    }
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers(
        DATASET_ID,
        [EpisodeBuffer(**fields | changes)],
        env if env.spec else None,
        jpeg_encoding=False,
        **spaces,
    )


def test_columns_of_shape_n_by_one_are_imported():
    create_dataset(
        ScriptedEnv(),
        actions=np.array([[0], [2], [1]]),
        rewards=np.array([[0.0], [7], [1]]),
        terminations=np.array([[False], [False], [True]]),
        infos={"lives": np.array([[2], [1], [1], [1]], np.uint8)},
    )
    path = edgeq.import_demos(DATASET_ID, env=register_env(ScriptedEnv)).path
    steps = DemoFile(path).read(0).steps
    assert (steps["action"].tolist(), steps["reward"].tolist()) == ([0, 2, 1], [0, 7, 1])
    assert (steps["flags"] & TERMINAL > 0).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((3, 48, 64, 3), np.uint8)}, "3 observations for 3 actions"),
        ({"observations": np.zeros((4, 72, 64, 3), np.uint8)}, r"\(72, 64, 3\).*\(48, 64, 3\)"),
        ({"rewards": np.ones((3, 2))}, r"rewards of shape \(3, 2\)"),
    ],
)
def test_a_column_of_the_wrong_shape_is_named(changes, message):
    create_dataset(ScriptedEnv(), **changes)
    with pytest.raises(EdgeqError, match=message):
        edgeq.import_demos(DATASET_ID, env=register_env(ScriptedEnv))


def test_a_skipping_wrapper_sets_the_frame_skip():
    create_dataset(MaxAndSkipObservation(gymnasium.make("PongNoFrameskip-v4"), 4))
    assert "skip 4" in edgeq.import_demos(DATASET_ID).protocol
    with pytest.raises(EdgeqError, match="frame skip of 4"):
        edgeq.import_demos(DATASET_ID, full_frames=True)


@pytest.mark.parametrize(
    ("create_env", "message"),
    [
        (lambda: MaxAndSkipObservation(gymnasium.make("ALE/Pong-v5"), 4), "frame skip of 16"),
        (lambda: MaxAndSkipEnv(gymnasium.make("PongNoFrameskip-v4")), "its MaxAndSkipEnv wrapper"),
        (lambda: gymnasium.make("ALE/Pong-v5", mode=1), "mode=1"),
        (lambda: gymnasium.make("ALE/Pong-v5", difficulty=2), "difficulty=2"),
        (lambda: gymnasium.make("ALE/SpaceInvaders-v5"), "recorded in ALE/SpaceInvaders-v5"),
    ],
)
def test_another_atari_protocol_is_refused_unless_env_reproduces_it(create_env, message):
    create_dataset(create_env())
    with pytest.raises(EdgeqError, match=message):
        edgeq.import_demos(DATASET_ID, env="Pong")
    assert DemoFile(edgeq.import_demos(DATASET_ID, env=register_env(create_env)).path).transitions


def test_an_explicit_default_mode_is_imported():
    create_dataset(gymnasium.make("ALE/Pong-v5", mode=0, difficulty=0))
    assert DemoFile(edgeq.import_demos(DATASET_ID).path).transitions == 3
