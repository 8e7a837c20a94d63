"""The solvers, as the tooling sees them."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from torch_sgemm.linalg import _by_name

from ..layouts import OF_MATRICES
from ..protocol import Device, HardInput, Op, OpShape, Outputs, of_cases, of_families
from ..sizes import log_uniform, parse_sizes
from .cases import Case
from .contract import FAMILIES
from .solvers import SOLVERS, Contract, Inputs

SUITE = [
    *(f"cholesky:{order}" for order in (2048, 4096, 8192, 16384, 32768)),
    *(f"solve_triangular:{x}" for x in (2048, 4096, 8192, 16384, "8192x1", "8192x64")),
    *(f"cholesky_solve:8192x{columns}" for columns in (1, 1024)),
    "cholesky_inverse:8192",
]
MOST_FLOPS, MOST_BYTES = 1e11, 1 << 28  # of a random shape


@dataclass(frozen=True)
class SolverShape(OpShape):
    """Its group is the solver."""

    batch: int
    order: int
    columns: int  # of the result

    @property
    def text(self) -> str:
        return (
            f"{self.group}:" + f"{self.batch}x" * (self.batch > 1) + f"{self.order}x{self.columns}"
        )

    @property
    def flops(self) -> float:
        return SOLVERS[self.group].work * self.batch * self.order**2 * self.columns

    @property
    def bytes(self) -> int:
        """A triangle, any right-hand sides, and the result."""
        columns = self.columns * (1 + SOLVERS[self.group].has_right_hand_sides)
        return 2 * self.batch * self.order * (self.order + 2 * columns)


def _hard_inputs(solver: str) -> Iterator[tuple[str, HardInput]]:
    """Each is large enough for our kernels to take it."""
    sizes = [Case(solver, 129, 2, batch=5), Case(solver, 300, 33, batch=2), Case(solver, 777, 300)]
    yield from ((f"{solver}: {name}", x) for name, x in of_families(FAMILIES, *sizes).items())
    case, flags = Case(solver, 161, 40, batch=2, family="rbf"), SOLVERS[solver].flags
    yield f"{solver}: layouts", of_cases(*(case.but(layouts=(x, x)) for x in OF_MATRICES))
    choices = itertools.product((False, True), repeat=len(flags))
    flagged = (case.but(**dict(zip(flags, choice, strict=True))) for choice in choices)
    yield f"{solver}: {', '.join(flags)}", of_cases(*flagged)


_CHECKED = dict(itertools.chain(*map(_hard_inputs, SOLVERS)))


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
    )
    hostile_families = ("normal", "rbf", "rbf_little_noise", "mixed_units", "all NaN")
    costliest_families = ("mixed_units", "all NaN")
    hard_inputs = _CHECKED
    contract = Contract
    legend = "the error over its limit: twice torch's, plus 4 u"
    has_fixed_bound = False

    def parse_text(self, text: str) -> SolverShape | None:
        solver, _, sizes = text.partition(":")
        if solver not in SOLVERS or len(counts := parse_sizes(sizes)) > 3:
            return None
        batch, order, columns = [1, *(counts * 2 if len(counts) == 1 else counts)][-3:]
        if columns != order and not SOLVERS[solver].has_right_hand_sides:
            raise ValueError(f"{text!r}: the result of {solver} is square")
        return SolverShape(batch, order, columns, group=solver)

    def suite(self) -> list[SolverShape]:
        return [self.parse(text) for text in SUITE]

    def random_shapes(self, seed: int) -> Iterator[SolverShape]:
        rng = random.Random(seed)
        while True:
            solver, order = rng.choice(list(SOLVERS)), round(48 * 128 ** rng.random())
            batch = rng.choice([1, 1, log_uniform(rng, 256)])
            columns = log_uniform(rng, 8192) if SOLVERS[solver].has_right_hand_sides else order
            shape = SolverShape(batch, order, columns, group=solver)
            if shape.flops <= MOST_FLOPS and shape.bytes <= MOST_BYTES:
                yield shape

    def inputs(
        self, shape: SolverShape, device: Device, family: str = "normal", seed: int = 0
    ) -> Inputs:
        case = Case(shape.group, shape.order, shape.columns, shape.batch, seed=seed)
        if SOLVERS[case.solver].takes_factor:
            case = case.but(layouts=("column_major", "row_major"))  # as torch's factors are
        if family == "all NaN":
            return case.inputs(device).all_nan()
        return (case if family == "normal" else case.but(family=family)).inputs(device)

    def by_name(self, inputs: Inputs) -> Outputs:
        """It is torch's own where ours would lose."""
        return _by_name(inputs.run)

    def through_torch(self, inputs: Inputs) -> Outputs:
        return inputs.run()
