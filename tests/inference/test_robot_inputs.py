"""Color, sensors, action history and an action grid, from training to learning on the device."""

from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import edgeq
from edgeq import EdgeqError, OnlineAgent, Policy
from edgeq.envs.factory import open_task_env
from edgeq.online.device_trainer import DeviceTrainer
from edgeq.online.options import LoopOptions
from edgeq.rl.acting import State, generate_steps
from edgeq.rl.trainer import Counters
from edgeq.storage.bundle import read_bundle
from edgeq.storage.loop_directory import LoopDirectory

ENV = f"{__name__}:Valve-v0"
SEA_LEVEL = 101_325  # pascals, which overflows float16


class Valve(gymnasium.Env):
    """The first value of the action should follow the lamp, and the second the pressure."""

    observation_space = Dict(camera=Box(0, 255, (24, 32, 3), np.uint8), pressure=Box(0, 2e5, (1,)))
    action_space = Box(-1, 1, (2,))

    def observe(self):
        self.signs = self.np_random.choice([-1, 1], 2)
        image = np.full((24, 32, 3), 60, np.uint8)
        image[6:18, 8:24] = (220, 40, 40) if self.signs[0] > 0 else (30, 140, 30)  # equal in gray
        return {"camera": image, "pressure": np.float32([SEA_LEVEL + 3 * self.signs[1]])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = action @ self.signs / 2
        return self.observe(), reward, False, False, {}


gymnasium.register("Valve-v0", Valve, max_episode_steps=10)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    options = {"frame_size": "24x24", "action_bins": 2, "safe_action": [0, 0.25], "n_step": 1}
    run = edgeq.train(ENV, steps=1500, discount=0.5, out=tmp_path_factory.mktemp("run"), **options)
    return edgeq.export(run.path, int8=True, episodes=0, out=run.path.with_suffix(".edgeq")).path


def count_right_actions(policy, convert_image=lambda image: image):
    env, count = Valve(), 0
    observation, _ = env.reset(seed=0)
    for _ in range(50):
        index = policy.act(observation | {"camera": convert_image(observation["camera"])})
        observation, reward, *_ = env.step(policy.decode_action(index))
        count += reward == 1
    return count


def test_the_int8_policy_uses_color_and_the_sensor_on_another_camera(bundle):
    def darken_shift_and_swap(image):
        return np.roll(image - 25, 1, axis=1)[..., ::-1]

    assert count_right_actions(Policy.load(bundle)) >= 48
    assert count_right_actions(Policy.load(bundle, pixel_format="BGR"), darken_shift_and_swap) >= 48
    assert count_right_actions(Policy.load(bundle), darken_shift_and_swap) < 40


def test_a_policy_told_of_overrides_has_the_values_of_a_rollout_with_them(bundle):
    told, untold, rollout_values = Policy.load(bundle), Policy.load(bundle), []

    def choose_in_turn(state):
        rollout_values.append(told.q_function(state)[0])
        return np.eye(4)[[len(rollout_values) % 4]]

    with closing(open_task_env(told.task, ENV)) as envs:
        steps = generate_steps(envs, choose_in_turn, 4, 0, np.random.default_rng(0))
        history = [(told.decode_action(a[0]), step.frames[0]) for a, step in map(next, [steps] * 8)]
    actual = [told.q_values(frame, executed_action=0.9 * action) for action, frame in history]
    np.testing.assert_array_equal(actual[:-1], rollout_values)
    assert not np.array_equal([untold.q_values(frame) for _, frame in history], actual)
    for action, message in ((4, "from 0 to 3"), ([1.0], "one number for each dimension")):
        with pytest.raises(EdgeqError, match=message):
            told.act(history[0][1], executed_action=action)


def test_an_agent_stores_the_executed_actions_and_keeps_the_exact_safe_action(bundle):
    observation, _ = Valve().reset(seed=0)
    with OnlineAgent(bundle, out="loop", buffer=100) as agent:
        assert agent.safe_env_action.tolist() == [0, 0.25]
        for index in range(80):
            agent.step(observation, 1.0, executed_action=index % 4)
        assert agent.decode_action(3).tolist() == [1, 1]
    assert edgeq.status("loop").updates > 0
    loop, base = LoopDirectory(Path("loop")), read_bundle(bundle)
    trainer = DeviceTrainer(base, LoopOptions().settings(base.settings), Counters())
    loop.open_checkpoints().restore(loop.read_checkpoint(), trainer.replay)
    stored = [step["action"] for _, step in trainer.replay.iterate_newest(79)]
    assert stored == [index % 4 for index in range(1, 80)]


def test_weights_that_the_device_quantizes_keep_the_sensors_scale(bundle):
    base, policy = read_bundle(bundle), Policy.load(bundle)
    trainer = DeviceTrainer(base, LoopOptions().settings(base.settings), Counters())
    for actions, step in base.read_stored_steps():
        trainer.store(actions, step)
    candidate = trainer.create_candidate(trainer.replay)
    state = State.of(trainer.sample())
    expected = policy.q_function(state)
    np.testing.assert_allclose(candidate.q_function(state), expected, atol=0.1 * expected.std())
