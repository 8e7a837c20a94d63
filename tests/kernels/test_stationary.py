"""Up to K = 96, fp16x3 has a variant in which a block splits 64 rows of A, and B passes by them."""

import itertools

import pytest
import torch

from tests.kernels.cases import IN_PLACE, Case, Product, check, same_bits, untransposed
from tests.kernels.machines import STATIONARY_TILE
from tests.kernels.test_exactness import INTEGER_RANGES, integers
from torch_sgemm._tools.products.families import FAMILIES

pytestmark = pytest.mark.parametrize("kernel, tile", [("fp16x3", STATIONARY_TILE)], ids=str)
SLABS_OF_BOTH = (128, 128, 64, 1)
DEPTHS = [32, 40, 88]  # of each number of steps
ADDENDS = [
    {},
    {"c": "same_rows", "beta": 1},
    {"c": "aligned", "beta": -1.5, "alpha": 0.75},
    {"c": IN_PLACE, "beta": 1, "alpha": -1},
]


def test_every_ragged_edge(machine, kernel, tile):
    rows, cols = [*range(1, 19), 63, 64, 65], range(4, 136, 4)
    sizes = itertools.product(rows, cols)
    if machine.device == "cpu":
        sizes = zip(itertools.cycle(rows), cols)
    cases = [Case(m, n, 5, **ADDENDS[(m + n // 4) % 4]) for m, n in sizes]
    assert len(check(machine, kernel, cases, untransposed(tile))) == len(cases)


def test_every_depth(machine, kernel, tile):
    depths = range(1, 97)
    cases = [Case(9, 4, k, a=layout) for k in depths for layout in ("aligned", "dense.T")]
    assert len(check(machine, kernel, cases, untransposed(tile))) == len(cases)


def test_runs_of_every_length(few_sms, kernel, tile):
    """There are blocks enough for each to take as many tiles as it may."""
    cases = [Case(3, 64 * tiles - 4, k, batch=16) for tiles in (2, 3, 8, 9) for k in DEPTHS]
    cases += [case.but(n=188, b="same_matrix") for case in cases[:1]]
    assert len(check(few_sms, kernel, cases, untransposed(tile))) == len(cases)


def test_hard_values_give_the_bits_of_the_other_variants(few_sms, kernel, tile):
    cycles = itertools.cycle(ADDENDS), itertools.cycle(DEPTHS)
    for family, rest, k in [
        *zip(FAMILIES, *cycles, strict=False),
        *((x, {}, 40) for x in FAMILIES),
    ]:
        case = Case(70, 132, k, family=family, **rest)
        check(few_sms, kernel, [case], untransposed(tile))
        product = Product(few_sms, case)
        plans = product.plans(kernel)
        results = [product.run(*untransposed(x)(plans))[0] for x in (tile, SLABS_OF_BOTH)]
        assert same_bits(*(torch.where(x.isnan(), torch.nan, x + 0) for x in results)), case


def run(machine, tile, a, b):
    product = Product(machine, Case(len(a), b.shape[1], len(b)))
    product.a.copy_(a), product.b.copy_(b)
    return product.run(*untransposed(tile)(product.plans("fp16x3")))[0][0].cpu()


def assert_exact(machine, tile, a, b):
    for x, y in [(a, b), (b.T, a.T)]:
        exact = (x.double() @ y.double()).float()
        torch.testing.assert_close(run(machine, tile, x, y), exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("bad", [None, torch.nan, torch.inf])
def test_selections_are_exact(few_sms, kernel, tile, bad):
    torch.manual_seed(0)
    for k in (1, 9, *DEPTHS):
        b = torch.randn(k, 132)
        b[-1, 70] = bad or 1
        assert_exact(few_sms, tile, torch.eye(k)[torch.randint(k, [1028])], b)


def test_integers_are_exact(machine, kernel, tile):
    torch.manual_seed(0)
    for of_a, of_b, k in INTEGER_RANGES:
        k = min(k, 96)
        assert_exact(machine, tile, integers(*of_a, 20, k), integers(*of_b, k, 24))


@pytest.mark.parametrize("family", ["normal", "relu", "softmax", "few_dwarfed"])
def test_a_gram_matrix_is_symmetric(machine, kernel, tile, family):
    """Unlike in the other variants, B is split although it is A's own view."""
    for k in DEPTHS:
        case = Case(132, 132, k, family=family, is_gram=True)
        check(machine, kernel, [case], untransposed(tile))
        product = Product(machine, case)
        result = product.run(*untransposed(tile)(product.plans(kernel)))[0]
        assert same_bits(result, result.mT)


def test_more_rows_than_are_fetched_ahead(few_sms, kernel, tile):
    cases = [Case(17 * 64 + 3, 4, k, batch=2) for k in (1, 33, 65)]
    assert len(check(few_sms, kernel, cases, untransposed(tile))) == len(cases)


def test_the_repair_at_every_depth_and_ragged_edge(machine, kernel, tile):
    sizes = zip(
        itertools.cycle([*range(1, 19), 63, 65]), itertools.cycle(range(4, 72, 4)), range(96)
    )
    layouts = itertools.cycle(["aligned", "dense.T", "odd_offset"])
    cases = [
        Case(m, n, k + 1, a=next(layouts), b=next(layouts), family="overflow", **ADDENDS[k % 4])
        for m, n, k in sizes
    ]
    assert len(check(machine, kernel, cases, untransposed(tile))) == len(cases)
