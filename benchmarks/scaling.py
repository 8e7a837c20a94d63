"""Time and peak memory at a usual size, and at ten times that.

The exit status is 1 if either grows faster than the work, the workspace passes its cap, or a result
is wrong.
"""

import argparse
import functools
import sys
from collections.abc import Sequence

from torch_sgemm._extension import _C
from torch_sgemm._tools.bench.display import Table
from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.linalg.decompositions import DECOMPOSITIONS
from torch_sgemm._tools.ops import OPS

from .harness import SECONDS, Judge, run_benchmark, verdict

# The first of each series is the usual size.
SERIES = {
    "products": [
        [
            "4096x4096x4096",
            "8825x8825x8825",
            "40960x4096x4096",
            "4096x40960x4096",
            "4096x4096x40960",
        ]
    ],
    "attention": [
        [f"1x8/2x{n}x{n}x128:causal:backward" for n in (4096, 40960)],
        [f"4x12x{n}x{n}x64:padding:backward" for n in (1024, 10240)],
        [f"2x32/8x1x{n}x128" for n in (8192, 81920)],
    ],
    "solvers": [
        *([f"{solver}:{n}" for n in (4096, 12953)] for solver in ("lu_factor", "inv", "qr")),
        ["qr:20000x256", "qr:200000x256"],
        ["qr:64x128x128", "qr:640x128x128"],
        ["svd:768", "svd:2429"],
    ],
}
MOST_GROWTH = 1.25  # of the time for each flop, and of the memory for each byte of traffic


def run(card: Gpu, options: argparse.Namespace) -> bool:
    op, verdicts = OPS[options.op], []
    table = Table(
        ["shape", "torch, ms", "ours, ms", "TFLOP/s", "torch, MB", "ours, MB", "workspace", ""]
    )
    for series in SERIES[op.name]:
        costs = []
        for shape in map(op.parse, series):
            with op.settings(is_timed=True):
                inputs = op.inputs(shape, card.device)
                calls = [functools.partial(side, inputs) for side in (op.baseline, op.by_name)]
                theirs, ours = card.time(calls, 10 * SECONDS)
                # The mean of very many values is small, so no absolute error is excused.
                is_right = Judge(op, inputs).accepts(ours.result, theirs.result, least=0)
                peaks = [card.peak_bytes(call) for call in calls]
            costs.append((ours.seconds / shape.flops, peaks[1] / shape.bytes))
            is_within = all(b <= MOST_GROWTH * a for a, b in zip(costs[0], costs[-1], strict=True))
            workspace = peaks[1] - sum(x.nbytes for x in ours.result.values())
            # Like torch's, a decomposition also holds copies of its matrix.
            is_within &= workspace <= _C.WORKSPACE_CAP or shape.group in DECOMPOSITIONS
            verdicts.append(verdict(is_within, is_right))
            table.add(
                str(shape),
                *(f"{x.seconds * 1e3:.3f}" for x in (theirs, ours)),
                f"{shape.flops / ours.seconds / 1e12:.1f}",
                *(f"{x / 1e6:.0f}" for x in (*peaks, workspace)),
                verdicts[-1],
            )
    table.print()
    return not any(verdicts)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("op", choices=SERIES)
    return run_benchmark(parser, run, arguments)


if __name__ == "__main__":
    sys.exit(main())
