"""Optimisers that precondition with matrices, on random gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .program import Outputs, Program, Step


def _orthogonalize(*gradients: Tensor) -> Outputs:
    # torch.optim.Muon always takes these steps in bfloat16.
    from pytorch_optimizer.optimizer.utils.matrix import zero_power_via_newton_schulz_5

    updates = [zero_power_via_newton_schulz_5(x, dtype=x.dtype) for x in gradients]
    return Outputs(torch.cat([x.flatten() for x in updates]))


def muon(layers: int, width: int) -> Step:
    of_a_layer = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
    return partial(_orthogonalize, *map(torch.randn, of_a_layer * layers))


def _optimize(gradients: Tensor, optimizer_of: Callable[[list[Tensor]], Any]) -> Outputs:
    weights = [torch.zeros_like(x, requires_grad=True) for x in gradients[0]]
    optimizer = optimizer_of(weights)
    for of_a_step in gradients:
        for weight, gradient in zip(weights, of_a_step, strict=True):
            weight.grad = gradient.clone()  # the optimiser changes it
        optimizer.step()
    return Outputs(torch.stack(weights).detach())


def shampoo(steps: int, blocks: int, width: int) -> Step:
    """One period of the preconditioner: its roots are computed in the last step."""
    from pytorch_optimizer import Shampoo

    optimizer = partial(Shampoo, preconditioning_compute_steps=steps)
    return partial(_optimize, torch.randn(steps, blocks, width, width), optimizer_of=optimizer)


def soap(steps: int, width: int) -> Step:
    """It finds its bases by eigh in the first step, and by QR in every tenth."""
    from pytorch_optimizer import SOAP

    return partial(_optimize, torch.randn(steps, 1, width, width), optimizer_of=SOAP)


PROGRAMS = {
    "muon": Program(
        "Muon's Newton-Schulz steps",
        muon,
        usual=dict(layers=4, width=2048),
        tiny=dict(layers=1, width=8),
    ),
    "shampoo": Program(
        "Shampoo",
        shampoo,
        usual=dict(steps=50, blocks=2, width=1024),
        tiny=dict(steps=4, blocks=2, width=8),
    ),
    "soap": Program("SOAP", soap, usual=dict(steps=40, width=2048), tiny=dict(steps=11, width=8)),
}
