"""Up to K = 256, fp16x3's consumers finish strips of 16 aligned rows in their registers."""

import itertools

import pytest
import torch

from tests.kernels.cases import Case, Product, check, same_bits, untransposed
from torch_sgemm._tools.products.accuracy import Reference
from torch_sgemm._tools.products.families import FAMILIES

pytestmark = pytest.mark.parametrize(
    "kernel, tile", [("fp16x3", (128, 128, 64, 1)), ("fp16x3", (64, 128, 64, 1))], ids=str
)
PLAIN_AND_BIASED = [
    {},
    {"c": "same_rows", "beta": -1.5, "alpha": 0.75},
    {"c": "same_rows", "beta": 1},
]


def test_every_ragged_edge(machine, kernel, tile):
    rows, cols = [*range(1, 19), 63, 64, 65, 127, 128, 129], range(4, 136, 4)
    sizes = itertools.product(rows, cols)
    if machine.device == "cpu":
        sizes = zip(rows, cols, strict=False)
    cases = [Case(m, n, 5, **PLAIN_AND_BIASED[(m + n // 4) % 3]) for m, n in sizes]
    assert len(check(machine, kernel, cases, untransposed(tile))) == len(cases)


def test_every_number_of_chunks_in_tile_after_tile(few_sms, kernel, tile):
    cases = [
        Case(130, 132, k, batch=3, d="aligned", **rest)
        for k, rest in zip([*range(64, 257, 64), 257], itertools.cycle(PLAIN_AND_BIASED))
    ]
    assert len(check(few_sms, kernel, cases, untransposed(tile))) == len(cases)


def assert_as_the_general_epilogue(machine, kernel, tile, case, alter=lambda product: None):
    """That stores a result whose rows are not aligned."""
    results = []
    for layout in ("aligned", "odd_stride"):
        product = Product(machine, case.but(d=layout))
        alter(product)
        (plan,) = untransposed(tile)(product.plans(kernel))
        result, strayed = product.run(plan)
        assert not strayed, case
        results.append(result)
    reference = Reference(product.a, product.b, product.addend, case.alpha, case.beta)
    assert reference.worst(results[0]) <= 1, case
    assert same_bits(*(torch.where(x.isnan(), torch.nan, x) for x in results)), case


def test_hard_values(few_sms, kernel, tile):
    for family, rest in zip(FAMILIES, itertools.cycle(PLAIN_AND_BIASED)):
        assert_as_the_general_epilogue(
            few_sms, kernel, tile, Case(300, 132, 40, family=family, **rest)
        )


def test_rows_and_columns_of_every_size(few_sms, kernel, tile):
    """Each strip has its own size, to either side of those that count as moderate."""
    of_rows = 2.0 ** torch.arange(-50, 70, device=few_sms.device).repeat_interleave(16)
    for exponent in (-70, -43, -42, -41, 0, 50, 59, 60, 61, 62):

        def alter(product, exponent=exponent):
            product.a *= of_rows[:, None]
            product.b *= 2.0**exponent

        assert_as_the_general_epilogue(few_sms, kernel, tile, Case(len(of_rows), 4, 8), alter)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_unusual_entry_in_each_row_and_column(few_sms, kernel, tile, value):
    """Each matrix of the batch has one."""

    def alter(product):
        product.a[:16, :, 1].diagonal().fill_(value)
        product.b[16:, 1].diagonal().fill_(value)

    assert_as_the_general_epilogue(few_sms, kernel, tile, Case(16, 128, 3, batch=16 + 128), alter)


def test_a_tiny_entry_that_decides_each_row_and_column(few_sms, kernel, tile):
    """Each matrix of the batch has one, which meets the other side's only nonzero entries."""

    def alter(product):
        product.b[:16, 0] = product.a[16:, :, 0] = 0
        product.a[:16, :, 1].diagonal().mul_(2.0**-45)
        product.b[16:, 1].diagonal().mul_(2.0**-45)

    assert_as_the_general_epilogue(few_sms, kernel, tile, Case(16, 128, 2, batch=16 + 128), alter)


@pytest.mark.parametrize("k", [40, 100, 192])
def test_blocks_that_stay_with_one_tile_of_b(few_sms, kernel, tile, k):
    """They keep it in shared memory if it fits, but must notice another bias or another B."""
    cases = [
        Case(128 * 17, 256, k, c="same_rows", beta=1),
        Case(128 * 13, 8, k, batch=2),
        Case(20, 8, k, batch=33, b="same_matrix", c="same_rows", beta=1),
        Case(20, 8, k, batch=33, a="odd_offset", b="same_matrix"),
    ]
    assert len(check(few_sms, kernel, cases, untransposed(tile))) == len(cases)
