"""Estimates of a device process's memory, and the budget that a peak needs. Sizes are in bytes."""

from edgeq.online.budget import estimate_learner_bytes
from edgeq.storage.bundle import Bundle
from edgeq.utils.units import MIB

# The interpreter, the libraries and an emulator. A learning loop unmaps start-up's library pages.
_ACTING_LIBRARY_BYTES, _LEARNING_LIBRARY_BYTES = 80 * MIB, 56 * MIB
_POLICY_COPIES = 3  # the bundle's graphs, and a session's weights
# What `--memory` reserves beyond the peak, for growth between its checks and for fragmentation.
_HEADROOM_BYTES, _REPLAY_HEADROOM_FRACTION = 7 * MIB, 0.04


def estimate_acting_bytes(bundle: Bundle) -> int:
    """Return the approximate peak RSS of a process that only acts with `bundle`."""
    return _ACTING_LIBRARY_BYTES + _POLICY_COPIES * len(bundle.graphs["policy"].model)


def estimate_learning_bytes(bundle: Bundle) -> int:
    """Return the approximate peak RSS of a process that learns from `bundle`, without replay."""
    return _LEARNING_LIBRARY_BYTES + estimate_learner_bytes(bundle)


def compute_min_budget(peak_bytes: int, replay_bytes: int = 0) -> int:
    """Return about the smallest `--memory` for a peak RSS that includes `replay_bytes`."""
    return peak_bytes + _HEADROOM_BYTES + round(_REPLAY_HEADROOM_FRACTION * replay_bytes)
