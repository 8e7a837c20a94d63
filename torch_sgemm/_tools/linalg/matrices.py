"""General matrices that test the decompositions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..draw import Draw
from ..protocol import Named
from .residuals import wide

# Each turns a batch of normal numbers into its own values, and may draw more.
FAMILIES: Named[Callable[[Tensor, Draw], Tensor]] = Named()
_GROWTH_ORDER = 24  # the largest whose LU factors are exact in float32


def _with_singular_values(a: Tensor, draw: Draw, values: Callable[[Tensor], Tensor]) -> Tensor:
    """`values` maps each one's place, from 0 to 1, to its value."""
    count = min(a.shape[-2:])
    left, right = (torch.linalg.qr(wide(x[..., :count])).Q for x in (a, draw.normal(*a.mT.shape)))
    places = draw.index(count).double() / max(count - 1, 1)
    return ((left * values(places)) @ right.mH).to(a.dtype)


def _of_rank(a: Tensor, draw: Draw, rank: int) -> Tensor:
    """No row or column is much smaller than the others, which would be another difficulty."""
    left, right = a[..., :rank], draw.normal(*a.shape[:-2], min(rank, a.shape[-1]), a.shape[-1])
    return (left + left.sgn()) @ (right + right.sgn())


def _with_one(a: Tensor, value: float) -> Tensor:
    """Only in the batch's last matrix."""
    if a.numel():
        a[..., -1, a.shape[-2] // 2, a.shape[-1] // 3] = value
    return a


@FAMILIES.add
def _mixed_units(a: Tensor, draw: Draw) -> Tensor:
    return a * 1e8 ** draw.uniform(-1, 1, *a.shape[:-2], 1, a.shape[-1]).real


@FAMILIES.add
def _pivot_growth(a: Tensor, draw: Draw) -> Tensor:
    """Wilkinson's matrix, again and again along the diagonal."""
    rows, columns = draw.index(a.shape[-2])[:, None], draw.index(a.shape[-1])
    is_one = (rows == columns) | (columns % _GROWTH_ORDER == _GROWTH_ORDER - 1)
    in_block = rows // _GROWTH_ORDER == columns // _GROWTH_ORDER
    return a.copy_((is_one.int() - (rows > columns).int()) * in_block)


@FAMILIES.add
def _one_zero_matrix(a: Tensor, _: Draw) -> Tensor:
    a[..., -1:, :, :] = 0
    return a


FAMILIES |= {
    "normal": lambda a, _: a,
    "condition_1e3": lambda a, draw: _with_singular_values(a, draw, lambda x: 1e3**-x),
    "condition_1e6": lambda a, draw: _with_singular_values(a, draw, lambda x: 1e6**-x),
    "condition_1e9": lambda a, draw: _with_singular_values(a, draw, lambda x: 1e9**-x),
    "repeated_values": lambda a, draw: _with_singular_values(a, draw, lambda x: 3 - (2 * x).ceil()),
    "rank_1": lambda a, draw: _of_rank(a, draw, 1),
    "rank_7": lambda a, draw: _of_rank(a, draw, 7),
    "equal_columns": lambda a, draw: a[..., draw.index(a.shape[-1]) // 2],
    "zero_columns": lambda a, draw: a.masked_fill_(draw.index(a.shape[-1]) % 3 == 1, 0),
    "zero": lambda a, _: a.zero_(),
    "identity": lambda a, _: a.copy_(torch.eye(*a.shape[-2:], device=a.device)),
    "near_1e25": lambda a, _: a * 1e25,
    "near_1e-25": lambda a, _: a * 1e-25,
    "large_offset": lambda a, _: a + 1e4,
    "one_nan": lambda a, _: _with_one(a, math.nan),
    "one_inf": lambda a, _: _with_one(a, math.inf),
}
