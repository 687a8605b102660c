"""How a window of frames is presented to the network. To add a state, add a row to `STATES`."""

from collections.abc import Callable
from typing import Any, NamedTuple

_STATIC_GAIN = 0.25


class Presentation(NamedTuple):
    """A state presentation. The first layer's width, tiling and int8 are derived from it.

    Args:
        compute_channels: Maps frames (along dimension 1, oldest first) and the background to
            groups of channels, in signed gray levels, for torch and numpy alike. It must be
            linear, and zero where every frame equals the background.
        window: The frames in one state. None leaves it to the setting `depth`.
        recurrent: Whether the network takes the frames one at a time.
    """

    compute_channels: Callable[[Any, Any], list[Any]]
    window: int | None = None
    recurrent: bool = False


def _subtract_background(frames: Any, background: Any) -> list[Any]:
    return [frames - background]


def _subtract_previous(frames: Any, _: Any) -> list[Any]:
    return [frames[:, 1:] - frames[:, :1]]


def _subtract_both(frames: Any, background: Any) -> list[Any]:
    return _subtract_previous(frames, background) + _subtract_background(frames[:, 1:], background)


def attenuate_static(frames: Any, background: Any) -> Any:
    """Return `frames` with less of what they all share, for a network with no fixed background.

    Still scenery would otherwise dominate a small moving object, and slow learning several times.
    """
    if frames.shape[1] == 1:
        return frames
    return frames - (1 - _STATIC_GAIN) * (frames.mean(1, keepdims=True) - background)


STATES = {
    "stack": Presentation(_subtract_background),
    "diff": Presentation(_subtract_previous, window=2),
    "hybrid": Presentation(_subtract_both, window=2),
    "recurrent": Presentation(_subtract_background, recurrent=True),
}
