"""Outside Atari, learning maximizes the unclipped expected return, in any unit."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CATCH, CHEAP, in_process, load_checkpoint
from released import RELEASED_CATCH, unpack
from robot_envs import Corridor

import edgeq
from edgeq import EdgeqError
from edgeq.config.presets import get_preset
from edgeq.config.settings import Settings
from edgeq.envs.factory import open_envs
from edgeq.inference.loading import load_incumbent
from edgeq.models.loss import td_loss
from edgeq.online.learner import OnnxLearner
from edgeq.online.options import LoopOptions
from edgeq.replay.factory import create_replay
from edgeq.rl.reward_scale import widen_action_gap
from edgeq.rl.trainer import Counters, Trainer
from edgeq.specs import DQN_FRAMES
from edgeq.storage.bundle import read_bundle, write_bundle
from edgeq.storage.loop_directory import LoopDirectory
from edgeq.storage.run_directory import RunDirectory
from edgeq.training.warm_up import warm_up

SHORT = {"copies": 16, "learning_starts": 400, "explore_steps": 800, "batch_size": 16} | CHEAP
FRAME = np.zeros((84, 84), np.uint8)


def test_a_distant_large_reward_is_preferred_to_a_quick_large_penalty():
    env = "robot_envs:Corridor-v0"
    result = edgeq.train(env, steps=3000, **SHORT | {"target_period": 20})
    assert edgeq.evaluate(env=env, episodes=1, epsilon=0).mean == Corridor.BEST_RETURN
    assert set(load_checkpoint(result.path)[1].get_rewards()) == {-100, -1, 100}


def test_the_unit_of_reward_changes_only_the_stored_scale():
    """The units are powers of two, so that scaling is exact."""
    small, large = (
        RunDirectory(edgeq.train(f"robot_envs:{name}Corridor-v0", steps=560, **SHORT).path).read()
        for name in ("Milli", "Kilo")
    )
    assert large.reward_scale == small.reward_scale * 2**20
    np.testing.assert_equal(small.graphs["policy"].values(), large.graphs["policy"].values())


@pytest.mark.parametrize(("is_atari", "is_unbiased"), [(False, True), (True, False)])
def test_the_loss_is_minimal_at_the_mean_of_a_rare_penalty(is_atari, is_unbiased):
    settings = get_preset("fast", is_atari=is_atari).changed({"copies": 1, "discount": 0})
    replay, counters = create_replay(settings, DQN_FRAMES), Counters()
    for reward in (0, *[1] * 49, -100):
        replay.add(FRAME, 0, reward)
    trainer, gradients = Trainer(settings, DQN_FRAMES, replay, None, counters), []
    for _ in range(300):
        batch = trainer.sample()
        value = torch.tensor([[-1.02 / (counters.reward_scale or 1)]], requires_grad=True)
        inputs = (batch.actions, batch.returns, batch.discounts, batch.importance)
        actions, returns, discounts, importance = map(torch.from_numpy, inputs)
        values = value.expand(len(actions), 1)
        tensors = (values, actions, returns, discounts, values, importance, None)
        loss, errors = td_loss(settings, lambda q: q, lambda q: q, tensors)
        trainer.prioritize(batch, errors.numpy())
        gradients.append(torch.autograd.grad(loss, value)[0].item())
    standard_errors = abs(np.mean(gradients)) / np.std(gradients) * len(gradients) ** 0.5
    assert (standard_errors < 3) == is_unbiased


def test_the_scale_waits_for_the_first_nonzero_reward_and_then_stays():
    settings = get_preset("fast", is_atari=False).changed({"copies": 1, "n_step": 1})
    trainer = Trainer(
        settings,
        DQN_FRAMES,
        replay := create_replay(settings, DQN_FRAMES),
        None,
        counters := Counters(),
    )
    for reward, scale in ((0, None), (0, None), (-500, 500), (7, 500)):
        replay.add(FRAME, 0, reward)
        if len(replay):
            assert np.abs(trainer.sample().returns).max() == (scale is not None)
        assert counters.reward_scale == scale


@pytest.mark.parametrize(
    ("gap", "rewards", "expected"),
    [
        (0.3, [0, 0, 5, -5], 0.3),
        (0.3, [1, 1, 1, -3], 1 - 0.7 / 3),
        (0.3, [-0.4] * 94 + [3] * 6, 0.3),
        (0.3, [1] * 99 + [-100], 0.95),
        (0.99, [1] * 99 + [-100], 0.99),
        (0, [1] * 99 + [-100], 0),
    ],
)
def test_only_rare_large_penalties_widen_the_action_gap(gap, rewards, expected):
    assert widen_action_gap(gap, np.float32(rewards)) == pytest.approx(expected)


def test_the_widened_gap_reaches_the_loss_and_survives_a_resume_and_fine_tuning(monkeypatch):
    def record_gap(settings, *arguments):
        gaps.append(settings.action_gap)
        return td_loss(settings, *arguments)

    gaps = []
    monkeypatch.setattr("edgeq.training.learner.td_loss", record_gap)
    for steps in (416, 432):
        edgeq.train("robot_envs:Corridor-v0", steps=steps, out="run", **SHORT)
    edgeq.train("robot_envs:Corridor-v0", steps=416, init="run", **SHORT)
    assert gaps == [0.95] * 3


def test_the_device_gets_the_trained_gap_if_it_is_the_wider_one(catch_bundle):
    bundle, gaps = read_bundle(catch_bundle), []
    for trained_gap in (bundle.action_gap, 0.95):
        write_bundle(replace(bundle, action_gap=trained_gap), path := Path(f"{trained_gap}.edgeq"))
        learner = OnnxLearner.of(read_bundle(path), LoopOptions().settings(bundle.settings))
        gaps.append(learner._scalars["action_gap"])
    assert [bundle.action_gap, *gaps] == pytest.approx([0.3, 0.7, 0.95])


def test_the_bundle_and_the_device_keep_the_scale_and_the_loss(catch_bundle):
    bundle = read_bundle(catch_bundle)
    assert (bundle.reward_scale, bundle.settings.huber) == (1, False)
    with edgeq.OnlineAgent(catch_bundle, out="loop", buffer=100) as agent:
        for _ in range(80):
            agent.step(FRAME, 40)
    assert load_incumbent(LoopDirectory(Path("loop"))).reward_scale == 1
    assert agent.counters.td_error > 1  # clipped rewards would leave it lower


def test_atari_and_stored_runs_keep_their_clipping():
    unpack("release-0.2.0.tar.xz")
    edgeq.train(RELEASED_CATCH, out="run", steps=302)
    edgeq.train("pong", out="pong", steps=2, copies=1)
    for model in (RunDirectory(Path(name)).read() for name in ("run", "pong")):
        assert (model.settings.clip_rewards, model.settings.huber) == (True, True)
        assert model.reward_scale is None


@pytest.mark.parametrize("learning_rate", [1e30, 1e3])
def test_divergence_in_pretraining_leaves_the_last_checkpoint(learning_rate, monkeypatch):
    edgeq.record_demos(random=True, env=CATCH, episodes=3, out="play.demos")
    monkeypatch.setattr("edgeq.training.run_state.RunState.is_save_due", True)
    with pytest.raises(EdgeqError, match="diverged"):
        edgeq.train(CATCH, demos="play.demos", out="run", learning_rate=learning_rate, **SHORT)
    assert load_checkpoint("run")[0].read_counters().updates == 0
    assert (
        np.abs(RunDirectory(Path("run")).read().graphs["policy"].values()["hidden.bias"]).max() < 1
    )


def test_random_play_is_scored_on_whole_episodes_that_outlast_each_copys_share():
    name = "robot_envs:SimulatedRover-v0"
    envs = open_envs(name, 32)
    scores = warm_up(envs, lambda copies: open_envs(name, copies), Settings()).scores
    envs.close()
    assert len(scores) == 20
    assert np.mean(scores) == pytest.approx(100 / 3, abs=3)


def test_train_eval_and_export_show_the_warm_ups_score(catch_run, catch_export):
    scores = RunDirectory(catch_run).read().random_scores
    assert np.mean(scores) == pytest.approx(-0.6, abs=0.15)  # one landing column of five
    assert catch_export.random_scores == scores
    for command in (("train", "--out", catch_run), ("eval", catch_export.path)):
        assert (
            f"Random play: {np.mean(scores):.3g} ±" in in_process(*command, "--env", CATCH).stdout
        )
    assert json.loads(in_process(*command, "--env", CATCH, "--json").stdout)["random_scores"]
