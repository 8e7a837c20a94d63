"""LU, QR and least squares: their recursions and the forms of a call, with tiny leaves."""

import functools
import itertools

import pytest
import torch
from torch import linalg

from tests.linalg.routes import LAYOUTS, gels, ours, with_tiny_leaves
from tests.support.backend import StandIn, adjusted, invented_hopper
from tests.support.routes import assert_torchs_own_errors
from tests.support.tensors import assert_near, derivatives, precise
from torch_sgemm import enable
from torch_sgemm._tools.linalg.decompositions import Case, Contract

# In leaves of 2, QR has blocks of 4.
SHAPES = list(itertools.product([1, 2, 3, 4, 5, 8, 11], repeat=2))
FLAGS = (False, True)
MODES = ("reduced", "complete", "r")


def matrices(device, *shape):
    """Their first columns are well conditioned, so that float32 determines the factors."""
    a, order = torch.randn(shape), min(shape[-2:])
    left, _, right = linalg.svd(a[..., :order].double(), full_matrices=False)
    a[..., :order] = left * (1 + torch.rand(order)) @ right
    return a.to(device)


def assert_like_torchs(function, *operands, **options):
    """Pivots and signs too, since one that differs is far off."""
    results, torchs = ours(function, *operands, **options), function(*operands, **options)
    wide = [x.double() if x.is_floating_point() else x for x in operands]
    assert_near(results, function(*wide, **options))
    assert layouts_of(results) == layouts_of(torchs)
    return results


def layouts_of(results):
    return [(x.dtype, x.shape, x.stride()) for x in as_tuple(results)]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@with_tiny_leaves
def test_lu_of_every_small_shape(device):
    for shape in SHAPES:
        assert_like_torchs(linalg.lu_factor_ex, matrices(device, 2, *shape))


@with_tiny_leaves
def test_lu_solve_of_every_small_order(device):
    for order, left, adjoint in itertools.product(range(1, 8), FLAGS, FLAGS):
        factors = linalg.lu_factor(matrices(device, 2, order, order))
        b = torch.randn((2, order, 3) if left else (2, 3, order), device=device)
        assert_like_torchs(linalg.lu_solve, *factors, b, left=left, adjoint=adjoint)


@pytest.mark.parametrize("mode", MODES)
@with_tiny_leaves
def test_qr_of_every_small_shape(device, mode):
    for shape in SHAPES:
        r = assert_like_torchs(linalg.qr, matrices(device, 2, *shape), mode=mode).R
        assert torch.equal(r, r.triu())


@with_tiny_leaves
def test_reflectors_of_every_small_shape(device):
    for shape in SHAPES:
        assert_like_torchs(torch.geqrf, matrices(device, 2, *shape))


@with_tiny_leaves
def test_least_squares_of_every_small_shape(device):
    tall = [(rows, columns) for rows, columns in SHAPES if rows >= columns]
    for (rows, columns), sides in itertools.product(tall, [(), (3,)]):
        b = torch.randn(2, rows, *sides, device=device)
        assert_like_torchs(gels, matrices(device, 2, rows, columns), b)


@with_tiny_leaves
def test_batches_broadcast(device):
    batches = [(), (1,), (3,), (2, 1), (2, 3)]
    for of_a, of_b in itertools.product(batches, batches):
        a, b = matrices(device, *of_a, 5, 5), torch.randn(*of_b, 5, 2, device=device)
        assert_like_torchs(linalg.lu_solve, *linalg.lu_factor(a), b)
        assert_like_torchs(linalg.solve, a, b.mT, left=False)
    assert_like_torchs(gels, matrices(device, 2, 3, 5, 4), b[:, :1])


def calls(device, rows, columns):
    """Each op, with its operands."""
    a, b = matrices(device, 2, 3, rows, columns), torch.randn(2, 3, rows, columns, device=device)
    yield from ((function, [a]) for function in (linalg.lu_factor_ex, torch.geqrf))
    yield from ((functools.partial(linalg.qr, mode=mode), [a]) for mode in MODES)
    if rows >= columns:
        yield gels, [a, b]
    if rows == columns:
        for left in FLAGS:
            yield functools.partial(linalg.lu_solve, left=left), [*linalg.lu_factor(a), b]


