"""Camera tasks that cannot be solved without color, or without a sensor."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

SHAPE = (120, 160, 3)


class TrafficLight(gymnasium.Env):
    """Go on green and stop on red, for 1 or else -1. The two are equally bright in gray."""

    observation_space, action_space = Box(0, 255, SHAPE, np.uint8), Discrete(2)

    def observe(self) -> np.ndarray:
        self.right_action = self.np_random.integers(2)
        image = np.full(SHAPE, 30, np.uint8)
        image[30:70, 60:100] = [(255, 0, 0), (0, 130, 0)][self.right_action]
        return image

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action: int) -> tuple:
        reward = 2.0 * (action == self.right_action) - 1
        return self.observe(), reward, False, False, {}


class CruiseControl(gymnasium.Env):
    """Brake or accelerate, for 1 while the speed is near 0.5. The image never changes."""

    observation_space = Dict(camera=Box(0, 255, SHAPE, np.uint8), speed=Box(0, 1, (1,)))
    action_space = Discrete(2)

    def observe(self) -> dict:
        return {"camera": np.full(SHAPE, 90, np.uint8), "speed": np.float32([self.speed])}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.speed = self.np_random.random()
        return self.observe(), {}

    def step(self, action: int) -> tuple:
        acceleration = (-0.06, 0.06)[action] + self.np_random.normal(0, 0.03)
        self.speed = min(max(self.speed + acceleration, 0), 1)
        return self.observe(), float(abs(self.speed - 0.5) < 0.12), False, False, {}


class VgaCamera(gymnasium.Env):
    """A 640x480 color camera with noise, six sensor values, and a square to steer towards."""

    observation_space = Dict(camera=Box(0, 255, (480, 640, 3), np.uint8), imu=Box(-50, 50, (6,)))
    action_space = Discrete(3)

    def __init__(self) -> None:
        # Each image is a new slice of one noisy texture, as cheap as a driver's buffer.
        self.texture = np.random.default_rng(0).integers(90, 130, 2**21, np.uint8)

    def observe(self) -> dict:
        start = self.np_random.integers(2**20)
        image = self.texture[start : start + 480 * 640 * 3].reshape(480, 640, 3).copy()
        image[200:280, self.column : self.column + 80] = (220, 40, 40)
        return {"camera": image, "imu": self.np_random.standard_normal(6, np.float32)}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.column = self.np_random.integers(560)
        return self.observe(), {}

    def step(self, action: int) -> tuple:
        self.column = min(max(self.column + 20 * (action - 1), 0), 560)
        return self.observe(), 1 - abs(self.column - 280) / 280, False, False, {}


for task, step_count in ((TrafficLight, 20), (CruiseControl, 50), (VgaCamera, 200)):
    gymnasium.register(f"{task.__name__}-v0", task, max_episode_steps=step_count)
