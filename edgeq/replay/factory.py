"""The replay buffer that a run's settings describe."""

from collections.abc import Callable

from edgeq.config.settings import Settings
from edgeq.replay.buffer import ReplayBuffer
from edgeq.specs import ObservationSpec


def create_replay(
    settings: Settings,
    observation_spec: ObservationSpec,
    max_bytes: int | None = None,
    buffer_class: Callable[..., ReplayBuffer] = ReplayBuffer,
) -> ReplayBuffer:
    """Return an empty buffer.

    Args:
        settings: Its capacity, layout, window and n-step returns.
        observation_spec: The frames that it stores.
        max_bytes: A limit in addition to `settings.buffer_bytes`.
        buffer_class: Takes the arguments of `ReplayBuffer`.

    Raises:
        EdgeqError: A limit is too small for one transition of each stream.
    """
    limits = [limit for limit in (max_bytes, settings.buffer_bytes or None) if limit is not None]
    return buffer_class(
        settings.buffer,
        max_bytes=min(limits, default=None),
        window=settings.window,
        n_step=settings.n_step,
        discount=settings.discount,
        storage=settings.storage,
        streams=settings.streams,
        frame_shape=observation_spec.frame_shape,
        priority_correction=settings.priority_correction,
    )
