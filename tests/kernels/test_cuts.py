"""Plans that cut off the last wave of tiles, as a product of its own. Four SMs make them small."""

import itertools

import pytest
import torch

from tests.kernels.cases import IN_PLACE, Case, Product, check
from tests.kernels.variants import MAJORS
from torch_sgemm._tools.products.accuracy import Reference
from torch_sgemm._tools.products.families import FAMILIES

ADDENDS = [None, "same_rows", "dense", "same_rows.T", IN_PLACE]
# For the direct variant and the other, either way round. The last slice of K is the shortest.
SHARING_B = [
    Case(m, n, 2100, a=layout, b=layout, d=d)
    for layout in ("aligned", "odd_stride")
    for m, n, d in [(520, 100, "dense"), (100, 520, "dense.T")]
]


def cut_plans(plans):
    return [plan for plan in plans if plan.cut]


@pytest.mark.parametrize("kernel", ["auto", "ieee", "tf32x3"])
def test_rows_and_columns_with_every_layout_and_addend(few_sms, kernel):
    longs = [513, 515, 516, 529, 575, 576, 577, 639, 640]
    shorts = [100, 60]  # the second leaves a last wave of the tiles that fit in 99 KiB
    if few_sms.device == "cpu":
        longs, shorts = [513, 580], [100]
    sizes = [pair for x in itertools.product(longs, shorts) for pair in itertools.permutations(x)]
    layouts = list(itertools.product(MAJORS, ["dense", "odd_stride", "aligned.T"]))
    if few_sms.device == "cpu":
        layouts = layouts[::5]
    cases = [
        Case(m, n, 1024, 1, "aligned" + a, "aligned" + b, c, d, 0.75, -1.5 if c else 0)
        for ((m, n), ((a, b), d)), c in zip(
            itertools.product(sizes, layouts), itertools.cycle(ADDENDS)
        )
    ]
    assert {plan.cut for plan in check(few_sms, kernel, cases, cut_plans)} == {"rows", "columns"}


@pytest.mark.parametrize("family", ["many_dwarfed", "infinities"])
def test_a_batch_that_shares_b_with_repairs_in_both_parts(few_sms, family):
    case = Case(130, 100, 1024, 4, b="same_matrix", c=IN_PLACE, beta=1, family=family)
    assert check(few_sms, "auto", [case], cut_plans)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["auto", "fp16x3"])
def test_the_gradient_of_a_weight_on_the_whole_gpu(gpu, kernel):
    """Both parts use the one workspace. An H200 cuts only the shorter of these."""
    if "fp16x3" not in gpu.kernels():
        pytest.skip("fp16x3 needs another GPU")
    longs = [128 * (gpu.sm_count // 6 + more) for more in (1, 2)]
    cases = [
        Case(m, n, 8192, a="dense.T", c=c, beta=1 if c else 0, family=family)
        for long in longs
        for m, n in itertools.permutations([long, 768])
        for c, family in [(None, "normal"), (IN_PLACE, "many_dwarfed")]
    ]
    assert {plan.cut for plan in check(gpu, kernel, cases, cut_plans)} == {"rows", "columns"}


def select_anywhere(_, short):
    places = torch.linspace(0, short.shape[1] - 1, len(short)).long()
    short.zero_()[torch.arange(len(short)), places] = 0.5


def keep_a_band(long, short):
    """It lies across two slices. The repair skips the terms outside it."""
    short[:, :1000] = short[:, 1200:] = 0
    long[:, [900, 1300]] = 2.0**40


@pytest.mark.parametrize("kernel", ["fp16x3"])
@pytest.mark.parametrize("case", SHARING_B, ids=lambda case: f"{case.a}-{case.m}x{case.n}")
def test_slices_of_the_last_wave_use_the_b_of_the_first(few_sms, kernel, case):
    """The scales, selections and spans of B's columns then describe more than a slice."""
    families = list(FAMILIES) if few_sms.device == "cuda" else ["dwarfed_in_b", "nans"]
    check(few_sms, kernel, [case.but(family=family) for family in families], cut_plans)

    for alter in (select_anywhere, keep_a_band):
        product = Product(few_sms, case)
        long, short = (product.a, product.b.mT) if case.m > case.n else (product.b.mT, product.a)
        long[..., -3:, ::7] *= 2.0**-45  # so that results of zero fail the guard
        alter(long[0], short[0])
        result, strayed = product.run(*cut_plans(product.plans(kernel)))
        assert not strayed and Reference(product.a, product.b).worst(result) <= 1
        assert alter is keep_a_band or torch.equal(
            result, (product.a.double() @ product.b.double()).float()
        )
