import itertools
from contextlib import closing
from dataclasses import replace

import cv2
import gymnasium
import numpy as np
import pytest
from fake_envs import Catch
from gymnasium.wrappers import AtariPreprocessing

from edgeq import EdgeqError
from edgeq.envs.atari import AtariEnvs
from edgeq.envs.factory import open_envs, open_task_env
from edgeq.envs.preprocessing import to_frame
from edgeq.rl.acting import RandomStream, create_rng, generate_random_steps
from edgeq.rl.evaluation import ReturnTracker, score_episodes

SEED = np.array([0])


@pytest.mark.parametrize("game", ["Pong", "SpaceInvaders", "Breakout"])
def test_the_native_path_equals_gymnasiums_preprocessing(game):
    raw = gymnasium.make(f"{game}NoFrameskip-v4")
    reference = AtariPreprocessing(raw, noop_max=0)
    native = AtariEnvs(
        game,
        raw.spec.kwargs["game"],
        1,
        sticky=0,
        max_noops=0,
        threads=1,
        renders=False,
        max_pool=True,
    )
    reference.reset(seed=0)
    native.reset(SEED)
    lives, terminal_count, score = raw.unwrapped.ale.lives(), 0, 0
    for action in np.random.default_rng(0).integers(raw.action_space.n, size=3000):
        frame, reward, terminated, _, info = reference.step(action)
        step = native.step(np.array([action]))
        assert (step.rewards[0], step.last[0]) == (reward, terminated)
        assert step.terminal[0] == (terminated or info["lives"] < lives)
        lives, terminal_count, score = (
            info["lives"],
            terminal_count + step.terminal[0],
            score + reward,
        )
        if terminated:
            break
        assert np.abs(step.frames[0].astype(int) - frame).max() <= 1
    assert terminated
    assert terminal_count == {"Pong": 1, "SpaceInvaders": 3, "Breakout": 5}[game]
    assert native.step(np.array([1])).first[0]


@pytest.mark.parametrize("size", [(210, 160), (84, 84), (480, 640), (100, 85), (42, 21), (48, 40)])
def test_frames_match_opencv(size):
    image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    expected = cv2.resize(gray, (84, 84), interpolation=cv2.INTER_AREA)
    assert np.abs(to_frame(image, shape=(84, 84)).astype(int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("name", "protocol"),
    [
        ("pong", "Pong, skip 4, up to 30 no-ops, sticky 0"),
        ("space-invaders", "SpaceInvaders, skip 4, up to 30 no-ops, sticky 0"),
        ("Ms. Pac-Man", "MsPacman, skip 4, up to 30 no-ops, sticky 0"),
        ("ALE/Pong-v5", "ALE/Pong-v5, skip 4, up to 0 no-ops, no pooling, sticky 0.25"),
        ("PongNoFrameskip-v4", "PongNoFrameskip-v4, skip 4, up to 30 no-ops, sticky 0"),
    ],
)
def test_a_name_implies_its_protocol(name, protocol):
    with closing(open_envs(name)) as envs:
        assert str(envs.task) == protocol


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Brakeout", "did you mean 'Breakout'"),
        ("CartPole-v1", "does not observe images"),
        ("Pendulum-v1", "add --render"),
        ("no_such_module:Thing-v0", "No module named"),
        ("fake_envs:Nothing-v0", "doesn't exist"),
        ("a:b:c", "module:Id"),
        (":Catch-v0", "module:Id"),
        ("fake_envs.py:Catch-v0", "module:Id"),
    ],
)
def test_an_unusable_environment_is_named(name, message):
    with pytest.raises(EdgeqError, match=message):
        open_envs(name)


def test_a_model_is_rejected_in_an_environment_with_other_actions():
    with pytest.raises(EdgeqError, match="trained with the actions"):
        open_task_env(open_envs("pong").task, "breakout")


def test_an_episode_return_is_unclipped_and_spans_lost_lives():
    tracker, total, lives_lost = ReturnTracker(1), 0, 0
    for _, step in generate_random_steps(open_envs("SpaceInvaders"), np.random.default_rng(0)):
        total, lives_lost = total + step.rewards[0], lives_lost + step.terminal[0]
        if len(scores := tracker.add_step(step)):
            break
    assert (scores.tolist(), lives_lost) == ([total], 3)
    assert total % 5 == 0 < total


def test_a_breakout_policy_that_never_fires_still_finishes(monkeypatch):
    monkeypatch.setattr("edgeq.envs.atari.MAX_EPISODE_FRAMES", 2000)
    rng, noop_values = np.random.default_rng(0), np.array([[1.0, 0, 0, 0]])
    result = score_episodes(open_envs("Breakout"), lambda *_: noop_values, 1, 1, rng, epsilon=0)
    assert result.scores == [0]


def test_adjacent_seeds_share_no_episode_seed():
    seeds = [create_rng(s, p).integers(2**31 - 1, size=16) for s in (0, 1) for p in RandomStream]
    assert len(np.unique(seeds)) == np.size(seeds)


def step_echo_env(actions, **shifts):
    envs = open_envs("fake_envs:Echo-v0", 1, shifts)
    envs.reset(SEED)
    return [envs.step(np.array([action])) for action in actions]


