"""What the tensor cores truncate is added back."""

import pytest

from tests.kernels.cases import fewest_and_most_slices
from tests.kernels.machines import KERNELS
from torch_sgemm._tools.products.bias import PROMISED, bias

SHORT_SUMS = [8, 16, 24, 32, 48, 64, 100]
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


@on_tensor_cores
@pytest.mark.parametrize("name", PROMISED)
def test_bias(machine, kernel, name):
    family, size = PROMISED[name], 1024 if machine.device == "cuda" else 256
    a, b = family.operands(size, size, 256, "cpu")
    for result in products(machine, kernel, a, b):
        assert abs(bias(result, a, b)) <= family.limit


@on_tensor_cores
@pytest.mark.parametrize("k", SHORT_SUMS)
def test_bias_of_short_sums(machine, kernel, k):
    a, b = PROMISED["normal"].operands(256, 256, k, "cpu")
    (result,) = products(machine, kernel, a, b)
    assert abs(bias(result, a, b)) <= PROMISED["normal"].limit