def assert_fills(outs, function, operands, expected):
    ours(function, *operands, out=outs if len(outs) > 1 else outs[0])
    assert_near(outs, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@with_tiny_leaves
def test_any_strides_in_and_out(device, layout):
    def lay_out(x):
        if x.dtype == torch.int32:
            return torch.stack([x, x], -1)[..., 0]
        return LAYOUTS[layout](x) if x.numel() else x

    for shape in [(5, 5), (6, 3), (3, 6)]:
        for function, operands in calls(device, *shape):
            expected = as_tuple(function(*operands))
            assert_near(as_tuple(ours(function, *map(lay_out, operands))), expected)
            outs = [lay_out(torch.full_like(x, 7)) for x in expected]
            outs[1:] = [x.resolve_neg() for x in outs[1:]]  # torch refuses a second one
            assert_fills(outs, function, operands, expected)


@with_tiny_leaves
def test_outputs_that_are_empty_or_operands(device):
    for shape in [(5, 5), (6, 3), (3, 6)]:
        for function, operands in calls(device, *shape):
            expected = as_tuple(function(*operands))
            outs = [x.new_empty(0) for x in expected]
            assert_fills(outs, function, operands, expected)
            assert layouts_of(tuple(outs)) == layouts_of(expected)
            places = itertools.product(range(len(outs)), range(len(operands)), FLAGS, FLAGS)
            for out, operand, by_columns, transposes in places:
                copies = [
                    x.mT.contiguous().mT.clone() if by_columns else x.clone() for x in operands
                ]
                outs = [x.new_empty(0) for x in expected]
                outs[out] = copies[operand].mT if transposes else copies[operand]
                if (outs[out].shape, outs[out].dtype) == (expected[out].shape, expected[out].dtype):
                    assert_fills(outs, function, copies, expected)


@with_tiny_leaves
def test_an_output_that_is_a_lazy_clone_leaves_its_source_alone(device):
    a = LAYOUTS["by_columns"](matrices(device, 5, 5))
    before, expected = a.clone(), linalg.lu_factor_ex(a)
    outs = [a._lazy_clone(), *map(torch.empty_like, expected[1:])]
    assert_fills(outs, linalg.lu_factor_ex, [a], expected)
    assert torch.equal(a, before)


COMPOSED = {
    "lu": lambda a: torch.add(*linalg.lu(a)[1:]),
    "solve": lambda a: linalg.solve(a, a[..., 0].cos()),
    "inv": linalg.inv,
    "det": linalg.det,
    "slogdet": lambda a: torch.mul(*linalg.slogdet(a)),
    "tensorinv": lambda a: linalg.tensorinv(a[0].reshape(6, 2, 3), 1),
    "qr": lambda a: torch.add(*linalg.qr(a)),
}


@pytest.mark.parametrize("name", COMPOSED)
@with_tiny_leaves
def test_what_torch_composes_from_them_and_two_derivatives(device, name):
    for lay_out in (LAYOUTS["by_rows"], LAYOUTS["by_columns"]):
        a = lay_out(matrices(device, 2, 6, 6)).requires_grad_()
        with enable() as counts:
            results = derivatives(COMPOSED[name], [a], 2)
        assert {"lu_factor", "qr"} & {line for line, _ in counts._counts()}
        assert "because" not in counts.report()
        assert_near(results, derivatives(COMPOSED[name], [precise(a)], 2))


@with_tiny_leaves
def test_info_names_the_first_zero_pivot_of_each_matrix(device):
    a = matrices(device, 8, 7, 7)
    for column in range(7):
        a[column, :, column::3] = 0
    lu, pivots, info = ours(linalg.lu_factor_ex, a)
    assert info.tolist() == [*range(1, 8), 0]
    assert_near(functools.reduce(torch.matmul, torch.lu_unpack(lu, pivots)), a)
    assert ours(linalg.inv_ex, a).inverse.isfinite().all((1, 2)).tolist() == [False] * 7 + [True]
    assert ours(linalg.det, a)[:7].tolist() == [0] * 7


@with_tiny_leaves
def test_a_batch_of_small_least_squares_raises_as_in_torch_on_a_zero_column(device):
    a, b = matrices(device, 2, 3, 9, 5), torch.randn(2, 3, 9, 2, device=device)
    a[1, 1, :, 2::2] = 0
    assert_torchs_own_errors(lambda: gels(a, b))


@with_tiny_leaves
def test_a_batch_is_factored_in_as_many_passes_as_its_scratch_needs(device):
    for shape in [(9, 5), (5, 9)]:
        a, b = matrices(device, 11, *shape), torch.randn(11, shape[0], 2, device=device)
        with adjusted(scratch_cap=4096):
            assert_like_torchs(linalg.qr, a)
            assert_like_torchs(torch.geqrf, a)
            if shape[0] >= shape[1]:
                assert_like_torchs(gels, a, b)


def test_the_scratch_of_qr_keeps_to_the_cap():
    with StandIn(scratch_cap=4096) as gpu:
        ours(linalg.qr, torch.randn(11, 9, 5))
    panels = gpu.of_kind("qr_panel")
    assert len(panels) > 1 and sum(x.batch for x in panels) == 11
    assert max(size for x in panels for _, size in x.storages) <= 4096


def one_sm():
    """Its panels of QR have up to 1024 rows."""
    return StandIn(invented_hopper(sm_count=1))


@pytest.mark.parametrize("shape", [(1025, 3), (2, 2054, 7), (4500, 250)])  # the last has two stacks
def test_more_rows_than_a_panel_holds(shape):
    a = torch.randn(shape)
    with one_sm():
        assert_like_torchs(linalg.qr, a)
        assert_like_torchs(linalg.qr, a, mode="r")
        assert_like_torchs(gels, a, torch.randn(*shape[:-1], 2))


@pytest.mark.parametrize("family", ["rank_1", "zero_columns", "identity", "mixed_units", "one_nan"])
def test_chunks_keep_the_contract(family):
    inputs = Case("qr", 2100, 9, 2, family).inputs()
    with one_sm():
        outputs = ours(inputs.run)
    assert Contract(inputs).failures(outputs) == {}


@pytest.mark.parametrize("order", [33, 65, 67, 95, 96, 129, 257, 287, 288, 513])
def test_no_panel_of_lu_is_narrow(order):
    inputs = Case("lu_factor", order, order).inputs()
    with StandIn() as gpu:
        outputs = ours(inputs.run)
    assert Contract(inputs).failures(outputs) == {}
    widths = [panel.cols for panel in gpu.of_kind("lu_panel")]
    assert min(widths) >= 32 and len(widths) == -(-order // 64) and sum(widths) == order
