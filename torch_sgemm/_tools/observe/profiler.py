"""Fills a Profile while a program runs, in bounded memory.

A thread of its own traces the GPU for a window of time, sums the window up, drops its events, and
rests. The binding's timeline (csrc/torch/common/timeline.h) tells which op launched each kernel.
"""

import bisect
import contextlib
import ctypes
import itertools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import DeviceType

from torch_sgemm._extension import _C

from .profile import Kernel, Profile

_MOST_EVENTS = 40_000  # in a window
_LONGEST_WINDOW, _POLL = 10.0, 0.05  # seconds
_REST = 25  # times as long as the summing, which holds the program up
_SETTLING = 1.0  # in which a window's last launches and kernels end
_CUPTI_ACTIVITIES = (1, 2, 4, 5, 10, 17, 38, 39)  # the CUpti_ActivityKinds that torch turns on
_LONGEST_WAIT = 5.0  # for the GPU, at the end

# Its public profilers wait for the GPU, which would end another thread's capture of a graph.
_torchs: Any = torch.autograd.profiler


class Profiler:
    """Without a GPU, it times the ops themselves. `scale` lets a window hold more events."""

    def __init__(self, on_gpu: bool, scale: float = 1) -> None:
        self.profile = Profile(device="GPU" if on_gpu else "CPU")
        self._on_gpu, self._scale = on_gpu, scale
        self._is_tracing, self._has_ended = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        # A process can have only one trace at a time, so this one ends when another begins.
        self._prepare, _torchs._prepare_profiler = _torchs._prepare_profiler, self._give_way

    def _give_way(self, *arguments: Any, **keywords: Any) -> None:
        self.stop()
        self.profile.note = "it ended when the program began a profile of its own"
        self._prepare(*arguments, **keywords)

    def start(self) -> None:
        if _torchs._is_profiler_enabled:
            self.profile.note = "another profiler is running"
        elif not self._has_ended.is_set():
            with self._noting_failure():
                os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or newer torch logs each window
                self._begin_trace()  # the first must be on the thread that imported torch
                self._end_trace()()
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
                self._is_tracing.wait()

    def stop(self) -> None:
        if self._thread and self._thread.is_alive():
            deadline = time.monotonic() + _LONGEST_WAIT
            with contextlib.suppress(RuntimeError):  # the GPU's error is the program's to report
                while self._on_gpu and not torch.cuda.current_stream().query():
                    if time.monotonic() > deadline:
                        break
                    time.sleep(_POLL)
            self._has_ended.set()
            self._thread.join()
        self._has_ended.set()
        if _torchs._prepare_profiler == self._give_way:
            _torchs._prepare_profiler = self._prepare

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.profile.note = f"torch's profiler raised {type(error).__name__}: {error}"
            self._is_tracing.set()

    def _begin_trace(self) -> None:
        if self._on_gpu:
            trace = _torchs.profile(use_cpu=False, use_device="cuda", use_kineto=True)
            self._prepare(trace.config(), trace.kineto_activities)
            _torchs._enable_profiler(trace.config(), trace.kineto_activities)
        _C.start_timeline()

    def _end_trace(self, settling: float = 0) -> Callable[[], list[Kernel]]:
        """Gives a function that collects it. That empties CUPTI's buffers by force, which breaks
        them if the program is still writing there. So the recording stops a while before."""
        if not self._on_gpu:
            marks = _C.stop_timeline()
            return lambda: list(_ops_on_cpu(marks))
        for kind in _CUPTI_ACTIVITIES:
            ctypes.CDLL(torch._C.__file__).cuptiActivityDisable(kind)
        marks = _C.stop_timeline()
        self._has_ended.wait(settling)
        return lambda: list(kernels_with_ops(_torchs._disable_profiler().events(), marks))

    def _run(self) -> None:
        length, most_events = _LONGEST_WINDOW, self._scale * _MOST_EVENTS
        traced, rested, began = 0.0, 0.0, time.monotonic()
        with self._noting_failure():
            while not self._has_ended.is_set():
                self._begin_trace()
                self._is_tracing.set()
                opened = time.monotonic()
                while not self._has_ended.wait(_POLL):
                    if time.monotonic() - opened > length or _C.timeline_size() > most_events:
                        break
                closed = time.monotonic()
                collect, kernels = self._end_trace(_SETTLING), []
                settled, window = time.monotonic(), closed - opened
                with self._noting_failure():  # the next window may do better
                    kernels = collect()
                self.profile.add(kernels)  # now, as a worker may be killed while this rests
                summed = time.monotonic()
                self._has_ended.wait(min(_REST * (summed - settled), (summed - began) / 2))
                rest = time.monotonic() - summed + settled - closed
                self.profile.add(kernels, weight=rest / window)
                traced, rested = traced + window, rested + rest
                # The replays of a CUDA graph make no marks.
                length = min(window * most_events / max(len(kernels), 1), _LONGEST_WINDOW)
            if rested > traced / 10 and not self.profile.note:
                self.profile.note = f"from samples of {traced / (traced + rested):.0%} of the time"


def _by_thread(marks: Iterable[tuple]) -> dict[int, list[tuple[int, str, str | None]]]:
    threads = defaultdict(list)
    for nanoseconds, thread, pthread, op, reason in marks:
        threads[thread].append((nanoseconds, op, reason))
        threads[pthread] = threads[thread]
    return threads


def _ops_on_cpu(marks: Sequence[tuple]) -> Iterator[Kernel]:
    for own in {id(x): x for x in _by_thread(marks).values()}.values():
        for (start, op, reason), (end, _, _) in itertools.pairwise(own):
            if op:
                yield Kernel((start - marks[0][0]) / 1e9, (end - marks[0][0]) / 1e9, op, op, reason)


def kernels_with_ops(events: Sequence[Any], marks: Sequence[tuple]) -> Iterator[Kernel]:
    """A kernel has the correlation id of the host's call that launched it."""
    threads, labels, on_gpu = _by_thread(marks), {}, []
    for event in events:
        if event.device_type() == DeviceType.CUDA:
            on_gpu.append(event)
        elif own := threads.get(event.device_resource_id() % 2**32):
            middle = event.start_ns() + event.duration_ns() // 2
            if index := bisect.bisect(own, middle, key=lambda mark: mark[0]):
                labels[event.correlation_id()] = own[index - 1][1:]
    for event in on_gpu:
        if event.duration_ns() > 0 and not event.is_user_annotation():
            start = (event.start_ns() - on_gpu[0].start_ns()) / 1e9
            op, reason = labels.get(event.correlation_id(), ("", None))
            end = start + event.duration_ns() / 1e9
            yield Kernel(start, end, event.name(), op, reason, event.device_index())


def profile_of(step: Callable[[], Any], on_gpu: bool) -> Profile:
    """Of one call, which must wait for the GPU. One window should hold it all."""
    profiler = Profiler(on_gpu, scale=10)
    try:
        profiler.start()
        step()
    finally:
        profiler.stop()
    return profiler.profile
