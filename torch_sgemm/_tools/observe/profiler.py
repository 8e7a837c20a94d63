"""Fills a Profile while a program runs, in bounded memory.

A thread of its own traces the GPU for a window of time, sums the window up, drops its events, and
rests. The binding's timeline (csrc/torch/common/timeline.h) tells which op launched each kernel.
"""

import bisect
import contextlib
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
from torch_sgemm._torch_private import GpuTracer

from ..timing import wait_for_gpus
from .profile import Kernel, Profile

_MOST_EVENTS, _OVERFULL = 40_000, 800_000  # in a window
_LONGEST_WINDOW, _POLL = 10.0, 0.05  # seconds
_REST = 25  # times as long as the summing, which holds the program up
_LONGEST_WAIT = 5.0  # for the GPU, at the very end
_PATIENCE = 60.0  # for the main thread at the end of a window, unless other threads overfill it


class Profiler:
    """Without a GPU, it times the ops themselves. `scale` lets a window hold more events."""

    def __init__(self, on_gpu: bool, scale: float = 1) -> None:
        self.profile = Profile(device="GPU" if on_gpu else "CPU")
        self._on_gpu, self._most_events = on_gpu, scale * _MOST_EVENTS
        self._is_tracing, self._has_ended = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._tracer = GpuTracer(self._give_way)

    def _give_way(self) -> None:
        self.stop()
        self.profile.note = "it ended when the program began a profile of its own"

    def start(self) -> None:
        if self._tracer.is_another_running():
            self.profile.note = "another profiler is running"
        elif not self._has_ended.is_set():
            with self._noting_failure():
                os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or newer torch logs each window
                self._begin_trace()  # the first must be on the thread that imported torch
                self._end_trace()
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
                self._is_tracing.wait()

    def stop(self) -> None:
        is_running = self._thread and self._thread.is_alive()
        deadline = time.monotonic() + _LONGEST_WAIT
        with contextlib.suppress(RuntimeError):  # the GPU's error is the program's to report
            while is_running and self._on_gpu and time.monotonic() < deadline:
                if torch.cuda.current_stream().query():
                    break
                time.sleep(_POLL)
        self._has_ended.set()
        if self._thread and is_running:
            self._thread.join()
        self._tracer.close()

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.profile.note = f"it ended when torch raised {type(error).__name__}: {error}"
            self._is_tracing.set()

    @contextlib.contextmanager
    def _main_thread_paused(self, is_tracing: bool) -> Iterator[bool]:
        """Says whether it is. CUPTI loses track of a thread for good if tracing begins or ends
        during one of its CUDA calls. Nor may we wait for the GPU while it captures a graph."""
        deadline = time.monotonic() + _PATIENCE
        try:
            while not (is_paused := _C.ask_for_pause(self._on_gpu)):
                is_late = time.monotonic() > deadline or _C.timeline_size() > _OVERFULL
                if self._has_ended.wait(0.001) or (is_tracing and is_late):
                    break
            yield is_paused
        finally:
            _C.end_pause()

    def _begin_trace(self) -> None:
        if self._on_gpu:
            self._tracer.begin()
        _C.start_timeline()

    def _end_trace(self) -> list[Kernel]:
        marks = _C.stop_timeline()
        if not self._on_gpu:
            return list(_ops_on_cpu(marks))
        return list(kernels_with_ops(self._tracer.end(), marks))

    def _run(self) -> None:
        length, traced, rested, began = _LONGEST_WINDOW, 0.0, 0.0, time.monotonic()
        with self._noting_failure():
            self._begin_trace()
            self._is_tracing.set()
            while True:
                opened = time.monotonic()
                while not self._has_ended.wait(_POLL) and time.monotonic() - opened < length:
                    if _C.timeline_size() > self._most_events:
                        break
                with self._main_thread_paused(is_tracing=True) as is_paused:
                    if is_paused:
                        with contextlib.suppress(RuntimeError):
                            wait_for_gpus()
                    closed = time.monotonic()
                    kernels = self._end_trace()
                    self.profile.add(kernels)  # now, as a worker may be killed while this rests
                summed, window = time.monotonic(), closed - opened
                if not (is_paused or self._has_ended.is_set()):
                    self.profile.note = "it ended when the main thread ran no Python for a while"
                    return
                self._has_ended.wait(min(_REST * (summed - closed), (summed - began) / 2))
                rest = time.monotonic() - summed
                self.profile.repeat_last(rest / window)
                traced, rested = traced + window, rested + rest
                # The replays of a CUDA graph make no marks.
                length = min(window * self._most_events / max(len(kernels), 1), _LONGEST_WINDOW)
                with self._main_thread_paused(is_tracing=False):
                    if self._has_ended.is_set():
                        break
                    self._begin_trace()
            if rested > traced / 10:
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
