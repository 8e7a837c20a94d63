"""Times a Triton tf32x3 product beside ours and torch's.

It takes the options of `torch-sgemm bench`, for a forward pass:

    python benchmarks/triton_peer.py --sizes 2048,4096,8192

Triton tunes the tiling for each shape before it is timed.
"""

import argparse
import sys
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from torch_sgemm._tools.bench import runner
from torch_sgemm._tools.bench.arguments import add_bench_options
from torch_sgemm._tools.program import run_program

TILINGS = [
    triton.Config({"TILE_M": m, "TILE_N": n, "TILE_K": k}, num_warps=warps, num_stages=stages)
    for m, n, k, warps, stages in [
        (128, 128, 32, 8, 3),
        (128, 128, 64, 8, 3),
        (128, 64, 32, 4, 4),
        (64, 64, 32, 4, 3),
    ]
]
BAND = tl.constexpr(8)  # rows of tiles that run together, so that they share B in L2


@triton.autotune(TILINGS, key=["m", "n", "k", "a_col", "b_col"])
@triton.jit
def product_kernel(  # type: ignore[no-untyped-def]  # Triton gives annotations its own meaning
    a, a_batch, a_row, a_col,
    b, b_batch, b_row, b_col,
    c, m, n, k,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    matrix = (tl.program_id(0) // (tiles_m * tiles_n)).to(tl.int64)
    tile = tl.program_id(0) % (tiles_m * tiles_n)
    band_top, in_band = tile // (BAND * tiles_n) * BAND, tile % (BAND * tiles_n)
    band_height = tl.minimum(BAND, tiles_m - band_top)
    rows = (band_top + in_band % band_height) * TILE_M + tl.arange(0, TILE_M)[:, None]
    cols = in_band // band_height * TILE_N + tl.arange(0, TILE_N)[None, :]
    steps = tl.arange(0, TILE_K)

    a += matrix * a_batch + rows * a_row + steps[None, :] * a_col
    b += matrix * b_batch + steps[:, None] * b_row + cols * b_col
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for done in range(0, k, TILE_K):
        a_tile = tl.load(a, (rows < m) & (steps[None, :] < k - done), 0.0)
        b_tile = tl.load(b, (cols < n) & (steps[:, None] < k - done), 0.0)
        total = tl.dot(a_tile, b_tile, total, input_precision="tf32x3")
        a += TILE_K * a_col
        b += TILE_K * b_row
    tl.store(c + matrix * m * n + rows * n + cols, total, (rows < m) & (cols < n))


def triton_tf32x3(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b for two matrices, or two batches of them."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    if max(m * k, k * n, m * n) >= 2**31:
        sys.exit("the Triton peer takes matrices of under 2^31 entries")
    c = a.new_empty((*a.shape[:-1], n))
    batch = c.numel() // (m * n)
    a, b = a.expand(batch, m, k), b.expand(batch, k, n)

    def grid(tiling: dict[str, int]) -> tuple[int]:
        return (batch * triton.cdiv(m, tiling["TILE_M"]) * triton.cdiv(n, tiling["TILE_N"]),)

    product_kernel[grid](a, *a.stride(), b, *b.stride(), c, m, n, k)
    return c


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description="Time a Triton product beside ours and torch's.")
    add_bench_options(parser)
    options = parser.parse_args(arguments)
    if options.backward:
        sys.exit("the Triton peer has no backward")
    peer = {"triton-tf32x3": lambda inputs: {"result": triton_tf32x3(inputs.a, inputs.b)}}
    return run_program(lambda: runner.run(options, {"products": peer}))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
