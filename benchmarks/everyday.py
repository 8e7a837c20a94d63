"""Times ordinary values and shapes that are hard for us. The exit status is 1 past a limit."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import torch_sgemm
from torch_sgemm._tools.bench.display import Table
from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.convolution.settings import float32_cudnn
from torch_sgemm._tools.ops import OPS
from torch_sgemm._tools.protocol import OpContract

from .harness import SECONDS, Step, agree, run_benchmark, step_of, verdict


class Row(NamedTuple):
    name: str
    limit: float
    torchs: Step
    by_name: Step | None = None  # or else, torch's under enable()
    contract: OpContract | None = None  # or else, it must agree with torch's


def attention_rows(device: torch.device) -> Iterator[Row]:
    op, randn = OPS["attention"], partial(torch.randn, device=device)
    shape = op.parse("4x12x1024x1024x64:backward")
    for family in ("pooled_gradient", "relu_in_v_and_gradient", "offset_in_v"):
        inputs = op.inputs(shape, device, family)
        yield Row(f"attention, {family}", 0.65, partial(op.through_torch, inputs))
    inputs = op.inputs(shape, device, "pooled_gradient")
    inputs.value[..., 0] *= 1e4
    yield Row(
        "attention, pooled_gradient, a large channel", 0.65, partial(op.through_torch, inputs)
    )
    for family in ("large_offsets", "large_entries"):
        for shape in op.modes(op.parse("1x28x2048x2048x128:causal")):
            inputs = op.inputs(shape, device, family)
            name = f"attention, {family}" + ", forward" * (not shape.backward)
            yield Row(name, 0.5, partial(op.through_torch, inputs), contract=op.contract(inputs))

    for name, queries, keys in [
        ("200,000 keys", (1, 64, 64), (1, 200_000, 64)),
        ("5-D", (128, 128, 2, 8, 16), (128, 128, 2, 8, 16)),
    ]:
        operands = randn(queries), randn(keys), randn(keys)
        for gradient in (None, randn(queries)):
            label = f"attention, {name}" + ", forward" * (gradient is None)
            torchs, ours = (
                step_of(library.scaled_dot_product_attention, *operands, gradient=gradient)
                for library in (F, torch_sgemm)
            )
            yield Row(label, 1.05, torchs)
            yield Row(f"{label}, by name", 1.05, torchs, ours)


def convolution_rows(device: torch.device) -> Iterator[Row]:
    step = partial(step_of, partial(F.conv2d, padding=1))
    shapes = (16, 128, 64, 64), (128, 128, 3, 3), (16, 128, 64, 64)
    images, filters, gradient = (torch.randn(shape, device=device) for shape in shapes)
    offsets = torch.arange(64, device=device) - 31.5
    bell = (-(offsets[:, None] ** 2 + offsets**2) / 18).exp()
    yield Row("convolution, a bell", 1.1, step(images * bell, filters, gradient=gradient))
    yield Row("convolution, a bell, forward", 1.1, step(images * bell, filters))
    uneven = gradient * (-40 * torch.rand(16, 1, 64, 64, device=device)).exp()
    yield Row("convolution, an uneven gradient", 1.1, step(images, filters, gradient=uneven))


def product_rows(device: torch.device) -> Iterator[Row]:
    rand, identity = partial(torch.rand, device=device), torch.eye(4096, device=device)
    places = torch.arange(8192, device=device)
    kernel = (-(((places[:, None] - places) / 20) ** 2)).exp()
    yield Row("the square of an RBF kernel", 1.1, step_of(torch.mm, kernel, kernel))
    points = rand(4096, 2)
    kernel = (-(((points[:, None] - points).norm(dim=2) / 0.02) ** 2)).exp() + 0.01 * identity
    factorise = step_of(lambda a: torch.linalg.cholesky_ex(a).L, kernel)
    yield Row("Cholesky of a narrow kernel", 1.1, factorise)
    # Here torch's method converges at once.
    decompose = step_of(lambda a: torch.linalg.svd(a).S, torch.ones(1024, 1024, device=device))
    yield Row("the SVD of a matrix of ones", 2.5, decompose)
    table = torch.randn(4096, 4096, device=device)
    one_hot = identity[torch.randint(4096, [4096], device=device)]
    yield Row("one_hot @ table", 1.1, step_of(torch.mm, one_hot, table))
    yield Row("table @ a permutation", 1.1, step_of(torch.mm, table, identity.flip(0)))
    one_hot, table = identity[torch.randint(64, [1 << 20], device=device), :64], table[:64, :128]
    yield Row("a tall one_hot @ a small table", 1.25, step_of(torch.mm, one_hot, table))

    offs = torch.arange(1, 5, device=device, dtype=torch.int32) << 18
    tokens, experts, gradient = rand(1 << 20, 64), rand(4, 64, 64), rand(1 << 20, 64)
    grouped = partial(F.grouped_mm, offs=offs)
    yield Row("four long groups", 1.05, step_of(grouped, tokens, experts, gradient=gradient))


ROWS = (attention_rows, convolution_rows, product_rows)


@float32_cudnn()
def run(card: Gpu, options: argparse.Namespace) -> bool:
    torch.manual_seed(0)
    table, verdicts = Table(["", "torch, ms", "ours over torch's", "limit", ""]), []
    for row in (row for rows in ROWS for row in rows(card.device)):
        calls = [row.torchs, row.by_name or torch_sgemm.enable()(row.torchs)]
        theirs, ours = card.time(calls, 4 * SECONDS)
        if row.contract:
            is_right = not row.contract.failures(ours.result)
        else:
            is_right = agree(ours.result, theirs.result)
        ratio = ours.seconds / theirs.seconds
        verdicts.append(verdict(ratio <= row.limit, is_right))
        table.add(
            row.name, f"{theirs.seconds * 1e3:.3f}", f"{ratio:.2f}", str(row.limit), verdicts[-1]
        )
    table.print()
    return not any(verdicts)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.everyday", description=__doc__)
    return run_benchmark(parser, run, arguments)


if __name__ == "__main__":
    sys.exit(main())
