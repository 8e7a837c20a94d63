"""What a wholly masked tile costs, as a share of one that is computed."""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from torch_sgemm._tools.attention import Inputs
from torch_sgemm._tools.attention.shapes import AttentionShape
from torch_sgemm._tools.bench.display import Table
from torch_sgemm._tools.bench.gpu import Gpu
from torch_sgemm._tools.ops import OPS

from ..harness import SECONDS, agree, run_benchmark, verdict

SHAPE = AttentionShape(1, 16, 16, 4096, 4096, 64, backward=True)
TILE = 64
MOST_COST = 0.2  # with the work that no mask spares, such as the split of Q, K and V


def patterns(length: int, device: torch.device) -> dict[str, Tensor]:
    keys = torch.arange(length, device=device)
    queries = keys[:, None]
    return {
        "triangle": queries >= keys,
        "window": (queries - keys).abs() < length // 16,
        "8 documents": queries * 8 // length == keys * 8 // length,
        "padding": keys[None] < length // 4,
    }


def additive(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -math.inf)


def pairs(inputs: Inputs) -> Iterator[tuple[str, Tensor, Inputs, Inputs]]:
    """What is visible, the masked call, and one whose mask is of that type but hides nothing."""
    masks = patterns(inputs.key.shape[2], inputs.key.device)
    yield "is_causal", masks["triangle"], inputs.but(is_causal=True), inputs
    for name, visible in masks.items():
        full = torch.ones_like(visible)
        yield f"{name}, boolean", visible, inputs.but(mask=visible), inputs.but(mask=full)
        masked, unmasked = (inputs.but(mask=additive(x)) for x in (visible, full))
        yield f"{name}, -inf", visible, masked, unmasked


def live_share(visible: Tensor) -> float:
    tiles = torch.nn.functional.max_pool2d(visible[None].float(), TILE, ceil_mode=True)
    return float(tiles.mean())


def run(card: Gpu, options: argparse.Namespace) -> bool:
    table = Table(["mask", "live tiles", "ms", "all live, ms", "torch, ms", "cost", ""])
    op, verdicts = OPS["attention"], []
    for name, visible, masked, unmasked in pairs(op.inputs(SHAPE, card.device)):
        theirs, own = card.time([partial(x, masked) for x in (op.baseline, op.by_name)], SECONDS)
        (whole,) = card.time([partial(op.by_name, unmasked)], SECONDS)
        live = live_share(visible)
        cost = (own.seconds / whole.seconds - live) / (1 - live)
        verdicts.append(verdict(cost <= MOST_COST, agree(own.result, theirs.result)))
        times = (f"{timing.seconds * 1e3:.3f}" for timing in (own, whole, theirs))
        table.add(name, f"{live:.0%}", *times, f"{cost:.0%}", verdicts[-1])
    table.print()
    print(f"\n{SHAPE.label}, forward and backward. {MOST_COST:.0%} is allowed.")
    return not any(verdicts)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.attention.masked", description=__doc__
    )
    return run_benchmark(parser, run, arguments)


if __name__ == "__main__":
    sys.exit(main())
