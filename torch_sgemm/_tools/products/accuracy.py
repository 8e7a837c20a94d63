"""The accuracy contract, checked entry by entry against float64.

With u = 2^-24, each entry must be within (16 + 2 sqrt(K)) u (|A||B|) + K 2^-149 of the product,
and Inf and NaN must stand where float32 FMA would put them in some order of summation.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

UNIT_ROUNDOFF = 2.0**-24
SMALLEST = 2.0**-149
_LARGEST = torch.finfo(torch.float32).max
_CHUNK_ENTRIES = 1 << 24


@contextlib.contextmanager
def torch_precision(precision: str) -> Iterator[None]:
    """Where it holds already, nothing is set: the flag would stop following torch's general one."""
    flags = torch.backends.cuda.matmul
    before = flags.fp32_precision
    if precision != {"none": "ieee"}.get(before, before):
        flags.fp32_precision = precision
    try:
        yield
    finally:
        if flags.fp32_precision != before:
            flags.fp32_precision = before


def finite_size(x: Tensor) -> Tensor:
    return x.abs().nan_to_num_(nan=0.0, posinf=0.0)


class Sums:
    """What float32 may give for sums: within `bound` of `exact`, or what an overflow leaves.

    `size` is the sum of the finite terms' magnitudes, and `largest` is where they overflow.
    """

    def __init__(
        self, exact: Tensor, size: Tensor, bound: Tensor, largest: float = _LARGEST
    ) -> None:
        self.exact, self.bound = exact, bound
        # Some order overflows if the terms of one sign do so on their own.
        limit = largest - bound
        finite = exact.isfinite()
        up = (exact == math.inf) | (torch.where(finite, (size + exact) / 2, size) >= limit)
        down = (exact == -math.inf) | (torch.where(finite, (size - exact) / 2, size) >= limit)
        self._may_be_nan = exact.isnan() | (up & down)
        self._may_be_inf = up & (exact > -math.inf)
        self._may_be_minus_inf = down & (exact < math.inf)

    def allow_nan(self, where: Tensor) -> None:
        self._may_be_nan |= where

    def errors(self, result: Tensor) -> Tensor:
        """Each entry's error as a share of its bound: over 1 fails. Inf where it is no number."""
        if result.shape != self.exact.shape:
            raise ValueError(f"expected a result of shape {self.exact.shape}, got {result.shape}")
        result = result.detach()
        allowed = torch.where(result > 0, self._may_be_inf, self._may_be_minus_inf)
        allowed = torch.where(result.isnan(), self._may_be_nan, allowed)
        allowed = torch.where(result.isfinite(), result == self.exact, allowed)
        shares = (result - self.exact).abs_().div_(self.bound)
        return shares.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(allowed, 0)

    def worst(self, result: Tensor) -> Tensor:
        """The largest of errors(), as a tensor of no dimensions."""
        errors = self.errors(result)
        return errors.max() if errors.numel() else errors.sum()


def contract_units(terms: Any) -> Any:
    """The bound in units of u (|A||B|), for a count of terms or a tensor of counts."""
    return 16 + 2 * terms**0.5


class Reference(Sums):
    """What the contract allows for alpha (a @ b) + beta c. Nothing here waits for the GPU.

    `units` of u (|A||B|) stand in for the contract's 16 + 2 sqrt(K), to test another bound.
    """

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor | None = None,
        alpha: float = 1,
        beta: float = 0,
        units: float | None = None,
    ) -> None:
        k = a.shape[-1]
        a, b = a.detach().double(), b.detach().double()
        exact, size = a @ b, finite_size(a) @ finite_size(b)
        floor = k * SMALLEST
        if alpha == 0:
            exact, size = exact.zero_(), size.zero_()
        elif alpha != 1:
            exact, size = exact * alpha, size * abs(alpha)
            floor = floor * abs(alpha) + SMALLEST
        if c is not None and beta != 0:
            addend = beta * c.detach().double()
            exact, size = exact + addend, size + finite_size(addend)
            floor += SMALLEST
        bound = (units or contract_units(k)) * UNIT_ROUNDOFF * size + floor
        super().__init__(exact, size, bound, _LARGEST * min(1, abs(alpha) or 1))


def _chunks(result: Tensor, a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Cuts a product into ones whose float64 copies are small."""
    if min(a.dim(), b.dim()) < 2 or max(x.numel() for x in (result, a, b)) <= _CHUNK_ENTRIES:
        yield result, a, b
        return
    batch = result.shape[:-2]
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    longest = max(
        range(result.dim()), key=lambda d: (d < len(batch) and batch[d] > 1, result.size(d))
    )
    if result.size(longest) == 1:
        yield result, a, b
        return
    a_parts = (a, a) if longest == result.dim() - 1 else a.chunk(2, longest)
    b_parts = (b, b) if longest == result.dim() - 2 else b.chunk(2, longest)
    for parts in zip(result.chunk(2, longest), a_parts, b_parts, strict=True):
        yield from _chunks(*parts)


def contract_error(result: Tensor, a: Tensor, b: Tensor) -> float:
    """The worst entry of `result` as a @ b, as a share of its bound. Over 1 fails; never NaN."""
    worst = [Reference(x, y).worst(part) for part, x, y in _chunks(result, a, b)]
    return float(torch.stack(worst).max())


def normwise_error(result: Tensor, a: Tensor, b: Tensor) -> float:
    """|result - a @ b| / |a @ b| in the Frobenius norm. It ranks kernels, but hides bad entries."""
    squares = torch.zeros(2, dtype=torch.float64, device=result.device)
    for part, x, y in _chunks(result.detach(), a.detach(), b.detach()):
        exact = x.double() @ y.double()
        squares += torch.stack([(part - exact).square_().sum(), exact.square_().sum()])
    error, size = squares.sqrt().tolist()
    return error / size if size else error
