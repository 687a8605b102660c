"""Experience replay that stores each frame once, losslessly compressed."""

from edgeq.replay.batches import Batch
from edgeq.replay.buffer import ReplayBuffer
from edgeq.replay.layouts import LAYOUTS

__all__ = ["LAYOUTS", "Batch", "ReplayBuffer"]
