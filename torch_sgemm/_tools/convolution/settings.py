"""cuDNN's switches while convolutions are timed and checked."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def _setting(flags: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(flags, name)
    setattr(flags, name, value)
    try:
        yield
    finally:
        setattr(flags, name, before)


def cudnn_benchmark(is_on: bool) -> contextlib.AbstractContextManager[None]:
    """If so, cuDNN tries its algorithms on each new shape."""
    return _setting(torch.backends.cudnn, "benchmark", is_on)


@contextlib.contextmanager
def float32_cudnn(benchmark: bool = True) -> Iterator[None]:
    """TF32 off."""
    cudnn: Any = torch.backends.cudnn
    with cudnn_benchmark(benchmark), _setting(cudnn.conv, "fp32_precision", "ieee"):
        yield
