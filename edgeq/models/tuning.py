"""torch's performance settings during training."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional

from edgeq.utils.host import describe_machine

_MATMUL = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
# This routes matrix products to oneDNN, which still uses fp32 on a CPU without Intel's AMX.
_ONEDNN_PRECISION = "bf16"


@contextmanager
def configure_torch(threads: int) -> Iterator[None]:
    """Use `threads` threads, deterministic cuDNN and the faster BLAS, and restore all on exit."""
    threads_before, precision_before = torch.get_num_threads(), _MATMUL.fp32_precision
    torch.set_num_threads(threads)
    if _is_onednn_faster():
        _MATMUL.fp32_precision = _ONEDNN_PRECISION
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            yield
    finally:
        torch.set_num_threads(threads_before)
        _MATMUL.fp32_precision = precision_before


def reduce_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that multiplies in bf16 if `device` is a GPU that has it in hardware."""
    if device.type != "cuda" or not torch.cuda.is_bf16_supported(including_emulation=False):
        return nullcontext()
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)  # a CUDA graph needs none


def _is_onednn_faster() -> bool:
    """MKL uses only 256-bit vectors on AMD CPUs."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AMD" in describe_machine()["processor"]


def pad_rows(rows: torch.Tensor) -> torch.Tensor:
    """Append zero rows up to one of a few sizes if oneDNN is in use: it compiles each shape."""
    if _MATMUL.fp32_precision != _ONEDNN_PRECISION or get_proxy_mode():
        return rows
    padding = -len(rows) % 2 ** max(6, len(rows).bit_length() - 4)
    return functional.pad(rows, (0, 0, 0, padding))
