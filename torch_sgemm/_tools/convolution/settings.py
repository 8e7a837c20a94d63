"""cuDNN's switches while convolutions are timed and checked."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def float32_cudnn(benchmark: bool = True) -> Iterator[None]:
    """TF32 off. With `benchmark`, cuDNN tries its algorithms on each new shape."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.conv.fp32_precision
    cudnn.benchmark, cudnn.conv.fp32_precision = benchmark, "ieee"
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.conv.fp32_precision = before
