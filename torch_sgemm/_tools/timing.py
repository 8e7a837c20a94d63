"""How every figure of this project is timed: CUDA events, a cold L2, sides in turn, medians."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

UNSTEADY = 0.1  # a spread
_FEWEST_ROUNDS = 5  # or, where those take long, as many as fit in _LONG_RUN but at least two
_LONG_RUN, _LONG_CALL = 0.5, 0.02  # seconds
_MOST_ROUNDS = 200
_MOST_FLUSH_PASSES = 64  # a call that synchronises outwaits any flush


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # the interquartile range over the median
    result: Any  # of the last timed call, for the caller to check


class _Stopwatch:
    """Times one call's work on the GPU, without the host's time to queue it.

    The L2 flush before the call also keeps the GPU busy while the host queues it. If the GPU got to
    the call first, its idle time is in the sample: then that is taken again, after a longer flush.
    """

    def __init__(self) -> None:
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        self.scratch = torch.empty(max(l2_bytes, 2**24), dtype=torch.int32, device="cuda")
        self.passes = 1

    def sample(self, call: Callable[[], Any]) -> tuple[Callable[[], float], Any]:
        """A function that gives the seconds once the GPU is done, and the call's result."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        while True:
            for _ in range(self.passes):
                self.scratch.zero_()
            start.record()
            began = time.perf_counter()
            result = call()
            end.record()
            if time.perf_counter() - began > _LONG_CALL:  # no flush would hide it
                self.passes = _MOST_FLUSH_PASSES
            if not start.query() or self.passes >= _MOST_FLUSH_PASSES:
                return lambda: start.elapsed_time(end) / 1e3, result
            self.passes *= 2
            del result


def time_calls(calls: Sequence[Callable[[], Any]], seconds: float = 0.2) -> list[Timing]:
    """Times the calls in turn on the current GPU, for about `seconds` in all, after a warm-up."""
    stopwatch = _Stopwatch()
    results = [call() for call in calls]

    def run(rounds: int) -> list[list[float]]:
        readings: list[list[Callable[[], float]]] = [[] for _ in calls]
        for _ in range(rounds):
            for index, call in enumerate(calls):
                results[index] = None  # so that the call can have this memory again
                reading, results[index] = stopwatch.sample(call)
                readings[index].append(reading)
        torch.cuda.synchronize()
        return [[read() for read in side] for side in readings]

    torch.cuda.synchronize()
    began = time.perf_counter()
    run(1)
    one = time.perf_counter() - began
    fewest = min(max(math.ceil(_LONG_RUN / one), 2), _FEWEST_ROUNDS)
    rounds = min(max(int(seconds / one), fewest), _MOST_ROUNDS)
    sides = zip(run(rounds), results, strict=True)
    return [Timing(statistics.median(x), spread_of(x), result) for x, result in sides]


def spread_of(samples: Sequence[float]) -> float:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / median


def wait_for_gpus() -> None:
    """For those that are in use. It would start the others."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(index):
            torch.cuda.synchronize(index)


def timed(step: Callable[[], Any]) -> tuple[float, Any]:
    """By the clock, since a program's time includes the host's; and the result."""
    wait_for_gpus()
    start = time.perf_counter()
    result = step()
    if isinstance(result, Iterator):  # whose work is still to come
        result = list(result)
    wait_for_gpus()
    return time.perf_counter() - start, result


def loop_seconds(call: Callable[[], Any], calls: int) -> float:
    """One call of a loop by the clock, which counts the host's time if that is the longer."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls
