"""Results that tensor cores cannot give are recomputed once each, wherever they lie."""

import math

import pytest
import torch

from tests.kernels.cases import IN_PLACE, Case, Product, same_bits, untransposed
from tests.kernels.machines import KERNELS, tiles_of
from tests.kernels.variants import fitted
from torch_sgemm._tools.products.accuracy import Reference

pytestmark = pytest.mark.parametrize(
    "kernel, tile",
    [
        (name, tile)
        for name in KERNELS
        if KERNELS[name].uses_tensor_cores
        for tile in tiles_of(name)
    ],
    ids=str,
)


def make_fail(product, rows, cols):
    """The results [rows, cols] become too large for either kernel, and the others do not."""
    a, b = product.a[0], product.b[0]
    a[rows] *= 2.0**56
    b[:, cols] *= 2.0**56
    a[rows, 0] = b[1, cols] = 2.0**64
    a[rows, 1] = b[0, cols] = 0


def run(product, kernel, tile):
    return product.run(untransposed(tile)(product.plans(kernel))[0])


@pytest.mark.parametrize("count", [1, 4, 5, 8, 9])
def test_few_failures_and_many_give_one_chain_of_fmas(machine, kernel, tile, count):
    """Four or eight failures are the most that are repaired singly."""
    case = fitted(Case(tile[0] + 9, tile[1] + 3, 530, a="aligned"), kernel, tile)
    product = Product(machine, case)
    rows, cols = slice(-count, None), [0, -1]
    make_fail(product, rows, cols)
    chain = Product(machine, Case(count, 2, case.k))
    chain.a.copy_(product.a[:, rows])
    chain.b.copy_(product.b[:, :, cols])
    expected, _ = chain.run(chain.plans("naive")[0])
    result, strayed = run(product, kernel, tile)
    assert same_bits(result[:, rows][..., cols], expected) and not strayed
    assert Reference(product.a, product.b).worst(result) <= 1


@pytest.mark.parametrize("k", [5, 70, 200])
@pytest.mark.parametrize("every", [1, 3, 23])
def test_failures_among_a_blocks_many_tiles(machine, kernel, tile, k, every, monkeypatch):
    """tf32x3 stops for a repair some tiles after a failure, and then goes on.

    In fp16x3, the consumers store these tiles themselves unless K is over 128.
    """
    monkeypatch.setattr(machine, "sm_count", 1 if machine.device == "cpu" else machine.sm_count)
    m = 25 * machine.sm_count * tile[0] - 3
    case = Case(m, 9, k, a="aligned", c=IN_PLACE, alpha=2.0**-110, beta=1)
    product = Product(machine, fitted(case, kernel, tile))
    make_fail(product, slice(5, None, every * tile[0] + 1), slice(1, None, 2))
    result, strayed = run(product, kernel, tile)
    reference = Reference(product.a, product.b, product.addend, 2.0**-110, 1)
    assert reference.worst(result) <= 1 and not strayed


@pytest.mark.parametrize("bad", [None, math.inf, math.nan])
@pytest.mark.parametrize("shift", [-150, -17, 0, 64, 131])
def test_bands_that_decay_to_zero(machine, kernel, tile, shift, bad):
    """fp16x3's repair skips the terms where a patch has only zeros, unless they meet Inf or NaN."""
    case = fitted(Case(200, 140, 300, a="aligned"), kernel, tile)
    product = Product(machine, case)
    rows, cols, places = (torch.arange(x, device=machine.device) for x in (200, 140, case.k))
    product.a[0] = (-(((rows[:, None] - places) / 3) ** 2)).exp()
    product.b[0] = (-(((places[:, None] - cols - shift) / 2) ** 2)).exp()
    if bad:
        product.a[0, 5, -10] = product.b[0, 3, 139] = bad
    result, strayed = run(product, kernel, tile)
    assert Reference(product.a, product.b).worst(result) <= 1 and not strayed
