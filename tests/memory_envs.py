"""Environments that use memory in particular ways, registered as `memory_envs:Spawning-v0` etc."""

import os
import subprocess
import sys
import time

import gymnasium
import numpy as np
from fake_envs import Catch

MIB = 2**20
LARGE_IMAGE_SHAPE = (2160, 3840, 3)


class LargeCamera(Catch):
    """Allocates a new 24 MiB image at each step."""

    def __init__(self):
        super().__init__()
        self.observation_space = gymnasium.spaces.Box(0, 255, LARGE_IMAGE_SHAPE, np.uint8)

    def image(self):
        return np.full(LARGE_IMAGE_SHAPE, 7, np.uint8)


class SideEffect(Catch):
    """Calls `effect` in step number `step_number`, or in the constructor for 0."""

    def __init__(self, effect, step_number):
        super().__init__()
        self.effect, self.remaining_steps = effect, step_number
        if step_number == 0:
            effect()

    def step(self, action):
        self.remaining_steps -= 1
        if self.remaining_steps == 0:
            self.effect()
        return super().step(action)


def allocate_temporarily():
    np.ones(150 * MIB, np.uint8)


def run_child(size_mib=60, seconds=1):
    script = f"import time; data = b'x' * {size_mib * MIB}; time.sleep({seconds})"
    subprocess.run([sys.executable, "-c", script], check=True)


def run_fork():
    if (pid := os.fork()) == 0:
        time.sleep(0.5)
        os._exit(0)
    os.waitpid(pid, 0)


for name, effect, step_number in [
    ("StartupSpike", allocate_temporarily, 0),
    ("Spike", allocate_temporarily, 20),
    ("Spawning", run_child, 20),
    ("Forking", run_fork, 20),
]:
    gymnasium.register(
        f"{name}-v0", SideEffect, kwargs={"effect": effect, "step_number": step_number}
    )
gymnasium.register("LargeCamera-v0", LargeCamera)
