"""The quick ways to store results, at every size that makes a difference to them."""

import itertools

import pytest

from tests.kernels.cases import (
    IN_PLACE,
    Case,
    check,
    in_turn,
    sliced_and_untransposed,
    untransposed,
)
from tests.kernels.machines import STATIONARY_TILE, tiles_of

ADDENDS = [None, "same_rows", "dense", IN_PLACE]


def with_addends(cases):
    for case, c in zip(cases, itertools.cycle(ADDENDS)):
        yield case.but(c=c, beta=-1.5 if c else 0)


@pytest.mark.parametrize(
    "kernel, tile",
    [("fp16x3", tile) for tile in tiles_of("fp16x3") if tile != STATIONARY_TILE]
    + [("tf32x3", tile) for tile in tiles_of("tf32x3")],
    ids=str,
)
def test_ragged_rows_that_are_not_aligned(machine, kernel, tile):
    """Both store runs of 32 columns, in groups of 4 or 8 rows."""
    sizes = itertools.product([*range(1, 10), 17], range(1, tile[1] + 2))
    if machine.device == "cpu":  # each count of rows and of columns, but not each pair
        sizes = zip(itertools.cycle(range(1, 20)), range(1, tile[1] + 2))
    cases = (Case(m, n, 5, a="aligned", d="odd_stride") for m, n in sizes)
    check(machine, kernel, with_addends(cases), untransposed(tile))


def test_slices_are_added_four_at_a_time(machine):
    """That takes aligned rows, and 1024 results for each SM."""
    sizes = itertools.product([1, 3], [4, 8, 36, 132], ["dense", "aligned", "batch_between"])
    cases = [
        Case(1024 * machine.sm_count // (batch * n) + 3, n, 300, batch, d=d, alpha=0.75)
        for batch, n, d in sizes
    ]
    choose = in_turn(sliced_and_untransposed)
    assert len(check(machine, "ieee", with_addends(cases), choose)) == len(cases)
