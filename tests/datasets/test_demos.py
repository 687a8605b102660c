"""Demonstration files: recording, keyboard input, corruption and Minari."""

import signal
import tracemalloc
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pygame
import pytest
from helpers import CATCH, RIG, cli, cli_json, start, wait_for
from minari.data_collector import EpisodeBuffer

import edgeq
from edgeq import EdgeqError, ReplayBuffer
from edgeq.datasets import keyboard
from edgeq.envs.base import Task
from edgeq.envs.factory import open_envs
from edgeq.envs.preprocessing import to_frame
from edgeq.rl.episodes import EpisodeRecorder
from edgeq.storage.demo_file import DemoFile, DemoWriter


def read_episodes(path):
    file = DemoFile(Path(path))
    episodes = map(file.read, range(len(file.summaries)))
    return [
        (e.summary, e.steps.tolist(), np.stack([*e.frames((84, 84))]).tobytes()) for e in episodes
    ]


@pytest.mark.parametrize("lengths", [[1, 15, 16, 17], [40, 3, 31]])
def test_episodes_sample_like_steps_that_were_added_one_by_one(lengths):
    rng, options = np.random.default_rng(0), {"n_step": 3, "frame_shape": (4, 4)}
    extended, reference = ReplayBuffer(1000, **options), ReplayBuffer(1000, **options)
    for length in lengths:
        recorder = EpisodeRecorder(frame := rng.integers(256, size=(4, 4), dtype=np.uint8))
        reference.add(frame, first=True)
        for step in range(length):
            frame, reward = rng.integers(256, size=(4, 4), dtype=np.uint8), rng.integers(-3, 4)
            recorder.add(frame, step % 5, reward, terminal=step % 7 == 6)
            reference.add(frame, step % 5, np.clip(reward, -1, 1), terminal=step % 7 == 6)
        recorder.finish("", "", length).add_to(extended, clip_rewards=True)

    def sample_transitions(replay):
        fields = replay.sample(2000, rng)[:5]
        return {b"".join(each.tobytes() for each in row) for row in zip(*fields, strict=True)}

    assert len(extended) == len(sample_transitions(extended)) == sum(lengths)
    assert sample_transitions(extended) == sample_transitions(reference)


def test_a_recording_pairs_each_action_with_what_followed_it():
    edgeq.record_demos(random=True, env="fake_envs:Echo-v0", episodes=3, out="echo.demos")
    file = DemoFile(Path("echo.demos"))
    assert [each.player for each in file.summaries] == ["random"] * 3
    episode = file.read(2)
    assert episode.steps["action"].tolist() == episode.steps["reward"].tolist()
    assert episode.summary.score == episode.steps["reward"].sum() > 0
    assert [frame[0, 0] for frame in episode.frames((84, 84))] == list(range(100, 111))


def test_recording_needs_no_torch_and_appends_new_episodes(catch_bundle, tmp_path):
    command = ("demos", "record", catch_bundle, "--env", CATCH, "--episodes", 8, "--out", "a.demos")
    cli_json(*command, cwd=tmp_path, without=["torch"])
    first = read_episodes("a.demos")
    cli_json(*command, cwd=tmp_path, without=["torch"])
    info = cli_json("demos", "info", cwd=tmp_path, without=["torch"])
    assert read_episodes("a.demos")[:8] == first != read_episodes("a.demos")[8:]
    assert sum(info["actions"].values()) == sum(e["transitions"] for e in info["episodes"]) == 80
    assert np.mean([each["score"] for each in info["episodes"]]) > 0.7
    with pytest.raises(EdgeqError, match="choose another --out"):
        edgeq.record_demos(catch_bundle, env=CATCH, delay=1, out="a.demos")
    with pytest.raises(EdgeqError, match="would be lost"):
        edgeq.import_demos("a.demos", out="a.demos")


