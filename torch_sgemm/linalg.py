"""torch's Cholesky factorisation and triangular solve, with its signatures, on our kernels.

torch computes what they do not cover or would lose: tensors that are not on a GPU with fast tensor
cores, dtypes other than float32, and small matrices.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._extension import _C
from ._torch_private import PLAIN_TYPES, may_be_transformed, raise_if_failed
from .functional import matmul

__all__ = ["cholesky", "cholesky_ex", "solve_triangular"]

_Result = TypeVar("_Result")


def cholesky(input: Tensor, *, upper: bool = False, out: Tensor | None = None) -> Tensor:
    """`torch.linalg.cholesky`. Like it, this waits for the GPU to see whether it must raise."""
    if out is not None or not _needs_our_op(input):
        return _on_our_kernels(torch.linalg.cholesky, input, upper=upper, out=out)
    factor, info = _ops._cholesky_ex(input, upper)
    raise_if_failed(info, "linalg.cholesky")
    return factor


def cholesky_ex(
    input: Tensor,
    *,
    upper: bool = False,
    check_errors: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`torch.linalg.cholesky_ex`: the named tuple (L, info)."""
    if out is not None or not _needs_our_op(input):
        function = torch.linalg.cholesky_ex
        return _on_our_kernels(function, input, upper=upper, check_errors=check_errors, out=out)
    factor, info = _ops._cholesky_ex(input, upper)
    if check_errors:
        raise_if_failed(info, "linalg.cholesky_ex")
    return torch.return_types.linalg_cholesky_ex((factor, info))  # type: ignore[attr-defined]


def solve_triangular(
    input: Tensor,
    B: Tensor,
    *,
    upper: bool,
    left: bool = True,
    unitriangular: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.linalg.solve_triangular`: X such that input X = B, or X input = B unless `left`."""
    if out is None and _needs_our_op(input, B):
        return _ops._solve_triangular(input, B, upper, left, unitriangular)
    options = {"upper": upper, "left": left, "unitriangular": unitriangular, "out": out}
    return _on_our_kernels(torch.linalg.solve_triangular, input, B, **options)


def _on_our_kernels(function: Callable[..., _Result], *tensors: Tensor, **options: Any) -> _Result:
    """Calls torch's function with our kernels in front of its own, but only while it runs."""
    if torch.compiler.is_compiling():
        return function(*tensors, **options)
    return _by_name(function, *tensors, **options)


def _by_name(function: Callable[..., _Result], *tensors: Tensor, **options: Any) -> _Result:
    results = []
    _C.solve_by_name(lambda: results.append(function(*tensors, **options)))
    return results.pop()


def _needs_our_op(*tensors: Tensor) -> bool:
    """A graph and a backward pass run later, so only an op of our own keeps them on our kernels."""
    if not all(type(x) in PLAIN_TYPES and x.dtype == torch.float32 for x in tensors):
        return False
    if may_be_transformed():
        return False  # only torch's op has rules for these
    if torch.compiler.is_compiling():
        return True
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    order, columns = (max(x.shape[-2:], default=0) for x in (tensors[0], tensors[-1]))
    if not needs_gradient or not _C.may_take_solver(order, columns):
        return False
    return _C.can_run_solvers(str(tensors[0].device))


def _torchs_cholesky(a: Tensor, upper: bool) -> tuple[Tensor, ...]:
    return tuple(torch.linalg.cholesky_ex(a, upper=upper))


def _save_factor(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.upper = inputs[1]
    ctx.save_for_backward(output[0])


def _cholesky_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None]:
    (factor,) = ctx.saved_tensors
    if ctx.upper:
        factor, gradient = factor.mT, gradient.mT
    inner = matmul(factor.mT, gradient).tril()
    inner = (inner + inner.tril(-1).mT) / 2
    inner = solve_triangular(factor.mT, inner, upper=True)
    return solve_triangular(factor, inner, upper=False, left=False), None


def _torchs_solve(a: Tensor, b: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    return torch.linalg.solve_triangular(a, b, upper=upper, left=left, unitriangular=unitriangular)


def _save_solution(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[2:]
    ctx.save_for_backward(inputs[0], output)


def _solve_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (a, x), (upper, left, unit) = ctx.saved_tensors, ctx.options
    of_a = None
    of_b = solve_triangular(a.mT, gradient, upper=not upper, left=left, unitriangular=unit)
    if ctx.needs_input_grad[0]:
        of_a = -(matmul(of_b, x.mT) if left else matmul(x.mT, of_b))
        of_a = of_a.triu(int(unit)) if upper else of_a.tril(-int(unit))
    return of_a, of_b, None, None, None


def _define(name: str, schema: str, function: Callable[..., Any], save: Any, backward: Any) -> None:
    name = f"sgemm::{name}"
    torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(name, "default", lambda *arguments: _by_name(function, *arguments))
    torch.library.register_fake(name, function)
    torch.library.register_autograd(name, backward, setup_context=save)


_define(
    "_cholesky_ex",
    "(Tensor a, bool upper) -> (Tensor, Tensor)",
    _torchs_cholesky,
    _save_factor,
    _cholesky_backward,
)
_define(
    "_solve_triangular",
    "(Tensor a, Tensor b, bool upper, bool left, bool unitriangular) -> Tensor",
    _torchs_solve,
    _save_solution,
    _solve_backward,
)
_ops = torch.ops.sgemm
