"""LU, QR and SVD, and the solvers on them: each one's call, its cases and its contract."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, linalg

from ..draw import Draw
from ..layouts import OF_MATRICES
from ..products.accuracy import UNIT_ROUNDOFF
from ..protocol import Device, OpContract, OpInputs, Outputs, Record
from . import residuals
from .matrices import FAMILIES
from .residuals import Errors, is_finite, wide

RAISED = "raised"  # the only output of a call that refused its matrix
LSTSQ_COLUMNS = 8  # right-hand sides


@dataclass(frozen=True)
class Inputs(OpInputs):
    """Its matrices are (batch, rows, columns)."""

    solver: str
    matrix: Tensor  # for lu_solve, the factors
    b: Tensor | None = None
    pivots: Tensor | None = None
    mode: str = "reduced"  # of qr. For svd, "complete" means full_matrices
    left: bool = True
    adjoint: bool = False
    only_scales_differ: bool = False  # between its columns, so small singular values must be right

    def run(self) -> Outputs:
        """Through torch."""
        solver = DECOMPOSITIONS[self.solver]
        try:
            return dict(zip(solver.outputs.split(), solver.call(self), strict=True))
        except RuntimeError as error:
            if not isinstance(error, linalg.LinAlgError) and "illegal value" not in str(error):
                raise
            return {RAISED: self.matrix.new_full((1,), math.nan)}

    def all_nan(self) -> "Inputs":
        return self.but(matrix=self.matrix * math.nan)


class Decomposition(NamedTuple):
    kind: str
    outputs: str
    call: Callable[[Inputs], Any]
    errors: Callable[..., Errors]  # of the inputs, and each output
    flops: Callable[[int, int], float]  # of a shape's two sizes, as LAPACK counts them
    variants: tuple[dict[str, Any], ...] = ({},)  # of Inputs' flags
    has_right_hand_sides: bool = False  # as its second size, so that the matrix is square


def _lu_flops(m: int, n: int) -> float:
    return max(m, n) * min(m, n) ** 2 - min(m, n) ** 3 / 3


def _qr_flops(m: int, n: int) -> float:
    return 2 * _lu_flops(m, n)


def _svd_flops(m: int, n: int) -> float:
    return 14 * max(m, n) * min(m, n) ** 2 + 8 * min(m, n) ** 3


def _solution_errors(x: Inputs, result: Tensor, info: Tensor | None = None) -> Errors:
    a = x.matrix if x.pivots is None else residuals.lu_product(x.matrix, x.pivots)
    b = torch.eye(a.shape[1], device=a.device) if x.b is None else x.b
    a, result, b = (y if x.left else y.mT for y in (a.mT if x.adjoint else a, result, b))
    return residuals.of_solution(a, result, b, info)


def _geqrf_errors(x: Inputs, packed: Tensor, tau: Tensor) -> Errors:
    q = linalg.householder_product(wide(packed[:, :, : tau.shape[1]]), wide(tau))
    return residuals.of_qr(x.matrix, q, packed[:, : tau.shape[1]].triu())


def _value_errors(x: Inputs, s: Tensor) -> Errors:
    return residuals.of_singular_values(x.matrix, s, x.only_scales_differ)


_SIDES: tuple[dict[str, Any], ...] = ({}, {"left": False})
_SVD = Decomposition(
    "SVD",
    "U S Vh",
    lambda x: linalg.svd(x.matrix, full_matrices=x.mode == "complete"),
    lambda x, u, s, vh: residuals.of_singular_vectors(x.matrix, u, s, vh) | _value_errors(x, s),
    _svd_flops,
    ({}, {"mode": "complete"}),
)
DECOMPOSITIONS = {
    "lu_factor": Decomposition(
        "LU",
        "LU pivots info",
        lambda x: linalg.lu_factor_ex(x.matrix),
        lambda x, *factors: residuals.of_lu(x.matrix, *factors),
        _lu_flops,
    ),
    "lu_solve": Decomposition(
        "LU",
        "result",
        lambda x: [linalg.lu_solve(x.matrix, x.pivots, x.b, left=x.left, adjoint=x.adjoint)],
        _solution_errors,
        lambda n, columns: 2 * n**2 * columns,
        (*_SIDES, *(side | {"adjoint": True} for side in _SIDES)),
        has_right_hand_sides=True,
    ),
    "solve": Decomposition(
        "LU",
        "result info",
        lambda x: linalg.solve_ex(x.matrix, x.b, left=x.left),
        _solution_errors,
        lambda n, columns: _lu_flops(n, n) + 2 * n**2 * columns,
        _SIDES,
        has_right_hand_sides=True,
    ),
    "inv": Decomposition(
        "LU",
        "result info",
        lambda x: linalg.inv_ex(x.matrix),
        _solution_errors,
        lambda n, _: 2 * n**3,
    ),
    "qr": Decomposition(
        "QR",
        "Q R",
        lambda x: linalg.qr(x.matrix, x.mode),
        lambda x, q, r: residuals.of_qr(x.matrix, None if x.mode == "r" else q, r),
        lambda m, n: _qr_flops(m, n) + _qr_flops(m, min(m, n)),
        ({}, {"mode": "complete"}, {"mode": "r"}),
    ),
    "geqrf": Decomposition(
        "QR", "packed tau", lambda x: torch.geqrf(x.matrix), _geqrf_errors, _qr_flops
    ),
    "lstsq": Decomposition(
        "QR",
        "result",
        lambda x: linalg.lstsq(x.matrix, x.b, driver="gels")[:1],
        lambda x, result: residuals.of_least_squares(x.matrix, result, x.b),
        _qr_flops,
    ),
    "svd": _SVD,
    "complex_svd": _SVD._replace(flops=lambda m, n: 4 * _svd_flops(m, n)),
    "svdvals": Decomposition(
        "SVD",
        "S",
        lambda x: [linalg.svdvals(x.matrix)],
        _value_errors,
        lambda *x: 4 * _lu_flops(*x),
    ),
}


@dataclass(frozen=True)
class Case(Record):
    """A short description of a call, from which its tensors can be made again."""

    solver: str
    rows: int
    columns: int  # of the right-hand sides for solve and lu_solve; inv ignores it
    batch: int = 1
    family: str = "normal"
    layout: str = "row_major"
    mode: str = "reduced"
    left: bool = True
    adjoint: bool = False
    seed: int = 0

    def inputs(self, device: Device = "cpu") -> Inputs:
        draw, lay_out = Draw(device, self.seed), OF_MATRICES[self.layout]
        draw.dtype = torch.complex64 if self.solver == "complex_svd" else torch.float32
        solves = DECOMPOSITIONS[self.solver].has_right_hand_sides
        columns = self.rows if solves or self.solver == "inv" else self.columns
        matrix = FAMILIES[self.family](draw.normal(self.batch, self.rows, columns), draw)
        b = pivots = None
        if solves or self.solver == "lstsq":
            b = draw.normal(self.batch, self.rows, self.columns if solves else LSTSQ_COLUMNS)
            b = lay_out((b if self.left else b.mT).contiguous())
        if self.solver == "lu_solve":
            matrix, pivots, _ = linalg.lu_factor_ex(matrix)
        flags = self.mode, self.left, self.adjoint, self.family == "mixed_units"
        return Inputs(self.solver, lay_out(matrix), b, pivots, *flags)


class Contract(OpContract):
    """Each error of the batch's worst matrix may be twice torch's, plus 16 u.

    Where torch's is not finite, ours may be so too, and must otherwise be small. NaN or Inf in a
    matrix must reach its outputs if it reaches torch's, and must not touch the other matrices.
    """

    def __init__(self, inputs: Inputs, torchs: Outputs | None = None) -> None:
        self._inputs, self._torchs = inputs, torchs or inputs.run()
        self._is_measurable = RAISED not in self._torchs and inputs.matrix.numel() > 0
        if self._is_measurable:
            self._is_finite = is_finite(inputs.matrix)
            self._torchs_errors = self._errors(self._torchs)

    def _errors(self, outputs: Outputs) -> Errors:
        errors = DECOMPOSITIONS[self._inputs.solver].errors(self._inputs, *outputs.values())
        return {name: x.where(self._is_finite, 0) for name, x in errors.items()}

    def _fits(self, outputs: Outputs) -> bool:
        ours, torchs = ([(x.shape, x.dtype) for x in y.values()] for y in (outputs, self._torchs))
        return ours == torchs and outputs.keys() == self._torchs.keys()

    def _are_finite(self, outputs: Outputs) -> Tensor:
        floats = (x for x in outputs.values() if x.numel() and x.dtype != torch.int32)
        return torch.stack([is_finite(x) for x in floats]).all(0)

    def shares(self, outputs: Outputs) -> dict[str, float]:
        if RAISED in self._torchs:
            is_shown = not all(x.isfinite().all() for x in outputs.values())
            return {"torch's error": 0 if is_shown else math.inf}
        if not self._fits(outputs):
            return {RAISED if RAISED in outputs else "shapes": math.inf}
        if not self._is_measurable:
            is_same = all(map(torch.equal, outputs.values(), self._torchs.values()))
            return {"empty": 0 if is_same else math.inf}
        is_kept = self._is_finite | self._are_finite(self._torchs) | ~self._are_finite(outputs)
        shares = {}
        for name, ours in self._errors(outputs).items():
            torchs = self._torchs_errors[name]
            ours = ours.where(ours.isfinite() | torchs.isfinite(), 0)
            torchs = torchs.where(torchs.isfinite(), max(self._inputs.matrix.shape) * UNIT_ROUNDOFF)
            shares[name] = ours.max() / (2 * torchs.max() + 16 * UNIT_ROUNDOFF)
        shares["NaN kept"] = residuals.rule(is_kept.all())
        figures = torch.stack(list(shares.values())).nan_to_num(math.inf, math.inf)
        return dict(zip(shares, figures.tolist(), strict=True))

    def normwise_errors(self, outputs: Outputs) -> dict[str, float]:
        """The contract's own errors, since factors need not be unique."""
        if not self._is_measurable or not self._fits(outputs):
            return dict.fromkeys(outputs, math.nan)
        return {name: x.max().item() for name, x in self._errors(outputs).items()}
