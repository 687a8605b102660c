"""Helpers that the tests of the device loop share."""

import itertools
import os
import re
import stat
from pathlib import Path

from fake_envs import Catch
from helpers import cli

from edgeq.storage.loop_directory import LoopDirectory


def get_trainer(agent):
    """Return the agent's `DeviceTrainer`, once the learner thread has stopped using it."""
    wait_for_learner(agent)
    return agent.session._thread._trainer


def wait_for_learner(agent):
    agent.session._thread.wait()


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def get_smallest_cap(*command):
    """Return the cap in MiB that `command` names when it refuses a smaller one."""
    refused = cli(*command, "--memory", "20MiB", cwd=".")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    return int(re.search(r"smallest budget that works is (\d+)MiB", refused.stderr)[1])


def generate_actions(agent, steps, seed=0):
    """Step `agent` as a user's own loop does, and yield each action."""
    env = Catch()
    outcome, is_over = (env.reset(seed=seed)[0],), False
    for _ in range(steps):
        yield (action := agent.step(*outcome))
        if is_over:
            outcome, is_over = (env.reset()[0],), False
        else:
            outcome = env.step(action)[:4]
            is_over = outcome[2]


def read_learner_weights(directory):
    return (
        LoopDirectory(Path(directory))
        .open_checkpoints()
        .read_newest()
        .load_arrays("learner", "weights")
    )


class PowerCutDisk:
    """Records what a power cut would leave: file contents and directory entries as last synced."""

    def __init__(self, root, monkeypatch):
        self.root, self.synced, self.open_descriptors, self.snapshots = (
            os.stat(root).st_ino,
            {},
            [],
            [],
        )
        monkeypatch.setattr(os, "fsync", self.fsync)

    def fsync(self, descriptor):
        path = Path(f"/proc/self/fd/{descriptor}")
        self.open_descriptors.append(os.open(path, os.O_RDONLY))  # prevents inode reuse
        if stat.S_ISDIR(path.stat().st_mode):
            content = {entry.name: (entry.inode(), entry.is_dir()) for entry in os.scandir(path)}
        else:
            content = path.read_bytes()
        self.synced[path.stat().st_ino] = content
        self.snapshots.append(dict(self.synced))

    def list_surviving_files(self, synced, directory=Path(), inode=None):
        """Yield each path, with the file's content or None for a directory."""
        for name, (child, is_directory) in sorted(synced.get(inode or self.root, {}).items()):
            yield directory / name, None if is_directory else synced.get(child, b"")
            if is_directory:
                yield from self.list_surviving_files(synced, directory / name, child)

    def write_states(self):
        """Yield a new directory for each state that a power cut could have left."""
        # Syncing a file that no synced directory lists yet leaves the same files as before.
        states = itertools.groupby(list(self.list_surviving_files(each)) for each in self.snapshots)
        for index, (files, _) in enumerate(states):
            (card := Path(f"cut-{index}")).mkdir()
            for path, content in files:
                (card / path).mkdir() if content is None else (card / path).write_bytes(content)
            yield card
