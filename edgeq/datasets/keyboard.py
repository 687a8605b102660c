"""A pygame window for recording demonstrations from the keyboard."""

import itertools
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from edgeq.envs.actions import ActionGrid
from edgeq.envs.base import Task
from edgeq.envs.safety import SafetyWrapper
from edgeq.rl.acting import start_episodes
from edgeq.rl.episodes import Episode, EpisodeRecorder
from edgeq.utils.errors import EdgeqError, require
from edgeq.utils.signals import StopRequest, StopRequested, sleep_until

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

_NAMED_KEYS = {"UP": "up", "DOWN": "down", "LEFT": "left", "RIGHT": "right", "FIRE": "space"}
# The keys for the lowest and the highest level of each dimension of a grid.
_KEY_PAIRS = [
    ("left", "right"),
    ("down", "up"),
    ("z", "space"),
    *zip("asdfg", "qwert", strict=True),
]
_SPARE_KEYS = "1234567890qwertyuiopasdfghjklzxcvbnm"
_WINDOW_HEIGHT = 630  # pixels
_DEFAULT_HZ = 15

log = logging.getLogger(__name__)


def build_key_table(task: Task) -> dict[frozenset[str], int]:
    """Map each set of held keys to an allowed action index. The empty set is the safe action.

    Actions named after directions and FIRE use the arrows and space. Others get one key each.
    On a grid, each dimension has a pair of keys.

    Raises:
        EdgeqError: `task` has more actions than there are keys.
    """
    if task.action_grid:
        return _build_grid_key_table(task, task.action_grid)
    allowed = [name for name in task.actions if name not in task.forbidden]
    names = {task.actions.index(name): name.upper() for name in allowed}
    idle = task.actions.index(task.action_spec.safe_action or allowed[0])
    table, spare = {frozenset[str](): idle}, iter(_SPARE_KEYS)
    for action, name in names.items():
        words = [word for word in _NAMED_KEYS if word in name]
        if words and sum(map(len, words)) == len(name.replace("_", "")):
            table[frozenset(_NAMED_KEYS[word] for word in words)] = action
        elif action != idle:
            key = next(spare, None)
            require(key, f"{task.env} has more actions than there are keys; record a model instead")
            table[frozenset([str(key)])] = action
    return table


def _build_grid_key_table(task: Task, grid: ActionGrid) -> dict[frozenset[str], int]:
    """A key sets its dimension to a limit, and the others take the level nearest to 0."""
    key_pairs, choices = iter(_KEY_PAIRS), []
    for levels in grid.levels:
        neutral = min(levels, key=abs)
        keys = next(key_pairs) if len(levels) > 1 else ("", "")
        limits = zip(keys, (levels[0], levels[-1]), strict=True)
        choices.append([("", neutral), *(pair for pair in limits if pair[1] != neutral)])
    table = {}
    for combination in itertools.product(*choices):
        action = grid.find_nearest([level for _, level in combination])
        if task.actions[action] not in task.forbidden:
            table[frozenset(key for key, _ in combination if key)] = action
    return table | {frozenset(): task.find_idle_action()}


class KeyboardWindow:
    """Shows an environment and records keyboard actions.

    Any key starts an episode. Escape ends the recording and keeps the episode in progress.

    Args:
        envs: One environment, opened with `renders`.
        hz: Steps per second. Default: the environment's own rate, or 15.
        stop: Ends the recording when it is set.

    Raises:
        EdgeqError: There is no display.
    """

    def __init__(self, envs: SafetyWrapper, hz: float | None, stop: StopRequest) -> None:
        self._envs, self._stop, self._table = envs, stop, build_key_table(envs.task)
        if not (grid := envs.task.action_grid):  # a grid's safe action is never guessed
            envs.task = replace(envs.task, safe_action=envs.task.actions[self._table[frozenset()]])
        self._period = 1 / hz if hz else envs.task.step_seconds or 1 / _DEFAULT_HZ
        self._held_keys, self._closed = set[str](), False
        height, width = envs.task.picture_shape[:2]
        try:
            pygame.display.init()
            if pygame.display.get_driver() == "offscreen":  # SDL's fallback without a display
                raise pygame.error("there is no display")
            size = width * _WINDOW_HEIGHT // height, _WINDOW_HEIGHT
            self._screen = pygame.display.set_mode(size)
        except pygame.error as error:
            pygame.display.quit()
            raise EdgeqError(f"cannot open a window ({error}); record on a desktop") from None
        keys = (
            f"{'+'.join(sorted(held)) or 'no key'}: {envs.task.actions[action]}"
            for held, action in self._table.items()
            if len(held) < 2 or not grid
        )
        log.info(f"Keys: {', '.join(keys)}. Any key starts an episode; Escape ends recording.")

    def record_episodes(self, rng: np.random.Generator) -> Iterator[Episode]:
        """Yield recorded episodes, seeded from `rng`, until the window closes or a stop request."""
        envs = self._envs
        while self._is_open():
            step = start_episodes(envs, rng)
            recorder, score, deadline = EpisodeRecorder(step.frames[0]), 0.0, None
            try:
                while self._is_open() and not step.last[0]:
                    self._draw(f"score {score:g}" if deadline else "press a key to start")
                    sleep_until((deadline or time.monotonic()) + self._period)
                    if ((keys := self._poll_keys()) or deadline) and self._is_open():
                        # A late step shifts the schedule, so no burst of steps follows it.
                        earliest = time.monotonic() - self._period
                        deadline = max((deadline or 0) + self._period, earliest)
                        step = envs.step(np.array([action := self._choose_action(keys)]))
                        recorder.add(step.frames[0], action, step.rewards[0], step.terminal[0])
                        score += step.rewards[0]
            except StopRequested:
                pass  # the episode so far is kept
            finally:
                envs.pause()
            if len(recorder):
                yield recorder.finish("keyboard", "human", len(recorder) * envs.task.action_repeat)

    def _is_open(self) -> bool:
        return not (self._closed or self._stop.is_set)

    def _poll_keys(self) -> set[str]:
        """Return the keys that are held, or were pressed since the last step."""
        tapped = set()
        for event in pygame.event.get():
            key = pygame.key.name(event.key) if event.type in (pygame.KEYDOWN, pygame.KEYUP) else ""
            if event.type == pygame.QUIT or key == "escape":
                self._closed = True
            elif event.type == pygame.KEYDOWN:
                self._held_keys.add(key)
                tapped.add(key)
            elif event.type == pygame.KEYUP:
                self._held_keys.discard(key)
        return self._held_keys | tapped

    def _choose_action(self, keys: set[str]) -> int:
        matches = (combination for combination in self._table if combination <= keys)
        return self._table[max(matches, key=len)]

    def _draw(self, caption: str) -> None:
        image = np.atleast_3d(self._envs.get_image())
        rgb = np.broadcast_to(image, (*image.shape[:2], 3)).swapaxes(0, 1)
        surface = pygame.surfarray.make_surface(np.ascontiguousarray(rgb))
        self._screen.blit(pygame.transform.scale(surface, self._screen.get_size()))
        pygame.display.set_caption(f"edgeq: {self._envs.task.short_name}, {caption}")
        pygame.display.flip()

    def close(self) -> None:
        """Close the window."""
        pygame.display.quit()
