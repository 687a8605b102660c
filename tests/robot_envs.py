"""Robots that log their commands, and tasks whose best policy depends on reward magnitudes."""

import time
from pathlib import Path

import gymnasium
import numpy as np

LOG = Path("commands.log")


def read_log():
    return LOG.read_text().split() if LOG.exists() else []


class Rover(gymnasium.Env):
    """Logs each call. Opening a second instance fails, as with a serial port."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)
    names = ("SLOW", "FAST", "STOP")
    open_count = 0

    def __init__(self, fails_at=None, hangs_at=None, is_exclusive=True):
        if is_exclusive and Rover.open_count:
            raise RuntimeError("device busy")
        Rover.open_count += 1
        self.fails_at, self.hangs_at, self.step_count = fails_at, hangs_at, 0

    def get_action_meanings(self):
        return self.names

    def write_log(self, entry):
        with LOG.open("a") as file:
            print(entry, file=file)

    def get_observation(self):
        return np.full((84, 84), self.step_count % 256, np.uint8)

    def reset(self, *, seed=None, options=None):
        self.write_log("reset")
        return self.get_observation(), {}

    def step(self, action):
        self.write_log(self.names[action])
        self.step_count += 1
        if self.step_count == self.fails_at:
            raise TimeoutError("no frame from the camera")
        if self.step_count == self.hangs_at:
            time.sleep(1000)
        return self.get_observation(), float(action == 1), False, False, {}

    def close(self):
        Rover.open_count -= 1
        self.write_log("close")


class Reversed(gymnasium.ActionWrapper):
    def get_action_meanings(self):
        return Rover.names[::-1]

    def action(self, action):
        return 2 - action


class Corridor(gymnasium.Env):
    """Each step costs 1, the left end 100, and the right end pays 100. Clipped, left is best."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    LENGTH, BEST_RETURN = 6, 96

    def __init__(self, unit=1.0):
        self.unit = unit

    def get_observation(self):
        image = np.zeros((84, 84), np.uint8)
        image[36:48, 12 * self.position :][:, :12] = 200
        return image

    def reset(self, *, seed=None, options=None):
        self.position = 1
        return self.get_observation(), {}

    def step(self, action):
        self.position += 2 * action - 1
        reward = {0: -100, self.LENGTH: 100}.get(self.position, -1)
        return self.get_observation(), reward * self.unit, abs(reward) == 100, False, {}


def register(name, entry_point, max_steps=10, **kwargs):
    gymnasium.register(f"{name}-v0", entry_point, max_episode_steps=max_steps, kwargs=kwargs)


register("Rover", Rover)
register("EndlessRover", Rover, max_steps=None)
register("SimulatedRover", Rover, max_steps=100, is_exclusive=False)
register("FailingRover", Rover, fails_at=200)
register("HangingRover", Rover, hangs_at=100)
register("ReversedRover", lambda: Reversed(Rover()))
register("Corridor", Corridor, max_steps=30)
register("MilliCorridor", Corridor, max_steps=30, unit=2**-10)
register("KiloCorridor", Corridor, max_steps=30, unit=2**10)