def test_a_time_limit_keeps_its_last_frame_and_is_not_terminal():
    *_, truncated, restart = step_echo_env([1] * 11)
    assert (truncated.last[0], truncated.terminal[0], truncated.frames[0, 0, 0]) == (
        True,
        False,
        110,
    )
    assert (restart.first[0], restart.rewards[0], restart.frames[0, 0, 0]) == (True, 0, 100)


def test_a_delay_counts_steps_and_does_not_cross_episodes():
    rewards = [step.rewards[0] for step in step_echo_env([1, 2, 3] * 5, delay=2)]
    assert rewards == [0, 0, 1, 2, 3, 1, 2, 3, 1, 2, 0, 0, 0, 3, 1]


def test_sticky_actions_repeat_the_last_one_at_the_given_rate():
    actions = np.random.default_rng(0).integers(4, size=4000)
    steps = zip(actions[1:], itertools.pairwise(step_echo_env(actions, sticky=0.25)), strict=True)
    changes = [(a, b.rewards[0], s.rewards[0]) for a, (b, s) in steps if not s.first[0]]
    assert all(applied in (chosen, before) for chosen, before, applied in changes)
    repeated = [applied == before for chosen, before, applied in changes if chosen != before]
    assert np.mean(repeated) == pytest.approx(0.25, abs=0.03)


def test_brightness_saturates_and_flicker_blanks():
    assert [s.frames.max() for s in step_echo_env([0] * 7, brightness=150)][3:] == [
        254,
        255,
        255,
        255,
    ]
    blank = [not step.frames.any() for step in step_echo_env([0] * 2000, flicker=0.5)]
    assert np.mean(blank) == pytest.approx(0.5, abs=0.04)


def test_actions_that_do_not_start_at_zero_are_offset():
    envs = open_envs("fake_envs:OffsetCatch-v0")
    envs.reset(SEED)
    envs.step(np.array([2]))
    assert envs.task.actions == ("-1", "0", "1")
    assert envs.get_image()[-1, 3 * 8].tolist() == [60, 200, 60]


@pytest.mark.parametrize("name", ["Breakout", "fake_envs:NoisyCatch-v0"])
def test_a_step_is_not_mutated_by_later_steps(name):
    rollout = itertools.islice(generate_random_steps(open_envs(name), np.random.default_rng(0)), 40)
    for step, snapshots in [(step, [field.copy() for field in step]) for _, step in rollout]:
        np.testing.assert_equal(list(step), snapshots)


@pytest.mark.parametrize("name", [None, "Pong", " pong"])
def test_a_models_shifts_apply_under_any_spelling_of_its_environment(name):
    assert open_task_env(open_envs("pong", 1, {"delay": 1}).task, name).task.shifts.delay == 1


def test_only_scoring_adds_a_missing_time_limit(monkeypatch):
    monkeypatch.setattr("edgeq.envs.construction.MAX_EPISODE_FRAMES", 2)
    for scored in (False, True):
        envs = open_envs("fake_envs:Catch-v0", scored=scored)
        envs.reset(SEED)
        assert [envs.step(np.array([0])).last[0] for _ in range(2)] == [False, scored]


@pytest.mark.parametrize("game", ["Pong", "AirRaid", "Carnival"])
def test_an_atari_task_has_the_screen_size_of_its_rom(game):
    images = gymnasium.make(f"ale_py:ALE/{game}-v5").observation_space
    assert open_envs(game).task.picture_shape == images.shape


def test_a_random_policy_takes_no_forbidden_action():
    task = replace(open_envs("fake_envs:Catch-v0").task, forbidden=("1",))
    steps = generate_random_steps(open_task_env(task, task.env), np.random.default_rng(0))
    assert {int(actions[0]) for actions, _ in itertools.islice(steps, 100)} == {0, 2}


def test_a_users_own_id_for_the_emulator_keeps_its_settings():
    settings = {"game": "pong", "full_action_space": True}
    gymnasium.register("WidePong-v0", "ale_py.env:AtariEnv", kwargs=settings)
    assert len(open_envs("WidePong-v0").task.actions) == 18
    assert len(open_envs("Pong").task.actions) == 6


def test_a_single_instance_environment_gets_advice_to_set_copies():
    def raise_busy():
        raise OSError("the camera is busy")

    openers = iter([Catch, raise_busy])
    gymnasium.register("Single-v0", lambda: next(openers)())
    with pytest.raises(EdgeqError, match=r"camera is busy.*add --set copies=1$"):
        open_envs("Single-v0", 2)


def test_a_v5_id_shows_gymnasiums_unpooled_frames_and_a_stored_model_keeps_its_pooling():
    name = "ALE/SpaceInvaders-v5"
    stored = replace(open_envs(name).task, pooled_pictures=2)
    reference = gymnasium.make(name, repeat_action_probability=0, obs_type="grayscale")
    unpooled, pooled = open_envs(name, 1, {"sticky": 0}), open_task_env(stored, name, {"sticky": 0})
    reference.reset(seed=0)
    errors = []
    for envs in (unpooled, pooled):
        envs.reset(np.array([0]))
    for _ in range(80):
        expected = to_frame(reference.step(1)[0], shape=(84, 84)).astype(int)
        frames = [envs.step(np.array([1])).frames[0] for envs in (unpooled, pooled)]
        errors.append([np.abs(frame - expected).max() for frame in frames])
    unpooled_error, pooled_error = np.max(errors, axis=0)
    assert unpooled_error <= 1 < 20 < pooled_error
    assert "no pooling" in str(unpooled.task)
