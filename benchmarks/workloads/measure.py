"""The three measurements of a program. Each builds it anew, and adds to its row."""

import contextlib
import gc
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

import torch_sgemm
from torch_sgemm._tools.observe.kernel_classes import class_of
from torch_sgemm._tools.observe.profiler import profile_of
from torch_sgemm._tools.timing import timed

from . import PROGRAMS, reference
from .program import seeded
from .results import ENABLED, TORCH, Row

_WARM_UPS = 2  # TorchScript, which e3nn uses, optimises in its second call
_LONGEST_KERNELS = 10


class Settings(NamedTuple):
    device: torch.device
    rounds: int


_WAYS: dict[str, Callable] = {ENABLED: torch_sgemm.enable, TORCH: contextlib.nullcontext}


def times(row: Row, settings: Settings) -> None:
    step = seeded(PROGRAMS[row.name].build, row.sizes, settings.device)
    samples: dict[str, list[float]] = {way: [] for way in _WAYS}
    for _ in range(_WARM_UPS + settings.rounds):
        for way, context in _WAYS.items():
            with context():
                samples[way].append(timed(step)[0])
    row.samples = {way: seconds[_WARM_UPS:] for way, seconds in samples.items()}


def errors(row: Row, settings: Settings) -> None:
    step = seeded(PROGRAMS[row.name].build, row.sizes | row.sizes_for_errors, settings.device)
    outputs = {}
    for way, context in _WAYS.items():
        with context():
            outputs[way] = step()
    with _true_float32(benchmark=False):
        exact = reference.in_float64(step)
    row.errors = {way: reference.errors(found, exact) for way, found in outputs.items()}


def shares(by_kernel: Mapping[str, float], wall_seconds: float) -> dict[str, float]:
    """Of a step's time, largest first. While no kernel runs, the GPU waits for the host."""
    seconds = defaultdict(float, {"host": max(wall_seconds - sum(by_kernel.values()), 0)})
    for kernel, busy in by_kernel.items():
        seconds[class_of(kernel)] += busy
    total = sum(seconds.values())
    return {name: x / total for name, x in sorted(seconds.items(), key=lambda x: -x[1]) if x}


def kernels(row: Row, settings: Settings) -> None:
    step = seeded(PROGRAMS[row.name].build, row.sizes, settings.device)
    with torch_sgemm.enable():
        for _ in range(_WARM_UPS):
            timed(step)
    with torch_sgemm.enable() as counts:
        profile = profile_of(lambda: timed(step), on_gpu=settings.device.type == "cuda")
    if not profile.kernels:
        raise RuntimeError(str(profile))
    profile.set_total(row.seconds(ENABLED))
    row.shares = shares(profile.kernels, row.seconds(ENABLED))
    row.longest_kernels = dict(
        sorted(profile.kernels.items(), key=lambda x: -x[1])[:_LONGEST_KERNELS]
    )
    row.ops = profile.records()
    row.calls = counts.report().splitlines()


# The profiler goes last, since it may slow down every later launch in its process.
MEASUREMENTS = (times, errors, kernels)


def _true_float32(benchmark: bool) -> contextlib.AbstractContextManager:
    """Unlike float32_cudnn(), this covers RNNs too."""
    torch.set_float32_matmul_precision("highest")
    return torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=False)


def measured(measurement: Callable[[Row, Settings], None], row: Row, settings: Settings) -> Row:
    gc.collect()  # what is left of the program before
    torch.cuda.empty_cache()
    with _true_float32(benchmark=True):
        measurement(row, settings)
    return row
