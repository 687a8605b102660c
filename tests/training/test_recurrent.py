"""The recurrent network, from replay's sequences to `Policy`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from fake_envs import Cue
from helpers import QUICK

import edgeq
from edgeq import EdgeqError, Policy
from edgeq.cli import summaries
from edgeq.envs.preprocessing import to_frame
from edgeq.models.network import QNetwork
from edgeq.storage.bundle import read_bundle

CUE = "fake_envs:Cue-v0"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recurrent")
    edgeq.train(CUE, state="recurrent", depth=6, steps="4k", out=directory / "run", **QUICK)
    return edgeq.export(directory / "run", int8=True, env=CUE, out=directory / "cue.edgeq").path


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_it_remembers_a_cue_that_it_saw_several_frames_ago(bundle, precision):
    assert edgeq.evaluate(bundle, env=CUE, episodes=60, precision=precision).mean > 0.9


def test_a_frame_at_a_time_gives_the_values_that_training_gets_from_a_window(bundle):
    model, env = read_bundle(bundle), Cue()
    network = QNetwork(model.settings, model.task.observation_spec, model.task.action_spec)
    network.load_state_dict(
        {k: torch.tensor(v) for k, v in model.graphs["policy"].values().items()}
    )
    policy = Policy.load(bundle, "fp32")
    for seed in range(4):
        images = [env.reset(seed=seed)[0], *(env.step(0)[0] for _ in range(5))]
        frames = np.stack([to_frame(image, shape=(84, 84)) for image in images])
        expected = network(torch.from_numpy(frames)[:, None]).detach()
        policy.reset()
        stepped = [policy.q_values(image) for image in images]
        np.testing.assert_allclose(stepped, expected, atol=1e-4)


def test_the_device_acts_with_it_and_refuses_to_learn_by_name(bundle, monkeypatch):
    assert np.mean(edgeq.run(bundle, env=CUE, steps=200).scores) > 0.8
    assert edgeq.doctor(bundle).healthy
    with pytest.raises(EdgeqError, match="recurrent model acts on the device but cannot learn"):
        edgeq.run(bundle, env=CUE, learn=True)
    assert not Path("runs").exists()
    profile = edgeq.profile(bundle, updates=2)
    (row,) = profile.rows
    assert (row["update_ms"], row["transitions"]) == (None, 0)
    assert f"{row['act_us']['p50']:.0f} / " in summaries.format_profile(profile)
