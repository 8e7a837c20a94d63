"""The solvers, on our kernels whatever their size. torch repeats each call, to set its limit."""

import contextlib
import functools
import random

import torch

import torch_sgemm
from tests.soak.rounds import FRESH_DRAWS, SMALL_MISS, Round, inputs_of_call, shares_one_by_one
from tests.support.backend import adjusted
from torch_sgemm._extension import _C
from torch_sgemm._tools.draw import Draw
from torch_sgemm._tools.layouts import OF_MATRICES
from torch_sgemm._tools.linalg import decompositions, matrices
from torch_sgemm._tools.linalg.cases import Case
from torch_sgemm._tools.linalg.contract import FAMILIES, positive_definite, share_of_bound
from torch_sgemm._tools.linalg.solvers import SOLVERS

_POOL_ORDER = 2048
_LAYOUTS = ["row_major", "column_major", *OF_MATRICES]
_FLAG_CHANCES = {"left": 0.6, "unitriangular": 0.25}


@functools.cache
def _pool(family, device):
    """Any of its principal submatrices is of the family too."""
    matrix = positive_definite(family, _POOL_ORDER, device=device)
    assert matrix.isfinite().all()  # this waits for it, so that any stream may read it
    return matrix


def _random_case(solver, seed):
    rng, smallest = random.Random(seed), next(n for n in range(1, 1000) if _C.may_take_solver(n, n))
    near_a_block = max(smallest, 32 * rng.randint(4, 17) + rng.randint(-1, 1))
    order = rng.choice([near_a_block, *[rng.randint(smallest, x) for x in (160, 300, 800)]])
    batch, layouts = rng.choice([1, 1, 1, 2, 3, 9]), tuple(rng.choices(_LAYOUTS, k=2))
    upper, family = rng.random() < 0.5, rng.choice(FAMILIES)
    flags = {x: rng.random() < p for x, p in _FLAG_CHANCES.items() if x in SOLVERS[solver].flags}
    columns = rng.choice([rng.randint(2, 9), rng.randint(31, 33), rng.randint(2, 300)])
    columns *= SOLVERS[solver].has_right_hand_sides
    return Case(solver, order, columns, batch, family, layouts, upper, **flags, seed=seed)


def solver_round(solver):
    class Solves(Round):
        op = "solvers"
        most_calls = 32

        def __init__(self, seed, device):
            self.case = case = _random_case(solver, seed)
            self.calls = self.calls_for(case.batch * case.order * (case.order + case.columns))
            draw = Draw(device, seed)
            rows = draw.uniform(0, 1, self.calls, case.batch, _POOL_ORDER).argsort()
            rows = rows[..., : case.order]
            matrices = _pool(case.family, device)[rows[..., None], rows[..., None, :]]
            self.inputs = case.inputs_from(matrices, draw)

        @contextlib.contextmanager
        def routing(self):
            with adjusted(take=True), torch_sgemm.enable():
                yield

        def call(self, index):
            return inputs_of_call(self.inputs, index).run()

        def shares(self, outputs):
            torchs = [inputs_of_call(self.inputs, index).run() for index in range(self.calls)]
            limits = self.inputs.errors({x: torch.stack([y[x] for y in torchs]) for x in outputs})
            errors = self.inputs.errors(outputs)
            return {name: share_of_bound(error, limits[name]) for name, error in errors.items()}

    return Solves


def _random_decomposition(solver, seed):
    rng = random.Random(seed)
    count = rng.choice(
        [32 * rng.randint(1, 8) + rng.randint(-1, 1), *rng.choices(range(2, 130), k=2)]
    )
    longer = round(count * 32 ** rng.random())
    rows, columns = rng.choice([(count, count), (count, longer), *[(longer, count)] * 2])
    kind = decompositions.DECOMPOSITIONS[solver]
    flags = {"layout": rng.choice(_LAYOUTS), "seed": seed, **rng.choice(kind.variants)}
    if kind.has_right_hand_sides or solver == "inv" or flags.get("mode") == "complete":
        rows, columns = min(rows, 400), min(columns, 400)
    family = rng.choice(["normal", rng.choice(list(matrices.FAMILIES))])
    if solver.endswith("svd") and family in ("one_inf", "one_nan"):
        # Ours leaves these to cuSOLVER, which needs 2 s to give up at order 99 already.
        rows, columns = min(rows, 40), min(columns, 40)
    return decompositions.Case(solver, rows, columns, rng.choice([1, 1, 2, 5]), family, **flags)


def decomposition_round(solver):
    class Decompositions(Round):
        """The contract checks each call alone, and waits for the GPU."""

        op = "solvers"
        most_calls = 4

        def __init__(self, seed, device):
            self.case, self.device = _random_decomposition(solver, seed), device
            # With no room at all, a complex product would take a launch for each entry.
            least = 1 << 16 if solver == "complex_svd" else 0
            caps = [*[_C.WORKSPACE_CAP] * 6, 1 << 20, least]
            self.scratch_cap = random.Random(-seed).choice(caps)
            self._draw(seed * FRESH_DRAWS, self.most_calls)

        def _draw(self, seed, calls):
            self.calls = calls
            self.inputs = [self.case.but(seed=seed + i).inputs(self.device) for i in range(calls)]

        @contextlib.contextmanager
        def routing(self):
            with adjusted(take=True, scratch_cap=self.scratch_cap), torch_sgemm.enable():
                yield

        def call(self, index):
            return self.inputs[index].run()

        def shares(self, outputs):
            return shares_one_by_one(decompositions.Contract, self.inputs, outputs)

        def missed_by_chance(self, figures, share):
            """It is small, and on fresh draws our median error is well within the limit."""
            self._draw(self.case.seed * FRESH_DRAWS + self.calls, FRESH_DRAWS - self.calls)
            fresh = self.shares(self.run(launched_by=lambda work: work())[0])
            return share <= SMALL_MISS and all(fresh[x].median() <= 0.7 for x in figures)

    return Decompositions
