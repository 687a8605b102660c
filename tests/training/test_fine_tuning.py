from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CATCH, load_checkpoint

import edgeq
from edgeq import EdgeqError
from edgeq.config.presets import PRESETS
from edgeq.config.settings import Settings
from edgeq.inference.loading import load_model
from edgeq.models.loss import td_loss
from edgeq.replay.factory import create_replay
from edgeq.rl.demonstrations import DemoBuffer
from edgeq.rl.trainer import Counters, Trainer
from edgeq.storage.demo_file import DemoFile


@pytest.fixture(scope="module")
def experience(catch_bundle, tmp_path_factory):
    loop = tmp_path_factory.mktemp("experience") / "loop"
    edgeq.run(catch_bundle, learn=True, env=CATCH, steps=200, update_every=200, out=loop)
    return edgeq.import_demos(loop, out=loop.with_suffix(".demos")).path


def get_weights(path):
    return load_model(Path(path)).graphs["policy"].values()


def test_a_run_begins_with_the_weights_values_and_inputs_of_init(catch_bundle, catch_run):
    start = load_model(catch_bundle)
    edgeq.train(CATCH, init=catch_bundle, steps=64, out="run")
    model = load_model(Path("run"))
    np.testing.assert_equal(get_weights("run"), get_weights(catch_bundle))
    assert (model.task, model.reward_scale) == (start.task, start.reward_scale)
    assert (model.settings.augment, model.settings.explore_steps) == (False, 0)

    assert edgeq.train(CATCH, init=catch_bundle, steps=128, out="run").updates > 0
    with pytest.raises(EdgeqError, match="leave out --init"):
        edgeq.train(CATCH, init="run", steps=256, out="run")
    with pytest.raises(EdgeqError, match="has state 'stack'"):
        edgeq.train(CATCH, init=catch_run, state="diff")


def test_experience_without_an_environment_is_learned_offline(
    catch_bundle, experience, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.delattr("edgeq.envs.factory.EnvFactory.open")
        options = {"rounds": 2, "round_updates": 20, "batch_size": 16}
        result = edgeq.train(init=catch_bundle, demos=experience, **options)
    assert (result.method, result.steps, result.updates) == ("offline", 0, 40)
    checkpoint, _ = load_checkpoint(result.path)
    np.testing.assert_equal(get_weights(result.path), checkpoint.load_arrays("weights"))
    assert edgeq.evaluate(result.path, env=CATCH, episodes=20).mean > 0.5


def test_experience_has_no_margin_loss_and_is_never_outperformed(experience):
    demos, settings = DemoFile(experience), Settings(copies=1, buffer=400)
    spec = demos.task.observation_spec
    trainer = Trainer(settings, spec, create_replay(settings, spec), None, Counters())
    trainer.keep(DemoBuffer(demos, settings))
    batch = trainer.sample()
    assert (batch.ids < 0).all()
    assert not batch.demonstrated.any()
    assert not trainer.demos.is_outperformed_by([1e9] * 100)


def test_only_the_offline_loss_lowers_an_untried_action_that_leads():
    gradients = []
    for preset in ("fast", "offline"):
        q_values, one = torch.tensor([[0.0, 1.0, -5.0]], requires_grad=True), torch.ones(1)
        batch = q_values, torch.tensor([0]), one, 0 * one, q_values.detach(), one, None
        td_loss(PRESETS[preset], lambda x: x, lambda x: x, batch)[0].backward()
        gradients.append(q_values.grad[0, 1:].tolist())
    assert gradients == [[0, 0], pytest.approx([0.1, 0], abs=1e-4)]
