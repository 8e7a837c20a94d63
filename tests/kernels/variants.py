"""Cases that are cut to one tile shape of a kernel."""

import itertools

from tests.kernels.cases import Case, Product, each_kind
from tests.kernels.machines import STATIONARY_TILE

MAJORS = list(itertools.product(("", ".T"), repeat=2))  # of A and B
# Ragged ones, for each shape of box that transpose has.
TRANSPOSE_SHAPES = [(2, 120, 127), (2, 1000, 7), (2, 7, 1000), (35, 13, 15), (600, 3, 4)]


def with_tile(tile):
    return lambda plans: each_kind([plan for plan in plans if plan.tile == tile])


def typical_case(machine, kernel, tile):
    """A ragged batch with K long enough to slice, or the nearest case that the variant takes."""
    m, n, k, matrices = tile
    rows, cols = ([size + 5, max(size - 1, 1), size, 1] for size in (m, n))
    depths = [max(2 * k, 256) + 13, k + 1, max(k - 1, 1), k, 1]
    for k, m, n, batch in itertools.product(depths, rows, cols, (matrices + 1, 1)):
        for layout, (a, b) in itertools.product(("aligned", "dense"), MAJORS):
            case = Case(m, n, k, batch, layout + a, layout + b)
            if any(
                plan.tile == tile and not plan.transposed
                for plan in plans_of(machine, kernel, case)
            ):
                return case
    raise AssertionError(f"found no case that {kernel} takes with the tile {tile}")


def plans_of(machine, kernel, case):
    return Product(machine, case).plans(kernel)


def edge_cases(tile):
    """Each size one below, at and above the tile's, in each orientation, aligned and not."""
    *sizes, matrices = tile
    batches = itertools.cycle([1, matrices + 1, 1, matrices, max(matrices - 1, 1)])
    outputs = itertools.cycle(
        ["dense", "aligned", "aligned.T", "dense", "dense.T", "aligned", "dense"]
    )
    near = ([size + step for step in (-1, 0, 1) if size + step] for size in sizes)
    for turn, (m, n, k) in enumerate(itertools.product(*near)):
        for place, (a, b) in enumerate(MAJORS):
            layout = "dense" if (turn + place) % 2 else "aligned"
            yield Case(m, n, k, next(batches), layout + a, layout + b, d=next(outputs))


def fitted(case, kernel, tile):
    """The A-stationary variant takes only a short K, and results in whole runs of four."""
    if (kernel, tile) != ("fp16x3", STATIONARY_TILE):
        return case
    return case.but(n=case.n + -case.n % 4, k=min(case.k, 95))
