"""The solvers, as the tooling sees them."""

import contextlib
import itertools
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch_sgemm
from torch_sgemm.linalg import _by_name

from ..layouts import OF_MATRICES
from ..plans import forced
from ..protocol import Device, HardInput, Op, OpContract, OpShape, Outputs, of_cases, of_families
from ..sizes import log_uniform, parse_sizes
from . import decompositions, matrices, solvers
from .cases import Case
from .contract import FAMILIES
from .decompositions import DECOMPOSITIONS
from .solvers import SOLVERS

Inputs = solvers.Inputs | decompositions.Inputs

SUITE = [
    *(f"cholesky:{order}" for order in (2048, 4096, 8192, 16384, 32768)),
    *(f"solve_triangular:{x}" for x in (2048, 4096, 8192, 16384, "8192x1", "8192x64")),
    *(f"cholesky_solve:8192x{columns}" for columns in (1, 1024)),
    "cholesky_inverse:8192",
    *(f"lu_factor:{order}" for order in (2048, 8192, 16384)),
    *("solve:8192", "inv:8192"),
    *(f"qr:{x}" for x in (4096, 8192, "100000x256", "20000x2048")),
    *(f"qr:{x}" for x in ("4096x32x32", "256x128x128", "32x512x512")),
    *("geqrf:4096", "lstsq:20000x2048"),
    *(f"svd:{order}" for order in (1024, 2048, 4096)),
    *("complex_svd:1536", "svdvals:2048"),
]
MOST_FLOPS, MOST_BYTES = 1e11, 1 << 28  # of a random shape
_MOST_COLUMNS_IN_TURN = 1 << 14  # over a random batch, whose matrices torch may take one by one


@dataclass(frozen=True)
class SolverShape(OpShape):
    """Its group is the solver."""

    batch: int
    order: int  # the matrix's rows
    columns: int  # of the result, or of the matrix that is decomposed

    @property
    def text(self) -> str:
        return (
            f"{self.group}:" + f"{self.batch}x" * (self.batch > 1) + f"{self.order}x{self.columns}"
        )

    @property
    def flops(self) -> float:
        if self.group in DECOMPOSITIONS:
            return self.batch * DECOMPOSITIONS[self.group].flops(self.order, self.columns)
        return SOLVERS[self.group].work * self.batch * self.order**2 * self.columns

    @property
    def bytes(self) -> int:
        """The matrix or its triangle, any right-hand sides, and the result."""
        if self.group in DECOMPOSITIONS:
            square = self.order * DECOMPOSITIONS[self.group].has_right_hand_sides
            return 4 * self.batch * self.order * (square + 2 * self.columns)
        columns = self.columns * (1 + SOLVERS[self.group].has_right_hand_sides)
        return 2 * self.batch * self.order * (self.order + 2 * columns)


def _is_square(solver: str) -> bool:
    return solver == "inv" or (solver in SOLVERS and not SOLVERS[solver].has_right_hand_sides)


def _hard_inputs(solver: str) -> Iterator[tuple[str, HardInput]]:
    """Each is large enough for our kernels to take it."""
    sizes = [Case(solver, 129, 2, batch=5), Case(solver, 300, 33, batch=2), Case(solver, 777, 300)]
    yield from ((f"{solver}: {name}", x) for name, x in of_families(FAMILIES, *sizes).items())
    case, flags = Case(solver, 161, 40, batch=2, family="rbf"), SOLVERS[solver].flags
    yield f"{solver}: layouts", of_cases(*(case.but(layouts=(x, x)) for x in OF_MATRICES))
    choices = itertools.product((False, True), repeat=len(flags))
    flagged = (case.but(**dict(zip(flags, choice, strict=True))) for choice in choices)
    yield f"{solver}: {', '.join(flags)}", of_cases(*flagged)


def _hard_decompositions(kind: str) -> Iterator[tuple[str, HardInput]]:
    def cases(*sizes: tuple[int, int, int]) -> list[decompositions.Case]:
        names = [name for name, x in DECOMPOSITIONS.items() if x.kind == kind]
        return [decompositions.Case(name, *size) for name in names for size in sizes]

    # Our SVD has no panels to cross, and torch's is slow, above all where it cannot converge.
    batch, square = ((30, 21, 3), (100, 100, 1)) if kind == "SVD" else ((70, 45, 3), (200, 200, 1))
    rows = of_families(matrices.FAMILIES, *cases(batch, square))
    if kind == "SVD":
        rows |= of_families(("one_nan", "one_inf"), *cases(batch))
    rows["layouts"] = of_cases(*(x.but(layout=y) for x in cases(batch) for y in OF_MATRICES))
    shaped = cases((33, 150, 2), (600, 40, 1), (7, 7, 50), (1, 1, 2))
    shaped = [x for x in shaped if x.solver != "lstsq" or x.rows >= x.columns]  # or it is torch's
    rows["shapes and modes"] = of_cases(
        *(x.but(**flags) for x in shaped for flags in DECOMPOSITIONS[x.solver].variants)
    )
    rows["empty"] = of_cases(*cases((0, 0, 1), (5, 5, 0)))
    yield from ((f"{kind}: {name}", x) for name, x in rows.items())


