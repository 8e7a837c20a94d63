"""complex64 has the real kernels' accuracy, and their Inf and NaN, in each part."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_sgemm
from tests.support.backend import problems_of
from tests.support.routes import on_our_routes
from tests.support.tensors import randn
from torch_sgemm._tools.products.accuracy import contract_error


def layouts(x):
    by_columns = x.mT.contiguous().mT
    return [x, x.conj(), by_columns, by_columns.conj()]


def worst_error(result, a, b):
    """Each part is a real product of length 2K."""
    a, b = a.resolve_conj(), b.resolve_conj()
    parts = torch.cat([a.real, a.imag], -1)
    return max(
        contract_error(result.real, parts, torch.cat([b.real, -b.imag])),
        contract_error(result.imag, parts, torch.cat([b.imag, b.real])),
    )


@on_our_routes
@pytest.mark.parametrize(("m", "n", "k"), [(130, 70, 200), (2, 300, 100), (300, 1, 100)])
def test_each_part_meets_the_contract(device, m, n, k):
    a, b = randn(device, (m, k), (k, n), dtype=torch.complex64)
    # Tiny imaginary parts would drown in any form that adds them to the real ones.
    a.imag *= 1e-6
    b.imag *= 1e-6
    a[0, 3], b[3, 0], b[5, -1] = torch.inf, 1, complex(1, torch.inf)
    a[-1, 7] = complex(1, torch.nan) if m > 2 else 0
    usable = [kernel.name for kernel in torch_sgemm.kernels() if kernel.usable]
    for x, y, kernel in itertools.product(layouts(a), layouts(b), ["auto", *usable[-2:]]):
        assert worst_error(torch_sgemm.mm(x, y, kernel=kernel), x, y) <= 1


@pytest.mark.parametrize(("m", "n"), [(64, 2), (2, 64)])
def test_it_is_one_real_product_that_reads_the_larger_operand_in_place(m, n):
    a, b = randn("cpu", (m, 32), (32, n), dtype=torch.complex64)
    for x, y in itertools.product(layouts(a), layouts(b)):
        (problem,) = problems_of(lambda x=x, y=y: torch_sgemm.mm(x, y))
        assert problem.m * problem.n * problem.k == 4 * m * n * 32
        assert problem.a[0] == (x if m > n else y).data_ptr()


@on_our_routes
def test_a_dispatch_mode_changes_nothing(device):
    a, b = randn(device, (30, 20), (20, 10), dtype=torch.complex64)
    for x, y in itertools.product(layouts(a), layouts(b)):
        with FlopCounterMode(display=False), torch_sgemm.enable("ieee") as counts:
            result = x @ y
        assert counts.taken == 1 and worst_error(result, x, y) <= 1
