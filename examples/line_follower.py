"""A line-following robot with a noisy color camera, as a Gymnasium environment.

    edgeq train examples.line_follower:LineFollower-v0 --steps 20k

For a real robot, keep the two spaces, and replace the bodies of `reset`, `step` and `close`.
"""

import gymnasium
import numpy as np

HEIGHT, WIDTH = 48, 64
FLOOR, TAPE = np.array([170, 150, 120], np.uint8), np.array([30, 40, 90], np.uint8)
SENSOR_NOISE = 12  # peak-to-peak, in gray levels
STEERING = {"STOP": 0.0, "LEFT": -0.15, "STRAIGHT": 0.0, "RIGHT": 0.15}


class LineFollower(gymnasium.Env):
    """The reward is up to 1 per step, higher near the line. Losing the line terminates.

    Args:
        infrared: The camera's sensitivity to it, from 0 to 1. The tape reflects it, and so looks
            brighter than the floor above 0.55.
    """

    observation_space = gymnasium.spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(len(STEERING))
    metadata = {"render_fps": 15, "render_modes": []}  # noqa: RUF012

    def __init__(self, infrared: float = 0.0) -> None:
        self.tape_color = np.minimum(TAPE + 200.0 * infrared, 255 - SENSOR_NOISE).astype(np.uint8)

    def get_action_meanings(self) -> list[str]:
        """Optional. With names, `--forbid LEFT` works and STOP is the safe action."""
        return list(STEERING)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        # Of the line from the center; 1 is the image's edge.
        self.offset = self.np_random.uniform(-0.3, 0.3)
        self.curvature = 0.0
        return self.capture_image(), {}

    def step(self, action: int) -> tuple:
        name, steering = list(STEERING.items())[action]
        if name == "STOP":
            return self.capture_image(), 0.0, False, False, {}
        self.curvature = np.clip(
            0.95 * self.curvature + self.np_random.normal(0, 0.025), -0.12, 0.12
        )
        self.offset += self.curvature - steering
        # A real robot stops its motors before it reports termination.
        terminated = bool(abs(self.offset) > 1)
        return self.capture_image(), max(0.0, 1 - 2 * abs(self.offset)), terminated, False, {}

    def capture_image(self) -> np.ndarray:
        ahead, across = np.linspace(1, 0, HEIGHT)[:, None], np.linspace(-1, 1, WIDTH)
        on_tape = np.abs(across - self.offset - 5 * self.curvature * ahead) < 0.12 - 0.05 * ahead
        image = np.where(on_tape[:, :, None], self.tape_color, FLOOR)
        return image + self.np_random.integers(SENSOR_NOISE, size=image.shape, dtype=np.uint8)

    def close(self) -> None:
        """A real robot cuts its motors here."""


gymnasium.register("LineFollower-v0", LineFollower, max_episode_steps=200)