_CHECKED = dict(
    itertools.chain(*map(_hard_inputs, SOLVERS), *map(_hard_decompositions, ("LU", "QR", "SVD")))
)


def _random_decomposition(rng: random.Random, solver: str) -> SolverShape | None:
    count = round(8 * 512 ** rng.random())
    batch = rng.choice([1, 1, log_uniform(rng, _MOST_COLUMNS_IN_TURN // count)])
    rows, columns = count, count
    if DECOMPOSITIONS[solver].has_right_hand_sides:
        columns = log_uniform(rng, 8192)
    elif not _is_square(solver):
        longer = round(count * 256 ** (rng.random() ** 2))
        rows, columns = rng.choice([(count, count), (count, longer), *[(longer, count)] * 2])
    if DECOMPOSITIONS[solver].kind == "SVD" and batch * count > _MOST_COLUMNS_IN_TURN // 8:
        return None
    return SolverShape(batch, rows, columns, group=solver)


class SolverOp(Op[SolverShape, Inputs]):
    name = "solvers"
    shape_type = SolverShape
    columns = ("batch", "order", "columns")
    grammar = "OP:ORDER, OP:ORDERxCOLUMNS or OP:BATCHxORDERxCOLUMNS"
    example = "solve_triangular:4x4096x64"
    has_backward = False
    hostile_shapes = (
        *(f"{solver}:4096" for solver in SOLVERS),
        "cholesky:64x512x512",
        "solve_triangular:8192x64",
        *("lu_factor:4096", "inv:2048", "qr:2048", "qr:20000x256", "qr:64x128x128", "svd:256"),
    )
    hostile_families = ("normal", "rbf", "rbf_little_noise", "mixed_units", "all NaN")
    costliest_families = ("mixed_units", "all NaN")
    hard_inputs = _CHECKED
    legend = "the error over its limit: twice torch's, plus 4 u, or 16 u for LU, QR and SVD"
    has_fixed_bound = False

    def parse_text(self, text: str) -> SolverShape | None:
        solver, _, sizes = text.partition(":")
        if solver not in (*SOLVERS, *DECOMPOSITIONS) or len(counts := parse_sizes(sizes)) > 3:
            return None
        batch, order, columns = [1, *(counts * 2 if len(counts) == 1 else counts)][-3:]
        if columns != order and _is_square(solver):
            raise ValueError(f"{text!r}: the result of {solver} is square")
        return SolverShape(batch, order, columns, group=solver)

    def suite(self) -> list[SolverShape]:
        return [self.parse(text) for text in SUITE]

    def random_shapes(self, seed: int) -> Iterator[SolverShape]:
        rng = random.Random(seed)
        while True:
            if (solver := rng.choice([*SOLVERS, *DECOMPOSITIONS])) in DECOMPOSITIONS:
                shape = _random_decomposition(rng, solver)
            else:
                order = round(48 * 128 ** rng.random())
                batch = rng.choice([1, 1, log_uniform(rng, 256)])
                columns = order if _is_square(solver) else log_uniform(rng, 8192)
                shape = SolverShape(batch, order, columns, group=solver)
            if shape and shape.flops <= MOST_FLOPS and shape.bytes <= MOST_BYTES:
                yield shape

    def families_for(self, shape: SolverShape) -> Sequence[str]:
        if shape.group in SOLVERS:
            return self.hostile_families
        hard = "condition_1e9", "rank_7", "zero_columns", "near_1e-25", "large_offset"
        # An SVD of NaN is left to torch, which spends up to a minute on it.
        is_svd = DECOMPOSITIONS[shape.group].kind == "SVD"
        return ("normal", *hard, "mixed_units", *["all NaN"] * (not is_svd))

    def inputs(
        self, shape: SolverShape, device: Device, family: str = "normal", seed: int = 0
    ) -> Inputs:
        if family == "all NaN":
            return self.inputs(shape, device, seed=seed).all_nan()
        sizes = shape.group, shape.order, shape.columns, shape.batch
        if shape.group in DECOMPOSITIONS:
            return decompositions.Case(*sizes, family, seed=seed).inputs(device)
        case = Case(*sizes, seed=seed)
        if SOLVERS[case.solver].takes_factor:
            case = case.but(layouts=("column_major", "row_major"))  # as torch's factors are
        return (case if family == "normal" else case.but(family=family)).inputs(device)

    @staticmethod
    def contract(inputs: Inputs) -> OpContract:
        if isinstance(inputs, decompositions.Inputs):
            return decompositions.Contract(inputs)
        return solvers.Contract(inputs)

    def by_name(self, inputs: Inputs) -> Outputs:
        """It is torch's own where ours would lose. The decompositions have no names of ours."""
        if inputs.solver in SOLVERS:
            return _by_name(inputs.run)
        with torch_sgemm.enable():
            return inputs.run()

    def through_torch(self, inputs: Inputs) -> Outputs:
        return inputs.run()

    @contextlib.contextmanager
    def settings(self, is_timed: bool) -> Iterator[None]:
        """When they are checked, our kernels take even those that torch would do faster."""
        routing = contextlib.nullcontext() if is_timed else forced()
        with super().settings(is_timed), routing, warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", ".*SVD computation"
            )  # torch's, which did not converge
            yield
