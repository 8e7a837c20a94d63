"""torch's time over ours on an op's seeded random shapes, under enable() and by name.

The exit status is 1 if enable() loses on one, or a result is wrong. A call that enable() leaves to
torch would be timed against itself, so it loses only by running other kernels, or by the host's
time to judge it.
"""

import argparse
import csv
import itertools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import torch_sgemm
from torch_sgemm._tools.bench.arguments import explained
from torch_sgemm._tools.bench.display import Table
from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.ops import OPS
from torch_sgemm._tools.program import UserError
from torch_sgemm._tools.protocol import Op, OpShape
from torch_sgemm._tools.sizes import parse_size
from torch_sgemm._tools.timing import loop_seconds

from .harness import LEAST_SPEEDUP, SECONDS, Judge, agree, run_benchmark, verdict

CALLS_IN_A_ROW = 8
ROWS_SHOWN = 12
MOST_MICROSECONDS_TO_JUDGE = 10  # for each call that is left, beside what LEAST_SPEEDUP allows
HOST_ROUNDS = (8, 64)  # the second only if the first is over the limit
ENABLED, CHOICE = "enable()", "enable() over the faster side"


class Row(NamedTuple):
    """Microseconds. The GPU's leave out the host's time, and those by the clock include it."""

    shape: OpShape
    part: str
    is_right: bool
    torch_gpu: float
    enabled_gpu: float
    by_name_gpu: float
    torch_clock: float
    enabled_clock: float
    by_name_clock: float
    is_left: bool
    is_fast_enough: bool

    def speedups(self) -> dict[str, float]:
        return {
            ENABLED: self.torch_gpu / self.enabled_gpu,
            "by name": self.torch_gpu / self.by_name_gpu,
            "enable(), clock": self.torch_clock / self.enabled_clock,
            "by name, clock": self.torch_clock / self.by_name_clock,
            CHOICE: min(self.torch_gpu, self.by_name_gpu) / self.enabled_gpu,
        }

    def verdict(self) -> str:
        return verdict(self.is_fast_enough, self.is_right)


def clock_seconds(call: Callable[[], object]) -> float:
    """For each of several calls in a row; the better of two tries. A long call is its own row."""
    if (one := loop_seconds(call, 1)) > SECONDS:
        return one
    return min(loop_seconds(call, CALLS_IN_A_ROW) for _ in range(2))


def in_either_order(card: Gpu, calls: Sequence[Callable[[], object]]) -> list[float]:
    """Each one's better time in longer runs. cuDNN's can depend on its place among the calls."""
    first, second = card.time(calls, 5 * SECONDS), card.time(calls[::-1], 5 * SECONDS)[::-1]
    return [min(x.seconds, y.seconds) for x, y in zip(first, second, strict=True)]


def calls_left(call: Callable[[], object]) -> int:
    """How many calls enable() leaves to torch in it; 0 if it takes any."""
    with torch_sgemm.enable() as enabled:
        call()
    counts = enabled._counts()
    return counts.total() if all(why for _, why in counts) else 0


def kernels_of(call: Callable[[], object]) -> list[str]:
    with torch.profiler.profile() as profile:
        call()
        torch.cuda.synchronize()
    on_gpu = torch.autograd.DeviceType.CUDA
    return sorted(event.name for event in profile.events() if event.device_type == on_gpu)


def host_seconds(call: Callable[[], object]) -> float:
    """Until it returns, which is mostly before the GPU is done."""
    call()  # so that throwing the switch has not just cooled the caches
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def is_judged_quickly(call: Callable[[], object], left: int) -> bool:
    """By each side's least time, since noise only adds."""
    torchs = enabled = math.inf
    for rounds in HOST_ROUNDS:
        for _ in range(rounds):
            torchs = min(torchs, host_seconds(call))
            with torch_sgemm.enable():
                enabled = min(enabled, host_seconds(call))
        if enabled <= torchs / LEAST_SPEEDUP + left * MOST_MICROSECONDS_TO_JUDGE * 1e-6:
            return True
    return False


