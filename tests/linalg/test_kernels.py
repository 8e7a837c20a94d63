"""The solvers' three kernels in the emulator, which fences off the gaps between a matrix's rows."""

from contextlib import closing

import pytest
import torch

from tests.emulator import Emulator
from tests.support.stand_in.linalg import ABOVE_DIAGONAL, ALL, LOWER
from torch_sgemm._tools.linalg.contract import (
    FAMILIES,
    cholesky_error,
    positive_definite,
    share_of_bound,
    solve_error,
)

ORDERS = [1, 31, 32, 33, 100, 256]


def with_gaps(x, by_columns, aligned=False):
    if by_columns:
        return with_gaps(x.mT, False, aligned).mT
    length, first = x.shape[-1], int(not aligned)
    return torch.empty(*x.shape[:-1], length // 4 * 4 + 8)[..., first : first + length].copy_(x)


def with_nan_outside(a, is_used):
    return a.masked_fill(~is_used, torch.nan)


def lower_part(order, diagonal=0):
    return torch.ones(order, order, dtype=torch.bool).tril(diagonal)


def substitute(emulator, triangle, x, upper=False, unit=False):
    return emulator.ask("substitute", upper, unit, triangle, x, out=torch.empty(x.shape))


def factor(emulator, a, info=None, first_row=0):
    """The factor, or if `info` is given, what that becomes."""
    lower, found = torch.empty(a.shape), torch.tensor(info or [0] * len(a), dtype=torch.int32)
    emulator.ask("cholesky", first_row, a, found, out=[lower, found])
    return found.tolist() if info else lower.tril()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("upper", "unit", "by_columns"), [(0, 0, 1), (1, 0, 0), (0, 1, 0), (1, 1, 1)]
)
def test_substitution(emulator, order, upper, unit, by_columns):
    torch.manual_seed(0)
    t = torch.linalg.cholesky(positive_definite("rbf", order, (2 if order < 100 else 1,)))
    t, is_used = t / t.diagonal(0, 1, 2)[:, None] if unit else t, lower_part(order, -unit)
    if upper:
        t, is_used = t.mT, is_used.mT
    b = torch.randn(len(t), order, 35)
    operands = (
        with_gaps(with_nan_outside(t, is_used), by_columns, not unit),
        with_gaps(b, unit, not upper),
    )
    x = substitute(emulator, *operands, upper, unit)
    torchs = torch.linalg.solve_triangular(t, b, upper=bool(upper))
    assert share_of_bound(solve_error([t], x, b), solve_error([t], torchs, b)) <= 1


def test_a_diagonal_whose_reciprocal_is_no_normal_number(emulator):
    diagonal = torch.tensor([3 * 2.0**-140, 1.7 * 2.0**127, 0, torch.inf])
    b = torch.tensor([2.0**-100, 2.0**120, 1, 1])
    x = substitute(emulator, diagonal[:, None, None], b[:, None, None]).flatten()
    torch.testing.assert_close(x.double(), b.double() / diagonal.double(), rtol=2**-23, atol=0)


@pytest.mark.parametrize(
    ("order", "family"), [*((n, "rbf") for n in ORDERS), *((200, name) for name in FAMILIES)]
)
def test_cholesky(emulator, order, family):
    a = positive_definite(family, order, (2 if order < 100 else 1,))
    lower = factor(
        emulator, with_gaps(with_nan_outside(a, lower_part(order)), order != 32, order > 32)
    )
    errors = (cholesky_error(a, x) for x in (lower, torch.linalg.cholesky(a)))
    assert share_of_bound(*errors) <= 1


def test_pivots_of_any_size(emulator):
    pivots = torch.tensor([3 * 2.0**-140, 1.1e-38, 7, 3.4e38, torch.inf])
    roots = factor(emulator, pivots[:, None, None]).flatten()
    torch.testing.assert_close(roots.double(), pivots.double().sqrt(), rtol=2**-22, atol=0)


def test_a_failure_leaves_no_nan_to_slow_the_products(emulator):
    a = positive_definite("rbf", 70, (1,))
    a[0, 20, 20] = -1
    assert not factor(emulator, a).tril(-1)[..., 20:].any()


def test_info_keeps_the_first_bad_pivot(emulator):
    a = torch.eye(70).repeat(5, 1, 1)
    a[1, 40, 3], a[2, 69, 69], a[3, 0, 0], a[3, 50, 50], a[4, 9, 9] = torch.nan, 0, -1, -1, -1
    assert factor(emulator, a, [0, 0, 0, 0, 7], first_row=1000) == [0, 1041, 1070, 1001, 7]


@pytest.mark.parametrize("part", [ALL, LOWER, ABOVE_DIAGONAL])
@pytest.mark.parametrize("source", ["by_rows", "by_columns", "zeros"])
def test_copy(emulator, part, source):
    x = torch.randn(2, 133, 40 if part == ALL else 133) * (source != "zeros")
    given = torch.empty(0) if source == "zeros" else with_gaps(x, source == "by_columns")
    target = with_gaps(torch.full(x.shape, 5.0), part == LOWER)
    emulator.ask("copy", part, given, target, torch.empty(0), out=target)
    lower = torch.ones(x.shape, dtype=torch.bool).tril()
    is_written = {ALL: lower | True, LOWER: lower, ABOVE_DIAGONAL: ~lower}[part]
    assert torch.equal(target, x.where(is_written, 5))


def test_copy_marks_the_failed_columns(emulator):
    info = torch.tensor([0, 1, 32, 33, 100, 133], dtype=torch.int32)
    target = with_gaps(torch.ones(len(info), 133, 133), by_columns=True)
    emulator.ask("copy", ABOVE_DIAGONAL, torch.empty(0), target, info, out=target)
    for matrix, failed in zip(target, info.tolist(), strict=True):
        expected = torch.ones(133, 133)
        expected[:, failed - 1 if failed else 133 :] = torch.nan
        torch.testing.assert_close(matrix, expected.tril(), rtol=0, atol=0, equal_nan=True)


def test_half_leaves_run_on_a_gpu_with_64_kib():
    torch.manual_seed(0)
    a, b = positive_definite("covariance", 128, (1,)), torch.randn(1, 128, 3)
    with closing(Emulator(gpu="turing")) as emulator:
        lower = factor(emulator, a)
        x = substitute(emulator, lower, b)
    assert (
        share_of_bound(cholesky_error(a, lower), cholesky_error(a, torch.linalg.cholesky(a))) <= 1
    )
    assert solve_error([lower], x, b) <= 4 * 2**-24
