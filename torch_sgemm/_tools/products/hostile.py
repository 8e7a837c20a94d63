"""Values that may make a product slow. Each family alters normal operands in place."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..draw import Draw
from .families import operands

Family = Callable[[Tensor, Tensor, Draw], object]


def _times(factor: float, a: Tensor, b: Tensor, draw: Draw) -> None:
    a.mul_(factor)
    b.mul_(factor)


def _too_large(every: int, a: Tensor, b: Tensor, draw: Draw) -> None:
    """Where these rows and columns meet, the result is too large for either tensor-core kernel."""
    _times(2.0**63, a[..., ::every, :], b[..., ::every], draw)


def _gaussian(a: Tensor, b: Tensor, draw: Draw) -> None:
    for x in (a, b.mT):
        x.copy_((-(((draw.index(x.shape[-2])[:, None] - draw.index(x.shape[-1])) / 20) ** 2)).exp())


def _select(lines: Tensor) -> None:
    lines.copy_(torch.zeros_like(lines).scatter_(-1, lines.argmax(-1, keepdim=True), 1))


def _of_family(name: str, a: Tensor, b: Tensor, draw: Draw) -> None:
    x, y = operands(name, a.shape[-2], b.shape[-1], a.shape[-1], a.device)
    a.copy_(x)
    b.copy_(y)


HOSTILE: dict[str, Family] = {
    "normal": lambda a, b, draw: None,
    "one Inf": lambda a, b, draw: a[..., 3:4, 0].fill_(math.inf),
    "one late NaN": lambda a, b, draw: a[..., 3:4, -1].fill_(math.nan),
    "0.1% NaN": lambda a, b, draw: a.masked_fill_(draw.uniform(0, 1, *a.shape) < 1e-3, math.nan),
    "Inf rows": lambda a, b, draw: a[..., ::128, -1].fill_(math.inf),
    "both 1e12": partial(_times, 1e12),
    "both 1e17": partial(_times, 1e17),
    "all NaN": partial(_times, math.nan),
    "all too large": partial(_too_large, 1),
    "scattered": partial(_too_large, 32),  # the most that are repaired one by one
    "Gaussian": _gaussian,
    "one-hot rows": lambda a, b, draw: _select(a),
    "one-hot columns": lambda a, b, draw: _select(b.mT),
    **{name: partial(_of_family, name) for name in ("softmax", "many_dwarfed", "overflow")},
}
