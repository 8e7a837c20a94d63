"""The errors of LU, QR and SVD factors and of solutions, in float64, for each matrix of a batch.

Each name begins with the output that it judges. A rule's error is 0 if it holds, and Inf if not.
NaN in an output makes one of its errors NaN or Inf.
"""

import math

import torch
from torch import Tensor
from torch.linalg import matrix_norm, vector_norm

Errors = dict[str, Tensor]

_SURE_SIGN = 1e-4  # of its column's norm: rounding cannot move an entry that far
_MOST_ENTRIES_FOR_LAPACK = 512**2  # beyond that, its SVD is too slow for a reference


def wide(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def is_finite(x: Tensor) -> Tensor:
    return x.isfinite().flatten(1).all(1)


def rule(holds: Tensor) -> Tensor:
    return torch.where(holds, 0, math.inf).double()


def _over(error: Tensor, size: Tensor) -> Tensor:
    return (error / size).masked_fill_(error == 0, 0)


def _worst_column(product: Tensor, a: Tensor) -> Tensor:
    return _over(vector_norm(product.sub_(a), dim=1), vector_norm(wide(a), dim=1)).amax(1)


def _orthogonality(q: Tensor) -> Tensor:
    gram = q.mH @ q
    gram.diagonal(0, 1, 2).sub_(1)
    return gram.abs().amax((1, 2))


def _row_order(pivots: Tensor, rows: int) -> Tensor:
    """Of A, in L U. torch.lu_unpack would give a whole matrix."""
    orders = [list(range(rows)) for _ in pivots]
    for order, swaps in zip(orders, (pivots.clamp(1, rows) - 1).tolist(), strict=True):
        for i, j in enumerate(swaps):
            order[i], order[j] = order[j], order[i]
    return torch.tensor(orders, device=pivots.device)


def lu_product(lu: Tensor, pivots: Tensor) -> Tensor:
    """P L U."""
    count = pivots.shape[1]
    lower = wide(lu[:, :, :count]).tril(-1)
    lower.diagonal(0, 1, 2).fill_(1)
    lower = lower.take_along_dim(_row_order(pivots, lu.shape[1]).argsort()[..., None], 1)
    return lower @ wide(lu[:, :count].triu())


def of_lu(a: Tensor, lu: Tensor, pivots: Tensor, info: Tensor) -> Errors:
    places = torch.arange(1, pivots.shape[1] + 1, device=a.device)
    is_zero = lu.diagonal(0, 1, 2) == 0
    return {
        "LU columns": _worst_column(lu_product(lu, pivots), a),
        "LU at most 1 in L": rule(lu.tril(-1).abs().amax((1, 2)) <= 1),
        "pivots in range": rule(((places <= pivots) & (pivots <= a.shape[1])).all(1)),
        "info at the first zero": rule(info == (is_zero.int().argmax(1) + 1) * is_zero.any(1)),
    }


def _of_residual(residual: Tensor, a: Tensor, x: Tensor) -> Errors:
    """If A is singular, X need not be finite: a pivot may be zero, or tiny ones may overflow it."""
    errors = _over(matrix_norm(residual), matrix_norm(a.abs() @ x.abs()))
    if (is_lost := ~is_finite(x) & is_finite(a)).any():
        tall = a if a.shape[1] >= a.shape[2] else a.mT
        kept = torch.geqrf(tall)[0].diagonal(0, 1, 2).abs()
        errors.masked_fill_(is_lost & (kept <= 1e-13 * vector_norm(tall, dim=1)).any(1), 0)
    return {"result residual": errors}


def of_solution(a: Tensor, x: Tensor, b: Tensor, info: Tensor | None = None) -> Errors:
    a, x = wide(a), wide(x)
    errors = _of_residual(a @ x - b, a, x)
    if info is not None:
        errors["info only if not finite"] = rule((info == 0) | ~is_finite(x))
        errors["info for a zero column"] = rule((info > 0) | (a != 0).any(1).all(1))
    return errors


def of_least_squares(a: Tensor, x: Tensor, b: Tensor) -> Errors:
    """The residual's part in the range of A; or for a wide A, all of it, and X's useless part."""
    a, x = wide(a), wide(x)
    if a.shape[1] < a.shape[2]:
        q = torch.linalg.qr(a.mT).Q
        useless = _over(matrix_norm(x - q @ (q.mT @ x)), matrix_norm(x))
        return of_solution(a, x, b) | {"result of least norm": useless}
    return _of_residual(torch.linalg.qr(a).Q.mT @ (a @ x - b), a, x)


def _has_lapacks_signs(a: Tensor, r: Tensor) -> Tensor:
    """A sign is opposite to that of the entry that it replaces. Once rounding has decided one, all
    the later ones may differ."""
    packed, tau = torch.geqrf(a)
    exact = packed.diagonal(0, 1, 2)
    kept = (exact.abs() / vector_norm(a, dim=1)[:, : tau.shape[1]]).nan_to_num(1)
    is_sure = (tau - 1).abs() * kept * kept.cummin(1).values > _SURE_SIGN
    differs = r.diagonal(0, 1, 2) * exact < 0
    return rule(~(differs & (differs.cumsum(1) == 1) & is_sure).any(1))


def of_qr(a: Tensor, q: Tensor | None, r: Tensor) -> Errors:
    a, r = wide(a), wide(r)
    errors = {
        "R triangular": rule((r.tril(-1) == 0).flatten(1).all(1)),
        "R signs": _has_lapacks_signs(a, r),
    }
    if q is None:
        norms = vector_norm(a, dim=1, keepdim=True)
        gram = _over((r.mT @ r - a.mT @ a).abs(), norms.mT * norms)
        return errors | {"R Gram matrix": gram.amax((1, 2))}
    q = wide(q)
    return errors | {"Q R columns": _worst_column(q @ r, a), "Q orthogonal": _orthogonality(q)}


def of_singular_values(a: Tensor, s: Tensor, only_scales_differ: bool) -> Errors:
    a = wide(a.nan_to_num(0, 0, 0))
    if only_scales_differ:
        # With the largest columns first, even the smallest values come out right.
        order = vector_norm(a, dim=1, keepdim=True).argsort(descending=True)
        exact = torch.linalg.svdvals(a.take_along_dim(order, 2))
    elif a.numel() <= _MOST_ENTRIES_FOR_LAPACK:
        exact = torch.linalg.svdvals(a.cpu()).to(a.device)
    else:  # squaring costs under u of the largest value
        squares = torch.linalg.eigvalsh(a.mH @ a if a.shape[1] >= a.shape[2] else a @ a.mH)
        exact = squares.flip(1).clamp(min=0).sqrt()
    errors = {
        "S values": _over((s - exact).abs().amax(1), exact[:, 0]),
        "S sorted": rule((s.diff() <= 0).all(1) & (s[:, -1] >= 0)),
    }
    if only_scales_differ and a.shape[1] >= a.shape[2]:
        errors["S small values"] = _over((s - exact).abs(), exact).amax(1)
    return errors


def of_singular_vectors(a: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> Errors:
    a, u, vh, count = wide(a), wide(u), wide(vh), s.shape[1]
    residual = (u[:, :, :count] * s[:, None]) @ vh[:, :count] - a
    return {
        "U S Vh residual": _over(matrix_norm(residual), matrix_norm(a)),
        "U orthogonal": _orthogonality(u),
        "Vh orthogonal": _orthogonality(vh.mH),
    }
