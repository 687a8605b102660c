"""Atari games on ale-py's native vector environment."""

from typing import Any

import ale_py
import numpy as np
from ale_py.vector_env import AtariVectorEnv

from edgeq.envs.base import ATARI_REPEAT, MAX_EPISODE_FRAMES, Envs, Shifts, Step, Task
from edgeq.envs.layout import ObservationLayout
from edgeq.specs import FULL_FRAMES
from edgeq.utils.arrays import Array


def _read_screen_size(rom: str) -> tuple[int, int]:
    """Return (height, width). Most games are 210x160, and a dozen are taller."""
    emulator = ale_py.ALEInterface()
    emulator.loadROM(str(ale_py.roms.get_rom_path(rom)))
    return emulator.getScreenDims()


class AtariEnvs(Envs):
    """Parallel instances of one Atari game, preprocessed by the emulator. See `Envs`.

    Args:
        name: The environment name to record in the task.
        rom: The ale-py ROM id, such as "space_invaders".
        copies: The number of parallel environments.
        sticky: The probability that an emulator frame repeats the previous action.
        max_noops: The maximum number of no-op actions at the start of an episode.
        threads: The maximum number of emulator threads.
        renders: Whether `get_image` is available. It costs one more emulator.
        max_pool: Whether a frame is the maximum of the last two screens of its step.
        full_frames: Whether frames are 210x160 with no frame skip.
        action_repeat: Otherwise, the emulator frames per agent step.
        layout: Otherwise, gives the size of the gray frames.
    """

    def __init__(
        self,
        name: str,
        rom: str,
        copies: int,
        *,
        sticky: float,
        max_noops: int,
        threads: int,
        renders: bool,
        max_pool: bool,
        full_frames: bool = False,
        action_repeat: int = ATARI_REPEAT,
        layout: ObservationLayout | None = None,
    ) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        height, width = _read_screen_size(rom)
        repeat = 1 if full_frames else action_repeat
        layout = layout or ObservationLayout()
        frame_height, frame_width = FULL_FRAMES.size if full_frames else layout.frame_size
        max_pool &= repeat > 1
        options: dict[str, Any] = {
            "img_height": frame_height,
            "img_width": frame_width,
            "maxpool": max_pool,
            "stack_num": 1,
            "frameskip": repeat,
            "noop_max": max_noops,
            "repeat_action_probability": sticky,
            "max_num_frames_per_episode": MAX_EPISODE_FRAMES,
            "reward_clipping": False,
            "use_fire_reset": False,
        }
        self._vector_env = AtariVectorEnv(rom, copies, num_threads=min(threads, copies), **options)
        # The vector environment cannot render, so an RGB instance mirrors environment 0.
        options |= {"img_height": height, "img_width": width, "grayscale": False}
        self._render_env = AtariVectorEnv(rom, 1, num_threads=1, **options) if renders else None
        self.copies = copies
        self.task = Task(
            env=name,
            actions=tuple(action.name for action in self._vector_env.ale.get_action_set()),
            picture_shape=(height, width, 3),
            action_repeat=repeat,
            pooled_pictures=2 if max_pool else 1,
            max_noops=max_noops,
            step_seconds=repeat / 60,
            shifts=Shifts(sticky=sticky),
            full_frames=full_frames,
            layout=layout,
            is_atari=True,
        )

    def reset(self, seeds: Array) -> Step:
        """Start an episode in every environment, from the (copies,) integer `seeds`."""
        frames, info = self._vector_env.reset(seed=seeds)
        if self._render_env:
            self._screens: Array = self._render_env.reset(seed=seeds[:1])[0]
        self._lives, self._last = info["lives"], np.zeros(self.copies, bool)
        return Step(frames[:, 0], np.zeros(self.copies), ~self._last, self._last, self._last)

    def step(self, actions: Array) -> Step:
        """Apply the (copies,) `actions`. A lost life is terminal, but does not end the episode."""
        frames, rewards, terminated, truncated, info = self._vector_env.step(actions)
        if self._render_env:
            self._screens = self._render_env.step(actions[:1])[0]
        first, self._last = self._last, terminated | truncated
        life_lost = (info["lives"] < self._lives) & ~first
        self._lives = info["lives"]
        return Step(frames[:, 0], rewards * ~first, first, terminated | life_lost, self._last)

    def send(self, action: int) -> None:
        """Do nothing: an emulator halts between steps."""

    def get_image(self) -> Array:
        """Return the RGB screen of environment 0. Requires `renders`."""
        screen: Array = self._screens[0, 0]
        return screen

    def close(self) -> None:
        """Close the emulators."""
        self._vector_env.close()
