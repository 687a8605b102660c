"""A simulator that logs each instance's calls with its process id, and fails on request."""

import os
import signal
import time
import uuid
from pathlib import Path

import gymnasium
import numpy as np

HANG, RAISE, CRASH = 0, 1, 2  # the indices of the actions -1, -0.75 and -0.5
DRIVE = 8
BRIGHTNESS = 0


def read_logs():
    """Return the calls of each instance, grouped by process id."""
    logs = {}
    for path in Path().glob("*.calls"):
        logs.setdefault(int(path.name.split("-")[0]), []).append(path.read_text().split())
    return logs


class Simulator(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        camera=gymnasium.spaces.Box(0, 255, (16, 16, 3), np.uint8),
        speed=gymnasium.spaces.Box(-9, 9, (1,)),
    )
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, step_seconds=0.001, is_seeded=True, only_pid=None):
        if only_pid not in (None, os.getpid()):
            raise RuntimeError("the license is in use")
        self.step_seconds, self.is_seeded = step_seconds, is_seeded
        self.log_path = Path(f"{os.getpid()}-{uuid.uuid4().hex}.calls").resolve()

    def write_log(self, entry):
        with self.log_path.open("a") as file:
            print(entry, file=file)

    def get_observation(self):
        camera = self.np_random.integers(100, size=(16, 16, 3), dtype=np.uint8) + BRIGHTNESS
        return {"camera": camera, "speed": np.float32([self.speed])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.is_seeded else None)
        self.speed = 0.0
        return self.get_observation(), {}

    def step(self, action):
        self.write_log(value := action.item())
        time.sleep(1000 if value == -1 else self.step_seconds)
        if value == -0.75:
            raise KeyError("no such track")
        if value == -0.5:
            os.kill(os.getpid(), signal.SIGKILL)
        self.speed += value
        return self.get_observation(), self.speed, self.speed > 2, False, {}

    def close(self):
        self.write_log("close")


gymnasium.register("Simulator-v0", Simulator, max_episode_steps=5)
