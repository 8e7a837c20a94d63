"""Times calls that are more than one real product, in loops by the clock, without and with
enable(). The exit status is 1 if one is wrong, or has lost the gain that it had."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

import torch_sgemm
from torch_sgemm._tools.bench.display import Table
from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.convolution import Inputs
from torch_sgemm._tools.convolution.settings import float32_cudnn
from torch_sgemm._tools.ops import OPS
from torch_sgemm._tools.protocol import Outputs
from torch_sgemm._tools.timing import loop_seconds

from .harness import LEAST_SPEEDUP, Step, agree, run_benchmark, step_of

ROUNDS, CALLS_IN_A_ROW = 9, 5
SHORT = "known to be short"


class Row(NamedTuple):
    name: str
    step: Step
    target: float = LEAST_SPEEDUP
    reached: float | None = None  # where the target has never been met, the gain not to fall under

    def verdict(self, gain: float) -> str:
        if gain >= self.target:
            return ""
        return SHORT if self.reached and gain >= self.reached else "UNDER"


def distances(device: torch.device) -> Iterator[Row]:
    randn = partial(torch.randn, device=device)
    step = step_of(torch.cdist, randn(131072, 128), randn(1024, 128))
    yield Row("cdist, 131072 and 1024 points of 128", step, 3.5)
    for batch, m, n, k in [(1, 16384, 8192, 3), (1, 8192, 8192, 768), (32, 1024, 1024, 64)]:
        step = step_of(torch.cdist, randn(batch, m, k), randn(batch, n, k))
        yield Row(f"cdist, {batch} x {m} and {n} points of {k}", step)
    step = step_of(torch.cdist, randn(8192, 50), randn(999, 50), gradient=randn(8192, 999))
    yield Row("cdist, 8192 and 999 points of 50, and backward", step)


def complex_products(device: torch.device) -> Iterator[Row]:
    for batch, size, gains in [(100, 512, (2.2, 1.9)), (100, 256, ()), (8, 999, ())]:
        a, b, gradient = torch.randn(3, batch, size, size, dtype=torch.complex64, device=device)
        name = f"{batch} complex products of {size}^3"
        yield Row(name, step_of(torch.bmm, a, b), *gains)
        yield Row(f"{name}, and backward", step_of(torch.bmm, a, b, gradient=gradient))


def groups(device: torch.device) -> Iterator[Row]:
    op = OPS["grouped"]
    for text, target in [
        ("128:8192x768x2048", 5),
        ("128:16384x512x512", 5),
        ("128:32768x768x2048", LEAST_SPEEDUP),
        ("128:8192x256x256:backward", LEAST_SPEEDUP),
        ("32:16384x1024x1024", LEAST_SPEEDUP),
    ]:
        step = partial(op.through_torch, op.inputs(op.parse(text), device))
        yield Row(f"uneven groups, {text}", step, target)


def _packed(*values: torch.Tensor, offsets: torch.Tensor, most: int, mask: int) -> torch.Tensor:
    """What attention on nested tensors comes to, without the time of their Python."""
    return torch.ops.aten._efficient_attention_forward(
        *values, None, offsets, offsets, most, most, 0.0, mask, values[0].requires_grad
    )[0]


def sequences(device: torch.device) -> Iterator[Row]:
    for count, least, most, heads, size, is_causal, target in [
        (64, 64, 512, 12, 64, False, 2),
        (16, 256, 2048, 16, 64, True, 2),
        (8, 512, 4096, 8, 128, True, 2),
        (256, 16, 128, 12, 32, False, LEAST_SPEEDUP),
        (512, 5, 40, 8, 64, False, LEAST_SPEEDUP),
    ]:
        ends = torch.randint(least, most + 1, [count]).cumsum(0)
        *values, gradient = torch.randn(4, 1, int(ends[-1]), heads, size, device=device)
        offsets = functional.pad(ends, (1, 0)).to(device, torch.int32)
        attend = partial(_packed, offsets=offsets, most=most, mask=int(is_causal))
        name = f"attention, {count} sequences of {least} to {most}, {heads} heads of {size}"
        name += ", causal" * is_causal
        yield Row(name, step_of(attend, *values), target)
        yield Row(f"{name}, and backward", step_of(attend, *values, gradient=gradient), target)


def decoding(device: torch.device) -> Iterator[Row]:
    op = OPS["attention"]
    for text in ["1x16x1x8192x256", "1x8x1x1024x256", "8x8x4x4096x256", "64x8x1x1024x256"]:
        step = partial(op.through_torch, op.inputs(op.parse(text), device))
        yield Row(f"decoding, {text}", step, 1.5)


def convolutions(device: torch.device) -> Iterator[Row]:
    op = OPS["convolutions"]
    for text, target in [
        ("48x96x96:56x56:7:groups=96:channels_last", 3),
        ("48x96x96:56x56:7:groups=96", LEAST_SPEEDUP),
        ("64x240x240:28x28:5:groups=240", LEAST_SPEEDUP),
        ("32x512x512:500:31:groups=512", LEAST_SPEEDUP),
        ("32x96x96:56x56:5", 1.5),
        ("64x96x96:32x32:5", 1.5),
        ("32x96x96:28x28:5", LEAST_SPEEDUP),  # cuDNN's FFT fits it exactly
        ("16x64x64:64x64:7", LEAST_SPEEDUP),
        ("64x128x256:28x28:3:stride=2", LEAST_SPEEDUP),
    ]:
        step = partial(op.through_torch, op.inputs(op.parse(f"{text}:backward"), device))
        yield Row(f"convolution {text}, and backward", step, target)


def penalties(device: torch.device) -> Iterator[Row]:
    def step(inputs: Inputs) -> Outputs:
        x, weight = (y.detach().requires_grad_() for y in (inputs.input, inputs.weight))
        score = inputs.bound(functional)(x, weight / 32).tanh().sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return {"dWeight": torch.autograd.grad(slope.square().sum(), weight)[0]}

    op = OPS["convolutions"]
    for text, target in [
        ("128x64x64:32x32:3", 3),
        ("64x128x256:16x16:4:stride=2", LEAST_SPEEDUP),
        ("32x128x128:1024:5", LEAST_SPEEDUP),
    ]:
        inputs = op.inputs(op.parse(text), device)
        yield Row(f"gradient penalty through {text}", partial(step, inputs), target)


KINDS: dict[str, Callable[[torch.device], Iterator[Row]]] = {
    "distances": distances,
    "complex": complex_products,
    "groups": groups,
    "sequences": sequences,
    "decoding": decoding,
    "convolutions": convolutions,
    "penalties": penalties,
}


def least_seconds(step: Step) -> tuple[float, float]:
    """Without and with enable(). Noise only adds time, and most of it is from waking autograd's
    thread, so the backward pass runs in this one."""
    theirs = ours = math.inf
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(ROUNDS):
            theirs = min(theirs, loop_seconds(step, CALLS_IN_A_ROW))
            with torch_sgemm.enable():
                ours = min(ours, loop_seconds(step, CALLS_IN_A_ROW))
    return theirs, ours


@float32_cudnn(benchmark=False)
def run(card: Gpu, options: argparse.Namespace) -> bool:
    torch.manual_seed(0)
    table, verdicts = Table(["", "torch, ms", "enable(), ms", "gain", "target", ""]), []
    for row in (row for kind in options.only or KINDS for row in KINDS[kind](card.device)):
        with torch_sgemm.enable():
            outputs = row.step()
        is_right = agree(outputs, row.step())
        del outputs
        theirs, ours = least_seconds(row.step)
        verdicts.append("WRONG" if not is_right else row.verdict(theirs / ours))
        times = f"{theirs * 1e3:.3f}", f"{ours * 1e3:.3f}", f"{theirs / ours:.2f}x"
        table.add(row.name, *times, f"{row.target}x", verdicts[-1])
    table.print()
    return set(verdicts) <= {"", SHORT}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=KINDS, help="these kinds of call")
    return run_benchmark(parser, run, arguments)


if __name__ == "__main__":
    sys.exit(main())
