"""Small pixel tasks, registered as `fake_envs:Catch-v0` and so on."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import gymnasium
import numpy as np


class Catch(gymnasium.Env):
    """Move the paddle under the falling ball: +1 for a catch and -1 for a miss."""

    COLUMNS, ROWS, CELL = 5, 6, 8

    def __init__(self, noise=0, first_action=0, direction=1):
        self.noise, self.direction = noise, direction
        self.action_space = gymnasium.spaces.Discrete(3, start=first_action)
        shape = (self.ROWS * self.CELL, self.COLUMNS * self.CELL, 3)
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column = 0, self.np_random.integers(self.COLUMNS)
        self.paddle = self.COLUMNS // 2
        return self.image(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        move = self.direction * (0, -1, 1)[action - self.action_space.start]
        self.paddle = min(max(self.paddle + move, 0), self.COLUMNS - 1)
        self.row += 1
        landed = self.row == self.ROWS - 1
        return self.image(), landed * (1 if self.paddle == self.column else -1), landed, False, {}

    def image(self):
        cells = np.full((self.ROWS, self.COLUMNS, 3), (20, 40, 90), np.uint8)
        cells[-1, self.paddle] = (60, 200, 60)
        cells[self.row, self.column] = (200, 200, 200)
        image = cells.repeat(self.CELL, 0).repeat(self.CELL, 1)
        return image + self.np_random.integers(self.noise + 1, size=image.shape, dtype=np.uint8)


class Echo(gymnasium.Env):
    """The reward is the action, and the image shows the step count. It never terminates."""

    action_space = gymnasium.spaces.Discrete(4)
    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)

    def reset(self, *, seed=None, options=None):
        print("a chatty environment")
        self.count = 0
        return np.full((84, 84), 100, np.uint8), {}

    def step(self, action):
        self.count += 1
        return np.full((84, 84), 100 + self.count, np.uint8), action, False, False, {}


class Cue(gymnasium.Env):
    """Only the first frame shows a side. The fourth action is rewarded for matching it."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.count = self.np_random.integers(2), 0
        image = np.zeros((84, 84), np.uint8)
        image[30:50, 10 + 44 * self.side :][:, :20] = 200
        return image, {}

    def step(self, action):
        self.count += 1
        reward = (self.count == 4) * (1 if action == self.side else -1)
        return np.zeros((84, 84), np.uint8), reward, self.count == 4, False, {}


class Fragile(Catch):
    """Raises in a study's worker process while the file `broken` exists."""

    def step(self, action):
        if os.path.exists("broken") and "worker.py" in sys.argv[0]:
            raise RuntimeError("the <b>camera</b> fell off")
        return super().step(action)


gymnasium.register("Cue-v0", Cue)
gymnasium.register("Fragile-v0", Fragile)
gymnasium.register("Catch-v0", Catch)
gymnasium.register("NoisyCatch-v0", Catch, kwargs={"noise": 50})
gymnasium.register("ReversedCatch-v0", Catch, kwargs={"direction": -1})
gymnasium.register("OffsetCatch-v0", "fake_envs:Catch", kwargs={"first_action": -1})
gymnasium.register("Echo-v0", Echo, max_episode_steps=10)


class Rig(Catch):
    """Catch as a fake robot, which logs its commands to rig.log and can be made to fail."""

    def __init__(self, fails_at=None, hangs_from=None, homing=0, helper_mib=0, leak_mib=0):
        super().__init__(noise=50)
        self.fails_at, self.leak_mib, self.steps, self.leaked = fails_at, leak_mib, 0, []
        self.hangs_from, self.homing, self.helper = hangs_from, homing, None
        if helper_mib:
            script = f"held = b'x' * {helper_mib} * 2**20; print(flush=True); input()"
            self.helper = subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1)
            self.helper.stdout.readline()

    def get_action_meanings(self):
        return ["HOLD", "LEFT", "RIGHT"]

    def note(self, text):
        with open("rig.log", "a") as log:
            print(text, file=log)

    def reset(self, **options):
        if self.homing:
            self.note("homing")
            time.sleep(self.homing)
        return super().reset(**options)

    def step(self, action):
        self.note(self.get_action_meanings()[action])
        self.steps += 1
        if self.steps == self.fails_at:
            raise RuntimeError("the camera fell off")
        while self.hangs_from and self.steps >= self.hangs_from:
            with suppress(Exception):  # like a driver that retries
                time.sleep(60)
        if self.steps % 256 == 0 and len(self.leaked) < self.leak_mib:
            self.leaked.append(b"x" * 2**20)
        self.row = min(self.row, self.ROWS - 2)  # the safe action may follow an episode's end
        return super().step(action)

    def close(self):
        self.note("closed")
        if self.helper:
            self.helper.communicate(b"\n")


gymnasium.register("Rig-v0", Rig)
gymnasium.register("FailingRig-v0", Rig, kwargs={"fails_at": 20})
gymnasium.register("HangingRig-v0", Rig, kwargs={"hangs_from": 3})
gymnasium.register("HomingRig-v0", Rig, kwargs={"homing": 600})
gymnasium.register("HungryRig-v0", Rig, kwargs={"helper_mib": 20, "leak_mib": 14})
