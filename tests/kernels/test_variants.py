"""Every tile shape of every kernel, by every kind of plan."""

import itertools

import pytest

from tests.kernels.cases import IN_PLACE, check, in_turn
from tests.kernels.layouts import INPUT_LAYOUTS, OUTPUT_LAYOUTS
from tests.kernels.machines import each_variant
from tests.kernels.variants import MAJORS, edge_cases, fitted, typical_case, with_tile
from torch_sgemm._tools.products.families import FAMILIES

pytestmark = each_variant


@pytest.fixture
def typical(machine, kernel, tile):
    return typical_case(machine, kernel, tile)


@pytest.fixture
def run(machine, kernel, tile):
    """The emulator is slow, so there the kinds of plan take turns."""
    choose = with_tile(tile) if machine.device == "cuda" else in_turn(with_tile(tile))
    return lambda cases: check(machine, kernel, [fitted(x, kernel, tile) for x in cases], choose)


def shallow(case, tile):
    """With as little K as still has a whole tile and a ragged one."""
    return case.but(k=min(case.k, tile[2] + 5))


def test_sizes_at_the_edges_of_a_tile(run, tile):
    run(edge_cases(tile))


def test_every_kind_of_plan(machine, kernel, tile, typical):
    cases = [typical.but(a="aligned" + a, b="aligned" + b) for a, b in MAJORS]
    check(machine, kernel, [*cases, typical.but(c="dense", alpha=-2, beta=3)], with_tile(tile))


def test_each_count_of_k_tiles(run, typical, tile):
    """A pipeline starts and drains differently for each count up to its depth."""
    depths = [1, 3, *(tile[2] * count - count % 3 for count in range(2, 10)), 2040]
    run(typical.but(k=k, m=min(typical.m, tile[0]), n=min(typical.n, tile[1])) for k in depths if k)


def test_value_families(run, typical):
    batches = itertools.cycle([1, 1, 1, 1, typical.batch])
    run(typical.but(family=family, batch=next(batches)) for family in FAMILIES)


def test_padding_never_meets_inf_or_nan(run, typical, tile):
    """A kernel that pads only one operand with zeros, or rereads entries, makes Inf a NaN."""
    run(
        shallow(typical, tile).but(family=family, a=layout + a, b=layout + b)
        for family in ("infinities", "nans")
        for layout in ("dense", "aligned")
        for a, b in MAJORS
    )


def test_layouts(run, typical, tile):
    case = shallow(typical, tile)
    run([case.but(a=x) for x in INPUT_LAYOUTS] + [case.but(b=x) for x in INPUT_LAYOUTS])
    run([case.but(d=x) for x in OUTPUT_LAYOUTS])


def test_addends(run, typical, tile):
    case = shallow(typical, tile).but(alpha=0.75, beta=-1.5, d="aligned")
    cases = [case.but(c=x) for x in INPUT_LAYOUTS]
    cases += [case.but(c=IN_PLACE, d=x) for x in ("aligned", "aligned.T", "odd_stride")]
    cases += [case.but(c=x, beta=0) for x in ("aligned", IN_PLACE)]  # C is then full of NaN
    run(cases)


def test_in_place_addend_with_recomputation(run, typical):
    """An entry that is stored and then recomputed would get its addend twice."""
    case = typical.but(c=IN_PLACE, alpha=2.0**36, beta=-1, batch=1)
    run(case.but(family=family) for family in ("few_dwarfed", "many_dwarfed", "infinities"))


def test_more_tiles_than_run_at_once(machine, run, typical, tile):
    case = shallow(typical, tile)
    count = 3 * machine.sm_count
    run(
        [
            case,
            case.but(m=count * tile[0] + 1, batch=1),
            case.but(n=count * tile[1] + 1, batch=1),
            case.but(m=9 * tile[0] + 1, n=3 * tile[1] - 1, batch=1),
            case.but(batch=count * tile[3] + 1),
            case.but(batch=count * tile[3] // 4 + 1, k=min(typical.k, 200), c="same_rows", beta=1),
        ]
    )
