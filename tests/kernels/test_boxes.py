"""On Hopper, tf32x3's widest tile fills its stages by bulk copies if both operands are aligned."""

import itertools

import pytest
from cases import IN_PLACE, Case, Product, check, same_bits
from variants import MAJORS

TILE = (128, 128, 32, 1)


@pytest.fixture
def widest(machine):
    if TILE not in machine.kernels().get("tf32x3", []):
        pytest.skip("that tile needs more shared memory")

    def with_slices(count):
        return lambda plans: [
            plan
            for plan in plans
            if (plan.tile, plan.transposed, plan.k_slices) == (TILE, False, count)
        ]

    return with_slices


@pytest.mark.parametrize("a, b", MAJORS)
def test_each_short_k(machine, widest, a, b):
    """A box is wider than its tile, and what it brings from beyond must not count."""
    rows, cols = itertools.cycle([2, 7, 129, 9, 3]), itertools.cycle([133, 2, 5])
    depths = range(2, 170, 1 if machine.device == "cuda" else 11)
    cases = (Case(next(rows), next(cols), k, a="aligned" + a, b="aligned" + b) for k in depths)
    check(machine, "tf32x3", cases, widest(1))


@pytest.mark.parametrize("a", ["aligned", "same_matrix"])
def test_slices_of_a_batch(machine, widest, a):
    case = Case(5, 8, 404, machine.sm_count, a, "aligned")
    check(machine, "tf32x3", [case, case.but(b="aligned.T", family="nans")], widest(3))


@pytest.mark.parametrize("family", ["normal", "infinities"])
def test_the_bits_are_those_of_the_other_loader(machine, widest, family):
    """Each repair ends a round, and the next one begins with new barriers."""
    case = Case(7, 5, 70, 11 * machine.sm_count, c=IN_PLACE, beta=1, family=family)
    results = []
    for layout in ("aligned", "odd_offset"):
        product = Product(machine, case.but(a=layout, b=layout))
        results.append(product.run(*widest(1)(product.plans("tf32x3")))[0])
    assert same_bits(*(x.nan_to_num() for x in results))
