"""The choice of torch's device, and CUDA graphs on it."""

import logging
from collections.abc import Callable

import torch

from edgeq.config.settings import check_device
from edgeq.utils.errors import format_single_line, require

_EAGER_CALLS = 3  # cuDNN, cuBLAS and Adam allocate in the first calls, which a capture forbids

log = logging.getLogger(__name__)


def select_device(name: str | None = None) -> torch.device:
    """Return the device `name`, or for None and `auto` the accelerator if there is one.

    Raises:
        EdgeqError: `name` is unknown or unavailable.
    """
    check_device(name)
    if name == "cpu":
        return torch.device(name)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    require(
        name in (None, "auto", device.type),
        f"torch {torch.__version__} finds no {name} device; check its driver, or use --device cpu",
    )
    return device


def get_accelerator_name(device: torch.device) -> str | None:
    """Return the model of `device`, or None for the CPU."""
    if device.type == "cpu":
        return None
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class GraphedFunction:
    """Calls `function`, which on CUDA becomes one graph launch after the first few calls.

    Args:
        function: Reads and writes fixed tensors, with static shapes and no synchronization.
        device: Where it runs. Without CUDA, or if the capture fails, every call is eager.
    """

    def __init__(self, function: Callable[[], None], device: torch.device) -> None:
        self._function, self._call_count = function, 0
        self.is_captured, is_cuda = False, device.type == "cuda"
        self._capture_stream = torch.cuda.Stream() if is_cuda else None  # type: ignore[no-untyped-call]

    def __call__(self) -> None:
        """Enqueue one call on the current stream."""
        if (stream := self._capture_stream) is not None:
            self._call_count += 1
            stream.wait_stream(current := torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                if self._call_count > _EAGER_CALLS:
                    self._capture()
                self._function()
            current.wait_stream(stream)
        else:
            self._function()

    def _capture(self) -> None:
        self._capture_stream, graph = None, torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                self._function()
        except RuntimeError as error:
            log.warning(f"Training without a CUDA graph, more slowly: {format_single_line(error)}")
        else:
            self._function, self.is_captured = graph.replay, True
