"""The recursion and the forms of a call, on small matrices with tiny leaves."""

import functools
import itertools

import pytest
import torch

from tests.linalg.routes import LAYOUTS, ours, with_tiny_leaves
from tests.support.tensors import assert_near, precise, with_gradients
from torch_sgemm import linalg
from torch_sgemm._tools.linalg.contract import positive_definite

ORDERS = [*range(1, 12), 75]  # in leaves of 2, the last has a panel of the greatest width
FLAGS = (False, True)


def matrix(device, order, *batch):
    return positive_definite("covariance", order, batch).to(device)


def triangle(device, order, *batch, upper=False):
    return torch.linalg.cholesky(matrix(device, order, *batch), upper=upper)


def with_nan_outside(a, upper, unit=False):
    is_used = torch.ones_like(a, dtype=torch.bool).tril(-unit)
    return a.masked_fill(~(is_used.mT if upper else is_used), torch.nan)


def assert_like_torchs(function, *operands, **options):
    result = ours(function, *operands, **options)
    assert_near(result, function(*map(precise, operands), **options))
    assert result.stride() == function(*operands, **options).stride() or 1 in result.shape
    return result


@with_tiny_leaves
def test_cholesky_of_every_small_order(device):
    for order, upper in itertools.product(ORDERS, FLAGS):
        a = with_nan_outside(matrix(device, order, 2), upper)
        factor = assert_like_torchs(torch.linalg.cholesky, a, upper=upper)
        assert torch.equal(factor, factor.triu() if upper else factor.tril())


@with_tiny_leaves
def test_triangular_systems_of_every_small_order(device):
    for order, upper, left, unit in itertools.product(ORDERS, FLAGS, FLAGS, FLAGS):
        a = with_nan_outside(triangle(device, order, 2, upper=upper), upper, unit)
        b = torch.randn((2, order, 3) if left else (2, 3, order), device=device)
        options = {"upper": upper, "left": left, "unitriangular": unit}
        assert_like_torchs(torch.linalg.solve_triangular, a, b, **options)


@with_tiny_leaves
def test_factored_systems_and_inverses_of_every_small_order(device):
    for order, upper in itertools.product(ORDERS, FLAGS):
        a = with_nan_outside(triangle(device, order, 2, upper=upper), upper)
        b = torch.randn(2, order, 3, device=device)
        assert_like_torchs(torch.cholesky_solve, b, a, upper=upper)
        inverse = assert_like_torchs(torch.cholesky_inverse, a, upper=upper)
        assert torch.equal(inverse, inverse.mT)


@pytest.mark.parametrize("layout", LAYOUTS)
@with_tiny_leaves
def test_any_strides_in_and_out(device, layout):
    lay_out, solve = LAYOUTS[layout], torch.linalg.solve_triangular
    a, t, b = matrix(device, 5, 2, 3), triangle(device, 5, 2, 3), torch.randn(2, 3, 5, 4).to(device)
    for function, operands, options in [
        (torch.linalg.cholesky, [a], {}),
        (torch.cholesky_inverse, [t], {}),
        (torch.cholesky_solve, [b, t], {}),
        (solve, [t, b], {"upper": False}),
    ]:
        exact = function(*map(precise, operands), **options)
        out = lay_out(torch.zeros(exact.shape, device=device))
        assert_near(ours(function, *map(lay_out, operands), **options), exact)
        ours(function, *operands, **options, out=out)
        assert_near(out, exact)


@with_tiny_leaves
def test_batches_broadcast(device):
    batches = [(), (1,), (3,), (2, 1), (2, 3)]
    for of_a, of_b in itertools.product(batches, batches):
        a, b = triangle(device, 5, *of_a), torch.randn(*of_b, 5, 2, device=device)
        assert_like_torchs(torch.linalg.solve_triangular, a, b, upper=False)
        assert_like_torchs(torch.cholesky_solve, b, a)


