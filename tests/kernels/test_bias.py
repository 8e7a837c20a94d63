"""What the tensor cores truncate is added back, but not to sums that were exact."""

import pytest
import torch
from cases import fewest_and_most_slices
from machines import KERNELS, each_kernel

from torch_sgemm._bias import PROMISED, bias

on_tensor_cores = pytest.mark.parametrize(
    "kernel", [name for name in KERNELS if KERNELS[name].uses_tensor_cores]
)


def products(machine, kernel, a, b):
    """With K whole, and in slices."""
    a, b = a.to(machine.device), b.to(machine.device)
    d = a.new_empty(len(a), b.shape[1])
    for plan in set(fewest_and_most_slices(machine.plans(kernel, a, b, d))):
        plan.run()
        yield d.clone().cpu()


def integers(low, high, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(low, high + 1, shape, generator=generator).float()


@on_tensor_cores
@pytest.mark.parametrize("name", PROMISED)
def test_bias(machine, kernel, name):
    family, size = PROMISED[name], 1024 if machine.device == "cuda" else 256
    a, b = family.operands(size, size, 256, "cpu")
    for result in products(machine, kernel, a, b):
        assert abs(bias(result, a, b)) <= family.limit


@on_tensor_cores
@pytest.mark.parametrize("k", [8, 16, 24, 32, 48, 64, 100])
def test_bias_of_short_sums(machine, kernel, k):
    a, b = PROMISED["normal"].operands(256, 256, k, "cpu")
    (result,) = products(machine, kernel, a, b)
    assert abs(bias(result, a, b)) <= PROMISED["normal"].limit


@on_tensor_cores
@pytest.mark.parametrize("k", [*range(1, 10), 31, 32, 33, 64, 65, 130])
def test_picking_entries_adds_nothing_to_them(machine, kernel, k):
    """Entries that the halves hold come through whole, though their rows have longer ones too."""
    x = PROMISED["uniform positive"].operands(24, 1, k, "cpu")[0] + 1
    x[:, 1:] = (x[:, 1:] * 2**20).round() / 2**20
    identity = torch.eye(k)
    (right,), (left,) = (
        products(machine, kernel, *pair) for pair in [(x, identity), (identity, x.T)]
    )
    assert torch.equal(right[:, 1:], x[:, 1:]) and torch.equal(left.T, right)
    assert (right - x).abs().max() <= 2.0**-22


@each_kernel
@pytest.mark.parametrize(
    ("a_range", "b_range", "k"),
    [
        ((2000, 2048), (2000, 2048), 4),  # sums of nearly 2^24
        ((-2048, 2048), (-63, 63), 130),
        ((200, 255), (200, 255), 256),  # bytes, as in images
        ((0, 2**22 - 1), (-1, 1), 2),  # a longer factor, and sums under 2^23
        ((0, 2**15), (0, 1), 255),
    ],
)
def test_integers_are_exact_as_far_as_the_manual_says(machine, kernel, a_range, b_range, k):
    a, b = integers(*a_range, 20, k), integers(*b_range, k, 21)
    for x, y in [(a, b), (b.T, a.T)]:
        for result in products(machine, kernel, x, y):
            assert torch.equal(result.double(), x.double() @ y.double())


@on_tensor_cores
def test_two_integers_over_2048_lose_the_product_of_their_low_halves(machine, kernel):
    x = 2049 * torch.eye(9)
    (result,) = products(machine, kernel, x, x)
    assert torch.equal(result, (2049**2 - 1) * torch.eye(9))
