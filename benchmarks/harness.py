"""What the benchmarks share: how they start and end, and how they tell a wrong result."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_sgemm._tools.bench import gpu
from torch_sgemm._tools.program import run_program
from torch_sgemm._tools.protocol import Op, Outputs, with_gradients

SECONDS = 0.005
LEAST_SPEEDUP = 0.95  # under enable(): the sweep holds us to it, and the fit sets margins for it
MOST_DIFFERENCE = 1e-3  # it catches a gross fault; the tests hold the contract

Step = Callable[[], Outputs]


def run_benchmark(
    parser: argparse.ArgumentParser,
    run: Callable[[gpu.Gpu, argparse.Namespace], bool],
    arguments: Sequence[str] | None,
) -> int:
    """The exit status, which is 1 unless `run` says that all was right and within its limits."""
    options = parser.parse_args(arguments)

    def on_the_gpu() -> int:
        card = gpu.current()
        print(f"{card.facts.name}\n", flush=True)
        return int(not run(card, options))

    return run_program(on_the_gpu)


def step_of(function: Callable[..., Any], *inputs: Tensor, gradient: Tensor | None = None) -> Step:
    arguments = {str(i): x for i, x in enumerate(inputs)}
    return functools.partial(with_gradients, function, arguments, gradient)


def agree(outputs: Outputs, expected: Outputs, least: float = 1) -> bool:
    """Norm-wise where the expected values are finite, and absolutely for those under `least`. NaN
    may spread less far, but may not vanish."""
    if not expected.keys() <= outputs.keys():
        return False
    verdicts = []
    for name, x in expected.items():
        difference = torch.where(x.isfinite(), outputs[name] - x, 0).abs().double().norm()
        size = x.abs().nan_to_num(0, 0, 0).double().norm()
        verdicts.append(difference <= MOST_DIFFERENCE * (size + least * x.numel() ** 0.5))
        verdicts.append(outputs[name].isnan().any() | ~x.isnan().any())
    return bool(torch.stack(verdicts).all())


class Judge:
    """Tells whether outputs of these inputs are right."""

    def __init__(self, op: Op, inputs: Any) -> None:
        self._op = op
        self._contract = functools.cache(lambda: op.contract(inputs))

    def accepts(self, outputs: Outputs, torchs: Outputs, least: float = 1) -> bool:
        """Within the contract. Where chance can break that, agreeing with torch is enough.

        Elsewhere torch is no reference: cuDNN spreads NaN, and can be off by a thousandth.
        """
        if not self._op.has_fixed_bound and agree(outputs, torchs, least):
            return True
        return not self._contract().failures(outputs)


def verdict(is_within: bool, is_right: bool = True) -> str:
    return "WRONG" if not is_right else "" if is_within else "OVER"