@with_tiny_leaves
def test_outputs_that_are_empty_or_operands(device):
    a, t, b = matrix(device, 5, 2), triangle(device, 5, 2), torch.randn(2, 5, 5, device=device)
    solution = linalg.solve_triangular(t, b, upper=False)
    for place in (lambda t, b: b, lambda t, b: b.mT, lambda t, b: t, lambda t, b: b.new_empty(0)):
        operands = t.clone(), b.clone()
        out = place(*operands)
        assert linalg.solve_triangular(*operands, upper=False, out=out) is out
        assert_near(out, solution)
    for place in (lambda a: a, lambda a: a.mT, lambda a: a.new_empty(0)):
        copy = a.clone()
        out = place(copy), torch.empty(0, dtype=torch.int32, device=device)
        linalg.cholesky_ex(copy, out=out)
        assert_near(out[0], t)
        assert out[1].tolist() == [0, 0]
    inverse = torch.cholesky_inverse(precise(t))
    assert_near(ours(torch.cholesky_inverse, t, out=t), inverse)


@pytest.mark.parametrize("needs_gradient", FLAGS)
@with_tiny_leaves
def test_info_and_errors_are_torchs(device, needs_gradient):
    a = matrix(device, 9, 4)
    a[1, 6, 6], a[1, 8, 8], a[2, 0, 0], a[3, 5, 2] = -1, -1, 0, torch.nan
    a.requires_grad_(needs_gradient)
    assert linalg.cholesky_ex(a).info.tolist() == [0, 7, 1, 6]
    calls = [("cholesky", {}), ("cholesky_ex", {"check_errors": True})]
    for (name, options), x in itertools.product(calls, (a, a[1])):
        messages = []
        for module in (torch.linalg, linalg):
            with pytest.raises(torch.linalg.LinAlgError, match="minor of order 7 ") as error:
                getattr(module, name)(x, **options)
            messages.append(str(error.value))
        assert messages[0] == messages[1]


@pytest.mark.parametrize("upper", FLAGS)
@with_tiny_leaves
def test_a_failed_factor_is_nan_from_its_pivot_on_and_so_is_a_solution(device, upper):
    for pivot in range(9):
        a = matrix(device, 9, 2)
        expected = torch.linalg.cholesky(precise(a))
        a[1, pivot, pivot] = -1
        expected[1, :, pivot:] = torch.nan
        factor = linalg.cholesky_ex(a, upper=upper).L
        lower = precise(factor.mT if upper else factor)
        torch.testing.assert_close(lower, expected.tril(), rtol=0, atol=1e-5, equal_nan=True)
        solution = ours(torch.cholesky_solve, torch.ones_like(a), factor, upper=upper)
        assert solution[0].isfinite().all() and solution[1].isnan().all()


@with_tiny_leaves
def test_info_names_the_matrix_whatever_the_layout_of_out(device):
    a = torch.eye(4, device=device).repeat(3, 2, 2, 1, 1)
    a[1, 0, 1, 2, 2], a[2, 1, 0, 0, 0] = -1, -1
    for order in itertools.permutations(range(3)):
        out = torch.empty_permuted(a.shape, (*order, 3, 4), device=device)
        info = torch.empty_permuted(a.shape[:3], order, dtype=torch.int32, device=device)
        linalg.cholesky_ex(a, out=(out, info))
        assert torch.equal(info, torch.linalg.cholesky_ex(a).info), order


@with_tiny_leaves
def test_compiled(device):
    def whiten(module, a, b):
        return module.solve_triangular(module.cholesky(a), b, upper=False) + module.cholesky_ex(a).L

    a, b = matrix(device, 5).requires_grad_(), torch.randn(5, 5, device=device)
    compiled = torch.compile(lambda a, b: whiten(linalg, a, b), backend="aot_eager", fullgraph=True)
    expected = with_gradients(functools.partial(whiten, torch.linalg), precise(a), precise(b))
    assert_near(with_gradients(compiled, a, b), expected)
