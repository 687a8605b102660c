"""Distillation from Stable-Baselines3, against that library's own networks and frame stacks."""

import base64
import io
import itertools
import json
import pickle
import zipfile
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from fake_envs import Catch
from gymnasium import spaces
from helpers import CATCH, in_process
from scripted_envs import CountingEnv, ScriptedEnv, register_env
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

import edgeq
from edgeq import EdgeqError
from edgeq.config.settings import Settings
from edgeq.envs.base import Step
from edgeq.envs.factory import open_envs
from edgeq.inference.loading import load_model
from edgeq.rl.acting import FrameWindow, create_rng, generate_random_steps
from edgeq.training.expert_stacks import StackFormat
from edgeq.training.experts import find_expert
from edgeq.training.sb3_agents import read_sb3_file, wrap_sb3_model
from edgeq.training.sb3_teacher import Sb3Teacher, fit_state_values

SMALL = {"features_extractor_kwargs": {"features_dim": 16}}
STEERING = spaces.Box(-1, 1, (2,))


def create_model(algorithm=PPO, policy="CnnPolicy", env=None, actions=None, **policy_kwargs):
    env = env or Catch()
    env.action_space = actions or env.action_space
    options = {"n_steps": 64} if algorithm is PPO else {"buffer_size": 1}
    return algorithm(policy, env, policy_kwargs=policy_kwargs, device="cpu", seed=0, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": DQN, **SMALL},
        {"algorithm": DQN, "policy": "MlpPolicy", "net_arch": [8] * 6},
        {"net_arch": {"pi": [8], "vf": [4, 4]}, "share_features_extractor": False, **SMALL},
        {"actions": STEERING, "net_arch": [8], "activation_fn": torch.nn.ELU, **SMALL},
    ],
    ids=["dqn", "dqn-mlp", "ppo-separate-critic", "ppo-continuous"],
)
def test_a_zip_and_its_object_give_the_librarys_actions_and_values(options):
    model = create_model(**options)
    for parameter in model.policy.parameters():  # so that actions vary
        parameter.data.normal_(std=0.1 if parameter.ndim > 1 else 1e-3)
    model.save("agent.zip")
    images = np.random.default_rng(0).integers(256, size=(16, 3, 48, 40), dtype=np.uint8)
    images //= np.arange(1, 17, dtype=np.uint8)[:, None, None, None]
    with torch.no_grad():
        critic = getattr(model.policy, "q_net", None) or model.policy.predict_values
        expected_values = critic(torch.from_numpy(images)).amax(dim=1)
    agents = read_sb3_file(Path("agent.zip")), wrap_sb3_model(model)
    assert agents[0].identity == agents[1].identity == find_expert("agent.zip").identity
    for agent in agents:
        actions = agent.predict(images)[0]
        actions = actions.clip(-1, 1) if "actions" in options else actions
        np.testing.assert_allclose(actions, model.predict(images, deterministic=True)[0], atol=1e-5)
        np.testing.assert_allclose(agent.evaluate(images)[1], expected_values, rtol=1e-4)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def rewrite_zip(path, change):
    with zipfile.ZipFile("agent.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(data := json.loads(members["data"]), members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"data": json.dumps(data)}).items():
            archive.writestr(name, content)
    return Path(path)


def test_no_pickle_in_a_zip_is_run():
    create_model(**SMALL).save("agent.zip")
    torch.save(Payload(), tensors := io.BytesIO())

    def plant_in_json(data, members):
        for value in data.values():
            if isinstance(value, dict) and ":serialized:" in value:
                value[":serialized:"] = base64.b64encode(pickle.dumps(Payload())).decode()
        for name in ("pytorch_variables.pth", "policy.optimizer.pth"):
            members[name] = tensors.getvalue()

    read_sb3_file(rewrite_zip("json.zip", plant_in_json))
    rewrite_zip(
        "tensors.zip", lambda _, members: members.update({"policy.pth": tensors.getvalue()})
    )
    result = in_process("distill", "tensors.zip", "--env", CATCH)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "holds more than tensors" in result.stderr
    assert not Path("ran").exists()
    pickle.loads(pickle.dumps(Payload()))
    assert Path("ran").exists()  # the payload works


@pytest.mark.parametrize(
    ("shape", "options", "depth", "is_channels_first"),
    [
        ((48, 64, 3), {}, 2, True),
        ((48, 64, 3), {"pixel_format": "BGR", "frame_size": "32x32"}, 3, False),
        ((48, 64, 1), {}, 3, True),
    ],
)
def test_a_state_becomes_the_librarys_frame_stack(shape, options, depth, is_channels_first):
    reference = VecFrameStack(DummyVecEnv([lambda: CountingEnv(shape)]), depth)
    reference = VecTransposeImage(reference) if is_channels_first else reference
    envs = open_envs(register_env(lambda: CountingEnv(shape)), 1, options)
    stack = StackFormat.of(reference.observation_space.shape, envs.task)
    window = FrameWindow(1, 4, envs.task.observation_spec)
    expected = reference.reset()
    for actions, step in itertools.islice(generate_random_steps(envs, create_rng(0, 0)), 8):
        state = window.push(step.frames, actions, step.first)
        if not step.last[0]:  # the library has then reset already
            np.testing.assert_allclose(stack.build(state).astype(int), expected, atol=1)
            expected = reference.step(actions)[0]


def test_a_stack_with_its_own_axis_repeats_the_first_image():
    reference = gymnasium.wrappers.FrameStackObservation(CountingEnv((48, 64, 3)), 3)
    envs = open_envs(register_env(lambda: CountingEnv((48, 64, 3))))
    stack = StackFormat.of(reference.observation_space.shape, envs.task)
    window = FrameWindow(1, 4, envs.task.observation_spec)
    expected = reference.reset()[0]
    for actions, step in itertools.islice(generate_random_steps(envs, create_rng(0, 0)), 2):
        actual = stack.build(window.push(step.frames, actions, step.first))
        np.testing.assert_allclose(actual[0].astype(int), expected, atol=1)
        expected = reference.step(0)[0]


@pytest.mark.parametrize("terminates", [True, False])
def test_the_fit_recovers_returns_from_a_critic_in_other_units(terminates):
    """Rewards follow a cycle of 8. A time limit after 7 steps must not bias the fit."""
    cycle, discount = np.array([0, 1, 0, 5, -2, 0, 1, 3.0]), 0.9
    phases = np.arange(64)[:, None] % 8
    horizons = 7 - np.arange(8) if terminates else [300] * 8
    returns = np.array([
        sum(discount**k * cycle[(phase + 1 + k) % 8] for k in range(horizon))
        for phase, horizon in enumerate(horizons)
    ])  # fmt: skip
    steps = Step(None, cycle[phases], phases == 0, (phases == 7) & terminates, phases == 7)
    offset, slope = fit_state_values((returns[phases] - 4) / 50, steps, discount)
    assert (offset, slope) == pytest.approx((4, 50))
    assert fit_state_values(-returns[phases], steps, discount)[1] == 0


def test_a_continuous_action_ranks_the_grid_by_distance_and_skips_forbidden_actions():
    model = create_model(actions=STEERING, **SMALL)
    model.policy.action_net.bias.data = torch.tensor([3.0, -0.4])
    env = ScriptedEnv()
    env.action_space = STEERING
    envs = open_envs(register_env(lambda: env), 1, {"action_bins": 5})
    state = FrameWindow(1, 4, envs.task.observation_spec).state
    for forbidden, expected in (((), "1/-0.5"), (("1/-0.5",), "1/0")):
        task = replace(envs.task, forbidden=forbidden)
        gaps = Sb3Teacher(wrap_sb3_model(model), task, Settings())._evaluate(state)[1]
        assert task.actions[(task.action_spec.mask - gaps).argmax()] == expected


class CatchReader(NatureCNN):
    """A custom extractor: the ball's column minus the paddle's, and the ball's row, one-hot."""

    def forward(self, images):
        cells = images[:, -3:, ::8, ::8]
        ball, paddle = cells[:, 0].flatten(1).argmax(1), cells[:, 1, -1].argmax(1)
        direction = (ball % 5 - paddle).sign() + 1
        return torch.cat([torch.eye(3)[direction], torch.eye(6)[ball // 5]], dim=1)


def test_a_student_of_a_ppo_object_plays_as_well_with_values_in_reward_units():
    model = create_model(
        env=VecFrameStack(DummyVecEnv([Catch]), 2),
        features_extractor_class=CatchReader,
        features_extractor_kwargs={"features_dim": 9},
        net_arch=[],
    )
    model.gamma, policy = 0.8, model.policy
    policy.action_net.weight.data = torch.eye(9)[[1, 0, 2]]
    policy.value_net.weight.data = 100 * torch.tensor([[0, 0, 0, 0.41, 0.51, 0.64, 0.8, 1, 0]])
    options = {"env": CATCH, "out": "student", "augment": False, "action_history": False}
    edgeq.distill(model, steps=1200, **options)
    assert edgeq.evaluate("student", env=CATCH, episodes=50, epsilon=0).mean >= 0.95
    student = load_model(Path("student"))
    assert (student.task.observation_spec.size, student.settings.discount) == ((48, 40), 0.8)
    images = (Catch().reset(seed=seed)[0] for seed in range(10))
    values = [edgeq.Policy(student).q_values(image).max() for image in images]
    assert np.mean(values) * student.reward_scale == pytest.approx(0.8**4, abs=0.2)

    assert edgeq.distill(model, steps=1216, **options).steps == 1216
    with pytest.raises(EdgeqError, match="another expert"):
        edgeq.distill(create_model(**SMALL), steps=1232, **options)
    model.save("custom.zip")
    with pytest.raises(EdgeqError, match=r"CatchReader.*pass the object"):
        edgeq.distill("custom.zip", env=CATCH)


def test_an_agent_that_does_not_fit_is_refused_before_anything_is_written():
    create_model(**SMALL).save("agent.zip")
    Path("notes.zip").write_text("notes")
    PPO("MlpPolicy", "CartPole-v1").save("vector.zip")
    rewrite_zip("actions.zip", lambda data, _: data["action_space"].update(n="4"))
    for teacher, options, message in (
        ("agent.zip", {"env": None}, "add --env"),
        ("agent.zip", {"env": "fake_envs:Echo-v0"}, "has the actions Discrete"),
        (
            "agent.zip",
            {"color": False, "state": "diff"},
            "3 gray images of 40x48 and the student 2",
        ),
        ("agent.zip", {"state": "recurrent"}, "cannot be a teacher or a student"),
        ("vector.zip", {}, "not uint8 images"),
        ("actions.zip", {}, "does not fit its actions"),
        ("notes.zip", {}, "damaged"),
        ("missing.zip", {}, "is not a file"),
        (SAC("MlpPolicy", "Pendulum-v1", buffer_size=1), {}, "not a SAC"),
    ):
        with pytest.raises(EdgeqError, match=message):
            edgeq.distill(teacher, out="student", **{"env": CATCH} | options)
    assert not Path("student").exists()
