"""The SVD under enable() beside each of torch's drivers: one call by the clock, and its errors."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import torch_sgemm
from torch_sgemm._tools.bench.display import Table
from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.linalg.residuals import of_singular_values, of_singular_vectors
from torch_sgemm._tools.ops import OPS
from torch_sgemm._tools.products.accuracy import UNIT_ROUNDOFF
from torch_sgemm._tools.timing import timed

from .harness import run_benchmark

MATRICES = [
    *((f"svd:{order}", "normal") for order in (1024, 2048, 4096)),
    ("complex_svd:1536", "normal"),
    *(("svd:2048", family) for family in ("condition_1e9", "rank_7")),
]
SVD = partial(torch.linalg.svd, full_matrices=False)
WAYS = {
    "default": SVD,
    "gesvd": partial(SVD, driver="gesvd"),
    "gesvda": partial(SVD, driver="gesvda"),
    "enable()": torch_sgemm.enable()(SVD),
}


def cells(way: str, a: Tensor) -> list[str]:
    try:
        seconds, (u, s, vh) = timed(partial(WAYS[way], a))
        if seconds < 1:  # or else the first call's costs hardly count
            seconds = timed(partial(WAYS[way], a))[0]
    except RuntimeError:
        if way == "enable()":
            raise
        return ["raises"]
    residual, *orthogonality = of_singular_vectors(a, u, s, vh).values()
    errors = residual, torch.maximum(*orthogonality), of_singular_values(a, s, False)["S values"]
    return [f"{seconds * 1e3:.1f}", *(f"{x.item() / UNIT_ROUNDOFF:.0f}" for x in errors)]


def run(card: Gpu, _: argparse.Namespace) -> bool:
    op = OPS["solvers"]
    table = Table(["matrix", "", "", "ms", "residual", "orthogonality", "values"], left=(0, 1, 2))
    with op.settings(is_timed=True):
        for text, family in MATRICES:
            a = op.inputs(op.parse(text), card.device, family).matrix
            for way in WAYS:
                table.add(text, family, way, *cells(way, a))
    table.print()
    print("\nErrors are in u, against float64.")
    return True


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.svd_drivers", description=__doc__)
    return run_benchmark(parser, run, arguments)


if __name__ == "__main__":
    sys.exit(main())
