"""fp16x3's direct variant, whose scales follow a row's entries as they come."""

import itertools

import pytest
import torch

from tests.kernels.cases import Case, Product, untransposed
from tests.kernels.layouts import laid_out
from tests.kernels.machines import DIRECT_TILE
from torch_sgemm._tools.products.accuracy import Reference
from torch_sgemm._tools.products.bias import PROMISED, bias

pytestmark = pytest.mark.parametrize("kernel", ["fp16x3"])
CHUNK = 64


@pytest.fixture
def machine(machine):
    if DIRECT_TILE not in machine.kernels()["fp16x3"]:
        pytest.skip("the direct variant needs wgmma")
    return machine


def directly(machine, a, b, layout="aligned", tile=DIRECT_TILE):
    """a @ b, with K whole."""
    a, b = laid_out(a.to(machine.device)[None], layout), b.to(machine.device)[None]
    d = a.new_empty(1, a.shape[1], b.shape[2])
    untransposed(tile)(machine.plans("fp16x3", a, b, d))[0].run()
    return d[0].cpu()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error_with_sizes(machine, layout="aligned"):
    """A's rows have every order of these sizes, one to a chunk, and B's columns pick every subset
    of the chunks. So sums fall by little or by much, and may be all that the result holds."""
    sizes = [0, *(2.0**x for x in (-140, -100, -31, 0, 1, 3, 30, 75, 120))]
    of_rows = torch.tensor([*itertools.product(sizes, repeat=3)])
    of_cols = torch.tensor([*itertools.product([0, 2.0**-4], repeat=3)])
    a, b = (x.repeat_interleave(CHUNK, 1) * normal(len(x), 3 * CHUNK) for x in (of_rows, of_cols))
    return Reference(a, b.T).worst(directly(machine, a, b.T, layout))


@pytest.mark.parametrize("layout", ["aligned", "aligned.T"])
def test_chunks_of_any_sizes_in_any_order(machine, kernel, layout):
    assert error_with_sizes(machine, layout) <= 1


@pytest.mark.parametrize("size", [2.0**-40, 4, 5, 8, 2.0**40])
def test_one_odd_entry_in_each_place_of_a_chunk(machine, kernel, size):
    """By then the census only samples, but no large or tiny entry may be missed."""
    a, b = normal(CHUNK, 3 * CHUNK).sign(), torch.zeros(3 * CHUNK, CHUNK + 1)
    a[:, -CHUNK:].diagonal().copy_(size * (1 + normal(CHUNK).abs() / 8))
    b[-CHUNK:].fill_diagonal_(1)
    assert Reference(a, b).worst(directly(machine, a, b)) <= 1


@pytest.mark.parametrize("name", PROMISED)
@pytest.mark.parametrize("k", [16, 256, 1024])
def test_bias(machine, kernel, name, k):
    family, size = PROMISED[name], 1024 if machine.device == "cuda" else 128
    a, b = family.operands(2 * size, size, k, "cpu")
    assert abs(bias(directly(machine, a, b), a, b)) <= family.limit


@pytest.mark.parametrize("name", PROMISED)
def test_a_ragged_k_has_no_more_bias_than_after_the_split_pass(machine, kernel, name):
    a, b = PROMISED[name].operands(256, 128, 100, "cpu")
    two_passes = directly(machine, a, b, tile=(128, 128, 64, 1))
    assert abs(bias(directly(machine, a, b), a, b)) <= abs(bias(two_passes, a, b)) + 0.05


def test_integers_are_exact(machine, kernel):
    a, b = (normal(20, 300) * 2**12).round(), normal(300, 21).round().clamp(-1, 1)
    a[:, :CHUNK] = a[:, :CHUNK].sign()
    assert torch.equal(directly(machine, a, b).double(), a.double() @ b.double())


def test_it_leaves_square_results_to_the_tiles_that_keep_them_symmetric(machine, kernel):
    def is_offered(m, n):
        return any(p.tile == DIRECT_TILE for p in Product(machine, Case(m, n, 64)).plans(kernel))

    assert is_offered(132, 128) and not is_offered(132, 132)


def test_a_takes_no_workspace(machine, kernel):
    product = Product(machine, Case(1024, 8, 1024))
    plans = [p for p in product.plans(kernel) if p.tile == DIRECT_TILE and not p.transposed]
    assert min(plan.workspace_bytes for plan in plans) < product.a.nbytes / 4
