"""Times XLA's float32-accurate products, through jax, beside ours and torch's.

    python -m benchmarks.xla_peer 4096x4096x4096 4096x4096x4096:NT

XLA runs on a stream of its own, which `bench` cannot time. So every side runs in a loop by the
clock, which is fair only to products that take longer than the host needs to queue them.
"""

import argparse
import functools
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

import torch_sgemm
from torch_sgemm._tools.bench.arguments import SHAPE_HELP, explained
from torch_sgemm._tools.bench.display import Table
from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.products.accuracy import normwise_error, torch_precision
from torch_sgemm._tools.products.shapes import parse_shape
from torch_sgemm._tools.timing import loop_seconds

from .harness import run_benchmark

ALGORITHMS = ("TF32_TF32_F32_X3", "BF16_BF16_F32_X6")
ROUNDS, CALLS_IN_A_ROW = 7, 50


def xla_product(a: Tensor, b: Tensor, layout: str, algorithm: str) -> Callable[[], Any]:
    """XLA gets the operands as they lie in memory, and folds any transposes into its product."""

    def oriented(pair: Sequence[Any]) -> list[Any]:
        return [x.mT if letter == "T" else x for x, letter in zip(pair, layout, strict=True)]

    precision = jax.lax.DotAlgorithmPreset[algorithm]
    product = jax.jit(lambda *pair: jax.numpy.matmul(*oriented(pair), precision=precision))
    return functools.partial(product, *map(jax.dlpack.from_dlpack, oriented((a, b))))


def seconds_of(call: Callable[[], Any]) -> float:
    def loop() -> None:
        for _ in range(CALLS_IN_A_ROW - 1):
            call()
        jax.block_until_ready(call())

    return loop_seconds(loop, 1) / CALLS_IN_A_ROW


@torch_precision("ieee")
def run(card: Gpu, options: argparse.Namespace) -> bool:
    table = Table(["shape", "kernel", "us", "TFLOP/s", "vs torch", "error"], left=(0, 1))
    for shape in options.shapes:
        a, b = shape.operands(card.device)
        sides: dict[str, Callable[[], Any]] = {
            "torch": functools.partial(torch.matmul, a, b),
            "auto": functools.partial(torch_sgemm.matmul, a, b),
            **{f"XLA {x}": xla_product(a, b, shape.layout, x) for x in ALGORITHMS},
        }
        # These first calls also compile and tune XLA's.
        results = (torch.from_dlpack(jax.block_until_ready(call())) for call in sides.values())
        errors = [normwise_error(result, a, b) for result in results]
        rounds = [[seconds_of(call) for call in sides.values()] for _ in range(ROUNDS)]
        times = [statistics.median(side) for side in zip(*rounds, strict=True)]
        for name, time, error in zip(sides, times, errors, strict=True):
            speed = f"{time * 1e6:.1f}", f"{shape.flops / time / 1e12:.1f}"
            table.add(shape.label, name, *speed, f"{times[0] / time:.2f}x", f"{error:.1e}")
    table.print()
    print(f"\njax {jax.__version__}, torch {torch.__version__}. error: norm-wise, against float64.")
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or it takes most of the GPU's memory
    parser = argparse.ArgumentParser(prog="python -m benchmarks.xla_peer", description=__doc__)
    add = parser.add_argument
    add("shapes", type=explained(parse_shape), nargs="+", metavar="MxNxK", help=SHAPE_HELP)
    return run_benchmark(parser, run, arguments)


if __name__ == "__main__":
    sys.exit(main())
