"""A rover that follows the red one of two tapes, with a color camera, sensors and steering.

    edgeq train examples.rover:Rover-v0 --action-bins 3 --safe-action 0,0 --steps 12k

For a real robot, keep the two spaces, and replace the bodies of `reset`, `step` and `close`.
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

HEIGHT, WIDTH = 48, 64
FLOOR = np.array([170, 160, 150], np.uint8)
RED, GREEN = np.array([[220, 40, 40], [30, 140, 30]], np.uint8)  # equally bright in gray
CAMERA_NOISE = 12  # peak to peak, in levels


class Rover(gymnasium.Env):
    """The reward is the speed, times closeness to the red tape. Losing that tape terminates."""

    observation_space = Dict(
        camera=Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8),
        speed=Box(0, 1, (1,)),
        wheel_angle=Box(-1, 1, (1,)),
    )
    action_space = Box(np.float32([-1, 0]), np.float32([1, 1]))
    metadata = {"render_fps": 15, "render_modes": []}  # noqa: RUF012

    def get_action_meanings(self) -> list[str]:
        """Optional. It names the dimensions of the action."""
        return ["steer", "throttle"]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        # Offsets are from the center of the image, whose edge is at 1.
        self.red_offset = self.np_random.uniform(-0.5, 0.5)
        self.green_gap = -2 * self.red_offset
        self.curvature = self.speed = self.wheel_angle = 0.0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple:
        steer, throttle = action.tolist()
        self.wheel_angle += 0.6 * (steer - self.wheel_angle)  # the servo and the motor lag
        self.speed += 0.5 * (throttle - self.speed)
        curvature = 0.95 * self.curvature + self.np_random.normal(0, 0.02)
        self.curvature = np.clip(curvature, -0.1, 0.1)
        self.red_offset += self.speed * (self.curvature - 0.15 * self.wheel_angle)
        self.green_gap = np.clip(self.green_gap + self.np_random.normal(0, 0.1), -1, 1)
        # A real robot stops its motors before it reports termination.
        terminated = bool(abs(self.red_offset) > 1)
        reward = self.speed * max(0.0, 1 - 2 * abs(self.red_offset))
        return self.observe(), reward, terminated, False, {}

    def observe(self) -> dict:
        ahead, across = np.linspace(1, 0, HEIGHT)[:, None], np.linspace(-1, 1, WIDTH)
        from_red = across - self.red_offset - 5 * self.curvature * ahead
        image = np.tile(FLOOR, (HEIGHT, WIDTH, 1))
        for color, gap in ((GREEN, self.green_gap), (RED, 0)):
            image[np.abs(from_red - gap) < 0.12 - 0.05 * ahead] = color
        image += self.np_random.integers(CAMERA_NOISE, size=image.shape, dtype=np.uint8)
        speed, wheel_angle = np.float32([[self.speed], [self.wheel_angle]])
        return {"camera": image, "speed": speed, "wheel_angle": wheel_angle}

    def close(self) -> None:
        """A real robot cuts its motors here."""


gymnasium.register("Rover-v0", Rover, max_episode_steps=200)
