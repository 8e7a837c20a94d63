"""What the command line does with no arguments: shows what this GPU gains, and what to try next."""

import argparse
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torch_sgemm import enable, matmul

from ..bench import display, gpu
from ..ops import OPS, PRODUCTS
from ..products.accuracy import contract_error, normwise_error
from ..products.shapes import Shape
from ..protocol import Call, Op, worst_of
from ..timing import UNSTEADY

# For each op: a title, and its shape on a large GPU and on a small one.
WORK = {
    "products": ("product", "4096x4096x4096", "2048x2048x2048"),
    "attention": (
        "attention, with backward",
        "2x16x4096x4096x128:causal:backward",
        "1x8x1024x1024x64:causal:backward",
    ),
    "convolutions": (
        "convolution, with backward",
        "32x256x256:28x28:3:backward",
        "8x128x128:28x28:3:backward",
    ),
    "solvers": ("Cholesky", "cholesky:8192", "cholesky:2048"),
}
_SECONDS = 0.4  # of timed calls, for each row

_NEXT = """
Now try it on your own script, which needs no change:

    python -m torch_sgemm run --profile --verify your_script.py"""


class _Row(NamedTuple):
    cells: list[str]
    spread: float = 0
    is_wrong: bool = False


def run(options: argparse.Namespace) -> int:
    if reason := gpu.why_none():
        print(f"No GPU figures: {reason}")
        return _check_on_cpu()
    card = gpu.current()
    print("{gpu}, driver {driver}, torch {torch}\n".format_map(card.environment()), flush=True)
    rungs = card.choose_kernels(["ladder"])
    is_large = card.facts.fma_flops > 20e12 and card.properties.total_memory > 15 << 30
    rows: list[_Row] = []
    with display.progress(len(WORK)) as begin:
        for name, (title, large, small) in WORK.items():
            begin(title)
            op = OPS[name]
            try:
                with op.settings(is_timed=True):
                    kernels = ["smem", rungs[-1]] if op is PRODUCTS else []
                    rows += _rows(card, op, title, large if is_large else small, kernels)
            except torch.OutOfMemoryError:
                rows.append(_Row([title, *[""] * 7, "out of memory"]))
    header = ["work", "shape", "with", "torch, ms", "ours", "gain", "torch's error", "ours", ""]
    table = display.Table(header, left=(0, 1, 2, 8))
    for row in rows:
        table.add(*row.cells)
    table.print()
    print("\nAll is in float32, without TF32. Errors are norm-wise, against float64.")
    print(f"smem is a teaching kernel, and {rungs[-1]} is the top rung of their ladder.")
    if (spread := max(row.spread for row in rows)) > UNSTEADY:
        print(f"Warning: the times spread by up to {spread:.0%}. Is another program using the GPU?")
    print(_NEXT)
    return int(any(row.is_wrong for row in rows))


def _rows(card: gpu.Gpu, op: Op, title: str, text: str, kernels: list[str]) -> Iterator[_Row]:
    """One for each of these kernels by name, and then what enable() makes of the call."""
    shape = op.parse(text)
    inputs = op.inputs(shape, card.device)
    contract = op.contract(inputs)
    counts = enable()
    ways: dict[str, Call] = op.contenders(kernels) if kernels else {}
    labels = [title, shape.text]
    for name, way in (ways | {"enable()": counts(op.baseline)}).items():
        torchs, ours = card.time(
            [functools.partial(x, inputs) for x in (op.baseline, way)], _SECONDS
        )
        sides = torchs, ours
        reasons = [] if name in ways else [why for _, why in counts._counts() if why]
        # What enable() leaves is torch's own result, whose method owes nothing to our contract.
        is_wrong = not reasons and contract.worst(ours.result) > 1
        cells = [*labels, name, *(f"{x.seconds * 1e3:.2f}" for x in sides)]
        cells.append(f"{torchs.seconds / ours.seconds:.2f}x")
        cells += [f"{worst_of(contract.normwise_errors(x.result).values()):.1e}" for x in sides]
        cells.append(f"left to torch: {reasons[0]}" if reasons else "WRONG" * is_wrong)
        yield _Row(cells, max(x.spread for x in sides), is_wrong)
        labels = ["", ""]


def _check_on_cpu() -> int:
    shape = Shape(256, 256, 256)
    a, b = shape.operands("cpu")
    result = matmul(a, b)
    passed = contract_error(result, a, b) <= 1
    print(
        f"On the CPU, where torch_sgemm hands products to torch, a {shape.sizes} product has an "
        f"error of {normwise_error(result, a, b):.1e} against float64: "
        f"{'within' if passed else 'OUTSIDE'} the accuracy contract."
    )
    return int(not passed)
