"""A matrix times its own transposed view: fp16x3 splits it once, and computes one triangle."""

import pytest
import torch

import torch_sgemm
from tests.kernels.cases import IN_PLACE, Case, Product, check, each_kind, same_bits
from torch_sgemm._tools.plans import device_facts
from torch_sgemm._tools.products.accuracy import Reference

each = pytest.mark.parametrize
fp16x3 = each("kernel", ["fp16x3"])


def gram(size, k, **rest):
    return Case(size, size, k, is_gram=True, **rest)


def square_tiles(plans):
    if {plan.tile[0] for plan in plans} == {64}:
        pytest.skip("the square tile needs another GPU")
    return [plan for plan in each_kind(plans) if plan.tile[:2] == (128, 128)]


@fp16x3
@each("size", [1, 127, 128, 129, 257, 385, 600])
def test_every_number_of_tiles(machine, kernel, size):
    check(machine, kernel, [gram(size, 9)], square_tiles)


@pytest.mark.gpu
def test_every_number_of_bands(gpu):
    if "fp16x3" not in gpu.kernels():
        pytest.skip("fp16x3 needs another GPU")
    check(gpu, "fp16x3", [gram(128 * tiles - 5, 9) for tiles in range(14, 36)], square_tiles)


@fp16x3
@each(
    "case",
    [
        gram(131, 20, a="dense.T", batch=2),
        gram(131, 20, a="odd_offset", c="dense", d="odd_stride.T", alpha=3, beta=2),
        gram(260, 5, c=IN_PLACE, beta=1, alpha=-1),
        gram(131, 20, a="same_matrix", batch=2, c="same_rows", beta=1),
        gram(131, 260, c="dense.T", beta=1),
        gram(131, 20, c=IN_PLACE, beta=1, family="many_dwarfed"),
        gram(260, 20, c="dense", beta=1, family="infinities"),
        gram(131, 20, family="few_dwarfed"),
        gram(260, 20, workspace_cap=80_000),
    ],
)
def test_layouts_addends_slices_panels_and_repair(machine, kernel, case):
    check(machine, kernel, [case])


@fp16x3
@each("activation", ["none", "relu"])
def test_the_bits_are_those_of_a_copy(machine, kernel, activation):
    product = Product(machine, gram(140, 70, family="few_dwarfed", activation=activation))
    shared = square_tiles(product.plans(kernel))[0]
    result = product.run(shared)[0]
    product.b = product.b.clone()
    apart = square_tiles(product.plans(kernel))[0]
    assert shared.workspace_bytes < apart.workspace_bytes
    assert same_bits(result, product.run(apart)[0])


@fp16x3
@each("needed", ["lower", "upper"])
@each("family", ["normal", "many_dwarfed"])
def test_one_triangle_leaves_the_far_tiles_alone(machine, kernel, needed, family):
    product = Product(machine, gram(140, 20, c=IN_PLACE, beta=1, family=family))
    whole = product.run(square_tiles(product.plans(kernel))[0])[0]
    far = (
        (0, slice(128), slice(128, None))
        if needed == "lower"
        else (0, slice(128, None), slice(128))
    )
    whole[far] = product.addend[far]
    plans = square_tiles(product.plans(kernel, needed))
    assert {plan.transposed for plan in plans} == {False, True}
    assert all(same_bits(product.run(plan)[0], whole) for plan in plans)


@pytest.mark.gpu
def test_its_plan_is_not_remembered_for_two_matrices():
    """The batch folds into M, and only then is the first product one of these."""
    x, y = torch.randn(2, 4, 512, 2048, device="cuda")
    peaks = []
    for other in (x, y):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = torch_sgemm.matmul(x, other.flatten(0, 1).T)
        peaks.append(torch.cuda.max_memory_allocated() - before - result.nbytes)
        assert Reference(x, other.flatten(0, 1).T).worst(result) <= 1
    if device_facts().has_wgmma:
        assert peaks[1] > 1.5 * peaks[0]
    else:  # where the triangle may be cut into slices, which take memory too
        assert peaks[0] == 0 or peaks[1] != peaks[0]


@fp16x3
def test_a_long_k_is_cut_before_the_triangle_is(machine, kernel):
    case = gram(130, 2100, workspace_cap=1_300_000)
    check(machine, kernel, [case], lambda plans: square_tiles(plans)[:1])


@fp16x3
@each(
    "view", [lambda x: x[:, 1:].mT, lambda x: x[:, :-1], lambda x: x[:1, :-1].expand(2, -1, -1).mT]
)
def test_other_views_of_the_same_memory_are_not_taken_for_it(machine, kernel, view):
    product = Product(machine, Case(131, 130, 130, batch=2))
    product.a, product.b = product.a[:, :-1], view(product.a)
    product.d = product.d[:, :-1]
    for plan in square_tiles(product.plans(kernel)):
        exact = product.a.double() @ product.b.double()
        torch.testing.assert_close(product.run(plan)[0].double(), exact, atol=1e-4, rtol=0)
