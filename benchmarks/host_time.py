"""Host time of one call on 32x32 matrices, for torch and for each way into our kernels,
and of calls whose shape is new each time.

The GPU finishes such a product before the next is issued, so a loop's time is the host's.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

import torch_sgemm

CALLS, ROUNDS = 200, 21


def microseconds(function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        function(a, b)
    return (time.perf_counter() - start) / CALLS * 1e6


def new_shapes() -> None:
    """Every call has another M, so that no plan or heuristic is at hand on the first pass."""
    x, weight = torch.randn(4000, 256, device="cuda"), torch.randn(256, 256, device="cuda")
    operands = [x[:rows] for rows in range(1, len(x) + 1)]

    def one_pass(weight: Tensor) -> float:
        seconds = 0.0
        for first in range(0, len(operands), CALLS):
            torch.cuda.synchronize()  # or a full queue would make the host wait
            start = time.perf_counter()
            for a in operands[first : first + CALLS]:
                torch.mm(a, weight)
            seconds += time.perf_counter() - start
        return seconds / len(operands) * 1e6

    print(f"\n{f'{len(x)} values of M':24}{'first pass':>12}{'second':>10}")
    for name, is_enabled in [("torch.mm", False), ("torch.mm, enabled", True)]:
        with torch_sgemm.enable() if is_enabled else nullcontext():
            one_pass(weight[:, :252])  # loads the kernels
            print(f"{name:24}{one_pass(weight):12.2f}{one_pass(weight):10.2f}")


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    plain = {
        "torch.matmul": torch.matmul,
        "torch.ops.sgemm.matmul": torch.ops.sgemm.matmul,
        "torch_sgemm.matmul": torch_sgemm.matmul,
    }
    # enable() comes last, since its overrides stay registered and add to torch's own time.
    groups: list[tuple[Callable[[], AbstractContextManager], dict[str, Any]]] = [
        (nullcontext, plain),
        (torch_sgemm.enable, {"torch.matmul, enabled": torch.matmul}),
    ]
    print(f"{torch.cuda.get_device_name()}, median microseconds a call")
    print(f"{'':24}{'no grad':>10}{'with grad':>10}")
    for context, functions in groups:
        operands = [torch.randn(32, 32, device="cuda", requires_grad=g) for g in (False, True)]
        samples: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in functions}
        with context():
            for _ in range(ROUNDS):
                for name, function in functions.items():
                    for times, x in zip(samples[name], operands, strict=True):
                        times.append(microseconds(function, x, x))
        for name, columns in samples.items():
            print(f"{name:24}" + "".join(f"{statistics.median(t):10.2f}" for t in columns))
    new_shapes()


if __name__ == "__main__":
    main()