def test_noise_is_executed_while_the_models_actions_are_recorded(catch_bundle, tmp_path):
    options = ("--env", CATCH, "--episodes", 30, "--noise", 1, "--out", "a.demos")
    cli_json("demos", "record", catch_bundle, *options, cwd=tmp_path)
    file, policy = DemoFile(Path("a.demos")), edgeq.Policy.load(catch_bundle, precision="fp32")
    assert np.mean([each.score for each in file.summaries]) < 0.3
    for episode in map(file.read, range(30)):
        policy.reset()
        chosen = [policy.act(frame) for frame in episode.frames((84, 84))]
        assert episode.steps["action"].tolist() == chosen[:-1]
    with pytest.raises(EdgeqError, match="noise requires a model"):
        edgeq.record_demos(random=True, env=CATCH, noise=0.1)
    with pytest.raises(EdgeqError, match="noise must be from 0 to 1"):
        edgeq.record_demos(catch_bundle, env=CATCH, noise=float("nan"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_recording_keeps_its_finished_episodes(signal_number, tmp_path):
    arguments = ("--random", "--env", CATCH, "--episodes", 10**6, "--out", "a.demos")
    process = start("demos", "record", *arguments, cwd=tmp_path)
    wait_for(lambda: Path("a.demos").exists() and Path("a.demos").stat().st_size > 20_000, process)
    process.send_signal(signal_number)
    process.communicate()
    saved = read_episodes("a.demos")
    assert len(saved) >= 5
    edgeq.record_demos(random=True, env=CATCH, episodes=1, out="a.demos")
    assert read_episodes("a.demos")[:-1] == saved


def test_a_corrupt_file_is_read_correctly_or_rejected():
    edgeq.record_demos(random=True, env=CATCH, episodes=3, out="good.demos")
    good, data, rejected_count = read_episodes("good.demos"), Path("good.demos").read_bytes(), 0
    rng = np.random.default_rng(0)
    for offset in rng.integers(1024, len(data), size=200):
        flipped = data[:offset] + bytes([data[offset] ^ 1 << rng.integers(8)]) + data[offset + 1 :]
        for corrupted in (flipped, data[:offset]):
            Path("bad.demos").write_bytes(corrupted)
            try:
                assert read_episodes("bad.demos") == good
            except EdgeqError:
                rejected_count += 1
    assert rejected_count > 200


def test_a_large_file_streams_into_a_small_buffer():
    recorder = EpisodeRecorder(
        (rng := np.random.default_rng(0)).integers(9, size=(84, 84), dtype=np.uint8)
    )
    for _ in range(500):
        recorder.add(rng.integers(9, size=(84, 84), dtype=np.uint8), 0, 0, terminal=False)
    with open("large.demos", "wb") as file:
        (writer := DemoWriter(file)).describe(Task("x", ("a",), (84, 84)), imported=True)
        for episode in [recorder.finish("noise", "random", 500)] * 20:
            writer.add(episode)
    tracemalloc.start()
    file, replay = DemoFile(Path("large.demos")), ReplayBuffer(100)
    for index in range(20):
        file.read(index).add_to(replay, clip_rewards=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6 < 25e6 < Path("large.demos").stat().st_size


def test_keys_follow_the_names_of_the_actions():
    table = keyboard.build_key_table(open_envs("SpaceInvaders").task)
    assert (table[frozenset()], table[frozenset(["left", "space"])]) == (0, 5)
    table = keyboard.build_key_table(Task("", ("STRAIGHT", "STOP", "left", "UPDATE"), ()))
    assert {tuple(keys): n for keys, n in table.items()} == {
        (): 1,
        ("1",): 0,
        ("left",): 2,
        ("2",): 3,
    }


def test_keyboard_recording_keeps_the_current_episode_on_escape(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    down, up, left, right = pygame.KEYDOWN, pygame.KEYUP, pygame.K_LEFT, pygame.K_RIGHT
    script = {3: [(down, left)], 5: [(up, left)], 6: [(down, right), (up, right)]}
    script |= {10: [(down, right)], 12: [(down, pygame.K_ESCAPE)]}
    pixels, flip = [], pygame.display.flip

    def flip_and_post_keys():
        flip()
        pixels.append(pygame.display.get_surface().get_at((0, 400))[:3])
        for kind, key in script.get(len(pixels), []):
            pygame.event.post(pygame.event.Event(kind, key=key))

    monkeypatch.setattr(pygame.display, "flip", flip_and_post_keys)
    edgeq.record_demos(keyboard=True, env=RIG, hz=1000, out="me.demos")
    file = DemoFile(Path("me.demos"))
    assert [file.read(n).steps["action"].tolist() for n in (0, 1)] == [[1, 1, 0, 2, 0], [2, 2]]
    assert file.material.player == "human"
    assert Path("rig.log").read_text().split()[-2:] == ["HOLD", "closed"]
    assert pixels[0][2] >= 90


def test_a_missing_display_or_extra_is_reported(tmp_path, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    command = ("demos", "record", "--keyboard", "--env", CATCH)
    assert "cannot open a window" in cli(*command, cwd=tmp_path).stderr
    assert "keyboard extra" in cli(*command, cwd=tmp_path, without=["pygame"]).stderr
    assert "minari extra" in cli("demos", "export", cwd=tmp_path, without=["minari"]).stderr
    assert not Path("runs").exists()


@pytest.fixture
def minari_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def test_a_minari_export_round_trips(minari_store):
    edgeq.record_demos(random=True, env="Breakout", episodes=2, out="mine.demos")
    dataset = minari.load_dataset(edgeq.export_demos().dataset_id)
    scores = [each.score for each in DemoFile(Path("mine.demos")).summaries]
    assert [episode.rewards.sum() for episode in dataset] == scores
    assert (dataset[0].terminations.sum(), dataset[0].infos["life_lost"].sum()) == (1, 4)
    edgeq.import_demos("edgeq/mine-v0", out="back.demos")
    assert sorted(map(repr, read_episodes("back.demos"))) == sorted(
        map(repr, read_episodes("mine.demos"))
    )
    with pytest.raises(EdgeqError, match="already has"):
        edgeq.export_demos("mine.demos")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("env", "env_option", "expected_error"),
    [
        ("fake_envs:OffsetCatch-v0", "fake_envs:OffsetCatch-v0", None),
        ("ale_py:ALE/Pong-v5", None, None),
        ("fake_envs:OffsetCatch-v0", None, "with --env"),
        ("fake_envs:OffsetCatch-v0", "Pong", "has the actions"),
        ("ale_py:PongNoFrameskip-v4", None, "frame skip of 1"),
    ],
)
def test_a_dataset_that_minari_made_is_imported(minari_store, env, env_option, expected_error):
    env = gymnasium.make(env)
    images, actions = [env.reset(seed=0)[0]], [env.action_space.start + n for n in (0, 2, 1)]
    images += [env.step(action)[0] for action in actions]
    ends = {"terminations": [False, False, True], "truncations": [False] * 3}
    episode = EpisodeBuffer(observations=images, actions=actions, rewards=[0, 7, 1], **ends)
    minari.create_dataset_from_buffers("theirs-v0", [episode], env, jpeg_encoding=False)
    if expected_error:
        with pytest.raises(EdgeqError, match=expected_error):
            edgeq.import_demos("theirs-v0", env=env_option)
        return
    [(_, steps, frames)] = read_episodes(
        edgeq.import_demos("minari/theirs-v0", env=env_option, color=False).path
    )
    assert [step[:3] for step in steps] == [(0, 0, 0), (7, 2, 0), (1, 1, 2)]
    assert frames == np.stack([to_frame(each, shape=(84, 84)) for each in images]).tobytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_atari_dataset_keeps_its_sticky_probability_and_warns_about_jpeg(minari_store, caplog):
    env = gymnasium.make("ale_py:ALE/Pong-v5", repeat_action_probability=0.0)
    images, ends = [env.reset(seed=0)[0], env.step(0)[0]], {"terminations": [True]}
    episode = EpisodeBuffer(
        observations=images, actions=[0], rewards=[0], truncations=[False], **ends
    )
    minari.create_dataset_from_buffers("theirs-v0", [episode], env)
    assert edgeq.import_demos("theirs-v0").protocol.endswith("sticky 0")
    assert "JPEG" in caplog.text