def measure(card: Gpu, op: Op, shape: OpShape) -> Iterator[Row]:
    inputs = op.inputs(shape, card.device)
    judge = Judge(op, inputs)
    for name, theirs, ours in op.parts(inputs):
        calls = [theirs, torch_sgemm.enable()(theirs), ours]
        timings = card.time(calls, SECONDS)
        torchs, enabled, by_name = (timing.result for timing in timings)
        is_either = agree(enabled, by_name) or agree(enabled, torchs)
        seconds = [*(timing.seconds for timing in timings), clock_seconds(theirs)]
        if seconds[0] < LEAST_SPEEDUP * seconds[1]:
            seconds[:2] = in_either_order(card, calls[:2])
        is_fast_enough = seconds[0] >= LEAST_SPEEDUP * seconds[1]
        left = calls_left(theirs)
        if left and not is_fast_enough:  # torch was timed against itself, unless we added work
            is_same = kernels_of(calls[0]) == kernels_of(calls[1]) != []
            is_fast_enough = is_same and is_judged_quickly(theirs, left)
        with torch_sgemm.enable():
            seconds.append(clock_seconds(theirs))
        seconds.append(clock_seconds(ours))
        is_right = is_either and judge.accepts(by_name, torchs)
        microseconds = (round(x * 1e6, 2) for x in seconds)
        yield Row._make([shape, name, is_right, *microseconds, bool(left), is_fast_enough])


def print_summary(rows: list[Row]) -> None:
    names = list(rows[0].speedups())
    table = Table(["", "geometric mean", "least", f"under {LEAST_SPEEDUP}x"])
    for name in names:
        speedups = [row.speedups()[name] for row in rows]
        slow, mean = sum(x < LEAST_SPEEDUP for x in speedups), statistics.geometric_mean(speedups)
        table.add(name, f"{mean:.2f}x", f"{min(speedups):.2f}x", f"{slow} of {len(rows)}")
    table.print()
    print(f"{sum(row.is_left for row in rows)} of these were left to torch.\n")
    table = Table(["worst choices", "", "torch, us", *names[:-1], "", ""], left=(0, 1))
    in_order = sorted(rows, key=lambda row: (not row.verdict(), row.speedups()[CHOICE]))
    for row in in_order[: max(ROWS_SHOWN, sum(bool(row.verdict()) for row in rows))]:
        cells = (f"{row.speedups()[name]:.2f}x" for name in names[:-1])
        notes = "left" * row.is_left, row.verdict()
        table.add(str(row.shape), row.part, f"{row.torch_gpu:.1f}", *cells, *notes)
    table.print()


def run(card: Gpu, options: argparse.Namespace) -> bool:
    op, rows, end = OPS[options.op], [], time.monotonic() + options.seconds
    classes = {x.group for x in itertools.islice(op.random_shapes(0), 500 * bool(options.only))}
    if unknown := set(options.only) - classes:
        raise UserError(f"no random shape of {op.name} has the class {', '.join(sorted(unknown))}")
    shapes = (x for x in op.random_shapes(options.seed) if x.group in (options.only or [x.group]))
    # Each row is saved at once, so a run that is cut short keeps them.
    with open(options.csv, "w", buffering=1, newline="") as file, op.settings(is_timed=True):
        writer = csv.writer(file)
        writer.writerow(Row._fields)
        for shape in itertools.islice(shapes, options.count):
            for row in measure(card, op, shape):
                writer.writerow(row)
                rows.append(row)
            if time.monotonic() > end:
                break
    print_summary(rows)
    return not any(row.verdict() for row in rows)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("op", choices=OPS)
    add("--count", type=explained(parse_size), default=100, help="of shapes (default: 100)")
    add("--seconds", type=float, default=math.inf, help="stop after so long")
    add("--only", nargs="+", default=[], metavar="CLASS", help="such as lu_factor, of the solvers")
    add("--seed", type=int, default=0)
    add("--csv", type=Path, default=os.devnull, metavar="FILE", help="save each shape's times")
    return run_benchmark(parser, run, arguments)


if __name__ == "__main__":
    sys.exit(main())
