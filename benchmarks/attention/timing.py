"""Times ways to compute attention on the same inputs, and checks that they agree."""

import functools
from collections.abc import Callable, Sequence

import torch

from torch_sgemm._attention_contract import Attention, Inputs, Outputs
from torch_sgemm._bench.gpu import Gpu
from torch_sgemm._timing import Timing

SECONDS = 0.005
MOST_DIFFERENCE = 1e-3  # it catches a gross fault; the tests hold the contract


def agree(outputs: Outputs, expected: Outputs) -> bool:
    """Norm-wise where the expected values are finite, and absolutely for those under 1."""
    verdicts = []
    for name, x in expected.items():
        difference = torch.where(x.isfinite(), outputs[name] - x, 0).double().norm()
        size = x.nan_to_num(0, 0, 0).double().norm()
        verdicts.append(difference <= MOST_DIFFERENCE * (size + x.numel() ** 0.5))
    return bool(torch.stack(verdicts).all())


def time_checked(card: Gpu, label: str, calls: Sequence[Callable[[], Outputs]]) -> list[Timing]:
    """The first call is the one that the others must agree with."""
    timings = card.time(calls, SECONDS)
    if not all(agree(timing.result, timings[0].result) for timing in timings[1:]):
        raise SystemExit(f"{label}: the result is wrong")
    return timings


def time_sides(card: Gpu, label: str, inputs: Inputs, sides: Sequence[Attention]) -> list[Timing]:
    return time_checked(card, label, [functools.partial(inputs.run, side) for side in sides])


def verdict(is_within: bool) -> str:
    return "" if is_within else "OVER"
