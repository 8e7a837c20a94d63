"""The three measurements of a program. Each builds it anew, and adds to its row."""

import contextlib
import gc
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

import torch_sgemm

from . import PROGRAMS, kernel_classes, reference
from .program import Step, seeded
from .results import ENABLED, TORCH, Row

_WARM_UPS = 2  # TorchScript, which e3nn uses, optimises in its second call
_LONGEST_KERNELS = 10


class Settings(NamedTuple):
    device: torch.device
    rounds: int


# enable() goes first: it does not reach attention that was compiled before its first call.
_WAYS: dict[str, Callable] = {ENABLED: torch_sgemm.enable, TORCH: contextlib.nullcontext}


def _wall_seconds(step: Step, device: torch.device) -> float:
    """Not the GPU's own clock, as for single ops: a program's time includes the host's."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start


def times(row: Row, settings: Settings) -> None:
    step = seeded(PROGRAMS[row.name].build, row.sizes, settings.device)
    samples: dict[str, list[float]] = {way: [] for way in _WAYS}
    for _ in range(_WARM_UPS + settings.rounds):
        for way, context in _WAYS.items():
            with context():
                samples[way].append(_wall_seconds(step, settings.device))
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


def kernels(row: Row, settings: Settings) -> None:
    step = seeded(PROGRAMS[row.name].build, row.sizes, settings.device)
    kind = settings.device.type.upper()
    with torch_sgemm.enable():
        for _ in range(_WARM_UPS):
            _wall_seconds(step, settings.device)
    activities = [getattr(ProfilerActivity, kind)]
    with torch_sgemm.enable() as counts, profile(activities=activities, acc_events=True) as trace:
        _wall_seconds(step, settings.device)
    busy = kernel_classes.busy_seconds(
        (event.time_range.start / 1e6, event.time_range.end / 1e6, event.name)
        for event in trace.events() or ()
        if event.device_type == getattr(DeviceType, kind) and not event.is_user_annotation
    )
    if not busy:
        raise RuntimeError("the profiler saw no kernel")
    row.shares = kernel_classes.shares(busy, row.seconds(ENABLED))
    row.longest_kernels = dict(list(busy.items())[:_LONGEST_KERNELS])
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
