"""Two camera tasks on which clipped rewards or a Huber loss give a policy worse than random."""

import gymnasium
import numpy as np

UNITS = {"": 1, "Kilo": 1000, "Milli": 0.001}  # by the prefix of the id
MAX_STEPS = 50


class Task(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (120, 160, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, unit: float) -> None:
        self.unit = unit

    def draw(self, background: int, level: int, top: int, left: int, size: tuple) -> np.ndarray:
        image = np.full(self.observation_space.shape, background, np.uint8)
        image[top : top + size[0], left : left + size[1]] = level
        return image


class RarePenalty(Task):
    """Rewards are 0, 0.5 and 1 by action, but the last is -100 with p=0.02. Images are noise."""

    BEST_RETURN = 0.5 * MAX_STEPS

    def observe(self) -> np.ndarray:
        return self.draw(100, 250, 20, self.np_random.integers(150), (10, 10))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action: int) -> tuple:
        has_crashed = action == 2 and self.np_random.random() < 1 / 50
        return self.observe(), self.unit * (-100 if has_crashed else action / 2), False, False, {}


class Cliff(Task):
    """The reward is -1 per step, -100 at the near end of a track, and 100 at the far end."""

    BEST_RETURN, GOAL = 94, 9

    def observe(self) -> np.ndarray:
        return self.draw(60, 230, 50, 16 * self.cell, (20, 16))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.cell = self.np_random.integers(1, 4)
        return self.observe(), {}

    def step(self, action: int) -> tuple:
        self.cell += (action == 2) - (action == 1)
        reward = 100 * (int(self.cell == self.GOAL) - int(self.cell == 0))
        return self.observe(), self.unit * (reward or -1), reward != 0, False, {}


for task in (RarePenalty, Cliff):
    for prefix, unit in UNITS.items():
        name = f"{prefix}{task.__name__}-v0"
        gymnasium.register(name, task, max_episode_steps=MAX_STEPS, kwargs={"unit": unit})
