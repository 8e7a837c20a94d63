"""Every plan is exact where float32 is, and a result's bits depend on its own terms alone."""

import itertools

import pytest
import torch

from tests.kernels.cases import fewest_and_most_slices
from tests.kernels.layouts import laid_out
from tests.kernels.machines import KERNELS, each_kernel

each = pytest.mark.parametrize
on_tensor_cores = each("kernel", [name for name in KERNELS if KERNELS[name].uses_tensor_cores])
INTEGER_RANGES = [
    ((2000, 2048), (2000, 2048), 4),  # sums of nearly 2^24
    ((-2048, 2048), (-63, 63), 130),
    ((200, 255), (200, 255), 256),  # bytes, as in images
    ((0, 2**15), (0, 1), 255),
    ((-4096, 4096), (-4096, 4096), 1),
    ((-2896, 2896), (-2896, 2896), 2),
    ((2**23 - 9, 2**23), (-1, 1), 2),  # long factors that cancel
    ((2**16 - 15, 2**16), (1, 1), 256),  # high halves that add up to over 2^24
    ((2**20 - 200, 2**20 - 1), (1, 1), 16),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def results(machine, kernel, a, b, layout="aligned", every_plan=False):
    """Of a @ b, and of its transpose computed the other way round."""
    for is_transposed in (False, True):
        pair = (b.T, a.T) if is_transposed else (a, b)
        x, y = (laid_out(one[None].to(machine.device), layout)[0] for one in pair)
        d = x.new_empty(len(x), y.shape[1])
        plans = machine.plans(kernel, x, y, d)
        for plan in plans if every_plan else set(fewest_and_most_slices(plans)):
            plan.run()
            yield plan, (d.T if is_transposed else d).cpu()


def check(machine, kernel, a, b, where=..., **options):
    exact = (a.double() @ b.double()).float()[where]
    for plan, result in results(machine, kernel, a, b, **options):
        torch.testing.assert_close(
            result[where], exact, rtol=0, atol=0, equal_nan=True, msg=lambda m, p=plan: f"{p}: {m}"
        )


def integers(low, high, *shape):
    return torch.randint(low, high + 1, shape).float()


@on_tensor_cores
@each("k", [*range(1, 10), 31, 32, 33, 64, 65, 130])
def test_the_identity_gives_every_bit_back(machine, kernel, k):
    check(machine, kernel, torch.eye(k), torch.randn(k, 21))


@on_tensor_cores
@each("layout", ["aligned", "aligned.T", "odd_stride"])
def test_selections_among_ordinary_rows_in_every_plan(machine, kernel, layout):
    a, b = torch.randn(70, 200), torch.randn(200, 36) * 10 ** (40 * torch.rand(200, 36) - 20)
    a[::3] = torch.eye(200)[torch.randint(200, [24])] * (-2.0) ** integers(-9, 9, 24, 1)
    check(machine, kernel, a, b, slice(None, None, 3), layout=layout, every_plan=True)


@on_tensor_cores
@each("is_integer", [False, True])
def test_selections_on_both_sides_at_every_ragged_edge(machine, kernel, is_integer):
    """Every third row and column selects, with any sign and size."""
    layouts = itertools.cycle(["aligned", "aligned.T", "odd_stride"])
    widths = [*range(1, 18), *range(20, 136, 8)]
    for m, n, k in zip(itertools.cycle([*range(1, 19), 65]), widths, range(1, 97, 3)):
        a, b = (integers(0, 2**24, x, k) if is_integer else torch.randn(x, k) for x in (m, n))
        for lines in (a[::3], b[::3]):
            factors = torch.tensor([1, -1, 0.25, -1024])[torch.randint(4, [len(lines), 1])]
            lines.copy_(torch.eye(k)[torch.randint(k, [len(lines)])] * factors)
        exact, sizes = a.double() @ b.double().T, a.abs() @ b.abs().T
        sizes[::3] = sizes[:, ::3] = 0
        for plan, result in results(machine, kernel, a, b.T, next(layouts), every_plan=True):
            assert ((result - exact).abs() <= 2**-20 * sizes).all(), (plan, m, n, k)


@on_tensor_cores
def test_ids_of_24_bits_are_selected(machine, kernel):
    check(machine, kernel, torch.eye(150)[torch.randperm(150)], integers(0, 2**24, 150, 140))


@on_tensor_cores
@each("bad", [torch.nan, torch.inf])
def test_a_selections_zeros_still_meet_inf_and_nan(machine, kernel, bad):
    b = torch.randn(90, 20)
    b[77, 3] = b[5, 9] = bad
    check(machine, kernel, torch.eye(90), b)


@each_kernel
@each(("a_range", "b_range", "k"), INTEGER_RANGES)
def test_integers_are_exact(machine, kernel, a_range, b_range, k):
    check(machine, kernel, integers(*a_range, 20, k), integers(*b_range, k, 21))


@on_tensor_cores
@each("bits", range(1, 25))
def test_integers_of_every_width_at_any_place_along_k(machine, kernel, bits):
    """Each row and column has one large entry among small ones, and they meet on the diagonal."""
    a, b = integers(0, 1, 40, 200), integers(-1, 1, 200, 40)
    places = torch.arange(40), torch.randperm(200)[:40]
    a[places] = integers(2 ** (bits - 1), 2**bits - 1, 40)
    b.T[places] = integers(1, 2 ** (24 - bits), 40)
    check(machine, kernel, a, b, a.double() @ b.double().abs() <= 2**24, every_plan=bits % 11 == 1)


@on_tensor_cores
def test_the_square_of_a_diagonal_of_2049(machine, kernel):
    check(machine, kernel, 2049 * torch.eye(140), 2049 * torch.eye(140))


@on_tensor_cores
@each(
    "change", [torch.Tensor.zero_, torch.Tensor.abs_, lambda x: x.mul_(x > 2), torch.Tensor.round_]
)
def test_other_rows_and_columns_change_no_bit(machine, kernel, change):
    a, b = torch.randn(48, 320) + 0.5, torch.randn(320, 64) + 0.5
    before = [x[::2, ::2].clone() for _, x in results(machine, kernel, a, b, every_plan=True)]
    change(a[1::2]), change(b[:, 1::2])
    for expected, (plan, result) in zip(
        before, results(machine, kernel, a, b, every_plan=True), strict=True
    ):
        assert torch.equal(result[::2, ::2], expected), plan


@on_tensor_cores
@each("huge", [2.0**24, 2.0**40, 2.0**53, 2.0**54, 2.0**70])
def test_integers_beside_a_huge_entry_that_meets_zeros(machine, kernel, huge):
    a, b = integers(2049, 2300, 20, 40), integers(2049, 2300, 40, 24)
    a[:, 0], b[0], b[3:] = huge, 0, 0
    check(machine, kernel, a, b)
    check(machine, kernel, b.T, a.T)
